"""A leader's line to the other machines: bounded waits, and word of failure in both directions."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Annotated, Protocol

import msgspec
import numpy as np
from numpy.typing import NDArray

from p2ptree.runtime.cluster.machines import Machines
from p2ptree.runtime.wording import ranks_named

ALARM_TAG = 0
ALARM_BYTES = 4096
_LONGEST_REASON, _MOST_BLAMED = 500, 256  # so that an alarm fits
_LOOK_S = 0.02

Bytes = NDArray[np.uint8]
Transfer = Callable[[], bool]  # says whether it has ended; raises ConnectionError if it never will


class Network(Protocol):
    """Messages in host memory between machines. Nothing blocks; those of one tag arrive in order."""

    def send(self, data: Bytes, machine: int, tag: int) -> Transfer: ...

    def receive(self, data: Bytes, machine: int, tag: int) -> Transfer: ...

    def pause(self, waited_s: float) -> None:
        """Rests for some milliseconds at most, in a wait that has lasted `waited_s`."""

    def close(self) -> None: ...


class Alarm(msgspec.Struct, array_like=True):
    """The one message that a leader sends as it leaves. Ranks have the job's numbers."""

    reason: str
    blamed: list[Annotated[int, msgspec.Meta(ge=0)]]
    passes: int = 0  # those that the sender finished, and that others can still finish
    certain: bool = True  # otherwise it has only run out of patience, and asks who is there

    def packed(self) -> Bytes:
        short = Alarm(
            self.reason[:_LONGEST_REASON].encode(errors="replace").decode(),
            self.blamed[:_MOST_BLAMED],
            self.passes,
            self.certain,
        )
        data = msgspec.msgpack.encode(short)
        return np.frombuffer(bytearray((len(data).to_bytes(2) + data).ljust(ALARM_BYTES, b"\0")), np.uint8)

    @staticmethod
    def unpacked(data: Bytes) -> "Alarm | None":
        raw = data.tobytes()
        with suppress(msgspec.DecodeError, UnicodeDecodeError):
            return msgspec.msgpack.decode(raw[2 : 2 + int.from_bytes(raw[:2])], type=Alarm)
        return None


class Lost(Exception):
    """The job has failed on another machine."""

    def __init__(self, alarm: Alarm) -> None:
        self.alarm = alarm


def grace_s(timeout_s: float) -> float:
    """How long leaders wait for each other's last words."""
    return min(1.0, timeout_s / 2)


class Leaders:
    def __init__(self, network: Network, machines: Machines, timeout_s: float) -> None:
        self.network, self._machines, self._timeout_s = network, machines, timeout_s
        self.passes = 0
        self._heard: dict[int, Alarm] = {}
        self._sent: list[Transfer] | None = None
        self._inboxes = {machine: np.zeros(ALARM_BYTES, np.uint8) for machine in machines.others}
        self._listening = {m: network.receive(inbox, m, ALARM_TAG) for m, inbox in self._inboxes.items()}

    def asked_who_is_late(self) -> bool:
        """Raises Lost if another machine has left before the end of this pass."""
        self._listen()
        alarms = [alarm for alarm in self._heard.values() if alarm.passes <= self.passes]
        for alarm in alarms:
            if alarm.certain:
                raise Lost(alarm)
        return bool(alarms)

    def wait(self, transfers: Sequence[tuple[int, Transfer]], look_out: Callable[[], None]) -> None:
        """Each transfer comes with the machine at its far end."""
        started = looked = time.monotonic()
        with suppress(ConnectionError):
            while transfers := [(machine, ended) for machine, ended in transfers if not ended()]:
                now = time.monotonic()
                if now - looked > _LOOK_S:
                    looked = now
                    look_out()
                    if self.asked_who_is_late() or now - started > self._timeout_s:
                        break
                self.network.pause(now - started)
            else:
                return
        raise Lost(self._roll_call({self._machines.leaders[machine] for machine, _ in transfers}))

    def _roll_call(self, awaited: set[int]) -> Alarm:
        """A silent machine may itself be waiting, for its own rank or a third machine, so all are asked."""
        self.tell(Alarm("", sorted(awaited), certain=False))
        self._linger(lambda: not self.asked_who_is_late() or bool(self._listening))
        suspects = {rank for alarm in self._heard.values() for rank in alarm.blamed} | awaited
        silent = {self._machines.leaders[machine] for machine in self._listening}
        late = sorted(silent & suspects or silent or suspects - awaited or awaited)
        return Alarm(
            f"{ranks_named(late)} did not answer within {self._timeout_s:g} s: stopped, slow, or cut off "
            "from the network. Raise the timeout if such a delay is normal",
            late,
        )

    def tell(self, alarm: Alarm) -> None:
        """Only the first time counts."""
        if self._sent is None:
            data = msgspec.structs.replace(alarm, passes=self.passes).packed()
            self._sent = [self.network.send(data, machine, ALARM_TAG) for machine in self._machines.others]

    def close(self) -> None:
        """Hanging up can discard what is still on its way, so the others get a moment to leave too."""

        def anyone_left() -> bool:
            self._listen()
            return bool(self._listening) or not all(map(_is_over, self._sent or ()))

        rank = self._machines.rank
        try:
            self.tell(Alarm(f"rank {rank} closed its communicator", [rank]))
            self._linger(anyone_left)
        finally:
            self.network.close()

    def _linger(self, still: Callable[[], bool]) -> None:
        started = time.monotonic()
        while still() and (waited_s := time.monotonic() - started) < grace_s(self._timeout_s):
            self.network.pause(waited_s)

    def _listen(self) -> None:
        for machine in [machine for machine, transfer in self._listening.items() if _is_over(transfer)]:
            del self._listening[machine]
            leader = self._machines.leaders[machine]
            self._heard[machine] = Alarm.unpacked(self._inboxes[machine]) or Alarm(
                f"rank {leader} died, or the network to its machine failed", [leader]
            )


def _is_over(transfer: Transfer) -> bool:
    try:
        return transfer()
    except ConnectionError:
        return True
