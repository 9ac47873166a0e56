"""Turns files, standard input and catalogue names into one Topology."""

import os
import re
import sys
from pathlib import Path

from msgspec.structs import replace

from p2ptree.errors import InputError
from p2ptree.topology.assembly import build
from p2ptree.topology.catalogue import MACHINES, machine
from p2ptree.topology.labels import level_distance
from p2ptree.topology.model import Topology
from p2ptree.topology.readers import saved


def _at_level(topology: Topology, p2p_level: str | None) -> Topology:
    if p2p_level is None:
        return topology
    return replace(topology, pairs=tuple(p.assuming(level_distance(p2p_level)) for p in topology.pairs))


def parse(text: str, gpu: str | None = None, p2p_level: str | None = None) -> Topology:
    if text.lstrip().startswith("{"):
        return _at_level(saved.read(text), p2p_level)
    rows = [line.split()[1:] for line in text.splitlines() if re.match(r"GPU\d+\s.*\bX\b", line)]
    if not rows:
        raise InputError("no matrix: give the output of `nvidia-smi topo -m`.")
    return build([row[: len(rows)] for row in rows], gpu=gpu, p2p_level=p2p_level)


def load(*sources: str | os.PathLike[str], gpu: str | None = None, p2p_level: str | None = None) -> Topology:
    source = sources[0]
    if source in MACHINES:
        return _at_level(machine(str(source)), p2p_level)
    try:
        return parse(sys.stdin.read() if source == "-" else Path(source).read_text(), gpu, p2p_level)
    except OSError as error:
        raise InputError(str(error)) from None
