"""How good a direct edge between two devices is: the order that pairing and the peer graph share."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from p2ptree.planning.trees import Via
from p2ptree.planning.wires import Wires
from p2ptree.topology import Topology

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]

# Best first. A route's position here is its kind.
VIAS: tuple[Via, ...] = ("nvlink", "pcie", "host")
NVLINK, PCIE, HOST = range(3)

# Divisible by 1 to 16, so that whole multiples of it keep simple ratios exact and ties stay ties.
UNIT = 720720

# A cost packs four whole numbers into a float's 53 bits, so that sums over up to 15 edges compare
# exactly and in this order: host edges, PCIe edges, time a byte, distance.
_KIND_COST = np.array([0.0, 2.0**44, 2.0**48])
_SLOWNESS_COST = 2.0**7
_MAX_SLOWNESS = 2.0**32


def distance(topology: Topology, a: int, b: int) -> int:
    """0 on one board, 1 on one switch, 2 under one, 3 and 4 on one socket, 5 across sockets."""
    one, other = topology.gpu(a), topology.gpu(b)
    link = topology.pair(a, b).link
    if link == "PSB" or (one.board is not None and one.board == other.board):
        return 0
    if one.above[0] != other.above[0]:
        return 5
    if len(one.above) == 1 or one.above[:2] != other.above[:2]:
        return 4 if link == "NODE" else 3
    return 1 if one.above == other.above else 2


class Links:
    """Matrices over positions in `devices`: each pair's best route, and its cost with and without peers."""

    def __init__(self, wires: Wires, devices: Sequence[int]) -> None:
        count = len(devices)
        self.kind: Ints = np.full((count, count), HOST)
        speed = np.full((2, count, count), np.inf)
        apart = np.zeros((count, count))
        for (i, a), (j, b) in combinations(enumerate(devices), 2):
            via = wires.direct_via(a, b, wires.topology.pair(a, b).p2p)
            self.kind[i, j] = self.kind[j, i] = VIAS.index(via)
            speed[0, i, j] = speed[0, j, i] = wires.speed(a, b, via)
            speed[1, i, j] = speed[1, j, i] = wires.speed(a, b, "host")
            apart[i, j] = apart[j, i] = distance(wires.topology, a, b)
        fastest = speed[np.isfinite(speed)].max(initial=1.0)
        slowness = np.minimum(np.round(UNIT * fastest / speed), _MAX_SLOWNESS) * _SLOWNESS_COST
        self.cost: Floats = _KIND_COST[self.kind] + slowness[0] + apart
        self.host_cost: Floats = _KIND_COST[HOST] + slowness[1] + apart


def components(joined: Bools) -> Ints:
    """For each position, the lowest position that it is connected to."""
    reach = joined | np.eye(len(joined), dtype=bool)
    labels = np.arange(len(joined))
    while True:
        lowest: Ints = np.where(reach, labels, len(joined)).min(axis=1)
        if (lowest == labels).all():
            return lowest
        labels = lowest
