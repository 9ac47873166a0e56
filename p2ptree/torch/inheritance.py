"""Keeps a forked child, such as a DataLoader worker, away from its parent's Gloo."""

import ctypes
import os
import stat
from contextlib import suppress
from functools import partial
from typing import Any

from p2ptree.runtime import on_fork

Socket = tuple[int, int]  # its descriptor, and the inode that tells it from a later one of that number


def open_sockets() -> set[Socket]:
    sockets = set()
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            if stat.S_ISSOCK((status := os.fstat(descriptor)).st_mode):
                sockets.add((descriptor, status.st_ino))
    return sockets


def withhold(backend: Any, sockets_before: set[Socket]) -> None:
    """Gloo does not show its sockets, so they are taken to be those that were opened while it started."""
    on_fork(backend, partial(_disinherit, open_sockets() - sockets_before))


def _disinherit(connections: set[Socket], backend: Any) -> None:
    # Its destructor would wait for threads that are not there.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(backend))
    with open(os.devnull, "rb", buffering=0) as nothing:
        # An open connection would make a dead parent look alive. The number stays taken.
        for descriptor, _ in connections & open_sockets():
            os.dup2(nothing.fileno(), descriptor, inheritable=False)
