"""Scripts that end without closing anything."""

import sys

from trainers import mpiexec, run

# Two ranks for the price of one import.
TORCH_SCRIPT = """
import ctypes, os, torch, torch.distributed as dist, p2ptree.torch

def status(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

for counts, machines in (((1 << 20, 1 << 20), 2), ((1, 2), 1)):
    pids = []
    for rank in range(2):
        pids.append(os.fork())
        if not pids[-1]:
            if rank and machines == 2:
                assert ctypes.CDLL(None).unshare(0x10000000) == 0  # a user namespace
            store = dist.FileStore(f"store{counts[1]}")
            dist.init_process_group("p2ptree", store=store, rank=rank, world_size=2)
            if rank == 0 and machines == 2:
                if not (child := os.fork()):
                    raise SystemExit
                assert status(child) == 0
            work = dist.all_reduce(torch.ones(counts[rank]), async_op=True)
            raise SystemExit
    print("statuses", [status(pid) for pid in pids], flush=True)
"""

MPI_SCRIPT = """
import numpy, p2ptree, trainers
from mpi4py import MPI

trainers.split_into_machines(MPI.COMM_WORLD, [0, 1])
comm, array = p2ptree.mpi.communicator(MPI.COMM_WORLD), numpy.ones(1)
comm.all_reduce(array)
MPI.Finalize()
print(f"sum {array[0]}")
"""


def test_queued_torch_calls_finish_at_exit_and_their_errors_fail_the_process():
    output = run([sys.executable, "-c", TORCH_SCRIPT])
    agreeing, disagreeing = output.split("statuses [0, 0]")
    assert "p2ptree" not in agreeing
    assert disagreeing.count("MismatchError") == 2 and "statuses [1, 1]" in disagreeing


def test_mpi_may_be_finalized_before_the_communicator_is_closed():
    assert run(mpiexec(2, "-c", MPI_SCRIPT)).count("sum 2.0") == 2
