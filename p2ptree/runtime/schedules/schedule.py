"""What a plan lowers to. A device is its rank here: its position in the plan's devices."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

from p2ptree.planning import Plan, Tree
from p2ptree.runtime.calls.collectives import (
    combines,
    has_parts,
    input_has_parts,
    only_root_gets,
    only_root_gives,
)
from p2ptree.runtime.tables import AGREEMENT, COLLECTIVES, MAX_DEVICES, SHARE_BITS

RankPair = tuple[int, int]  # the lower rank first
Branch = tuple[int, int, list[int]]  # a rank, its shift, its children
_ANY_ROOT = (1 << MAX_DEVICES) - 1


@dataclass(eq=False, slots=True)
class Transfer:
    """One direction of one tree edge."""

    sender: int
    receiver: int
    by_host: bool
    shift: int = 0  # ceil(log2(the devices under the edge))
    calls: int = _ANY_ROOT  # those that use it: bit `collective * MAX_DEVICES + root`


class Segment(NamedTuple):
    """A range of the message, summed up one tree to `root` and copied down another. Either may be absent.

    Where an array has parts, the message is the one that the root owns.
    """

    share: tuple[int, int]
    root: int
    up: dict[int, Transfer]  # by sender, each after the one that it feeds
    down: dict[int, Transfer]  # by receiver, each after the one that feeds it

    def shift_of(self, rank: int) -> int:
        return len(self.up).bit_length() if rank == self.root else self.up[rank].shift

    def branches(self) -> list[Branch]:
        """The order of adding: the root and the devices that have children, each after its children."""
        children: dict[int, list[int]] = defaultdict(list, {self.root: []})
        for transfer in self.up.values():
            children[transfer.receiver].append(transfer.sender)
        return [(rank, self.shift_of(rank), children[rank]) for rank in reversed(children)]


def schedule_of(plan: Plan) -> list[Segment]:
    """An allreduce's serves reduce and broadcast too, since each transfer says which calls use it."""
    collective = COLLECTIVES.index(plan.collective)
    ranks = {device: rank for rank, device in enumerate(plan.devices)}
    by_message: dict[int | None, list[Tree]] = defaultdict(list)
    for tree in plan.trees:
        by_message[tree.root if has_parts(collective) else None].append(tree)
    schedule: list[Segment] = []
    for trees in by_message.values():
        ends = list(accumulate((tree.share for tree in trees), initial=0.0))
        shares = pairwise(round(end / ends[-1] * 2**SHARE_BITS) for end in ends)
        pairs = zip(trees, shares, strict=True)
        schedule += (
            _segment_of(tree, collective, ranks, share) for tree, share in pairs if share[0] < share[1]
        )
    return schedule


def _segment_of(tree: Tree, collective: int, ranks: dict[int, int], share: tuple[int, int]) -> Segment:
    children = defaultdict(list)
    for edge in tree.edges:
        children[ranks[edge.parent]].append((ranks[edge.parent], ranks[edge.child], edge.via == "host"))
    top_down = list(children[ranks[tree.root]])
    for _, child, _ in top_down:
        top_down += children[child]
    below = {rank: 1 << rank for rank in ranks.values()}
    for parent, child, _ in reversed(top_down):
        below[parent] |= below[child]

    segment = Segment(share, ranks[tree.root], {}, {})
    for parent, child, by_host in top_down:
        shift = (below[child].bit_count() - 1).bit_length()
        up, down = _calls_using(below[child])
        if combines(collective):
            segment.up[child] = Transfer(child, parent, by_host, shift, up)
        if not input_has_parts(collective):
            segment.down[child] = Transfer(parent, child, by_host, shift, down)
    return segment


def _calls_using(below: int) -> tuple[int, int]:
    """An edge carries a call up if a device below it gives, and down if one below it lacks the result."""
    up = down = 0
    for collective in range(AGREEMENT):
        givers = below if only_root_gives(collective) else _ANY_ROOT
        getters = below if only_root_gets(collective) else _ANY_ROOT
        if only_root_gives(collective) and below.bit_count() == 1:
            getters &= ~below
        up |= givers << collective * MAX_DEVICES
        down |= getters << collective * MAX_DEVICES
    return up, down
