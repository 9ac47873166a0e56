"""Three MPI ranks with GPUs: on one machine, then on two. A network namespace plays the second."""

import ctypes
import os

import cupy
import numpy as np
from bits import communicate, show
from mpi4py import MPI

import p2ptree

WORLD, CLONE_NEWNET = MPI.COMM_WORLD, 0x40000000
rank, results = WORLD.rank, {}

with p2ptree.mpi.communicator(WORLD) as comm:
    assert isinstance(comm, p2ptree.Communicator) and (comm.rank, comm.size, comm.device) == (rank, 3, None)
    results["one machine"] = communicate(comm, huge=False)

cupy.cuda.Device(rank).use()
with p2ptree.mpi.communicator(comm=WORLD, device="local", timeout=120) as comm:
    assert comm.device == rank
    stream, array, loss = cupy.cuda.Stream(), cupy.asarray(np.full(9, rank, np.float32)), np.ones(1)
    comm.all_reduce(array, stream=stream)
    comm.reduce(array, root=1, stream=stream.ptr)
    comm.broadcast(array, 1, stream=stream)
    comm.all_reduce(loss)
    comm.synchronize()
    assert (array.get() == 9).all() and loss == 3

# Two ranks get the same bits from any plan, so these do not depend on the planner.
name = WORLD.bcast(f"release-{os.getpid()}")
if rank < 2:
    with p2ptree.Communicator(name, rank, 2, device=rank, timeout=120) as comm:
        results["two GPUs"] = communicate(comm, cupy.asarray, huge=False)

if rank == 1:
    assert ctypes.CDLL(None).unshare(CLONE_NEWNET) == 0
    assert os.readlink("/proc/self/ns/net") != os.readlink(f"/proc/{os.getppid()}/ns/net")
with p2ptree.mpi.communicator(WORLD, None, 120) as comm:
    results["two machines"] = communicate(comm)

if everyone := WORLD.gather(results):
    show(everyone)
