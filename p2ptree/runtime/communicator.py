"""Collectives among the processes of one machine, a device each."""

import hashlib
import math
import os
from collections.abc import Iterable, Sequence
from types import TracebackType
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from p2ptree.errors import InputError, MismatchError
from p2ptree.planning.planner import whole_number
from p2ptree.runtime import arguments, averaging, lifetime
from p2ptree.runtime.averaging import Entry
from p2ptree.runtime.membership import Membership
from p2ptree.runtime.tables import ALL_REDUCE, AVG, BROADCAST, REDUCE, dtype_of
from p2ptree.runtime.views import View, type_code, view_of
from p2ptree.runtime.wording import AVERAGE, EMPTY


class Communicator:
    """One of `size` ranks of the job `name`. Opening waits for all of them.

    `device` is this rank's CUDA ordinal, or None for the CPU. A rank with a GPU can pass host arrays too.
    All ranks make the same calls in the same order; where they do not, all raise MismatchError and no
    array is written. A rank that dies, or is more than `timeout` seconds late, makes the others raise
    PeerError, as does every call after that.

    A call on a GPU returns before its kernel ends. The result is ready for later work on the same stream,
    and an error is raised by the next call, `synchronize` or `close`. Threads take turns.
    """

    def __init__(
        self, name: str, rank: int, size: int, device: int | None = None, timeout: float = 600
    ) -> None:
        if not isinstance(name, str) or not name:
            raise InputError(f"name is {name!r}; give the job a name, the same on all of its ranks")
        self.size = arguments.device_count(size, "size")
        self.rank = arguments.number_below(rank, self.size, "rank")
        self.device = None if device is None else whole_number(device, "device")
        self._member = Membership(name, self.rank, self.size, self.device, arguments.seconds(timeout))
        lifetime.keep(self, self._member)

    def all_reduce(self, array: Any, op: str = "sum", *, stream: Any = None) -> None:
        """The array becomes the sum, avg, prod, min or max over all ranks."""
        if stream is not None or not self._member.try_quickly(ALL_REDUCE, array, op, 0):
            self._call(ALL_REDUCE, array, op, 0, stream)

    def reduce(self, array: Any, op: str = "sum", *, root: int = 0, stream: Any = None) -> None:
        """Like `all_reduce`, but only the root's array is written."""
        if stream is not None or not self._member.try_quickly(REDUCE, array, op, root):
            self._call(REDUCE, array, op, root, stream)

    def broadcast(self, array: Any, root: int = 0, *, stream: Any = None) -> None:
        """The array becomes a copy of the root's."""
        if stream is not None or not self._member.try_quickly(BROADCAST, array, "sum", root):
            self._call(BROADCAST, array, "sum", root, stream)

    def barrier(self) -> None:
        """Returns when all ranks have called it, and this rank's earlier calls have ended."""
        with self._member:
            self._member.barrier()

    def average(self, arrays: Sequence[Any]) -> list[Any]:
        """Averages each position of the ranks' lists, in place, and returns the list.

        None counts as zeros and is replaced by the average, unless every rank has None there.
        """
        member = self._member
        with member:
            with member.checking():
                views = averaging.views_of(arrays, "arrays")
                averaging.check_apart([views], ["arrays"])
                for position, view in enumerate(views):
                    self._check_place(view, f"arrays[{position}]")
            member.announce_host_call(AVERAGE, wait=False)
            entries = averaging.merge_entries(self._all_entries(views), "rank {}", MismatchError)
            complete: list[Any] = averaging.fill_in(arrays, views, entries, self.device)
            averaging.average(
                [views],
                lambda messages, streams: member.send(ALL_REDUCE, AVG, 0, messages[0], True, streams[0]),
            )
        return complete

    def empty(self, shape: int | Iterable[int], dtype: Any = "float32") -> NDArray[Any]:
        """A NumPy array that the other ranks reach without a copy. All ranks call this.

        A call is quickest when every rank passes its array from the same `empty`, or a contiguous part of
        it. The array stays valid after `close`.
        """
        with self._member:
            with self._member.checking():
                element = dtype_of(type_code(dtype, "dtype"))
                lengths = _lengths(shape, element)
            self._member.announce_host_call(EMPTY, wait=False)
            return self._member.host.empty(lengths, element)

    def synchronize(self) -> None:
        """Waits for this rank's GPU calls, and raises what went wrong in them."""
        with self._member:
            self._member.synchronize()

    def close(self) -> None:
        """Synchronizes, then leaves the job and frees everything."""
        lifetime.release(self._member, abandon=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        lifetime.release(self._member, abandon=kind not in (None, SystemExit))

    def _call(self, collective: int, array: Any, op: object, root: object, stream: Any) -> None:
        member = self._member
        with member:
            with member.checking():
                op_code, root_rank = arguments.op_code(op), arguments.number_below(root, self.size, "root")
                view = view_of(array, "the array")
                writes = arguments.writes(collective, self.rank, root_rank)
                if writes:
                    arguments.check_writable(view, "the array")
                arguments.check_size(view, "the array")
                self._check_place(view, "the array")
                stream_handle = member.stream_for(view, stream)
            member.send(collective, op_code, root_rank, view, writes, stream_handle)

    def _check_place(self, view: View | None, name: str) -> None:
        if view is not None and view.gpu is not None and view.gpu != self.device:
            raise InputError(
                f"{name} is on GPU {view.gpu}, but the communicator was opened with device={self.device}; "
                f"move the array, or pass device={view.gpu}"
            )

    def _all_entries(self, views: Sequence[View | None]) -> list[list[Entry | None]]:
        """Each rank's entries. Usually they are the same, which a digest shows more cheaply."""
        entries, gather = averaging.entries_of(views), self._member.gather
        digest = hashlib.blake2b(msgspec.msgpack.encode(entries), digest_size=16).digest()
        if len(set(gather(digest, bytes, AVERAGE))) == 1:
            return [entries]
        return gather(entries, list[Entry | None], AVERAGE)


def _lengths(shape: int | Iterable[int], dtype: np.dtype[Any]) -> tuple[int, ...]:
    lengths = tuple(
        whole_number(n, "a length of shape") for n in (shape if isinstance(shape, Iterable) else [shape])
    )
    if any(length < 0 for length in lengths):
        raise InputError(f"shape is {lengths}; give lengths of 0 or more")
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if (nbytes := math.prod(lengths) * dtype.itemsize) > memory_bytes:
        raise InputError(
            f"shape {lengths} needs {nbytes} bytes and this machine has {memory_bytes}; ask for less"
        )
    return lengths
