"""Times the host's side of a repeated GPU call, beside a bare CuPy launch on each of the same GPUs.

    tools/virtual-gpus dgx-a100 -- python tools/benchmarks/host_time.py

Kernels are held back meanwhile, so that they take no core from the host.
"""

import time
import uuid
from collections.abc import Callable
from functools import partial
from statistics import median

import cupy

import p2ptree
import virtual_gpus

ROUNDS, CALLS = 15, 40


def beside_bare_launches(
    call: Callable[[], None], wait: Callable[[], None], gpus: range
) -> tuple[float, float]:
    """Microseconds a device, of the call and of the bare launches."""
    empty = cupy.RawKernel('extern "C" __global__ void empty() {}', "empty")

    def bare() -> None:
        for gpu in gpus:
            cupy.cuda.runtime.setDevice(gpu)
            empty((1,), (32,), ())

    times: dict[Callable[[], None], list[float]] = {call: [], bare: []}
    for _ in range(ROUNDS):
        for function, samples in times.items():
            function()
            wait()
            with virtual_gpus.paused():
                for _ in range(CALLS):
                    started = time.perf_counter()
                    function()
                    samples.append(time.perf_counter() - started)
            wait()
    return median(times[call]) / len(gpus) * 1e6, median(times[bare]) / len(gpus) * 1e6


def zeros_on(gpu: int) -> "cupy.ndarray":
    with cupy.cuda.Device(gpu):
        return cupy.zeros(256, "float32")


def measure() -> dict[str, tuple[float, float]]:
    rows, arrays = {}, [zeros_on(gpu) for gpu in range(8)]
    for count in (2, 8):
        with p2ptree.Reducer() as reducer:
            call = partial(reducer.all_reduce, arrays[:count])
            rows[f"`Reducer`, {count} GPUs"] = beside_bare_launches(call, reducer.synchronize, range(count))
    with p2ptree.Communicator(str(uuid.uuid4()), 0, 1, device=0) as comm:
        rows["`Communicator`"] = beside_bare_launches(
            partial(comm.all_reduce, arrays[0]), comm.synchronize, range(1)
        )
    return rows


def main() -> None:
    on_default, streams = measure(), []
    for gpu in range(8):
        with cupy.cuda.Device(gpu):
            streams.append(cupy.cuda.Stream(non_blocking=True).use())
    print("| microseconds a device | stream | call | bare launch | beyond it |\n|---|---|--:|--:|--:|")
    for stream, rows in (("default", on_default), ("another", measure())):
        for name, (call_us, bare_us) in rows.items():
            print(f"| {name} | {stream} | {call_us:.1f} | {bare_us:.1f} | {call_us - bare_us:.1f} |")


if __name__ == "__main__":
    main()
