"""Host memory that a GPU's kernels read and write at the same address as the CPU."""

import math
from collections.abc import Sequence

import cupy
import numpy as np
from cupy.cuda import runtime

from p2ptree.runtime.cluster.leaders import Bytes
from p2ptree.runtime.cuda.current import on_gpu
from p2ptree.runtime.views import window


def pinned_bytes(shape: Sequence[int], gpu: int) -> Bytes:
    with on_gpu(gpu):
        memory = cupy.cuda.PinnedMemory(math.prod(shape), runtime.hostAllocPortable | runtime.hostAllocMapped)
    return window(memory.ptr, np.dtype(np.uint8), shape, None, memory)
