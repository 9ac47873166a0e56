"""The CPU engine of a Communicator."""

import ctypes
import os
import weakref
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from p2ptree._native import Call, Exchange, Mapping, Rank
from p2ptree.planning import Rung
from p2ptree.runtime.calls.views import window
from p2ptree.runtime.engines.board import Board
from p2ptree.runtime.engines.interface import HostEngine
from p2ptree.runtime.membership.failure import Failure
from p2ptree.runtime.membership.lifelines import whole_pages
from p2ptree.runtime.membership.membership import Membership
from p2ptree.runtime.schedules.ladders import forests_of, limits_of
from p2ptree.runtime.schedules.lanes import compile_rung
from p2ptree.runtime.schedules.layout import HOST, Layout, Tuning
from p2ptree.runtime.tables import MISMATCH

# A chunk is still in the second-level cache when it is summed. docs/performance.md has the measurements.
TUNING = Tuning(workers=1, least_chunk_bytes=16 << 10, slot_bytes=64 << 10, ring_budget_bytes=12 << 20)
_EXCHANGE_BUDGET_BYTES = 3 << 20  # a rank


def _exchange_slot_bytes(layout: Layout) -> int:
    """An exchange has half as many slots as a ring, so they can be twice as large."""
    slot_bytes = 2 * layout.tuning.slot_bytes
    while Exchange.bytes_for(layout.size, slot_bytes) > layout.size * _EXCHANGE_BUDGET_BYTES:
        slot_bytes //= 2
    return slot_bytes


def scratch_bytes(layout: Layout) -> int:
    """Of all ranks together: the layout, and after it the exchange."""
    return layout.region_bytes[HOST] + Exchange.bytes_for(layout.size, _exchange_slot_bytes(layout))


class SharedMemoryEngine(HostEngine):
    """It still works after a MismatchError, but not after a PeerError."""

    native: Rank

    def __init__(self, membership: Membership, ladder: Sequence[Rung], tuning: Tuning = TUNING) -> None:
        self.membership, self.ladder = membership, ladder
        self.rank, self.size = rank, size = membership.rank, len(membership.numbers)
        layout = Layout(size, [compile_rung(rung, tuning.workers) for rung in ladder], tuning, peers=None)
        self.board = Board(layout, scratch_bytes(layout), membership)
        base, slot_bytes = self.board.memory.address, _exchange_slot_bytes(layout)
        boxes, least_chunk_bytes = base + layout.region_bytes[HOST], min(tuning.least_chunk_bytes, slot_bytes)
        exchange = Exchange(rank, size, boxes, least_chunk_bytes, slot_bytes)
        member, table = base + layout.members[rank].offset, layout.table(rank, {HOST: base})
        ctypes.memmove(member, table, len(table))
        # A launcher that pins each rank to a core leaves it one, so that number says nothing.
        cores = len(os.sched_getaffinity(0))
        crowded = size > (cores if cores > 1 else os.cpu_count() or 1)
        bell = base + layout.bell.offset
        self.native = Rank(member, bell, limits_of(ladder), forests_of(ladder), exchange, crowded)
        membership.lookouts.append(self.board.abort_lost_calls)
        self._segments = 0

    def run(self, call: Call) -> None:
        if outcome := self.native.run(call, self.membership):
            self.raise_for(outcome)

    def raise_for(self, outcome: int) -> NoReturn:
        membership = self.membership
        if outcome == MISMATCH:
            # Read before recovering, which lets the other ranks go on and post again.
            mismatch = self.board.mismatch(self.board.last_finished(self.rank))
            if not self.native.recover(membership.wait_s, membership):
                raise membership.in_step(mismatch.error())
        raise membership.fail(self.blame(membership.timeout_s))

    def agree(self, words: str, wait: bool = True) -> None:
        self.run(self.board.agreement(words))

    def blame(self, limit_s: float) -> Failure:
        return self.board.loss(self.rank, limit_s)

    def empty(self, shape: Sequence[int], dtype: np.dtype[Any], largest_bytes: int) -> NDArray[Any]:
        """All of the machine's ranks call this, with the size of the largest of their arrays."""
        part_bytes = whole_pages(largest_bytes)
        memory = self.membership.shared_memory(part_bytes * self.size)
        own_part = memory.address + self.rank * part_bytes
        self._segments += 1
        self.native.add_segment(self._segments, memory.address, part_bytes)
        owner = _Owner()
        weakref.finalize(owner, _forget, self.native, own_part, memory).atexit = False
        return window(own_part, dtype, shape, None, owner)


class _Owner:
    """Lives as long as an array from `empty` and the views of it."""


def _forget(rank: Rank, own_part: int, memory: Mapping) -> None:
    """`memory` stays mapped until now, so that no other array is taken for this one."""
    rank.remove_segment(own_part)
