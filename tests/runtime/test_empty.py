"""Arrays from `empty`, which other processes can reach."""

import multiprocessing
import os
import resource
import signal
from pathlib import Path

import numpy as np
import pytest
from ranks import run_ranks

import p2ptree
from p2ptree.runtime import wait_until

FORKED = multiprocessing.get_context("fork")
COUNT = 1 << 20


CALLS = {
    "all_reduce": lambda comm, array: comm.all_reduce(array),
    "reduce_scatter": lambda comm, array: comm.reduce_scatter(array, out=np.split(array, 2)[comm.rank]),
    "all_gather": lambda comm, array: comm.all_gather(np.split(array, 2)[comm.rank], out=array),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_rank_that_is_continued_after_its_peer_gave_up_neither_reads_nor_writes_the_peers_array(call):
    stopped_pid, has_ended = FORKED.Value("i"), FORKED.Event()

    def work(name, rank, size):
        with p2ptree.Communicator(name, rank, size, timeout=1 if rank == 0 else 600) as comm:
            array = comm.empty(COUNT)
            array[:] = rank + 1
            if rank == 1:
                # The handler runs inside the call, which has been posted and waits for rank 0.
                signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGSTOP))
                signal.setitimer(signal.ITIMER_REAL, 0.2)
                stopped_pid.value = os.getpid()
            else:
                wait_until(lambda: stopped_pid.value)
                wait_until(lambda: "T (stopped)" in Path(f"/proc/{stopped_pid.value}/status").read_text())
            with pytest.raises(p2ptree.PeerError):
                call(comm, array)
                comm.barrier()
        if rank == 0:
            array[:] = 1000
            os.kill(stopped_pid.value, signal.SIGCONT)
            assert has_ended.wait(60)
        has_ended.set()
        return set(np.unique(array).tolist())

    punctual, continued = run_ranks(work, 2)
    assert punctual == {1000} and continued <= {1, 2, 3}


def test_a_forked_child_keeps_the_values_when_its_parent_drops_the_array():
    def work(name, rank, size):
        with p2ptree.Communicator(name, rank, size) as comm:
            arrays, dropped = [comm.empty(COUNT)], FORKED.Event()
            arrays[0][:] = 7
            child = FORKED.Process(target=lambda: os._exit(dropped.wait(60) and int(arrays[0].min())))
            child.start()
            arrays.clear()
            comm.empty(COUNT)[:] = 1
            dropped.set()
            child.join()
            return child.exitcode

    assert run_ranks(work, 2) == [7, 7]


def test_the_limit_on_file_size_counts_only_the_array_being_made_and_is_named():
    def work(name, rank, size):
        resource.setrlimit(resource.RLIMIT_FSIZE, (64 << 20, 64 << 20))
        with p2ptree.Communicator(name, rank, size) as comm:
            for _ in range(20):
                array = comm.empty(COUNT)
                array[:] = 1
                comm.all_reduce(array)
                assert (array == size).all()
            with pytest.raises(p2ptree.Error, match="ulimit -f"):
                comm.empty(32 * COUNT)

    run_ranks(work, 2)
