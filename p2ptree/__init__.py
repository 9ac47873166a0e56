"""Reads a multi-GPU machine's wiring, plans its best reduction trees and runs the collectives."""

from importlib import import_module
from typing import TYPE_CHECKING

from p2ptree.errors import Error, InputError, MismatchError, PeerError

if TYPE_CHECKING:
    from p2ptree import mpi as mpi
    from p2ptree import testing as testing
    from p2ptree import torch as torch
    from p2ptree.planning import Plan, load_plan, plan
    from p2ptree.runtime import Communicator, Reducer, all_reduce
    from p2ptree.topology import Topology, load, machine, parse
    from p2ptree.topology.probe import probe

__all__ = [
    "Communicator",
    "Error",
    "InputError",
    "MismatchError",
    "PeerError",
    "Plan",
    "Reducer",
    "Topology",
    "all_reduce",
    "load",
    "load_plan",
    "machine",
    "parse",
    "plan",
    "probe",
]

# Names load on first use, so that reading a topology never pays for the runtime.
_ADAPTERS = ("mpi", "testing", "torch")
_LAYERS = {
    "topology": ("Topology", "load", "machine", "parse"),
    "topology.probe": ("probe",),
    "planning": ("Plan", "load_plan", "plan"),
    "runtime": ("Communicator", "Reducer", "all_reduce"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _ADAPTERS:
            return import_module(f"p2ptree.{name}")
        for layer, names in _LAYERS.items():
            if name in names:
                globals()[name] = getattr(import_module(f"p2ptree.{layer}"), name)
                return globals()[name]
        raise AttributeError(f"module 'p2ptree' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, *_ADAPTERS]
