import itertools
import os
import subprocess
import sys

import numpy as np
import pytest
from planning_machines import depth, random_machine

from p2ptree import InputError
from p2ptree.planning import Tree, check_plan, ladder, ladders, plan
from p2ptree.planning.cost import Timing
from p2ptree.planning.wires import Wires
from p2ptree.topology import machine, synthetic

DGX = machine("dgx1-v100")
SIZES = [0, *(3 << shift for shift in range(32))]


@pytest.mark.parametrize("count", [2, 3, 5, 8, 12, 17])
def test_ladders_ascend_on_one_peer_graph_and_are_the_quickest(count):
    for seed in range(8):
        topology, hybrid = random_machine(seed, count), seed % 2 == 1
        rungs = ladder(topology, hybrid=hybrid)
        limits = [rung.max_nbytes for rung in rungs]
        assert len(rungs) <= 4 and limits[-1] is None and limits[:-1] == sorted(set(limits[:-1]))
        assert len({rung.plan.peers for rung in rungs}) == 1
        for rung in rungs:
            check_plan(rung.plan, topology)
            assert not rung.plan.one_shot or (rung.max_nbytes <= 256 * 1024 and count <= 16)
        wires = Wires(topology)
        times = np.array([Timing(wires, rung.plan).seconds(SIZES) for rung in rungs])
        chosen = times[np.searchsorted(limits[:-1], SIZES), range(len(SIZES))]
        for algorithm in ("pairing", "forest"):
            rival = Timing(wires, plan(topology, None, algorithm, hybrid=hybrid)).seconds(SIZES)
            assert (chosen <= rival * 1.00001).all(), (seed, algorithm)


def test_plan_is_the_rung_that_holds_the_size():
    rungs = ladder(DGX)
    assert len(rungs) == 3
    for rung, above in itertools.pairwise(rungs):
        assert plan(DGX, nbytes=rung.max_nbytes) == rung.plan
        assert plan(DGX, nbytes=rung.max_nbytes + 1) == above.plan != rung.plan
    assert plan(DGX) == rungs[-1].plan == plan(DGX, algorithm="forest")


def test_small_messages_go_one_shot_and_middling_ones_take_shallow_trees():
    small, middling, large = (plan(DGX, nbytes=nbytes) for nbytes in (0, 64 << 10, 1 << 30))
    assert (small.algorithm, small.one_shot, len(small.trees), depth(small.trees[0])) == (
        "one-shot",
        True,
        1,
        1,
    )
    assert max(map(depth, middling.trees)) == 2 < max(map(depth, large.trees))


@pytest.mark.parametrize("algorithm", ["auto", "pairing", "forest"])
def test_the_users_order_is_kept(algorithm):
    for rung in ladder(DGX, np.array([6, 0, 4, 7, 1]), algorithm):
        assert rung.plan.devices == (6, 0, 4, 7, 1)
        check_plan(rung.plan, DGX)
    assert plan(synthetic(4), [3, 1, 2], "pairing").trees[0].root == 3


@pytest.mark.parametrize("algorithm", ["auto", "pairing", "forest"])
def test_one_device_is_one_tree_without_edges(algorithm):
    result = plan(DGX, [5], algorithm)
    assert result.trees == (Tree(5, 1.0, ()),)
    check_plan(result, DGX)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"devices": [0, 8]}, "no GPU 8"),
        ({"devices": [1, 2, 1]}, "device 1 is listed twice"),
        ({"devices": []}, "no devices"),
        ({"devices": [0, 1.0]}, "1.0"),
        ({"devices": [0, True]}, "True"),
        ({"devices": "0,1"}, "list of GPU numbers"),
        ({"devices": 4}, "list of GPU numbers"),
        ({"algorithm": "ring"}, "'ring'.*auto, pairing, forest"),
        ({"nbytes": -1}, "nbytes is -1"),
        ({"nbytes": "1M"}, "nbytes is '1M'"),
        ({"topology": "dgx1-v100"}, "load, machine or probe"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        plan(**{"topology": DGX, **arguments})


def test_every_process_makes_the_same_plans():
    script = (
        "import p2ptree.planning as p, p2ptree.topology as t;"
        "print([p.ladders(t.machine(name), hybrid=True) for name in ('dgx1-v100', 'pcie-x16')])"
    )
    here = f"{[ladders(machine(name), hybrid=True) for name in ('dgx1-v100', 'pcie-x16')]}\n"
    environment = {**os.environ, "PYTHONHASHSEED": "1"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == here
