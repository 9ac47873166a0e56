"""Changes the thread's current GPU or stream for a moment. CuPy's own `with` blocks will not do.

`with Device` ends by selecting the earlier device, which opens a context on GPU 0 in a thread that had
none. `with stream` ends on the stream of the enclosing block, not on one that was chosen with `use()`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import cupy
from cupy.cuda import driver, runtime


@contextmanager
def on_gpu(gpu: int) -> Iterator[None]:
    device = runtime.getDevice()  # this also starts the driver, which until then answers nothing
    context = driver.ctxGetCurrent()
    runtime.setDevice(gpu)
    try:
        yield
    finally:
        # CuPy gives a thread its context only once, so a thread that had none keeps its own GPU's.
        if context or gpu != device:
            driver.ctxSetCurrent(context)


@contextmanager
def on_stream(gpu: int, handle: int) -> Iterator[None]:
    with on_gpu(gpu):
        earlier = cupy.cuda.get_current_stream()
        cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, handle))).use()
        try:
            yield
        finally:
            earlier.use()


def is_capturing(stream: int) -> bool:
    return bool(stream and runtime.streamIsCapturing(stream))


def import_dlpack(array: Any, gpu: int) -> Any:
    """The exporter orders its pending work before CuPy's current stream, on which the call then runs."""
    with on_gpu(gpu):
        return cupy.from_dlpack(array)
