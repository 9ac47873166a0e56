"""A process a GPU, on virtual GPUs: IPC, disagreement, lost ranks and exits."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import virtual
from ranks import await_departures, run_ranks
from support import REPO

import p2ptree
from p2ptree.runtime import wait_until
from p2ptree.topology import synthetic

NEVER_S = 3600
CLOSED = multiprocessing.get_context("fork").Barrier(2)
STARTED = multiprocessing.get_context("fork").Event()


def in_job(function, size, may_die=()):
    """Ranks are forked before CUDA starts. Each sees only its own GPU, as device 0."""
    import on_gpus  # noqa: F401

    import p2ptree.runtime.engines.cuda.placement  # noqa: F401

    def work(name, rank, size):
        os.environ["CUDA_VISIBLE_DEVICES"] = str(rank)
        return function(name, rank, size)

    return run_ranks(work, size, may_die=may_die, timeout_s=200)


def ones(count):
    from on_gpus import upload

    return upload([np.ones(count, np.float32)], [0])[0]


def repeating_job(name, rank, size):
    import virtual_gpus

    array = ones(100_000)
    with p2ptree.Communicator(name, rank, size, 0, timeout=60) as comm:
        comm.all_reduce(array)
        before = virtual_gpus.counters()
        comm.all_reduce(array)
        comm.all_reduce(array, stream=0)
        comm.synchronize()
        used = virtual_gpus.counters() - before
    loaded_from = {owner for _, owner in used.loaded_bytes} - {"host"}
    return used.launches, used.allocations, used.module_loads, used.host_synchronisations, loaded_from


def test_a_ranks_repeated_call_is_one_launch_and_nothing_else():
    assert virtual.call(synthetic(2), in_job, repeating_job, 2) == [(2, 0, 0, 0, {0}), (2, 0, 0, 0, {1})]


def dawdling_job(name, rank, size):
    array = ones(99)
    with p2ptree.Communicator(name, rank, size, 0, timeout=60) as comm:
        time.sleep([0, 1, 0.5][rank])
        comm.all_reduce(array)
        comm.synchronize()
        return comm.stats()["waited_for_s"]


def test_a_kernels_wait_is_laid_on_the_rank_that_came_last():
    waits = np.array(virtual.call(synthetic(3), in_job, dawdling_job, 3))
    assert waits[0, 1] > waits[2, 1] > waits[1].sum() and not waits[::2, ::2].any()


def exact_job(name, rank, size):
    from on_gpus import communicate

    import virtual_gpus

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        communicate(name, rank, size)
    owners = {owner for _, owner in virtual_gpus.counters().stored_bytes} - {rank, "host"}
    return [str(warning.message) for warning in caught], owners


def test_three_processes_use_ipc():
    assert virtual.call("dgx1-v100", in_job, exact_job, 3) == [([], {1, 2}), ([], {0, 2}), ([], {0, 1})]


@pytest.mark.parametrize("fault", ["--no-ipc", "--no-ipc-open"])
def test_three_processes_use_the_host_where_ipc_is_refused(fault):
    ((warning,), owners), *others = virtual.call("dgx1-v100", in_job, exact_job, 3, options=fault)
    assert "planned round" in warning and not owners and others == [([], set())] * 2


def test_all_ranks_plan_round_a_corrupt_edge_together():
    ((warning,), _), *_ = virtual.call("dgx1-v100", in_job, exact_job, 3, options="--corrupt 1,2")
    assert "from rank 1 (" in warning and "to rank 2 (" in warning


def sharing_job(name, rank, size):
    os.environ["CUDA_VISIBLE_DEVICES"] = str(rank // 2)
    with warnings.catch_warnings(record=True) as caught, p2ptree.Communicator(name, rank, size, 0) as comm:
        array = ones(99)
        comm.all_reduce(array)
        return [str(warning.message) for warning in caught], np.unique(array.get()).tolist()


def test_two_ranks_on_one_gpu_get_a_warning():
    ((warning,), total), *_ = virtual.call(synthetic(2), in_job, sharing_job, 3)
    assert warning.startswith("ranks 0 and 1 share the GPU at") and total == [3]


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


def starting_job(name, rank, size):
    array = ones(100)
    with p2ptree.Communicator(name, rank, size, 0, timeout=NEVER_S) as comm:
        assert rank == 0 or STARTED.wait(60)
        comm.all_reduce(array)
        comm.all_reduce(array)
        STARTED.set()
    return np.unique(array.get()).tolist()


def test_a_display_gpus_calls_return_before_the_other_ranks_come():
    assert virtual.call(synthetic(2), in_job, starting_job, 2, options="--display 0") == [[4], [4]]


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


def contexts_of_a_job_on_the_last_gpus():
    import ctypes

    def work(name, rank, size):
        with p2ptree.Communicator(name, rank, size, rank + 2) as comm:
            other = threading.Thread(target=comm.barrier)
            other.start()
            other.join()
        driver, flags, active = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint(), (ctypes.c_int * 4)()
        for gpu in range(4):
            driver.cuDevicePrimaryCtxGetState(gpu, ctypes.byref(flags), ctypes.byref(active, 4 * gpu))
        return list(active)

    return run_ranks(work, 2)


def test_a_rank_opens_a_context_on_its_own_gpu_only():
    assert virtual.call(synthetic(4), contexts_of_a_job_on_the_last_gpus) == [[0, 0, 1, 0], [0, 0, 0, 1]]


def replaying_job(name, rank, size):
    import cupy

    array, stream = ones(100), cupy.cuda.Stream(non_blocking=True)
    with p2ptree.Communicator(name, rank, size, 0, timeout=60) as comm:
        stream.begin_capture()
        comm.all_reduce(array, stream=stream)
        graph = stream.end_capture()
        stream.launch_host_func(time.sleep, 0.5 * rank)
        graph.launch(stream)
        comm.barrier()
        return np.unique(array.get()).tolist()  # which waits for no non-blocking stream


def test_a_barrier_does_not_overtake_a_replay():
    assert virtual.call(synthetic(2), in_job, replaying_job, 2) == [[2], [2]]


def capturing_job(name, rank, size):
    """The torch backend orders NCCL's calls after its own in this way."""
    import cupy

    array, stream = ones(100), cupy.cuda.Stream(non_blocking=True)
    with p2ptree.Communicator(name, rank, size, 0, timeout=60) as comm:
        stream.launch_host_func(time.sleep, 0.5 * rank)
        comm.all_reduce(array, stream=stream)
        copy, other = ones(100), cupy.cuda.Stream(non_blocking=True)
        other.begin_capture()
        comm._endpoint.precede(other.ptr)
        copy.data.copy_from_device_async(array.data, array.nbytes, other)
        other.end_capture().launch(other)
        other.synchronize()
    return np.unique(copy.get()).tolist()


def test_captured_work_can_follow_calls_from_outside_its_graph():
    assert virtual.call(synthetic(2), in_job, capturing_job, 2) == [[2], [2]]


def test_a_job_works_under_launch_blocking():
    results = virtual.call(synthetic(2), in_job, exact_job, 2, env={"CUDA_LAUNCH_BLOCKING": "1"})
    assert results == [([], {1}), ([], {0})]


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


def capture_beside_a_wait_job(name, rank, size):
    import cupy

    array, stream = ones(100), cupy.cuda.Stream(non_blocking=True)
    with p2ptree.Communicator(name, rank, size, 0, timeout=60) as comm, ThreadPoolExecutor() as other:
        stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
        comm.all_reduce(array, stream=stream)
        other.submit(comm.barrier).result()
        stream.end_capture().launch(stream)
    return np.unique(array.get()).tolist()


def test_a_wait_does_not_ruin_another_threads_capture():
    assert virtual.call(synthetic(2), in_job, capture_beside_a_wait_job, 2) == [[2]] * 2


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
