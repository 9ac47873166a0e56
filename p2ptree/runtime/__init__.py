"""Runs plans: in one process with a Reducer, or among processes with a Communicator."""

from p2ptree.runtime.communicator import Communicator
from p2ptree.runtime.reducer import Reducer, all_reduce

__all__ = ["Communicator", "Reducer", "all_reduce"]
