import json
import time

import numpy as np
import pytest
from ranks import run_ranks

import p2ptree


def test_calls_and_whole_arrays_are_counted_and_refused_calls_are_not():
    def work(name, rank, size):
        with p2ptree.Communicator(name, rank, size) as comm:
            assert comm.stats() == {"carried": {}, "handed_on": {}, "waited_for_s": [0.0] * size}
            whole = np.ones((size, 5), np.float32)
            comm.all_reduce(whole)
            comm.all_reduce(whole[:, 0])
            comm.reduce_scatter(whole, out=whole[rank])
            comm.all_gather(np.ones(2, bool), out=np.ones(2 * size, bool))
            comm.broadcast(whole[0])
            comm.barrier()
            with pytest.raises(p2ptree.MismatchError):
                comm.reduce(whole, root=rank)
        return json.loads(json.dumps(comm.stats()))["carried"]

    assert run_ranks(work, 3) == 3 * [
        {
            "all_reduce": {"calls": 2, "bytes": 72},
            "reduce_scatter": {"calls": 1, "bytes": 60},
            "all_gather": {"calls": 1, "bytes": 6},
            "broadcast": {"calls": 1, "bytes": 20},
        }
    ]


@pytest.mark.parametrize("slowest", [0, 2])
def test_a_wait_is_laid_on_the_rank_that_came_last(slowest):
    def work(name, rank, size):
        with p2ptree.Communicator(name, rank, size) as comm:
            for count in (1, 100_000):
                time.sleep(0.4 if rank == slowest else 0.2 * (rank == 1))
                comm.all_reduce(np.ones(count))
            return comm.stats()["waited_for_s"]

    waits = np.array(run_ranks(work, 3))
    assert waits.sum(axis=0).argmax() == waits[1].argmax() == waits[2 - slowest].argmax() == slowest
    assert waits[slowest].sum() < waits[1].sum() < waits[2 - slowest].sum() and not waits.diagonal().any()
