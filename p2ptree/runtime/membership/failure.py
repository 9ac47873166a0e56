"""The one record of a failure. It travels between ranks, and becomes an exception only at the surface."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Annotated, Literal

import msgspec

from p2ptree.errors import Error, InputError, MismatchError, PeerError

Kind = Literal[
    "died", "closed", "interrupted", "failed", "absent", "late", "stalled", "unreachable", "mismatch", "clash"
]
_DELAY_REMEDY = "Raise the timeout if such a delay is normal"
_WORDINGS: dict[Kind, str] = {
    "died": "{who} died{detail}",
    "closed": "{who} closed its communicator",
    "interrupted": "{who} was interrupted",
    "failed": "{who} failed: {detail}",
    "absent": "{who} did not join within {seconds:g} s: dead, stuck or slow to start{detail}",
    "late": "{who} did not reach the call within {seconds:g} s: stopped, stuck or slow. " + _DELAY_REMEDY,
    "stalled": "{who} began {detail} but sent nothing for {seconds:g} s. "
    "If no process was stopped, run `p2ptree doctor`",
    "unreachable": "{who} did not answer within {seconds:g} s: stopped, slow, or cut off from the network. "
    + _DELAY_REMEDY,
}
_LONGEST_DETAIL, _MOST_RANKS = 400, 256
MAX_MESSAGE_BYTES = 4096  # holds any shortened Failure, and what it is wrapped in


class Failure(msgspec.Struct, frozen=True, tag=True):
    """`ranks` are the culprits, by the numbers that the caller knows."""

    kind: Kind
    ranks: Sequence[Annotated[int, msgspec.Meta(ge=0)]] = ()
    detail: str = ""
    seconds: float = 0.0  # the timeout that ran out

    def error(self) -> Error:
        if self.kind == "mismatch":
            return MismatchError(self.detail)
        if self.kind == "clash":
            return InputError(self.detail)
        who = ranks_named(self.ranks) if self.ranks else "a rank"
        text = _WORDINGS[self.kind].format(who=who, detail=self.detail, seconds=self.seconds)
        return PeerError(text, self.ranks)

    def shortened(self) -> "Failure":
        detail = self.detail[:_LONGEST_DETAIL].encode(errors="replace").decode()
        return Failure(self.kind, self.ranks[:_MOST_RANKS], detail, self.seconds)


def failure_of(error: BaseException, rank: int) -> Failure:
    """What the others hear when that rank raises on its own."""
    if isinstance(error, KeyboardInterrupt):
        return Failure("interrupted", [rank])
    return Failure("failed", [rank], str(error) or type(error).__name__)


def likeliest_cause(departures: Sequence[Failure]) -> Failure:
    """Of several ranks' reasons for leaving. One that only closed may have done so because of the rest."""
    if deaths := [failure for failure in departures if failure.kind == "died"]:
        return Failure("died", sorted({rank for death in deaths for rank in death.ranks}), deaths[0].detail)
    return min(departures, key=lambda failure: failure.kind == "closed")


def disagreement(calls: Iterable[tuple[int, str]]) -> Failure:
    """From each rank's number and, in words, what it passed."""
    callers = defaultdict(list)
    for rank, call in calls:
        callers[call].append(rank)
    who = "; ".join(f"{ranks_named(ranks)} passed {call}" for call, ranks in callers.items())
    return Failure("mismatch", (), f"ranks disagree about a call, so no array was written: {who}")


def ranks_named(ranks: Iterable[int]) -> str:
    *others, last = sorted(ranks)
    return f"ranks {', '.join(map(str, others))} and {last}" if others else f"rank {last}"
