"""The network of an all-gather, whose trees load each wire in one direction and belong to their roots."""

from collections.abc import Sequence

import numpy as np

from p2ptree.planning.arborescences import cheapest_arborescences
from p2ptree.planning.links import HOST, VIAS, Floats
from p2ptree.planning.network import Network
from p2ptree.planning.spans import Span, rooted_everywhere


class DirectedNetwork(Network):
    """The same routes as `both_ways`, with a wire for each direction. Data flows from parent to child."""

    directed = True

    def __init__(self, both_ways: Network) -> None:
        self.count = self.parts = both_ways.count
        self.kind, self.usable = both_ways.kind, both_ways.usable
        self.wires = [each for wire in both_ways.wires for each in (wire, wire.reversed())]
        self.capacity, self.at_gpu = both_ways.capacity.repeat(2), both_ways.at_gpu.repeat(2)
        self.routes = np.minimum(both_ways.crossings, len(self.wires))

    def rooted(self, span: Span) -> tuple[Span, int]:
        return span, span.depth()

    def for_each_part(self, span: Span) -> list[Span]:
        return rooted_everywhere(span)

    def cheapest(self, prices: Floats, roots: Sequence[int], fan_out_cost: float = 0.0) -> list[Span]:
        """A minimum arborescence from every device, since a bound needs them all. `roots` only vary ties."""
        by_choice = self.edge_prices(prices)
        kind = np.where(by_choice[1] < by_choice[0], HOST, self.kind)
        # A whole tree's kinds weigh less than one unit of price, so they only break ties.
        costs = by_choice.min(axis=0) * (len(VIAS) * self.count) + kind
        parents, children = cheapest_arborescences(costs, roots[0])
        return list(map(Span, parents, children, kind[parents, children]))
