"""Which of a job's ranks can share memory."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path


def machine_id() -> bytes:
    """Equal for processes that one Communicator can join. Containers may share a host name, not this."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    namespaces = [os.readlink(f"/proc/self/ns/{kind}") for kind in ("net", "user")]
    return hashlib.blake2b(repr((boot, namespaces, os.geteuid())).encode(), digest_size=16).digest()


class Machines:
    """A job's ranks by machine, as one rank sees them. A machine's lowest rank is its leader.

    Errors call each rank by its entry in `numbers`, as torch does the ranks of a subgroup.
    """

    def __init__(self, name: str, ids: Sequence[bytes], rank: int, numbers: Sequence[int]) -> None:
        by_id = defaultdict(list)
        for other, machine in enumerate(ids):
            by_id[machine].append(other)
        self.name, self.rank, self.size, self.numbers = name, rank, len(ids), numbers
        self.members = list(by_id.values())
        self.leaders = [ranks[0] for ranks in self.members]
        self.leader_numbers = [numbers[leader] for leader in self.leaders]
        self.own = self.holding(rank)
        self.others = [machine for machine in range(len(self.members)) if machine != self.own]
        self.neighbours = self.members[self.own]
        self.local_rank = self.neighbours.index(rank)

    def holding(self, rank: int) -> int:
        return next(machine for machine, ranks in enumerate(self.members) if rank in ranks)
