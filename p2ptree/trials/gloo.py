"""Gloo beside our Communicator: a process a device, on the CPU, joined over loopback."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import lru_cache, partial
from importlib.util import find_spec
from multiprocessing.connection import Connection, Pipe, wait
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from p2ptree.errors import Error, InputError
from p2ptree.runtime import Communicator
from p2ptree.trials.buffers import bound_call
from p2ptree.trials.exact import Pattern
from p2ptree.trials.rival import Comparison
from p2ptree.trials.sweep import Repeats, Timing, timed

_MOST_RANKS = 32  # each one loads torch


class Gloo:
    """Ranks sleep between rows, so they do not disturb the Reducer's timings."""

    name = "gloo"
    method = "torch.distributed over loopback, and p2ptree's Communicator in the same processes, in place."

    def __init__(self, size: int, timeout_s: float) -> None:
        if find_spec("torch") is None:
            raise InputError("--compare gloo needs PyTorch, which is not installed: pip install torch")
        if size > _MOST_RANKS:
            raise InputError(f"--compare gloo starts a process a device; pass -g {_MOST_RANKS} or less.")
        self._timeout_s = timeout_s
        self._folder = TemporaryDirectory(prefix="p2ptree-bench-")
        self._pipes: list[Connection] = []
        self._processes: list[subprocess.Popen[bytes]] = []
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(sys.path)}
        try:
            for rank in range(size):
                ours, theirs = Pipe()
                ours.send((self._folder.name, rank, size, timeout_s))
                with theirs:
                    process = subprocess.Popen(
                        [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                        stdout=subprocess.DEVNULL,  # Gloo announces its connections there
                        pass_fds=[theirs.fileno()],
                        env=environment,
                    )
                self._processes.append(process)
                self._pipes.append(ours)
            self._answers()
        except BaseException:
            self.close()
            raise

    def measure(self, arrays: Sequence[Any], pattern: Pattern, repeats: Repeats) -> Comparison:
        for pipe in self._pipes:
            with suppress(OSError):  # a dead rank is reported when its answer is due
                pipe.send((pattern.dtype, pattern.op, pattern.collective, len(arrays[0]), repeats))
        rival, own = zip(*self._answers(), strict=True)
        return Comparison(_slowest(rival), _slowest(own))

    def close(self) -> None:
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.kill()
            process.wait()
            pipe.close()
        self._folder.cleanup()

    def _answers(self) -> list[Any]:
        deadline, answers = time.monotonic() + self._timeout_s, []
        pending = dict(enumerate(self._pipes))
        while pending:
            ready = wait(list(pending.values()), max(deadline - time.monotonic(), 0))
            rank = next((rank for rank, pipe in pending.items() if pipe in ready), None)
            if rank is None:
                raise Error(f"the Gloo comparison gave no answer in {self._timeout_s:g} s; raise --timeout.")
            try:
                answer = pending.pop(rank).recv()
            except (EOFError, OSError):
                answer = "its process ended"
            if isinstance(answer, str):
                raise Error(f"rank {rank} of the Gloo comparison failed: {answer}")
            answers.append(answer)
        return answers


def _slowest(timings: Sequence[Timing]) -> Timing:
    wrong = None if timings[0].wrong is None else sum(timing.wrong or 0 for timing in timings)
    return Timing(max(timing.time_s for timing in timings), wrong)


def _serve(pipe: Connection) -> None:
    """A rank's life. It answers each request with a Comparison, or with what went wrong."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears it, and ends the ranks
    folder, rank, size, timeout_s = pipe.recv()
    try:
        import torch
        import torch.distributed as dist

        torch.set_num_threads(1)
        store, limit = f"file://{folder}/store", timedelta(seconds=timeout_s)
        dist.init_process_group("gloo", init_method=store, rank=rank, world_size=size, timeout=limit)
        pattern_for = lru_cache(1)(partial(Pattern, size))
        with Communicator(folder, rank, size, timeout=timeout_s) as communicator:
            pipe.send(None)
            while True:
                dtype, op, collective, count, repeats = pipe.recv()
                pipe.send(_race(communicator, pattern_for(dtype, op, collective), count, repeats))
    except Exception as error:
        with suppress(OSError):
            pipe.send(str(error).partition("\n")[0] or repr(error))


def _race(communicator: Communicator, pattern: Pattern, count: int, repeats: Repeats) -> Comparison:
    import torch
    import torch.distributed as dist

    array = np.empty(count, pattern.dtype)
    # torch cannot wrap a NumPy bfloat16 array, so it is given integers of the same width.
    tensor = torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, pattern.dtype.name))
    gloo_op = getattr(dist.ReduceOp, "PRODUCT" if pattern.op == "prod" else pattern.op.upper())

    source, target = pattern.operands(communicator.rank, array, array)
    given, got = pattern.operands(communicator.rank, tensor, tensor)
    gloo: Any = dist.group.WORLD
    reduction = dist.ReduceScatterOptions()
    reduction.reduceOp = gloo_op
    # The methods' names in torch.distributed differ between its releases.
    gloo_calls = {
        "all_reduce": lambda: dist.all_reduce(tensor, gloo_op),
        "reduce_scatter": lambda: gloo._reduce_scatter_base(got, given, reduction).wait(),
        "all_gather": lambda: gloo._allgather_base(got, given).wait(),
    }

    def refill() -> None:
        pattern.advance()
        array[:] = pattern.input(communicator.rank, count)

    def measure(call: Callable[[], object], is_rival: bool) -> Timing:
        count_wrong = partial(pattern.wrong, target, communicator.rank, may_scale_first=is_rival)
        return timed(call, communicator.barrier, refill, count_wrong, repeats)

    own = measure(bound_call(communicator, pattern, source, target), False)
    return Comparison(measure(gloo_calls[pattern.collective], True), own)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
