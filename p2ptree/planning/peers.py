"""The peer graph: the pairs that may use peer access, fixed once for all of a reducer's plans."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial

import numpy as np

from p2ptree.planning.links import HOST, Bools, Links
from p2ptree.planning.model import MAX_PEERS
from p2ptree.planning.network import Network
from p2ptree.planning.pairing import pairing_tree
from p2ptree.planning.trees import Tree
from p2ptree.planning.wires import Wires

# Some CPUs forward peer traffic badly. Below this ratio the gap is more than a measurement's noise.
_SLOW_PEER_RATIO = 0.8


class PeerGraph:
    """What all the plans of two or more devices share. `kind` is each pair's best route, by positions."""

    def __init__(self, wires: Wires, devices: tuple[int, ...], hybrid: bool) -> None:
        self.wires, self.devices, self.hybrid = wires, devices, hybrid
        links = Links(wires, devices)
        max_peers = len(devices) if wires.topology.nvswitch else MAX_PEERS
        # Most forests need no pairing, so it is searched for only on demand.
        self.pairing = cache(partial(pairing_tree, links, devices, max_peers))
        graph = _chosen_pairs(links, devices, self.pairing, max_peers)
        self.kind = np.where(graph, links.kind, HOST)
        pairs = ((devices[i], devices[j]) for i, j in np.argwhere(graph).tolist())
        self.pairs = tuple(sorted((a, b) for a, b in pairs if a < b))
        self.slow_pairs = {pair for pair in self.pairs if _faster_by_host(wires, *pair)}

    @cached_property
    def network(self) -> Network:
        """The routes that a forest may use."""
        kind = self.kind.copy()
        for a, b in self.slow_pairs:
            i, j = self.devices.index(a), self.devices.index(b)
            kind[i, j] = kind[j, i] = HOST
        return Network(self.wires, self.devices, kind, self.hybrid)


def _chosen_pairs(links: Links, devices: Sequence[int], pairing: Callable[[], Tree], max_peers: int) -> Bools:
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


def _faster_by_host(wires: Wires, a: int, b: int) -> bool:
    """Whether peer access was measured to be slower than the host route over the very same wires."""
    pair = wires.topology.pair(a, b)
    if pair.nvlinks or not pair.measured_peer_bytes_per_s or not pair.measured_host_bytes_per_s:
        return False
    slower = pair.measured_peer_bytes_per_s < _SLOW_PEER_RATIO * pair.measured_host_bytes_per_s
    return slower and wires.route(a, b, "pcie") == wires.route(a, b, "host")
