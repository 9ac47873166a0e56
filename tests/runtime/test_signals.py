"""Signal handlers that use the Communicator whose call they have interrupted."""

import signal

import numpy as np
import pytest
from ranks import await_departures, run_ranks

import p2ptree

NEVER_S = 3600
CALLS = {
    "all_reduce": lambda comm: comm.all_reduce(np.full(100, 1000.0)),
    "barrier": p2ptree.Communicator.barrier,
    "empty": lambda comm: comm.empty(100),
    "average": lambda comm: comm.average([np.full(100, 1000.0)]),
    "synchronize": p2ptree.Communicator.synchronize,
}


def interrupted_by(handler, count, expected, message):
    def work(name, rank, size):
        array = np.ones(count)
        with p2ptree.Communicator(name, rank, size, timeout=NEVER_S) as comm:
            if rank == 0:
                signal.signal(signal.SIGALRM, lambda *_: handler(comm))
                signal.setitimer(signal.ITIMER_REAL, 0.1)
                with pytest.raises(expected, match=message):
                    comm.all_reduce(array)
                assert (array == 1).all()
            else:
                await_departures(comm, 1)
                with pytest.raises(p2ptree.PeerError, match="rank 0"):
                    comm.all_reduce(array)
                    comm.barrier()
                assert set(np.unique(array)) <= {1, 2}

    run_ranks(work, 2)


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_call_from_inside_a_call_is_refused(call):
    interrupted_by(call, 100, p2ptree.InputError, "signal handler")


@pytest.mark.parametrize("count", [100, 500_000])
def test_a_handler_that_swallows_the_refusal_still_ends_the_call(count):
    def handler(comm):
        with pytest.raises(p2ptree.InputError):
            CALLS["all_reduce"](comm)

    interrupted_by(handler, count, p2ptree.PeerError, "signal handler")


@pytest.mark.parametrize("count", [100, 500_000])
def test_a_handler_may_close(count):
    interrupted_by(p2ptree.Communicator.close, count, p2ptree.PeerError, "rank 0 closed")


def test_a_handler_may_call_between_calls():
    def work(name, rank, size):
        array = np.ones(3)
        with p2ptree.Communicator(name, rank, size) as comm:
            signal.signal(signal.SIGALRM, lambda *_: comm.all_reduce(array))
            signal.raise_signal(signal.SIGALRM)
            comm.all_reduce(array)
        return array.tolist()

    assert run_ranks(work, 2) == [[4] * 3] * 2
