"""Reads the `p2ptree-topology` JSON format."""

import msgspec

from p2ptree.topology.assembly import assemble
from p2ptree.topology.model import Topology


def read(text: str) -> Topology:
    topology = msgspec.json.decode(text, type=Topology)
    return topology if all(gpu.above for gpu in topology.gpus) else assemble(topology.gpus, topology.pairs)
