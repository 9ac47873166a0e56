"""Reads the `p2ptree-topology` JSON format."""

import re
from collections.abc import Sequence
from itertools import combinations, pairwise
from typing import TypeVar

import msgspec
from msgspec.structs import asdict, replace

from p2ptree.errors import InputError
from p2ptree.topology.assembly import assemble
from p2ptree.topology.labels import checked_label
from p2ptree.topology.limits import check_gpu_count
from p2ptree.topology.model import FORMAT, NVSWITCH, VERSION, Topology
from p2ptree.topology.observation import Observation
from p2ptree.topology.parts import Gpu, Pair
from p2ptree.topology.pci import canonical_bus_id
from p2ptree.topology.wording import listed_pairs, printable

Part = TypeVar("Part", Gpu, Pair, Topology)
Decoded = TypeVar("Decoded")

_OURS = re.compile(r'"format"\s{0,80}:\s{0,80}"p2ptree-|\A\W{0,80}"(?:gpus|pairs)"')
_OPENING = re.compile(r'\{\s*"')
_SAVE_AGAIN = "Save it again with `p2ptree report --json`."
_LONGEST_NOTE = 2000


class _Envelope(msgspec.Struct):
    format: str = FORMAT
    version: int = VERSION
    nvswitch: bool | None = None


def read(text: str) -> tuple[list[Observation], str]:
    """The saved topology in a text, if there is one, and the text around it."""
    opening = _OPENING.search(text) if _OURS.search(text) else None
    if opening is None:
        return [], text
    end = text.rfind("}") + 1 or len(text)
    topology = _topology(text[opening.start() : end])
    return [Observation.of(topology, "the saved topology")], f"{text[: opening.start()]}\n{text[end:]}"


def _decode(document: str, kind: type[Decoded]) -> Decoded:
    try:
        return msgspec.json.decode(document.encode(errors="replace"), type=kind)
    except msgspec.ValidationError as error:
        raise InputError(f"not a valid topology: {printable(str(error))}. {_SAVE_AGAIN}") from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"the JSON is cut or damaged: {printable(str(error))}. {_SAVE_AGAIN}") from None


def _topology(document: str) -> Topology:
    envelope = _decode(document, _Envelope)
    if envelope.format != FORMAT:
        raise InputError(f"this is a {printable(envelope.format, 40)} file, not a {FORMAT}. {_SAVE_AGAIN}")
    if envelope.version != VERSION:
        raise InputError(
            f"this is version {printable(str(envelope.version), 20)} of {FORMAT}, and this p2ptree reads "
            f"version {VERSION}. Upgrade p2ptree."
        )
    topology = _printable(_decode(document, Topology))
    gpus = _gpus(topology.gpus)
    pairs = _pairs(topology.pairs, [gpu.index for gpu in gpus])
    notes = tuple(printable(note, _LONGEST_NOTE) for note in topology.notes)
    topology = replace(topology, gpus=gpus, pairs=pairs, notes=notes)
    if not all(gpu.above for gpu in gpus):
        derived = assemble(gpus, pairs, nvswitch=envelope.nvswitch)
        topology = replace(
            topology, gpus=derived.gpus, nvswitch=derived.nvswitch, notes=notes + derived.notes
        )
    _check_tree(topology)
    return topology


def _printable(part: Part) -> Part:
    changes = {key: printable(value) for key, value in asdict(part).items() if isinstance(value, str)}
    return replace(part, **changes)


def _gpus(gpus: Sequence[Gpu]) -> tuple[Gpu, ...]:
    check_gpu_count(len(gpus))
    ordered = sorted(gpus, key=lambda gpu: gpu.index)
    for first, second in pairwise(ordered):
        if first.index == second.index:
            raise InputError(f"GPU {first.index} is listed twice. {_SAVE_AGAIN}")
    return tuple(
        _printable(replace(gpu, bus_id=gpu.bus_id and (canonical_bus_id(gpu.bus_id) or gpu.bus_id)))
        for gpu in ordered
    )


def _pairs(pairs: Sequence[Pair], devices: list[int]) -> tuple[Pair, ...]:
    found: dict[tuple[int, int], Pair | None] = dict.fromkeys(combinations(devices, 2))
    for pair in pairs:
        a, b = sorted((pair.a, pair.b))
        if (a, b) not in found or found[a, b]:
            problem = "is listed twice" if (a, b) in found else "is not two of the file's GPUs"
            raise InputError(f"pair {a}-{b} {problem}. {_SAVE_AGAIN}")
        if pair.one_way not in (None, (a, b), (b, a)):
            raise InputError(f"pair {a}-{b} has one-way access between other GPUs. {_SAVE_AGAIN}")
        found[a, b] = _printable(replace(pair, a=a, b=b, link=checked_label(pair.link, a, b)))
    if missing := [key for key, pair in found.items() if pair is None]:
        raise InputError(
            f"pairs {listed_pairs(missing)} are missing: each pair is listed once. {_SAVE_AGAIN}"
        )
    return tuple(filter(None, found.values()))


def _check_tree(topology: Topology) -> None:
    parents: dict[str, str | None] = {}
    for gpu in topology.gpus:
        for parent, name in zip((None, *gpu.above), gpu.above, strict=False):
            if (
                parents.setdefault(name, parent) != parent
                or name in ("", NVSWITCH)
                or name != printable(name)
            ):
                raise InputError(
                    f"GPU {gpu.index} has '{printable(name, 40)}' above it, which is not the name of one CPU "
                    f"or switch in one place. {_SAVE_AGAIN}"
                )
    for name, _, _ in topology.uplinks:
        if parents.get(name) is None:
            raise InputError(
                f"the uplink '{printable(name, 40)}' belongs to no switch above a GPU. {_SAVE_AGAIN}"
            )
