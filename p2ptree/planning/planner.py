"""From a topology and a choice of devices to plans: one for a message, or a ladder for every size."""

import operator
from collections.abc import Iterable, Sequence
from functools import cache, cached_property

from msgspec.structs import replace

from p2ptree.errors import InputError
from p2ptree.planning.cost import Timing
from p2ptree.planning.directed import DirectedNetwork
from p2ptree.planning.forest import Forest, best_forest
from p2ptree.planning.links import VIAS
from p2ptree.planning.model import (
    COLLECTIVES,
    MAX_DEVICES,
    ONE_SHOT_MAX_DEVICES,
    Collective,
    Plan,
    Price,
    Rung,
    known_collective,
)
from p2ptree.planning.peers import PeerGraph
from p2ptree.planning.race import Entrant, race
from p2ptree.planning.spans import rooted_everywhere, span_of
from p2ptree.planning.trees import CHECK_TOLERANCE, Edge, Tree
from p2ptree.planning.wires import Wires
from p2ptree.topology import Topology
from p2ptree.topology.model import distinct_devices

ALGORITHMS = ("auto", "pairing", "forest")
MAX_RUNGS = 4
# A second forest costs scratch for its trees, so it has to win by this factor.
_SHALLOW_HANDICAP = 1.1


def plan(
    topology: Topology,
    devices: Iterable[int] | None = None,
    algorithm: str = "auto",
    nbytes: int | None = None,
    hybrid: bool = False,
    collective: str = "all_reduce",
) -> Plan:
    """Plans a collective among `devices` (by default all), in the order given.

    `collective` is "all_reduce", "reduce_scatter" or "all_gather".
    `algorithm` is "pairing" (one tree built in rounds), "forest" (the most bandwidth) or "auto" (whatever
    is modelled to be quickest for a whole array of `nbytes`; None means a large one). Where NVLink connects
    the devices a forest uses it alone, unless `hybrid` adds PCIe.
    """
    if nbytes is not None and whole_number(nbytes, "nbytes") < 0:
        raise InputError(f"nbytes is {nbytes}; give a size of 0 or more, or None for a large message")
    *smaller, last = ladder(topology, devices, algorithm, hybrid, collective)
    for rung in smaller:
        if nbytes is not None and rung.max_nbytes is not None and nbytes <= rung.max_nbytes:
            return rung.plan
    return last.plan


def ladder(
    topology: Topology,
    devices: Iterable[int] | None = None,
    algorithm: str = "auto",
    hybrid: bool = False,
    collective: str = "all_reduce",
) -> tuple[Rung, ...]:
    """The plan for each range of message sizes, ascending. All of them share one peer graph."""
    return _ladders(topology, devices, algorithm, bool(hybrid), [known_collective(collective)])[collective]


def ladders(
    topology: Topology, devices: Iterable[int] | None = None, algorithm: str = "auto", hybrid: bool = False
) -> dict[str, tuple[Rung, ...]]:
    """The `ladder` of every collective, by its name. They too share one peer graph."""
    return _ladders(topology, devices, algorithm, bool(hybrid), COLLECTIVES)


def _ladders(
    topology: Topology,
    devices: Iterable[int] | None,
    algorithm: str,
    hybrid: bool,
    wanted: Sequence[Collective],
) -> dict[str, tuple[Rung, ...]]:
    if algorithm not in ALGORITHMS:
        raise InputError(f"unknown algorithm {algorithm!r}; choose one of {', '.join(ALGORITHMS)}")
    chosen = chosen_devices(topology, devices)
    if len(chosen) == 1:
        alone = Plan("forest" if algorithm == "forest" else "pairing", chosen, (Tree(chosen[0], 1.0, ()),))
        return {name: (Rung(None, replace(alone, hybrid=hybrid, collective=name)),) for name in wanted}
    graph = PeerGraph(Wires(topology), chosen, hybrid)
    planned = cache(lambda sharded: Planner(graph, sharded).ladder(algorithm))
    return {
        name: tuple(map(_backwards, planned(True)))
        if name == "reduce_scatter"
        else planned(name == "all_gather")
        for name in wanted
    }


def _backwards(gather: Rung) -> Rung:
    """A wire is as fast one way as the other, so an all-gather's trees are also the best reduce-scatter's."""
    prices = sorted((entry.wire[::-1], entry.price) for entry in gather.plan.prices)
    scatter = replace(
        gather.plan, collective="reduce_scatter", prices=tuple(Price(*entry) for entry in prices)
    )
    return Rung(gather.max_nbytes, scatter)


def whole_number(value: object, name: str) -> int:
    """`value` as an int, from any integer type but bool."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise InputError(f"{name} is {value!r}; give a whole number")
    return operator.index(value)


def chosen_devices(topology: Topology, devices: Iterable[int] | None) -> tuple[int, ...]:
    """The user's devices in the user's order, or all of them."""
    if not isinstance(topology, Topology):
        raise InputError(f"topology is a {type(topology).__name__}; get one from load, machine or probe")
    if isinstance(devices, str) or not isinstance(devices, Iterable | None):
        raise InputError(f"devices is {devices!r}; give a list of GPU numbers, such as [0, 1]")
    entries = topology.devices if devices is None else devices
    chosen = distinct_devices(topology, (whole_number(entry, "a device") for entry in entries))
    if len(chosen) > MAX_DEVICES:
        raise InputError(f"{len(chosen)} devices were chosen; choose 1 to {MAX_DEVICES}")
    return chosen


class Planner:
    """The plans of an allreduce or, if `sharded`, of an all-gather. They have one proof."""

    def __init__(self, graph: PeerGraph, sharded: bool = False) -> None:
        self._graph, self._sharded = graph, sharded

    @cached_property
    def _forest(self) -> Forest:
        graph = self._graph
        network = DirectedNetwork(graph.network) if self._sharded else graph.network
        return best_forest(network, graph.devices, graph.pairing)

    def _plan(self, algorithm: str, trees: Iterable[Tree]) -> Plan:
        graph, bound_bytes_per_s = self._graph, self._forest.bound_bytes_per_s
        bare = Plan(
            algorithm, graph.devices, tuple(trees), algorithm == "one-shot", graph.pairs, graph.hybrid
        )
        bare = replace(bare, collective="all_gather" if self._sharded else "all_reduce")
        algbw_bytes_per_s = graph.wires.algbw_bytes_per_s(bare)
        if bare.one_shot and algbw_bytes_per_s > bound_bytes_per_s * (1 + CHECK_TOLERANCE):
            # One-shot also uses PCIe, so a bound on the NVLinks alone need not hold for it.
            return replace(bare, algbw_bytes_per_s=algbw_bytes_per_s)
        return replace(
            bare,
            algbw_bytes_per_s=algbw_bytes_per_s,
            # Rounding can leave an optimal plan a hair above its bound.
            bound_bytes_per_s=max(bound_bytes_per_s, algbw_bytes_per_s),
            prices=self._forest.prices,
        )

    def pairing(self) -> Plan:
        tree, devices = self._graph.pairing(), self._graph.devices
        if not self._sharded:
            return self._plan("pairing", [tree])
        spans = rooted_everywhere(span_of(tree, devices))
        return self._plan("pairing", (span.tree(1 / len(devices), devices) for span in spans))

    def forest(self) -> Plan:
        return self._plan("forest", self._forest.trees)

    def one_shot(self) -> Plan:
        devices = self._graph.devices
        roots = devices if self._sharded else devices[:1]
        stars = []
        for root, kinds in zip(roots, self._graph.kind.tolist(), strict=False):
            routes = zip(devices, kinds, strict=True)
            edges = tuple(Edge(root, child, VIAS[kind]) for child, kind in routes if child != root)
            stars.append(Tree(root, 1 / len(roots), edges))
        return self._plan("one-shot", stars)

    def ladder(self, algorithm: str) -> tuple[Rung, ...]:
        if algorithm == "auto":
            return self._quickest()
        return (Rung(None, self.pairing() if algorithm == "pairing" else self.forest()),)

    def _pairing_may_win(self) -> bool:
        # From most roots the pairing is deep, and all of its trees load the same wires.
        if self._sharded:
            return False
        paired = (
            sorted((edge.parent, edge.child)) for edge in self._graph.pairing().edges if edge.via != "host"
        )
        return self._graph.slow_pairs.isdisjoint(map(tuple, paired))

    def _quickest(self) -> tuple[Rung, ...]:
        wires = self._graph.wires
        plans = [self.forest()]
        if self._pairing_may_win():
            plans.append(self.pairing())
        if len(self._graph.devices) <= ONE_SHOT_MAX_DEVICES:
            plans.append(self.one_shot())
        entrants = [Entrant(plan, Timing(wires, plan)) for plan in plans]
        if self._forest.shallow:
            shallow = self._plan("forest", self._forest.shallow)
            rungs = race([*entrants, Entrant(shallow, Timing(wires, shallow), _SHALLOW_HANDICAP)])
            if len({id(rung.plan) for rung in rungs}) == len(rungs):
                return rungs
        # Two plans can trade places more than once. The smallest sizes and the largest matter most.
        *smaller, last = race(entrants)
        smaller = smaller[: MAX_RUNGS - 1]
        return (*(smaller[:-1] if smaller and smaller[-1].plan is last.plan else smaller), last)
