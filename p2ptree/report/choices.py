"""The best sets of GPUs, each with the environment that makes CUDA show those very cards."""

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from p2ptree.planning import Choice, pick
from p2ptree.report import words
from p2ptree.report.findings import findings
from p2ptree.report.heading import heading
from p2ptree.report.terminal import document, paragraph, table, titled
from p2ptree.report.text import finding_lines, heading_lines
from p2ptree.topology import Gpu, Topology

# People blank out UUIDs in what they paste, and CUDA shows no GPU for one that it does not know.
_WHOLE_UUID = re.compile(r"GPU-[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}")


@dataclass(frozen=True)
class Shortlist:
    machine: Topology
    candidates: Topology
    sources: Sequence[str]
    choices: Sequence[Choice]

    def to_dict(self) -> dict[str, Any]:
        entries = []
        for choice in self.choices:
            uuids = _uuids(self.machine, choice.devices)
            entries.append(
                {
                    "devices": list(choice.devices),
                    "algbw_bytes_per_s": choice.algbw_bytes_per_s,
                    **({"uuids": uuids} if uuids else {}),
                    "environment": self._environment(choice.devices),
                }
            )
        return {"choices": entries, "numbering": self.machine.numbering}

    def text(self, width: int) -> str:
        best = self.choices[0]
        rows = [
            (
                words.rate(choice.algbw_bytes_per_s) if len(best.devices) > 1 else "",
                words.gpus(choice.devices),
            )
            for choice in self.choices
        ]
        measure = "modelled allreduce bandwidth" if len(best.devices) > 1 else "the speed of its PCIe link"
        environment = self._environment(best.devices)
        settings = " ".join(f"{name}={shlex.quote(value)}" for name, value in environment.items())
        doubts = [
            each for each in findings(self.candidates, self.sources) if each.kind in ("fault", "assumed")
        ]
        return document(
            heading_lines(heading(self.machine, self.candidates, self.sources), width),
            titled(
                f"The best {len(best.devices)} of {len(self.candidates.gpus)}, by {measure}",
                table(rows, "><"),
            ),
            titled("Findings", finding_lines(doubts, width)),
            [*paragraph(f"To give a job {words.gpus(best.devices)}:", width, ""), f"export {settings}"],
        )

    def _environment(self, devices: Sequence[int]) -> dict[str, str]:
        """By UUID where possible: CUDA counts the fastest cards first, unless told to follow the bus."""
        if uuids := _uuids(self.machine, devices):
            return {"CUDA_VISIBLE_DEVICES": ",".join(uuids)}
        gpus = [self.machine.gpu(device) for device in devices]
        if self.machine.numbering == "cuda" and not self.sources and any(g.smi_index is None for g in gpus):
            return _as_in_this_process(devices)
        indices = ",".join(str(_smi_index(self.machine, gpu)) for gpu in gpus)
        return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": indices}


def shortlist(
    machine: Topology, devices: Sequence[int] | None, count: int, top: int, sources: Sequence[str]
) -> Shortlist:
    """The `top` best sets of `count` GPUs among `devices`, which are by default all."""
    candidates = machine if devices is None else machine.subset(devices)
    return Shortlist(machine, candidates, sources, pick(candidates, count, top))


def _uuids(machine: Topology, devices: Sequence[int]) -> list[str]:
    """Those of the devices, or none unless each is whole and belongs to one card."""
    every = [gpu.uuid for gpu in machine.gpus]
    uuids = [machine.gpu(device).uuid or "" for device in devices]
    return uuids if all(_WHOLE_UUID.fullmatch(uuid) and every.count(uuid) == 1 for uuid in uuids) else []


def _smi_index(machine: Topology, gpu: Gpu) -> int:
    """The GPU's number in the order of the bus. A CUDA test's output has its cards in another."""
    if gpu.smi_index is not None:
        return gpu.smi_index
    bus_ids = {each.bus_id for each in machine.gpus if each.bus_id}
    if gpu.bus_id and len(bus_ids) == len(machine.gpus):
        return machine.devices[sorted(bus_ids).index(gpu.bus_id)]
    return gpu.index


def _as_in_this_process(ordinals: Sequence[int]) -> dict[str, str]:
    """Without NVML only CUDA's ordinals are known, and they count within this process's own settings."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    entries = [visible.split(",")[ordinal].strip() if visible else str(ordinal) for ordinal in ordinals]
    return {
        "CUDA_DEVICE_ORDER": os.environ.get("CUDA_DEVICE_ORDER", "FASTEST_FIRST"),
        "CUDA_VISIBLE_DEVICES": ",".join(entries),
    }
