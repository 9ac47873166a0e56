"""The CPU engine of a Communicator."""

import ctypes
import math
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from p2ptree import _native
from p2ptree.planning import Rung
from p2ptree.runtime.board import Board
from p2ptree.runtime.cpu.plans import forests_of
from p2ptree.runtime.gathering import gather
from p2ptree.runtime.job import Job, whole_pages
from p2ptree.runtime.lanes import compile_rung, limits_of
from p2ptree.runtime.layout import HOST, Layout, Tuning
from p2ptree.runtime.messages import Call
from p2ptree.runtime.tables import ALL_REDUCE, MISMATCH, SUM, last_finished
from p2ptree.runtime.views import view_of, window
from p2ptree.runtime.wording import EMPTY

# A chunk is still in the second-level cache when it is summed. docs/performance.md has the measurements.
TUNING = Tuning(workers=1, least_chunk_bytes=16 << 10, slot_bytes=64 << 10, ring_budget_bytes=12 << 20)
_EXCHANGE_BUDGET_BYTES = 3 << 20  # a rank

T = TypeVar("T")


def _exchange_slot_bytes(layout: Layout) -> int:
    """An exchange has half as many slots as a ring, so they can be twice as large."""
    slot_bytes = 2 * layout.tuning.slot_bytes
    while _native.Exchange.bytes_for(layout.size, slot_bytes) > layout.size * _EXCHANGE_BUDGET_BYTES:
        slot_bytes //= 2
    return slot_bytes


def scratch_bytes(layout: Layout) -> int:
    """Of all ranks together: the layout, and after it the exchange."""
    return layout.region_bytes[HOST] + _native.Exchange.bytes_for(layout.size, _exchange_slot_bytes(layout))


class RankEngine:
    """The engine still works after a MismatchError, but not after a PeerError."""

    def __init__(self, job: Job, ladder: Sequence[Rung], tuning: Tuning = TUNING) -> None:
        self._job, self.ladder = job, ladder
        layout = Layout(job.size, [compile_rung(rung, tuning.workers) for rung in ladder], tuning, peers=None)
        self.board = Board(job.shared_memory(scratch_bytes(layout)), layout)
        base, slot_bytes = self.board.memory.address, _exchange_slot_bytes(layout)
        boxes, least_chunk_bytes = base + layout.region_bytes[HOST], min(tuning.least_chunk_bytes, slot_bytes)
        exchange = _native.Exchange(job.rank, job.size, boxes, least_chunk_bytes, slot_bytes)
        member = base + layout.members[job.rank].offset
        table = layout.table(job.rank, {HOST: base}, job.timeout_s)
        ctypes.memmove(member, table, len(table))
        # A launcher that pins each rank to a core leaves it one, so that number says nothing.
        cores = len(os.sched_getaffinity(0))
        crowded = job.size > (cores if cores > 1 else os.cpu_count() or 1)
        self._rank = _native.Rank(
            member, base + layout.bell.offset, limits_of(ladder), forests_of(ladder), exchange, crowded
        )
        self.try_all_reduce = self._rank.try_all_reduce
        self.also_watch: Callable[[], None] | None = None
        self._segments = 0

    def look_out(self) -> None:
        """Called every few milliseconds of a wait."""
        self.board.heed(self._job.rank, self._job.departures())
        if self.also_watch:
            self.also_watch()

    def run(
        self, call: Call, inputs: Sequence[int], outputs: Sequence[int], streams: Sequence[int] = ()
    ) -> None:
        if outcome := self._rank.run(*call, inputs[0], outputs[0], self.look_out):
            self.fail(outcome)

    def fail(self, outcome: int) -> None:
        job = self._job
        if outcome == MISMATCH:
            # Read before recovering, which lets the other ranks go on and post again.
            error = self.board.mismatch(last_finished(self.board.statuses[job.rank]))
            if not self._rank.recover(self.look_out):
                raise error
        raise self.board.loss(job.rank, job.departures(), job.timeout_s)

    def gather(self, value: T, value_type: type[T], purpose: int) -> list[T]:
        """Every rank's value."""

        def add_up(array: NDArray[Any]) -> None:
            view = view_of(array, "the array")
            self.run((ALL_REDUCE, view.nbytes, view.type, SUM, purpose), [view.address], [view.address])

        return gather(value, value_type, self._job.rank, self._job.size, add_up)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        part_bytes = whole_pages(max(self.gather(math.prod(shape) * dtype.itemsize, int, EMPTY)))
        memory = self._job.shared_memory(part_bytes * self._job.size)
        self._segments += 1
        self._rank.add_segment(self._segments, memory.address, part_bytes)
        part = _Part()
        offset = self._job.rank * part_bytes
        weakref.finalize(
            part, _release, weakref.ref(self), memory, offset, part_bytes, os.getpid()
        ).atexit = False
        return window(memory.address + offset, dtype, shape, None, part)


class _Part:
    """Lives as long as an array from `empty` and the views of it."""


def _release(
    engine: "weakref.ref[RankEngine]", memory: _native.Mapping, offset: int, nbytes: int, pid: int
) -> None:
    if (alive := engine()) is not None:
        alive._rank.remove_segment(memory.address, nbytes)
    if pid == os.getpid():
        memory.give_back(offset, nbytes)
