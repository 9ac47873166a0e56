"""What the rest of the runtime needs from CUDA. Importing this package loads CuPy."""

from p2ptree.errors import InputError

try:
    import cupy  # noqa: F401
except ImportError as error:
    raise InputError(
        "GPU arrays need CuPy, which cannot be imported. Install p2ptree with its cuda12 or cuda13 extra, "
        "whichever matches the CUDA version that nvidia-smi shows: pip install '.[cuda13]'"
    ) from error
