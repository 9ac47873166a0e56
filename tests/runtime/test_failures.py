"""Disagreement and loss among CPU ranks. A timeout far above the test's own shows that none was needed."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from ranks import await_departures, job_name, run_ranks
from support import REPO

import p2ptree
from p2ptree.runtime import wait_until

NEVER_S = 3600


def ones(count, dtype=np.float32):
    return np.ones(count, dtype)


DISAGREEMENTS = {
    r"ranks 0 and 1 passed all_reduce\(409600 float32.*rank 2 passed all_reduce\(409598": (
        lambda comm, odd: (comm.all_reduce, ones(409598 if odd else 409600), {})
    ),
    r"all_reduce\(0 float32.*all_reduce\(1 float32": lambda comm, odd: (comm.all_reduce, ones(int(odd)), {}),
    r"\(9 float32.*\(900000 float32": lambda comm, odd: (comm.all_reduce, ones(900_000 if odd else 9), {}),
    r"200000 float32.*200000 int32": lambda comm, odd: (
        comm.all_reduce,
        ones(200_000, "i4" if odd else "f4"),
        {},
    ),
    r"op=sum.*op=max": lambda comm, odd: (comm.all_reduce, ones(200_000), {"op": "max" if odd else "sum"}),
    r"root=0.*root=1": lambda comm, odd: (comm.broadcast, ones(200_000) + comm.rank, {"root": int(odd)}),
    r"all_reduce.*rank 2 passed reduce": lambda comm, odd: (
        comm.reduce if odd else comm.all_reduce,
        ones(50),
        {},
    ),
    r"rank 2 passed barrier": lambda comm, odd: (
        (lambda _: comm.barrier()) if odd else comm.all_reduce,
        ones(0),
        {},
    ),
    r"rank 2 passed empty": lambda comm, odd: (
        (lambda _: comm.empty(4)) if odd else comm.all_reduce,
        ones(4, "i8"),
        {},
    ),
    r"\(3,\) in host memory in rank 2": lambda comm, odd: (
        (lambda array: comm.average([array])),
        ones(3 if odd else 4),
        {},
    ),
}


def test_every_rank_hears_of_a_disagreement_and_can_go_on():
    def work(name, rank, size):
        with p2ptree.Communicator(name, rank, size, timeout=NEVER_S) as comm:
            for message, case in DISAGREEMENTS.items():
                call, array, options = case(comm, rank == 2)
                before = array.copy()
                with pytest.raises(p2ptree.MismatchError, match=message):
                    call(array, **options)
                np.testing.assert_array_equal(array, before)
                fresh = np.arange(500_000.0) + rank
                comm.all_reduce(fresh)
                np.testing.assert_array_equal(fresh, 3 * np.arange(500_000.0) + 3)

    run_ranks(work, 3)


@pytest.mark.parametrize("culprits", [{1}, {0, 1, 2}])
def test_a_bad_argument_is_told_to_every_rank(culprits):
    def work(name, rank, size):
        with p2ptree.Communicator(name, rank, size, timeout=NEVER_S) as comm:
            array = ones(300_000)
            array.flags.writeable = rank not in culprits
            with pytest.raises(p2ptree.Error, match="the array is read-only") as caught:
                comm.all_reduce(array)
            assert caught.type is (p2ptree.InputError if rank in culprits else p2ptree.MismatchError)
            assert rank in culprits or "rank 1 passed a bad argument" in str(caught.value)
            array = array.copy()
            comm.all_reduce(array)
            assert (array == 3).all()

    run_ranks(work, 3)


def blamed(call, *arguments):
    with pytest.raises(p2ptree.PeerError) as caught:
        call(*arguments)
    return caught.value.ranks, str(caught.value)


@pytest.mark.parametrize("victim", [0, 2])
def test_a_killed_rank_is_named_at_once_and_the_name_opens_again(victim):
    all_have_heard = multiprocessing.get_context("fork").Event()

    def work(name, rank, size):
        comm = p2ptree.Communicator(name, rank, size, timeout=NEVER_S)
        comm.barrier()
        if rank == victim:
            if os.fork() == 0:  # a DataLoader worker that outlives its parent
                os.closerange(0, 3)
                all_have_heard.wait(150)
                os._exit(0)
            os.kill(os.getpid(), signal.SIGKILL)
        assert blamed(comm.all_reduce, ones(10**6)) == ([victim], f"rank {victim} died")
        assert blamed(comm.barrier)[0] == [victim]
        comm.close()
        with p2ptree.Communicator(name, rank - (rank > victim), size - 1) as again:
            again.barrier()

    try:
        run_ranks(work, 3, may_die=[victim])
    finally:
        all_have_heard.set()


def test_a_rank_that_leaves_early_is_named_but_its_last_call_completes():
    def work(name, rank, size):
        for _ in range(20):
            with p2ptree.Communicator(name, rank, size, timeout=NEVER_S) as comm:
                array = np.full(100_000, rank)
                comm.broadcast(array, root=1)
                assert (array == 1).all()
                if rank != 1:
                    assert blamed(comm.barrier) == ([1], "rank 1 closed its communicator")

    run_ranks(work, 3)


@pytest.mark.parametrize("during_a_call", [False, True])
def test_a_stopped_rank_is_named_at_the_timeout(during_a_call):
    def work(name, rank, size):
        comm = p2ptree.Communicator(name, rank, size, timeout=2)
        array = ones(4_000_000)
        comm.barrier()
        if rank == 1:
            threading.Timer(0.2 * during_a_call, os.kill, [os.getpid(), signal.SIGSTOP]).start()
            time.sleep(0 if during_a_call else 60)

        def for_ever():
            while True:
                comm.all_reduce(array, "max")

        return blamed(for_ever)[0]

    assert run_ranks(work, 4, may_die=[1]) == [[1], "died", [1], [1]]


@pytest.mark.parametrize("absent", [[0], [1, 3]])
def test_absent_ranks_are_named_in_the_rendezvous(absent):
    def work(name, rank, size):
        return rank in absent or blamed(p2ptree.Communicator, name, rank, size, None, 1.5)[0]

    assert run_ranks(work, 4) == [rank in absent or absent for rank in range(4)]


@pytest.mark.parametrize(
    ("identities", "message"),
    [([(0, 2), (1, 3)], "rank 1 passed size 3, rank 0 passed 2"), ([(0, 3), (1, 3), (1, 3)], "claim rank 1")],
)
def test_ranks_that_disagree_about_the_job_all_raise(identities, message):
    def work(name, index, _):
        with pytest.raises(p2ptree.MismatchError, match=message):
            p2ptree.Communicator(name, *identities[index], timeout=NEVER_S)

    run_ranks(work, len(identities))


def test_ctrl_c_interrupts_a_wait_and_the_others_hear_of_it():
    def work(name, rank, size):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with p2ptree.Communicator(name, rank, size, timeout=NEVER_S) as comm:
            if rank == 0:
                threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
                with pytest.raises(KeyboardInterrupt):
                    comm.all_reduce(ones(10**6))
            else:
                await_departures(comm, 1)
            return blamed(comm.all_reduce, ones(10**6))

    assert run_ranks(work, 2) == [([0], "rank 0 was interrupted")] * 2


def test_close_ends_another_threads_wait():
    def work(name, rank, size):
        comm = p2ptree.Communicator(name, rank, size, timeout=NEVER_S)
        if rank == 1:
            time.sleep(60)
        threading.Timer(0.2, comm.close).start()
        return blamed(comm.barrier)[0]

    assert run_ranks(work, 2, may_die=[1])[0] == [0]


def test_a_forked_child_cannot_disturb_its_parents_communicator():
    def work(name, rank, size):
        with p2ptree.Communicator(name, rank, size, timeout=NEVER_S) as comm:
            shared = [comm.empty(100_000)]
            shared[0][:] = 1

            def child(*_):
                with pytest.raises(p2ptree.InputError, match="parent process"):
                    comm.barrier()
                comm.close()
                shared.clear()

            run_ranks(child, 1)
            comm.all_reduce(shared[0])
            return np.unique(shared[0]).tolist()

    assert run_ranks(work, 2) == [[2], [2]]


def test_a_slow_peer_is_awaited_asleep():
    waiter = multiprocessing.get_context("fork").Value("i")

    def sleeps_of(pid):
        status = Path(f"/proc/{pid}/status").read_text()
        return int(status.split("\nvoluntary_ctxt_switches:")[1].split()[0])

    def work(name, rank, size):
        with p2ptree.Communicator(name, rank, size) as comm:
            if rank == 0:
                waiter.value = os.getpid()
            else:
                wait_until(lambda: waiter.value)
                enough = sleeps_of(waiter.value) + 10  # one that spins or yields makes none
                assert wait_until(lambda: sleeps_of(waiter.value) >= enough, 60)
            comm.barrier()

    run_ranks(work, 2)


EXIT_WITHOUT_CLOSE = """
import sys, threading, time, numpy, p2ptree
comm = p2ptree.Communicator(sys.argv[1], int(sys.argv[2]), 2)
array = comm.empty(1 << 20)
comm.all_reduce(array)
def wait():
    try: comm.barrier()
    except p2ptree.Error: pass
if comm.rank == 0:
    threading.Thread(target=wait, daemon=True).start()
time.sleep(0.2 + comm.rank)
"""


def test_exiting_without_close_is_clean_and_the_log_tells_the_plan_and_the_wait():
    name, environment = job_name(), {**os.environ, "P2PTREE_LOG": "info"}
    commands = [[sys.executable, "-c", EXIT_WITHOUT_CLOSE, name, str(rank)] for rank in range(2)]
    processes = [subprocess.Popen(c, stderr=subprocess.PIPE, text=True, env=environment) for c in commands]
    logs = [process.communicate(timeout=60)[1].splitlines() for process in processes]
    assert [process.returncode for process in processes] == [0, 0]
    assert [len(log) for log in logs] == [2, 1]
    assert "plan for 2 ranks: up to 2048 bytes: one-shot" in logs[0][0]
    assert f"rank 1 of '{name}': " + '{"carried": {' in logs[1][0] and "waited_for_s" in logs[1][0]


@pytest.mark.parametrize(
    ("tool", "told"), [("faults.py --kills 25", "25 kills, 0 failed"), ("soak.py --calls 5000", "none wrong")]
)
def test_a_short_run_of_the_fault_and_soak_tools(tool, told):
    result = subprocess.run(
        [sys.executable, *tool.split()], cwd=REPO / "tools", capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0 and told in result.stdout, result.stderr
