"""A small drawing of one tree, root on top, with its caption."""

from collections import defaultdict
from typing import NamedTuple

from p2ptree.planning import Edge, Plan, Tree
from p2ptree.report import explanation, words
from p2ptree.report.lettering import text_width
from p2ptree.report.wiring import MOST_GPUS_IN_FULL

NODE_HEIGHT = 17
_LEVEL = 30
_CAPTION_HEIGHT = 40
_MARGIN = 8
# A star with more leaves than this has them drawn as one.
_MOST_LEAVES_OF_A_STAR = 4


class Node(NamedTuple):
    x: float
    y: float
    width: float
    name: str


class Sketch(NamedTuple):
    title: str
    caption: str
    description: str  # for those who cannot see it
    width: float
    height: float
    nodes: list[Node]  # the root first
    branches: list[tuple[Node, Node, str]]  # with the route's name


def sketches(plan: Plan, most: int) -> list[Sketch]:
    """Of the plan's first trees."""
    if plan.algorithm == "pairing":
        return [_sketch(plan.trees[0], "Pairing", words.counted(len(explanation.rounds(plan)), "round"))]
    return [
        _sketch(tree, f"Tree {number}", f"{tree.share:.1%}".replace(".0%", "%"))
        for number, tree in enumerate(plan.trees[:most], 1)
    ]


def _sketch(tree: Tree, title: str, caption: str) -> Sketch:
    description = f"{title}, {caption}, root GPU {tree.root}: {explanation.edges_text(tree)}"
    if len(tree.edges) >= MOST_GPUS_IN_FULL:
        caption = f"{caption}, root {tree.root}"
        nodes, branches = [], []
    elif len(tree.edges) > _MOST_LEAVES_OF_A_STAR and explanation.is_star(tree):
        others = f"{len(tree.edges)} others"
        nodes = [
            Node(0, 0, _node_width(str(tree.root)), str(tree.root)),
            Node(0, _LEVEL, _node_width(others), others),
        ]
        branches = [(nodes[0], nodes[1], str(tree.edges[0].via))]
    else:
        placed = _placed(tree)
        nodes = [placed[tree.root], *(placed[edge.child] for edge in tree.edges)]
        branches = [(placed[edge.parent], placed[edge.child], str(edge.via)) for edge in tree.edges]
    left = min((node.x - node.width / 2 for node in nodes), default=0.0)
    right = max((node.x + node.width / 2 for node in nodes), default=0.0)
    width = max(right - left, text_width(title, 12, bold=True), text_width(caption, 11)) + 2 * _MARGIN
    moved = {
        node: node._replace(
            x=node.x + (width - left - right) / 2, y=node.y + _CAPTION_HEIGHT + NODE_HEIGHT / 2
        )
        for node in nodes
    }
    height = max((node.y + NODE_HEIGHT / 2 + _MARGIN for node in moved.values()), default=_CAPTION_HEIGHT)
    joined = [(moved[parent], moved[child], via) for parent, child, via in branches]
    return Sketch(title, caption, description, width, height, list(moved.values()), joined)


def _placed(tree: Tree) -> dict[int, Node]:
    """Leaves side by side, and each parent over the middle of its children."""
    under: dict[int, list[Edge]] = defaultdict(list)
    for edge in sorted(tree.edges, key=lambda edge: edge.child):
        under[edge.parent].append(edge)
    width = max(_node_width(str(device)) for device in (tree.root, *(edge.child for edge in tree.edges)))
    placed: dict[int, Node] = {}

    def place(device: int, depth: int) -> float:
        children = [place(edge.child, depth + 1) for edge in under[device]]
        leaves_so_far = sum(not under[other] for other in placed)
        x = (children[0] + children[-1]) / 2 if children else leaves_so_far * (width + 3)
        placed[device] = Node(x, depth * _LEVEL, width, str(device))
        return x

    place(tree.root, 0)
    return placed


def _node_width(name: str) -> float:
    return max(NODE_HEIGHT, text_width(name, 11) + 6)
