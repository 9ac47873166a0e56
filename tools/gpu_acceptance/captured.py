"""Part of a rank under torchrun: torch.distributed's calls, captured in a CUDA graph and replayed."""

import torch
import torch.distributed as dist

_COUNT = 300_001


def replays_exactly(device: torch.device, with_nccl: bool) -> bool:
    """An asynchronous call runs on the group's own stream, so the graph has our calls on two streams."""
    rank, size = dist.get_rank(), dist.get_world_size()
    first, second = torch.zeros(2, _COUNT, device=device)
    gathered, swapped = torch.zeros(2, size * _COUNT, device=device)
    part = torch.zeros(_COUNT, device=device)

    def calls() -> None:
        dist.all_gather_into_tensor(gathered, first)
        dist.reduce_scatter_tensor(part, gathered)
        if with_nccl:
            dist.all_to_all_single(swapped, gathered)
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
        expected = [(first, value * size), (second, value * (size - 1)), (swapped, value * with_nccl)]
        expected += [(gathered, value), (part, value * size)]
        exact &= all(bool((tensor == wanted).all()) for tensor, wanted in expected)
    return exact
