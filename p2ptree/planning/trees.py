"""A tree, and the proof that it joins every device to its root once."""

import math
from collections import Counter, defaultdict
from typing import Literal

import msgspec

Via = Literal["nvlink", "pcie", "host"]

CHECK_TOLERANCE = 1e-6


class Edge(msgspec.Struct, frozen=True, omit_defaults=True):
    """The child's partial sum travels up to the parent, and the result comes back the same way.

    A reduce-scatter makes only the first of these trips, and an all-gather only the second.
    """

    parent: int
    child: int
    via: Via
    round: int | None = None


class Tree(msgspec.Struct, frozen=True):
    """Carries `share` of the array. A device adds its own input, then its children in `edges`' order."""

    root: int
    share: float
    edges: tuple[Edge, ...]


class Flaw(Exception):
    """What is wrong, as a clause."""


def check_tree(tree: Tree, name: str, devices: set[int], peers: set[tuple[int, int]], sums: bool) -> None:
    """Raises Flaw, which calls the tree `name` and says what it fails to sum, or else to deliver."""
    if not 0 < tree.share <= 1 + CHECK_TOLERANCE:
        raise Flaw(f"{name} has a share of {tree.share}, which is not above 0 and at most 1")
    _check_edges(tree, name, devices, peers)
    _check_reach(tree, name, devices, "adds the input of" if sums else "reaches")
    _check_rounds(tree, name)


def _check_edges(tree: Tree, name: str, devices: set[int], peers: set[tuple[int, int]]) -> None:
    if tree.root not in devices:
        raise Flaw(f"{name} is rooted at {tree.root}, which is not one of its devices")
    for edge in tree.edges:
        a, b = sorted((edge.parent, edge.child))
        if a == b or a not in devices or b not in devices:
            raise Flaw(f"{name} joins {a} and {b}, which are not two of its devices")
        if edge.via not in ("nvlink", "pcie", "host"):
            raise Flaw(f"{name} joins {a} and {b} by the unknown route {edge.via!r}")
        if edge.via != "host" and (a, b) not in peers:
            raise Flaw(f"{name} joins {a} and {b} by {edge.via}, but they are not among its peers")


def _check_reach(tree: Tree, name: str, devices: set[int], verb: str) -> None:
    """Follows each input towards the root. The result comes back down the very same edges."""
    below = defaultdict(list)
    for edge in tree.edges:
        below[edge.parent].append(edge.child)
    arrived = set()
    on_the_way = [tree.root]
    while on_the_way:
        device = on_the_way.pop()
        if device in arrived:
            raise Flaw(f"{name} {verb} device {device} more than once")
        arrived.add(device)
        on_the_way += below[device]
    if arrived != devices:
        raise Flaw(f"{name} never {verb} device {min(devices - arrived)}")


def _check_rounds(tree: Tree, name: str) -> None:
    rounds = {edge.child: edge.round for edge in tree.edges if edge.round is not None}
    if not rounds:
        return
    if len(rounds) < len(tree.edges) or min(rounds.values()) < 1:
        raise Flaw(f"{name} has rounds, but not one of 1 or more on every edge")
    for edge in tree.edges:
        if rounds[edge.child] >= rounds.get(edge.parent, math.inf):
            raise Flaw(f"in {name}, device {edge.parent} sends its sum before it has {edge.child}'s")
    (parent, round), pairs = Counter((edge.parent, edge.round) for edge in tree.edges).most_common(1)[0]
    if pairs > 1:
        raise Flaw(f"in {name}, device {parent} is in {pairs} pairs in round {round}")
