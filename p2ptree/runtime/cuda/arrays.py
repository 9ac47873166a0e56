"""GPU arrays: their streams, and their contiguous copies."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

from p2ptree.errors import InputError
from p2ptree.runtime.cuda.current import on_gpu, on_stream
from p2ptree.runtime.cuda.kernel import kernels_on
from p2ptree.runtime.tables import ITEM_BYTES, dtype_of
from p2ptree.runtime.views import View, view_of

_MAX_BATCHED_COPY_BYTES = 2**31


def import_dlpack(array: Any, gpu: int) -> Any:
    """The exporter orders its pending work before CuPy's current stream, on which the call then runs."""
    with on_gpu(gpu):
        return cupy.from_dlpack(array)


def stream_of(view: View, given: Any) -> int:
    """The handle of the given stream, or else of the current one of the array's own library."""
    handle: int
    if given is None:
        if view.library == "torch":
            handle = sys.modules["torch"].cuda.current_stream(view.gpu).cuda_stream
        else:
            handle = cupy.cuda.get_current_stream(view.gpu).ptr
        return handle
    if type(given) is int:
        return given
    gpu = getattr(given, "device_id", getattr(given, "device_index", -1))
    if gpu not in (-1, view.gpu):
        raise InputError(
            f"a stream of GPU {gpu} was given for an array on GPU {view.gpu}; give one of its own GPU"
        )
    if not hasattr(given, "__cuda_stream__"):
        raise InputError(f"a stream is a {type(given).__name__}; give a CuPy or torch stream, or its handle")
    return int(given.__cuda_stream__()[1])


def as_cupy(view: View) -> Any:
    """The array's elements as unsigned integers of their size, which CuPy copies bit for bit."""
    dtype = np.dtype(f"u{ITEM_BYTES[view.type]}")
    if view.library == "cupy":
        return view.array.view(dtype)
    # A torch tensor's strides are never negative, so it starts at its lowest address.
    nbytes = np.lib.array_utils.byte_bounds(view.window())[1] - view.address if view.nbytes else 0
    memory = cupy.cuda.UnownedMemory(view.address, nbytes, view.array, view.gpu)
    return cupy.ndarray(view.shape, dtype, cupy.cuda.MemoryPointer(memory, 0), view.strides)


@contextmanager
def packed_on_gpu(
    views: Sequence[View], offsets: Sequence[int], stream: int | None, write_back: bool
) -> Iterator[View]:
    """The copy comes from CuPy's pool, which hands it out again only to later work on the same stream."""
    gpu, handle = views[0].gpu or 0, stream_of(views[0], stream)
    with on_stream(gpu, handle):
        if runtime.streamIsCapturing(handle):
            raise InputError(
                "strided arrays and `average` cannot be captured in a graph; pass contiguous arrays"
            )
        message = cupy.empty(offsets[-1], np.uint8)
        batched, strided = [], []
        for view, offset in zip(views, offsets, strict=False):
            if view.contiguous and view.nbytes < _MAX_BATCHED_COPY_BYTES:
                batched.append((view.address, message.data.ptr + offset, view.nbytes))
            else:
                array = as_cupy(view)
                strided.append((array, cupy.ndarray(view.shape, array.dtype, message.data + offset)))
        kernels_on(gpu).copy(batched, handle)
        for array, part in strided:
            cupy.copyto(part, array)
        flat = view_of(message.view(dtype_of(views[0].type)), "the message")
    yield flat
    if write_back:
        with on_stream(gpu, handle):
            kernels_on(gpu).copy([(to, source, nbytes) for source, to, nbytes in batched], handle)
            for array, part in strided:
                cupy.copyto(array, part)
