"""Jobs on several machines: reduce inside each, cross the network once, broadcast inside."""

from p2ptree.runtime.cluster.communicator import open_communicator
from p2ptree.runtime.cluster.machines import Machines, machine_id

__all__ = ["Machines", "machine_id", "open_communicator"]
