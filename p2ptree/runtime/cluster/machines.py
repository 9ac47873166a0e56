"""Which ranks can share memory, and how a machine's own rank numbers map to the job's."""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from p2ptree.errors import Error, MismatchError, PeerError
from p2ptree.runtime.wording import ranks_named

_RANKS_IN_TEXT = re.compile(r"\branks \d+(?:, \d+)* and \d+|\brank \d+")


def machine_id() -> bytes:
    """Equal for processes that one Communicator can join. Containers may share a host name, not this."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    namespaces = [os.readlink(f"/proc/self/ns/{kind}") for kind in ("net", "user")]
    return hashlib.blake2b(repr((boot, namespaces, os.geteuid())).encode(), digest_size=16).digest()


class Machines:
    """A job's ranks by machine, as one rank sees them. A machine's lowest rank is its leader."""

    def __init__(self, ids: Sequence[bytes], rank: int) -> None:
        by_id = defaultdict(list)
        for other, machine in enumerate(ids):
            by_id[machine].append(other)
        self.rank, self.size = rank, len(ids)
        self.members = list(by_id.values())
        self.leaders = [ranks[0] for ranks in self.members]
        self.own = self.holding(rank)
        self.others = [machine for machine in range(len(self.members)) if machine != self.own]
        self.neighbours = self.members[self.own]
        self.local_rank = self.neighbours.index(rank)

    def holding(self, rank: int) -> int:
        return next(machine for machine, ranks in enumerate(self.members) if rank in ranks)


def renumbered(error: Error, numbers: Sequence[int]) -> Error:
    """The error with each rank r called numbers[r]. An InputError quotes the caller, and is left alone."""

    def number(rank: int) -> int:
        return numbers[rank] if rank < len(numbers) else rank

    text = _RANKS_IN_TEXT.sub(
        lambda found: ranks_named(number(int(rank)) for rank in re.findall(r"\d+", found[0])), str(error)
    )
    if isinstance(error, PeerError):
        return PeerError(text, map(number, error.ranks))
    return MismatchError(text) if isinstance(error, MismatchError) else error


def check_same(calls: Sequence[str]) -> None:
    """`calls` says in words what each rank passed."""
    callers = defaultdict(list)
    for rank, call in enumerate(calls):
        callers[call].append(rank)
    if len(callers) > 1:
        who = "; ".join(f"{ranks_named(ranks)} passed {call}" for call, ranks in callers.items())
        raise MismatchError(f"ranks disagree about a call, so no array was written: {who}")


def absence(missing: Sequence[int], timeout_s: float) -> PeerError:
    return PeerError(
        f"{ranks_named(missing)} did not join within {timeout_s:g} s: dead, stuck or slow to start", missing
    )
