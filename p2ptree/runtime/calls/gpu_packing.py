"""Packing on a GPU. Importing this module loads CuPy."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import cupy
import numpy as np

from p2ptree.errors import InputError
from p2ptree.runtime.calls.views import View, bits_of, dtype_of, view_of
from p2ptree.runtime.gpu.current import is_capturing, on_stream
from p2ptree.runtime.gpu.kernel import kernels_on

_MAX_BATCHED_COPY_BYTES = 2**31


def _as_cupy(view: View) -> Any:
    """The array's elements as raw bits."""
    dtype = bits_of(view.item_bytes)
    if view.library == "cupy":
        return view.array.view(dtype)
    # A torch tensor's strides are never negative, so it starts at its lowest address.
    nbytes = np.lib.array_utils.byte_bounds(view.window())[1] - view.address if view.nbytes else 0
    memory = cupy.cuda.UnownedMemory(view.address, nbytes, view.array, view.gpu)
    return cupy.ndarray(view.shape, dtype, cupy.cuda.MemoryPointer(memory, 0), view.strides)


@contextmanager
def packed_on_gpu(
    views: Sequence[View], offsets: Sequence[int], stream: int, write_back: bool
) -> Iterator[View]:
    """The copy comes from CuPy's pool, which hands it out again only to later work on the same stream."""
    gpu = views[0].gpu or 0
    with on_stream(gpu, stream):
        if is_capturing(stream):
            raise InputError(
                "strided arrays and `average` cannot be captured in a graph; pass contiguous arrays"
            )
        message = cupy.empty(offsets[-1], np.uint8)
        batched, strided = [], []
        for view, offset in zip(views, offsets, strict=False):
            if view.contiguous and view.nbytes < _MAX_BATCHED_COPY_BYTES:
                batched.append((view.address, message.data.ptr + offset, view.nbytes))
            else:
                array = _as_cupy(view)
                strided.append((array, cupy.ndarray(view.shape, array.dtype, message.data + offset)))
        kernels_on(gpu).copy(batched, stream)
        for array, part in strided:
            cupy.copyto(part, array)
        flat = view_of(message.view(dtype_of(views[0].type)), "the message")
    yield flat
    if write_back:
        with on_stream(gpu, stream):
            kernels_on(gpu).copy([(to, source, nbytes) for source, to, nbytes in batched], stream)
            for array, part in strided:
                cupy.copyto(array, part)
