"""A plan is a forest of reduction trees, as an immutable value."""

from collections.abc import Mapping
from typing import Any, Literal

import msgspec

Via = Literal["nvlink", "pcie", "host"]

FORMAT = "p2ptree-plan"
VERSION = 1

MAX_DEVICES = 256
# CUDA's limit on a GPU's peer connections. An NVSwitch lifts it.
MAX_PEERS = 8
ONE_SHOT_MAX_DEVICES = 16
ONE_SHOT_MAX_NBYTES = 256 * 1024


class Edge(msgspec.Struct, frozen=True, omit_defaults=True):
    """The child's partial sum travels up to the parent, and the result comes back the same way."""

    parent: int
    child: int
    via: Via
    round: int | None = None


class Tree(msgspec.Struct, frozen=True):
    """Sums `share` of the array. A device adds its own input, then its children in the order of `edges`."""

    root: int
    share: float
    edges: tuple[Edge, ...]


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
        """Reads and checks what `to_dict` wrote. Raises InputError if it is damaged."""
        from p2ptree.planning.saved import decode_plan

        return decode_plan(document)


class Rung(msgspec.Struct, frozen=True):
    """The plan for messages above the rung before, up to and including `max_nbytes` (None: no limit)."""

    max_nbytes: int | None
    plan: Plan
