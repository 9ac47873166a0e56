"""Planning reduce-scatter and all-gather."""

import math
import random
import runpy
from itertools import permutations

import networkx
import numpy as np
import pytest
from planning_machines import depth, from_layout, random_machine, regular, vias
from support import REPO

from p2ptree import InputError
from p2ptree.planning import COLLECTIVES, Tree, check_plan, ladder, ladders, plan
from p2ptree.planning.arborescences import cheapest_arborescences
from p2ptree.planning.checker import _mean_arborescence_price
from p2ptree.planning.cost import Timing, predict_s
from p2ptree.planning.packing import Packing
from p2ptree.planning.wires import Wire, Wires
from p2ptree.topology import Speeds, machine

DGX = machine("dgx1-v100")
SHARDED = ("reduce_scatter", "all_gather")
CUT_BOUND = runpy.run_path(str(REPO / "tools/benchmarks/cut_bound.py"))


def forest(topology, devices=None, hybrid=False, collective="all_gather"):
    result = plan(topology, devices, "forest", hybrid=hybrid, collective=collective)
    check_plan(result, topology)
    return result


@pytest.mark.parametrize("collective", SHARDED)
@pytest.mark.parametrize(("devices", "gb_per_s"), [(range(8), 120 * 8 / 7), ([0, 1, 4], 30), ([0, 3], 80)])
def test_known_optima_of_a_dgx1(devices, gb_per_s, collective):
    result = forest(DGX, devices, collective=collective)
    assert result.collective == collective and set(vias(result)) == {"nvlink"}
    assert result.bound_bytes_per_s == pytest.approx(gb_per_s * 1e9)
    assert result.algbw_bytes_per_s == pytest.approx(gb_per_s * 1e9, rel=0.005)


@pytest.mark.parametrize("count", [2, 3, 5, 8])
def test_random_machines_reach_the_cut_bound_with_few_trees(count):
    for seed in range(16):
        topology = random_machine(seed, count)
        wires, result = Wires(topology), forest(topology, hybrid=seed % 2 == 1)
        routes = CUT_BOUND["routes_of"](wires, result)
        cut, by_max_flow = (
            CUT_BOUND[name](wires, result.devices, routes) for name in ("over_routes", "over_wires")
        )
        assert result.bound_bytes_per_s == pytest.approx(cut, rel=1e-5), seed
        assert 0.99 * cut <= result.algbw_bytes_per_s <= by_max_flow * 1.00001, seed
        if set(vias(result)) == {"nvlink"} and not (result.hybrid or topology.nvswitch):
            assert cut == pytest.approx(by_max_flow, rel=1e-5), seed
        assert len(result.trees) <= 3 * count, seed


def test_forests_are_never_slower_than_nccls_ring(monkeypatch):
    monkeypatch.syspath_prepend(REPO / "tools/benchmarks")
    benchmark = runpy.run_path(str(REPO / "tools/benchmarks/plans.py"))
    scores = [
        benchmark["sharded_score"](Wires(topology), subset, hybrid=False)
        for topology, subsets in benchmark["machines"]()
        for subset in subsets[::-60]
    ]
    assert all(score.bound_is_the_cut and score.of_wire_cut >= 0.99 for score in scores)
    assert min(score.over_ring for score in scores) >= 0.999999
    assert max(score.over_ring for score in scores) == pytest.approx(1.75)


def test_planner_and_checker_find_the_cheapest_arborescences():
    rng = random.Random(0)
    for turn in range(60):
        count, dearest = rng.randint(2, 7), rng.choice([2, 4, 100])
        # A circle keeps every device within reach.
        edges = [
            (a, b) for a, b in permutations(range(count), 2) if b == (a + 1) % count or rng.random() < 0.6
        ]
        prices = {edge: rng.randrange(dearest) for edge in edges}
        costs = np.array([[prices.get((a, b), np.inf) for b in range(count)] for a in range(count)])
        least = []
        for root, (parents, children) in enumerate(zip(*cheapest_arborescences(costs, turn), strict=True)):
            # networkx may drop edges that weigh nothing.
            graph = networkx.DiGraph((a, b, {"weight": prices[a, b] + 1}) for a, b in edges if b != root)
            least.append(networkx.minimum_spanning_arborescence(graph).size("weight") - (count - 1))
            assert costs[parents, children].sum() == least[-1]
            assert sorted([root, *children]) == list(range(count))
            assert all(parent in (root, *children[:i]) for i, parent in enumerate(parents))
        assert _mean_arborescence_price(tuple(range(count)), prices) == pytest.approx(np.mean(least))


@pytest.mark.parametrize(
    ("name", "count"), [("dgx-h100", 2), ("dgx-h100", 7), ("rtx4090x4", 4), ("nvl72", 72)]
)
def test_stars_win_ties(name, count):
    assert [(tree.root, tree.share, depth(tree)) for tree in forest(machine(name), range(count)).trees] == [
        (device, 1 / count, 1) for device in range(count)
    ]


@pytest.mark.parametrize(
    ("topology", "hybrid", "trees_a_gpu", "deepest"),
    [
        (machine("a100x4-nv4"), True, 2, 1),
        (machine("pcie4-x8-two-switches"), False, 1, 2),
        (regular(128, 8, 64), False, 1, 3),
        (DGX, False, 4, 4),
    ],
    ids=["hybrid mesh", "two switches", "128 GPUs", "DGX-1"],
)
def test_regular_machines_get_few_and_shallow_trees(topology, hybrid, trees_a_gpu, deepest):
    result = forest(topology, hybrid=hybrid)
    assert result.algbw_bytes_per_s >= 0.995 * result.bound_bytes_per_s
    assert len(result.trees) <= trees_a_gpu * len(result.devices)
    assert max(map(depth, result.trees)) <= deepest


@pytest.mark.parametrize("count", [1, 2, 3, 8, 17])
@pytest.mark.parametrize("algorithm", ["auto", "pairing", "forest"])
def test_ladders_are_each_collectives_own_on_one_peer_graph(algorithm, count):
    for seed in range(3):
        topology, hybrid = random_machine(seed, 17), seed == 1
        devices = tuple(random.Random(seed).sample(range(17), count))
        planned = ladders(topology, devices, algorithm, hybrid)
        assert tuple(planned) == COLLECTIVES
        assert len({rung.plan.peers for rungs in planned.values() for rung in rungs}) == 1
        for name, rungs in planned.items():
            assert rungs == ladder(topology, devices, algorithm, hybrid, name)
            limits = [rung.max_nbytes for rung in rungs]
            assert len(rungs) <= 4 and limits[-1] is None and limits[:-1] == sorted(set(limits[:-1]))
            for rung in rungs:
                assert (rung.plan.collective, rung.plan.devices) == (name, devices)
                check_plan(rung.plan, topology)


def test_one_device_is_one_tree_without_edges():
    assert plan(DGX, [5], collective="reduce_scatter").trees == (Tree(5, 1.0, ()),)


def test_the_pairing_is_the_allreduces_tree_from_every_root():
    def pairs(tree):
        return {(frozenset((edge.parent, edge.child)), edge.via) for edge in tree.edges}

    devices = (6, 0, 4, 7, 1)
    (original,) = plan(DGX, devices, "pairing").trees
    trees = plan(DGX, devices, "pairing", collective="all_gather").trees
    assert [(tree.root, pairs(tree)) for tree in trees] == [(root, pairs(original)) for root in devices]


def test_auto_goes_from_one_shot_through_shallow_trees_to_the_best():
    rungs = ladder(DGX, collective="all_gather")
    small, middling, large = (rung.plan for rung in rungs)
    assert (small.algorithm, small.one_shot) == ("one-shot", True)
    assert [(tree.root, tree.share, depth(tree)) for tree in small.trees] == [(i, 1 / 8, 1) for i in range(8)]
    assert max(map(depth, middling.trees)) == 2 and large == forest(DGX)
    sizes = [1 << shift for shift in range(32)]
    times = np.array([Timing(Wires(DGX), rung.plan).seconds(sizes) for rung in rungs])
    chosen = times[np.searchsorted([rung.max_nbytes for rung in rungs[:-1]], sizes), range(32)]
    assert (chosen <= 1.1 * times.min(axis=0)).all()


def test_one_shot_is_limited_by_the_size_of_a_part():
    quick = from_layout([["cpu0"]] * 3, {(0, 1): 1, (0, 2): 1, (1, 2): 1}, speeds=Speeds(1e13, 12e9, 6e9))
    small, _ = ladder(quick, collective="reduce_scatter")
    assert small.plan.one_shot and small.max_nbytes == 3 * 256 * 1024


def test_a_one_shot_that_outruns_the_nvlinks_claims_no_bound():
    line = from_layout([["cpu0"]] * 8, {(i, i + 1): 1 for i in range(7)}, speeds=Speeds(1e9, 50e9, 6e9))
    small, *_, large = ladder(line, collective="all_gather")
    assert small.plan.algbw_bytes_per_s > large.plan.bound_bytes_per_s and not small.plan.bound_bytes_per_s
    check_plan(small.plan, line)


@pytest.mark.parametrize(
    ("collective", "full"), [("all_gather", ("gpu0", "gpu1")), ("reduce_scatter", ("gpu1", "gpu0"))]
)
def test_wires_are_loaded_in_the_direction_of_flow(collective, full):
    wires, result = Wires(DGX), forest(DGX, [0, 1, 4], collective=collective)
    loads = wires.loads(result)
    assert (loads[full], loads[full[::-1]]) == pytest.approx((2 / 3, 1 / 3))
    assert wires.limits(result) == [wires.limit(result)] == [Wire(*full)]
    assert [entry.wire for entry in result.prices] == [full]


@pytest.mark.parametrize(
    ("wire", "words"),
    [
        (("cpu0.sw0", "gpu1"), "towards GPU 1"),
        (("gpu1", "cpu0.sw0"), "away from GPU 1"),
        (("cpu0", "cpu0.sw0"), "towards the GPUs"),
        (("cpu0.sw0", "cpu0"), "towards the CPU"),
        (("cpu1", "cpu0"), "towards cpu0"),
    ],
)
def test_a_wires_direction_in_words(wire, words):
    assert Wires(DGX).direction(Wire(*wire)) == words


def test_a_sharded_plan_takes_one_trip_and_a_one_shot_moves_parts():
    h100 = machine("dgx-h100")
    small, large = (rung.plan for rung in ladder(h100, collective="all_gather"))
    assert predict_s(h100, large, 0) == pytest.approx(8.4e-6 + 3.4e-6)
    assert predict_s(h100, large, 1 << 40) == pytest.approx(
        predict_s(h100, plan(h100), 1 << 40) / 2, rel=1e-4
    )
    assert small.algbw_bytes_per_s == pytest.approx(large.algbw_bytes_per_s / 2)


@pytest.mark.parametrize("good_runs", [0, 1, 2, 5, 9, 14])
def test_a_failing_solver_leaves_a_valid_plan_and_an_honest_bound(monkeypatch, good_runs):
    run, runs = Packing._run, iter(range(10**6))
    monkeypatch.setattr(Packing, "_run", lambda self: run(self) if next(runs) < good_runs else None)
    assert 120e9 * 8 / 7 * 0.999999 <= forest(DGX).bound_bytes_per_s < math.inf


@pytest.mark.parametrize("collective", ["allgather", "broadcast", None, ["all_gather"]])
def test_an_unknown_collective_is_refused(collective):
    with pytest.raises(InputError, match=r"unknown collective .*all_reduce, reduce_scatter, all_gather"):
        plan(DGX, collective=collective)
