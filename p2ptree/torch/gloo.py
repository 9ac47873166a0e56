"""Gloo, with waits that Ctrl-C and a rank's death can end."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store

from p2ptree.errors import PeerError
from p2ptree.runtime.cluster.leaders import ALARM_TAG, Bytes, Transfer
from p2ptree.torch.worker import Worker

_LOOK_S = 0.02
_DYING_S = 0.2  # a dying rank's sockets close one by one, and Gloo's may be first
_FOR_EVER = timedelta(days=3650)
_UNUSED_TAG = 1 << 20


def connect(store: Store, rank: int, size: int, timeout_s: float, look_out: Callable[[], None]) -> Any:
    """A Gloo backend. Its constructor waits for all ranks and hears no signal, so it runs in a thread."""
    outcome: Future[Any] = Future()

    def construct() -> None:
        try:
            outcome.set_result(dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=timeout_s)))
        except Exception as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=construct, name="p2ptree-gloo-start", daemon=True)
    thread.start()
    deadline = time.monotonic() + timeout_s
    while not wait([outcome], _LOOK_S).done and time.monotonic() < deadline:
        look_out()
    try:
        backend = outcome.result(timeout=0)
    except Exception as error:
        time.sleep(_DYING_S)
        look_out()
        cause = str(error) or f"no answer in {timeout_s:g} s"
        raise PeerError(
            f"Gloo could not connect the ranks ({cause}): one has died, "
            "or GLOO_SOCKET_IFNAME must name the network interface"
        ) from error
    thread.join()
    return backend


class GlooNetwork:
    """Gloo tells of a message's end only to a thread that blocks on it, so such threads stand in between."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self._waiters: dict[tuple[int, str], Worker] = {}
        self._progress = threading.Event()

    def send(self, data: Bytes, machine: int, tag: int) -> Transfer:
        return self._start("send", data, machine, tag)

    def receive(self, data: Bytes, machine: int, tag: int) -> Transfer:
        return self._start("recv", data, machine, tag)

    def _start(self, direction: str, data: Bytes, machine: int, tag: int) -> Transfer:
        succeeded: list[bool] = []

        def ended() -> bool:
            if succeeded == [False]:
                raise ConnectionError
            return bool(succeeded)

        try:
            work = getattr(self._backend, direction)([torch.from_numpy(data)], machine, tag)
        except RuntimeError:
            succeeded.append(False)
            return ended
        # An alarm comes late or never, and must not hold up the data.
        line = (machine, direction if tag == ALARM_TAG else "data")
        if line not in self._waiters:
            self._waiters[line] = Worker("p2ptree-network")
        self._waiters[line].submit(partial(self._await, work, succeeded))
        return ended

    def _await(self, work: dist.Work, succeeded: list[bool]) -> None:
        try:
            succeeded.append(work.wait(_FOR_EVER))
        except RuntimeError:
            succeeded.append(False)
        self._progress.set()

    def pause(self, waited_s: float) -> None:
        self._progress.wait(_LOOK_S)
        self._progress.clear()

    def close(self) -> None:
        # Gloo has no abort, but a wait that times out closes every connection and so ends the other waits.
        for machine in {machine for machine, _ in self._waiters}:
            with suppress(RuntimeError):
                self._backend.recv([torch.empty(1, device="cpu")], machine, _UNUSED_TAG).wait(
                    timedelta(milliseconds=1)
                )
        for waiter in self._waiters.values():
            waiter.stop()
        self._backend = None
