"""Programs written against release 0.1.0 still run, and get the same bits.

Each file in digests/ is what a program printed with the code of that release (commit ccb9d85) on x86-64.
They are never recorded again: a difference means that users' results have changed. Nothing in this folder
may use an internal name or another folder's helper, so no change of the internals calls for a change here.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
PROGRAMS = HERE / "programs"
PYTHON = sys.executable


def printed(*command, **variables):
    """The JSON on the last line that the command prints."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("P2PTREE_") and name != "CUDA_VISIBLE_DEVICES"
    }
    environment |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", **variables}
    with tempfile.TemporaryFile("w+") as out:
        process = subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=out, start_new_session=True
        )
        try:
            assert process.wait(400) == 0
        finally:
            # A launcher gives its ranks sessions of their own, and ends them when it is asked to stop.
            for stop in (signal.SIGTERM, signal.SIGKILL):
                with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, stop)
                    process.wait(40)
        out.seek(0)
        return json.loads(out.read().splitlines()[-1])


def on_virtual_gpus(machine, *command):
    return PYTHON, "-m", "virtual_gpus", machine, "--", *command


def assert_as_recorded(found, *names):
    recorded = {}
    for name in names:
        recorded |= json.loads((HERE / "digests" / f"{name}.json").read_text())
    assert found.keys() == recorded.keys()
    changed = [
        f"{setting}: {case}"
        for setting, cases in recorded.items()
        for case, digest in cases.items()
        if found[setting].get(case) != digest
    ]
    assert not changed, "\n".join(changed)


def test_a_reducer_on_the_cpu():
    assert_as_recorded(printed(PYTHON, PROGRAMS / "reducer.py"), "saved-plans", "host-arrays")


def test_a_reducer_on_gpus():
    command = on_virtual_gpus(HERE / "saved/dgx1.topology.json", PYTHON, PROGRAMS / "reducer.py", "cuda")
    assert_as_recorded(printed(*command), "saved-plans")


def test_a_communicator():
    assert_as_recorded(printed(PYTHON, PROGRAMS / "communicator.py"), "communicator")


def test_the_torch_backend_and_hook():
    assert_as_recorded(printed(PYTHON, PROGRAMS / "torch_job.py"), "torch")


def test_mpi_and_a_communicator_on_gpus():
    only_loopback = ("unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh")
    options = (
        "--allow-run-as-root -n 3 --host localhost:3 --map-by :OVERSUBSCRIBE --bind-to none "
        "--mca pml ob1 --mca btl self,sm --mca mpi_yield_when_idle 1"
    )
    job = (
        Path(PYTHON).with_name("mpiexec"),
        *options.split(),
        PYTHON,
        "-m",
        "mpi4py",
        PROGRAMS / "mpi_job.py",
    )
    assert_as_recorded(printed(*on_virtual_gpus("rtx3090x3-one-bridge", *only_loopback, *job)), "mpi")
