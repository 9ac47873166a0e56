"""What a process on virtual GPUs can learn about its own use of them."""

import ctypes
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Literal

from p2ptree.errors import InputError
from p2ptree.topology import Topology, load
from virtual_gpus.build import CUDA_LIBRARY
from virtual_gpus.machine import MAX_GPUS

# The GPU that ran the kernel, and the owner of the memory. GPUs have the numbers of SOURCE.
Traffic = Counter[tuple[int, int | Literal["host"]]]

_TOTALS = ("launches", "system_fences", "allocations", "frees", "module_loads", "host_synchronisations")
_Matrix = ctypes.c_uint64 * (MAX_GPUS + 1) * MAX_GPUS


class _NativeCounters(ctypes.Structure):
    _fields_ = (*((name, ctypes.c_uint64) for name in _TOTALS), ("stored", _Matrix), ("loaded", _Matrix))


@dataclass(frozen=True)
class Counters:
    """This process's totals so far. Subtract two to get what happened in between."""

    launches: int
    system_fences: int  # fences and releases at system scope
    allocations: int  # device, pinned, registered and IPC-opened memory
    frees: int
    module_loads: int
    host_synchronisations: int  # calls that wait for the GPU, even if it had already finished
    stored_bytes: Traffic  # by kernels that have ended
    loaded_bytes: Traffic

    def __sub__(self, earlier: "Counters") -> "Counters":
        return Counters(*(getattr(self, each.name) - getattr(earlier, each.name) for each in fields(self)))

    @property
    def live_allocations(self) -> int:
        return self.allocations - self.frees

    def wire_bytes(self, loads: bool = True) -> Counter[tuple[str, str]]:
        """Bytes on each directed wire, named as p2ptree names them: ("gpu0", "gpu1"), ("cpu0.sw0", "cpu0").

        A store crosses the wires to the memory's owner, and a load, polling included, crosses them back.
        Host memory counts as being at the CPU of the GPU that uses it.
        """
        from p2ptree.planning.wires import Wires

        wires = Wires(_topology())
        totals: Counter[tuple[str, str]] = Counter()
        for traffic, direction in [(self.stored_bytes, 1)] + [(self.loaded_bytes, -1)] * loads:
            for (gpu, owner), size in traffic.items():
                if owner == "host":
                    nodes = (f"gpu{gpu}", *reversed(wires.topology.gpu(gpu).above))
                else:
                    nodes = (
                        () if owner == gpu else wires.nodes(gpu, owner, wires.direct_via(gpu, owner, True))
                    )
                totals.update(dict.fromkeys(pairwise(nodes[::direction]), size))
        return totals


def counters() -> Counters:
    """A snapshot of this process's counters."""
    native = _stand_in().virtual_gpus_counters().contents
    gpus = list(enumerate(_topology().devices))
    owners: list[tuple[int, int | Literal["host"]]] = [*gpus, (MAX_GPUS, "host")]
    stored, loaded = (
        +Counter({(gpu, owner): matrix[row][column] for row, gpu in gpus for column, owner in owners})
        for matrix in (native.stored, native.loaded)
    )
    return Counters(
        **{name: getattr(native, name) for name in _TOTALS}, stored_bytes=stored, loaded_bytes=loaded
    )


@contextmanager
def paused() -> Iterator[None]:
    """Keeps kernels from starting until the block ends, so that the host's side can be timed alone."""
    _stand_in().virtual_gpus_pause(1)
    try:
        yield
    finally:
        _stand_in().virtual_gpus_pause(-1)


def _description() -> Path:
    if "VIRTUAL_GPUS_MACHINE" not in os.environ:
        raise InputError("this process has no virtual GPUs: start it with `virtual-gpus SOURCE -- COMMAND`.")
    return Path(os.environ["VIRTUAL_GPUS_MACHINE"])


@cache
def _topology() -> Topology:
    return load(_description().with_name("topology.json"))


@cache
def _stand_in() -> ctypes.CDLL:
    _description()
    library = ctypes.CDLL(CUDA_LIBRARY)
    library.virtual_gpus_counters.restype = ctypes.POINTER(_NativeCounters)
    return library
