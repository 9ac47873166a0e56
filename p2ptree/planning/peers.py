"""The peer graph: the pairs that may use peer access, fixed once for all of a reducer's plans."""

from collections.abc import Callable, Sequence

import numpy as np

from p2ptree.planning.links import HOST, Bools, Links
from p2ptree.planning.trees import Tree


def peer_graph(links: Links, devices: Sequence[int], pairing: Callable[[], Tree], max_peers: int) -> Bools:
    """A matrix over positions: every pair with access, or as many of the best as `max_peers` allows.

    The pairing's edges go in first. They hold each island together, whatever is left out after them.
    """
    able: Bools = links.kind != HOST
    if able.sum(axis=1).max() <= max_peers:
        return able
    position = {device: i for i, device in enumerate(devices)}
    first = [(position[edge.parent], position[edge.child]) for edge in pairing().edges if edge.via != "host"]
    rows, columns = np.nonzero(np.triu(able))
    # Among equals, a hypercube's edges come first: they spread evenly and keep paths short.
    order = np.lexsort((rows ^ columns, np.bitwise_count(rows ^ columns), links.cost[rows, columns]))
    chosen = np.zeros_like(able)
    peer_count = [0] * len(devices)
    for i, j in [*first, *zip(rows[order].tolist(), columns[order].tolist(), strict=True)]:
        if max(peer_count[i], peer_count[j]) < max_peers and not chosen[i, j]:
            chosen[i, j] = chosen[j, i] = True
            peer_count[i] += 1
            peer_count[j] += 1
    return chosen
