"""What a GPU's model name, or its compute capability, says about its links."""

import re
from functools import lru_cache
from typing import NamedTuple


class Card(NamedTuple):
    architecture: str
    compute_capability: tuple[int, int] | None
    nvlinks: int | None  # the most that the card can have; None if that is unknown


UNKNOWN = "unknown"

# The newest PCIe generation of each architecture. NCCL also takes an unknown link for generation 3.
PCIE_GENERATION = {
    UNKNOWN: 3,
    "kepler": 3,
    "maxwell": 3,
    "pascal": 3,
    "volta": 3,
    "turing": 3,
    "ampere": 4,
    "ga102": 4,
    "ada": 4,
    "hopper": 5,
    "blackwell": 5,
}

# The first match wins. Link counts are from NVIDIA's data sheets.
_NAMES = (
    (r"G?B[123]00", Card("blackwell", (10, 0), 18)),
    (r"RTX ?PRO ?\d+|BLACKWELL|50[5-9]0D?", Card("blackwell", (12, 0), 0)),
    (r"H800", Card("hopper", (9, 0), 8)),
    (r"H100 (?:\d+GB )?(?:PCIE|NVL)", Card("hopper", (9, 0), 12)),
    (r"G?H[12]00|H20", Card("hopper", (9, 0), 18)),
    (r"ADA|L40?S?|L20?|40[5-9]0D?", Card("ada", (8, 9), 0)),
    (r"A800", Card("ampere", (8, 0), 8)),
    (r"A100X?|A30|PG5\d\d", Card("ampere", (8, 0), 12)),
    (r"3090|A(?:6000|5500|5000|4500|40)", Card("ga102", (8, 6), 4)),
    (r"30[5-8]0|A(?:4000|2000|10G?|16|2)", Card("ga102", (8, 6), 0)),
    (r"20[78]0|TITAN RTX|QUADRO RTX ?[568]000|RTX ?8000", Card("turing", (7, 5), 2)),
    (r"T4|2060|16[56]0|QUADRO RTX ?4000", Card("turing", (7, 5), 0)),
    (r"G?V100S?|TITAN V", Card("volta", (7, 0), 6)),
    (r"G?P100", Card("pascal", (6, 0), 4)),
    (r"P40?|P[456]000|10[5-8]0|TITAN XP|PASCAL", Card("pascal", (6, 1), 0)),
    (r"M[46]0|9[678]0|TITAN X", Card("maxwell", (5, 2), 0)),
    (r"K80", Card("kepler", (3, 7), 0)),
    (r"K[24]0[A-Z]{0,2}|TITAN (?:Z|BLACK)", Card("kepler", (3, 5), 0)),
)

# NVIDIA's PCI device ids, which are all that NCCL's XML says of a model.
PCI_DEVICE_NAMES = {
    0x1DB1: "Tesla V100-SXM2-16GB",
    0x1DB5: "Tesla V100-SXM2-32GB",
    0x20B0: "NVIDIA A100-SXM4-40GB",
    0x20B2: "NVIDIA A100-SXM4-80GB",
    0x20B5: "NVIDIA A100 80GB PCIe",
    0x2204: "NVIDIA GeForce RTX 3090",
    0x2230: "NVIDIA RTX A6000",
    0x2324: "NVIDIA H800",
    0x2330: "NVIDIA H100 80GB HBM3",
    0x2331: "NVIDIA H100 PCIe",
    0x2684: "NVIDIA GeForce RTX 4090",
    0x26BA: "NVIDIA L20",
    0x2901: "NVIDIA B200",
}


@lru_cache(maxsize=64)
def card_named(name: str) -> Card | None:
    words = re.sub(r"[^A-Z0-9]+", " ", name.upper())
    for pattern, card in _NAMES:
        if re.search(rf"(?:\b|(?<=[RG]TX)|(?<=TESLA))(?:{pattern})(?:\b|TI|SXM|PCIE)", words):
            return card
    return None


def architecture_of(compute_capability: tuple[int, int]) -> str:
    major, minor = compute_capability
    if major == 7:
        return "volta" if minor < 5 else "turing"
    if major == 8:
        return {0: "ampere", 9: "ada"}.get(minor, "ga102")
    return {3: "kepler", 5: "maxwell", 6: "pascal", 9: "hopper"}.get(
        major, "blackwell" if major > 9 else UNKNOWN
    )


def architecture_with(nvlinks: int, widest_bundle: int) -> str:
    """The likeliest architecture of a GPU that has this many NVLinks in use."""
    if nvlinks > 12:
        return "hopper"
    if nvlinks > 6:
        return "ampere"
    if nvlinks == 4:
        return {1: "pascal", 4: "ga102"}.get(widest_bundle, "volta")
    return "volta" if nvlinks else UNKNOWN


def cpu_kind(arch: str, vendor: str, family: int | None, model: int | None) -> str | None:
    """A key of the table of socket speeds. Intel's generations are told apart as NCCL does."""
    arch, vendor = arch.lower(), vendor.lower()
    if arch.startswith("ppc64"):
        return "power"
    if arch in ("arm64", "aarch64"):
        return "arm"
    if vendor == "authenticamd":
        return "amd"
    if vendor != "genuineintel" or family != 6 or model is None:
        return None
    generations = ((0xCF, "emerald-rapids"), (0x8F, "sapphire-rapids"), (0x55, "skylake"))
    return "intel-" + next((name for first, name in generations if model >= first), "broadwell")
