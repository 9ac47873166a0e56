"""Times the host's side of a repeated GPU call, beside a bare CuPy launch on each of the same GPUs.

    tools/virtual-gpus dgx-a100 -- python tools/benchmarks/host_time.py

Kernels are held back meanwhile, so that they take no core from the host.
"""

import time
import uuid
from collections.abc import Callable
from statistics import median

import cupy
import virtual_gpus

import p2ptree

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


def main() -> None:
    rows = {}
    for count in (2, 4, 8):
        arrays = [zeros_on(gpu) for gpu in range(count)]
        with p2ptree.Reducer() as reducer:
            rows[f"Reducer, {count} GPUs"] = beside_bare_launches(
                lambda: reducer.all_reduce(arrays),  # noqa: B023
                reducer.synchronize,
                range(count),
            )
    with p2ptree.Communicator(str(uuid.uuid4()), 0, 1, device=0) as comm:
        rows["Communicator"] = beside_bare_launches(
            lambda: comm.all_reduce(arrays[0]), comm.synchronize, range(1)
        )
    print("| microseconds a device | call | bare launch | beyond it |\n|---|--:|--:|--:|")
    for name, (call_us, bare_us) in rows.items():
        print(f"| {name} | {call_us:.1f} | {bare_us:.1f} | {call_us - bare_us:.1f} |")


if __name__ == "__main__":
    main()
