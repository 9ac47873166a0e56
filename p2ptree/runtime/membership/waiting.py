"""The one wait loop. Ctrl-C can end it, unlike the waits of CUDA, MPI, Gloo and torch's stores."""

import math
import os
import time
from collections.abc import Callable

Rest = Callable[[float], object]  # is told how long the wait has lasted, and returns within milliseconds


def nap(waited_s: float) -> None:
    """For a wait on a call, which it lengthens by a fiftieth at most."""
    if waited_s < 0.0005:
        os.sched_yield()
    else:
        time.sleep(min(waited_s / 50, 0.002))


def doze(waited_s: float) -> None:
    """For a wait in which each look is costly, as while ranks meet."""
    time.sleep(min(0.0005 + waited_s / 10, 0.05))


def wait_until(done: Callable[[], object], at_most_s: float = math.inf, rest: Rest = nap) -> bool:
    """Whether it was done in time. The last look comes after the deadline, however long we were stopped."""
    started, waited_s = time.monotonic(), 0.0
    while not done():
        if waited_s > at_most_s:
            return False
        rest(waited_s)
        waited_s = time.monotonic() - started
    return True


def grace_s(timeout_s: float) -> float:
    """How long ranks wait for each other's last words."""
    return min(1.0, timeout_s / 2)
