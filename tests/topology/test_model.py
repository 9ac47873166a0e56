"""The Topology, the catalogue, and what is derived from labels."""

import json
import pickle
import random
from itertools import combinations

import networkx
import pytest
from support import SHARED, needs_corpus
from topology_samples import label_rows

from p2ptree import InputError
from p2ptree.topology import MACHINES, Speeds, build, machine, speeds, synthetic
from p2ptree.topology.pcie_tree import label_in_tree, named_tree


def uniform(count, label):
    return [["X" if a == b else label for b in range(count)] for a in range(count)]


def test_topology_is_a_value():
    topology = machine("dgx1-v100")
    copy = pickle.loads(pickle.dumps(topology))
    assert copy == topology != topology.limited_to("LOC")
    assert hash(copy) == hash(topology)
    with pytest.raises(AttributeError):
        topology.nvswitch = True


def test_subset_keeps_numbers_and_wires():
    whole = machine("dgx-a100")
    part = whole.subset([5, 2])
    assert part.devices == (2, 5)
    assert part.pairs == (whole.pair(5, 2),)
    assert part.port_bytes_per_s(5) == whole.port_bytes_per_s(5) == 12 * speeds.NVLINK_BYTES_PER_S["ampere"]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda t: t.subset([0, 9]), "unknown device 9: there is no GPU 9 among 0, 1, 2"),
        (lambda t: t.subset([1, 1]), "device 1 is listed twice"),
        (lambda t: t.subset([]), "no devices"),
        (lambda t: t.pair(1, 1), "two different devices"),
        (lambda t: t.limited_to("FAR"), "unknown P2P level 'FAR'"),
        (lambda t: t.pcie_bytes_per_s("cpu9"), "no GPU or PCIe switch 'cpu9'"),
        (lambda t: build(["X PIX", "PIX"]), "not square"),
        (lambda t: synthetic(2, "some"), "unknown P2P pattern"),
        (lambda t: machine("dgx-h10"), "Did you mean dgx-h100"),
    ],
)
def test_bad_arguments(call, words):
    with pytest.raises(InputError, match=words):
        call(synthetic(3))


def test_peer_access_can_be_taken_away_but_a_limit_never_adds_it():
    topology = machine("rtx3090x4-nv4-pairs")
    assert topology.limited_to("SYS") == topology
    broken = topology.with_peer_access([(1, 0)], False, "verified")
    assert [(pair.a, pair.b) for pair in broken.pairs if pair.p2p] == [(2, 3)]
    assert broken.pair(0, 1).corrupt and broken.pair(0, 1).reason


@pytest.mark.parametrize(("pattern", "count"), [("all", 10), ("pairs", 2), ("none", 0)])
def test_synthetic(pattern, count):
    assert sum(pair.p2p for pair in synthetic(5, pattern).pairs) == count


def test_speeds_override_the_table():
    topology = build(["X NV2", "NV2 X"], speeds=Speeds(7e9, 5e9, 3e9))
    assert (topology.nvlink_bytes_per_s(0, 1), topology.pcie_bytes_per_s(1), topology.socket_bytes_per_s) == (
        14e9,
        5e9,
        3e9,
    )


def test_graph_has_every_wire():
    graph = machine("dgx1-v100").graph
    kinds = [kind for *_, kind in graph.edges(data="kind")]
    assert [kinds.count(kind) for kind in ("nvlink", "pcie", "socket")] == [16, 12, 1]
    assert graph.edges[0, 3]["bytes_per_s"] == 2 * graph.edges[0, 1]["bytes_per_s"]
    assert set(machine("dgx2").graph["nvswitch"]) == set(range(16))
    assert all(networkx.is_connected(machine(name).graph) for name in MACHINES)


@pytest.mark.parametrize(
    ("count", "label", "gpu", "nvswitch", "ambiguous"),
    [
        (4, "NV2", None, False, False),
        (4, "NV4", None, False, False),
        (4, "NV6", None, False, True),
        (4, "NV6", "H100", False, False),
        (4, "NV6", "V100", True, False),
        (16, "NV6", None, True, False),
        (3, "NV8", None, True, False),
        (2, "NV12", None, False, True),
        (2, "NV12", "A100 PCIe", False, False),
        (4, "NV12", None, True, False),
    ],
)
def test_switch_or_mesh(count, label, gpu, nvswitch, ambiguous):
    topology = build(uniform(count, label), gpu=gpu)
    assert (topology.nvswitch, any("NVSwitch" in note for note in topology.notes)) == (nvswitch, ambiguous)


@pytest.mark.parametrize(
    ("name", "architecture"),
    [
        ("v100", "volta"),
        ("RTX3090Ti", "ga102"),
        ("NVIDIA RTX A1000", "unknown"),
        ("NVIDIA A10", "ga102"),
        ("NVIDIA A100-SXM4-80GB", "ampere"),
        ("NVIDIA RTX 6000 Ada Generation", "ada"),
        ("Quadro RTX 6000", "turing"),
        ("NVIDIA H200 NVL", "hopper"),
        ("NVIDIA RTX PRO 6000 Blackwell", "blackwell"),
    ],
)
def test_model_names(name, architecture):
    assert build(["X"], gpu=name).gpu(0).architecture == architecture


@pytest.mark.parametrize(
    "name", ["dgx1-p100", "dgx1-v100", "dgx2", "dgx-a100", "dgx-h100", "rtx3090x4-nv4-pairs"]
)
def test_links_alone_give_the_generation(name):
    topology = build(label_rows(machine(name)))
    assert topology.gpu(0).architecture == machine(name).gpu(0).architecture
    assert any("--gpu" in note for note in topology.notes)


def test_cube_mesh_splits_into_its_two_sockets():
    topology = build(label_rows(machine("dgx1-v100")))
    assert [gpu.above[0] for gpu in topology.gpus] == ["cpu0"] * 4 + ["cpu1"] * 4


def test_the_tree_reproduces_the_labels_of_random_trees():
    rng = random.Random(0)
    for _ in range(200):
        devices = range(rng.randint(1, 9))
        above = named_tree({i: [rng.randrange(2) for _ in range(rng.randint(1, 4))] for i in devices})
        topology = build([[label_in_tree(above[a], above[b]) for b in devices] for a in devices], gpu="T4")
        assert topology.notes == ()
        for a, b in combinations(topology.gpus, 2):
            assert label_in_tree(a.above, b.above) == topology.pair(a.index, b.index).link


def test_labels_that_fit_no_tree_are_kept_and_named():
    topology = build(["X PIX SYS", "PIX X PIX", "SYS PIX X"], gpu="T4")
    assert topology.pair(0, 2).link == "SYS"
    assert "pairs 0-2" in topology.notes[0]


@needs_corpus
def test_catalogue_agrees_with_the_machines_that_nccl_planned_for():
    for name, theirs in json.loads((SHARED / "nccl/plans.json").read_text()).items():
        ours = machine(name)
        assert label_rows(ours) == [" ".join(row) for row in theirs["links"]]
        assert [list(gpu.above) for gpu in ours.gpus] == theirs["above"]
        assert [[pair.a, pair.b] for pair in ours.pairs if pair.p2p] == theirs["p2p"]
        assert ours.nvswitch == theirs["nvswitch"]
