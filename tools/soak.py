"""Makes many mixed calls among three ranks, checks every value, and watches memory and descriptors.

.venv/bin/python tools/soak.py --calls 1000000
tools/virtual-gpus rtx3090x3-one-bridge -- python tools/soak.py --calls 10000 --gpus
.venv/bin/python tools/soak.py --huge        # one array of more than 2^31 elements; needs 8 GiB
"""

import argparse
import ctypes
import gc
import multiprocessing
import os
import random
import sys
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

import p2ptree
from p2ptree.runtime.calls.views import dtype_of
from p2ptree.runtime.tables import TYPE_NAMES

TYPES = list(map(dtype_of, range(len(TYPE_NAMES))))
SIZE = 3
LONGEST = 150_000
ALLOWED_GROWTH_KIB = 2048  # the allocator's own slack; a leak of 4 bytes a call would pass it in a million
OPS = {"sum": np.sum, "prod": np.prod, "min": np.min, "max": np.max}


def footprint() -> tuple[int, int]:
    """Private memory in use, in KiB, and descriptors. Shared scratch has a fixed size."""
    gc.collect()
    if cupy := sys.modules.get("cupy"):
        cupy.get_default_memory_pool().free_all_blocks()  # it caches the blocks of this tool's own arrays
    ctypes.CDLL(None).malloc_trim(0)
    resident_kib = int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0])
    return resident_kib, len(os.listdir("/proc/self/fd"))


def soak(name: str, rank: int, options: argparse.Namespace) -> None:
    library: Any = __import__("cupy") if options.gpus else np
    choices, values = (
        random.Random(options.seed),
        np.random.default_rng(options.seed).integers(0, 5, (SIZE, 2 * LONGEST)),
    )
    if options.gpus:
        library.cuda.Device(rank).use()
    with p2ptree.Communicator(name, rank, SIZE, rank if options.gpus else None) as comm:
        shared = comm.empty(8 * LONGEST, np.uint8)
        for call in range(options.calls):
            if call == options.calls // 5:
                before = footprint()
            count = choices.randrange(LONGEST if choices.random() < 0.02 else 300)
            start, dtype, root = choices.randrange(LONGEST), choices.choice(TYPES), choices.randrange(SIZE)
            inputs, op = values[:, start : start + count], choices.choice(list(OPS))
            array = library.asarray(inputs[rank].astype(dtype))
            if choices.random() < 0.2:
                array = shared.view(dtype)[:count]
                array[:] = inputs[rank]
            expected, kind = OPS[op](inputs, axis=0), choices.random()
            own = slice(rank * (count // SIZE), (rank + 1) * (count // SIZE))
            if kind < 0.1:
                comm.reduce_scatter(array[: count - count % SIZE], op, out=array[own])
                expected = np.r_[inputs[rank, : own.start], expected[own], inputs[rank, own.stop :]]
            elif kind < 0.2:
                comm.all_gather(array[own], out=array[: count - count % SIZE])
                owners = np.r_[np.repeat(range(SIZE), count // SIZE), np.full(count % SIZE, rank)]
                expected = inputs[owners, np.arange(count)]
            elif kind < 0.6:
                comm.all_reduce(array, op)
            elif kind < 0.75:
                comm.reduce(array, op, root=root)
                expected = expected if rank == root else inputs[rank]
            elif kind < 0.9:
                comm.broadcast(array, root)
                expected = inputs[root]
            elif kind < 0.95:
                comm.average([None, array])
                expected = inputs.sum(axis=0).astype(np.float64 if dtype == np.float64 else np.float32) / SIZE
            else:
                with suppress(p2ptree.MismatchError):  # on a GPU a mismatch would end the job
                    comm.barrier() if options.gpus or rank != root else comm.all_reduce(array)
                expected = inputs[rank]
            result = array if isinstance(array, np.ndarray) else array.get()
            assert np.array_equal(result, expected.astype(dtype)), f"call {call} is wrong on rank {rank}"
            del array
        growth_kib, descriptors = np.subtract(footprint(), before)
    print(f"rank {rank}: {options.calls} calls, none wrong; {growth_kib:+} KiB, {descriptors:+} descriptors")
    assert growth_kib <= ALLOWED_GROWTH_KIB and not descriptors


def huge(name: str, rank: int, options: argparse.Namespace) -> None:
    period = np.arange(251, dtype=np.uint8) % 80
    array = np.tile(period + rank, 2**31 // period.size + 1000)
    with p2ptree.Communicator(name, rank, SIZE) as comm:
        comm.all_reduce(array)
    rows = array.reshape(-1, period.size)
    assert (rows.min(axis=0) == 3 * period + 3).all() and (rows.max(axis=0) == 3 * period + 3).all()
    print(f"rank {rank}: {array.size:,} elements, none wrong")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--calls", type=int, default=1_000_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--gpus", action="store_true", help="give rank i GPU i")
    parser.add_argument("--huge", action="store_true")
    options, name = parser.parse_args(), str(uuid.uuid4())
    context = multiprocessing.get_context("spawn")
    ranks = [
        context.Process(target=huge if options.huge else soak, args=(name, r, options)) for r in range(SIZE)
    ]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    return int(any(process.exitcode for process in ranks))


if __name__ == "__main__":
    sys.exit(main())
