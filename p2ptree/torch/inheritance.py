"""Keeps a forked child, such as a DataLoader worker, away from its parent's Gloo."""

import ctypes
import os
import stat
import weakref
from contextlib import suppress
from typing import Any

Socket = tuple[int, int]  # its descriptor, and the inode that tells it from a later one of that number

_connections: "weakref.WeakKeyDictionary[Any, set[Socket]]" = weakref.WeakKeyDictionary()


def open_sockets() -> set[Socket]:
    sockets = set()
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            if stat.S_ISSOCK((status := os.fstat(descriptor)).st_mode):
                sockets.add((descriptor, status.st_ino))
    return sockets


def withhold(backend: Any, sockets_before: set[Socket]) -> None:
    """Gloo does not show its sockets, so they are taken to be those that were opened while it started."""
    _connections[backend] = open_sockets() - sockets_before


def _disinherit() -> None:
    if not _connections:
        return
    sockets = open_sockets()
    with open(os.devnull, "rb", buffering=0) as nothing:
        for backend, connections in list(_connections.items()):
            # Its destructor would wait for threads that are not there.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(backend))
            # An open connection would make a dead parent look alive. The number stays taken.
            for descriptor, _ in connections & sockets:
                os.dup2(nothing.fileno(), descriptor, inheritable=False)


os.register_at_fork(after_in_child=_disinherit)
