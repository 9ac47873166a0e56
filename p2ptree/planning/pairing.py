"""Pairing: one tree built in rounds, in each of which a device is in at most one pair.

The order of preference is: fewest host pairs, fewest PCIe pairs, fewest rounds, the least time a byte
summed over the pairs, and the least distance. Devices are positions in the plan's `devices` here.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from p2ptree.planning.links import HOST, NVLINK, PCIE, VIAS, Bools, Floats, Ints, Links, components
from p2ptree.planning.trees import Edge, Tree

# The search visits 3^n splits. Up to nine devices cannot exceed the peer limit either.
MAX_EXACT_DEVICES = 9
_ROOTS_TRIED = 6
_SPARE_ROUNDS_TRIED = 3


class _Join(NamedTuple):
    parent: int
    child: int
    kind: int


def pairing_tree(links: Links, devices: Sequence[int], max_peers: int) -> Tree:
    """The best pairing for up to nine devices, and a good one beyond, with `max_peers` peers a device."""
    count = len(devices)
    if count <= MAX_EXACT_DEVICES:
        joins = _search(links)
    else:
        groups = [components(links.kind <= kind) for kind in (NVLINK, PCIE)]
        fewest = (count - 1).bit_length()
        attempts = (
            _spread(links, groups, root, rounds, max_peers)
            for root in _promising_roots(links, groups)
            for rounds in range(fewest, fewest + _SPARE_ROUNDS_TRIED)
        )
        joins = min(attempts, key=lambda joins: _preference(links, joins))
    edges = [Edge(devices[j.parent], devices[j.child], VIAS[j.kind], round) for round, j in _schedule(joins)]
    return Tree(edges[-1].parent if edges else devices[0], 1.0, tuple(edges))


def _schedule(joins: list[_Join]) -> list[tuple[int, _Join]]:
    """Gives each pair its earliest round. `joins` lists a device's own edge before its children's."""
    below: dict[int, list[_Join]] = {}
    for join in joins:
        below.setdefault(join.parent, []).append(join)
    busy_until: dict[int, int] = {}
    scheduled = []
    for parent in reversed(below):
        round = 0
        for join in sorted(below[parent], key=lambda join: (busy_until.get(join.child, 0), join.child)):
            round = max(round, busy_until.get(join.child, 0)) + 1
            scheduled.append((round, join))
        busy_until[parent] = round
    return sorted(scheduled)


def _preference(links: Links, joins: list[_Join]) -> tuple[int, int, int, int]:
    kinds = [join.kind for join in joins]
    cost = sum(int((links.host_cost if kind == HOST else links.cost)[a, b]) for a, b, kind in joins)
    return kinds.count(HOST), kinds.count(PCIE), _schedule(joins)[-1][0], cost


@cache
def _splits(count: int) -> tuple[Ints, Ints, Ints]:
    """Each way to split each set (a bit mask) into a kept and a given part, and where each set starts.

    Small given parts of late devices come first, so that among equals the last device is the one to wait.
    """
    kept = given = np.zeros(1, dtype=np.int64)
    for position in range(count):
        bit = 1 << position
        kept, given = np.concatenate([kept, kept | bit, kept]), np.concatenate([given, given, given | bit])
    order = np.lexsort((-given, np.bitwise_count(given), kept | given))
    kept, given = kept[order], given[order]
    return kept, given, np.searchsorted(kept | given, np.arange((1 << count) + 1))


def _search(links: Links) -> list[_Join]:
    """Exact: in its last round a root, which has gathered one part of a set, takes the other part's root."""
    count = len(links.kind)
    kept, given, starts = _splits(count)
    everyone = (1 << count) - 1
    positions = np.arange(count)
    # least[k][root, set] is the least cost of gathering the set at the root within k rounds, and
    # handed[k][parent, set] that of gathering it anywhere and then handing it to the parent.
    least = [np.full((count, everyone + 1), np.inf)]
    least[0][positions, 1 << positions] = 0
    handed: list[Floats] = []

    def unfold(members: int, root: int, rounds: int) -> list[_Join]:
        if members == 1 << root:
            return []
        span = slice(starts[members], starts[members + 1])
        split = span.start + np.argmin(
            least[rounds - 1][root, kept[span]] + handed[rounds - 1][root, given[span]]
        )
        stay = unfold(int(kept[split]), root, rounds - 1)
        if not given[split]:
            return stay
        child = int(np.argmin(least[rounds - 1][:, given[split]] + links.cost[root]))
        join = _Join(root, child, int(links.kind[root, child]))
        return [join, *stay, *unfold(int(given[split]), child, rounds - 1)]

    # No tree has fewer slow edges than it takes to join the islands that faster edges leave.
    nvlink_islands, peer_islands = (len(set(components(links.kind <= kind))) for kind in (NVLINK, PCIE))
    fewest = [count - nvlink_islands, nvlink_islands - peer_islands, peer_islands - 1]
    while True:
        root = int(np.argmin(least[-1][:, everyone]))
        if np.isfinite(least[-1][root, everyone]):
            joins = unfold(everyone, root, len(handed))
            if [sum(join.kind == kind for join in joins) for kind in (NVLINK, PCIE, HOST)] == fewest:
                return joins
        handed.append((links.cost[:, :, None] + least[-1]).min(axis=1))
        handed[-1][:, 0] = 0
        options = (own[kept] + other[given] for own, other in zip(least[-1], handed[-1], strict=True))
        least.append(np.array([np.minimum.reduceat(costs, starts[:-1]) for costs in options]))


def _promising_roots(links: Links, groups: list[Ints]) -> list[int]:
    """The first device, then well-connected devices of large islands."""
    nvlink_size, peer_size = (np.bincount(group)[group] for group in groups)
    order = np.lexsort((-(links.kind < HOST).sum(axis=1), -nvlink_size, -peer_size))
    spaced = order[:: max(1, len(order) // (_ROOTS_TRIED - 1))]
    return list(dict.fromkeys([0, *spaced.tolist()]))[:_ROOTS_TRIED]


def _spread(links: Links, groups: list[Ints], root: int, rounds: int, max_peers: int) -> list[_Join]:
    """Builds the tree backwards, as a broadcast that aims to finish in `rounds`.

    A slow edge may only enter an island that nobody has reached, which keeps such edges to the fewest. Far
    devices are reached first, so that the many pairs of the late rounds are close ones.
    """
    count = len(links.kind)
    sizes = [np.bincount(group)[group] for group in groups]
    reached = [np.zeros(count, dtype=np.int64) for _ in groups]  # how many of each device's island
    waiting: Bools = np.ones(count, dtype=bool)
    nearest = np.full(count, np.inf)
    peer_count = [0] * count
    senders: list[int] = []
    joins: list[_Join] = []

    def reach(device: int) -> None:
        senders.append(device)
        waiting[device] = False
        np.minimum(nearest, links.cost[device], out=nearest)
        for group, members in zip(groups, reached, strict=True):
            members += group == group[device]

    reach(root)
    stuck = False
    while len(senders) < count:
        rounds -= 1
        before = len(senders)
        # An island that could not double its way to completion after this round must use the round itself.
        urgent = [members * 2.0**rounds < size for members, size in zip(reached, sizes, strict=True)]
        for sender in senders[:before]:
            full = peer_count[sender] >= max_peers
            kind = np.full(count, HOST) if full else links.kind[sender]
            cost = (links.host_cost if full else links.cost)[sender]
            fresh = (kind == NVLINK) | np.where(kind == PCIE, reached[0] == 0, reached[1] == 0)
            targets = np.flatnonzero(waiting & (fresh | stuck))
            if not len(targets):
                continue
            needed = NVLINK if urgent[0][sender] else PCIE if urgent[1][sender] else HOST
            keys = (-sizes[0], -sizes[1], -cost, cost - nearest, kind > needed)
            child = int(targets[np.lexsort([key[targets] for key in keys])[0]])
            joins.append(_Join(sender, child, int(kind[child])))
            if kind[child] != HOST:
                peer_count[sender] += 1
                peer_count[child] += 1
            reach(child)
        # Only the peer limit can leave a round empty; then any route will do.
        stuck = len(senders) == before
    return joins
