"""The other kinds of input, alone and merged."""

import json
import random
import re

import pytest
from topology_samples import FIXTURES, access_rows, label_rows, matrix_text, sample

from p2ptree import InputError
from p2ptree.topology import load, machine, parse

MATRIX = sample("four.matrix.txt")
PASSED = re.sub(r"Verification.*\nTest failed!", "Test passed", sample("four.simplep2p.txt"))


def merged(*kinds, **options):
    return load(*(next(FIXTURES.glob(f"four.{kind}.*")) for kind in kinds), **options)


def notes(topology):
    return " ".join(topology.notes)


def test_order_and_packaging_do_not_matter():
    paths = sorted(FIXTURES.glob("four.*"))
    expected, rng = load(*paths), random.Random(0)
    for _ in range(20):
        rng.shuffle(paths)
        assert load(*paths) == expected
        assert parse("".join(path.read_text() for path in paths)).pairs == expected.pairs


def test_driver_claims_outrank_assumptions():
    topology = merged("matrix", "p2p")
    assert access_rows(topology) == ["X 1 1 0", "1 X 0 0", "1 0 X 0", "0 0 0 X"]
    assert (topology.pair(0, 3).refusal, topology.pair(0, 3).evidence) == ("CNS", "reported")
    assert (topology.pair(1, 2).one_way, topology.pair(1, 2).refusal) == ((1, 2), "TNS")
    assert "only from GPU 1 to GPU 2" in topology.pair(1, 2).reason
    assert topology.pair(2, 3).evidence == "assumed"


def test_data_test_outranks_the_driver_and_the_conflict_is_named():
    topology = merged("matrix", "p2p", "simplep2p")
    pair = topology.pair(0, 1)
    assert (pair.p2p, pair.evidence, pair.corrupt, pair.measured_peer_bytes_per_s) == (
        False,
        "verified",
        True,
        None,
    )
    assert re.search(r"contradict.*pairs 0-1 .*simpleP2P.*topo -p2p w", notes(topology))
    refused = matrix_text([["X" if a == b else "NS" for b in range(4)] for a in range(4)])
    pair = parse(MATRIX + refused + PASSED).pair(0, 1)
    assert (pair.p2p, pair.evidence, pair.measured_peer_bytes_per_s) == (True, "verified", 40 * 2**30)


def test_unfinished_data_test_proves_nothing():
    topology = parse(PASSED.replace("Test passed", ""))
    assert topology.pair(0, 1).evidence == "reported"
    assert "ends before its verdict" in notes(topology)


def test_cuda_error_in_a_data_test_is_a_failure():
    pair = parse(PASSED.replace("Test passed", "CUDA error at simpleP2P.cu:129 code=205")).pair(0, 1)
    assert (pair.p2p, pair.corrupt) == (False, True)


@pytest.mark.parametrize(
    ("option", "access"),
    [("r", ["X 0", "0 X"]), ("p", ["X 1", "1 X"]), ("n", ["X 1", "1 X"]), ("a", ["X 1", "1 X"])],
)
def test_only_read_and_write_refusals_count_against_a_bridge(option, access):
    text = (
        matrix_text(["X NV4", "NV4 X"]) + f"$ nvidia-smi topo -p2p {option}\n" + matrix_text(["X NS", "NS X"])
    )
    assert access_rows(parse(text)) == access


def test_between_equal_claims_a_refusal_wins():
    text = matrix_text(["X PIX", "PIX X"]) + matrix_text(["X OK", "OK X"]) + matrix_text(["X CNS", "CNS X"])
    assert not parse(text).pair(0, 1).p2p


def test_cuda_order_is_matched_by_bus_id():
    assert access_rows(merged("p2pbw")) == ["X 1 0 1", "1 X 0 1", "0 0 X 0", "1 1 0 X"]
    for wiring in ("matrix", "nccl"):
        topology = merged(wiring, "p2pbw")
        assert access_rows(topology) == ["X 1 1 0", "1 X 1 0", "1 1 X 0", "0 0 0 X"]
        assert "its 2 is GPU 3, 3 is GPU 2" in notes(topology)


def test_measured_speeds_outrank_the_table():
    topology = merged("matrix", "p2pbw")
    assert topology.nvlink_bytes_per_s(0, 1) == 52e9
    assert [topology.pcie_bytes_per_s(device) for device in range(4)] == [11e9, 11e9, 6e9, 9e9]


def test_slow_transfers_between_fast_gpus_measure_the_socket_link():
    table = "Unidirectional P2P=Disabled Bandwidth Matrix (GB/s)\nD\\D 0 1 2 3\n"
    table += "0 500 12 3 3\n1 12 500 3 3\n2 3 3 500 12\n3 3 3 12 500\n"
    assert parse(matrix_text(label_rows(machine("k80x4"))) + table).socket_bytes_per_s == 3e9


def test_link_status_and_identities():
    topology = merged("matrix", "nvlink", "list")
    assert [(gpu.nvlinks_up, gpu.nvlinks_down) for gpu in topology.gpus] == [
        (4, 0),
        (4, 0),
        (0, 4),
        (0, None),
    ]
    assert topology.gpu(0).nvlink_signal_bytes_per_s == 14.062e9
    assert topology.gpu(3).uuid == "GPU-a1b2c3d3-0000-4000-8000-00000000feed"
    assert topology.notes == ()
    degraded = parse(MATRIX + sample("four.nvlink.txt").replace("14.062 GB/s", "<inactive>", 1))
    assert "GPU 0 has 3 up of 4" in notes(degraded)


def test_listing_alone_admits_that_the_wiring_is_unknown():
    topology = merged("list")
    assert topology.devices == (0, 1, 2, 3)
    assert "No input gives the wiring" in notes(topology)
    assert not any(pair.p2p for pair in topology.pairs)


def test_blanked_out_uuids_are_dropped():
    assert {gpu.uuid for gpu in parse(re.sub(r"c3d\d", "c3d0", sample("four.list.txt"))).gpus} == {None}


def test_nccl_xml():
    topology = merged("nccl")
    assert label_rows(topology) == ["X NV4 PHB SYS", "NV4 X PHB SYS", "PHB PHB X SYS", "SYS SYS SYS X"]
    assert (topology.cpu, topology.gpu(0).name) == ("intel-skylake", "NVIDIA RTX A6000")
    assert (topology.gpu(2).pcie_generation, topology.gpu(2).pcie_width) == (3, 4)
    assert topology.pcie_bytes_per_s("cpu0.sw0") == topology.pcie_bytes_per_s(0) / 2
    assert parse(f"My dump:\n```xml\n{sample('four.nccl.xml')}```\n") == topology


def test_nccl_xml_with_a_switch():
    topology = parse(sample("four.nccl.xml").replace('tclass="0x030000"', 'tclass="0x068000"'))
    assert topology.nvswitch and topology.port_bytes_per_s(0) > topology.port_bytes_per_s(2) == 0


def test_skeleton_gets_its_nvlinks_from_the_matrix():
    skeleton = re.sub(r"<gpu [^>]*/>|<gpu .*</gpu>", "", sample("four.nccl.xml"))
    assert parse(skeleton).pair(0, 1).link == "PIX"
    assert "NVLinks are missing" in notes(parse(skeleton))
    topology = parse(skeleton + MATRIX)
    assert (topology.pair(0, 1).link, topology.uplinks) == ("NV4", (("cpu0.sw0", 4, 8),))


def test_other_pcie_paths_in_the_xml_are_named():
    topology = parse(
        sample("four.nccl.xml")
        + matrix_text(["X NV4 SYS SYS", "NV4 X SYS SYS", "SYS SYS X SYS", "SYS SYS SYS X"])
    )
    assert "paths of pairs 0-2, 1-2 differ" in notes(topology)
    assert (topology.gpu(2).above, topology.uplinks) == (("cpu1",), ())


def test_saved_machine_takes_further_evidence_and_a_model():
    saved = json.dumps(merged("matrix").to_dict())
    assert parse(saved + sample("four.p2p.txt")).pairs == merged("matrix", "p2p").pairs
    assert parse(saved, gpu="A100") == merged("matrix", gpu="A100")


def test_level_limits_claims_and_extends_assumptions():
    assert access_rows(merged("matrix", p2p_level="sys")) == ["X 1 1 1", "1 X 1 1", "1 1 X 1", "1 1 1 X"]
    assert access_rows(merged("matrix", "p2p", p2p_level="SYS")) == [
        "X 1 1 0",
        "1 X 0 0",
        "1 0 X 1",
        "0 0 1 X",
    ]
    assert access_rows(merged("matrix", "p2p", p2p_level="NVL")) == [
        "X 1 0 0",
        "1 X 0 0",
        "0 0 X 0",
        "0 0 0 X",
    ]
    assert not any(pair.p2p for pair in load("dgx1-v100", p2p_level="LOC").pairs)
    assert not any(pair.p2p for pair in load("caffe-4gpu", p2p_level="SYS").pairs)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            MATRIX + matrix_text(["X OK", "OK X"]),
            "has GPUs 0, 1, 2, 3, but the `topo -p2p` matrix has GPUs 0, 1",
        ),
        (
            sample("four.nccl.xml") + sample("four.list.txt").replace("RTX A6000", "H100"),
            "GPU 0 is NVIDIA RTX A6000",
        ),
        (sample("four.nvlink.txt") + sample("four.list.txt").replace("feed", "beef"), "GPU 0 is GPU-a1b2"),
        (sample("four.nccl.xml") + MATRIX.replace("NV4", "NV2"), "GPU0 to GPU1 is NV2"),
        (re.sub(r"GPU [12].*\n", "", sample("four.list.txt")), "cut: GPUs 1-2 are left out"),
        (sample("four.p2pbw.txt")[:800], "p2pBandwidthLatencyTest is cut"),
        (sample("four.nccl.xml")[:600], "XML is cut or damaged"),
        (sample("four.nccl.xml").replace('dev="3"', 'dev="2"'), 'repeats dev="2"'),
        ('<graphs version="1"><graph><gpu dev="0"/></graph></graphs>', "NCCL graph file"),
        ('<system version="1"><cpu><pci busid="0000:00:16.0"/></cpu></system>', "cannot be told from"),
    ],
    ids=range(10),
)
def test_refusal_names_the_cause(text, words):
    with pytest.raises(InputError, match=re.escape(words)):
        parse(text)
