"""Reads a saved plan."""

import os
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from p2ptree.errors import InputError
from p2ptree.planning.checker import check_plan
from p2ptree.planning.model import FORMAT, MAX_DEVICES, VERSION, Plan
from p2ptree.topology import Topology

# The largest plan that p2ptree makes, 2 x 256 trees of 255 edges, takes 15 MB when indented.
MAX_FILE_NBYTES = 32 * 1024 * 1024
MAX_TREES = 4 * MAX_DEVICES

_REMEDY = "save one with `p2ptree plan --json`"


def load_plan(path: str | os.PathLike[str], topology: Topology | None = None) -> Plan:
    """Reads and checks a plan saved by `p2ptree plan --json`. With a topology, it must fit that machine."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"path is a {type(path).__name__}; give the name of a file")
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_FILE_NBYTES + 1)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the plan {path}: {getattr(error, 'strerror', error)}") from None
    if len(content) > MAX_FILE_NBYTES:
        raise InputError(f"{path} is over {MAX_FILE_NBYTES >> 20} MiB, too large for a plan; {_REMEDY}")
    try:
        document = msgspec.json.decode(content.decode("utf-8-sig"))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not a plan: {error}; {_REMEDY}") from None
    try:
        plan = decode_plan(document)
        if topology is not None:
            check_plan(plan, topology)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return plan


def decode_plan(document: Mapping[str, Any]) -> Plan:
    """A checked plan from its JSON values. Unknown keys are ignored."""
    found = document.get("format") if isinstance(document, Mapping) else None
    if found != FORMAT:
        raise InputError(f"this is not a plan: its format is {found!r:.60}, not {FORMAT!r}; {_REMEDY}")
    if document.get("version") != VERSION:
        raise InputError(
            f"the plan has version {document.get('version')!r:.60} and this p2ptree reads version {VERSION}; "
            "upgrade p2ptree or plan again"
        )
    try:
        plan = msgspec.convert(document, Plan)
    except msgspec.ValidationError as error:
        raise InputError(f"the plan is damaged: {error}; {_REMEDY}") from None
    if len(plan.trees) > MAX_TREES:
        raise InputError(f"the plan has {len(plan.trees)} trees and the limit is {MAX_TREES}; use fewer")
    if "peers" not in document:
        ends = ((edge.parent, edge.child) for tree in plan.trees for edge in tree.edges if edge.via != "host")
        plan = replace(plan, peers=tuple(sorted({(min(pair), max(pair)) for pair in ends})))
    if "prices" not in document and plan.algorithm == "forest":
        # A forest's bound is a claim to be the best possible, which is not kept without its proof.
        plan = replace(plan, bound_bytes_per_s=0.0)
    check_plan(plan)
    return plan
