"""Plays two machines of 3 and 2 ranks with network namespaces, and runs itself on them under torchrun."""

import os
import subprocess
import sys
from pathlib import Path

from trainers import namespace, torchrun

COUNT = 5_000_005


def launch():
    with namespace("-n") as holder:
        there = ["nsenter", "-n", "-t", str(holder)]
        subprocess.run(f"ip link add name wire type veth peer name wire netns {holder}".split(), check=True)
        launchers = []
        for node, (place, ranks) in enumerate((([], 3), (there, 2))):
            setup = f"ip addr add 192.0.2.{node + 1}/24 dev wire && ip link set wire up && ip link set lo up"
            subprocess.run([*place, "sh", "-c", setup], check=True)
            nodes = ["--nnodes=2", f"--node-rank={node}"]
            job = torchrun(ranks, __file__, address="192.0.2.1", options=nodes, shared_imports="torch")
            launchers.append(subprocess.Popen([*place, "env", "GLOO_SOCKET_IFNAME=wire", *job]))
        sys.exit(any([launcher.wait() for launcher in launchers]))  # noqa: C419 (waits for both)


def wire_bytes():
    (line,) = (line for line in Path("/proc/self/net/dev").read_text().splitlines() if "wire:" in line)
    counters = line.split(":")[1].split()
    return int(counters[0]), int(counters[8])


def work():
    import torch
    import torch.distributed as dist

    dist.init_process_group("p2ptree")
    rank, pattern = dist.get_rank(), torch.arange(COUNT, dtype=torch.float32) % 1001
    own, others = (0.6, 0.4) if rank < 3 else (0.4, 0.6)  # the machines' shares of the parts

    def count_bytes(call, arguments, expected_arrays):
        before = wire_bytes()
        dist.barrier()
        call(*arguments)
        dist.barrier()
        arrays = [(now - then) / pattern.nbytes for then, now in zip(before, wire_bytes(), strict=True)]
        assert all(1 <= a / b <= 1.1 for a, b in zip(arrays, expected_arrays, strict=True)), (call, arrays)
        if rank == 0:
            print(f"{call.__name__}: arrays received and sent: {arrays[0]:.3f} {arrays[1]:.3f}")
        dist.barrier()

    count_bytes(dist.all_reduce, [tensor := pattern * (rank + 1)], (1, 1))
    assert torch.equal(tensor, pattern * 15)
    part = torch.empty(COUNT // 5)
    count_bytes(dist.reduce_scatter_single, [part, pattern * (rank + 1)], (own, others))
    count_bytes(dist.all_gather_single, [tensor.zero_(), part], (others, own))
    assert torch.equal(tensor, pattern * 15)

    tensor = pattern * (rank + 1)
    dist.all_reduce(tensor, dist.ReduceOp.AVG, async_op=True).wait()
    assert torch.equal(tensor, pattern * 3)
    across = dist.new_group([1, 3, 4])
    if rank in (1, 3, 4):
        tensor = torch.tensor([rank])
        dist.all_reduce(tensor, group=across)
        assert tensor.item() == 8
    dist.barrier()
    if rank % 2:
        dist.destroy_process_group()


work() if "RANK" in os.environ else launch()
