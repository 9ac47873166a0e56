"""What release 0.1.0 saved opens whole. test_bits.py runs the plans.

The files in saved/ are never written again. That release wrote them, except that `minimal` holds the least
that its manual allows, and `every-key` was filled in until it had every key of the manual.
"""

import json
from pathlib import Path

import numpy as np
import pytest

import p2ptree

SAVED = Path(__file__).resolve().parent / "saved"
TOPOLOGIES = ("dgx1.topology", "every-key.topology", "minimal.topology", "report")
PLANS = ("pairing", "forest", "hybrid", "one-shot", "alone", "minimal")
TOPOLOGY_KEYS = "gpus pairs name numbering notes nvswitch shows_nvlinks cpu speeds uplinks"
PLAN_KEYS = "algorithm devices trees one_shot peers hybrid algbw_bytes_per_s bound_bytes_per_s prices"


def assert_holds(value, saved, where=""):
    """All that was saved is in the value: as its keys if it is JSON, and otherwise as its attributes."""
    if isinstance(saved, dict):
        for key, part in saved.items():
            assert_holds(
                value[key] if isinstance(value, dict) else getattr(value, key), part, f"{where}.{key}"
            )
    elif isinstance(saved, list):
        assert len(value) == len(saved), where
        for index, part in enumerate(saved):
            assert_holds(value[index], part, f"{where}[{index}]")
    else:
        assert value == saved, where


def assert_whole(value, path, keys):
    saved = {key: part for key, part in json.loads(path.read_text()).items() if key in keys.split()}
    # Where a file leaves something out, loading may add a note.
    assert set(saved.pop("notes", ())) <= set(getattr(value, "notes", ()))
    assert_holds(value, saved)
    assert_holds(value.to_dict(), saved)
    assert all(hasattr(value, key) for key in keys.split())


@pytest.mark.parametrize("name", TOPOLOGIES)
def test_a_topology_opens_whole_and_runs(name):
    path = SAVED / f"{name}.json"
    topology = p2ptree.load(path)
    assert_whole(topology, path, TOPOLOGY_KEYS)
    assert topology.to_dict()["format"] == "p2ptree-topology"
    assert p2ptree.parse(json.dumps(topology.to_dict())) == topology == p2ptree.parse(path.read_text())
    arrays = [np.ones(5) for _ in topology.devices]
    p2ptree.all_reduce(arrays, "sum", topology)
    assert (arrays[-1] == len(arrays)).all()


@pytest.mark.parametrize("name", PLANS)
def test_a_plan_opens_whole_and_runs(name, tmp_path):
    path, machine = SAVED / f"{name}.plan.json", p2ptree.load(SAVED / "dgx1.topology.json")
    plan = p2ptree.load_plan(path)
    assert_whole(plan, path, PLAN_KEYS)
    assert plan.to_dict()["format"] == "p2ptree-plan"
    assert plan == p2ptree.load_plan(path=str(path), topology=machine)
    assert plan == p2ptree.load_plan(path, p2ptree.machine("dgx1-v100"))
    (tmp_path / "again.json").write_text(json.dumps(plan.to_dict() | {"an unknown key": 1}))
    assert plan == p2ptree.load_plan(tmp_path / "again.json")
    with p2ptree.Reducer(machine, plan=plan) as reducer:
        arrays = [np.ones(5) for _ in plan.devices]
        reducer.all_reduce(arrays)
        assert (arrays[-1] == len(arrays)).all() and reducer.plan_for(5) == plan


@pytest.mark.parametrize("key", ["plan", "pairing"])
def test_the_plans_in_a_report_open_whole(key, tmp_path):
    path = tmp_path / "plan.json"
    path.write_text(json.dumps(json.loads((SAVED / "report.json").read_text())[key]))
    assert_whole(p2ptree.load_plan(path, p2ptree.load(SAVED / "report.json")), path, PLAN_KEYS)
