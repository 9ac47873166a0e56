"""One rank of a CPU benchmark. It sleeps on its socket until it is told what to time."""

import os
import sys
import time
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from itertools import cycle
from multiprocessing.connection import Client
from typing import Any

import ml_dtypes
import numpy as np
import other_collectives

Contestant = Callable[
    [int], tuple[Any, Callable[[], object]]
]  # count -> an array, and a call that reduces it
LAYERS, WIDTH, BATCH = 6, 1024, 32  # 24 MiB of gradients


def pin(rank: int, size: int) -> None:
    cores = sorted(os.sched_getaffinity(0))
    if size <= len(cores):
        os.sched_setaffinity(0, [cores[rank]])


def mpi_contestants() -> tuple[int, int, dict[str, Contestant]]:
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    pin(world.rank, world.size)

    def contestant(count: int) -> tuple[Any, Callable[[], object]]:
        array = np.empty(count, np.float32)
        return array, partial(world.Allreduce, MPI.IN_PLACE, array)

    return world.rank, world.size, {"mpi": contestant, **other_collectives.of_mpi(world)}


def communicator_contestants(address: str, rank: int, size: int) -> dict[str, Contestant]:
    import p2ptree

    comm = p2ptree.Communicator(address, rank, size)
    pin(rank, size)

    def using(allocate: Callable[[int], Any]) -> Contestant:
        def contestant(count: int) -> tuple[Any, Callable[[], object]]:
            array = allocate(count)
            return array, partial(comm.all_reduce, array)

        return contestant

    def growth(count: int) -> tuple[Any, Callable[[], object]]:
        """Takes the whole array and a tenth of it in turn, with no pause in which the cores could move."""
        array = np.empty(count, np.float32)
        parts = cycle([array, array[: count // 10]])
        return array, lambda: comm.all_reduce(next(parts))

    def viewed(view: Callable[[Any], Any]) -> Contestant:
        def contestant(count: int) -> tuple[Any, Callable[[], object]]:
            array = np.empty(count, np.float32)
            return array, partial(comm.all_reduce, view(array))

        return contestant

    def bfloat16(count: int) -> tuple[Any, Callable[[], object]]:
        array = np.ones(2 * count, ml_dtypes.bfloat16)
        comm.all_reduce(array)
        assert (array == size).all(), "wrong sum"
        array[:] = 0
        return None, partial(comm.all_reduce, array)

    def with_out(count: int) -> tuple[Any, Callable[[], object]]:
        array, out = np.ones((2, count), np.float32)
        comm.all_reduce(array, out=out)
        assert (out == size).all(), "wrong sum"
        return None, partial(comm.all_reduce, array, out=out)

    return {
        "tensor": viewed(lambda array: import_module("torch").from_numpy(array)),
        "bfloat16": bfloat16,
        "out": with_out,
        "private": using(partial(np.empty, dtype=np.float32)),
        "empty": using(comm.empty),
        "growth": growth,
        **other_collectives.of_communicator(comm),
    }


def reducer_contestants(address: str, rank: int, size: int) -> dict[str, Contestant]:
    import p2ptree

    reducer = p2ptree.Reducer()

    def contestant(count: int) -> tuple[Any, Callable[[], object]]:
        arrays = [np.full(count, 0, np.float32) for _ in range(3)]
        return arrays[0], partial(reducer.all_reduce, arrays)

    return {"reducer": contestant}


def torch_contestants(address: str, rank: int, size: int) -> dict[str, Contestant]:
    import torch
    import torch.distributed as dist
    import torch.testing._internal.distributed.fake_pg

    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{address}.store{size}", rank=rank, world_size=size)
    groups = {"gloo": dist.group.WORLD, "p2ptree": dist.new_group(backend="p2ptree")}

    def all_reduce(backend: str, count: int) -> tuple[Any, Callable[[], object]]:
        array = np.empty(count, np.float32)
        return array, partial(dist.all_reduce, torch.from_numpy(array), group=groups[backend])

    @cache
    def training(backend: str | None, _: int) -> tuple[Any, Callable[[], object]]:
        model: torch.nn.Module = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
        if backend:
            model = torch.nn.parallel.DistributedDataParallel(model, process_group=groups[backend])
        batch = torch.randn(BATCH, WIDTH)

        def step() -> None:
            model.zero_grad(set_to_none=False)
            model(batch).square().mean().backward()

        step()
        step()  # DDP rebuilds its buckets after the first
        for parameter in model.parameters() if backend else ():
            assert parameter.grad is not None
            greatest = parameter.grad.clone()
            dist.all_reduce(greatest, dist.ReduceOp.MAX)
            assert torch.equal(greatest, parameter.grad), f"{backend} left the ranks with different gradients"
        return None, step

    fake = dist.new_group(backend="fake")
    return {
        **other_collectives.of_torch({**groups, "fake": fake}),
        "fake": lambda count: (None, partial(dist.all_reduce, torch.zeros(count), group=fake)),
        **{backend: partial(all_reduce, backend) for backend in groups},
        **{f"step-{backend}": partial(training, backend) for backend in (None, *groups)},
    }


def finishing_times(contestant: Contestant, count: int, calls: int, rank: int, size: int) -> list[float]:
    array, call = contestant(count)
    if array is not None:
        pattern = np.resize(np.arange(251, dtype=np.float32), count)
        np.multiply(pattern, rank + 1, out=array)
        call()
        assert np.array_equal(array, pattern * (size * (size + 1) // 2)), "wrong sum"
        array[:] = 0
    times, now = [], time.perf_counter
    for _ in range(calls):
        call()
        times.append(now())
    return times


def main(family: str, address: str, *place: str) -> None:
    if family == "mpi":
        rank, size, contestants = mpi_contestants()
    else:
        rank, size = map(int, place)
        families = {
            "torch": torch_contestants,
            "communicator": communicator_contestants,
            "reducer": reducer_contestants,
        }
        contestants = families[family](address, rank, size)
    with Client(address) as conductor:
        while order := conductor.recv():
            name, count, calls = order
            conductor.send(finishing_times(contestants[name], count, calls, rank, size))


if __name__ == "__main__":
    main(*sys.argv[1:])
