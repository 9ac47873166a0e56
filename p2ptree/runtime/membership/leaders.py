"""A leader's line to the other machines: bounded waits, and word of failure in both directions."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Protocol

import msgspec
import numpy as np
from numpy.typing import NDArray

from p2ptree.runtime.membership.failure import MAX_MESSAGE_BYTES, Failure
from p2ptree.runtime.membership.machines import Machines
from p2ptree.runtime.membership.membership import Membership
from p2ptree.runtime.membership.waiting import grace_s, wait_until

ALARM_TAG = 0
_LOOK_S = 0.02

Bytes = NDArray[np.uint8]
Delivery = Callable[[], bool]  # says whether it has ended; raises ConnectionError if it never will


class Network(Protocol):
    """Messages in host memory between machines. Nothing blocks; those of one tag arrive in order."""

    def send(self, data: Bytes, machine: int, tag: int) -> Delivery: ...

    def receive(self, data: Bytes, machine: int, tag: int) -> Delivery: ...

    def rest(self, waited_s: float) -> None: ...

    def close(self) -> None: ...


class Alarm(msgspec.Struct, array_like=True):
    """The one message that a leader sends as it leaves."""

    failure: Failure
    passes: int = 0  # those that the sender finished, and that others can still finish
    certain: bool = True  # otherwise its timeout has run out, and it asks who is there

    def packed(self) -> Bytes:
        data = msgspec.msgpack.encode(Alarm(self.failure.shortened(), self.passes, self.certain))
        padded = bytearray(len(data).to_bytes(2) + data).ljust(MAX_MESSAGE_BYTES, b"\0")
        return np.frombuffer(padded, np.uint8)

    @staticmethod
    def unpacked(data: Bytes) -> "Alarm | None":
        raw = data.tobytes()
        with suppress(msgspec.DecodeError, UnicodeDecodeError):
            return msgspec.msgpack.decode(raw[2 : 2 + int.from_bytes(raw[:2])], type=Alarm)
        return None


class Leaders:
    """A pass is one trip of an array through the machines."""

    def __init__(self, network: Network, machines: Machines, membership: Membership) -> None:
        self.network, self._machines, self._membership = network, machines, membership
        self.passes = 0
        self._heard: dict[int, Alarm] = {}
        self._sent: list[Delivery] | None = None
        self._inboxes = {machine: np.zeros(MAX_MESSAGE_BYTES, np.uint8) for machine in machines.others}
        self._listening = {m: network.receive(inbox, m, ALARM_TAG) for m, inbox in self._inboxes.items()}

    def asked_who_is_late(self) -> bool:
        """Raises if another machine has left before the end of this pass."""
        self._listen()
        alarms = [alarm for alarm in self._heard.values() if alarm.passes <= self.passes]
        for alarm in alarms:
            if alarm.certain:
                raise self._membership.fail(alarm.failure)
        return bool(alarms)

    def wait(self, deliveries: Sequence[tuple[int, Delivery]], look_out: Callable[[], None]) -> None:
        """Each delivery comes with the machine at its far end."""
        next_look = time.monotonic() + _LOOK_S

        def is_over() -> bool:
            nonlocal deliveries, next_look
            deliveries = [(machine, has_ended) for machine, has_ended in deliveries if not has_ended()]
            if not deliveries or time.monotonic() < next_look:
                return not deliveries
            next_look = time.monotonic() + _LOOK_S
            look_out()
            return self.asked_who_is_late()

        with suppress(ConnectionError):
            wait_until(is_over, self._membership.timeout_s, self.network.rest)
        if deliveries:
            awaited = {self._machines.leader_numbers[machine] for machine, _ in deliveries}
            raise self._membership.fail(self._roll_call(awaited))

    def _roll_call(self, awaited: set[int]) -> Failure:
        """A silent machine may itself be waiting, for its own rank or a third machine, so all are asked."""
        timeout_s = self._membership.timeout_s
        self.tell(Failure("unreachable", sorted(awaited), "", timeout_s), certain=False)
        self._linger(lambda: self.asked_who_is_late() and not self._listening)
        suspects = {rank for alarm in self._heard.values() for rank in alarm.failure.ranks} | awaited
        silent = {self._machines.leader_numbers[machine] for machine in self._listening}
        late = sorted(silent & suspects or silent or suspects - awaited or awaited)
        shortest_s = min([timeout_s, *filter(None, (a.failure.seconds for a in self._heard.values()))])
        return Failure("unreachable", late, "", shortest_s)

    def tell(self, failure: Failure, certain: bool = True) -> None:
        """Only the first time counts."""
        if self._sent is None:
            data = Alarm(failure, self.passes, certain).packed()
            self._sent = [self.network.send(data, machine, ALARM_TAG) for machine in self._machines.others]

    def close(self, failure: Failure) -> None:
        """Hanging up can discard what is still on its way, so the others get a moment to leave too."""

        def all_have_left() -> bool:
            self._listen()
            return not self._listening and all(map(_is_over, self._sent or ()))

        try:
            self.tell(failure)
            self._linger(all_have_left)
        finally:
            self.network.close()

    def _linger(self, done: Callable[[], bool]) -> bool:
        return wait_until(done, grace_s(self._membership.timeout_s), self.network.rest)

    def _listen(self) -> None:
        for machine in [machine for machine, delivery in self._listening.items() if _is_over(delivery)]:
            del self._listening[machine]
            leader = self._machines.leader_numbers[machine]
            death = Failure("died", [leader], ", or the network to its machine failed")
            self._heard[machine] = Alarm.unpacked(self._inboxes[machine]) or Alarm(death)


def _is_over(delivery: Delivery) -> bool:
    try:
        return delivery()
    except ConnectionError:
        return True
