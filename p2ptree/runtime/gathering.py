"""An all-gather of small values, made of sums in which each rank fills its own part."""

from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")


def gather(
    value: T, value_type: type[T], rank: int, size: int, add_up: Callable[[NDArray[Any]], object]
) -> list[T]:
    """Every rank's value. `add_up` sums an array over the ranks, in place."""
    data = np.frombuffer(msgspec.msgpack.encode(value), np.uint8)
    ends = np.zeros(size, np.int64)
    ends[rank:] = data.size
    add_up(ends)
    joined = np.zeros(ends[-1], np.uint8)
    parts = np.split(joined, ends[:-1])
    parts[rank][:] = data
    add_up(joined)
    return [msgspec.msgpack.decode(part.tobytes(), type=value_type) for part in parts]
