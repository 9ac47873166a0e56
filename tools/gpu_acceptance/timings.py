"""Timings that `p2ptree bench` has no flags for: `sweep SIZE` and `copy SIZE`. Each prints JSON lines."""

import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import cupy

from gpu_acceptance.steps import TIMEOUT_S
from p2ptree.cli.options import parse_size
from p2ptree.runtime.cuda.opening import Sizing, sizing
from p2ptree.trials import buffers, table
from p2ptree.trials.bench import Bench, Comparison, Rival
from p2ptree.trials.exact import Pattern
from p2ptree.trials.site import Site, Wish, choose_site, opened
from p2ptree.trials.sweep import Repeats, Sweep, sizes_between, timed

_REPEATS = Repeats(warmups=2, iterations=10, checks=1)
_DEVICES_ON_ONE_GPU = 2
# One change at a time, from the defaults.
_CHANGES: list[dict[str, int]] = [
    {},
    *({"least_blocks": blocks, "most_blocks": blocks} for blocks in (4, 8, 16, 32, 64)),
    *({"most_threads": threads} for threads in (128, 256)),
    *({"passes_per_slot": passes} for passes in (1, 2, 8)),
]


class DeviceCopy:
    """The least that an allreduce within one GPU must do: read and write each array once."""

    name = "copy"
    method = "a device-to-device copy of each array."

    def measure(self, arrays: Sequence[Any], pattern: Pattern, repeats: Repeats) -> Comparison:
        copies = [cupy.empty_like(array) for array in arrays]

        def copy() -> None:
            for target, array in zip(copies, arrays, strict=True):
                target.data.copy_from_device_async(array.data, array.nbytes)

        def count_wrong() -> int:
            pairs = zip(buffers.fetched(copies), buffers.fetched(arrays), strict=True)
            return sum(int((copied != array).sum()) for copied, array in pairs)

        wait, refill = partial(buffers.wait_for, arrays), partial(buffers.fill, arrays, pattern)
        return Comparison(timed(copy, wait, refill, count_wrong, repeats))

    def close(self) -> None:
        """It holds nothing."""


def measured(site: Site, sizes: tuple[int, ...], rival: Rival | None = None) -> dict[str, Any]:
    with opened(site, site.topology, site.devices, "auto", TIMEOUT_S) as ready:
        bench = Bench(site, Sweep(sizes, ("float32",), ("sum",), _REPEATS), ready, rival)
        # A card may have no room for what the sizing asks, so what was launched is recorded too.
        fabric = ready.reducer._engines.engine_for(site.gpus(site.devices)).fabric  # type: ignore[union-attr]
        launch = {"sizing": asdict(sizing), "tuning": asdict(fabric.layout.tuning)}
        return launch | table.document(bench, list(bench.rows()))


def swept(site: Site, largest: int) -> Iterator[dict[str, Any]]:
    for change in _CHANGES:
        vars(sizing).update(asdict(Sizing(**change)))
        yield {"change": change} | measured(site, (largest >> 8, largest >> 4, largest))


def main(job: str, size: str) -> int:
    largest = parse_size(size, "SIZE")
    site = choose_site(None, Wish("cuda"), _DEVICES_ON_ONE_GPU, share_one_gpu=True)
    if job == "sweep":
        results = swept(site, largest)
    else:
        results = iter([measured(site, sizes_between(8, largest, 4, None), DeviceCopy())])
    wrong = 0
    for result in results:
        print(json.dumps(result), flush=True)
        wrong += sum(row["wrong"] for row in result["rows"])
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
