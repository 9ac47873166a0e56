"""Gloo as the network between machines."""

import threading
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from p2ptree.runtime import ALARM_TAG, Bytes, Delivery
from p2ptree.torch.task_thread import TaskThread
from p2ptree.torch.work import FOR_EVER

_LOOK_S, _LAST_WAIT_S = 0.02, 0.2
_UNUSED_TAG = 1 << 20


class GlooNetwork:
    """Gloo tells of a message's end only to a thread that blocks on it, so such threads stand in between."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self._progress = threading.Event()
        self._others = [machine for machine in range(backend.size()) if machine != backend.rank()]
        # An alarm comes late or never, and must not hold up the data. All threads start now, since closing
        # sends alarms, and Python 3.12 lets no exit handler start one.
        self._data_waiters = {machine: TaskThread("p2ptree-network") for machine in self._others}
        self._alarm_listeners = {machine: TaskThread("p2ptree-network") for machine in self._others}
        self._alarm_sender = TaskThread("p2ptree-network")

    def send(self, data: Bytes, machine: int, tag: int) -> Delivery:
        waiter = self._alarm_sender if tag == ALARM_TAG else self._data_waiters[machine]
        return self._start(self._backend.send, data, machine, tag, waiter)

    def receive(self, data: Bytes, machine: int, tag: int) -> Delivery:
        waiters = self._alarm_listeners if tag == ALARM_TAG else self._data_waiters
        return self._start(self._backend.recv, data, machine, tag, waiters[machine])

    def _start(self, start: Any, data: Bytes, machine: int, tag: int, waiter: TaskThread) -> Delivery:
        succeeded: list[bool] = []

        def ended() -> bool:
            if succeeded == [False]:
                raise ConnectionError
            return bool(succeeded)

        try:
            work = start([torch.from_numpy(data)], machine, tag)
        except RuntimeError:
            succeeded.append(False)
            return ended
        waiter.submit(partial(self._await, work, succeeded))
        return ended

    def _await(self, work: dist.Work, succeeded: list[bool]) -> None:
        try:
            succeeded.append(work.wait(FOR_EVER))
        except RuntimeError:
            succeeded.append(False)
        self._progress.set()

    def rest(self, waited_s: float) -> None:
        self._progress.wait(_LOOK_S)
        self._progress.clear()

    def close(self) -> None:
        # Gloo has no abort, but a wait that times out closes every connection and so ends the other waits.
        for machine in self._others:
            with suppress(RuntimeError):
                never = self._backend.recv([torch.empty(1, device="cpu")], machine, _UNUSED_TAG)
                never.wait(timedelta(milliseconds=1))
        for waiter in (*self._data_waiters.values(), *self._alarm_listeners.values(), self._alarm_sender):
            waiter.stop(_LAST_WAIT_S)
        self._backend = None
