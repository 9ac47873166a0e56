"""Starts Gloo in a way that Ctrl-C, a rank's death and another rank's failure can all end."""

import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import Store

from p2ptree.errors import PeerError
from p2ptree.runtime.wording import ranks_named
from p2ptree.torch import inheritance

# Gives every rank's report. Making one takes a moment, and an interruption there must reach the others.
Exchange = Callable[[Callable[[], str]], list[str]]

_BUSY, _DONE = "busy", "done"  # any other report is an error
_LONGEST_REPORT = 300
_LOOK_S, _LONGEST_ROUND_S, _LONGEST_START_S = 0.02, 0.5, 1.5

_stores: "weakref.WeakKeyDictionary[Any, Store]" = weakref.WeakKeyDictionary()  # C++ does not keep them


def connect(store: Store, members: Sequence[int], rank: int, timeout_s: float, exchange: Exchange) -> Any:
    """All of a group's ranks call this. The `members` get a Gloo backend, and the rest None."""
    attempt = _Attempt(store, members.index(rank), len(members), timeout_s) if rank in members else None
    try:
        while True:
            reports = exchange(attempt.report if attempt else lambda: _DONE)
            if failed := [other for other, report in enumerate(reports) if report not in (_BUSY, _DONE)]:
                raise PeerError(
                    f"{ranks_named(failed)} could not start Gloo ({reports[failed[0]]}); "
                    "set GLOO_SOCKET_IFNAME to a network interface that the other ranks reach",
                    failed,
                )
            if _BUSY not in reports:
                return attempt.backend if attempt else None
    except BaseException:
        if attempt:
            attempt.cancel()
        raise


def pauses(first_s: float, longest_s: float) -> Iterator[float]:
    while True:
        yield first_s
        first_s = min(1.5 * first_s, longest_s)


class _Attempt:
    """Gloo's constructor waits for all ranks and hears no signal, so it runs in a thread."""

    def __init__(self, store: Store, rank: int, size: int, timeout_s: float) -> None:
        self.backend: Any = None
        self._store, self._outcome = _PolledStore(store, timeout_s), _BUSY
        self._timeout_s, self._deadline = timeout_s, time.monotonic() + timeout_s
        self._rounds_s = pauses(_LOOK_S, _LONGEST_ROUND_S)
        self._thread = threading.Thread(
            target=self._construct, args=[rank, size], name="p2ptree-gloo-start", daemon=True
        )
        self._thread.start()

    def _construct(self, rank: int, size: int) -> None:
        try:
            sockets = inheritance.open_sockets()
            backend = dist.ProcessGroupGloo(self._store, rank, size, timedelta(seconds=self._timeout_s))
        except Exception as error:
            self._outcome = repr(error)[:_LONGEST_REPORT]
        else:
            _stores[backend] = self._store
            inheritance.withhold(backend, sockets)
            self.backend, self._outcome = backend, _DONE
        self._store.has_spoken.set()

    def report(self) -> str:
        # Were another rank to give up before it saw this one's address, this one would wait for it in vain.
        self._store.has_spoken.wait(_LONGEST_START_S)
        self._thread.join(next(self._rounds_s))
        if not self._thread.is_alive():
            return self._outcome
        return _BUSY if time.monotonic() < self._deadline else f"no answer in {self._timeout_s:g} s"

    def cancel(self) -> None:
        """A wait for a connection, unlike one for a key, ends only at Gloo's timeout."""
        self._store.cancelled.set()
        self._thread.join(_LONGEST_ROUND_S)
        self.backend = None


class _PolledStore(Store):
    """A TCPStore's own wait cannot be ended, and shuts every other thread out of the store meanwhile."""

    def __init__(self, store: Store, timeout_s: float) -> None:
        super().__init__()
        self._store, self._timeout_s = store, timeout_s
        self.cancelled, self.has_spoken = threading.Event(), threading.Event()

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        deadline, pauses_s = time.monotonic() + self._timeout_s, pauses(0.0005, _LOOK_S)
        while not self._store.check(keys):
            given_up = self.cancelled.wait(next(pauses_s)) or time.monotonic() > deadline
            if given_up and not self._store.check(keys):
                raise TimeoutError(f"no answer in {self._timeout_s:g} s")

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._store.get(key)

    def set(self, key: str, value: str) -> None:
        self._store.set(key, value)
        self.has_spoken.set()

    def add(self, key: str, value: int) -> int:
        return self._store.add(key, value)

    def check(self, keys: list[str]) -> bool:
        return self._store.check(keys)

    def clone(self) -> Store:
        return self
