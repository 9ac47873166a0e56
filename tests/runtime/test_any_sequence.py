"""Random histories of a job, with one rule: the right result or a p2ptree error, in time.

A history is drawn from its seed, so every rank knows it. `SEEDS=1000 pytest` tries more.
"""

import multiprocessing
import os
import random
import signal
import threading
import time
from collections import Counter
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import numpy as np
import pytest
from ranks import run_ranks

import p2ptree

FORKED = multiprocessing.get_context("fork")
SEEDS = int(os.environ.get("SEEDS", 8))
OPENINGS, STEPS = 6, 10
TIMEOUT_S = 0.25
HARMLESS = ("none", "none", "none", "late", "paused", "other count", "other call", "bad argument")
FATAL = ("too late", "stopped", "ctrl-c", "ctrl-c", "handler's call", "closes")

WITH_PARTS = ("reduce_scatter", "all_gather")


class Step(NamedTuple):
    number: int
    collective: str
    count: int
    root: int
    kinds: list[str]  # of each rank's array
    trouble: str
    culprit: int
    moment: float  # how far into the call a signal comes, from 0 to 1


def draw(choices, number, size, troubles):
    kinds = ["private", "shared", "shared", "strided", "out"]
    kinds = choices.choices(kinds, k=size) if choices.random() < 0.3 else [choices.choice(kinds)] * size
    trouble = choices.choice(troubles)
    counts = (300_001, 2_000_003) if trouble in ("paused", "stopped") else (1, 500, 9001, 300_001)
    collective = choices.choice(["all_reduce", "all_reduce", "reduce", "broadcast", *WITH_PARTS])
    root, culprit = choices.randrange(size), choices.randrange(size)
    count = choices.choice(counts)
    count += -count % size if collective in WITH_PARTS else 0
    return Step(number, collective, count, root, kinds, trouble, culprit, choices.random())


def values(step, rank):
    """They differ from step to step, so that what is left of another call cannot pass."""
    return np.resize(np.arange(1009) * (rank + 1) + 7 * step.number, step.count).astype(np.float32)


def expected(step, rank, size):
    if step.collective == "broadcast":
        return values(step, step.root)
    inputs = np.array([values(step, other) for other in range(size)])
    if step.collective == "all_gather":
        return inputs.reshape(size, size, -1)[range(size), range(size)].ravel()
    if step.collective == "reduce_scatter":
        np.split(inputs[rank], size)[rank][:] = np.split(inputs.sum(axis=0), size)[rank]
        return inputs[rank]
    return inputs.sum(axis=0) if step.collective == "all_reduce" or rank == step.root else inputs[rank]


@contextmanager
def signalled(number, after_s, continue_after_s=0.0):
    """Another process sends it, so that it can land in the middle of a sum."""
    target, (reader, writer) = os.getpid(), os.pipe()
    if not (sender := os.fork()):
        os.read(reader, 1)
        time.sleep(after_s)
        os.kill(target, number)
        time.sleep(continue_after_s)
        os.kill(target, signal.SIGCONT)
        os._exit(0)
    try:
        os.write(writer, b"!")
        yield
    finally:
        os.close(reader)
        os.close(writer)
        os.waitpid(sender, 0)


def make_call(comm, step, array, out):
    collective, trouble = step.collective, step.trouble if comm.rank == step.culprit else "none"
    options = {"root": step.root} if collective in ("reduce", "broadcast") else {}
    in_place = out is array
    if trouble == "other count":
        fewer = comm.size if collective in WITH_PARTS else 1
        array, out = array[fewer:], out[fewer:]
    if collective == "all_gather":
        array = np.split(array, comm.size)[comm.rank]
    if collective == "reduce_scatter":
        out = np.split(out, comm.size)[comm.rank]
    if collective in WITH_PARTS or not in_place:
        options["out"] = out
    if trouble == "other call":
        return comm.barrier()
    if trouble == "bad argument":
        array = array[:9].astype(object)
    elif trouble == "closes":
        comm.close()
    time.sleep({"late": TIMEOUT_S / 20, "too late": TIMEOUT_S * (0.8 + step.moment)}.get(trouble, 0))
    after_s = step.moment * step.count * 1e-9
    interference = {
        "paused": (signal.SIGSTOP, after_s, TIMEOUT_S / 20),
        "stopped": (signal.SIGSTOP, after_s, TIMEOUT_S * 1.5),
        "ctrl-c": (signal.SIGINT, after_s),
        "handler's call": (signal.SIGUSR1, after_s),
    }.get(trouble)
    with signalled(*interference) if interference else nullcontext():
        return getattr(comm, collective)(array, **options)


def take_step(comm, step, shared, retired):
    """Returns what came of it. Arrays that a failed call used go to `retired`, filled with -1."""
    rank, kind = comm.rank, step.kinds[comm.rank]
    if kind == "shared":
        array = shared[: step.count]
    else:
        array = np.empty((step.count, 1 + (kind == "strided")), np.float32)[:, 0]
    array[:] = values(step, rank)
    out = array.copy() if kind == "out" and step.collective != "broadcast" else array
    try:
        make_call(comm, step, array, out)
    except (p2ptree.Error, KeyboardInterrupt) as error:
        if step.trouble in HARMLESS and isinstance(error, p2ptree.MismatchError | p2ptree.InputError):
            assert step.trouble in HARMLESS[-3:], error
            assert np.array_equal(out, values(step, rank)), f"{step} wrote after {error}"
            return "refused"
        out[:] = -1
        retired.append(out)
        return "lost"
    assert step.trouble not in HARMLESS[-3:], f"{step} went unnoticed"
    assert np.array_equal(out, expected(step, rank, comm.size)), f"{step} is wrong on rank {rank}"
    assert out is array or np.array_equal(array, values(step, rank))
    return "right"


@pytest.mark.parametrize("seed", range(SEEDS))
def test_every_call_gives_the_right_result_or_an_error(seed):
    size = 2 + seed % 3
    together = FORKED.Barrier(size)

    def work(name, rank, size):
        outcomes, retired, opened = Counter(), [], []

        def call_from_handler(*_):
            # Between calls it would be a call of its own, which the other ranks do not make.
            if opened[-1]._endpoint.is_mine:
                with pytest.raises(p2ptree.InputError):
                    opened[-1].all_reduce(np.full(500, 1e6, np.float32))

        signal.signal(signal.SIGUSR1, call_from_handler)
        for opening in range(OPENINGS):
            choices = random.Random(f"{seed}-{opening}")
            troubles = [HARMLESS] * STEPS + [FATAL, ["none"], ["none"]]
            steps = [draw(choices, 100 * opening + n, size, some) for n, some in enumerate(troubles)]
            together.wait(100)
            with p2ptree.Communicator(name, rank, size, timeout=100) as comm:
                opened.append(comm)
                shared = comm.empty(2_000_003 + size)
                for step in steps:
                    if step.trouble in ("too late", "stopped"):
                        comm._endpoint.set_timeout(TIMEOUT_S)
                    outcomes[outcome := take_step(comm, step, shared, retired)] += 1
                    if outcome == "lost":
                        assert step.number >= steps[STEPS - 1].number, f"{step} failed for no reason"
                        break
        together.wait(100)
        assert all((array == -1).all() for array in retired), "an array was written after its call failed"
        assert threading.active_count() == 1
        return outcomes

    outcomes = sum(run_ranks(work, size), Counter())
    assert outcomes.keys() == {"right", "refused", "lost"}
