"""The tree of CPUs and PCIe switches above the GPUs: from link labels, and back to them."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import combinations

from p2ptree.topology.labels import NODE, NVL, PHB, PIX, PXB, SYS, distance
from p2ptree.topology.parts import Gpu
from p2ptree.topology.wording import listed_pairs

Above = dict[int, tuple[str, ...]]
Labels = Mapping[tuple[int, int], str]


def named_tree(paths: Mapping[int, Sequence[Hashable]]) -> Above:
    """Names each GPU's path of keys, CPU first, as ("cpu0", "cpu0.sw1"), counting in GPU order."""
    names: dict[tuple[str, Hashable], str] = {}
    children: Counter[str] = Counter()
    above: Above = {}
    for index in sorted(paths):
        parent, path = "", []
        for key in paths[index]:
            if (parent, key) not in names:
                names[parent, key] = f"{parent}.sw{children[parent]}" if parent else f"cpu{children[parent]}"
                children[parent] += 1
            parent = names[parent, key]
            path.append(parent)
        above[index] = tuple(path)
    return above


def label_in_tree(first: Sequence[Hashable], second: Sequence[Hashable]) -> str:
    """The PCIe label of two GPUs with these paths. A tree does not tell NODE from PHB."""
    if first[0] != second[0]:
        return "SYS"
    if min(len(first), len(second)) < 2 or first[1] != second[1]:
        return "PHB"
    return "PIX" if first == second else "PXB"


class _Groups:
    """Disjoint sets of GPUs."""

    def __init__(self, indices: Iterable[int], together: Iterable[tuple[int, int]]) -> None:
        self.of = {index: frozenset([index]) for index in indices}
        for a, b in together:
            self.join(a, b)

    def join(self, a: int, b: int) -> None:
        if b not in self.of[a]:
            joined = self.of[a] | self.of[b]
            self.of.update(dict.fromkeys(joined, joined))


def tree_from_labels(gpus: Sequence[Gpu], labels: Labels) -> tuple[Above, list[str]]:
    """The tree that the labels describe, with a note on each thing that had to be guessed.

    An NV# label hides its pair's PCIe path. That path follows from the two GPUs' labels to a
    third, or else from their affinity, or else is taken to stay on one CPU.
    """
    distances = {pair: distance(label) for pair, label in labels.items()}
    indices = [gpu.index for gpu in gpus]
    inner, outer, cpus = (
        _Groups(indices, (pair for pair, apart in distances.items() if NVL < apart <= limit))
        for limit in (PIX, PXB, NODE)
    )
    notes = _place_linked_gpus(gpus, distances, cpus)

    paths: dict[int, list[Hashable]] = {}
    for index in indices:
        paths[index] = [cpus.of[index]]
        if len(outer.of[index]) > 1:
            paths[index].append(outer.of[index])
        if inner.of[index] != outer.of[index]:
            paths[index].append(inner.of[index])
    above = named_tree(paths)

    misfits = [
        (a, b)
        for (a, b), apart in distances.items()
        if (PHB if apart == NODE else apart) > distance(label_in_tree(above[a], above[b]))
    ]
    if misfits:
        notes.append(
            f"The labels fit no PCIe tree: pairs {listed_pairs(misfits)} are farther apart than their "
            "neighbours imply. They keep their labels, and share the nearer switch or CPU."
        )
    return above, notes


def _affinities_differ(first: Gpu, second: Gpu) -> bool:
    facts = ((first.cpu_affinity, second.cpu_affinity), (first.numa_node, second.numa_node))
    return any(None not in fact and fact[0] != fact[1] for fact in facts)


def _place_linked_gpus(
    gpus: Sequence[Gpu], distances: Mapping[tuple[int, int], int], cpus: _Groups
) -> list[str]:
    """Puts NVLink peers on one CPU unless a SYS label or their affinity separates them."""
    placed = {gpu.index for gpu in gpus if gpu.cpu_affinity or gpu.numa_node is not None}
    far = {gpu.index: set[int]() for gpu in gpus}
    for first, second in combinations(gpus, 2):
        if distances[first.index, second.index] == SYS or _affinities_differ(first, second):
            far[first.index].add(second.index)
            far[second.index].add(first.index)
    guessed = False
    # Neighbours in number are neighbours on the bus, so they are tried first.
    linked = sorted((pair for pair, apart in distances.items() if apart == NVL), key=lambda p: p[1] - p[0])
    for a, b in linked:
        if b not in cpus.of[a] and all(far[member].isdisjoint(cpus.of[b]) for member in cpus.of[a]):
            cpus.join(a, b)
            guessed |= a not in placed or b not in placed
    if not guessed:
        return []
    return [
        "NV# labels hide the PCIe paths beneath them, so linked GPUs are taken to share a CPU "
        "where they can. The output of `nvidia-smi topo -mp` would settle it."
    ]
