"""A machine's GPUs and wires: probed, read from saved output, or taken from the catalogue."""

from p2ptree.topology.assembly import build, synthetic
from p2ptree.topology.catalogue import MACHINES, machine
from p2ptree.topology.model import Topology
from p2ptree.topology.parts import Gpu, Pair, Speeds
from p2ptree.topology.sources import load, parse

__all__ = [
    "MACHINES",
    "Gpu",
    "Pair",
    "Speeds",
    "Topology",
    "build",
    "load",
    "machine",
    "parse",
    "synthetic",
]
