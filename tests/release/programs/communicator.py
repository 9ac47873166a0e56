"""Five processes, of which the first 2, 3 and 5 make a job on the CPU."""

import os

import numpy as np
from bits import LARGE, SMALL, Digests, communicate, fork, rough, show

import p2ptree

JOB = f"release-{os.getpid()}"


def on_shared_arrays(comm):
    digests = Digests()
    for name, count in (("float32", SMALL), ("float32", LARGE), ("bfloat16", LARGE), ("float64", 150_001)):
        own = rough(comm.rank, count, name)
        shared = comm.empty(shape=count, dtype=own.dtype)
        for call in (
            lambda array: comm.all_reduce(array=array, op="avg", stream=None),
            lambda array: comm.all_reduce(array[3:-5]),
            lambda array: comm.reduce(array=array, op="sum", root=1, stream=None),
            lambda array: comm.broadcast(array=array, root=1, stream=None),
        ):
            shared[:] = own
            call(shared)
            digests.add(f"empty {count} {name}", shared)
        shared[:] = own
        mixed = shared if comm.rank else own
        comm.all_reduce(mixed)
        digests.add("empty and private", mixed)
    return digests


def raised(kind, call):
    try:
        call()
    except kind as error:
        return error
    raise AssertionError(f"no {kind.__name__}")


def use(rank):
    comm = p2ptree.Communicator(name=f"{JOB}-use", rank=rank, size=3, device=None, timeout=120)
    assert (comm.rank, comm.size, comm.device) == (rank, 3, None)
    kept = comm.empty((2, 3))
    kept[:] = rank
    comm.all_reduce(kept, "max")
    comm.reduce(kept, "sum")
    comm.broadcast(kept, 0)
    arrays = [np.full(4, 6.0) if rank == 1 else None, None]
    assert comm.average(arrays=arrays)[1] is None and arrays[0].tolist() == [2] * 4

    ones = np.ones(4 + (rank == 2))
    raised(p2ptree.MismatchError, lambda: comm.all_reduce(ones))
    kind = p2ptree.InputError if rank == 1 else p2ptree.MismatchError
    raised(kind, lambda: comm.all_reduce(ones[:4], "no such op" if rank == 1 else "sum"))
    assert (ones == 1).all()
    comm.barrier()
    if rank != 2:
        assert list(raised(p2ptree.PeerError, comm.barrier).ranks) == [2]
    comm.close()
    assert kept.dtype == np.float32 and kept.tolist() == [[6] * 3] * 2


def work(rank):
    results = {}
    for size in (5, 3, 2):
        if rank < size:
            with p2ptree.Communicator(f"{JOB}-{size}", rank, size, None, 120) as comm:
                results[f"{size} ranks"] = communicate(comm) | on_shared_arrays(comm)
    if rank < 3:
        use(rank)
    return results


show(fork(work, 5))
