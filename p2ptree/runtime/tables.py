"""The records and codes of native/tables.h, where each field is explained."""

from ctypes import Structure, c_char, c_uint64
from functools import cache
from typing import Any, NamedTuple

import numpy as np

MAX_DEVICES = 128
MAX_PROGRAMS = 5
SLOTS = 4
SHARE_BITS = 24
GRAIN_BYTES = 128
# Counters start just below 2^32, so that every job crosses that line in its first few steps.
FIRST_COUNT = 2**32 - 3

ALL_REDUCE, REDUCE, BROADCAST, BARRIER, HOST_CALL, INVALID = range(6)
DONE, MISMATCH, TIMEOUT, ABORTED = range(4)
UP, ROOT, DOWN = range(3)
OPS = ("sum", "avg", "prod", "min", "max")
SUM, AVG, PROD, MIN, MAX = range(len(OPS))
TYPE_NAMES = ("float16", "bfloat16", "float32", "float64", "int8", "uint8", "int32", "int64")
ITEM_BYTES = (2, 2, 4, 8, 1, 1, 4, 8)
OP_CODES = {name: code for code, name in enumerate(OPS)}
# Gains bfloat16 when that is first used, since importing ml_dtypes can take a second.
TYPE_CODES = {np.dtype(name): code for code, name in enumerate(TYPE_NAMES) if name != "bfloat16"}


@cache
def dtype_of(code: int) -> np.dtype[Any]:
    if TYPE_NAMES[code] != "bfloat16":
        return np.dtype(TYPE_NAMES[code])
    from ml_dtypes import bfloat16

    dtype: np.dtype[Any] = np.dtype(bfloat16)
    TYPE_CODES[dtype] = code
    return dtype


def _words(names: str) -> list[tuple[str, Any]]:
    return [(name, c_uint64) for name in names.split()]


class Status(Structure):
    _fields_ = (
        ("posts", c_uint64 * 2 * 2),
        ("locations", c_uint64 * 2 * 2),
        *_words("finished waited_ns abort_from outcome awaited heartbeat_ns attached ready_for"),
        ("note", c_char * 384),
    )


class Link(Structure):
    _fields_ = _words(
        "ring watch signal peer upward restarts shift below_low below_high begun signalled seen"
    )


class Lane(Structure):
    _fields_ = _words(
        "links sources targets role shift share_begin share_end slice slices least_chunk_bytes slot_bytes "
        "cursor limit chunk_bytes chunks"
    )


class Program(Structure):
    _fields_ = _words("lanes first_lanes order")


class Peer(Structure):
    _fields_ = _words("post_out post_in shot_out shot_in")


class Member(Structure):
    _fields_ = (
        *_words("rank size status peers shot_bytes timeout_ns calls failed workers_done waited_ns"),
        ("programs", Program * MAX_PROGRAMS),
    )


class Post(NamedTuple):
    """What a rank said that a call is."""

    collective: int
    nbytes: int
    type: int
    op: int
    root: int


def last_finished(status: Status) -> int:
    return max(int(status.finished), FIRST_COUNT)


def read_post(status: Status, number: int) -> Post | None:
    """The rank's post for that call, if it has made it."""
    low, high = status.posts[number & 1]
    if not low >> 32 == high >> 32 == number % 2**32:
        return None
    nbytes = (high & 0xFFF) << 32 | low & 0xFFFFFFFF
    return Post(high >> 12 & 15, nbytes, high >> 16 & 15, high >> 20 & 15, high >> 24 & 255)


def has_arrived(status: Status, number: int) -> bool:
    return status.ready_for >= number or read_post(status, number) is not None
