"""A plan is a forest of trees, as an immutable value, with the checks that need no machine."""

import math
from collections.abc import Mapping
from typing import Any, Literal, get_args

import msgspec
from msgspec.structs import replace

from p2ptree.errors import InputError
from p2ptree.planning.trees import CHECK_TOLERANCE, Flaw, Tree, check_tree

Collective = Literal["all_reduce", "reduce_scatter", "all_gather"]
COLLECTIVES: tuple[Collective, ...] = get_args(Collective)

FORMAT = "p2ptree-plan"
# Version 1 holds only allreduces. Its readers ignore unknown keys, so a new key alone would not stop them.
VERSIONS = (1, 2)
SAVE_ONE = "save one with `p2ptree plan --json`"

MAX_DEVICES = 256
MAX_TREES = 4 * MAX_DEVICES
# CUDA's limit on a GPU's peer connections. An NVSwitch lifts it.
MAX_PEERS = 8
ONE_SHOT_MAX_DEVICES = 16
# What one device sends to another: an allreduce's whole array, or one part of a sharded one.
ONE_SHOT_MAX_NBYTES = 256 * 1024


class Price(msgspec.Struct, frozen=True):
    """What it costs, in the proof of a plan's bound, to cross the wire between two nodes.

    An allreduce's price is for both directions, and a sharded plan's for that from wire[0] to wire[1].
    """

    wire: tuple[str, str]
    price: float


class Plan(msgspec.Struct, frozen=True):
    """How a collective runs on `devices`, which are topology indices in the order that the user gave.

    `peers` lists the pairs (a < b) that may use peer access. A `one_shot` plan is one star: every device
    sends its input to every other, through the host unless the pair is in `peers`, and all add in the
    star's order. Both bandwidths are modelled; they are 0 for one device, and where a saved plan leaves
    them out. `prices` proves that no forest on `peers` exceeds `bound_bytes_per_s`.

    A reduce-scatter or an all-gather is sharded: each device owns one of n parts of the array, which the
    trees rooted at it share. Data flows towards the root in the first and away from it in the second. Shares
    and bandwidths count the whole array, and a `one_shot` plan is a star on each device.
    """

    algorithm: str
    devices: tuple[int, ...]
    trees: tuple[Tree, ...]
    one_shot: bool = False
    peers: tuple[tuple[int, int], ...] = ()
    hybrid: bool = False
    algbw_bytes_per_s: float = 0.0
    bound_bytes_per_s: float = 0.0
    prices: tuple[Price, ...] = ()
    collective: Collective = "all_reduce"

    def to_dict(self) -> dict[str, Any]:
        """The plan as JSON values, which `from_dict` reads back."""
        fields = msgspec.json.decode(msgspec.json.encode(self))
        collective = fields.pop("collective")
        header = {"version": 2, "collective": collective} if is_sharded(self) else {"version": 1}
        return {"format": FORMAT, **header, **fields}

    @staticmethod
    def from_dict(document: Mapping[str, Any]) -> "Plan":
        """Reads what `to_dict` wrote, ignoring unknown keys. Raises InputError if it is damaged."""
        found = document.get("format") if isinstance(document, Mapping) else None
        if found != FORMAT:
            raise InputError(f"this is not a plan: its format is {found!r:.60}, not {FORMAT!r}; {SAVE_ONE}")
        _check_version(document)
        try:
            plan = msgspec.convert(document, Plan)
        except msgspec.ValidationError as error:
            raise InputError(f"the plan is damaged: {error}; {SAVE_ONE}") from None
        if len(plan.trees) > MAX_TREES:
            raise InputError(f"the plan has {len(plan.trees)} trees and the limit is {MAX_TREES}; use fewer")
        if "peers" not in document:
            ends = (
                (edge.parent, edge.child) for tree in plan.trees for edge in tree.edges if edge.via != "host"
            )
            plan = replace(plan, peers=tuple(sorted({(min(pair), max(pair)) for pair in ends})))
        if "prices" not in document and plan.algorithm == "forest":
            # A forest's bound is a claim to be the best possible, which is not kept without its proof.
            plan = replace(plan, bound_bytes_per_s=0.0)
        check_structure(plan)
        return plan


class Rung(msgspec.Struct, frozen=True):
    """The plan for messages above the rung before, up to and including `max_nbytes` (None: no limit)."""

    max_nbytes: int | None
    plan: Plan


def is_sharded(plan: Plan) -> bool:
    return plan.collective != "all_reduce"


def part_count(plan: Plan) -> int:
    """How many equal parts the array has, each with trees of its own."""
    return len(plan.devices) if is_sharded(plan) else 1


def known_collective(name: object) -> Collective:
    for collective in COLLECTIVES:
        if isinstance(name, str) and name == collective:
            return collective
    raise InputError(f"unknown collective {name!r:.60}; choose one of {', '.join(COLLECTIVES)}")


def _check_version(document: Mapping[str, Any]) -> None:
    version, collective = document.get("version"), document.get("collective")
    if version not in VERSIONS:
        raise InputError(
            f"the plan has version {version!r:.60} and this p2ptree reads versions 1 and 2; "
            "upgrade p2ptree or plan again"
        )
    if version == 1 and "collective" in document:
        raise InputError(
            f"the plan has version 1, which is always an allreduce, and the collective {collective!r:.60}; "
            'give it version 2, or remove "collective"'
        )
    if version == 2 and collective not in COLLECTIVES:
        found = (
            f"the unknown collective {collective!r:.60}" if "collective" in document else 'no "collective"'
        )
        raise InputError(f"the plan has version 2 and {found}; name one of {', '.join(COLLECTIVES)}")


def check_structure(plan: Plan) -> None:
    """Raises InputError unless every input reaches every device that needs it exactly once."""
    known_collective(plan.collective)
    try:
        _check_structure(plan)
    except Flaw as flaw:
        raise InputError(f"the plan is damaged: {flaw}; plan again") from None


def _check_structure(plan: Plan) -> None:
    devices = set(plan.devices)
    if not 1 <= len(plan.devices) <= MAX_DEVICES:
        raise Flaw(f"it has {len(plan.devices)} devices, not 1 to {MAX_DEVICES}")
    if len(devices) < len(plan.devices) or min(devices) < 0:
        raise Flaw(f"its devices {list(plan.devices)} include a repeated or negative one")
    peers = set(plan.peers)
    for a, b in plan.peers:
        if a >= b or a not in devices or b not in devices:
            raise Flaw(f"its peers {a} and {b} are not two of its devices, the lower first")
    if len(peers) < len(plan.peers):
        raise Flaw("it lists a pair of peers twice")
    for number, tree in enumerate(plan.trees):
        check_tree(tree, f"tree {number}", devices, peers, sums=plan.collective != "all_gather")
    _check_shares(plan)
    if plan.one_shot:
        stars = all(edge.parent == tree.root for tree in plan.trees for edge in tree.edges)
        if len(plan.trees) > part_count(plan) or not stars:
            shape = "one star on each device" if is_sharded(plan) else "a single star"
            raise Flaw(f"it is one-shot, but not {shape}")
        if len(devices) > ONE_SHOT_MAX_DEVICES:
            raise Flaw(f"it is one-shot on {len(devices)} devices, and the limit is {ONE_SHOT_MAX_DEVICES}")
    for figure in (plan.algbw_bytes_per_s, plan.bound_bytes_per_s, *(entry.price for entry in plan.prices)):
        if not 0 <= figure < math.inf:
            raise Flaw(f"it has {figure} for a bandwidth or a price")
    if 0 < plan.bound_bytes_per_s < plan.algbw_bytes_per_s * (1 - CHECK_TOLERANCE):
        raise Flaw(f"its {in_gb(plan.algbw_bytes_per_s)} exceed its bound of {in_gb(plan.bound_bytes_per_s)}")


def _check_shares(plan: Plan) -> None:
    if not is_sharded(plan):
        total = math.fsum(tree.share for tree in plan.trees)
        if abs(total - 1) > CHECK_TOLERANCE:
            raise Flaw(f"its trees' shares add up to {total:.7g}, not 1")
        return
    count = len(plan.devices)
    for device in plan.devices:
        total = math.fsum(tree.share for tree in plan.trees if tree.root == device)
        if abs(total * count - 1) > CHECK_TOLERANCE:
            raise Flaw(
                f"the shares of the trees rooted at device {device} add up to {total:.7g}, "
                f"not 1/{count} ({1 / count:.7g})"
            )


def in_gb(bytes_per_s: float) -> str:
    return f"{bytes_per_s / 1e9:.7g} GB/s"
