"""Brings the ranks of a job together, once, over a Unix socket that has no file.

Rank 0 listens on an abstract address that ends in a random number, so nobody can take it first. The
others find it in /proc/net/unix. Both ends check the other's user id before they say anything.
"""

import errno
import hashlib
import os
import secrets
import selectors
import socket
import struct
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Annotated, NamedTuple, TypeVar

import msgspec

from p2ptree.errors import Error, InputError, MismatchError, PeerError
from p2ptree.runtime.tables import MAX_DEVICES
from p2ptree.runtime.wording import ranks_named

PROTOCOL = 2  # of the messages here and of the tables in shared memory
MAX_MESSAGE_BYTES = 4096
_LINGER_S = 1.0  # how long rank 0 stays to tell latecomers of a failure
_LONGEST_PAUSE_S = 0.05
_SEND_TRIES = 200

Ranks = Annotated[
    list[Annotated[int, msgspec.Meta(ge=0, lt=MAX_DEVICES)]], msgspec.Meta(max_length=MAX_DEVICES)
]


class Hello(msgspec.Struct, tag=True):
    """Comes with the far end of the rank's lifeline."""

    rank: int
    size: int
    has_gpu: bool
    protocol: int = PROTOCOL


class Waiting(msgspec.Struct, tag=True):
    missing: Ranks


class Welcome(msgspec.Struct, tag=True):
    """Comes with the job's memory and every rank's lifeline."""


class Failure(msgspec.Struct, tag=True):
    """With no ranks to blame, it is a disagreement."""

    text: str
    ranks: Ranks

    def error(self) -> Error:
        return PeerError(self.text, self.ranks) if self.ranks else MismatchError(self.text)


Message = Hello | Waiting | Welcome | Failure
_Closable = TypeVar("_Closable", socket.socket, IO[bytes])


class Meeting(NamedTuple):
    memory: IO[bytes]
    lifelines: list[socket.socket]  # each reads as closed once its rank has gone


_private: "weakref.WeakSet[socket.socket | IO[bytes]]" = weakref.WeakSet()


def private(descriptor: _Closable) -> _Closable:
    """Keeps a descriptor from forked children, in whom it would make a dead rank look alive."""
    _private.add(descriptor)
    return descriptor


def _close_in_child() -> None:
    for descriptor in list(_private):
        descriptor.close()


os.register_at_fork(after_in_child=_close_in_child)


def address_prefix(name: str, user: int) -> str:
    return f"p2ptree-{user}-{hashlib.sha256(name.encode(errors='surrogatepass')).hexdigest()[:32]}-"


def meet(name: str, hello: Hello, lifeline: socket.socket, timeout_s: float) -> Meeting:
    prefix = address_prefix(name, os.geteuid())
    call = _Call(name, prefix, hello, lifeline, timeout_s, time.monotonic() + timeout_s)
    return _Host(call).gather() if hello.rank == 0 else _join(call)


class _Call(NamedTuple):
    name: str
    prefix: str
    hello: Hello
    lifeline: socket.socket
    timeout_s: float
    deadline: float

    def absence(self, missing: list[int]) -> Failure:
        return Failure(
            f"{ranks_named(missing)} did not join the job {self.name[:200]!r} within {self.timeout_s:g} s. "
            f"All {self.hello.size} ranks must run on one machine, as one user, with the same job name",
            missing,
        )


def _death(rank: int) -> Failure:
    return Failure(f"rank {rank} died while the job was starting", [rank])


def _new_socket() -> socket.socket:
    opened = private(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
    opened.setblocking(False)
    return opened


def _is_ours(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    return bool(struct.unpack("iII", credentials)[1] == os.geteuid())


def _send(connection: socket.socket, message: Message, descriptors: Sequence[int] = ()) -> None:
    for _ in range(_SEND_TRIES):
        try:
            socket.send_fds(connection, [msgspec.json.encode(message)], descriptors)
        except OSError as error:
            if error.errno == errno.ETOOMANYREFS:  # until other ranks have taken the descriptors in flight
                time.sleep(_LONGEST_PAUSE_S)
                continue
        return  # a rank that has gone is noticed by reading


def _receive(connection: socket.socket, most_descriptors: int) -> tuple[Message | None, list[int]]:
    """The next message and its descriptors. None is the end, or something that is no message."""
    try:
        data, descriptors, _, _ = socket.recv_fds(connection, MAX_MESSAGE_BYTES, most_descriptors)
    except ConnectionError:
        return None, []
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    with suppress(msgspec.DecodeError):
        message: Message = msgspec.json.decode(data, type=Message)
        if len(descriptors) == (most_descriptors if isinstance(message, Hello | Welcome) else 0):
            return message, descriptors
    for descriptor in descriptors:
        os.close(descriptor)
    return None, []


def _hosts(prefix: str) -> Iterator[socket.socket]:
    """Connections to this user's listeners for the job."""
    listed = (line.split() for line in Path("/proc/net/unix").read_bytes().split(b"\n"))
    for address in {row[7] for row in listed if len(row) == 8 and row[7].startswith(f"@{prefix}".encode())}:
        with _new_socket() as connection:
            if connection.connect_ex(b"\0" + address[1:]) == 0 and _is_ours(connection):
                yield connection


def _join(call: _Call) -> Meeting:
    pause_s = 0.001
    while time.monotonic() < call.deadline:
        for connection in _hosts(call.prefix):
            with connection:
                if meeting := _await_welcome(call, connection):
                    return meeting
        time.sleep(pause_s)
        pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
    raise call.absence([0]).error()


def _await_welcome(call: _Call, connection: socket.socket) -> Meeting | None:
    """None if the listener hangs up without a word, as one that is left from a failed start does."""
    _send(connection, call.hello, [call.lifeline.fileno()])
    missing = None
    while True:
        connection.settimeout(max(call.deadline - time.monotonic(), 0.001))
        try:
            message, descriptors = _receive(connection, call.hello.size + 1)
        except TimeoutError:
            failure = call.absence(missing or [0])
            _send(connection, failure)
            raise failure.error() from None
        if isinstance(message, Welcome):
            lifelines = [private(socket.socket(fileno=descriptor)) for descriptor in descriptors[1:]]
            return Meeting(private(os.fdopen(descriptors[0], "r+b", buffering=0)), lifelines)
        if isinstance(message, Failure):
            raise message.error()
        if isinstance(message, Waiting):
            missing = message.missing
        elif missing is None:
            return None
        else:
            raise _death(0).error()


class _Host:
    """Rank 0's side."""

    def __init__(self, call: _Call) -> None:
        self._call = call
        self._connections: dict[socket.socket, int] = {}  # of the ranks that have joined
        self._lifelines = {0: call.lifeline}
        self._failure: Failure | None = None
        self._deadline = call.deadline

    @property
    def _missing(self) -> list[int]:
        return [rank for rank in range(self._call.hello.size) if rank not in self._lifelines]

    def gather(self) -> Meeting:
        call = self._call
        for _ in _hosts(call.prefix):
            raise InputError(
                f"another job named {call.name[:200]!r} is starting; give each job a name of its own"
            )
        with ExitStack() as self._opened, selectors.PollSelector() as self._selector:
            with _new_socket() as listener:
                listener.bind(f"\0{call.prefix}{secrets.token_hex(8)}")
                listener.listen(socket.SOMAXCONN)
                self._selector.register(listener, selectors.EVENT_READ)
                self._listen(listener)
            if self._missing and not self._failure:
                self._fail(call.absence(self._missing))
            if self._failure:
                raise self._failure.error()
            memory = private(os.fdopen(os.memfd_create("p2ptree"), "r+b", buffering=0))
            os.fchmod(memory.fileno(), 0o600)
            lifelines = [private(self._lifelines[rank].dup()) for rank in range(call.hello.size)]
            for connection in self._connections:
                _send(connection, Welcome(), [memory.fileno(), *(line.fileno() for line in lifelines)])
            return Meeting(memory, lifelines)

    def _listen(self, listener: socket.socket) -> None:
        while self._missing and (left_s := self._deadline - time.monotonic()) > 0:
            for key, _ in self._selector.select(min(left_s, 60)):
                if key.fileobj is listener:
                    connection = private(listener.accept()[0])
                    if not _is_ours(connection):
                        connection.close()
                        continue
                    self._opened.enter_context(connection).setblocking(False)
                    self._selector.register(connection, selectors.EVENT_READ, connection)
                elif not self._hear(key.data):
                    self._selector.unregister(key.data)
                    key.data.close()

    def _hear(self, connection: socket.socket) -> bool:
        """Handles one message, and says whether to keep the connection."""
        message, descriptors = _receive(connection, 1)
        if connection in self._connections:
            for descriptor in descriptors:
                os.close(descriptor)
            rank = self._connections.pop(connection)
            self._fail(message if isinstance(message, Failure) else _death(rank))
            return False
        if not isinstance(message, Hello):
            return False
        lifeline = self._opened.enter_context(private(socket.socket(fileno=descriptors[0])))
        if self._failure and message.rank in self._lifelines:
            return False  # it has been told, and is trying again
        if objection := self._objection(message):
            self._fail(Failure(objection, []))
        self._lifelines.setdefault(message.rank, lifeline)
        if self._failure:
            _send(connection, self._failure)
            return False
        self._connections[connection] = message.rank
        for joined in self._connections:
            _send(joined, Waiting(self._missing))
        return True

    def _objection(self, theirs: Hello) -> str | None:
        ours = self._call.hello
        if theirs.protocol != ours.protocol:
            return f"rank {theirs.rank} runs another version of p2ptree than rank 0; install the same in both"
        if theirs.size != ours.size or not 0 <= theirs.rank < ours.size:
            return f"rank {theirs.rank} passed size {theirs.size}, rank 0 passed {ours.size}; pass the same"
        if theirs.rank in self._lifelines:
            return (
                f"two processes claim rank {theirs.rank}; give each a rank, and each job a name, of its own"
            )
        if theirs.has_gpu != ours.has_gpu:
            with_gpu, without = (0, theirs.rank) if ours.has_gpu else (theirs.rank, 0)
            return f"rank {with_gpu} passed a device and rank {without} none; give every rank a GPU, or none"
        return None

    def _fail(self, failure: Failure) -> None:
        if self._failure:
            return
        self._failure = failure
        self._deadline = min(self._deadline, time.monotonic() + _LINGER_S)
        for connection in self._connections:
            _send(connection, failure)
