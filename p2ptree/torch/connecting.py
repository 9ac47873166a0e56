"""Starts Gloo in a way that Ctrl-C, a rank's death and another rank's failure can all end."""

import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import Store

from p2ptree.runtime import Failure, doze, wait_until
from p2ptree.torch import inheritance

Gather = Callable[[str], list[str]]  # gives every rank's report

_BUSY, _DONE = "busy", "done"  # any other report is an error
_LONGEST_REPORT = 300
_SHORTEST_ROUND_S, _LONGEST_ROUND_S, _LONGEST_START_S = 0.02, 0.5, 1.5
_ProcessGroupGloo: Any = dist.ProcessGroupGloo


class GlooBackend(_ProcessGroupGloo):  # type: ignore[misc]
    store: Store  # C++ does not keep it alive
    on_new_timeout: Callable[[timedelta], object] | None = None

    def _set_default_timeout(self, timeout: timedelta) -> None:
        """Before 2.14, torch tells only a group's registered backends of a new timeout."""
        super()._set_default_timeout(timeout)
        if self.on_new_timeout:
            self.on_new_timeout(timeout)


def connect(
    store: Store, members: Sequence[int], rank: int, numbers: Sequence[int], timeout_s: float, gather: Gather
) -> Any:
    """All of a group's ranks call this. The `members` get a GlooBackend, and the rest None."""
    attempt = _Attempt(store, members.index(rank), len(members), timeout_s) if rank in members else None

    def all_are_done() -> bool:
        reports = dict(zip(numbers, gather(attempt.report() if attempt else _DONE), strict=True))
        if failed := [number for number, report in reports.items() if report not in (_BUSY, _DONE)]:
            problem = (
                f"it could not start Gloo ({reports[failed[0]]}); "
                "set GLOO_SOCKET_IFNAME to a network interface that the other ranks reach"
            )
            raise Failure("failed", failed, problem).error()
        return _BUSY not in reports.values()

    try:
        wait_until(all_are_done)
    except BaseException:
        if attempt:
            attempt.cancel()
        raise
    return attempt.backend if attempt else None


class _Attempt:
    """Gloo's constructor waits for all ranks and hears no signal, so it runs in a thread."""

    def __init__(self, store: Store, rank: int, size: int, timeout_s: float) -> None:
        self.backend: Any = None
        self._store, self._outcome = _PolledStore(store, timeout_s), _BUSY
        self._timeout_s, self._started = timeout_s, time.monotonic()
        self._thread = threading.Thread(
            target=self._construct, args=[rank, size], name="p2ptree-gloo-start", daemon=True
        )
        self._thread.start()

    def _construct(self, rank: int, size: int) -> None:
        try:
            sockets = inheritance.open_sockets()
            backend = GlooBackend(self._store, rank, size, timedelta(seconds=self._timeout_s))
        except Exception as error:
            self._outcome = repr(error)[:_LONGEST_REPORT]
        else:
            backend.store = self._store
            inheritance.withhold(backend, sockets)
            self.backend, self._outcome = backend, _DONE
        self._store.has_spoken.set()

    def report(self) -> str:
        # Were another rank to give up before it saw this one's address, this one would wait for it in vain.
        self._store.has_spoken.wait(_LONGEST_START_S)
        self._thread.join(min(_SHORTEST_ROUND_S + (time.monotonic() - self._started) / 2, _LONGEST_ROUND_S))
        if not self._thread.is_alive():
            return self._outcome
        is_overdue = time.monotonic() - self._started > self._timeout_s
        return f"no answer in {self._timeout_s:g} s" if is_overdue else _BUSY

    def cancel(self) -> None:
        """A wait for a connection, unlike one for a key, ends only at Gloo's timeout."""
        self._store.cancelled = True
        self._thread.join(_LONGEST_ROUND_S)
        self.backend = None


class _PolledStore(Store):
    """A TCPStore's own wait cannot be ended, and shuts every other thread out of the store meanwhile."""

    def __init__(self, store: Store, timeout_s: float) -> None:
        super().__init__()
        self._store, self._timeout_s = store, timeout_s
        self.cancelled, self.has_spoken = False, threading.Event()

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        wait_until(lambda: self.cancelled or self._store.check(keys), self._timeout_s, doze)
        if not self._store.check(keys):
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
