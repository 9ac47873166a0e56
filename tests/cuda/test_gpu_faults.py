"""Lying hardware, lost ranks and unusual machines, on virtual GPUs."""

import os
import signal
import sys
import threading
import time
import warnings

import numpy as np
import pytest
import virtual
from ranks import run_ranks
from reference import exact_inputs, exact_result
from support import REPO

import p2ptree
from p2ptree.topology import synthetic

NEVER_S = 3600


def sums(gpus, **options):
    """Checks sums of two sizes. Returns the warnings, and the pairs left to peer access."""
    from on_gpus import assert_all_equal, upload

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with p2ptree.Reducer(timeout=60, **options) as reducer:
            for count in (9, 100_001):
                inputs = exact_inputs(len(gpus), count)
                arrays = upload(inputs, gpus)
                reducer.all_reduce(arrays)
                assert_all_equal(arrays, exact_result(inputs))
            peers = reducer.plan_for().peers
    return [str(warning.message) for warning in caught], peers


@pytest.mark.parametrize(
    ("fault", "told"),
    [
        ("--corrupt 0,1", "from GPU 0 to GPU 1 (its writes never arrived)"),
        ("--corrupt-one-way 1,0", "from GPU 1 to GPU 0 (its writes never arrived)"),
        ("--mirror 0,1", "from GPU 0 to GPU 1 (its writes never arrived)"),
        ("--garble 0,1", "bytes arrived wrong"),
        ("--refuse-peer 0,1", "from GPU 0 to GPU 1 (cudaErrorMapBufferObjectFailed)"),
        ("--used-peer-slots 0:8", "from GPU 0 to GPU 1 (cudaErrorTooManyPeers)"),
    ],
)
def test_a_bad_edge_is_planned_round_with_one_warning(fault, told):
    (warning,), peers = virtual.call("dgx1-v100", sums, range(5), options=fault)
    assert told in warning
    assert (0, 1) not in peers and (1, 2) in peers


def sums_with_a_saved_plan():
    return sums(range(3), plan=p2ptree.plan(synthetic(3), algorithm="pairing"))


def test_a_given_plan_is_rerouted():
    (warning,), peers = virtual.call(synthetic(3), sums_with_a_saved_plan, options="--corrupt 0,1")
    assert "GPU 0 to GPU 1" in warning and peers == ((0, 2), (1, 2))


def sums_when_the_edge_trial_sees_nothing():
    from p2ptree.runtime.cuda import trial

    trial.faults_of_edges = lambda *_: []
    return sums(range(3))


def test_a_wrong_rehearsal_gives_up_all_peer_access():
    (warning,), peers = virtual.call(
        synthetic(3), sums_when_the_edge_trial_sees_nothing, options="--garble 1,2"
    )
    assert "a trial allreduce went wrong" in warning and peers == ()


def test_the_p2p_level_of_the_environment_limits_peer_access():
    assert virtual.call("dgx-a100", sums, range(3), env={"P2PTREE_P2P_LEVEL": "loc"}) == ([], ())


def unproven_edge():
    from on_gpus import upload

    reducer = p2ptree.Reducer(timeout=1, verify=False)
    arrays = upload(np.ones((2, 50), np.float32), [0, 1])
    reducer.all_reduce(arrays)
    for call in (reducer.synchronize, lambda: reducer.all_reduce(arrays)):
        with pytest.raises(p2ptree.PeerError, match="sent nothing for 1 s"):
            call()
    reducer.close()


def test_without_the_proof_a_dead_edge_times_out():
    virtual.call(synthetic(2), unproven_edge, options="--corrupt 0,1")


def refusal(gpus, options):
    from on_gpus import assert_all_equal, upload

    arrays = upload(np.ones((len(gpus), 4), np.float32), gpus)
    with pytest.raises(p2ptree.InputError) as caught:
        p2ptree.Reducer(**options).all_reduce(arrays)
    assert_all_equal(arrays, 1)
    return str(caught.value)


@pytest.mark.parametrize(
    ("settings", "options", "told"),
    [
        ({"options": "--compute-capability 5.2"}, {}, "compute capability 5.2, and the kernel needs 6.0"),
        ({"options": "--compute-capability 7.0"}, {}, "install p2ptree's cuda12 extra"),
        ({"options": "--memory 1M"}, {}, "GPU 0 is out of memory"),
        ({"env": {"CUDA_LAUNCH_BLOCKING": "1"}}, {}, "CUDA_LAUNCH_BLOCKING=1"),
        ({}, {"topology": synthetic(3, "all")}, "peer access that GPUs 0 and 2 lack"),
        ({}, {"plan": p2ptree.plan(p2ptree.machine("dgx-a100"), [0, 1, 2])}, "not for these cards"),
    ],
)
def test_a_machine_that_cannot_do_it_says_why(settings, options, told):
    assert told in virtual.call("rtx3090x3-one-bridge", refusal, range(3), options, **settings)


def test_a_missing_cupy_names_the_extra():
    def without_cupy(*_):
        for name in [name for name in sys.modules if name.startswith("p2ptree.runtime.cuda")]:
            del sys.modules[name]
        sys.modules["cupy"] = None
        with pytest.raises(p2ptree.InputError, match="cuda12 or cuda13 extra"):
            p2ptree.Communicator(f"no-cupy-{os.getpid()}", 0, 1, device=0)

    run_ranks(without_cupy, 1)


def late_stream():
    import cupy
    from on_gpus import assert_all_equal, upload

    arrays = upload(np.ones((2, 50), np.float32), [0, 1])
    with p2ptree.Reducer() as reducer:
        reducer.all_reduce(arrays)
        with cupy.cuda.Device(1):
            late = cupy.cuda.Stream()
            late.launch_host_func(time.sleep, 3)
        reducer.all_reduce(arrays, streams=[None, late])
    assert_all_equal(arrays, 4)


def test_a_display_gpu_does_not_spin_for_a_late_stream():
    virtual.call(synthetic(2), late_stream, options="--display 0")


def in_job(function, size, may_die=()):
    """Ranks are forked before CUDA starts. Each sees only its own GPU, as device 0."""
    import on_gpus  # noqa: F401

    import p2ptree.runtime.cuda.placement  # noqa: F401

    def work(name, rank, size):
        os.environ["CUDA_VISIBLE_DEVICES"] = str(rank)
        return function(name, rank, size)

    return run_ranks(work, size, may_die=may_die, timeout_s=200)


def ones(count):
    from on_gpus import upload

    return upload([np.ones(count, np.float32)], [0])[0]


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
        p2ptree.Communicator(name, rank, size, 0, timeout=8) as comm,
        pytest.raises(p2ptree.PeerError) as caught,
    ):
        if rank == 2:
            comm._member._job.departures(known=())
        comm.all_reduce(array)
        comm.synchronize()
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
            comm._member._job.departures(known=())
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
        assert stream.done
    return np.unique(array.get()).tolist()


def test_a_barrier_does_not_overtake_a_replay():
    assert virtual.call(synthetic(2), in_job, replaying_job, 2) == [[2], [2]]
