"""Made-up machines for the planning tests, and what they need to know about trees."""

import random
from itertools import combinations

from msgspec.structs import replace

from p2ptree.topology import Speeds, build


def from_layout(above, nvlinks=None, **options):
    """A machine from each GPU's CPU and switches, and the width of each NVLink bundle by pair."""

    def label(a, b):
        if width := (nvlinks or {}).get((min(a, b), max(a, b))):
            return f"NV{width}"
        if above[a][0] != above[b][0]:
            return "SYS"
        if len(above[a]) == 1 or above[a][:2] != above[b][:2]:
            return "PHB"
        return "PIX" if above[a] == above[b] else "PXB"

    devices = range(len(above))
    options.setdefault("nvswitch", False)
    options.setdefault("speeds", Speeds(20e9, 12e9, 6e9))
    return build([[label(a, b) for b in devices] for a in devices], above=above, **options)


def regular(count, per_switch, per_cpu, **options):
    return from_layout([[f"cpu{i // per_cpu}", f"sw{i // per_switch}"] for i in range(count)], **options)


def random_machine(seed, count):
    """Random sockets, nested switches, link widths, NVLinks (or an NVSwitch) and peer access."""
    rng = random.Random(f"{seed} {count}")
    cpus = rng.randint(1, 3)
    above = []
    for _ in range(count):
        path = [f"cpu{rng.randrange(cpus)}"]
        for _ in range(rng.randint(0, 2)):
            path.append(f"{path[-1]}.sw{rng.randrange(2)}")
        above.append(path)
    pairs = list(combinations(range(count), 2))
    nvswitch = rng.random() < 0.1
    density = 1 if nvswitch else rng.choice([0, 0.15, 0.4, 0.8])
    nvlinks = {pair: 6 if nvswitch else rng.randint(1, 3) for pair in pairs if rng.random() < density}
    access = rng.choice([0, 0.2, 0.6, 1])
    p2p = [pair for pair in pairs if rng.random() < (0.9 if pair in nvlinks else access)]
    speeds = Speeds(20e9, None, rng.choice([6e9, 16e9, 40e9]))
    topology = from_layout(above, nvlinks, p2p=p2p, nvswitch=nvswitch, speeds=speeds)
    widths = rng.choice([[16], [16, 16, 8, 4]])
    gpus = tuple(replace(gpu, pcie_generation=3, pcie_width=rng.choice(widths)) for gpu in topology.gpus)
    return replace(topology, gpus=gpus)


def depth(tree):
    parent = {edge.child: edge.parent for edge in tree.edges}

    def level(device):
        return 1 + level(parent[device]) if device in parent else 0

    return max(map(level, parent), default=0)


def vias(plan):
    return [edge.via for tree in plan.trees for edge in tree.edges]
