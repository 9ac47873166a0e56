"""The most bandwidth that any all-gather can have, worked out from cuts, with no trees and no prices.

Each of n GPUs sends a part to all the others. Take a set of nodes that leaves out some GPU: the parts of the
GPUs inside must all leave it. So a part moves no faster than the set's outgoing capacity over its GPUs.
"""

from collections.abc import Sequence
from itertools import combinations, permutations

import highspy
import networkx
import numpy as np

from p2ptree.planning import Plan
from p2ptree.planning.wires import Wire, Wires

Route = tuple[int, int, tuple[Wire, ...]]


def routes_of(wires: Wires, plan: Plan) -> list[Route]:
    """Source, target and wires of every route that a forest with the plan's devices and options may use."""
    best = {
        (a, b): wires.direct_via(a, b, (min(a, b), max(a, b)) in plan.peers)
        for a, b in permutations(plan.devices, 2)
    }
    nvlinks = networkx.empty_graph(plan.devices)
    nvlinks.add_edges_from(pair for pair, via in best.items() if via == "nvlink")
    if not plan.hybrid and networkx.is_connected(nvlinks):
        return [(a, b, wires.route(a, b, via)) for (a, b), via in best.items() if via == "nvlink"]
    return [(a, b, wires.route(a, b, each)) for (a, b), via in best.items() for each in sorted({via, "host"})]


def over_wires(wires: Wires, devices: Sequence[int], routes: Sequence[Route]) -> float:
    """The cut bound of the wires that the routes cross, by max-flow. Data may turn at any switch."""
    graph = networkx.DiGraph()
    for wire in (wire for _, _, route in routes for wire in route):
        graph.add_edge(*wire, capacity=round(wires.capacity[wire]))
    gpus = [f"gpu{device}" for device in devices]
    # The tightest cut so far, as whole numbers so that the flows are exact.
    leaving, inside = graph.out_degree(gpus[0], "capacity"), 1
    for gpu in gpus:
        while True:
            scaled = networkx.DiGraph(
                (a, b, {"capacity": capacity * inside}) for a, b, capacity in graph.edges(data="capacity")
            )
            scaled.add_edges_from((("parts", each) for each in gpus), capacity=leaving)
            flow, (near, far) = networkx.minimum_cut(scaled, "parts", gpu)
            if flow == len(gpus) * leaving:
                break
            leaving = sum(graph[a][b]["capacity"] for a, b in graph.edges if a in near and b in far)
            inside = len(near.intersection(gpus))
    return len(gpus) * leaving / inside


def over_routes(wires: Wires, devices: Sequence[int], routes: Sequence[Route]) -> float:
    """The cut bound where data only follows the routes, with the wires shared among them in the best way.

    It is below `over_wires` where a pair's data must climb past the switch that joins it, to the host.
    This is a linear program with a row for each set of GPUs, so it is for a dozen at most.
    """
    unit = max(wires.capacity.values())
    sets = [set(inside) for size in range(1, len(devices)) for inside in combinations(devices, size)]
    used = sorted({wire for _, _, route in routes for wire in route})
    # The columns are each route's rate, and then a part's.
    rows = [[*(wire in route for _, _, route in routes), 0] for wire in used]
    rows += [[*(-(a in inside and b not in inside) for a, b, _ in routes), len(inside)] for inside in sets]
    limits = [wires.capacity[wire] / unit for wire in used] + [0.0] * len(sets)
    solver = highspy.Highs()
    solver.setOptionValue("output_flag", False)
    solver.setOptionValue("threads", 1)
    solver.addRows(len(rows), np.full(len(rows), -np.inf), np.array(limits), 0, [], [], [])
    for number, column in enumerate(np.array(rows, dtype=np.float64).T):
        filled = np.flatnonzero(column).astype(np.int32)
        solver.addCol(-float(number == len(routes)), 0.0, np.inf, len(filled), filled, column[filled])
    solver.run()
    return -solver.getObjectiveValue() * unit * len(devices)
