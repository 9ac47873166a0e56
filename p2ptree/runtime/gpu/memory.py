"""GPU and pinned memory of our own, and peer access to it."""

from collections import Counter
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime
from numpy.typing import NDArray

from p2ptree.errors import InputError
from p2ptree.runtime.gpu.current import on_gpu

# An IPC handle shares all of the 2 MiB block that an allocation lies in.
_BLOCK_BYTES = 2 << 20
_OUT_OF_MEMORY, _ALREADY_ENABLED, _TOO_MANY_PEERS = 2, 704, 711


class DeviceMemory:
    """A zeroed allocation outside CuPy's pool. Its methods return when they are done."""

    def __init__(self, gpu: int, nbytes: int) -> None:
        self.gpu, self.nbytes = gpu, -(-nbytes // _BLOCK_BYTES) * _BLOCK_BYTES
        with on_gpu(gpu):
            self.address = self._allocate()
        self.fill(0, 0, nbytes)

    def _allocate(self) -> int:
        for _ in range(2):
            try:
                return int(runtime.malloc(self.nbytes))
            except runtime.CUDARuntimeError as error:
                if error.status != _OUT_OF_MEMORY:
                    raise
                cupy.get_default_memory_pool().free_all_blocks()
        raise InputError(
            f"GPU {self.gpu} is out of memory: p2ptree needs {self.nbytes >> 20} MiB for its buffers and "
            f"{runtime.memGetInfo()[0] >> 20} MiB are free. Free some (torch.cuda.empty_cache() may do), "
            "or make the first call before the model fills the GPU"
        )

    def fill(self, byte: int, offset: int, nbytes: int) -> None:
        with on_gpu(self.gpu):
            runtime.memset(self.address + offset, byte, nbytes)
            runtime.streamSynchronize(0)

    def write(self, data: bytes, offset: int = 0) -> None:
        source = np.frombuffer(data, np.uint8)
        with on_gpu(self.gpu):
            runtime.memcpy(self.address + offset, source.ctypes.data, len(data), runtime.memcpyHostToDevice)
            runtime.streamSynchronize(0)  # a copy from pageable memory can return before it lands

    def read(self, nbytes: int) -> NDArray[Any]:
        data = np.empty(nbytes, np.uint8)
        with on_gpu(self.gpu):
            runtime.memcpy(data.ctypes.data, self.address, nbytes, runtime.memcpyDeviceToHost)
        return data

    def free(self) -> None:
        with on_gpu(self.gpu):
            runtime.free(self.address)


def pinned_bytes(nbytes: int, gpu: int) -> NDArray[np.uint8]:
    """Host memory that the GPU's kernels reach at the same address as the CPU."""
    with on_gpu(gpu):
        memory = cupy.cuda.PinnedMemory(nbytes, runtime.hostAllocPortable | runtime.hostAllocMapped)
    return np.frombuffer(cupy.cuda.PinnedMemoryPointer(memory, 0), np.uint8, nbytes)


class PeerAccess:
    """This process's peer access. Ours stays on when idle, since torch remembers that it was on."""

    def __init__(self) -> None:
        self._ours: set[tuple[int, int]] = set()
        self._users: Counter[tuple[int, int]] = Counter()

    def acquire(self, gpu: int, peer: int) -> None:
        """Lets `gpu` reach `peer`, or raises CUDARuntimeError."""
        try:
            self._enable(gpu, peer)
        except runtime.CUDARuntimeError as error:
            if error.status != _TOO_MANY_PEERS:
                raise
            self.turn_off_idle()
            self._enable(gpu, peer)
        self._users[gpu, peer] += 1

    def _enable(self, gpu: int, peer: int) -> None:
        try:
            with on_gpu(gpu):
                runtime.deviceEnablePeerAccess(peer)
            self._ours.add((gpu, peer))
        except runtime.CUDARuntimeError as error:
            if error.status != _ALREADY_ENABLED:
                raise

    def release(self, gpu: int, peer: int) -> None:
        self._users[gpu, peer] -= 1

    def turn_off_idle(self, only: tuple[int, int] | None = None) -> None:
        for gpu, peer in sorted(self._ours):
            if not self._users[gpu, peer] and (only is None or {gpu, peer} == set(only)):
                self._ours.remove((gpu, peer))
                with on_gpu(gpu):
                    runtime.deviceDisablePeerAccess(peer)


peer_access = PeerAccess()
