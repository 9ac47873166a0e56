"""Scores p2ptree's forests and NCCL's rings and trees on the same wires. Every figure is modelled.

    python tools/benchmarks/plans.py [--plot docs/images/plans.svg]

Exits with status 1 if a forest is slower than NCCL's plan or more than 1% short of its own bound, or if a
reduce-scatter's or an all-gather's bound is not the cut bound of cut_bound.py.

plans_nccl.json.gz holds what NCCL 2.30.7 (commit 5067397c) chooses, with default settings, for every set of
two or more GPUs of 12 machines. Its own topology search was run unchanged on a CPU, over an XML description
of each machine, without NVLS or network cards. The PCIe machines' hosts are assumed, and the DGX H100's
layout was not compared with a dump from a real one. For each machine the file gives:

    GBps               the speed of one NVLink, of each PCIe link, and between NUMA nodes
    links, nvswitch    the labels of `nvidia-smi topo -m`, and whether the NVLinks end at a switch
    above, p2p         each GPU's CPU and PCIe switches, and the pairs with peer access
    subsets            for each set of `gpus`: the `ring` and the `tree`, and which NCCL `picks` at 1 GiB

A ring or a tree has `channels`, and `hops`, which says how many channels send "source>target:via".
"""

import argparse
import gzip
import json
import math
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean, mean
from typing import Any, NamedTuple

import cut_bound

from p2ptree.planning import check_plan, ladders, plan
from p2ptree.planning.wires import Wire, Wires
from p2ptree.topology import Speeds, Topology, build

NCCL_PLANS = Path(__file__).with_name("plans_nccl.json.gz")
ROUNDING = 1e-6


class Score(NamedTuple):
    """One forest's bandwidth as a multiple of NCCL's and of its own bound."""

    machine: str
    over_pick: float
    over_better: float
    of_bound: float
    trees: int


class ShardedScore(NamedTuple):
    """The slower of a reduce-scatter and an all-gather, as a multiple of NCCL's ring and the cut bounds."""

    machine: str
    over_ring: float
    of_route_cut: float
    of_wire_cut: float
    bound_is_the_cut: bool
    trees_a_gpu: float


def machines() -> Iterator[tuple[Topology, list[dict[str, Any]]]]:
    """Each machine at NCCL's own speeds, with NCCL's plans for its subsets."""
    for name, entry in json.loads(gzip.decompress(NCCL_PLANS.read_bytes())).items():
        speeds = Speeds(**{f"{wire}_bytes_per_s": gb * 1e9 for wire, gb in entry["GBps"].items() if gb})
        layout = {key: entry[key] for key in ("above", "p2p", "nvswitch")}
        yield build(entry["links"], **layout, speeds=speeds, name=name), entry["subsets"]


def nccl_bytes_per_s(wires: Wires, subset: dict[str, Any], algorithm: str) -> float:
    count = len(subset["gpus"])
    per_hop = (2 * (count - 1) / count if algorithm == "ring" else 1) / subset[algorithm]["channels"]
    channels: Counter[Wire] = Counter()
    for hop, users in subset[algorithm]["hops"].items():
        ends, via = hop.split(":")
        source, target = map(int, ends.split(">"))
        for wire in wires.route(source, target, via):
            channels[wire] += users
    return min(wires.capacity[wire] / (users * per_hop) for wire, users in channels.items())


def score(wires: Wires, subset: dict[str, Any], hybrid: bool) -> Score:
    forest = plan(wires.topology, subset["gpus"], "forest", hybrid=hybrid)
    check_plan(forest, wires.topology)
    ours = forest.algbw_bytes_per_s
    nccl = {algorithm: nccl_bytes_per_s(wires, subset, algorithm) for algorithm in ("ring", "tree")}
    ratios = ours / nccl[subset["picks"]], ours / max(nccl.values()), ours / forest.bound_bytes_per_s
    return Score(wires.topology.name, *ratios, len(forest.trees))


def sharded_score(wires: Wires, subset: dict[str, Any], hybrid: bool) -> ShardedScore:
    planned = ladders(wires.topology, subset["gpus"], "forest", hybrid)
    scatter, gather = forests = [planned[name][0].plan for name in ("reduce_scatter", "all_gather")]
    for forest in forests:
        check_plan(forest, wires.topology)
    ours = min(scatter.algbw_bytes_per_s, gather.algbw_bytes_per_s)
    # A ring allreduce is a reduce-scatter and then an all-gather, each taking half of the time.
    ring = 2 * nccl_bytes_per_s(wires, subset, "ring")
    routes = cut_bound.routes_of(wires, gather)
    route_cut = cut_bound.over_routes(wires, gather.devices, routes)
    return ShardedScore(
        wires.topology.name,
        ours / ring,
        ours / route_cut,
        ours / cut_bound.over_wires(wires, gather.devices, routes),
        all(math.isclose(forest.bound_bytes_per_s, route_cut, rel_tol=10 * ROUNDING) for forest in forests),
        len(gather.trees) / len(gather.devices),
    )


def print_sharded_table(plain: list[ShardedScore], hybrid: list[ShardedScore]) -> None:
    print("\n| machine | against NCCL's ring | most | hybrid: against the ring | hybrid: most |")
    print("|---|--:|--:|--:|--:|")
    for name in [*dict.fromkeys(entry.machine for entry in plain), None]:
        cells = []
        for scores in (plain, hybrid):
            gains = [entry.over_ring for entry in scores if name in (entry.machine, None)]
            cells += [f"{geometric_mean(gains):.3f}", f"{max(gains):.3f}"]
        print(f"| {f'`{name}`' if name else '**all**'} | {' | '.join(cells)} |")
    print(
        "\n| forests | least part of the routes' cut bound | of the wires' | sets under 99% of that "
        "| trees a GPU: mean | most |"
    )
    print("|---|--:|--:|--:|--:|--:|")
    for name, scores in (("default", plain), ("hybrid", hybrid)):
        of_wires, trees = [entry.of_wire_cut for entry in scores], [entry.trees_a_gpu for entry in scores]
        print(
            f"| {name} | {min(entry.of_route_cut for entry in scores):.2%} | {min(of_wires):.2%} "
            f"| {sum(part < 0.99 for part in of_wires)} | {mean(trees):.2f} | {max(trees):.2f} |"
        )


def print_table(plain: list[Score], hybrid: list[Score]) -> None:
    print(
        "| machine | sets | against NCCL's pick | against its better plan | hybrid: pick | hybrid: better |"
    )
    print("|---|--:|--:|--:|--:|--:|")
    for name in [*dict.fromkeys(entry.machine for entry in plain), None]:
        cells = []
        for scores in (plain, hybrid):
            rows = [entry for entry in scores if name in (entry.machine, None)]
            cells.append(f"{geometric_mean(entry.over_pick for entry in rows):.3f}")
            cells.append(f"{geometric_mean(entry.over_better for entry in rows):.3f}")
        print(f"| {f'`{name}`' if name else '**all**'} | {len(rows)} | {' | '.join(cells)} |")
    print(
        "\n| forests | against NCCL's better plan | sets that gain | least part of the bound | most trees |"
    )
    print("|---|--:|--:|--:|--:|")
    for name, scores in (("default", plain), ("hybrid", hybrid)):
        gains = [entry.over_better for entry in scores]
        print(
            f"| {name} | {min(gains):.3f} to {max(gains):.3f} | {sum(gain > 1 + ROUNDING for gain in gains)} "
            f"| {min(entry.of_bound for entry in scores):.2%} | {max(entry.trees for entry in scores)} |"
        )


def plot(plain: list[Score], hybrid: list[Score], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    panels = {"over_pick": "Against what NCCL picks at 1 GiB", "over_better": "Against its better plan"}
    for axes, (field, title) in zip(figure.subplots(1, 2, sharey=True), panels.items(), strict=True):
        for name, scores, colour, line in (
            ("forest", plain, "#1b6ca8", "-"),
            ("hybrid", hybrid, "#d9730d", "--"),
        ):
            ratios = sorted((getattr(entry, field) for entry in scores), reverse=True)
            label = f"{name}: geometric mean {geometric_mean(ratios):.2f}"
            axes.plot(ratios, line, drawstyle="steps-post", color=colour, label=label)
        axes.axhline(1, color="#777777", linewidth=0.8)
        axes.set(title=title, xlabel="GPU sets of 12 machines, largest gain first", xlim=(0, len(plain)))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
    figure.axes[0].set_ylabel("modelled bandwidth, NCCL = 1")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "p2ptree"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> int:
    parser = argparse.ArgumentParser(description="Scores p2ptree's forests against NCCL's plans.")
    parser.add_argument("--plot", type=Path, help="also draw the comparison to this SVG file")
    arguments = parser.parse_args()
    cases = [(Wires(topology), subset) for topology, subsets in machines() for subset in subsets]
    plain, hybrid = ([score(*case, hybrid) for case in cases] for hybrid in (False, True))
    print_table(plain, hybrid)
    if arguments.plot:
        plot(plain, hybrid, arguments.plot)
    sharded = [[sharded_score(*case, hybrid) for case in cases] for hybrid in (False, True)]
    print_sharded_table(*sharded)
    return int(
        any(entry.over_better < 1 - ROUNDING or entry.of_bound < 0.99 for entry in plain + hybrid)
        or any(
            entry.over_ring < 1 - ROUNDING or entry.of_route_cut < 0.99 or not entry.bound_is_the_cut
            for scores in sharded
            for entry in scores
        )
    )


if __name__ == "__main__":
    sys.exit(main())
