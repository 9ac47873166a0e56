"""The ranks' Status records, and the failures that they explain."""

import ctypes
import time

from p2ptree._native import Call, Mapping, has_arrived, posted_call
from p2ptree.runtime.calls.collectives import call_named, label_of
from p2ptree.runtime.membership.failure import Failure, disagreement, likeliest_cause
from p2ptree.runtime.membership.membership import Membership
from p2ptree.runtime.membership.waiting import wait_until
from p2ptree.runtime.tables import AGREEMENT, FIRST_COUNT, Note, Status

_STALE_HEARTBEAT_S = 1.0
_POST_DELAY_S = 0.1  # a post to host memory can land a moment after the same post to a peer


class Board:
    """Holds an engine's shared host memory, which begins with the records."""

    def __init__(self, size: int, nbytes: int, membership: Membership) -> None:
        self.memory: Mapping = membership.shared_memory(nbytes)
        self.statuses = list((Status * size).from_address(self.memory.address))
        self._membership = membership
        self._noted: dict[str, tuple[int, Call]] = {}  # with the note's slot; the least recent first

    def agreement(self, words: str, gpu: int | None = None, stream: int = 0) -> Call:
        """Only a label is posted. The words go in a note, where the others find them after a mismatch."""
        noted = self._noted.pop(words, None)
        if noted is None:
            notes, label = self.statuses[self._membership.rank].notes, label_of(words)
            slot = len(self._noted)
            if slot == len(notes):
                slot, _ = self._noted.pop(next(iter(self._noted)))
            notes[slot] = Note(label, words.encode(errors="replace")[: Note.words.size - 1])
            noted = slot, Call(AGREEMENT, 0, 0, 0, 0, [(0, 0, gpu, stream)], label=label)
        self._noted[words] = noted
        return noted[1]

    def last_finished(self, rank: int) -> int:
        return max(int(self.statuses[rank].finished), FIRST_COUNT)

    def waited_for_s(self) -> list[float]:
        status = self.statuses[self._membership.rank]
        return [(status.waited_ns[rank] + status.gated_ns[rank]) / 1e9 for rank in range(len(self.statuses))]

    def abort_lost_calls(self) -> None:
        """Gives up the calls that a departed rank left unfinished. Earlier ones can still complete."""
        status = self.statuses[self._membership.rank]
        for gone in self._membership.departures().keys() - {self._membership.rank}:
            first_lost = self.last_finished(gone) + 1
            if not 0 < status.abort_from <= first_lost:
                status.abort_from = first_lost

    def departure_before(self, number: int) -> Failure | None:
        """That of a rank which went without finishing the call."""
        departures = sorted(self._membership.departures().items())
        gone = [why for r, why in departures if r != self._membership.rank and self.last_finished(r) < number]
        return likeliest_cause(gone) if gone else None

    def mismatch(self, number: int) -> Failure:
        ranks = range(len(self.statuses))
        wait_until(lambda: all(self._posted(rank, number) for rank in ranks), _POST_DELAY_S)
        calls = [self._posted(rank, number) or "another call" for rank in ranks]
        return disagreement(zip(self._membership.numbers, calls, strict=False))

    def _posted(self, rank: int, number: int) -> str | None:
        status = self.statuses[rank]
        call = posted_call(ctypes.addressof(status), number)
        if call is None or call.collective != AGREEMENT:
            return None if call is None else call_named(call)
        notes = (note.words.decode(errors="ignore") for note in status.notes if note.label == call.label)
        return next(notes, None)

    def loss(self, rank: int, timeout_s: float) -> Failure:
        """Why the rank's next call could not finish."""
        number, numbers = self.last_finished(rank) + 1, self._membership.numbers
        behind = [r for r in range(len(self.statuses)) if r != rank and self.last_finished(r) < number]
        if departure := self.departure_before(number):
            return departure
        absent = [r for r in behind if not has_arrived(ctypes.addressof(self.statuses[r]), number)]
        if absent := absent or sorted({status.absent - 1 for status in self.statuses if status.absent}):
            late = self._not_waiting(absent, timeout_s) or absent
            return Failure("late", [numbers[r] for r in late], "", timeout_s)
        # A GPU has no heartbeat, so its kernel names the far end of the link that stalled.
        awaited = self.statuses[rank].awaited
        stopped = self._not_waiting(behind, timeout_s) if self.statuses[rank].heartbeat_ns else []
        stalled = stopped or ([awaited - 1] if awaited else behind or [rank])
        return Failure("stalled", [numbers[r] for r in stalled], f"call {number - FIRST_COUNT}", timeout_s)

    def _not_waiting(self, ranks: list[int], timeout_s: float) -> list[int]:
        """Leaves out the ranks that are only waiting for someone else."""
        stale_ns = time.monotonic_ns() - min(_STALE_HEARTBEAT_S, timeout_s / 2) * 1e9
        return [rank for rank in ranks if self.statuses[rank].heartbeat_ns < stale_ns]
