"""Probes this machine."""

from p2ptree.errors import InputError
from p2ptree.topology.model import Topology


def probe(p2p_level: str | None = None, *, passive: bool = False) -> Topology:
    raise InputError("no NVIDIA driver was found.")
