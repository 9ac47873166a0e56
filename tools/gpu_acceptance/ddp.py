"""A rank under torchrun, on `cuda` or `cpu`: DDP and FSDP must train as one process does."""

import copy
import json
import os
import sys
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import p2ptree.torch
from gpu_acceptance.captured import replays_exactly

_STEPS = 5
_ROWS_A_RANK = 16
_TOLERANCE = 1e-9  # in float64, where only the order of the sums differs


def trained(model: nn.Module, batch: torch.Tensor) -> torch.Tensor:
    optimiser = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(_STEPS):
        optimiser.zero_grad()
        (model(batch[:, 1:]) - batch[:, :1]).square().mean().backward()
        optimiser.step()
    whole = (part.full_tensor() if isinstance(part, DTensor) else part for part in model.parameters())
    return nn.utils.parameters_to_vector(whole).detach()


def main(device_type: str) -> None:
    dist.init_process_group("p2ptree", timeout=timedelta(seconds=30))
    rank, size, device = dist.get_rank(), dist.get_world_size(), torch.device("cpu")
    if device_type == "cuda":
        device = torch.device("cuda", rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
    torch.manual_seed(0)
    layers = nn.Linear(63, 512), nn.Tanh(), nn.Linear(512, 512), nn.Tanh(), nn.Linear(512, 1)
    model = nn.Sequential(*layers).to(device, torch.float64)
    batch = torch.randn(size * _ROWS_A_RANK, 64).to(device, torch.float64)
    expected = trained(copy.deepcopy(model), batch)

    for path in ("backend", "hook", "fsdp"):
        parallel: Any = copy.deepcopy(model)
        if path == "fsdp":
            mesh = DeviceMesh.from_group(dist.distributed_c10d._get_default_group(), device_type)
            for module in (parallel[2], parallel):
                fully_shard(module, mesh=mesh)
        else:
            parallel = DistributedDataParallel(parallel, bucket_cap_mb=1)
        if path == "hook":
            parallel.register_comm_hook(
                p2ptree.torch.HookState(dist.group.WORLD), p2ptree.torch.allreduce_hook
            )
        parameters = trained(parallel, batch.chunk(size)[rank])
        first_ranks = parameters.clone()
        dist.broadcast(first_ranks, 0)
        error, same = (parameters - expected).abs().max().item(), torch.equal(parameters, first_ranks)
        result = {"path": path, "rank": rank, "device": str(device), "error": error, "same_as_rank_0": same}
        os.write(1, f"{json.dumps(result)}\n".encode())  # in one piece, since the ranks share the file
        if not (same and error < _TOLERANCE):
            raise SystemExit(f"rank {rank}'s parameters are wrong with the {path}")
    # NCCL refuses two ranks on one GPU.
    if device_type == "cuda" and not replays_exactly(device, with_nccl=size <= torch.cuda.device_count()):
        raise SystemExit(f"rank {rank}'s replayed calls are wrong")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
