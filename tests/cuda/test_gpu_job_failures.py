"""A process a GPU, on virtual GPUs: disagreement, lost and late ranks, signals and exits."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import time

import numpy as np
import pytest
import virtual
from gpu_ranks import NEVER_S, STARTED, in_job, ones
from ranks import await_departures
from support import REPO

import p2ptree
from p2ptree.runtime import wait_until
from p2ptree.topology import synthetic

CLOSED = multiprocessing.get_context("fork").Barrier(2)


def disagreeing_job(name, rank, size):
    odd, told = rank == 2, []
    for array, op in (
        (ones(409598 if odd else 409600), "sum"),
        (ones(int(odd)), "sum"),
        (ones(100), "max" if odd else "sum"),
        (np.ones(100, np.float32) if odd else ones(100), "sum"),
        (ones(100_000), "mean" if odd else "sum"),
    ):
        comm = p2ptree.Communicator(name, rank, size, 0, timeout=NEVER_S)
        with pytest.raises(p2ptree.Error) as caught:
            comm.all_reduce(array, op)
            comm.close()
        told.append(f"{caught.type.__name__}: {caught.value}")
        with pytest.raises(p2ptree.Error):
            comm.barrier()
        comm.close()
        assert ((array if isinstance(array, np.ndarray) else array.get()) == 1).all()
    return told


def test_a_disagreement_is_raised_on_every_rank_with_nothing_written():
    first, second, odd = virtual.call(synthetic(3, "pairs"), in_job, disagreeing_job, 3)
    assert first == second and first[:4] == odd[:4]
    assert all(told.startswith("MismatchError") for told in first)
    parts = [
        "all_reduce(409598 float32",
        "all_reduce(1 float32",
        "all_reduce(100 float32, op=max",
        "an array in host",
        "a bad",
    ]
    assert all(f"rank 2 passed {part}" in told for part, told in zip(parts, first, strict=True))
    assert odd[4].startswith("InputError: op is 'mean'")


def losing_job(name, rank, size):
    import virtual_gpus

    array = ones(200_000)
    before = virtual_gpus.counters()
    comm = p2ptree.Communicator(name, rank, size, 0, timeout=NEVER_S)
    comm.barrier()
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(p2ptree.PeerError) as caught:
        comm.all_reduce(array)
        comm.synchronize()
    comm.close()
    return caught.value.ranks, (virtual_gpus.counters() - before).live_allocations, threading.active_count()


def test_a_killed_rank_ends_the_others_kernels_and_all_is_freed():
    assert virtual.call("dgx1-v100", in_job, losing_job, 3, [1]) == [([1], 0, 1), "died", ([1], 0, 1)]


def late_job(name, rank, size):
    array = ones(100)
    with p2ptree.Communicator(name, rank, size, 0, timeout=60) as comm:
        time.sleep(3 * (rank == 2))
        comm.all_reduce(array)
    with (
        p2ptree.Communicator(name, rank, size, 0, timeout=4) as comm,
        pytest.raises(p2ptree.PeerError) as caught,
    ):
        if rank == 2:
            await_departures(comm, 2)
        comm.all_reduce(array)
        comm.barrier()
    return np.unique(array.get()).tolist(), caught.value.ranks


def test_display_gpus_outwait_the_watchdog_and_a_late_rank_is_named():
    results = virtual.call(synthetic(3), in_job, late_job, 3, options="--display 0 --display 1")
    assert results == [([3], [2])] * 3


def interrupted_job(name, rank, size):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with p2ptree.Communicator(name, rank, size, 0, timeout=NEVER_S) as comm:
        if rank == 0:
            comm.all_reduce(ones(10))
            threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
            with pytest.raises(KeyboardInterrupt):
                comm.synchronize()
        else:
            await_departures(comm, 1)
            comm.all_reduce(ones(10**6))
        with pytest.raises(p2ptree.Error):
            comm.synchronize()


def test_ctrl_c_ends_a_wait_for_the_gpu():
    virtual.call(synthetic(2), in_job, interrupted_job, 2)


UNHEARD_ERROR = """
    import subprocess, sys, cupy, numpy, p2ptree
    rank = len(sys.argv) - 1
    other = None if rank else subprocess.Popen([sys.executable, __file__, "1"])
    comm = p2ptree.Communicator(__file__, rank, 2, rank)
    with cupy.cuda.Device(rank):
        comm.all_reduce(cupy.asarray(numpy.ones(5 + rank)))
    if other:
        print("the other's status:", other.wait())
"""


def test_an_error_that_nobody_asked_for_fails_the_exit():
    result = virtual.script(synthetic(2), UNHEARD_ERROR, status=1)
    assert result.stdout == "the other's status: 1\n"
    assert result.stderr.count("MismatchError: ranks disagree") == 2


def test_random_kills():
    command = [
        sys.executable,
        REPO / "tools/faults.py",
        "--gpus",
        "--kills",
        "4",
        "--most-ranks",
        "3",
        "--seed",
        "1",
    ]
    assert "4 kills, 0 failed" in virtual.run("dgx1-v100", command, timeout=400).stdout


def handled_launch_job(name, rank, size):
    """A handler runs while rank 0's second launch asks for its stream, and the first is still queued."""

    class Signalling:
        def __init__(self, handler):
            signal.signal(signal.SIGUSR1, handler)

        def __cuda_stream__(self):
            signal.raise_signal(signal.SIGUSR1)
            return 0, 0

    def raise_timeout(*_):
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        raise TimeoutError

    def call_and_swallow(*_):
        with pytest.raises(p2ptree.InputError):
            comm.barrier()

    outcomes = []
    for handler in (lambda *_: comm.close(), call_and_swallow, raise_timeout):
        array = ones(100)
        try:
            with p2ptree.Communicator(name, rank, size, 0, timeout=NEVER_S) as comm:
                time.sleep(0.3 * rank)
                comm.all_reduce(array)
                comm.all_reduce(array, stream=None if rank else Signalling(handler))
            outcomes.append(array.get()[0])
        except (p2ptree.PeerError, TimeoutError) as error:
            outcomes.append(type(error))
    return outcomes


def test_a_handler_during_a_launch_leaves_the_sum_or_an_error():
    handling, _ = virtual.call(synthetic(2), in_job, handled_launch_job, 2)
    assert handling == [4, p2ptree.PeerError, TimeoutError]


def outwaited_job(name, rank, size):
    array = ones(200_000)
    with p2ptree.Communicator(name, rank, size, 0, timeout=60) as comm:
        comm._endpoint.set_timeout(60 if rank else 0.2)
        assert wait_until(lambda: rank == 0 or comm._endpoint._gpu.board.statuses[0].outcome, 60)
        comm.all_reduce(array)
        assert rank == 1 or STARTED.wait(60)  # so that rank 0 says no last words
        with pytest.raises(p2ptree.PeerError, match="rank 1 did not reach"):
            comm.synchronize()
        STARTED.set()
    return np.unique(array.get()).tolist()


def test_a_late_display_gpu_does_not_spin_for_a_rank_that_has_given_up():
    assert (
        virtual.call(synthetic(2), in_job, outwaited_job, 2, options="--display 0 --display 1") == [[1]] * 2
    )


def interrupted_close_job(name, rank, size):
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for _ in range(3):
        comm = p2ptree.Communicator(name, rank, size, 0, timeout=60)
        comm.all_reduce(array := ones(100))
        comm.synchronize()
        if rank == 0:
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            with pytest.raises(KeyboardInterrupt):
                comm.close()  # which waits for rank 1 to let go
        CLOSED.wait(60)
        comm.close()
        del comm
        gc.collect()
    return np.unique(array.get()).tolist()


def test_a_communicator_opens_after_an_interrupted_close():
    assert virtual.call(synthetic(2, "all"), in_job, interrupted_close_job, 2) == [[2]] * 2


EXIT_WITH_A_STUCK_STREAM = """
    import cupy, numpy, p2ptree, sys, time
    from p2ptree.runtime.engines.cuda import fabric
    fabric._ABORT_GRACE_S = 0.1
    arrays = []
    for gpu in range(2):
        cupy.cuda.Device(gpu).use()
        arrays.append(cupy.asarray(numpy.ones(4)))
    try:
        with p2ptree.Reducer() as reducer:
            reducer.all_reduce(arrays)
            cupy.cuda.Stream.null.launch_host_func(time.sleep, 1)
            reducer.all_reduce(arrays)
            raise KeyboardInterrupt
    except KeyboardInterrupt:
        time.sleep(1.5)

    class Lingering:
        def __del__(self, sleep=time.sleep):
            sleep(0.2)

    sys.modules["os"].lingering = Lingering()  # goes after p2ptree's modules
"""


def test_the_exit_is_clean_after_a_close_that_could_not_stop_a_display_gpu():
    virtual.script(synthetic(2), EXIT_WITH_A_STUCK_STREAM, options="--display 0")


def slow_to_look_job(name, rank, size):
    with p2ptree.Communicator(name, rank, size, 0, timeout=60) as comm:
        statuses = comm._endpoint._gpu.board.statuses
        comm._endpoint.set_timeout(0.2)
        assert wait_until(lambda: rank == 0 or statuses[0].outcome, 60)
        comm.all_reduce(ones(200_000))
        assert wait_until(lambda: statuses[1].outcome, 60)
        with pytest.raises(p2ptree.PeerError, match="rank 1 did not reach"):
            comm.synchronize()


def test_a_late_rank_is_named_though_it_has_come_by_the_time_that_the_host_looks():
    virtual.call(synthetic(2), in_job, slow_to_look_job, 2)
