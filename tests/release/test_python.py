"""The Python names, arguments and variables in the manual of release 0.1.0. Additions do not fail these."""

import inspect
import json
import os
import subprocess
import sys
from operator import attrgetter

import numpy as np
import pytest

import p2ptree

# The parameters are declared with lambdas, so that Python parses them.
SIGNATURES = {
    "probe": lambda p2p_level=None, *, passive=False: 0,
    "load": lambda *sources, gpu=None, p2p_level=None: 0,
    "parse": lambda text, gpu=None, p2p_level=None: 0,
    "machine": lambda name: 0,
    "plan": lambda topology, devices=None, algorithm="auto", nbytes=None, hybrid=False: 0,
    "load_plan": lambda path, topology=None: 0,
    "all_reduce": lambda arrays, op="sum", topology=None: 0,
    "Topology.gpu": lambda self, index: 0,
    "Topology.pair": lambda self, a, b: 0,
    "Topology.subset": lambda self, devices: 0,
    "Reducer": lambda topology=None, devices=None, algorithm="auto", timeout=600, plan=None, verify=True: 0,
    "Reducer.all_reduce": lambda self, arrays, op="sum", out=None, streams=None: 0,
    "Reducer.reduce": lambda self, arrays, op="sum", out=None, streams=None, *, root=0: 0,
    "Reducer.broadcast": lambda self, arrays, root=0, out=None, streams=None: 0,
    "Reducer.average": lambda self, lists: 0,
    "Reducer.plan_for": lambda self, nbytes=None: 0,
    "Communicator": lambda name, rank, size, device=None, timeout=600: 0,
    "Communicator.all_reduce": lambda self, array, op="sum", *, stream=None: 0,
    "Communicator.reduce": lambda self, array, op="sum", *, root=0, stream=None: 0,
    "Communicator.broadcast": lambda self, array, root=0, *, stream=None: 0,
    "Communicator.average": lambda self, arrays: 0,
    "Communicator.empty": lambda self, shape, dtype="float32": 0,
    "testing.topologies": lambda counts=range(1, 9), p2p=("all", "pairs", "none"): 0,
    "testing.assert_all_reduces": lambda all_reduce, topology, op="sum", lengths=(1, 7, 1000, 100_003): 0,
    "testing.assert_trains_like_one_device": lambda train, topology, batch, rtol=1e-5, atol=1e-6: 0,
}
MATRIX = """
        GPU0    GPU1    GPU2    CPU Affinity
GPU0     X      NV4     SYS     0-15
GPU1    NV4      X      SYS     0-15
GPU2    SYS     SYS      X      16-31
"""


@pytest.mark.parametrize("name", SIGNATURES)
def test_parameters_keep_their_names_places_and_defaults(name):
    now = dict(inspect.signature(attrgetter(name)(p2ptree)).parameters)
    names = list(now)
    for place, old in enumerate(inspect.signature(SIGNATURES[name]).parameters.values()):
        new = now.pop(old.name)
        assert old.default is old.empty or new.default == old.default
        if old.kind is old.KEYWORD_ONLY:
            assert new.kind in (old.KEYWORD_ONLY, old.POSITIONAL_OR_KEYWORD)
        else:
            assert (new.kind, names.index(old.name)) == (old.kind, place)
    for added in now.values():
        assert added.default is not added.empty or added.kind in (added.VAR_POSITIONAL, added.VAR_KEYWORD)


def test_topologies(tmp_path):
    topology = p2ptree.parse(text=MATRIX, gpu="RTX 3090", p2p_level=None)
    assert isinstance(topology, p2ptree.Topology) and topology.numbering == "file"
    assert tuple(topology.devices) == (0, 1, 2) and tuple(topology.subset(devices=[0, 2]).devices) == (0, 2)
    assert topology.gpu(index=2).above == ("cpu1",) and topology.gpu(2).uuid is None
    assert topology.pair(a=0, b=1).p2p and topology.pair(1, 0).evidence == "assumed"
    assert topology.graph.has_edge(0, 1) and all(isinstance(note, str) for note in topology.notes)
    with pytest.raises(AttributeError):
        topology.name = "another"

    (tmp_path / "topo.txt").write_text(MATRIX)
    (tmp_path / "p2p.txt").write_text(
        "$ nvidia-smi topo -p2p w\n GPU0 GPU1 GPU2\nGPU0 X OK OK\nGPU1 OK X CNS\nGPU2 OK CNS X\n"
    )
    merged = p2ptree.load(tmp_path / "topo.txt", str(tmp_path / "p2p.txt"), gpu="RTX 3090", p2p_level="SYS")
    assert merged.pair(0, 2).p2p and (merged.pair(1, 2).evidence, merged.pair(1, 2).refusal) == (
        "reported",
        "CNS",
    )
    for level in ("LOC", "NVL", "PIX", "PXB", "PHB", "NODE", "SYS"):
        limited = p2ptree.parse(MATRIX, None, level)
        assert (limited.pair(0, 1).p2p, limited.pair(0, 2).p2p) == (level != "LOC", level == "SYS")


def test_plans():
    dgx = p2ptree.machine(name="dgx1-v100")
    plan = p2ptree.plan(topology=dgx, devices=[4, 0, 1], algorithm="forest", nbytes=None, hybrid=True)
    assert isinstance(plan, p2ptree.Plan) and tuple(plan.devices) == (4, 0, 1) and plan.hybrid
    assert 0 < plan.algbw_bytes_per_s <= plan.bound_bytes_per_s * 1.001
    assert p2ptree.plan(dgx, [0, 1, 2], "pairing").algorithm == "pairing"
    assert p2ptree.plan(dgx, nbytes=1024).algorithm == "one-shot"
    json.dumps(plan.to_dict())
    with pytest.raises(AttributeError):
        plan.hybrid = False


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("algorithm", ["auto", "pairing", "forest"])
def test_a_reducer(algorithm):
    dgx = p2ptree.machine("dgx1-v100")
    reducer = p2ptree.Reducer(topology=dgx, devices=[5, 0, 1], algorithm=algorithm, timeout=60, verify=False)
    arrays = [np.full((2, 3), device, np.float32) for device in range(3)]
    reducer.all_reduce([OnlyDlpack(array) for array in arrays])
    reducer.reduce(arrays)
    assert [array[1, 2] for array in arrays] == [9, 3, 3]
    reducer.broadcast(arrays)
    p2ptree.all_reduce(arrays=arrays, op="avg", topology=None)
    assert (arrays[2] == 9).all()

    lists = [[None, None], [np.full(2, 6.0), None], [None, None]]
    returned = reducer.average(lists)
    assert lists[0][0].tolist() == returned[2][0].tolist() == [2, 2] and lists[0][1] is None
    assert tuple(reducer.plan_for().devices) == tuple(reducer.plan_for(nbytes=64).devices) == (5, 0, 1)
    assert algorithm == "auto" or reducer.plan_for(64).algorithm == algorithm
    reducer.synchronize()
    reducer.close()


def test_errors(tmp_path):
    for error in (p2ptree.InputError, p2ptree.MismatchError, p2ptree.PeerError):
        assert issubclass(error, p2ptree.Error) and issubclass(error, Exception)
    assert issubclass(p2ptree.InputError, ValueError)
    for call in (
        lambda: p2ptree.parse("no matrix"),
        lambda: p2ptree.machine("no such machine"),
        lambda: p2ptree.load_plan(tmp_path / "no such file"),
        lambda: p2ptree.all_reduce([np.ones(2), np.ones(3)]),
    ):
        with pytest.raises(p2ptree.InputError):
            call()
    with pytest.raises(p2ptree.PeerError) as caught:
        p2ptree.Communicator(f"release-alone-{os.getpid()}", 0, 2, timeout=0.05)
    assert list(caught.value.ranks) == [1]


def test_the_testing_helpers():
    from p2ptree.testing import assert_all_reduces, assert_trains_like_one_device, topologies

    def train(topology, shards):
        gradients = [shard.mean(axis=0) for shard in shards]
        p2ptree.all_reduce(gradients, "avg", topology)
        return gradients

    assert len(topologies()) == 24
    (three,) = topologies(counts=[3], p2p=["pairs"])
    assert three.pair(0, 1).p2p and not three.pair(1, 2).p2p
    batch = np.arange(14.0).reshape(7, 2)
    assert_all_reduces(p2ptree.all_reduce, three)
    assert_all_reduces(all_reduce=lambda own: [sum(own) / 3] * 3, topology=three, op="avg", lengths=[5])
    assert_trains_like_one_device(train=train, topology=three, batch=batch, rtol=1e-5, atol=1e-6)
    with pytest.raises(AssertionError):
        assert_all_reduces(lambda arrays: [arrays[0] + arrays[1]] * 3, three)
    with pytest.raises(AssertionError):
        assert_trains_like_one_device(lambda _, shards: [shard.mean(0) for shard in shards], three, batch)


def python(*arguments, cwd=None, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    command = [sys.executable, *arguments]
    ran = subprocess.run(
        command, cwd=cwd, env=environment | variables, capture_output=True, text=True, timeout=240
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran


def test_the_fixtures(tmp_path):
    (tmp_path / "conftest.py").write_text('pytest_plugins = ["p2ptree.testing"]')
    (tmp_path / "test_own.py").write_text(
        "from p2ptree.testing import assert_all_reduces\n"
        "def test_own(topology, reducer):\n"
        "    assert_all_reduces(reducer.all_reduce, topology, lengths=[7])\n"
    )
    ran = python("-m", "pytest", "-q", "-k", "3gpu", cwd=tmp_path, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert "3 passed" in ran.stdout


def test_the_variables():
    program = """
import logging, numpy, p2ptree.torch, torch, torch.distributed as dist

records = []
handler = logging.Handler()
handler.emit = records.append
logging.getLogger("p2ptree").addHandler(handler)
with p2ptree.Reducer(p2ptree.machine("dgx1-v100"), [0, 1]) as reducer:
    reducer.all_reduce([torch.ones(3), torch.ones(3)])
    assert records and not reducer.plan_for().peers

dist.init_process_group("p2ptree", store=dist.HashStore(), rank=0, world_size=1)
dist.all_reduce(torch.ones(4), dist.ReduceOp.AVG)
dist.destroy_process_group()
"""
    variables = {"P2PTREE_LOG": "info", "P2PTREE_P2P_LEVEL": "LOC", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    assert python("-c", program, GLOO_SOCKET_IFNAME="lo", **variables).stderr
