"""Times the host's side of repeated GPU calls, beside a bare CuPy launch on each of the same GPUs.

    tools/virtual-gpus dgx-a100 -- python tools/benchmarks/host_time.py

Kernels are held back meanwhile, so that they take no core from the host. The rows take turns, so that a
change in the host's speed meets all of them alike.
"""

import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from statistics import median

import cupy

import p2ptree
import virtual_gpus

ROUNDS, CALLS, GPUS = 15, 40, 8
EMPTY = cupy.RawKernel('extern "C" __global__ void empty() {}', "empty")


@dataclass
class Row:
    name: str
    call: Callable[[], None]
    wait: Callable[[], None]
    gpu_count: int
    streams: Sequence["cupy.cuda.Stream"]
    calls_us: list[float] = field(default_factory=list)  # a device, as are the next
    bare_launches_us: list[float] = field(default_factory=list)

    def bare_launch(self) -> None:
        for gpu in range(self.gpu_count):
            cupy.cuda.runtime.setDevice(gpu)
            EMPTY((1,), (32,), ())

    def take_turn(self) -> None:
        for gpu, stream in enumerate(self.streams):
            with cupy.cuda.Device(gpu):
                stream.use()
        for function, samples in ((self.call, self.calls_us), (self.bare_launch, self.bare_launches_us)):
            function()
            self.wait()
            with virtual_gpus.paused():
                for _ in range(CALLS):
                    started = time.perf_counter()
                    function()
                    samples.append((time.perf_counter() - started) / self.gpu_count * 1e6)
            self.wait()
            for gpu in range(self.gpu_count):
                cupy.cuda.Device(gpu).synchronize()


def open_rows(closing: ExitStack) -> list[Row]:
    arrays, others = [], []
    for gpu in range(GPUS):
        with cupy.cuda.Device(gpu):
            arrays.append(cupy.zeros(256, "float32"))
            others.append(cupy.cuda.Stream(non_blocking=True))
    comm = closing.enter_context(p2ptree.Communicator(str(uuid.uuid4()), 0, 1, device=0))
    callers = [("`Communicator`", comm, arrays[0], 1)]
    callers += [
        (f"`Reducer`, {count} GPUs", closing.enter_context(p2ptree.Reducer()), arrays[:count], count)
        for count in (2, GPUS)
    ]
    streams = {"default": [cupy.cuda.Stream.null] * GPUS, "another": others}
    return [
        Row(
            f"{name} | `{method}` | {stream}",
            partial(getattr(caller, method), argument),
            caller.synchronize,
            count,
            streams[stream],
        )
        for (name, caller, argument, count), method, stream in product(
            callers, ("all_reduce", "broadcast"), streams
        )
    ]


def main() -> None:
    with ExitStack() as closing:
        rows = open_rows(closing)
        for row in rows * ROUNDS:
            row.take_turn()
    print("| microseconds a device | call | stream | in all | bare launch | beyond it |")
    print("|---|---|---|--:|--:|--:|")
    for row in rows:
        call_us, bare_us = median(row.calls_us), median(row.bare_launches_us)
        print(f"| {row.name} | {call_us:.1f} | {bare_us:.1f} | {call_us - bare_us:.1f} |")


if __name__ == "__main__":
    main()
