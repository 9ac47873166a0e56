"""Closes what its owner never closed, when the owner is collected or the process ends."""

import atexit
import os
import sys
import weakref
from typing import Protocol

from p2ptree import _native
from p2ptree.errors import Error
from p2ptree.runtime.membership.forking import on_fork


class Resource(Protocol):
    @property
    def uses_gpus(self) -> bool: ...

    def close(self, abandon: bool) -> None:
        """With `abandon`, calls that are still running are given up rather than awaited."""


class Running(Protocol):
    def abandon(self) -> None: ...


running: "weakref.WeakSet[Running]" = weakref.WeakSet()  # engines whose calls outlast the caller
_open: dict[Resource, None] = {}
_orphans: list[Resource] = []


def keep(owner: object, resource: Resource) -> None:
    close_orphans()
    _open[resource] = None
    weakref.finalize(owner, _orphan, resource).atexit = False
    # A forked multiprocessing child ends with os._exit, which runs only that module's own handlers.
    if (multiprocessing := sys.modules.get("multiprocessing")) and multiprocessing.parent_process():
        from multiprocessing.util import Finalize

        Finalize(None, _end_child, exitpriority=-1)


def release(resource: Resource, abandon: bool) -> None:
    if resource in _open:
        _open.pop(resource, None)
        resource.close(abandon)


def _orphan(resource: Resource) -> None:
    # The collector can run between two launches of one call, where freeing GPU memory would deadlock.
    if not resource.uses_gpus:
        _close_unasked(resource)
    elif resource in _open:
        _orphans.append(resource)


def close_orphans() -> None:
    while _orphans:
        _close_unasked(_orphans.pop())


def _close_unasked(resource: Resource) -> None:
    if not _close_loudly(resource, abandon=False):
        _native.fail_at_exit()


def _close_loudly(resource: Resource, abandon: bool) -> bool:
    try:
        release(resource, abandon)
    except Error as error:
        print(f"p2ptree: a call failed and nobody was told: {type(error).__name__}: {error}", file=sys.stderr)
        return False
    return True


def _close_all() -> bool:
    crashing = hasattr(sys, "last_value")
    # All first, since freeing one engine's memory can wait for another's kernel.
    for engine in list(running) if crashing else ():
        engine.abandon()
    failures = [resource for resource in reversed(list(_open)) if not _close_loudly(resource, crashing)]
    return not failures


@atexit.register
def _end() -> None:
    if not _close_all():
        _native.fail_at_exit()


def _end_child() -> None:
    if not _close_all():
        sys.stdout.flush()
        os._exit(1)


def _forget_parents(_: object) -> None:
    running.clear()
    _open.clear()
    _orphans.clear()


on_fork(sys.modules[__name__], _forget_parents)
