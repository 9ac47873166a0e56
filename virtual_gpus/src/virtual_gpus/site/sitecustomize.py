"""Runs at the start of every Python process on a virtual machine, and swaps one module of CuPy.

CuPy's wheel links the CUDA runtime statically, so no library can be put under it. The module that
holds it is therefore replaced by the same source, built against the stand-in. This imports nothing
that Python has not already loaded, since most processes never import CuPy.
"""

import os
import sys


class RuntimeFinder:
    @staticmethod
    def find_spec(name, path=None, target=None):  # type: ignore[no-untyped-def]
        if name != "cupy_backends.cuda.api.runtime":
            return None
        from importlib.util import spec_from_file_location

        return spec_from_file_location(name, os.environ["VIRTUAL_GPUS_RUNTIME"])


def run_hidden_sitecustomize() -> None:
    """Imports the module of the same name that this one comes before, if there is one."""
    folder, search_path, this = os.path.dirname(__file__), sys.path[:], sys.modules.pop(__name__)
    sys.path[:] = [entry for entry in search_path if entry != folder]
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


if "VIRTUAL_GPUS_RUNTIME" in os.environ:
    sys.meta_path.insert(0, RuntimeFinder)
run_hidden_sitecustomize()
