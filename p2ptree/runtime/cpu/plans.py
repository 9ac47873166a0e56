"""The plans that suit a CPU, where every device is as near as any other."""

from collections.abc import Sequence

from p2ptree.planning import Edge, Plan, Rung, Tree
from p2ptree.planning.model import ONE_SHOT_MAX_DEVICES
from p2ptree.runtime.lanes import Branch, ranked_trees

# In one shot every rank reads all inputs, which was measured to be quickest while together they are this
# small. Two ranks save less by it, since their second trip waits for no third rank.
_ONE_SHOT_TOTAL_BYTES, _ONE_SHOT_PAIR_BYTES = 24 << 10, 4 << 10


def _star(root: int, devices: Sequence[int], share: float) -> Tree:
    return Tree(root, share, tuple(Edge(root, child, "host") for child in devices if child != root))


def cpu_ladder(devices: Sequence[int]) -> tuple[Rung, ...]:
    """One shot, then a star on each device, so that each sums an equal part."""
    stars = tuple(_star(root, devices, 1 / len(devices)) for root in devices)
    large = Rung(None, Plan("forest", tuple(devices), stars))
    if not 1 < len(devices) <= ONE_SHOT_MAX_DEVICES:
        return (large,)
    small = Plan("one-shot", tuple(devices), (_star(devices[0], devices, 1.0),), one_shot=True)
    total_bytes = _ONE_SHOT_PAIR_BYTES if len(devices) == 2 else _ONE_SHOT_TOTAL_BYTES
    return Rung(total_bytes // len(devices), small), large


def forests_of(ladder: Sequence[Rung]) -> list[list[tuple[int, int, list[Branch]]]]:
    """The plans as native/cpu/forest.h takes them."""
    return [[(*tree.share, tree.branches()) for tree in ranked_trees(rung.plan)] for rung in ladder]
