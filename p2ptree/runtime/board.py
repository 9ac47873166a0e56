"""The ranks' Status records, and the errors that they explain."""

import time
from collections import defaultdict
from collections.abc import Mapping

from p2ptree import _native
from p2ptree.errors import MismatchError, PeerError
from p2ptree.runtime.job import Departure
from p2ptree.runtime.layout import Layout
from p2ptree.runtime.tables import FIRST_COUNT, Status, has_arrived, last_finished, read_post
from p2ptree.runtime.wording import call_named, ranks_named

_STALE_HEARTBEAT_S = 1.0
_POST_DELAY_S = 0.1  # a post to host memory can land a moment after the same post to a peer


class Board:
    """Holds the host region of a layout, which begins with the records."""

    def __init__(self, memory: _native.Mapping, layout: Layout) -> None:
        self.memory = memory
        self.statuses: list[Status] = list(
            (Status * layout.size).from_address(memory.address + layout.statuses.offset)
        )

    def leave_note(self, rank: int, text: str) -> None:
        self.statuses[rank].note = text.encode(errors="replace")[: Status.note.size - 1]

    def abort(self, rank: int) -> None:
        self.statuses[rank].abort_from = 1

    def heed(self, rank: int, departures: Mapping[int, Departure]) -> None:
        """Gives up the calls that a departed rank left unfinished. Earlier ones can still complete."""
        status = self.statuses[rank]
        for gone in departures.keys() - {rank}:
            first_lost = last_finished(self.statuses[gone]) + 1
            if not 0 < status.abort_from <= first_lost:
                status.abort_from = first_lost

    def mismatch(self, number: int) -> MismatchError:
        if not all(read_post(status, number) for status in self.statuses):
            time.sleep(_POST_DELAY_S)
        calls = defaultdict(list)
        for rank, status in enumerate(self.statuses):
            post = read_post(status, number)
            calls[call_named(post, status.note.decode(errors="ignore")) if post else "another call"].append(
                rank
            )
        who = "; ".join(f"{ranks_named(ranks)} passed {call}" for call, ranks in calls.items())
        return MismatchError(f"ranks disagree about a call, so no array was written: {who}")

    def loss(self, rank: int, departures: Mapping[int, Departure], timeout_s: float) -> PeerError:
        """Why the rank's next call could not finish."""
        number = last_finished(self.statuses[rank]) + 1
        behind = [r for r, status in enumerate(self.statuses) if r != rank and last_finished(status) < number]
        if gone := [departures[r] for r in behind if r in departures]:
            reasons = dict.fromkeys(departure.reason for departure in gone)
            return PeerError("; ".join(reasons), {r for departure in gone for r in departure.blamed})
        if self.statuses[rank].abort_from:
            return PeerError(f"rank {rank} gave up a call that had not finished", [rank])

        if absent := [r for r in behind if not has_arrived(self.statuses[r], number)]:
            late = self._not_waiting(absent, timeout_s) or absent
            return PeerError(
                f"{ranks_named(late)} did not reach the call within {timeout_s:g} s: stopped, stuck or slow. "
                "Raise the timeout if such a delay is normal",
                late,
            )
        # A GPU has no heartbeat, so its kernel names the far end of the link that stalled.
        awaited = self.statuses[rank].awaited
        stopped = self._not_waiting(behind, timeout_s) if self.statuses[rank].heartbeat_ns else []
        stalled = stopped or ([awaited - 1] if awaited else behind or [rank])
        return PeerError(
            f"{ranks_named(stalled)} began call {number - FIRST_COUNT} but sent nothing for {timeout_s:g} s. "
            "If no process was stopped, run `p2ptree doctor`",
            stalled,
        )

    def _not_waiting(self, ranks: list[int], timeout_s: float) -> list[int]:
        """Leaves out the ranks that are only waiting for someone else."""
        stale_ns = time.monotonic_ns() - min(_STALE_HEARTBEAT_S, timeout_s / 2) * 1e9
        return [rank for rank in ranks if self.statuses[rank].heartbeat_ns < stale_ns]
