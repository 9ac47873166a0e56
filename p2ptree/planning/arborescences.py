"""The cheapest directed spanning tree from every root at once, and shallow among the cheapest.

Edmonds' algorithm charges a toll for entering each of some nested sets of devices, so that no edge costs less
than the tolls on its way. A tree must enter every set that its root is outside. So it is the cheapest if it
enters each only once, and by edges that cost just their tolls. The sets are the same for all roots.
"""

from collections.abc import Iterator

import numpy as np

from p2ptree.planning.links import Bools, Floats, Ints


def cheapest_arborescences(costs: Floats, turn: int) -> tuple[Ints, Ints]:
    """The parents and the children of each root's edges, a row for a root, with its own edges first.

    costs[a, b] is a whole number, or infinite where a cannot send to b. Every device must be able to reach
    every other. Each `turn` settles ties in another way.
    """
    count = len(costs)
    positions = np.arange(count)
    tolls = np.zeros((count, count))
    # The size of the smallest set that holds both ends of an edge.
    apart = np.full((count, count), count)
    # Devices enter a set at different members, which spreads the forwarding evenly.
    order = (positions - positions[:, None] + turn) % count
    for members, toll in _tolled_sets(costs):
        inside = np.sort(members)
        tolls[:, inside] += toll
        tolls[inside[:, None], inside] -= toll
        if (size := len(inside)) > 1:
            within = inside[:, None], inside
            apart[within] = np.minimum(apart[within], size)
            kept = order[within]
            order[:, inside] = (np.arange(1, size + 1) - positions[:, None] + turn) % size
            order[within] = kept
    return _grow(apart, costs == tolls, order)


def _tolled_sets(costs: Floats) -> Iterator[tuple[list[int], float]]:
    """Each set and its toll, inner sets first. Walks back along cheapest edges, and merges each cycle."""
    count = len(costs)
    walked = [0]
    # For each set on the walk: where it starts in `walked`, and what is left of each edge into it.
    starts, left = [0], [costs[:, 0].copy()]
    while len(members := walked[starts[-1] :]) < count:
        source = int(left[-1].argmin())
        if toll := float(left[-1][source]):
            left[-1] -= toll
            yield members, toll
        if source in walked:
            place = walked.index(source)
            while starts[-1] > place:
                starts.pop()
                left[-2:] = [np.minimum(*left[-2:])]
            left[-1][walked[starts[-1] :]] = np.inf
        else:
            starts.append(len(walked))
            walked.append(source)
            left.append(costs[:, source].copy())


def _grow(apart: Ints, usable: Bools, order: Ints) -> tuple[Ints, Ints]:
    """Breadth first from all the roots together. Among equals, edges are taken in `order`.

    Only a tree's nearest devices may send to a new one: an edge from any other would enter a set twice.
    """
    count = len(apart)
    rows = np.arange(count)
    # An offer packs, from its high bits down: apart, not usable, the parent's level, order, the parent.
    width = count.bit_length()
    level_shift, apart_shift = 2 * width, 3 * width + 2
    offers = apart << apart_shift | ~usable << 3 * width + 1 | order << width | rows[:, None]
    best = offers.copy()
    # A device that has been reached keeps an offer that none beats and that is never taken.
    reached = (1 << apart_shift) - 1
    best[rows, rows] = reached
    taken, children = np.empty((2, count - 1, count), dtype=np.int64)
    for step in range(count - 1):
        ranks = best & reached
        children[step] = child = ranks.argmin(axis=1)
        taken[step] = offer = ranks[rows, child]
        best[rows, child] = reached
        np.minimum(best, offers[child] + ((offer >> level_shift) + 1 << level_shift)[:, None], out=best)
    return (taken & (1 << width) - 1).T, children.T
