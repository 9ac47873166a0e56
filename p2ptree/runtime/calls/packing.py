"""Gathers strided or small arrays into one contiguous message, and scatters the result back."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import accumulate

import numpy as np

from p2ptree.runtime.calls.views import View, dtype_of, view_of

_ALIGNMENT_BYTES = 16  # the GPU's widest access


def packed(views: Sequence[View], stream: int, write_back: bool) -> AbstractContextManager[View]:
    """A flat copy of one device's arrays, which are of one type. On a GPU, all of it happens on `stream`."""
    if views[0].gpu is None:
        return _packed_on_host(views, write_back)
    from p2ptree.runtime.calls.gpu_packing import packed_on_gpu

    return packed_on_gpu(views, _offsets_of(views), stream, write_back)


def _offsets_of(views: Sequence[View]) -> list[int]:
    """Where each array starts in the message, and where the last one ends."""
    padded = (-(-view.nbytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES for view in views[:-1])
    starts = list(accumulate(padded, initial=0))
    return [*starts, starts[-1] + views[-1].nbytes]


@contextmanager
def _packed_on_host(views: Sequence[View], write_back: bool) -> Iterator[View]:
    offsets = _offsets_of(views)
    message = np.zeros(offsets[-1], np.uint8)
    windows = [view.array if view.library == "numpy" else view.window() for view in views]
    parts = [np.ndarray(w.shape, w.dtype, message, at) for w, at in zip(windows, offsets, strict=False)]
    for part, window in zip(parts, windows, strict=True):
        np.copyto(part, window)
    yield view_of(message.view(dtype_of(views[0].type)), "the message")
    for part, window in zip(parts, windows, strict=True) if write_back else ():
        np.copyto(window, part)
