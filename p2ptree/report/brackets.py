"""Routes the links among a row of nodes as brackets that never share a stretch of line."""

from collections.abc import Sequence
from typing import NamedTuple

PORT_SPACING = 14


class Bracket(NamedTuple):
    left: float
    right: float
    track: int  # from 1, counting away from the row
    label_x: float  # between two nodes, where no other bracket's leg passes


def route_brackets(centres: Sequence[float], links: Sequence[tuple[int, int]]) -> list[Bracket]:
    """A bracket for each link (i, j), where i < j are positions in `centres`."""
    ports = [_ports(node, centre, links) for node, centre in enumerate(centres)]
    placed: dict[tuple[int, int], Bracket] = {}
    for i, j in sorted(links, key=lambda link: (link[1] - link[0], link)):
        left, right = ports[i][j], ports[j][i]
        met = [other for other in placed.values() if other.left < right and left < other.right]
        # Passing outside the brackets that it encloses saves crossing their legs.
        track = 1 + max(
            (other.track for other in met if left < other.left and other.right < right), default=0
        )
        while any(other.track == track for other in met):
            track += 1
        gap = (i + j - 1) // 2
        before = max(ports[gap].values(), default=centres[gap])
        after = min(ports[gap + 1].values(), default=centres[gap + 1])
        placed[i, j] = Bracket(left, right, track, (before + after) / 2)
    return [placed[link] for link in links]


def _ports(node: int, centre: float, links: Sequence[tuple[int, int]]) -> dict[int, float]:
    """Where each neighbour's link meets the node. On either side, the nearest neighbour's is outermost."""
    neighbours = [i + j - node for i, j in links if node in (i, j)]
    neighbours.sort(key=lambda other: (other > node, -other))
    first = centre - PORT_SPACING * (len(neighbours) - 1) / 2
    return {other: first + PORT_SPACING * position for position, other in enumerate(neighbours)}
