import itertools

import pytest
from planning_machines import from_layout

from p2ptree.planning import Edge, Plan, Tree, plan
from p2ptree.planning.cost import predict_s
from p2ptree.planning.wires import Wire, Wires
from p2ptree.topology import machine

BOX = from_layout(
    [["cpu0", "top", "left"], ["cpu0", "top", "left"], ["cpu0", "top"], ["cpu0"], ["cpu1"]],
    {(0, 4): 2},
    p2p_level="SYS",
)


def chain(*devices, via):
    edges = tuple(Edge(a, b, via) for a, b in itertools.pairwise(devices))
    return Plan("pairing", devices, (Tree(devices[0], 1.0, edges),))


@pytest.mark.parametrize(
    ("a", "b", "via", "nodes"),
    [
        (0, 4, "nvlink", "gpu0 gpu4"),
        (0, 1, "pcie", "gpu0 left gpu1"),
        (2, 0, "pcie", "gpu2 top left gpu0"),
        (0, 3, "pcie", "gpu0 left top cpu0 gpu3"),
        (3, 4, "pcie", "gpu3 cpu0 cpu1 gpu4"),
        (0, 1, "host", "gpu0 left top cpu0 top left gpu1"),
        (4, 2, "host", "gpu4 cpu1 cpu0 top gpu2"),
    ],
)
def test_routes(a, b, via, nodes):
    route = Wires(BOX).route(a, b, via)
    assert [route[0].source, *(wire.target for wire in route)] == nodes.split()


def test_an_nvswitch_route_crosses_both_ports():
    wires = Wires(machine("dgx-a100"))
    assert wires.route(3, 1, "nvlink") == (Wire("gpu3", "nvswitch"), Wire("nvswitch", "gpu1"))
    assert wires.describe(Wire("nvswitch", "gpu1")) == "GPU 1's NVSwitch port"


@pytest.mark.parametrize(
    ("ends", "words"),
    [
        (("gpu4", "gpu0"), "the NVLink between GPUs 0 and 4"),
        (("top", "gpu2"), "GPU 2's PCIe link"),
        (("left", "top"), "the uplink of the PCIe switch above GPUs 0,1"),
        (("cpu0", "top"), "the uplink of the PCIe switch above GPUs 0,1,2"),
        (("cpu1", "cpu0"), "the link between cpu0 and cpu1"),
    ],
)
def test_descriptions(ends, words):
    assert Wires(BOX).describe(Wire(*ends)) == words


def test_a_host_edge_under_one_switch_loads_its_uplink_twice_each_way():
    wires, pair = Wires(BOX), chain(0, 2, via="host")
    loads = wires.loads(pair)
    assert (loads[Wire("top", "cpu0")], loads[Wire("cpu0", "top")], loads[Wire("gpu0", "left")]) == (2, 2, 1)
    assert wires.limit(pair) == Wire("cpu0", "top")
    assert wires.algbw_bytes_per_s(pair) == 6e9


def test_one_shot_sends_twice_the_message_to_every_other_device():
    topology = machine("a100x4-nv4")
    loads = Wires(topology).loads(plan(topology, nbytes=8))
    assert list(loads.values()) == [2.0] * 12


def test_one_device_has_no_limit():
    assert Wires(BOX).limit(plan(BOX, [3])) is None


def test_a_small_message_pays_for_each_hop_up_and_down():
    one_hop, two_hops = (predict_s(BOX, chain(*devices, via="pcie"), 0) for devices in ([0, 1], [0, 1, 2]))
    assert (one_hop, two_hops) == pytest.approx((8.4e-6 + 2 * 5.7e-6, 8.4e-6 + 4 * 5.7e-6))


def test_a_message_of_one_chunk_goes_up_and_then_down_but_a_long_one_overlaps():
    pair = chain(0, 4, via="nvlink")
    start_s = predict_s(BOX, pair, 0)
    assert predict_s(BOX, pair, 1 << 18) - start_s == pytest.approx(2 * (1 << 18) / 40e9)
    assert predict_s(BOX, pair, 1 << 30) - start_s == pytest.approx(((1 << 30) + (1 << 19)) / 40e9)
