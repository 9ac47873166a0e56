"""tools/gpu-acceptance, rehearsed on virtual GPUs."""

import json
import os
import subprocess
import sys

import virtual
from support import REPO

from p2ptree.topology import synthetic


def rehearse(machine, tmp_path, *flags, **settings):
    file = tmp_path / "back.json"
    command = [REPO / "tools/gpu-acceptance", "--small", "--output", file, *flags]
    virtual.run(machine, command, env={"PYTHON": sys.executable}, timeout=480, **settings)
    return json.loads(file.read_text())["steps"]


def test_every_step_passes_on_one_gpu_or_says_why_it_did_not_run(tmp_path):
    steps = rehearse(synthetic(1), tmp_path)
    torch = steps.pop("torch")
    assert torch["status"] == "not run" and "has no CUDA" in torch["reason"]
    names = ["machine", "doctor", "bench", "compare", "check", "tests", "sweep"]
    assert {name: step["status"] for name, step in steps.items()} == dict.fromkeys(names, "passed")
    assert "1 passed" in steps["tests"]["output"]
    assert {row["compare"]["name"] for row in steps["compare"]["results"][0]["rows"]} == {"copy"}
    sweep = steps["sweep"]["results"]
    assert len({result["tuning"]["slot_bytes"] for result in sweep}) > 3
    assert {row["wrong"] for result in sweep for row in result["rows"]} == {0}


def test_a_failed_step_is_recorded_and_fails_the_run(tmp_path):
    steps = rehearse("rtx3090x3-one-bridge", tmp_path, "--only", "check", options="--corrupt 0,1", status=1)
    assert [step["status"] for step in steps.values()] == ["passed", "failed"]
    assert steps["check"]["results"][0]["failed"] == 1


def test_a_wedged_gpu_costs_only_the_time_allowed(tmp_path):
    steps = rehearse(
        "rtx4090x2", tmp_path, "--only", "bench", "--seconds", "6", options="--wedged 1", status=1
    )
    assert "timed out" in {step["status"] for step in steps.values()}
    assert max(step.get("limit_s", 0) for step in steps.values()) <= 6


def test_without_a_gpu_the_file_says_so(tmp_path):
    steps = rehearse("rtx4090x2", tmp_path, "--only", "sweep", options="--no-cuda-driver", status=1)
    assert [step["status"] for step in steps.values()] == ["failed", "not run"]


def test_the_ddp_step_holds_on_cpu_tensors():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        ["timeout", "200", *launcher, "--nproc-per-node=2", "-m", "gpu_acceptance.ddp", "cpu"],
        env=os.environ | {"PYTHONPATH": str(REPO / "tools"), "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count('"same_as_rank_0": true') == 4
