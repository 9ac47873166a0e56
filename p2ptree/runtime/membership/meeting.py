"""How ranks that have yet to join share typed records. A transport only moves bytes."""

import hashlib
import secrets
from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeVar

import msgspec

from p2ptree.errors import InputError, MismatchError
from p2ptree.runtime.calls.arguments import device_count
from p2ptree.runtime.membership.failure import Failure, ranks_named
from p2ptree.runtime.membership.machines import Machines, machine_id
from p2ptree.runtime.membership.waiting import wait_until

T = TypeVar("T")


class Transport(Protocol):
    """Takes one record from each rank to all, once. No method blocks for long."""

    numbers: Sequence[int]  # what errors call each rank

    def offer(self, data: bytes) -> None: ...

    def has_ended(self) -> bool: ...

    def rest(self, waited_s: float) -> None: ...

    def collected(self) -> Sequence[bytes | None]:
        """By rank, with None for one that has not come."""


class _Greeting(NamedTuple):
    """All have one length, which MPI needs."""

    machine: bytes
    nonce: bytes
    has_bad_argument: bool


def share(transport: Transport, record: T, record_type: type[T], timeout_s: float) -> list[T]:
    transport.offer(msgspec.msgpack.encode(record))
    wait_until(transport.has_ended, timeout_s, transport.rest)
    collected = transport.collected()
    if absent := [number for number, data in zip(transport.numbers, collected, strict=True) if data is None]:
        raise Failure("absent", absent, "", timeout_s).error()
    return [msgspec.msgpack.decode(data or b"", type=record_type) for data in collected]


def meet(transport: Transport, rank: int, timeout_s: float, problem: InputError | None = None) -> Machines:
    """Finds the job's machines, and gives it a new name. A `problem` is raised once the others have heard."""
    own = _Greeting(machine_id(), secrets.token_bytes(16), problem is not None)
    greetings = share(transport, own, _Greeting, timeout_s)
    by_number = zip(transport.numbers, greetings, strict=True)
    if culprits := [number for number, greeting in by_number if greeting.has_bad_argument]:
        raise problem or MismatchError(f"{ranks_named(culprits)} passed a bad device or timeout")
    name = hashlib.sha256(b"".join(greeting.nonce for greeting in greetings)).hexdigest()
    machines = Machines(name, [greeting.machine for greeting in greetings], rank, transport.numbers)
    device_count(max(map(len, machines.members)), "the number of ranks on one machine")
    return machines
