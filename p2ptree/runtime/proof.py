"""The proof of one pair's peer access, for diagnosis. Importing this module loads CuPy."""

from p2ptree.runtime.cuda.fabric import EdgeFault
from p2ptree.runtime.cuda.group import Group
from p2ptree.runtime.cuda.kernel import block_threads
from p2ptree.runtime.cuda.memory import peer_access
from p2ptree.runtime.cuda.queue import launch_order
from p2ptree.runtime.cuda.trial import faults_of_edges

__all__ = ["EdgeFault", "prove_pair"]


def prove_pair(a: int, b: int, timeout_s: float) -> list[EdgeFault]:
    """Tries both directions between two CUDA ordinals, and gives their peer connections back.

    A wedged driver can block for ever, so callers that must end run this in a child process.
    """
    gpus = {0: a, 1: b}
    with launch_order:
        try:
            faults = faults_of_edges(Group(gpus, timeout_s), [(0, 1)], min(map(block_threads, (a, b))))
        finally:
            peer_access.turn_off_idle((a, b))
    return [fault._replace(source=gpus[fault.source], target=gpus[fault.target]) for fault in faults]
