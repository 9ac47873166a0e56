"""A rank's contestants in tools/benchmarks/collectives.py. Each checks one call before it is timed."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import ml_dtypes
import numpy as np

Timed = tuple[None, Callable[[], object]]
Bind = Callable[[Any, Any], Callable[[], object]]  # from a rank's input and output to its call
ODD_BYTES = 4 << 20  # this size is of 16-bit values, with an odd number of them in a part
LAYERS, WIDTH, TOKENS = 4, 256, 32  # 12 MiB of parameters


def checked(
    collective: str, bind: Bind, rank: int, size: int, count: int, short: Any = ml_dtypes.bfloat16
) -> Timed:
    """`count` is a quarter of the whole array's bytes. The root is rank 0, and its calls are in place."""
    dtype, length = (short, 2 * count // size | 1) if 4 * count == ODD_BYTES else (np.float32, count // size)
    pattern = np.resize(np.arange(31).astype(dtype), (size, length))
    whole, part = (pattern * dtype(rank + 1)).ravel(), np.zeros(length, dtype)
    total = pattern * dtype(size * (size + 1) // 2)
    if collective == "reduce_scatter":
        source, target, expected = whole, part, total[rank]
    elif collective == "all_gather":
        source, target, expected = pattern[rank].copy(), whole, pattern
    else:
        source = target = whole
        expected = pattern if collective == "broadcast" else whole.copy() if rank else total
    call = bind(source, target)
    call()
    assert np.array_equal(target, expected.ravel()), f"wrong {collective}"
    source[:] = 0
    return None, call


def of_communicator(comm: Any) -> dict[str, Callable[[int], Timed]]:
    binds: dict[str, Bind] = {
        "reduce_scatter": lambda source, target: partial(comm.reduce_scatter, source, out=target),
        "all_gather": lambda source, target: partial(comm.all_gather, source, out=target),
        "reduce": lambda source, _: partial(comm.reduce, source, root=0),
        "broadcast": lambda source, _: partial(comm.broadcast, source, 0),
    }
    return {name: partial(checked, name, bind, comm.rank, comm.size) for name, bind in binds.items()}


def of_mpi(world: Any) -> dict[str, Callable[[int], Timed]]:
    """Open MPI has no bfloat16, so it sums int16. It has two reduce-scatters, with different algorithms."""
    from mpi4py import MPI

    def reduce(array: Any, _: Any) -> Callable[[], object]:
        return partial(world.Reduce, *((array, None) if world.rank else (MPI.IN_PLACE, array)))

    binds: dict[str, Bind] = {
        "reduce_scatter": lambda source, target: partial(world.Reduce_scatter_block, source, target),
        "reduce_scatter/by counts": lambda source, target: partial(
            world.Reduce_scatter, source, target, [len(target)] * world.size
        ),
        "all_gather": lambda source, target: partial(world.Allgather, source, target),
        "reduce": reduce,
        "broadcast": lambda source, _: partial(world.Bcast, source),
    }
    return {
        name: partial(checked, name.partition("/")[0], bind, world.rank, world.size, short=np.int16)
        for name, bind in binds.items()
    }


def of_torch(groups: dict[str, Any]) -> dict[str, Callable[[int], Timed]]:
    import torch
    import torch.distributed as dist

    def tensor_of(array: Any) -> Any:
        is_short = array.itemsize == 2
        return (
            torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
            if is_short
            else torch.from_numpy(array)
        )

    def bind(function: Any, group: Any, source: Any, target: Any) -> Callable[[], object]:
        return partial(function, tensor_of(target), tensor_of(source), group=group)

    @cache
    def training(backend: str, _: int) -> Timed:
        from torch.distributed.fsdp import fully_shard

        torch.manual_seed(0)
        layer = partial(torch.nn.TransformerEncoderLayer, WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True)
        model = torch.nn.Sequential(*(layer() for _ in range(LAYERS)))
        for module in (*model, model):
            fully_shard(module, mesh=dist.DeviceMesh.from_group(groups[backend], "cpu"))
        optimizer, batch = torch.optim.SGD(model.parameters(), lr=1e-3), torch.randn(1, TOKENS, WIDTH)

        def step() -> None:
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()

        return None, step

    contestants: dict[str, Callable[[int], Timed]] = {}
    for backend, group in groups.items():
        contestants[f"fsdp/{backend}"] = partial(training, backend)
        for name in ("reduce_scatter", "all_gather"):
            bound = partial(bind, getattr(dist, f"{name}_single"), group)
            contestants[f"{name}/{backend}"] = partial(checked, name, bound, group.rank(), group.size())
    return contestants
