"""Picks up the GPU and CPU models that surround a matrix in a bug report."""

import re
from collections.abc import Iterator, Sequence

from p2ptree.topology.cards import card_named, cpu_kind
from p2ptree.topology.observation import Observation
from p2ptree.topology.parts import Gpu
from p2ptree.topology.readers.paste import model_name

KEYWORDS = ("nvidia ", "tesla ", "geforce ", "quadro ", "titan ")

_MAKER = f"(?:{'|'.join(KEYWORDS)})"
_NAMED_GPUS = tuple(
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        # PyTorch's, vLLM's and SGLang's collect_env.
        rf"\bGPU ([0-9]{{1,3}}(?:,[0-9]{{1,3}}){{0,255}}): ({_MAKER}[\w -]{{1,60}})$",
        # nvidia-smi --query-gpu=index,name,...
        rf"(?<![\w.-])([0-9]{{1,3}}), ({_MAKER}[\w -]{{1,60}})(?:,|$)",
        # The table of nvidia-smi itself.
        rf"\| {{1,4}}([0-9]{{1,3}}) {{1,4}}({_MAKER}[\w -]{{1,60}}?)[. ]{{1,30}}(?:On|Off) {{1,4}}\|",
    )
)
_LSCPU = re.compile(r"\b(Architecture|Vendor ID|CPU family|Model):\s{1,60}(\w{1,20})\s{0,8}$", re.IGNORECASE)


def read(lines: Sequence[str]) -> Iterator[Observation]:
    gpus: dict[int, Gpu] = {}
    cpu: dict[str, str] = {}
    for line in lines:
        line = line.rstrip()
        if match := _LSCPU.search(line):
            cpu.setdefault(match[1].lower(), match[2])
        for pattern in _NAMED_GPUS:
            if (match := pattern.search(line)) and card_named(match[2]):
                for index in map(int, match[1].split(",")):
                    gpus.setdefault(index, Gpu(index, name=model_name(match[2])))
    if gpus:
        family, model = (
            int(cpu[key]) if cpu.get(key, "").isdecimal() else None for key in ("cpu family", "model")
        )
        kind = cpu_kind(cpu.get("architecture", ""), cpu.get("vendor id", ""), family, model)
        yield Observation("the list of GPU models", gpus, covers="hint", cpu=kind)
