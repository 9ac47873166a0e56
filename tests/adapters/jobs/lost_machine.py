"""Two machines lose each other in the middle of a large allreduce, and the survivors must exit.

It runs in a network namespace of its own, so taking loopback down cuts the link.
"""

import os
import signal
import subprocess
import sys
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from trainers import enter_namespace, namespace

import p2ptree.torch

LOSSES = {
    "killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "cut": lambda: os.write(cut_writer, b"!"),
}


def run_rank(rank, loss):
    signal.alarm(100)
    dist.init_process_group("p2ptree", None, timedelta(seconds=100), 2, rank, dist.FileStore(loss))
    tensor = torch.ones(8 << 20)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1.5))
    if rank == 1:
        threading.Timer(0.05, LOSSES[loss]).start()
    with pytest.raises(p2ptree.PeerError, match=f"rank {1 - rank} "):
        while True:
            dist.all_reduce(tensor, dist.ReduceOp.MAX)
    if loss == "cut" and rank == 0:
        dist.destroy_process_group()
    sys.exit()


cut_reader, cut_writer = os.pipe()
for loss, statuses in (("killed", [0, -signal.SIGKILL]), ("cut", [0, 0])):
    children = []
    for rank in range(2):
        if not (child := os.fork()):
            if rank:
                with namespace("-r") as holder:
                    enter_namespace(holder, "user")
            run_rank(rank, loss)
        children.append(child)
    if loss == "cut":
        os.read(cut_reader, 1)
        subprocess.run(["ip", "link", "set", "lo", "down"], check=True)
    assert [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children] == statuses
    print("exited after the loss:", loss, flush=True)
