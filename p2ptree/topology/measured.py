"""Turns the speeds measured between pairs into speeds of wires."""

from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from p2ptree.topology.model import Topology
from p2ptree.topology.observation import Observation
from p2ptree.topology.parts import Pair

# A transfer between sockets that keeps less of its GPUs' best speed than this met a slower wire.
_HELD_BACK = 0.8


def _pair_speeds(runs: Iterable[Mapping[tuple[int, int], float]]) -> dict[tuple[int, int], float]:
    """For each pair, the best run of its slower direction."""
    best: dict[tuple[int, int], float] = {}
    for run in runs:
        for way, speed in run.items():
            best[way] = max(speed, best.get(way, 0.0))
    return {(min(a, b), max(a, b)): min(speed, best.get((b, a), speed)) for (a, b), speed in best.items()}


def _over_pcie(pair: Pair) -> float:
    peer = None if pair.nvlinks else pair.measured_peer_bytes_per_s
    return max(peer or 0.0, pair.measured_host_bytes_per_s or 0.0)


def with_measured_speeds(topology: Topology, observations: Sequence[Observation]) -> Topology:
    """A wire is as fast as the fastest transfer that was seen to cross it."""
    peer = _pair_speeds(observation.peer_bytes_per_s for observation in observations)
    host = _pair_speeds(observation.host_bytes_per_s for observation in observations)
    if not peer and not host:
        return topology
    pairs = tuple(
        replace(
            pair,
            # Without access, a "peer" copy went through the host or delivered nothing.
            measured_peer_bytes_per_s=peer.get((pair.a, pair.b), pair.measured_peer_bytes_per_s)
            if pair.p2p or pair.excluded
            else None,
            measured_host_bytes_per_s=host.get((pair.a, pair.b), pair.measured_host_bytes_per_s),
        )
        for pair in topology.pairs
    )
    links = dict.fromkeys(topology.devices, 0.0)
    for pair in pairs:
        for index in (pair.a, pair.b):
            links[index] = max(links[index], _over_pcie(pair))
    gpus = tuple(
        replace(gpu, measured_pcie_bytes_per_s=links[gpu.index] or gpu.measured_pcie_bytes_per_s)
        for gpu in topology.gpus
    )

    speeds = topology.speeds
    across = [p for p in pairs if _over_pcie(p) and topology.gpu(p.a).above[0] != topology.gpu(p.b).above[0]]
    if across:
        fastest = max(across, key=_over_pcie)
        speed = _over_pcie(fastest)
        if speed > topology.socket_bytes_per_s or speed < _HELD_BACK * min(
            links[fastest.a], links[fastest.b]
        ):
            speeds = replace(speeds, socket_bytes_per_s=speed)
    return replace(topology, gpus=gpus, pairs=pairs, speeds=speeds)
