"""Probes this machine: NVML for the links, CUDA for ordinals and peer access, sysfs for the PCI tree."""

import os
from collections.abc import Sequence

from msgspec.structs import replace

from p2ptree.errors import InputError
from p2ptree.topology.labels import level_distance
from p2ptree.topology.limits import check_gpu_count
from p2ptree.topology.merge import merge
from p2ptree.topology.model import Topology
from p2ptree.topology.observation import Observation
from p2ptree.topology.parts import Gpu, Numbering
from p2ptree.topology.pci import canonical_bus_id
from p2ptree.topology.probe.cuda import CudaView, cuda_view, visible_indices
from p2ptree.topology.probe.nvml import DRIVER_NOT_LOADED, LIBRARY_NOT_FOUND, VERSION_MISMATCH, Handle, Nvml
from p2ptree.topology.probe.wiring import wiring_of
from p2ptree.topology.wording import listed, printable

_INSTEAD = "or give saved `nvidia-smi topo -m` output or a catalogue name such as dgx1-v100."


def probe(p2p_level: str | None = None, *, passive: bool = False) -> Topology:
    """This machine's visible GPUs, numbered as CUDA does, or as nvidia-smi does where CUDA is absent.

    No CUDA context is opened. With `passive`, CUDA is not loaded at all.
    """
    if p2p_level is not None:
        level_distance(p2p_level)
    cuda = CudaView() if passive else cuda_view()
    with Nvml() as nvml:
        handles, notes = _usable_handles(nvml)
        if cuda.gpus:
            observation = wiring_of(nvml, *_joined(nvml, handles, cuda.gpus))
            observation.claims += cuda.claims
            numbering: Numbering = "cuda"
        else:
            chosen = _visible(nvml, handles, notes)
            observation = wiring_of(
                nvml, [Gpu(i, smi_index=i) for i in chosen], {i: handles[i] for i in chosen}
            )
            numbering = "nvidia-smi"
            if cuda.problem:
                notes.append(f"{cuda.problem}, so GPU numbers and peer access are nvidia-smi's.")
    return _finished(observation, notes, numbering, p2p_level)


def probe_cards(cards: Sequence[str], p2p_level: str | None = None) -> Topology:
    """The GPUs with these bus ids or UUIDs, numbered from 0 in that order, whichever this process can use.

    It asks only NVML and sysfs. A card that neither knows, or that is listed twice, gets no peer access.
    """
    check_gpu_count(len(cards))
    gpus = [
        Gpu(index, bus_id=bus_id) if (bus_id := canonical_bus_id(card)) else Gpu(index, uuid=printable(card))
        for index, card in enumerate(cards)
    ]
    with Nvml() as nvml:
        handles, notes = _usable_handles(nvml)
        observation = wiring_of(nvml, *_joined(nvml, handles, gpus))
    return _finished(observation, notes, "file", p2p_level)


def _finished(
    observation: Observation, notes: list[str], numbering: Numbering, p2p_level: str | None
) -> Topology:
    observation.notes += notes
    return replace(merge([observation], p2p_level=p2p_level), name="probed machine", numbering=numbering)


def _usable_handles(nvml: Nvml) -> tuple[dict[int, Handle], list[str]]:
    answers = dict(enumerate(nvml.devices()))
    notes = [
        f"NVML cannot open nvidia-smi's GPU {index} ({answer.error})."
        for index, answer in answers.items()
        if answer.code
    ]
    return {index: answer.value for index, answer in answers.items() if not answer.code}, notes


def _joined(
    nvml: Nvml, handles: dict[int, Handle], gpus: Sequence[Gpu]
) -> tuple[list[Gpu], dict[int, Handle]]:
    """Finds each GPU among NVML's. NVML's own search is not used: it fails if any GPU is lost."""
    smi_indices = {nvml.bus_id(handle): index for index, handle in handles.items()}
    smi_indices.update({nvml.ask("GetUUID", handle): index for index, handle in handles.items()})
    smi_indices.pop(None, None)
    found = [replace(gpu, smi_index=smi_indices.get(gpu.bus_id or gpu.uuid)) for gpu in gpus]
    return found, {gpu.index: handles[gpu.smi_index] for gpu in found if gpu.smi_index is not None}


def _visible(nvml: Nvml, handles: dict[int, Handle], notes: list[str]) -> list[int]:
    """nvidia-smi's indices of the GPUs that CUDA would show."""
    if not handles:
        raise InputError(_no_gpus(nvml, notes))
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    if setting is None:
        return list(handles)
    uuids = {index: nvml.ask("GetUUID", answer.value) for index, answer in enumerate(nvml.devices())}
    slices = _mig_slices(nvml, handles) if "MIG-" in setting else {}
    chosen = [index for index in visible_indices(setting, uuids, slices) if index in handles]
    shown = f"CUDA_VISIBLE_DEVICES='{printable(setting)}'"
    if not chosen:
        raise InputError(f"{shown} hides every GPU. Unset it, or choose from {listed(handles)}.")
    mixed = len({nvml.ask("GetName", handle) for handle in handles.values()}) > 1
    if mixed and "-" not in setting and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        notes.append(
            f"{shown} is read in nvidia-smi's order, but CUDA may count these mixed models in another. "
            "CUDA_DEVICE_ORDER=PCI_BUS_ID makes the two agree."
        )
    return chosen


def _mig_slices(nvml: Nvml, handles: dict[int, Handle]) -> dict[str, int]:
    return {
        uuid: index
        for index, handle in handles.items()
        for position in range(nvml.ask("GetMaxMigDeviceCount", handle) or 0)
        if (uuid := nvml.ask("GetUUID", nvml.ask("GetMigDeviceHandleByIndex", handle, position)))
    }


def _no_gpus(nvml: Nvml, notes: list[str]) -> str:
    if nvml.start.code in (LIBRARY_NOT_FOUND, DRIVER_NOT_LOADED):
        return f"no NVIDIA driver was found. Install it (in Docker, pass --gpus all), {_INSTEAD}"
    if nvml.start.code == VERSION_MISMATCH:
        return f"the NVIDIA driver and its library differ in version, as after an upgrade. Reboot, {_INSTEAD}"
    if nvml.start.code:
        return (
            f"the NVIDIA driver does not answer ({nvml.start.error}). Check that nvidia-smi runs, {_INSTEAD}"
        )
    return " ".join(
        ["the NVIDIA driver shows no usable GPU.", *notes[:1], f"Check `nvidia-smi -L`, {_INSTEAD}"]
    )
