"""What each collective reads and writes, from the table in native/tables.h, and how messages name a call."""

import hashlib

from p2ptree._native import Call
from p2ptree.runtime.tables import (
    COLLECTIVES,
    ITEM_BYTES,
    MAX_NBYTES,
    ONLY_ROOT_GETS,
    ONLY_ROOT_GIVES,
    OPS,
    TYPE_NAMES,
)


def only_root_gives(collective: int) -> bool:
    return bool(ONLY_ROOT_GIVES >> collective & 1)


def only_root_gets(collective: int) -> bool:
    return bool(ONLY_ROOT_GETS >> collective & 1)


def gets(collective: int, rank: int, root: int) -> bool:
    return rank == root or not only_root_gets(collective)


def writes_in_place(collective: int, rank: int, root: int) -> bool:
    return gets(collective, rank, root) and not (rank == root and only_root_gives(collective))


def label_of(words: str) -> int:
    """What an agreement posts in place of its words."""
    digest = hashlib.blake2b(words.encode(errors="replace"), digest_size=8).digest()
    return int.from_bytes(digest) & MAX_NBYTES


def call_named(call: Call) -> str:
    details = [f"{call.nbytes // ITEM_BYTES[call.type]} {TYPE_NAMES[call.type]}"]
    if not only_root_gives(call.collective):
        details.append(f"op={OPS[call.op]}")
    if only_root_gives(call.collective) or only_root_gets(call.collective):
        details.append(f"root={call.root}")
    return f"{COLLECTIVES[call.collective]}({', '.join(details)})"
