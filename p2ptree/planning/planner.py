"""From a topology and a choice of devices to plans: one for a message, or a ladder for every size."""

import operator
from collections.abc import Iterable
from functools import cache, cached_property, partial
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from p2ptree.errors import InputError
from p2ptree.planning.cost import Timing
from p2ptree.planning.forest import Forest, best_forest
from p2ptree.planning.links import HOST, VIAS, Floats, Links
from p2ptree.planning.model import (
    MAX_DEVICES,
    MAX_PEERS,
    ONE_SHOT_MAX_DEVICES,
    ONE_SHOT_MAX_NBYTES,
    Plan,
    Rung,
)
from p2ptree.planning.network import Network
from p2ptree.planning.packing import TOLERANCE
from p2ptree.planning.pairing import pairing_tree
from p2ptree.planning.peers import peer_graph
from p2ptree.planning.trees import Edge, Tree
from p2ptree.planning.wires import Wires
from p2ptree.topology import Topology
from p2ptree.topology.model import distinct_devices

ALGORITHMS = ("auto", "pairing", "forest")
MAX_RUNGS = 4
# A second forest costs scratch for its trees, so it has to win by this factor.
_SHALLOW_HANDICAP = 1.1
# Some CPUs forward peer traffic badly. Below this ratio the gap is more than a measurement's noise.
_SLOW_PEER_RATIO = 0.8
_SIZES = np.array([0, *(round(2 ** (quarter / 4)) for quarter in range(12, 4 * 40 + 1))])


def plan(
    topology: Topology,
    devices: Iterable[int] | None = None,
    algorithm: str = "auto",
    nbytes: int | None = None,
    hybrid: bool = False,
) -> Plan:
    """Plans an allreduce among `devices` (by default all), in the order given.

    `algorithm` is "pairing" (one tree built in rounds), "forest" (the most bandwidth) or "auto" (whatever
    is modelled to be quickest for `nbytes` a device; None means a large message). Where NVLink connects the
    devices a forest uses it alone, unless `hybrid` adds PCIe.
    """
    if nbytes is not None and whole_number(nbytes, "nbytes") < 0:
        raise InputError(f"nbytes is {nbytes}; give a size of 0 or more, or None for a large message")
    *smaller, last = ladder(topology, devices, algorithm, hybrid)
    for rung in smaller:
        if nbytes is not None and rung.max_nbytes is not None and nbytes <= rung.max_nbytes:
            return rung.plan
    return last.plan


def ladder(
    topology: Topology, devices: Iterable[int] | None = None, algorithm: str = "auto", hybrid: bool = False
) -> tuple[Rung, ...]:
    """The plan for each range of message sizes, ascending. All of them share one peer graph."""
    if algorithm not in ALGORITHMS:
        raise InputError(f"unknown algorithm {algorithm!r}; choose one of {', '.join(ALGORITHMS)}")
    chosen = chosen_devices(topology, devices)
    if len(chosen) == 1:
        name = "forest" if algorithm == "forest" else "pairing"
        return (Rung(None, Plan(name, chosen, (Tree(chosen[0], 1.0, ()),), hybrid=bool(hybrid))),)
    planner = Planner(Wires(topology), chosen, bool(hybrid))
    if algorithm == "auto":
        return planner.rungs()
    return (Rung(None, planner.pairing() if algorithm == "pairing" else planner.forest()),)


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
    """The plans of two or more devices, on one peer graph and with one proof."""

    def __init__(self, wires: Wires, devices: tuple[int, ...], hybrid: bool) -> None:
        self._wires, self._devices, self._hybrid = wires, devices, hybrid
        links = Links(wires, devices)
        max_peers = len(devices) if wires.topology.nvswitch else MAX_PEERS
        # Most forests need no pairing, so it is searched for only on demand.
        self._pairing = cache(partial(pairing_tree, links, devices, max_peers))
        graph = peer_graph(links, devices, self._pairing, max_peers)
        self._kind = np.where(graph, links.kind, HOST)
        pairs = ((devices[i], devices[j]) for i, j in np.argwhere(graph).tolist())
        self._peers = tuple(sorted((a, b) for a, b in pairs if a < b))
        self._slow_peers = {pair for pair in self._peers if _faster_by_host(wires, *pair)}

    @cached_property
    def _forest(self) -> Forest:
        kind = self._kind.copy()
        for a, b in self._slow_peers:
            i, j = self._devices.index(a), self._devices.index(b)
            kind[i, j] = kind[j, i] = HOST
        network = Network(self._wires, self._devices, kind, self._hybrid)
        return best_forest(network, self._devices, self._pairing)

    def _plan(self, algorithm: str, trees: tuple[Tree, ...]) -> Plan:
        bare = Plan(algorithm, self._devices, trees, algorithm == "one-shot", self._peers, self._hybrid)
        algbw_bytes_per_s = self._wires.algbw_bytes_per_s(bare)
        return replace(
            bare,
            algbw_bytes_per_s=algbw_bytes_per_s,
            # Rounding can leave an optimal plan a hair above its bound.
            bound_bytes_per_s=max(self._forest.bound_bytes_per_s, algbw_bytes_per_s),
            prices=self._forest.prices,
        )

    def pairing(self) -> Plan:
        return self._plan("pairing", (self._pairing(),))

    def forest(self) -> Plan:
        return self._plan("forest", self._forest.trees)

    def one_shot(self) -> Plan:
        root, *others = self._devices
        edges = (Edge(root, child, VIAS[kind]) for child, kind in zip(others, self._kind[0, 1:], strict=True))
        return self._plan("one-shot", (Tree(root, 1.0, tuple(edges)),))

    def rungs(self) -> tuple[Rung, ...]:
        """The quickest plan at each size."""
        plans = [self.forest()]
        paired = (edge for edge in self._pairing().edges if edge.via != "host")
        if not any(tuple(sorted((edge.parent, edge.child))) in self._slow_peers for edge in paired):
            plans.append(self.pairing())
        if len(self._devices) <= ONE_SHOT_MAX_DEVICES:
            plans.append(self.one_shot())
        entrants = [_Entrant(plan, Timing(self._wires, plan)) for plan in plans]
        if self._forest.shallow:
            shallow = self._plan("forest", self._forest.shallow)
            rungs = _race([*entrants, _Entrant(shallow, Timing(self._wires, shallow), _SHALLOW_HANDICAP)])
            if len({id(rung.plan) for rung in rungs}) == len(rungs):
                return rungs
        # Two plans can trade places more than once. The smallest sizes and the largest matter most.
        *smaller, last = _race(entrants)
        smaller = smaller[: MAX_RUNGS - 1]
        return (*(smaller[:-1] if smaller and smaller[-1].plan is last.plan else smaller), last)


def _faster_by_host(wires: Wires, a: int, b: int) -> bool:
    """Whether peer access was measured to be slower than the host route over the very same wires."""
    pair = wires.topology.pair(a, b)
    if pair.nvlinks or not pair.measured_peer_bytes_per_s or not pair.measured_host_bytes_per_s:
        return False
    slower = pair.measured_peer_bytes_per_s < _SLOW_PEER_RATIO * pair.measured_host_bytes_per_s
    return slower and wires.route(a, b, "pcie") == wires.route(a, b, "host")


class _Entrant(NamedTuple):
    plan: Plan
    timing: Timing
    handicap: float = 1.0


def _race(entrants: list[_Entrant]) -> tuple[Rung, ...]:
    """The winner at each size, with each change of lead found to the byte."""

    def seconds(number: int, sizes: Floats) -> Floats:
        plan, timing, handicap = entrants[number]
        # The tiny extra settles ties for the earlier plan, so that rounding makes no rung.
        time_s = timing.seconds(sizes) * (handicap + number * TOLERANCE)
        return np.where(sizes > ONE_SHOT_MAX_NBYTES, np.inf, time_s) if plan.one_shot else time_s

    winners = np.argmin([seconds(number, _SIZES) for number in range(len(entrants))], axis=0)
    rungs = []
    for step in np.flatnonzero(np.diff(winners)).tolist():
        before, after = winners[step : step + 2].tolist()
        low, high = _SIZES[step : step + 2].tolist()
        while high - low > 1:
            sizes = np.linspace(low, high, min(high - low + 1, 257)).round()
            first_lost = int(np.argmax(seconds(after, sizes) < seconds(before, sizes))) or 1
            low, high = int(sizes[first_lost - 1]), int(sizes[first_lost])
        rungs.append(Rung(low, entrants[before].plan))
    return (*rungs, Rung(None, entrants[winners[-1]].plan))
