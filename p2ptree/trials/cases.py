"""The cases that `check` runs: which devices, with what peer access, under which algorithm."""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from p2ptree.errors import InputError
from p2ptree.planning.planner import ALGORITHMS, chosen_devices
from p2ptree.topology import Topology, synthetic
from p2ptree.trials.site import Site

_ALGORITHMS_CHECKED = ("pairing", "auto")
# Planning is most of a large case's time. Larger sets, short of the whole, take the algorithms in turn.
_MOST_DEVICES_UNDER_BOTH = 16


class Case(NamedTuple):
    devices: tuple[int, ...]
    p2p: str  # a key of `wirings`
    algorithm: str

    def __str__(self) -> str:
        """As --case takes it."""
        return f"{_ranges(self.devices)}/{self.p2p}/{self.algorithm}"


def wirings(site: Site) -> dict[str, Topology]:
    """The machine under each pattern of peer access."""
    if site.topology is None:
        return {p2p: synthetic(max(site.devices) + 1, p2p) for p2p in ("all", "pairs", "none")}
    return {"found": site.topology, "off": site.topology.limited_to("LOC")}


def cases_for(site: Site) -> list[Case]:
    """Every count, then the awkward sets. A pattern that changes nothing for a set is left out."""
    machines = wirings(site)
    counts = [site.devices[:count] for count in range(1, len(site.devices) + 1)]
    cases = []
    for devices in dict.fromkeys([*counts, *_awkward_sets(site.devices)]):
        patterns: dict[tuple[bool, ...], str] = {}
        for p2p, machine in machines.items():
            patterns.setdefault(tuple(machine.pair(a, b).p2p for a, b in combinations(devices, 2)), p2p)
        for turn, p2p in enumerate(patterns.values(), len(devices) // 2):
            both = len(devices) <= _MOST_DEVICES_UNDER_BOTH or len(devices) == len(site.devices)
            algorithms = _ALGORITHMS_CHECKED if both else [_ALGORITHMS_CHECKED[turn % 2]]
            cases += [Case(devices, p2p, algorithm) for algorithm in algorithms]
    return cases


def named_case(site: Site, devices: Sequence[int], p2p: str, algorithm: str) -> Case:
    machines = wirings(site)
    if p2p not in machines:
        raise InputError(f"--case has P2P {p2p!r:.40}; on this machine choose {' or '.join(machines)}.")
    if algorithm not in ALGORITHMS:
        raise InputError(f"--case has algorithm {algorithm!r:.40}; choose one of {', '.join(ALGORITHMS)}.")
    return Case(chosen_devices(machines[p2p].subset(site.devices), devices), p2p, algorithm)


def _awkward_sets(devices: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Sets that split a board's or a bridge's pairs, straddle the sockets, or do not start at GPU 0."""
    middle = len(devices) // 2
    shuffled = tuple(devices[at] for at in np.random.default_rng(0).permutation(len(devices)))
    sets = [
        devices[-1:],
        devices[1:],
        devices[::-1],
        devices[::2],
        devices[1:4],
        (devices[-1], devices[0]),
        devices[max(middle - 1, 0) : middle + 2][::-1],
        shuffled[:3],
        shuffled[:5],
        shuffled[: len(devices) - 1 | 1],
    ]
    return [tuple(dict.fromkeys(chosen)) for chosen in sets if chosen]


def _ranges(devices: Sequence[int]) -> str:
    runs: list[list[int]] = []
    for device in devices:
        if runs and device == runs[-1][-1] + 1:
            runs[-1].append(device)
        else:
            runs.append([device])
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 2 else ",".join(map(str, run)) for run in runs)
