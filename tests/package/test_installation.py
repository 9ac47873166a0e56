"""An sdist, the wheel that is built from it, and the main job in a clean environment outside the checkout."""

import json
import os
import subprocess
import sys
import zipfile

import pytest
from support import REPO


def run(*command, cwd, status=0):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=550)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout + result.stderr if status else result.stdout


@pytest.mark.timeout(1200)
def test_the_wheel_does_the_main_job(tmp_path):
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, REPO, cwd=tmp_path)
    (wheel,), (_,) = tmp_path.glob("*.whl"), tmp_path.glob("*.tar.gz")
    inside = set(zipfile.ZipFile(wheel).namelist())
    assert {"p2ptree/py.typed", "p2ptree/_native.pyi", "p2ptree/kernel/cuda/kernel.cu"} <= inside

    run(sys.executable, "-m", "venv", tmp_path / "clean", cwd=tmp_path)
    python, command = tmp_path / "clean/bin/python", tmp_path / "clean/bin/p2ptree"
    run(python, "-m", "pip", "install", "--no-compile", wheel, cwd=tmp_path)
    assert run(command, "--version", cwd=tmp_path) == run(python, "-m", "p2ptree", "--version", cwd=tmp_path)
    assert "NVLink" in run(command, "report", "dgx1-v100", "--output", "report.html", cwd=tmp_path)
    assert json.loads(run(command, "plan", "dgx1-v100", "--json", cwd=tmp_path))["trees"]
    bench = ["bench", "-g", "3", "-e", "1M", "-f", "32", "-n", "1", "-w", "0", "--json"]
    on_cpu = json.loads(run(command, *bench, cwd=tmp_path))
    assert (on_cpu["engine"], {row["wrong"] for row in on_cpu["rows"]}) == ("cpu", {0})

    for extra, source in (
        ("torch", "p2ptree.torch"),
        ("mpi", "p2ptree.mpi"),
        ("cuda13", "p2ptree.Communicator('a', 0, 1, 0)"),
    ):
        assert f"[{extra}]" in run(python, "-c", f"import p2ptree; {source}", cwd=tmp_path, status=1)

    run(
        python,
        "-m",
        "pip",
        "install",
        "--no-compile",
        f"{wheel}[cuda13]",
        REPO / "virtual_gpus",
        cwd=tmp_path,
    )
    launcher = [tmp_path / "clean/bin/virtual-gpus", "rtx3090x3-one-bridge", "--"]
    on_gpus = json.loads(run(*launcher, command, *bench, cwd=tmp_path))
    assert (on_gpus["engine"], {row["wrong"] for row in on_gpus["rows"]}) == ("cuda", {0})
