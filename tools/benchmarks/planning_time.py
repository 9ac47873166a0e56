"""Times the planners, and checks `pick` on 16 GPUs against planning every set.

    python tools/benchmarks/planning_time.py [--exhaustive]

Nothing is cached between runs. A first, untimed run loads the solver. --exhaustive takes a few minutes.
"""

import argparse
import math
import random
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import combinations
from statistics import median

from p2ptree.planning import ladders, pick, plan
from p2ptree.topology import MACHINES, Topology, build, machine, synthetic

Job = Callable[[], object]


def irregular_16() -> Topology:
    """16 GPUs with random NVLinks and peer access, so that hardly any two sets of 8 are wired alike."""
    rng = random.Random(0)
    above = [[f"cpu{index // 8}", f"sw{index // 4}"] for index in range(16)]
    links = [["PIX" if a == b else "PHB" if a[0] == b[0] else "SYS" for b in above] for a in above]
    pairs = list(combinations(range(16), 2))
    linked = rng.sample(pairs, 24)
    for a, b in linked:
        links[a][b] = links[b][a] = f"NV{rng.randint(1, 2)}"
    access = linked + rng.sample(pairs, 60)
    return build(links, gpu="V100", above=above, p2p=access, nvswitch=False, name="irregular")


def cases() -> Iterator[tuple[str, list[Job], int]]:
    """Each row's name, its jobs, and how often to run each."""
    eights = [machine(name) for name in MACHINES if len(machine(name).devices) == 8]
    for algorithm in ("auto", "forest", "pairing"):
        jobs: list[Job] = [partial(plan, topology, algorithm=algorithm) for topology in eights]
        yield f"`{algorithm}`, the catalogue's {len(eights)} machines of 8 GPUs", jobs, 15
    yield "`auto` with `hybrid`, the same", [partial(plan, topology, hybrid=True) for topology in eights], 15
    yield (
        "all three collectives (`ladders`), the same",
        [partial(ladders, topology) for topology in eights],
        15,
    )
    jobs = [partial(ladders, topology, hybrid=True) for topology in eights]
    yield "all three with `hybrid`, the same", jobs, 15
    yield "`auto`, `pcie-x16`", [partial(plan, machine("pcie-x16"))], 9
    yield "`auto`, `nvl72`", [partial(plan, machine("nvl72"))], 5
    yield "all three, `nvl72`", [partial(ladders, machine("nvl72"))], 5
    jobs = [partial(plan, synthetic(72, p2p), algorithm="pairing") for p2p in ("all", "pairs", "none")]
    yield "`pairing`, 72 PCIe GPUs with full, paired and no P2P", jobs, 3
    yield "`auto`, 256 PCIe GPUs with paired P2P", [partial(plan, synthetic(256, "pairs"))], 3
    yield "all three, the same", [partial(ladders, synthetic(256, "pairs"))], 3
    yield "`pick 8`, `pcie-x16`", [partial(pick, machine("pcie-x16"), 8)], 3
    yield "`pick 8`, `dgx2`", [partial(pick, machine("dgx2"), 8)], 3
    yield "`pick 8`, 16 GPUs wired at random", [partial(pick, irregular_16(), 8)], 3


def print_times() -> None:
    plan(machine("dgx1-v100"))
    print("| job | median, ms | median CPU time, ms | most CPU time, ms |")
    print("|---|--:|--:|--:|")
    for name, jobs, repeats in cases():
        wall_ms, cpu_ms = [], []
        for job in jobs * repeats:
            wall_start, cpu_start = time.perf_counter(), time.process_time()
            job()
            cpu_ms.append((time.process_time() - cpu_start) * 1e3)
            wall_ms.append((time.perf_counter() - wall_start) * 1e3)
        print(f"| {name} | {median(wall_ms):.1f} | {median(cpu_ms):.1f} | {max(cpu_ms):.1f} |")


def pick_equals_exhaustive_search() -> bool:
    print("| machine | sets planned | the best five, GB/s | `pick 8` agrees |")
    print("|---|--:|---|---|")
    verdicts = []
    for topology in (machine("pcie-x16"), irregular_16()):
        sets = combinations(topology.devices, 8)
        speeds = {devices: plan(topology, devices, "forest").algbw_bytes_per_s for devices in sets}
        best = sorted(speeds.values(), reverse=True)[:5]
        verdicts.append(
            all(
                math.isclose(speeds[choice.devices], speed, rel_tol=1e-5)
                and math.isclose(choice.algbw_bytes_per_s, speed, rel_tol=1e-5)
                for choice, speed in zip(pick(topology, 8), best, strict=True)
            )
        )
        figures = ", ".join(f"{speed / 1e9:.2f}" for speed in best)
        print(f"| {topology.name} | {len(speeds)} | {figures} | {'yes' if verdicts[-1] else 'NO'} |")
    return all(verdicts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Times the planners.")
    parser.add_argument("--exhaustive", action="store_true", help="check `pick 8` of 16 against every set")
    if parser.parse_args().exhaustive:
        sys.exit(not pick_equals_exhaustive_search())
    print_times()
