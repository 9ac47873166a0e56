"""The live probe, through the real CuPy and pynvml, on virtual GPUs."""

import os
import sys
from unittest import mock

import pytest
import virtual
from topology_samples import access_rows, label_rows

from p2ptree.topology import machine
from p2ptree.topology.probe import probe, probe_cards


def probe_both_ways():
    passive = probe(passive=True)
    assert "cupy" not in sys.modules
    return probe(), passive


def probe_passively():
    return probe(passive=True)


def probe_with_two_visible():
    cards = probe(passive=True).gpus
    os.environ["CUDA_VISIBLE_DEVICES"] = f"{cards[5].uuid[:20]},1"
    return probe(), probe(passive=True), probe_cards([cards[4].uuid, cards[0].bus_id.upper(), cards[7].uuid])


def probe_without_cupy():
    sys.modules["cupy"] = None
    return probe()


def cuda_calls_of_a_probe():
    import cupy

    with mock.patch.object(cupy.cuda, "runtime", mock.Mock(wraps=cupy.cuda.runtime)) as runtime:
        probe()
    return {name for name, _, _ in runtime.method_calls}


def assert_wired_like(topology, expected):
    assert label_rows(topology) == label_rows(expected)
    assert access_rows(topology) == access_rows(expected)
    assert topology.nvswitch == expected.nvswitch
    assert {pair.evidence for pair in topology.pairs} == {"reported"}


def test_cuda_and_nvml_both_find_the_machine():
    active, passive = virtual.call("dgx1-v100", probe_both_ways)
    assert (active.numbering, passive.numbering) == ("cuda", "nvidia-smi")
    for topology in (active, passive):
        assert_wired_like(topology, machine("dgx1-v100"))
        assert [gpu.above for gpu in topology.gpus] == [gpu.above for gpu in machine("dgx1-v100").gpus]
        assert {("V100" in gpu.name, gpu.nvlinks_up) for gpu in topology.gpus} == {(True, 6)}
        assert topology.notes == ()


@pytest.mark.parametrize("name", ["dgx-a100", "dgx-h100", "rtx3090x3-one-bridge", "k80x4", "caffe-4gpu"])
def test_other_machines(name):
    topology = virtual.call(name, probe_passively)
    assert_wired_like(topology, machine(name))
    assert [gpu.board for gpu in topology.gpus] == (
        [0, 0, 2, 2] if name == "k80x4" else [None] * len(topology.gpus)
    )


def test_cuda_order_is_joined_on_the_bus_id():
    active, passive = virtual.call("rtx3090x3-one-bridge", probe_both_ways, options="--cuda-order 2,0,1")
    assert [gpu.smi_index for gpu in active.gpus] == [2, 0, 1]
    assert [gpu.uuid for gpu in active.gpus] == [passive.gpu(index).uuid for index in (2, 0, 1)]
    assert label_rows(active) == ["X PHB PHB", "PHB X NV4", "PHB NV4 X"]
    assert access_rows(active) == ["X 0 0", "0 X 1", "0 1 X"]


def test_visible_devices_bind_the_probe_but_not_named_cards():
    active, passive, cards = virtual.call("dgx1-v100", probe_with_two_visible)
    assert [gpu.smi_index for gpu in active.gpus] == [5, 1]
    assert passive.devices == (1, 5)
    assert label_rows(active) == label_rows(passive) == ["X NV2", "NV2 X"]
    assert label_rows(cards) == ["X NV2 NV2", "NV2 X SYS", "NV2 SYS X"]
    assert access_rows(cards) == ["X 1 1", "1 X 0", "1 0 X"]


def test_lost_gpu():
    active, passive = virtual.call("rtx3090x4-nv4-pairs", probe_both_ways, options="--lost 1")
    assert [gpu.smi_index for gpu in active.gpus] == list(passive.devices) == [0, 2, 3]
    assert active.pair(1, 2).link == "NV4"
    assert any("GPU 1" in note for note in active.notes)


def test_cuda_answers_when_nvml_supports_nothing():
    active, _ = virtual.call("k80x4", probe_both_ways, options="--unsupported all")
    assert access_rows(active) == access_rows(machine("k80x4"))


def test_nvml_answers_when_cuda_is_dead():
    topology, _ = virtual.call("dgx-a100", probe_both_ways, options="--no-fabric-manager")
    assert (topology.numbering, label_rows(topology)) == ("nvidia-smi", label_rows(machine("dgx-a100")))
    assert any("CUDA does not start" in note for note in topology.notes)


def test_without_cupy():
    topology = virtual.call("rtx4090x4", probe_without_cupy, env={"CUDA_VISIBLE_DEVICES": "3,1"})
    assert (topology.numbering, topology.devices) == ("nvidia-smi", (1, 3))


def test_links_that_are_down_are_counted():
    topology = virtual.call("rtx3090x3-one-bridge", probe_passively, options="--nvlinks-down 0:1")
    assert (topology.pair(0, 1).link, topology.gpu(1).nvlinks_up, topology.gpu(1).nvlinks_down) == (
        "NV3",
        3,
        1,
    )


def test_only_calls_that_need_no_context_are_made():
    queries = {"getDeviceCount", "getDeviceProperties", "deviceGetPCIBusId", "deviceCanAccessPeer"}
    assert virtual.call("rtx4090x2", cuda_calls_of_a_probe) == queries
