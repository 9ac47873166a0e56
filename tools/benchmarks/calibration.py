"""Compares the wire model with the published measurements in calibration.toml.

    python tools/benchmarks/calibration.py [--each]

A copy is compared with the slowest wire on its route. An allreduce was measured with NCCL, so it is compared
with what the wires allow NCCL's plan: a ring in device order or, where NVLink connects the GPUs, the best
forest, which on these sets has the same modelled bandwidth as NCCL's rings (see plans.py).
"""

import argparse
import tomllib
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from p2ptree.planning import plan
from p2ptree.planning.wires import Wires
from p2ptree.topology import Topology, build, machine


class Comparison(NamedTuple):
    group: str
    machine: str
    gpus: list[int]
    measured_bytes_per_s: float
    modelled_bytes_per_s: float

    @property
    def ratio(self) -> float:
        return self.modelled_bytes_per_s / self.measured_bytes_per_s


def laid_out(
    gpu: str, sizes: list[int], nvlinks: int = 0, nvswitch: bool = False, p2p: bool = False
) -> Topology:
    """A regular machine. `sizes` counts its GPUs, those under each CPU, and those under each switch."""
    above = [
        [f"{'sw' if level else 'cpu'}{index // size}" for level, size in enumerate(sizes[1:])]
        for index in range(sizes[0])
    ]

    def label(one: list[str], other: list[str]) -> str:
        if nvlinks:
            return f"NV{nvlinks}"
        return "SYS" if one[0] != other[0] else "PIX" if one == other and len(one) > 1 else "PHB"

    links = [[label(one, other) for other in above] for one in above]
    return build(links, gpu=gpu, above=above, nvswitch=nvswitch, p2p_level="SYS" if p2p else "NVL")


def wiring(topology: Topology, gpus: list[int]) -> str:
    if not all(any(topology.pair(a, b).nvlinks for b in gpus if b != a) for a in gpus):
        one_cpu = len({topology.gpu(index).above[0] for index in gpus}) == 1
        return "PCIe, one socket" if one_cpu else "PCIe, across sockets"
    if topology.nvswitch:
        return "NVSwitch"
    return (
        "NVLink mesh"
        if sum(gpus[0] in (p.a, p.b) for p in topology.pairs if p.nvlinks) > 1
        else "NVLink bridge"
    )


def modelled_bytes_per_s(topology: Topology, kind: str, gpus: list[int]) -> float:
    wires = Wires(topology)
    if kind != "allreduce":
        a, b = gpus
        return wires.speed(a, b, wires.direct_via(a, b, peers=kind == "peer"))
    if wiring(topology, gpus).startswith("NV"):
        return plan(topology, gpus, "forest").algbw_bytes_per_s * 2 * (len(gpus) - 1) / len(gpus)
    # A ring's bus bandwidth is the speed of each of its hops.
    ring = zip(gpus, gpus[1:] + gpus[:1], strict=True)
    routes = (wires.route(a, b, wires.direct_via(a, b, topology.pair(a, b).p2p)) for a, b in ring)
    hops = Counter(wire for route in routes for wire in route)
    return min(wires.capacity[wire] / count for wire, count in hops.items())


def comparisons() -> Iterator[Comparison]:
    names = {"allreduce": "allreduce", "peer": "peer copy", "host": "copy through the host"}
    entries: list[dict[str, Any]] = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))[
        "machine"
    ]
    for entry in entries:
        topology = machine(entry["catalogue"]) if "catalogue" in entry else laid_out(**entry["layout"])
        for figure in entry["figures"]:
            gpus = figure.get("gpus", list(topology.devices))
            group = f"{wiring(topology, gpus)} | {names[figure['kind']]}"
            modelled = modelled_bytes_per_s(topology, figure["kind"], gpus)
            yield Comparison(group, entry["name"], gpus, figure["GBps"] * 1e9, modelled)


def main() -> None:
    parser = argparse.ArgumentParser(description="Compares the wire model with published measurements.")
    parser.add_argument("--each", action="store_true", help="list every figure, not a summary by class")
    groups = defaultdict(list)
    for comparison in sorted(comparisons()):
        groups[comparison.group].append(comparison)
    if parser.parse_args().each:
        print("| wiring | what | machine | GPUs | measured, GB/s | modelled, GB/s | modelled / measured |")
        print("|---|---|---|---|--:|--:|--:|")
        for row in (row for rows in groups.values() for row in rows):
            figures = (row.measured_bytes_per_s / 1e9, row.modelled_bytes_per_s / 1e9, row.ratio)
            cells = [row.group, row.machine, ",".join(map(str, row.gpus)), *(f"{x:.2f}" for x in figures)]
            print(f"| {' | '.join(cells)} |")
        return
    print("| wiring | what | figures | modelled / measured: median | least | greatest |")
    print("|---|---|--:|--:|--:|--:|")
    for group, rows in groups.items():
        ratios = [row.ratio for row in rows]
        print(f"| {group} | {len(ratios)} | {median(ratios):.2f} | {min(ratios):.2f} | {max(ratios):.2f} |")


if __name__ == "__main__":
    main()
