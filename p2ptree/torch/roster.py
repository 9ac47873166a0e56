"""How a group's ranks find each other through its store."""

import hashlib
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import NamedTuple

import torch.distributed as dist
from torch._C._distributed_c10d import Store

from p2ptree.errors import PeerError
from p2ptree.runtime.cluster import Machines, machine_id
from p2ptree.runtime.cluster.machines import absence
from p2ptree.torch.connecting import Exchange, pauses

_NONCE_BYTES = 16
_PAUSES_S = (0.001, 0.05)  # the first and the longest


class Roster(NamedTuple):
    name: str  # random, and new each time
    machines: Machines


def meet(store: Store, rank: int, size: int, timeout_s: float) -> Roster:
    """A store can hold the keys of an earlier group, as after a restart, so nothing in it is believed until
    every rank has echoed a digest that covers this rank's new random number.
    """
    hellos, echoes = ([f"p2ptree/{kind}/{other}" for other in range(size)] for kind in ("hello", "echo"))
    deadline, pauses_s, name = time.monotonic() + timeout_s, pauses(*_PAUSES_S), ""
    with _using_store():
        store.set(hellos[rank], (secrets.token_bytes(_NONCE_BYTES) + machine_id()).hex())
        while True:
            if store.check(hellos):
                said = store.multi_get(hellos)
                if name != (name := hashlib.sha256(b"".join(said)).hexdigest()):
                    store.set(echoes[rank], name)
                if store.check(echoes) and set(store.multi_get(echoes)) == {name.encode()}:
                    return Roster(name, Machines([hello[2 * _NONCE_BYTES :] for hello in said], rank))
            if time.monotonic() > deadline and (missing := _missing(store, hellos, echoes, name)):
                raise absence(missing, timeout_s)
            time.sleep(next(pauses_s))


def exchange_through(store: Store, rank: int, size: int, timeout_s: float) -> Exchange:
    """For ranks that have nothing else yet. The store must be unused."""
    rounds = count()

    def exchange(report: Callable[[], str]) -> list[str]:
        number = next(rounds)
        keys = [f"{number}/{other}" for other in range(size)]
        with _using_store():
            store.set(keys[rank], report())
            deadline, pauses_s = time.monotonic() + timeout_s, pauses(*_PAUSES_S)
            while not store.check(keys):
                if time.monotonic() > deadline and (missing := _unset(store, keys)):
                    raise absence(missing, timeout_s)
                time.sleep(next(pauses_s))
            return [said.decode(errors="replace") for said in store.multi_get(keys)]

    return exchange


@contextmanager
def _using_store() -> Iterator[None]:
    try:
        yield
    except dist.DistError as error:
        raise PeerError(f"the group's store failed, as it does when its host has died: {error}") from error


def _unset(store: Store, keys: Sequence[str]) -> list[int]:
    return [rank for rank, key in enumerate(keys) if not store.check([key])]


def _missing(store: Store, hellos: Sequence[str], echoes: Sequence[str], name: str) -> list[int]:
    return _unset(store, hellos) or [
        rank for rank, key in enumerate(echoes) if not store.check([key]) or store.get(key) != name.encode()
    ]
