"""A plan is a forest of reduction trees, as an immutable value, with the checks that need no machine."""

import math
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from p2ptree.errors import InputError
from p2ptree.planning.trees import CHECK_TOLERANCE, Flaw, Tree, check_tree

FORMAT = "p2ptree-plan"
VERSION = 1
SAVE_ONE = "save one with `p2ptree plan --json`"

MAX_DEVICES = 256
MAX_TREES = 4 * MAX_DEVICES
# CUDA's limit on a GPU's peer connections. An NVSwitch lifts it.
MAX_PEERS = 8
ONE_SHOT_MAX_DEVICES = 16
ONE_SHOT_MAX_NBYTES = 256 * 1024


class Price(msgspec.Struct, frozen=True):
    """What it costs, in the proof of a plan's bound, to cross the wire between two nodes."""

    wire: tuple[str, str]
    price: float


class Plan(msgspec.Struct, frozen=True):
    """How an allreduce runs on `devices`, which are topology indices in the order that the user gave.

    `peers` lists the pairs (a < b) that may use peer access. A `one_shot` plan is one star: every device
    sends its input to every other, through the host unless the pair is in `peers`, and all add in the
    star's order. Both bandwidths are modelled; they are 0 for one device, and where a saved plan leaves
    them out. `prices` proves that no forest on `peers` exceeds `bound_bytes_per_s`.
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

    def to_dict(self) -> dict[str, Any]:
        """The plan as JSON values, which `from_dict` reads back."""
        return {"format": FORMAT, "version": VERSION, **msgspec.json.decode(msgspec.json.encode(self))}

    @staticmethod
    def from_dict(document: Mapping[str, Any]) -> "Plan":
        """Reads what `to_dict` wrote, ignoring unknown keys. Raises InputError if it is damaged."""
        found = document.get("format") if isinstance(document, Mapping) else None
        if found != FORMAT:
            raise InputError(f"this is not a plan: its format is {found!r:.60}, not {FORMAT!r}; {SAVE_ONE}")
        if (version := document.get("version")) != VERSION:
            raise InputError(
                f"the plan has version {version!r:.60} and this p2ptree reads version {VERSION}; "
                "upgrade p2ptree or plan again"
            )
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


def check_structure(plan: Plan) -> None:
    """Raises InputError unless every device ends with every input exactly once."""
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
        check_tree(tree, f"tree {number}", devices, peers)
    total = math.fsum(tree.share for tree in plan.trees)
    if abs(total - 1) > CHECK_TOLERANCE:
        raise Flaw(f"its trees' shares add up to {total:.7g}, not 1")
    if plan.one_shot:
        star = plan.trees[0]
        if len(plan.trees) > 1 or any(edge.parent != star.root for edge in star.edges):
            raise Flaw("it is one-shot, but not a single star")
        if len(devices) > ONE_SHOT_MAX_DEVICES:
            raise Flaw(f"it is one-shot on {len(devices)} devices, and the limit is {ONE_SHOT_MAX_DEVICES}")
    for figure in (plan.algbw_bytes_per_s, plan.bound_bytes_per_s, *(entry.price for entry in plan.prices)):
        if not 0 <= figure < math.inf:
            raise Flaw(f"it has {figure} for a bandwidth or a price")
    if 0 < plan.bound_bytes_per_s < plan.algbw_bytes_per_s * (1 - CHECK_TOLERANCE):
        raise Flaw(f"its {in_gb(plan.algbw_bytes_per_s)} exceed its bound of {in_gb(plan.bound_bytes_per_s)}")


def in_gb(bytes_per_s: float) -> str:
    return f"{bytes_per_s / 1e9:.7g} GB/s"
