"""Typed messages with descriptors, over Unix sockets that have no file."""

import errno
import os
import socket
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import msgspec

from p2ptree.errors import InputError
from p2ptree.runtime.membership.failure import MAX_MESSAGE_BYTES
from p2ptree.runtime.membership.forking import on_fork
from p2ptree.runtime.membership.waiting import doze, wait_until
from p2ptree.runtime.tables import MAX_DEVICES

_SEND_S = 10.0
_LIMITS = {
    errno.EMFILE: "open files (ulimit -n)",
    errno.ENFILE: "open files (fs.file-max)",
    errno.ETOOMANYREFS: "open files (ulimit -n)",
    errno.EFBIG: "file size (ulimit -f), which covers shared memory",
    errno.ENOMEM: "memory (ulimit -v) or on mappings (vm.max_map_count)",
}


@contextmanager
def naming_limits() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _LIMITS:
            raise
        raise InputError(f"this process has reached its limit on {_LIMITS[error.errno]}; raise it") from None


def private(opened: socket.socket) -> socket.socket:
    """Keeps a socket from children, in whom it would make a dead rank look alive."""
    opened.set_inheritable(False)
    opened.setblocking(False)
    return on_fork(opened, socket.socket.close)


def new_socket() -> socket.socket:
    return private(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))


def is_ours(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    return bool(struct.unpack("iII", credentials)[1] == os.geteuid())


def send(connection: socket.socket, message: object, descriptors: Sequence[int] = ()) -> None:
    """It is no error if the reader has gone: that is noticed by reading."""
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(descriptors)}i", *descriptors))]

    def sent() -> bool:
        try:
            connection.sendmsg([msgspec.msgpack.encode(message)], rights, socket.MSG_NOSIGNAL)
        except OSError as error:
            return error.errno != errno.ETOOMANYREFS  # which lasts until others take their descriptors
        return True

    if not wait_until(sent, _SEND_S, doze):
        raise OSError(errno.ETOOMANYREFS, "too many descriptors are in flight")


def receive(connection: socket.socket, message_type: Any, flags: int = 0) -> tuple[Any, list[int]]:
    """The waiting message and its descriptors. None is the end, or something that is no such message."""
    space = socket.CMSG_SPACE(struct.calcsize(f"{MAX_DEVICES}i"))
    flags |= socket.MSG_CMSG_CLOEXEC
    try:
        data, rights, result, _ = connection.recvmsg(MAX_MESSAGE_BYTES, space, flags)
    except ConnectionResetError:  # said once, ahead of the last words, if the writer left something unread
        data, rights, result, _ = connection.recvmsg(MAX_MESSAGE_BYTES, space, flags)
    descriptors = [number for _, _, packed in rights for (number,) in struct.iter_unpack("i", packed)]
    if not result & socket.MSG_CTRUNC:
        with suppress(msgspec.DecodeError, UnicodeDecodeError):
            return msgspec.msgpack.decode(data, type=message_type), descriptors
    for descriptor in descriptors:
        os.close(descriptor)
    if result & socket.MSG_CTRUNC:
        raise OSError(errno.EMFILE, "no room for the descriptors")
    return None, []
