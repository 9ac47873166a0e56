"""A Communicator for a job whose ranks may be on any number of machines."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from p2ptree.runtime import arguments, averaging, lifetime
from p2ptree.runtime.averaging import Entry
from p2ptree.runtime.cluster.leaders import Network
from p2ptree.runtime.cluster.machines import Machines
from p2ptree.runtime.cluster.membership import ClusterMembership
from p2ptree.runtime.communicator import Communicator
from p2ptree.runtime.views import View


def open_communicator(
    name: str, machines: Machines, connect: Callable[[], Network], device: int | None, timeout_s: float
) -> Communicator:
    """Where there are several machines, each leader calls `connect`."""
    arguments.device_count(max(map(len, machines.members)), "the number of ranks on one machine")
    if not machines.others:
        return Communicator(name, machines.rank, machines.size, device, timeout_s)
    network = connect() if machines.local_rank == 0 else None
    member = ClusterMembership(f"{name}-{machines.own}", machines, network, device, timeout_s)
    return _Cluster(member, machines, device)


class _Cluster(Communicator):
    _member: ClusterMembership

    def __init__(self, member: ClusterMembership, machines: Machines, device: int | None) -> None:
        self.rank, self.size, self.device, self._member = machines.rank, machines.size, device, member
        lifetime.keep(self, member)

    def empty(self, shape: int | Iterable[int], dtype: Any = "float32") -> NDArray[Any]:
        """An ordinary array: shared ones are reduced where they lie, and a leader needs its sum elsewhere."""
        return np.zeros_like(super().empty(shape, dtype))

    def _all_entries(self, views: Sequence[View | None]) -> list[list[Entry | None]]:
        entries = averaging.entries_of(views)
        digest = hashlib.blake2b(msgspec.msgpack.encode(entries), digest_size=16).digest()
        if len(set(self._member.gather(digest, bytes))) == 1:
            return [entries]
        return self._member.gather(entries, list[Entry | None])
