"""Ladders: the plans that serve each range of sizes."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from itertools import combinations

from msgspec.structs import replace

from p2ptree.planning import Edge, Plan, Rung, Tree
from p2ptree.planning.model import ONE_SHOT_MAX_DEVICES, ONE_SHOT_MAX_NBYTES
from p2ptree.runtime.schedules.schedule import Branch, RankPair, schedule_of

# In one shot every rank reads all inputs, which was measured to be quickest while together they are this
# small. Two ranks save less by it, since their second trip waits for no third rank.
_ONE_SHOT_TOTAL_BYTES, _ONE_SHOT_PAIR_BYTES = 24 << 10, 4 << 10


def _star(root: int, devices: Sequence[int], share: float) -> Tree:
    return Tree(root, share, tuple(Edge(root, child, "host") for child in devices if child != root))


def cpu_ladder(devices: Sequence[int]) -> tuple[Rung, ...]:
    """Every device is as near as any other: one shot, then a star on each, to sum an equal part."""
    stars = tuple(_star(root, devices, 1 / len(devices)) for root in devices)
    large = Rung(None, Plan("forest", tuple(devices), stars))
    if not 1 < len(devices) <= ONE_SHOT_MAX_DEVICES:
        return (large,)
    small = Plan("one-shot", tuple(devices), (_star(devices[0], devices, 1.0),), one_shot=True)
    total_bytes = _ONE_SHOT_PAIR_BYTES if len(devices) == 2 else _ONE_SHOT_TOTAL_BYTES
    return Rung(total_bytes // len(devices), small), large


def forests_of(ladder: Sequence[Rung]) -> list[list[tuple[int, int, list[Branch]]]]:
    """The plans as native/cpu/forest.h takes them."""
    return [[(*segment.share, segment.branches()) for segment in schedule_of(rung.plan)] for rung in ladder]


def ladder_of(plan: Plan) -> tuple[Rung, ...]:
    """One plan for every size. Past its limits a one-shot star runs as a tree, with the same bits."""
    as_tree = Rung(None, replace(plan, one_shot=False))
    if plan.one_shot and len(plan.devices) <= ONE_SHOT_MAX_DEVICES:
        return Rung(ONE_SHOT_MAX_NBYTES, plan), as_tree
    return (as_tree,)


def plan_for(ladder: Sequence[Rung], nbytes: int | None) -> Plan:
    """None stands for a large message."""
    return ladder[-1 if nbytes is None else bisect_left(limits_of(ladder), nbytes)].plan


def limits_of(ladder: Sequence[Rung]) -> list[int]:
    return [rung.max_nbytes for rung in ladder if rung.max_nbytes is not None]


def peer_pairs(ladder: Sequence[Rung]) -> set[RankPair]:
    """The pairs between which some plan of the ladder uses peer access."""
    pairs: set[RankPair] = set()
    for plan in (rung.plan for rung in ladder):
        edges = (edge for tree in plan.trees for edge in tree.edges if edge.via != "host")
        used = {frozenset((edge.parent, edge.child)) for edge in edges}
        used.update(map(frozenset, plan.peers if plan.one_shot else ()))
        pairs.update(
            (a, b)
            for (a, first), (b, second) in combinations(enumerate(plan.devices), 2)
            if {first, second} in used
        )
    return pairs


def ladder_named(ladder: Sequence[Rung]) -> str:
    steps = []
    for rung in ladder:
        plan = rung.plan
        routes = Counter(edge.via for tree in plan.trees for edge in tree.edges)
        edges = ", ".join(f"{count} {via}" for via, count in sorted(routes.items())) or "none"
        size = f"up to {rung.max_nbytes} bytes" if rung.max_nbytes is not None else "any size beyond"
        steps.append(f"{size}: {plan.algorithm} (trees: {len(plan.trees)}; edges: {edges})")
    return "; ".join(steps)
