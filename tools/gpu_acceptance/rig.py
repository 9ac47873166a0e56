"""Devices on this machine's GPUs, each with an array and a stream. With one GPU, they all share it."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar

import cupy

import p2ptree
from gpu_acceptance.steps import TIMEOUT_S
from p2ptree.topology import synthetic

T = TypeVar("T")
Route = Literal["peer", "host"]
ROUTES: tuple[Route, ...] = ("peer", "host")
GPUS: int = cupy.cuda.runtime.getDeviceCount()


class Rig:
    """On the `peer` route the reducer uses what peer access there is. Within one GPU, that is its memory."""

    def __init__(self, devices: int, route: Route, nbytes: int, *, on_one_gpu: bool = GPUS == 1) -> None:
        self.gpus = [0] * devices if on_one_gpu else list(range(devices))
        if on_one_gpu:
            self.topology = synthetic(devices, "all" if route == "peer" else "none")
        else:
            self.topology = p2ptree.probe(None if route == "peer" else "LOC")
        self.stream_of = self.on_each_gpu(lambda _: cupy.cuda.Stream(non_blocking=True))
        self.streams = [self.stream_of[gpu] for gpu in self.gpus]
        self.blocks = []
        for gpu in self.gpus:
            with cupy.cuda.Device(gpu):
                self.blocks.append(cupy.empty(nbytes, "uint8"))

    def reducer(self, plan: p2ptree.Plan | None = None) -> p2ptree.Reducer:
        return p2ptree.Reducer(self.topology, range(len(self.gpus)), timeout=TIMEOUT_S, plan=plan)

    def arrays(self, nbytes: int, dtype: Any) -> list[Any]:
        return [block[:nbytes].view(dtype) for block in self.blocks]

    def on_each_gpu(self, action: Callable[[int], T]) -> dict[int, T]:
        results = {}
        for gpu in dict.fromkeys(self.gpus):
            with cupy.cuda.Device(gpu):
                results[gpu] = action(gpu)
        return results
