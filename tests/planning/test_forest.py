import runpy
from collections import Counter

import pytest
from msgspec.structs import replace
from planning_machines import depth, from_layout, random_machine, regular, vias
from support import REPO

from p2ptree.planning import check_plan, ladders, plan
from p2ptree.planning.packing import MIN_SHARE, Packing
from p2ptree.planning.wires import Wires
from p2ptree.topology import MACHINES, Speeds, machine, synthetic


def forest(topology, devices=None, hybrid=False):
    result = plan(topology, devices, "forest", hybrid=hybrid)
    check_plan(result, topology)
    return result


@pytest.mark.parametrize(
    ("devices", "gb_per_s"), [(range(8), 480 / 7), (range(7), 60), ([0, 1, 3, 4, 5, 6], 48), ([0, 1, 2], 40)]
)
def test_known_optima_of_a_dgx1(devices, gb_per_s):
    result = forest(machine("dgx1-v100"), devices)
    assert result.algbw_bytes_per_s == pytest.approx(gb_per_s * 1e9)
    assert result.bound_bytes_per_s == pytest.approx(gb_per_s * 1e9)
    assert set(vias(result)) == {"nvlink"}


@pytest.mark.parametrize("hybrid", [False, True])
@pytest.mark.parametrize("count", [2, 3, 4, 5, 6, 7, 8, 11, 16])
def test_random_machines_reach_their_bound_with_few_trees(count, hybrid):
    for seed in range(20 if count <= 8 else 6):
        topology = random_machine(seed, count)
        result = forest(topology, hybrid=hybrid)
        assert result.algbw_bytes_per_s >= 0.99 * result.bound_bytes_per_s, seed
        assert len(result.trees) <= 4 * count, seed
        assert min(tree.share for tree in result.trees) >= MIN_SHARE, seed


@pytest.mark.parametrize("name", MACHINES)
def test_the_catalogue_reaches_its_bound(name):
    result = forest(machine(name))
    assert result.algbw_bytes_per_s >= 0.995 * result.bound_bytes_per_s
    assert len(result.trees) <= 2 * len(result.devices)


@pytest.mark.parametrize(("name", "count"), [("dgx-h100", 2), ("dgx-h100", 7), ("dgx2", 16), ("nvl72", 72)])
def test_an_nvswitch_gets_an_equal_star_around_each_device(name, count):
    result = forest(machine(name), range(count))
    assert [(tree.root, tree.share, depth(tree)) for tree in result.trees] == [
        (device, 1 / count, 1) for device in range(count)
    ]


def test_trees_are_rooted_at_their_centres():
    line = from_layout([["cpu0"]] * 7, {(i, i + 1): 1 for i in range(6)}, p2p_level="NVL")
    (tree,) = forest(line).trees
    assert (tree.root, depth(tree)) == (3, 3)


def test_hybrid_adds_the_host_route_beside_an_nvlink():
    bridged = from_layout([["cpu0"]] * 2, {(0, 1): 2})
    assert forest(bridged).algbw_bytes_per_s == pytest.approx(40e9)
    both = forest(bridged, hybrid=True)
    assert both.algbw_bytes_per_s == pytest.approx(52e9)
    assert sorted(vias(both)) == ["host", "nvlink"]


def test_a_pair_measured_to_be_slow_as_peers_goes_through_the_host():
    topology = from_layout([["cpu0"], ["cpu1"]], p2p_level="SYS")
    slow = replace(topology.pair(0, 1), measured_peer_bytes_per_s=3e8, measured_host_bytes_per_s=8e8)
    assert set(vias(plan(topology))) == {"pcie"}
    assert set(vias(plan(replace(topology, pairs=(slow,))))) == {"host"}


def test_sixteen_peers_are_cut_to_eight_at_little_cost():
    result = forest(regular(16, 16, 16))
    assert set(Counter(device for pair in result.peers for device in pair).values()) == {8}
    assert result.algbw_bytes_per_s >= 0.995 * 12e9 * 16 / 30


def test_the_largest_machine_gets_a_valid_plan_near_its_bound():
    result = forest(synthetic(256, "pairs"))
    assert result.algbw_bytes_per_s >= 0.99 * result.bound_bytes_per_s


@pytest.mark.parametrize("speeds", [Speeds(1e15, 1.0, 1e3), Speeds(1.0, 1e15, 1.0), Speeds(1e6, 1e12, 1e15)])
def test_absurd_speeds_still_give_valid_plans(speeds):
    for seed in range(8):
        topology = replace(random_machine(seed, 6), speeds=speeds)
        for rungs in ladders(topology, hybrid=True).values():
            for rung in rungs:
                check_plan(rung.plan, topology)


@pytest.mark.parametrize("good_runs", [0, 1, 2, 4, 9, 12])
def test_a_failing_solver_leaves_a_valid_plan_and_an_honest_bound(monkeypatch, good_runs):
    run, runs = Packing._run, iter(range(10**6))
    monkeypatch.setattr(Packing, "_run", lambda self: run(self) if next(runs) < good_runs else None)
    result = forest(machine("dgx1-v100"))
    assert 0 < result.algbw_bytes_per_s <= 480e9 / 7 * 1.000001
    assert result.bound_bytes_per_s >= 480e9 / 7 * 0.999999


def test_forests_are_never_slower_than_nccl(monkeypatch):
    monkeypatch.syspath_prepend(REPO / "tools/benchmarks")
    benchmark = runpy.run_path(str(REPO / "tools/benchmarks/plans.py"))
    scores = [
        benchmark["score"](Wires(topology), subset, hybrid=False)
        for topology, subsets in benchmark["machines"]()
        for subset in subsets[::-9]
    ]
    assert min(score.over_better for score in scores) >= 0.999999
    assert max(score.over_better for score in scores) >= 1.3


def test_the_speed_table_matches_published_nvswitch_allreduces():
    rows = runpy.run_path(str(REPO / "tools/benchmarks/calibration.py"))["comparisons"]()
    ratios = [row.ratio for row in rows if row.group == "NVSwitch | allreduce" and len(row.gpus) == 8]
    assert ratios == pytest.approx([1] * 4, abs=0.03)
