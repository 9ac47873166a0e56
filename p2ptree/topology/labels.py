"""The link labels of `nvidia-smi topo -m`, and the peer-access levels named after them."""

import re
from functools import lru_cache

from p2ptree.errors import InputError
from p2ptree.topology.wording import printable

LEVELS = ("LOC", "NVL", "PIX", "PXB", "PHB", "NODE", "SYS")
DEFAULT_LEVEL = "PXB"  # as in NCCL
NVL, PIX, PXB, PHB, NODE, SYS = range(1, 7)

_DISTANCES = {"PSB": PIX, "PIX": PIX, "PXB": PXB, "PHB": PHB, "NODE": NODE, "SYS": SYS}
_NVLINK = re.compile(r"NV[1-9][0-9]?")


@lru_cache(maxsize=256)
def known_label(text: str) -> str | None:
    """The label in its present spelling, or None if it is not one."""
    label = text.upper()
    if label == "SOC":
        return "SYS"
    return label if label in _DISTANCES or _NVLINK.fullmatch(label) else None


def checked_label(text: str, a: int, b: int) -> str:
    label = known_label(text)
    if label is None:
        raise InputError(
            f"unknown link label {printable(text, 20)} between GPU{a} and GPU{b}. "
            "NVIDIA's labels are NV#, PIX, PXB, PHB, NODE and SYS (or SOC)."
        )
    return label


def coarse_label(label: str) -> str:
    """The label without the distinctions on which a PCI tree and nvidia-smi may rightly differ."""
    return {"PSB": "PIX", "PXB": "PIX", "NODE": "PHB"}.get(label, label)


def nvlink_count(label: str) -> int:
    return int(label[2:]) if label.startswith("NV") else 0


def distance(label: str) -> int:
    """The position in LEVELS of the nearest level that includes the label."""
    return _DISTANCES.get(label, NVL)


def level_distance(level: str) -> int:
    name = str(level).strip().upper().replace("SOC", "SYS")
    if name not in LEVELS:
        raise InputError(f"unknown P2P level '{printable(str(level), 20)}': use one of {', '.join(LEVELS)}.")
    return LEVELS.index(name)
