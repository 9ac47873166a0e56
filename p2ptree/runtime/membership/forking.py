"""The one fork handler. A child has none of its parent's threads, jobs or CUDA."""

import os
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
_cleanups: "weakref.WeakKeyDictionary[Any, Callable[[Any], object]]" = weakref.WeakKeyDictionary()


def on_fork(owner: T, cleanup: Callable[[T], object]) -> T:
    """While `owner` lives, each forked child begins with `cleanup(owner)`. Returns `owner`."""
    _cleanups[owner] = cleanup
    return owner


def _clean_up() -> None:
    for owner, cleanup in list(_cleanups.items()):
        cleanup(owner)


os.register_at_fork(after_in_child=_clean_up)
