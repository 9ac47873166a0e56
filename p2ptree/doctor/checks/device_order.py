"""CUDA counts the fastest GPU first and nvidia-smi goes by bus id, so one number can name two cards."""

from collections.abc import Iterator

from p2ptree.doctor.facts import Facts
from p2ptree.doctor.findings import Finding, Remedy

_AGREE = Remedy(
    "Set this before the job starts, or choose GPUs by UUID:", ["export CUDA_DEVICE_ORDER=PCI_BUS_ID"]
)


def check(facts: Facts) -> Iterator[Finding]:
    cards = [card for card in facts.cards if not card.code]
    if facts.machine.numbering != "cuda":
        if facts.environment.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or len({c.name for c in cards}) == 1:
            yield Finding("ok", "CUDA counts GPUs of one model, or with PCI_BUS_ID set, as nvidia-smi does.")
        else:
            yield Finding(
                "unknown", "The models are mixed, and CUDA could not be asked its order.", remedy=_AGREE
            )
        return
    if any(gpu.smi_index is None for gpu in facts.machine.gpus):
        yield Finding("unknown", "NVML does not know all of CUDA's GPUs.", remedy=_AGREE)
        return
    meant = _meant(facts, [card.smi_index for card in cards])
    if swapped := [
        gpu for gpu in facts.topology.gpus if meant.get(gpu.index, gpu.smi_index) != gpu.smi_index
    ]:
        yield Finding(
            "warning",
            "CUDA and nvidia-smi count the GPUs in different orders, so a number from one picks the wrong "
            "card in the other.",
            [gpu.index for gpu in swapped],
            [f"CUDA's GPU {gpu.index} is nvidia-smi's {gpu.smi_index}, at {gpu.bus_id}." for gpu in swapped],
            _AGREE,
        )
    else:
        yield Finding(
            "ok", "CUDA counts the GPUs in nvidia-smi's order, or as CUDA_VISIBLE_DEVICES lists them."
        )


def _meant(facts: Facts, smi_indices: list[int]) -> dict[int, int]:
    """For each CUDA ordinal, the card that a reader of nvidia-smi takes it for. A UUID cannot mislead."""
    setting = facts.environment.get("CUDA_VISIBLE_DEVICES")
    if setting is None:
        return dict(enumerate(sorted(gpu.smi_index or 0 for gpu in facts.machine.gpus)))
    by_entry = {str(position): index for position, index in enumerate(smi_indices)}
    entries = map(str.strip, setting.split(","))
    return {ordinal: by_entry[entry] for ordinal, entry in enumerate(entries) if entry in by_entry}
