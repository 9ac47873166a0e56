"""Part of a rank under torchrun: torch.distributed's calls, captured in a CUDA graph and replayed."""

import torch
import torch.distributed as dist

_COUNT = 300_001


def replays_exactly(device: torch.device, with_nccl: bool) -> bool:
    """An asynchronous call runs on the group's own stream, so the graph has our calls on two streams."""
    rank, size = dist.get_rank(), dist.get_world_size()
    first, second = torch.zeros(2, _COUNT, device=device)
    gathered = torch.zeros(size * _COUNT, device=device)

    def calls() -> None:
        if with_nccl:
            dist.all_gather_into_tensor(gathered, first)
        work = dist.all_reduce(first, async_op=True)
        dist.all_reduce(second, dist.ReduceOp.MAX)
        work.wait()

    calls()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        calls()
    exact = True
    for value in (1, 2, 3):
        first.fill_(value)
        second.fill_(value * rank)
        graph.replay()
        expected = [(first, value * size), (second, value * (size - 1)), (gathered, value * with_nccl)]
        exact &= all(bool((tensor == wanted).all()) for tensor, wanted in expected)
    return exact
