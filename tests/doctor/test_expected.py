"""--expect: comparing with a good node."""

import pytest
from doctor_samples import bus_id, findings, healthy, probed, with_gpus
from msgspec.structs import replace

from p2ptree.doctor.facts import Link, Verdict

GOOD = replace(probed("dgx1-v100"), uplinks=(("cpu0.sw0", 3, 16),))


def compared(facts, good=GOOD):
    facts.expected = good
    return [(finding["status"], finding["gpus"]) for finding in findings(facts, "expected")]


def passive(topology, **link):
    facts = healthy(topology, tested=False)
    facts.links[bus_id(3)] = facts.links[bus_id(3)]._replace(**link)
    return facts


def test_other_uuids_addresses_and_idle_speeds_are_no_fault():
    gpus = (replace(g, uuid=f"GPU-other-{g.index}", bus_id=bus_id(40 + g.index)) for g in GOOD.gpus)
    assert compared(passive(GOOD, now=Link(1, 16), awake=True), replace(GOOD, gpus=tuple(gpus))) == [
        ("ok", [])
    ]


def test_gpus_are_paired_by_bus_id_and_a_missing_one_is_named():
    facts = healthy(GOOD.subset([0, 1, 2, 3, 4, 6, 7]))
    assert compared(facts) == [("fault", [])]
    assert f"GPU 5, at {bus_id(5)}, is missing" in findings(facts, "expected")[0]["evidence"][1]
    assert compared(healthy(GOOD), GOOD.subset([1, 2])) == [("ok", [])]


def with_link(topology, link):
    return replace(topology, pairs=(replace(topology.pairs[0], link=link), *topology.pairs[1:]))


@pytest.mark.parametrize(
    ("worse", "status", "gpus"),
    [
        (with_gpus(GOOD, [2], pcie_width=8), "fault", [2]),
        (with_gpus(GOOD, [2], pcie_generation=2), "fault", [2]),
        (with_gpus(GOOD, [4], nvlinks_up=5), "fault", [4]),
        (with_link(GOOD, "PIX"), "fault", [0, 1]),
        (replace(GOOD, uplinks=(("cpu0.sw0", 3, 8),)), "fault", [0, 1]),
        (GOOD.with_peer_access([(4, 7)], False, "reported"), "fault", [4, 7]),
        (with_gpus(GOOD, [1], name="Tesla P100-SXM2"), "warning", [1]),
    ],
)
def test_less_than_the_good_node_is_found_and_more_is_not(worse, status, gpus):
    assert compared(healthy(worse, tested=False)) == [(status, gpus)]
    assert "fault" not in dict(compared(healthy(GOOD), worse))


def test_lanes_count_unless_the_gpu_is_saving_power():
    assert compared(passive(GOOD, now=Link(4, 8), awake=True)) == [("fault", [3])]
    assert compared(passive(GOOD, now=Link(1, 8))) == [("unknown", [3])]


def test_peer_access_that_fails_its_test_is_lost():
    facts = healthy(GOOD)
    facts.verdicts[0, 1] = Verdict((0, 1), ("lost",))
    assert compared(facts) == [("fault", [0, 1])]
