"""A spanning tree as the planners hold it, and the ways to root one."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from p2ptree.planning.links import VIAS, Ints
from p2ptree.planning.trees import Edge, Tree


class Span(NamedTuple):
    """A spanning tree over positions. Edge e joins parents[e] and children[e] by the route of kinds[e].

    A device's own edge comes before its children's.
    """

    parents: Ints
    children: Ints
    kinds: Ints

    @property
    def root(self) -> int:
        return int(self.parents[0])

    def depth(self) -> int:
        level = [0] * (len(self.parents) + 1)
        for parent, child in zip(self.parents.tolist(), self.children.tolist(), strict=True):
            level[child] = level[parent] + 1
        return max(level)

    def tree(self, share: float, devices: Sequence[int]) -> Tree:
        edges = zip(self.parents.tolist(), self.children.tolist(), self.kinds.tolist(), strict=True)
        return Tree(
            devices[self.root],
            share,
            tuple(Edge(devices[parent], devices[child], VIAS[kind]) for parent, child, kind in edges),
        )


def span_of(pairing: Tree, devices: Sequence[int]) -> Span:
    position = {device: i for i, device in enumerate(devices)}
    edges = [(position[edge.parent], position[edge.child], VIAS.index(edge.via)) for edge in pairing.edges]
    # A pairing lists its edges leaves first.
    return Span(*np.array(edges[::-1]).T)


def rooted_everywhere(span: Span) -> list[Span]:
    """The same edges from each position in turn."""
    neighbours = defaultdict(list)
    for a, b, kind in zip(*(column.tolist() for column in span), strict=True):
        neighbours[a].append((a, b, kind))
        neighbours[b].append((b, a, kind))
    spans = []
    for root in range(len(neighbours)):
        edges = list(neighbours[root])
        for parent, child, _ in edges:
            edges += [edge for edge in neighbours[child] if edge[1] != parent]
        spans.append(Span(*np.array(edges).T))
    return spans


def centred(span: Span) -> tuple[Span, int]:
    """The same tree rooted where it is shallowest, and its depth."""
    edges = list(zip(span.parents.tolist(), span.children.tolist(), span.kinds.tolist(), strict=True))
    height = [0] * (len(edges) + 1)
    runner_up = [0] * (len(edges) + 1)
    tallest = [0] * (len(edges) + 1)  # the edge to each device's tallest branch
    for number in reversed(range(len(edges))):
        parent, child, _ = edges[number]
        branch = height[child] + 1
        runner_up[parent] = max(runner_up[parent], min(branch, height[parent]))
        if branch > height[parent]:
            height[parent], tallest[parent] = branch, number
    # Walk the root down its tallest branch while that makes the tree shallower.
    root, behind, turned = edges[0][0], 0, []
    while (further := max(behind, runner_up[root]) + 1) < height[root]:
        turned.append(tallest[root])
        root, behind = edges[tallest[root]][1], further
    if not turned:
        return span, height[root]
    path = [(edges[number][1], edges[number][0], edges[number][2]) for number in reversed(turned)]
    rest = [edge for number, edge in enumerate(edges) if number not in turned]
    return Span(*np.array(path + rest).T), max(behind, height[root])
