"""The launcher: describes the machine, then becomes the command, whose children inherit the GPUs."""

import ctypes
import json
import os
import sys
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import NoReturn

from p2ptree.errors import InputError
from p2ptree.topology import load
from virtual_gpus import build
from virtual_gpus.machine import Fact, Machine
from virtual_gpus.nvml_facts import nvml_facts
from virtual_gpus.options import check_gpus_exist, parser

_SHARED_PAGE_BYTES = 1 << 16
# The sanitizer sees only part of what uninstrumented libraries do, so its reports on them would be false.
_SANITIZER_OPTIONS = (
    "ignore_interceptors_accesses=1 report_mutex_bugs=0 report_destroy_locked=0 detect_deadlocks=0 "
    "report_thread_leaks=0 report_signal_unsafe=0 die_after_fork=0"
)


def main() -> NoReturn:
    arguments = sys.argv[1:]
    split = arguments.index("--") if "--" in arguments else len(arguments)
    options, command = parser().parse_args(arguments[:split]), arguments[split + 1 :]
    try:
        if not command:
            raise InputError("no command was given: put one after `--`.")
        environment = os.environ | _environment(options)
        try:
            os.execvpe(command[0], command, environment)
        except OSError as error:
            raise InputError(f"cannot run {command[0]!r}: {error.strerror}.") from None
    except (InputError, OSError) as error:
        print(f"virtual-gpus: {error}", file=sys.stderr)
        sys.exit(2)


def _lines(facts: Iterable[Fact]) -> str:
    return "".join(
        f"{' '.join(map(str, key))} = {int(value) if isinstance(value, bool) else value}\n"
        for *key, value in facts
        if value is not None
    )


def _describe(machine: Machine, text: str, stand_ins: Path) -> Path:
    tools = {
        "python": sys.executable,
        "python_path": build.PACKAGE.parent,
        "path": os.environ.get("PATH", os.defpath),
        "compiler": build.compiler(),
        "cuda_library": stand_ins / build.CUDA_LIBRARY,
        "kernel_cache": build.kernel_cache(),
    }
    text += _lines(tools.items()) + (stand_ins / "errors.txt").read_text()
    topology = json.dumps(machine.topology.to_dict())

    def write(folder: Path) -> None:
        (folder / "facts.txt").write_text(text)
        (folder / "topology.json").write_text(topology)

    return build.cached(f"machines/{build.digest(text, topology)}", write) / "facts.txt"


def _shared_page() -> str:
    """The command keeps the page open, and its descendants find it there even if they close descriptors."""
    # Pythons that were built against an old C library, as conda-forge's are, have no os.memfd_create.
    page = ctypes.CDLL(None, use_errno=True).memfd_create(b"virtual-gpus-page", 0)
    if page < 0:
        raise OSError(ctypes.get_errno(), f"memfd_create: {os.strerror(ctypes.get_errno())}")
    os.ftruncate(page, _SHARED_PAGE_BYTES)
    return f"/proc/{os.getpid()}/fd/{page}"


def _before(variable: str, *entries: str | Path) -> dict[str, str]:
    return {variable: ":".join(filter(None, [*map(str, entries), os.environ.get(variable)]))}


def _environment(options: Namespace) -> dict[str, str]:
    topology = load(*options.source, gpu=options.gpu, p2p_level=options.p2p_level)
    check_gpus_exist(options, topology)
    machine = Machine(topology, options)
    facts = _lines([*machine.cuda_facts(), *nvml_facts(machine)])
    stand_ins, runtime = build.libraries()
    environment = {
        "VIRTUAL_GPUS_MACHINE": str(_describe(machine, facts, stand_ins)),
        "VIRTUAL_GPUS_RUNTIME": str(runtime),
        "VIRTUAL_GPUS_SHARED_PAGE": _shared_page(),
        "CUPY_COMPILE_WITH_PTX": "1",
        "CUPY_ACCELERATORS": "",  # CUB comes compiled for real GPUs.
        "CUPY_CACHE_DIR": os.environ.get("CUPY_CACHE_DIR") or str(build.cache() / "cupy"),
        # The command may be a script of this environment, even if that is not activated.
        "PATH": f"{os.environ.get('PATH', os.defpath)}:{Path(sys.executable).parent}",
        **_before("PYTHONPATH", build.PACKAGE / "site"),
        **_before("LD_LIBRARY_PATH", stand_ins),
    }
    if options.thread_sanitizer:
        environment |= _before("LD_PRELOAD", build.sanitizer_library())
        environment |= _before("TSAN_OPTIONS", _SANITIZER_OPTIONS)
        # The sanitizer's dlopen loses the path by which NVRTC finds its other half.
        environment |= _before("LD_LIBRARY_PATH", stand_ins, build.toolkit() / "lib")
    return environment
