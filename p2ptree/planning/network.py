"""The edges that a forest may use, as arrays: what a tree loads, and which tree is cheapest."""

from collections.abc import Sequence
from itertools import combinations, pairwise

import numpy as np

from p2ptree.planning.links import HOST, NVLINK, UNIT, VIAS, Bools, Floats, Ints, components
from p2ptree.planning.spans import Span, centred
from p2ptree.planning.wires import Wire, Wires

_TOP_PRICE = UNIT * 1024


class Network:
    """The routes between positions in `devices`, given the kind of each pair's first choice.

    A tree's edge loads both directions of a wire alike, so a wire stands for both here. Peer access over
    PCIe crosses only wires that the host route crosses too, and peer stores between GPUs with an NVLink
    always take the NVLink. So only an NVLink pair has a second route worth having, and that is the host.
    """

    directed = False

    def __init__(self, wires: Wires, devices: Sequence[int], kind: Ints, hybrid: bool) -> None:
        self.count = len(devices)
        # The array's equal parts, each with trees of its own.
        self.parts = 1
        self.kind = kind
        nvlink_alone = not hybrid and not components(kind == NVLINK).any()
        # usable[choice, i, j]: choice 0 is the pair's first choice, and choice 1 the host beside an NVLink.
        self.usable: Bools = np.stack([np.ones_like(kind, dtype=bool), kind == NVLINK])
        if nvlink_alone:
            self.usable[0], self.usable[1] = kind == NVLINK, False
        self.usable &= ~np.eye(self.count, dtype=bool)
        numbers: dict[tuple[str, str], int] = {}
        routes = {}
        for (i, a), (j, b) in combinations(enumerate(devices), 2):
            for choice, via in enumerate((VIAS[kind[i, j]], VIAS[HOST])):
                if self.usable[choice, i, j]:
                    routes[choice, i, j] = [
                        2 * numbers.setdefault((x, y) if x < y else (y, x), len(numbers)) + (x > y)
                        for x, y in pairwise(wires.nodes(a, b, via))
                    ]
        self.wires = [Wire(*ends) for ends in numbers]
        self.capacity: Floats = np.array([wires.capacity[wire] for wire in self.wires])
        gpus = {f"gpu{device}" for device in devices}
        self.at_gpu: Bools = np.array([not gpus.isdisjoint(wire) for wire in self.wires])
        # Short routes are padded with one wire more, which is free.
        longest = max(map(len, routes.values()))
        # Twice the number of each wire that a route crosses, plus 1 if from its target to its source.
        self.crossings: Ints = np.full((2, self.count, self.count, longest), 2 * len(numbers))
        choices, rows, columns = np.array(list(routes)).T
        padded = np.array([route + [2 * len(numbers)] * (longest - len(route)) for route in routes.values()])
        self.crossings[choices, rows, columns], self.crossings[choices, columns, rows] = padded, padded ^ 1
        self.routes: Ints = self.crossings // 2

    def _count(self, crossed: Ints) -> Floats:
        return np.bincount(crossed.ravel(), minlength=len(self.wires) + 1)[:-1].astype(np.float64)

    def load(self, span: Span) -> Floats:
        """How often the tree crosses each wire."""
        choices = (span.kinds != self.kind[span.parents, span.children]).astype(np.int64)
        return self._count(self.routes[choices, span.parents, span.children])

    def star_load(self) -> Floats | None:
        """The load of equal stars around every device; None if some pair cannot be joined."""
        if self.usable[0].sum() < self.count * (self.count - 1):
            return None
        return self._count(self.routes[0]) / self.count

    def star(self, centre: int) -> Span:
        """Every other device joined directly to `centre`."""
        others = np.delete(np.arange(self.count), centre)
        return Span(np.full_like(others, centre), others, self.kind[centre, others])

    def rooted(self, span: Span) -> tuple[Span, int]:
        """The tree as a forest would use it, and its depth."""
        return centred(span)

    def for_each_part(self, span: Span) -> list[Span]:
        """Trees with these edges that together carry the whole array."""
        return [span]

    def edge_prices(self, prices: Floats) -> Floats:
        """What each route costs, by choice and positions; infinite where it may not be used."""
        return np.where(self.usable, np.append(prices, 0.0)[self.routes].sum(axis=3), np.inf)

    def cheapest(self, prices: Floats, roots: Sequence[int], fan_out_cost: float = 0.0) -> list[Span]:
        """A minimum spanning tree from each root (Prim's algorithm), under prices from `whole_prices`.

        Ties go to the better kind of route, then to the parent nearest the root. Each child that a parent
        already has counts as `fan_out_cost` of a level, which spreads the load.
        """
        count = self.count
        by_choice = self.edge_prices(prices)
        kind = np.where(by_choice[1] < by_choice[0], HOST, self.kind)
        # All the trees grow together, a row each.
        rows = np.arange(len(roots))
        key = np.tile((by_choice.min(axis=0) * len(VIAS) + kind) * (2 * count), (len(roots), 1, 1))
        level = np.full((len(roots), count, 1), np.inf)
        parents, children = np.empty((2, count - 1, len(roots)), dtype=np.int64)
        child = np.array(roots)
        level[rows, child] = 0
        for step in range(count - 1):
            key[rows, :, child] = np.inf
            parent, child = np.divmod((key + level).reshape(len(roots), -1).argmin(axis=1), count)
            above = level[rows, parent]
            level[rows, child] = above + 1
            level[rows, parent] = above + fan_out_cost
            parents[step], children[step] = parent, child
        return [Span(up, down, kind[up, down]) for up, down in zip(parents.T, children.T, strict=True)]


def whole_prices(prices: Floats) -> Floats:
    """Prices as whole numbers, whose sums are exact, so that a solver's noise breaks no tie."""
    prices = np.maximum(prices, 0.0)
    return np.round(prices / prices.max() * _TOP_PRICE) if prices.any() else prices
