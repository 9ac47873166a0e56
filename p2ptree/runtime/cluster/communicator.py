"""A Communicator for a job whose ranks may be on any number of machines."""

from collections.abc import Callable

from p2ptree.runtime import arguments, lifetime
from p2ptree.runtime.cluster.leaders import Network
from p2ptree.runtime.cluster.machines import Machines
from p2ptree.runtime.cluster.membership import ClusterMembership
from p2ptree.runtime.communicator import Communicator


def open_communicator(
    name: str, machines: Machines, connect: Callable[[], Network | None], device: int | None, timeout_s: float
) -> Communicator:
    """Where there are several machines, all ranks call `connect`, which gives each leader its network."""
    arguments.device_count(max(map(len, machines.members)), "the number of ranks on one machine")
    if not machines.others:
        return Communicator(name, machines.rank, machines.size, device, timeout_s)
    member = ClusterMembership(f"{name}-{machines.own}", machines, connect(), device, timeout_s)
    return _Cluster(member, machines, device)


class _Cluster(Communicator):
    _member: ClusterMembership

    def __init__(self, member: ClusterMembership, machines: Machines, device: int | None) -> None:
        self.rank, self.size, self.device, self._member = machines.rank, machines.size, device, member
        lifetime.keep(self, member)
