"""Compiles plans to lanes, in which a device is its rank: its position in the plan's devices."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, combinations, pairwise

from msgspec.structs import replace

from p2ptree.planning import Plan, Rung, Tree
from p2ptree.planning.model import ONE_SHOT_MAX_DEVICES, ONE_SHOT_MAX_NBYTES
from p2ptree.runtime.tables import DOWN, ROOT, SHARE_BITS, UP

RankPair = tuple[int, int]  # the lower rank first
Branch = tuple[int, int, list[int]]  # a rank, its shift, its children


@dataclass(eq=False, slots=True)
class Channel:
    """One direction of one tree edge, for one slice."""

    sender: int
    receiver: int
    by_host: bool
    upward: bool = False
    below: int = 0  # a bit for each rank in the subtree under the edge


@dataclass(slots=True)
class Lane:
    rank: int
    role: int
    share: tuple[int, int]
    sources: list[Channel]
    targets: list[Channel]
    shift: int = 0
    slice: int = 0
    slices: int = 1

    @property
    def work(self) -> float:
        """In proportion to the bytes that the lane reads and writes."""
        accesses = len(self.sources) + len(self.targets) + (2 if self.role == ROOT else 1)
        return accesses * (self.share[1] - self.share[0]) / self.slices


@dataclass
class Program:
    """A compiled plan. A one-shot plan has the order of adding in place of lanes."""

    lanes: list[Lane] = field(default_factory=list)
    order: tuple[int, ...] = ()
    max_nbytes: int | None = None


def shift_of(below: int) -> int:
    """ceil(log2(the devices of a subtree))."""
    return (below.bit_count() - 1).bit_length()


class RankedTree:
    """A plan's tree in ranks, with its range of the message."""

    def __init__(self, tree: Tree, ranks: dict[int, int], share: tuple[int, int]) -> None:
        self.root, self.share = ranks[tree.root], share
        self.children: dict[int, list[int]] = defaultdict(list)
        self.by_host = {ranks[edge.child]: edge.via == "host" for edge in tree.edges}
        for edge in tree.edges:
            self.children[ranks[edge.parent]].append(ranks[edge.child])
        self.top_down = [self.root]
        for rank in self.top_down:
            self.top_down += self.children[rank]
        self.below: dict[int, int] = {}
        for rank in reversed(self.top_down):
            self.below[rank] = 1 << rank | sum(self.below[child] for child in self.children[rank])

    def branches(self) -> list[Branch]:
        """The root and the devices that have children, each after its children."""
        ranks = [rank for rank in reversed(self.top_down) if self.children[rank] or rank == self.root]
        return [(rank, shift_of(self.below[rank]), self.children[rank]) for rank in ranks]

    def lanes(self, slice_: int = 0, slices: int = 1) -> Iterator[Lane]:
        up: dict[int, Channel] = {}
        down: dict[int, Channel] = {}
        for rank in self.top_down:
            children = self.children[rank]
            for child in children:
                up[child] = Channel(child, rank, self.by_host[child], True, self.below[child])
                down[child] = Channel(rank, child, self.by_host[child], False, self.below[child])
            sources, targets = [up[child] for child in children], [down[child] for child in children]
            place = (shift_of(self.below[rank]), slice_, slices)
            if rank == self.root:
                yield Lane(rank, ROOT, self.share, sources, targets, *place)
            else:
                yield Lane(rank, UP, self.share, sources, [up[rank]], *place)
                yield Lane(rank, DOWN, self.share, [down[rank]], targets, *place)


def ranked_trees(plan: Plan) -> list[RankedTree]:
    ranks = {device: rank for rank, device in enumerate(plan.devices)}
    ends = list(accumulate((tree.share for tree in plan.trees), initial=0.0))
    shares = pairwise(round(end / ends[-1] * 2**SHARE_BITS) for end in ends)
    trees = [RankedTree(tree, ranks, share) for tree, share in zip(plan.trees, shares, strict=True)]
    return [tree for tree in trees if tree.share[0] < tree.share[1]]


def compile_rung(rung: Rung, workers: int) -> Program:
    """Cuts each tree into enough slices that no lane is more than one worker's part of its device's work."""
    trees = ranked_trees(rung.plan)
    if rung.plan.one_shot:
        return Program(order=tuple(trees[0].top_down), max_nbytes=rung.max_nbytes)
    whole = [list(tree.lanes()) for tree in trees]
    work: dict[int, float] = defaultdict(float)
    for lane in (lane for lanes in whole for lane in lanes):
        work[lane.rank] += lane.work
    program = Program(max_nbytes=rung.max_nbytes)
    for tree, lanes in zip(trees, whole, strict=True):
        slices = math.ceil(workers * max(lane.work / work[lane.rank] for lane in lanes))
        program.lanes += (
            lanes if slices == 1 else (lane for s in range(slices) for lane in tree.lanes(s, slices))
        )
    return program


def deal(lanes: Sequence[Lane], workers: int) -> list[list[Lane]]:
    """Shares a device's lanes among its workers, heaviest first.

    A short message uses only the first slices, so lanes of one slice go to different workers.
    """
    hands: list[list[Lane]] = [[] for _ in range(workers)]
    loads = [(0.0, worker) for worker in range(workers)]
    for lane in sorted(lanes, key=lambda lane: (-lane.work, lane.slice)):
        load, worker = loads[0]
        hands[worker].append(lane)
        heapq.heapreplace(loads, (load + lane.work, worker))
    return hands


def ladder_of(plan: Plan) -> tuple[Rung, ...]:
    """One plan for every size. Past its limits a one-shot star runs as a tree, with the same bits."""
    as_tree = Rung(None, replace(plan, one_shot=False))
    if plan.one_shot and len(plan.devices) <= ONE_SHOT_MAX_DEVICES:
        return Rung(ONE_SHOT_MAX_NBYTES, plan), as_tree
    return (as_tree,)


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
