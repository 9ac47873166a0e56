"""tools/gpu-acceptance, rehearsed on virtual GPUs."""

import json
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest
import virtual
from support import REPO

from p2ptree.topology import synthetic


def rehearse(machine, tmp_path, *flags, **settings):
    file = tmp_path / "back.json"
    command = [REPO / "tools/gpu-acceptance", "--small", "--output", file, *flags]
    shown = virtual.run(machine, command, env={"PYTHON": sys.executable}, timeout=480, **settings).stdout
    steps = json.loads(file.read_text())["steps"]
    return {
        name: step | {"shown": line}
        for (name, step), line in zip(steps.items(), shown.splitlines(), strict=False)
    }


def test_every_step_passes_on_one_gpu_or_says_why_it_did_not_run(tmp_path):
    steps = rehearse(synthetic(1), tmp_path)
    torch = steps.pop("torch")
    assert torch["status"] == "not run" and "has no CUDA" in torch["reason"]
    names = ["machine", "doctor", "bench", "compare", "check", "tests", "sweep"]
    assert {name: step["status"] for name, step in steps.items()} == dict.fromkeys(names, "passed")
    assert "Out of bounds values : 0 OK" in steps["bench"]["output"]
    assert "1 passed" in steps["tests"]["output"]
    assert {row["compare"]["name"] for row in steps["compare"]["results"][0]["rows"]} == {"copy"}
    sweep = steps["sweep"]["results"]
    assert len({result["tuning"]["slot_bytes"] for result in sweep}) > 3
    assert {row["wrong"] for result in sweep for row in result["rows"]} == {0}


def test_a_failed_step_is_recorded_and_fails_the_run(tmp_path):
    steps = rehearse("rtx3090x3-one-bridge", tmp_path, "--only", "check", options="--corrupt 0,1", status=1)
    assert [step["status"] for step in steps.values()] == ["passed", "failed"]
    assert "FAILED 0,1/found/pairing: peer access from GPU" in steps["check"]["shown"]


def test_a_wedged_gpu_costs_only_the_time_allowed(tmp_path):
    steps = rehearse(
        "rtx4090x2", tmp_path, "--only", "bench", "--seconds", "6", options="--wedged 1", status=1
    )
    assert "timed out" in {step["status"] for step in steps.values()}
    assert max(step.get("limit_s", 0) for step in steps.values()) <= 6


def test_without_a_gpu_the_file_says_so(tmp_path):
    steps = rehearse("rtx4090x2", tmp_path, "--only", "sweep", options="--no-cuda-driver", status=1)
    assert [step["status"] for step in steps.values()] == ["failed", "not run"]


@pytest.fixture
def acceptance(monkeypatch):
    monkeypatch.syspath_prepend(REPO / "tools")
    monkeypatch.setenv("PYTHONPATH", str(REPO / "tools"))
    return SimpleNamespace(**{name: import_module(f"gpu_acceptance.{name}") for name in ("child", "steps")})


def test_the_ddp_step_holds_on_cpu_tensors_and_imports_nothing_from_the_clone(
    acceptance, monkeypatch, tmp_path
):
    monkeypatch.chdir(tmp_path)
    Path("msgspec.py").write_text("raise SystemExit('a module of the working directory was imported')")
    *command, _ = acceptance.steps.step_for("torch", {"gpus": 2, "packages": {"torch": "2"}}, True).command
    step = acceptance.child.run([*command, "cpu"], 200)
    assert step["status"] == "passed", step["errors"]
    assert [result["same_as_rank_0"] for result in step["results"]] == [True] * 4


FAILING_THEN_HANGING = """
import os, signal, time

def test_fails():
    assert "sum" == "wrong"

def test_hangs():
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(60)
"""


def test_tests_that_are_cut_short_keep_their_failures_and_show_the_wait(acceptance, monkeypatch, tmp_path):
    (file := tmp_path / "test_it.py").write_text(FAILING_THEN_HANGING)
    monkeypatch.setattr(acceptance.steps, "_CUDA_TESTS", file)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    machine = {"gpus": 1, "packages": {"pytest": "9"}, "exclusive": [0]}
    command, reason = acceptance.steps.step_for("tests", machine, False)
    assert command[-1] == "not processes" and "exclusive" in reason
    step = acceptance.child.run(command, 60)
    assert "assert 'sum' == 'wrong'" in step["output"] and "in test_hangs" in step["errors"]
