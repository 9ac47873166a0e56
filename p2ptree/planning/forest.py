"""The forest with the most bandwidth, and the wire prices that prove it.

Choose a rate for each tree so that their sum is greatest and no wire is overloaded. That is a linear program
with a column for each spanning tree. It is solved by column generation: the tree that helps most is the
minimum spanning tree under the wires' dual prices. Any prices also give a bound, since the trees together
cannot spend more than the wires are worth: rate <= sum(capacity x price) / the cheapest tree's price.

In an all-gather the wires are directed and every device roots an equal part of the rate. The cheapest tree is
then a minimum arborescence, and the bound takes the mean of the cheapest from each root.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from p2ptree.planning.links import Bools, Floats
from p2ptree.planning.model import MAX_TREES, Price
from p2ptree.planning.network import Network, whole_prices
from p2ptree.planning.packing import TOLERANCE, Packing
from p2ptree.planning.spans import Span, span_of
from p2ptree.planning.trees import Tree

# Budgets count work, not seconds, so that every run gives the same plan. A tree costs devices^3 to find.
_WORK_BUDGET = 150_000_000
_MAX_STEPS = 200
_MAX_SEED_ROOTS = 16
_ROOTS_A_STEP = 4
# An all-gather's step grows a tree from every root, and this many of them cost as much as one spanning tree.
_ARBORESCENCES_A_TREE = 8
_FAN_OUT_COST = 1.0
# Prices cut down to this many levels have many ties, which go to shallow trees.
_COARSE_LEVELS = 2
# A wire this many times dearer than its speed warrants is used only where there is no other way.
_SHUNNED = 1000
# Dual prices swing between extremes. Mixing in the best so far reaches the optimum in fewer steps.
_SMOOTHING = 0.5


class Forest(NamedTuple):
    """`shallow` trades bandwidth for latency; it is empty where `trees` are stars."""

    trees: tuple[Tree, ...]
    shallow: tuple[Tree, ...]
    bound_bytes_per_s: float
    prices: tuple[Price, ...]


class _Proof:
    """The lowest bound seen so far, and its prices."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self.bound_bytes_per_s = np.inf
        self.prices: Floats = np.zeros_like(network.capacity)

    def try_prices(self, prices: Floats, roots: Sequence[int], fan_out_cost: float = 0.0) -> list[Span]:
        """Keeps the prices if they prove more. Returns the cheapest trees under them."""
        prices = whole_prices(prices)
        spans = self._network.cheapest(prices, roots, fan_out_cost)
        worth, parts = self._network.capacity @ prices, self._network.parts
        cheapest = sum(map(self._network.load, spans[:parts])) @ prices / parts
        if cheapest > 0 and worth / cheapest < self.bound_bytes_per_s * (1 - TOLERANCE / 10):
            self.bound_bytes_per_s, self.prices = float(worth / cheapest), prices
        return spans

    def is_met_by(self, bytes_per_s: float) -> bool:
        return bytes_per_s >= self.bound_bytes_per_s * (1 - TOLERANCE)

    def conclude(self, trees: tuple[Tree, ...], shallow: tuple[Tree, ...] = ()) -> Forest:
        relative = (self.prices / self.prices.max()).tolist()
        priced = sorted(zip(self._network.wires, relative, strict=True))
        prices = tuple(Price((wire.source, wire.target), price) for wire, price in priced if price)
        return Forest(trees, shallow, self.bound_bytes_per_s, prices)


def best_forest(network: Network, devices: Sequence[int], pairing: Callable[[], Tree]) -> Forest:
    """The best forest found within the budget, which is never worse than the `pairing` on that network."""
    count = network.count
    proof = _Proof(network)

    def stars() -> Forest:
        return proof.conclude(tuple(network.star(i).tree(1 / count, devices) for i in range(count)))

    # Equal stars are the shallowest forest and share out the summing evenly, so they win any tie.
    stars_bytes_per_s = 0.0
    if (star_load := network.star_load()) is not None:
        busy = star_load / network.capacity
        stars_bytes_per_s = 1 / busy.max()
        proof.try_prices(_busiest(busy) / network.capacity, [0])
        if proof.is_met_by(stars_bytes_per_s):
            return stars()

    packing = Packing(network)
    affordable = max(1, _WORK_BUDGET // count**3)
    seed_count = min(count, _MAX_SEED_ROOTS, max(1, affordable // 8))
    seed_roots = [i * count // seed_count for i in range(seed_count)]
    packing.add(network.cheapest(np.zeros_like(network.capacity), seed_roots))
    packing.solve()
    shallow = packing.shares()
    if network.directed:
        # Trees on the wires that the shallow ones leave spare. The two sets alone are often optimal.
        busy = sum(network.load(span) * share for span, share in shallow) / network.capacity
        packing.add(network.cheapest(whole_prices((1 + _SHUNNED * _busiest(busy)) / network.capacity), [0]))
    packing.add(proof.try_prices(1 / network.capacity, seed_roots, _FAN_OUT_COST))
    if not proof.prices.any():
        # Speeds so far apart that a whole tree's price rounds to 0. Equal prices always prove something.
        proof.try_prices(np.ones_like(network.capacity), [0])
    if stars_bytes_per_s and count > seed_count:
        packing.add(map(network.star, range(count)))
    step_cost = max(_ROOTS_A_STEP, network.parts // _ARBORESCENCES_A_TREE)
    _generate(network, packing, proof, steps=min(_MAX_STEPS, max(2, affordable // step_cost)))
    if not proof.is_met_by(packing.bytes_per_s):
        # Out of steps. A chain loads every wire lightly, and the GPUs' own links give a quick bound.
        packing.add(network.for_each_part(span_of(pairing(), devices)))
        packing.add(network.cheapest(whole_prices(1 / network.capacity), [0], count))
        proof.try_prices(network.at_gpu.astype(np.float64), [0])
        packing.solve()
    if stars_bytes_per_s > packing.bytes_per_s * (1 - TOLERANCE):
        return stars()
    packing.add(network.cheapest(proof.prices, seed_roots))
    # A directed tree needs half the lanes and scratch of one that runs both ways.
    packing.simplify(aim=2 * count, limit=min((8 if network.directed else 4) * count, MAX_TREES))
    best, shallow_trees = (
        tuple(
            sorted(
                (span.tree(share, devices) for span, share in shares), key=lambda tree: -round(tree.share, 9)
            )
        )
        for shares in (packing.shares(), shallow)
    )
    return proof.conclude(best, shallow_trees)


def _busiest(busy: Floats) -> Bools:
    busiest: Bools = busy >= busy.max() * (1 - TOLERANCE)
    return busiest


def _generate(network: Network, packing: Packing, proof: _Proof, steps: int) -> None:
    """Adds trees until the packing meets the bound, no tree helps, or the steps run out."""
    count = network.count
    per_step = min(count, _ROOTS_A_STEP)
    smoothing = _SMOOTHING
    for step in range(steps):
        if not packing.solve() or proof.is_met_by(packing.bytes_per_s):
            return
        duals = packing.prices
        steady = proof.prices * (packing.capacity @ duals) / (packing.capacity @ proof.prices)
        roots = [(step + i * count // per_step) % count for i in range(per_step)]
        prices = smoothing * steady + (1 - smoothing) * duals
        spans = proof.try_prices(prices, roots, _FAN_OUT_COST)
        if network.directed and prices.any():
            spans += network.cheapest(np.round(prices / prices.max() * _COARSE_LEVELS), roots)
        helpful = packing.add(spans)
        if not helpful and not smoothing:
            return
        smoothing = _SMOOTHING if helpful else 0.0
    packing.solve()
