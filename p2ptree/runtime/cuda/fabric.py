"""A layout made real: scratch on each GPU and in pinned host memory, mapped wherever it is needed."""

import ctypes
import os
import secrets
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Literal, NamedTuple

from cupy.cuda import runtime

from p2ptree.errors import InputError
from p2ptree.runtime.board import Board
from p2ptree.runtime.cuda.current import on_gpu
from p2ptree.runtime.cuda.group import Group
from p2ptree.runtime.cuda.kernel import Launcher, kernels_on
from p2ptree.runtime.cuda.memory import DeviceMemory, peer_access
from p2ptree.runtime.layout import HOST, STALE_STAMP_BYTE, Layout

_PORTABLE_AND_MAPPED = 3
_DETACH_GRACE_S = 2.0
_SPIN_S, _LONGEST_PAUSE_S = 200e-6, 1e-3
_PROCESS_SALT = secrets.token_hex(8)  # ranks in different containers can have the same pid


class EdgeFault(NamedTuple):
    """Writes from `source` to `target` could not be enabled, arrived damaged, or never arrived."""

    source: int
    target: int
    kind: Literal["refused", "corrupt", "silent"]
    detail: str


class _Export(NamedTuple):
    rank: int
    process: str
    gpu: int
    address: int
    handle: bytes  # empty where CUDA IPC is not to be had


def pause_until(done: Callable[[], bool], at_most_s: float = float("inf")) -> bool:
    """A wait that Ctrl-C can end, unlike CUDA's own."""
    started = time.monotonic()
    while not done():
        waited_s = time.monotonic() - started
        if waited_s > at_most_s:
            return False
        if waited_s > _SPIN_S:
            time.sleep(min(waited_s / 20, _LONGEST_PAUSE_S))
    return True


# Scratch that a peer might still write to. It is freed once every rank has let go of it.
_parked: list["Fabric"] = []


class Fabric:
    """All of the group's processes make one together. It is ready to launch on if nothing was `refused`."""

    def __init__(
        self, group: Group, layout: Layout, threads: int, timeout_s: float, alone: bool = False
    ) -> None:
        self.group, self.layout = group, layout
        self.board = Board(group.host_memory(layout.region_bytes[HOST]), layout)
        self.scratch: dict[int, DeviceMemory] = {}
        self.launchers: list[Launcher] = []
        self._owned, self._borrowed = ExitStack(), ExitStack()
        self._dead: set[int] = set()
        try:
            self._allocate()
            bases, refused = self._connect()
            if not refused:
                self._write_tables(bases, threads, timeout_s, alone)
            # Also a barrier: nobody pushes before every table and buffer is ready.
            self.refused = [fault for faults in group.gather(refused, list[EdgeFault]) for fault in faults]
        except BaseException:
            self.close()
            raise

    def _allocate(self) -> None:
        host, layout = self.board.memory.address, self.layout
        for rank, gpu in self.group.gpus.items():
            kernels_on(gpu)
            scratch = self.scratch[rank] = DeviceMemory(gpu, layout.region_bytes[rank])
            self._owned.callback(scratch.free)
            for place, nbytes in layout.stamped_buffers(rank):
                if place.region == HOST:
                    ctypes.memset(host + place.offset, STALE_STAMP_BYTE, nbytes)
                else:
                    scratch.fill(STALE_STAMP_BYTE, place.offset, nbytes)
        gpu = next(iter(self.group.gpus.values()))
        try:
            with on_gpu(gpu):
                runtime.hostRegister(host, layout.region_bytes[HOST], _PORTABLE_AND_MAPPED)
        except runtime.CUDARuntimeError as error:
            raise InputError(
                f"CUDA cannot pin {layout.region_bytes[HOST] >> 10} KiB of host memory ({error}); "
                "free some, or raise the limit on locked memory (ulimit -l)"
            ) from None
        self._owned.callback(_on, gpu, runtime.hostUnregister, host)

    def _connect(self) -> tuple[dict[int, dict[int, int]], list[EdgeFault]]:
        """Where each local rank sees each region that it needs, and the regions that it cannot reach."""
        process = f"{_PROCESS_SALT}-{os.getpid()}"
        own = [_Export(rank, process, s.gpu, s.address, self._export(s)) for rank, s in self.scratch.items()]
        self._mark_attached(True)
        exports = {export.rank: export for some in self.group.gather(own, list[_Export]) for export in some}
        bases: dict[int, dict[int, int]] = {}
        refused = []
        for rank, scratch in self.scratch.items():
            with on_gpu(scratch.gpu):
                host = runtime.pointerGetAttributes(self.board.memory.address).devicePointer
                bases[rank] = {HOST: host, rank: scratch.address}
                for other in sorted(a + b - rank for a, b in self.layout.peers if rank in (a, b)):
                    try:
                        bases[rank][other] = self._reach(scratch.gpu, exports[other], process)
                    except (runtime.CUDARuntimeError, LookupError) as error:
                        refused.append(EdgeFault(rank, other, "refused", str(error).split(":")[0]))
        return bases, refused

    def _export(self, scratch: DeviceMemory) -> bytes:
        if len(self.group.gpus) < self.group.size and self.layout.peers:
            with on_gpu(scratch.gpu), suppress(runtime.CUDARuntimeError):
                return bytes(runtime.ipcGetMemHandle(scratch.address))
        return b""

    def _reach(self, gpu: int, export: _Export, process: str) -> int:
        if export.process == process:
            if export.gpu != gpu:
                peer_access.acquire(gpu, export.gpu)
                self._borrowed.callback(peer_access.release, gpu, export.gpu)
            return export.address
        if not export.handle:
            raise LookupError("no CUDA IPC")
        address: int = runtime.ipcOpenMemHandle(export.handle)
        self._borrowed.callback(_on, gpu, runtime.ipcCloseMemHandle, address)
        return address

    def _write_tables(
        self, bases: dict[int, dict[int, int]], threads: int, timeout_s: float, alone: bool
    ) -> None:
        on_gpu: dict[int, dict[int, int]] = defaultdict(dict)
        for position, (rank, scratch) in enumerate(self.scratch.items()):
            offset = self.layout.members[rank].offset
            scratch.write(self.layout.table(rank, bases[rank], timeout_s, alone), offset)
            on_gpu[scratch.gpu][position] = scratch.address + offset
        self.launchers = [Launcher(gpu, list(at), list(at.values()), threads) for gpu, at in on_gpu.items()]

    def abort(self) -> None:
        for rank in self.group.gpus:
            self.board.abort(rank)

    def _mark_attached(self, attached: bool) -> None:
        for rank in self.group.gpus:
            self.board.statuses[rank].attached = attached

    def close(self) -> None:
        """This process's kernels must have ended. Its peers' may still be sending it credits."""
        self._borrowed.close()
        self._mark_attached(False)
        if self.layout.peers and not pause_until(self._peers_let_go, _DETACH_GRACE_S):
            _parked.append(self)
        else:
            self._owned.close()
        for parked in [fabric for fabric in _parked if fabric._none_attached()]:
            _parked.remove(parked)
            parked._owned.close()

    def _peers_let_go(self) -> bool:
        self._dead = {rank for rank, departure in self.group.departures().items() if departure.died}
        return self._none_attached()

    def _none_attached(self) -> bool:
        return all(
            rank in self._dead or not status.attached for rank, status in enumerate(self.board.statuses)
        )


def _on(gpu: int, release: Callable[[int], None], address: int) -> None:
    with on_gpu(gpu):
        release(address)
