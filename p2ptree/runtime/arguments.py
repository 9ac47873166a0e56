"""Checks of a call's arguments, all made before any array is written."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from p2ptree.errors import InputError
from p2ptree.planning.planner import whole_number
from p2ptree.runtime.tables import ALL_REDUCE, ITEM_BYTES, MAX_DEVICES, OP_CODES, OPS, REDUCE, TYPE_NAMES
from p2ptree.runtime.views import View

_LISTS = (list, tuple)
_MAX_NBYTES = 2**44 - 1  # what a post can describe


def op_code(op: object) -> int:
    if not isinstance(op, str) or op not in OP_CODES:
        raise InputError(f"op is {op!r}; choose one of {', '.join(map(repr, OPS))}")
    return OP_CODES[op]


def number_below(value: object, limit: int, name: str) -> int:
    number = value if type(value) is int else whole_number(value, name)
    if not 0 <= number < limit:
        raise InputError(f"{name} is {number}; choose from 0 to {limit - 1}")
    return number


def device_count(value: object, name: str) -> int:
    count = value if type(value) is int else whole_number(value, name)
    if not 1 <= count <= MAX_DEVICES:
        raise InputError(f"{name} is {count}; p2ptree joins 1 to {MAX_DEVICES} devices on one machine")
    return count


def seconds(timeout: object) -> float:
    if (
        isinstance(timeout, bool)
        or not isinstance(timeout, numbers.Real)
        or not 0 < float(timeout) < math.inf
    ):
        raise InputError(f"timeout is {timeout!r}; give a positive, finite number of seconds")
    return float(timeout)


def one_each(values: object, count: int | None, name: str) -> Sequence[Any]:
    """A list with an entry for each device."""
    if not isinstance(values, _LISTS):
        raise InputError(f"{name} is a {type(values).__name__}; pass a list with one entry for each device")
    if count is not None and len(values) != count:
        raise InputError(f"{name} has {len(values)} entries for {count} devices; pass one for each")
    return values


def writes(collective: int, rank: int, root: int) -> bool:
    """Whether the call, made in place, changes that rank's array."""
    return collective == ALL_REDUCE or (rank == root) == (collective == REDUCE)


def place_name(gpu: int | None) -> str:
    return "in host memory" if gpu is None else f"on GPU {gpu}"


def check_alike(view: View, name: str, model: View, model_name: str) -> None:
    if view.type != model.type:
        kinds = f"{name} is {TYPE_NAMES[view.type]}, {model_name} is {TYPE_NAMES[model.type]}"
        raise InputError(f"{kinds}; cast them to one type")
    if view.nbytes != model.nbytes:
        raise InputError(
            f"{name} has {view.count} elements, {model_name} has {model.count}; make them one size"
        )
    if (view.gpu is None) != (model.gpu is None):
        places = f"{name} is {place_name(view.gpu)}, {model_name} is {place_name(model.gpu)}"
        raise InputError(f"{places}; put all in host memory or all on GPUs")


def check_size(view: View, name: str) -> None:
    if view.nbytes > _MAX_NBYTES:
        raise InputError(f"{name} has {view.nbytes} bytes, and one call takes under 16 TiB; split it")


def check_writable(view: View, name: str) -> None:
    if not view.writable:
        raise InputError(f"{name} is read-only; pass a writable copy")
    if not view.contiguous and _may_overlap_itself(view):
        raise InputError(f"{name} has elements that share memory, as after a broadcast; pass a copy")


def _may_overlap_itself(view: View) -> bool:
    span = ITEM_BYTES[view.type]
    for stride, length in sorted(zip(map(abs, view.strides), view.shape, strict=True)):
        if length > 1 and stride < span:
            return view.nbytes > 0
        span += stride * (length - 1)
    return False


def first_overlap(written: Sequence[View], only_read: Sequence[View] = ()) -> tuple[View, View] | None:
    """Two arrays that share memory, of which at least one is written."""
    views = [*written, *only_read]
    spans = sorted(map(_span, views, range(len(views))))
    for position, (_, end, i) in enumerate(spans, 1):
        while position < len(spans) and spans[position][0] < end:
            first, second = sorted((i, spans[position][2]))
            if first < len(written) and np.shares_memory(views[first].window(), views[second].window()):
                return views[first], views[second]
            position += 1
    return None


def _span(view: View, index: int) -> tuple[int, int, int]:
    if view.contiguous:
        return view.address, view.address + view.nbytes, index
    return *np.lib.array_utils.byte_bounds(view.window()), index
