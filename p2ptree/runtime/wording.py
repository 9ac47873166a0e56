"""Ranks, calls and plans in plain words, for errors and the log."""

from collections import Counter
from collections.abc import Iterable, Sequence

from p2ptree.planning import Rung
from p2ptree.runtime.tables import (
    ALL_REDUCE,
    BARRIER,
    HOST_CALL,
    INVALID,
    ITEM_BYTES,
    OPS,
    REDUCE,
    TYPE_NAMES,
    Post,
)

# An allreduce has no root, so that field tells our own exchanges from a user's call of the same size.
USER, OPENING, EMPTY, AVERAGE, HANDED_ON = range(5)
_PURPOSES = {
    OPENING: "its opening",
    EMPTY: "empty",
    AVERAGE: "average",
    HANDED_ON: "several tensors, or a type or op for Gloo or NCCL",
}


def ranks_named(ranks: Iterable[int]) -> str:
    *others, last = sorted(ranks)
    return f"ranks {', '.join(map(str, others))} and {last}" if others else f"rank {last}"


def call_named(post: Post, note: str) -> str:
    if post.collective == INVALID:
        return f"a bad argument ({note})"
    if post.collective == BARRIER:
        return "barrier"
    if post.root != USER and post.collective in (ALL_REDUCE, HOST_CALL):
        return _PURPOSES[post.root]
    if post.collective == HOST_CALL:
        return "an array in host memory"
    array = f"{post.nbytes // ITEM_BYTES[post.type]} {TYPE_NAMES[post.type]}"
    if post.collective == ALL_REDUCE:
        return f"all_reduce({array}, op={OPS[post.op]})"
    if post.collective == REDUCE:
        return f"reduce({array}, op={OPS[post.op]}, root={post.root})"
    return f"broadcast({array}, root={post.root})"


def ladder_named(ladder: Sequence[Rung]) -> str:
    steps = []
    for rung in ladder:
        plan = rung.plan
        routes = Counter(edge.via for tree in plan.trees for edge in tree.edges)
        edges = ", ".join(f"{count} {via}" for via, count in sorted(routes.items())) or "none"
        size = f"up to {rung.max_nbytes} bytes" if rung.max_nbytes is not None else "any size beyond"
        steps.append(f"{size}: {plan.algorithm} (trees: {len(plan.trees)}; edges: {edges})")
    return "; ".join(steps)
