"""Runs a function as the ranks of a job, each in a process of its own."""

import gc
import multiprocessing
import time
import traceback
import uuid

DIED = "died"


def job_name():
    return f"test-{uuid.uuid4()}"


def await_departures(comm, count):
    """Returns once that many ranks have failed, closed or died."""
    while len(comm._endpoint.membership.departures()) < count:
        time.sleep(0.005)


def _run_rank(function, name, rank, size, pipe):
    gc.freeze()  # or every collection would copy the test process's heap
    try:
        pipe.send((True, function(name, rank, size)))
    except BaseException:
        pipe.send((False, traceback.format_exc()))


def run_ranks(function, size, *, may_die=(), timeout_s=120):
    """Returns what `function(name, rank, size)` gave on each rank, and fails if it raised on any.

    The ranks in `may_die` are not waited for: they count as DIED, and are killed at the end.
    """
    context, name = multiprocessing.get_context("fork"), job_name()
    processes, pipes = [], []
    try:
        for rank in range(size):
            reader, writer = context.Pipe(duplex=False)
            processes.append(context.Process(target=_run_rank, args=(function, name, rank, size, writer)))
            processes[-1].start()
            writer.close()
            pipes.append(reader)
        deadline, results, failures = time.monotonic() + timeout_s, [], []
        for rank, pipe in enumerate(pipes):
            if rank in may_die:
                results.append(DIED)
                continue
            assert pipe.poll(max(deadline - time.monotonic(), 0)), f"rank {rank} hangs\n" + "\n".join(
                failures
            )
            succeeded, result = pipe.recv()
            results.append(result)
            if not succeeded:
                failures.append(f"rank {rank}: {result}")
        assert not failures, "\n".join(failures)
        return results
    finally:
        for process in processes:
            process.kill()
            process.join()
