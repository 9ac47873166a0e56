"""Compiles native/cuda/kernel.cu with CuPy, loads it on a GPU and launches it."""

import ctypes
import re
import struct
import threading
from collections.abc import Sequence
from functools import cache
from itertools import count
from pathlib import Path

import cupy
from cupy.cuda import driver, runtime

from p2ptree import _native
from p2ptree.errors import InputError
from p2ptree.runtime.cuda.current import on_gpu
from p2ptree.runtime.messages import Call

WARP_THREADS = 32
MAX_THREADS = 512
BYTES_IN_FLIGHT_PER_THREAD = 64
MAX_MEMBERS_PER_GPU = 16
OPTIONS = ("--std=c++17", "--device-as-default-execution-space")  # CUDA 12 needs the second for lambdas

_MAX_COPIES = 160
_COPY_BLOCK_BYTES = 64 << 10
_MAX_BLOCKS_PER_COPY = 16
_OLDEST_CAPABILITY = 60
_LAUNCH_HEAD, _LAUNCH_MEMBER = struct.Struct("Q6I"), struct.Struct("3Q")
_pack_head, _pack_member = _LAUNCH_HEAD.pack_into, _LAUNCH_MEMBER.pack_into
_COMPUTE_CAPABILITY_MAJOR, _COMPUTE_CAPABILITY_MINOR = 75, 76
_LOCAL_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)


@cache
def source() -> str:
    """The kernel with its headers written in, since CuPy's cache does not notice a changed header."""
    included: set[Path] = set()

    def expand(path: Path) -> str:
        if path in included:
            return ""
        included.add(path)
        text = path.read_text(encoding="utf-8").replace("#pragma once", "")
        return _LOCAL_INCLUDE.sub(lambda match: expand((path.parent / match[1]).resolve()), text)

    return expand(Path(_native.__file__).parent / "kernel" / "cuda" / "kernel.cu")


def block_threads(gpu: int) -> int:
    """A quarter of what a multiprocessor holds: one warp to direct, and at least one to move data."""
    resident = runtime.deviceGetAttribute(runtime.cudaDevAttrMaxThreadsPerMultiProcessor, gpu)
    return int(max(2, min(resident // 4, MAX_THREADS) // WARP_THREADS) * WARP_THREADS)


def _check_age(gpu: int) -> None:
    major = runtime.deviceGetAttribute(_COMPUTE_CAPABILITY_MAJOR, gpu)
    minor = runtime.deviceGetAttribute(_COMPUTE_CAPABILITY_MINOR, gpu)
    age = f"GPU {gpu} has compute capability {major}.{minor}"
    if 10 * major + minor < _OLDEST_CAPABILITY:
        raise InputError(f"{age}, and the kernel needs 6.0 (Pascal) or later; reduce host arrays instead")
    if 10 * major + minor < min(cupy.cuda.nvrtc.getSupportedArchs()):
        raise InputError(f"{age}, which this CUDA cannot compile for; install p2ptree's cuda12 extra instead")


class _Arguments:
    """A kernel's one argument, a struct. CUDA copies it during the launch, so it can be reused."""

    def __init__(self, nbytes: int) -> None:
        self.buffer = ctypes.create_string_buffer(nbytes)
        self._pointers = (ctypes.c_void_p * 1)(ctypes.addressof(self.buffer))
        self.address = ctypes.addressof(self._pointers)


class Kernels:
    """The kernels on one GPU, which must be the current one when they are launched."""

    def __init__(self, gpu: int) -> None:
        try:
            _check_age(gpu)
            with on_gpu(gpu):
                self._module = cupy.RawModule(code=source(), options=OPTIONS)
                self._functions = [
                    self._module.get_function(f"p2ptree_{name}").kernel for name in ("collective", "copy")
                ]
        except cupy.cuda.runtime.CUDARuntimeError:
            raise
        except (RuntimeError, cupy.cuda.compiler.CompileException) as error:
            raise InputError(
                f"CuPy could not compile or load the kernel on GPU {gpu} ({error}); install p2ptree's "
                "cuda12 or cuda13 extra, whichever matches the CUDA version that nvidia-smi shows"
            ) from error
        self.collective, self._copy = (function.ptr for function in self._functions)
        self.threads = block_threads(gpu)
        self._copy_lock = threading.Lock()
        self._copies = _Arguments(8 + 24 * _MAX_COPIES)

    def copy(self, items: Sequence[tuple[int, int, int]], stream: int) -> None:
        """Makes each (from, to, bytes) copy, in as few launches as the arguments' size allows."""
        with self._copy_lock:
            for start in range(0, len(items), _MAX_COPIES):
                batch = items[start : start + _MAX_COPIES]
                blocks = min(
                    max(nbytes for _, _, nbytes in batch) // _COPY_BLOCK_BYTES + 1, _MAX_BLOCKS_PER_COPY
                )
                words = [word for item in batch for word in item]
                struct.pack_into(f"{1 + len(words)}Q", self._copies.buffer, 0, blocks, *words)
                grid = blocks * len(batch)
                driver.launchKernel(
                    self._copy, grid, 1, 1, self.threads, 1, 1, 0, stream, self._copies.address, 0
                )


kernels_on = cache(Kernels)


class Launcher:
    """Launches the collective for the plan devices that sit on one GPU."""

    def __init__(self, gpu: int, positions: list[int], members: list[int], threads: int) -> None:
        """`positions` are those devices' places among a call's arrays, and `members` their tables."""
        self.gpu, self.positions, self._threads = gpu, positions, threads
        offsets = count(_LAUNCH_HEAD.size, _LAUNCH_MEMBER.size)
        self._members = list(zip(offsets, members, positions, strict=False))
        self._function = kernels_on(gpu).collective
        self._arguments = _Arguments(_LAUNCH_HEAD.size + _LAUNCH_MEMBER.size * MAX_MEMBERS_PER_GPU)

    def launch(
        self,
        call: Call,
        program: int,
        workers: int,
        inputs: Sequence[int],
        outputs: Sequence[int],
        stream: int,
    ) -> None:
        collective, nbytes, type_, op, root = call
        buffer, grid = self._arguments.buffer, 0
        _pack_head(buffer, 0, nbytes, collective, type_, op, root, program, workers)
        for offset, member, at in self._members:
            _pack_member(buffer, offset, member, inputs[at], outputs[at])
            grid += workers
        driver.launchKernel(
            self._function, grid, 1, 1, self._threads, 1, 1, 0, stream, self._arguments.address, 0
        )
