"""Kills a random rank at a random moment, opening included, and checks what the survivors do.

    .venv/bin/python tools/faults.py --kills 1000
    tools/virtual-gpus dgx1-v100 -- python tools/faults.py --kills 20 --gpus

Every survivor must raise PeerError naming that rank, within 2 s of the kill or, if the rank had not yet
joined, at the timeout. No call may return a wrong sum, and nothing may stay allocated after close.
"""

import argparse
import gc
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
import uuid
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import p2ptree
import p2ptree.runtime  # so that ranks start without importing it

PROMPT_S = 2.0
COUNTS = (0, 1, 1000, 20_000, 300_000)


class Trial(NamedTuple):
    name: str
    size: int
    victim: int
    calls_before_aim: int  # -1 aims at the opening
    delay_s: float
    timeout_s: float
    gpus: bool
    seed: int


class Ending(NamedTuple):
    blamed: list[int]
    raised_at: float
    never_joined: bool
    problems: list[str]


def held(gpus: bool) -> tuple[int, int, int]:
    """Descriptors, mappings of a job's memory, and threads. CUDA keeps descriptors of its own."""
    gc.collect()
    descriptors = 0 if gpus else len(os.listdir("/proc/self/fd"))
    return descriptors, Path("/proc/self/maps").read_text().count("memfd:p2ptree"), threading.active_count()


def call_for_ever(trial: Trial, rank: int, aim: "Connection[Any, Any]", problems: list[str]) -> None:
    library: Any = __import__("cupy") if trial.gpus else np
    choices = random.Random(trial.seed)
    if trial.gpus:
        library.cuda.Device(rank).use()
    if trial.calls_before_aim < 0:
        aim.send(None)
    with p2ptree.Communicator(
        trial.name, rank, trial.size, rank if trial.gpus else None, trial.timeout_s
    ) as comm:
        shared = comm.empty(max(COUNTS), np.int32)
        for call in range(sys.maxsize):
            if call == trial.calls_before_aim:
                aim.send(None)
            count, in_shared = choices.choice(COUNTS), choices.random() < 0.3
            base = np.arange(count, dtype=np.int32) + call
            array = shared[:count] if in_shared else library.asarray(base + rank)
            if in_shared:
                array[:] = base + rank
            if choices.random() < 0.5:
                comm.all_reduce(array)
            else:
                even = array[: count - count % trial.size]
                own = even.reshape(trial.size, count // trial.size)[rank]
                comm.reduce_scatter(even, out=own)
                comm.all_gather(own, out=even)
                comm.all_reduce(array[len(even) :])
            comm.synchronize()
            result = array if isinstance(array, np.ndarray) else array.get()
            if not np.array_equal(result, base * trial.size + sum(range(trial.size))):
                problems.append(f"rank {rank} got a wrong sum in call {call}")


def run_rank(trial: Trial, rank: int, aim: "Connection[Any, Any]", report: "Connection[Any, Any]") -> None:
    problems: list[str] = []
    before, raised_at = held(trial.gpus), 0.0
    try:
        call_for_ever(trial, rank, aim, problems)
    except p2ptree.PeerError as error:
        blamed, never_joined, raised_at = error.ranks, "did not join" in str(error), time.monotonic()
    if held(trial.gpus) != before:
        problems.append(
            f"rank {rank} holds {held(trial.gpus)} descriptors, mappings and threads, not {before}"
        )
    report.send(Ending(blamed, raised_at, never_joined, problems))


def run_trial(trial: Trial) -> tuple[list[str], list[float]]:
    """What went wrong, and how long each survivor took where the victim had joined."""
    context = multiprocessing.get_context("fork")
    aims, reports = ([context.Pipe() for _ in range(trial.size)] for _ in range(2))
    ranks = [
        context.Process(target=run_rank, args=(trial, r, aims[r][1], reports[r][1]))
        for r in range(trial.size)
    ]
    problems, delays = [], []
    try:
        # The victim starts last, so that a survivor's own late start is not counted against it.
        for rank in sorted(range(trial.size), key=lambda rank: rank == trial.victim):
            ranks[rank].start()
            if trial.calls_before_aim < 0:
                aims[rank][0].recv()
        if trial.calls_before_aim >= 0 and not aims[trial.victim][0].poll(300):
            return ["the job never started"], []
        time.sleep(trial.delay_s)
        killed_at = time.monotonic()
        os.kill(ranks[trial.victim].pid or 0, signal.SIGKILL)
        for rank in set(range(trial.size)) - {trial.victim}:
            if not reports[rank][0].poll(trial.timeout_s + 30):
                return [f"rank {rank} hangs or crashed"], delays
            ending: Ending = reports[rank][0].recv()
            delay_s = ending.raised_at - killed_at
            problems += ending.problems
            if ending.blamed != [trial.victim]:
                problems.append(f"rank {rank} blamed {ending.blamed}")
            if delay_s > PROMPT_S + trial.timeout_s * ending.never_joined:
                problems.append(f"rank {rank} raised after {delay_s:.2f} s")
            if not ending.never_joined:
                delays.append(delay_s)
    finally:
        for process in ranks:
            process.kill()
            process.join()
    return problems, delays


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--most-ranks", type=int, default=5)
    parser.add_argument("--gpus", action="store_true", help="give rank i GPU i")
    options = parser.parse_args()
    if options.gpus:
        __import__("p2ptree.runtime.engines.cuda.placement")
    choices, failures, delays, unjoined = random.Random(options.seed), 0, [], 0
    for _ in range(options.kills):
        size, at_opening = choices.randint(2, options.most_ranks), choices.random() < 0.3
        longest_delay_s = (1.0 if options.gpus else 0.02) if at_opening else 0.005
        trial = Trial(
            name=str(uuid.uuid4()),
            size=size,
            victim=choices.randrange(size),
            calls_before_aim=-1 if at_opening else choices.randrange(6),
            delay_s=choices.uniform(0, longest_delay_s),
            timeout_s=30 if options.gpus else 1.5 if at_opening else 30,
            gpus=options.gpus,
            seed=choices.getrandbits(32),
        )
        problems, trial_delays = run_trial(trial)
        delays += trial_delays
        unjoined += not trial_delays
        if problems:
            failures += 1
            print(f"{trial}: {'; '.join(problems)}", file=sys.stderr)
    print(f"{options.kills} kills, {failures} failed; {unjoined} came before the rank had joined")
    if delays:
        median_ms, longest_ms = np.median(delays) * 1e3, max(delays) * 1e3
        print(f"otherwise survivors raised after {median_ms:.0f} ms (median), {longest_ms:.0f} ms at most")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
