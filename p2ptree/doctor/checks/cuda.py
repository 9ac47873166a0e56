"""Whether CUDA starts, and each GPU keeps what is copied to it."""

from collections.abc import Iterator

from p2ptree.doctor.checks import fabric_manager
from p2ptree.doctor.checks.common import INSTALL_CUPY, REVIVE, not_tested, stopped
from p2ptree.doctor.facts import Facts
from p2ptree.doctor.findings import Finding, Remedy

_RELOAD = Remedy(
    "Load the driver's nvidia_uvm module, or reboot. In Docker, NVIDIA_DRIVER_CAPABILITIES must include "
    "compute. No NCCL setting gets round this.",
    ["sudo modprobe nvidia_uvm", "sudo dmesg | grep -i -e xid -e nvrm"],
)


def check(facts: Facts) -> Iterator[Finding]:
    if stops := facts.stops_in("cuda"):
        yield stopped(stops[0], "CUDA does not start.", REVIVE)
    elif facts.cuda is None:
        yield not_tested(facts)
    elif not facts.cuda.gpus:
        yield _absent(facts, facts.cuda.problem)
    elif stops := [stop for stop in facts.stops_in("gpu") if stop.how != "unable"]:
        for stop in stops:
            verb = "hangs on" if stop.how == "hung" else "fails"
            yield stopped(stop, f"GPU {stop.step.gpus[0]} {verb} a plain copy.", REVIVE)
    elif untried := {*facts.topology.devices} - {step.gpus[0] for step in facts.passed if step.kind == "gpu"}:
        yield not_tested(facts, sorted(untried))
    else:
        yield Finding("ok", "CUDA starts, and each GPU returns what is copied to it.", facts.topology.devices)


def _absent(facts: Facts, problem: str) -> Finding:
    if problem.startswith("CuPy"):
        return Finding("unknown", f"Not tested: {problem}.", remedy=INSTALL_CUPY)
    if "InsufficientDriver" in problem:
        cause = (
            "CUDA does not start: CuPy's CUDA is newer than the driver, or the driver's libcuda is missing."
        )
        text = f"In Docker, NVIDIA_DRIVER_CAPABILITIES must include compute. {INSTALL_CUPY.text}"
        return Finding("warning", cause, (), [f"{problem}."], INSTALL_CUPY._replace(text=text))
    if fabric_manager.blocks_cuda(facts):
        return Finding("unknown", "Not tested: CUDA cannot start without the Fabric Manager.")
    return Finding("fault", "The driver shows GPUs, but CUDA cannot use them.", (), [f"{problem}."], _RELOAD)
