"""Inputs whose sum depends on the order of adding, the calls made on them, and digests of the results."""

import hashlib
import json
import multiprocessing
import zlib
from functools import cache

import ml_dtypes
import numpy as np

FLOATS = ("float16", "bfloat16", "float32", "float64")
TYPES = (*FLOATS, "int8", "uint8", "int32", "int64")
OPS = ("sum", "avg", "prod", "min", "max")
# The first goes in one shot in every type, and the second in none. The third takes several chunks and pieces.
SMALL, LARGE, HUGE = 251, 12_301, 1_100_003
# The shapes, types and missing devices of a list for `average`.
GRADIENTS = (
    ((7, 9), "float32", ()),
    ((), "float32", ()),
    ((LARGE,), "float32", (1,)),
    ((33,), "float16", (0,)),
    ((5, 41), "bfloat16", ()),
    ((SMALL,), "float64", ()),
    ((19,), "int64", ()),
)


@cache
def _rough(rank, count, name):
    word = (np.arange(count, dtype=np.uint64) + np.uint64(1 + (rank << 32))) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        word = (word ^ (word >> np.uint64(shift))) * np.uint64(factor)
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    if name in FLOATS:
        fraction, width = (
            {"float16": 10, "bfloat16": 7, "float32": 23, "float64": 52}[name],
            8 * dtype.itemsize,
        )
        # Magnitudes are from 1/4 to 4, so that no product overflows, and every 16th value is subnormal.
        exponent = (word >> np.uint64(62)) + np.uint64((1 << width - fraction - 2) - 3)
        exponent[15::16] = 0
        word = (word & np.uint64((1 << width - 1) + (1 << fraction) - 1)) | (exponent << np.uint64(fraction))
    return word.astype(f"u{dtype.itemsize}").view(dtype)


def rough(rank, count, name="float32"):
    return _rough(rank, count, name).copy()


def messages(huge=True):
    """(type, count, ops)"""
    yield from ((name, count, OPS) for name in TYPES for count in (SMALL, LARGE))
    yield from (("float32", count, OPS[:1]) for count in (0, 1, *[HUGE] * huge))


def gradients(rank):
    return [
        None if rank in missing else rough(rank, int(np.prod(shape)), name).reshape(shape)
        for shape, name, missing in GRADIENTS
    ]


def strided(array):
    """Every other column of a matrix, transposed."""
    return array[: len(array) // 10 * 10].reshape(-1, 10)[:, ::2].T


class Digests(dict):
    """One device's CRC-32 of each case's results."""

    def add(self, case, *arrays):
        for array in arrays:
            content = (array.get() if hasattr(array, "get") else array).tobytes()
            self[case] = zlib.crc32(content, self.get(case, 0))


def of_all(devices):
    return {
        case: hashlib.sha256(repr([device[case] for device in devices]).encode()).hexdigest()[:12]
        for case in devices[0]
    }


def communicate(comm, place=np.asarray, huge=True):
    """One rank's digests. `place` puts an input where it is to be."""
    digests, rank = Digests(), comm.rank
    for name, count, ops in messages(huge):
        for turn, op in enumerate(ops):
            everywhere, at_root = (place(rough(rank, count, name)) for _ in range(2))
            comm.all_reduce(everywhere, op=op)
            comm.reduce(at_root, op=op, root=(turn + 1) % comm.size)
            digests.add(f"all_reduce {count} {name}", everywhere)
            digests.add(f"reduce {count}", at_root)
        copied = place(rough(rank, count, name))
        comm.broadcast(copied, root=comm.size - 1)
        digests.add("broadcast", copied)
    for count in (SMALL, LARGE):
        whole = place(rough(rank, count))
        comm.all_reduce(strided(whole))
        comm.reduce(whole[::3], root=1)
        comm.broadcast(whole[1::5])
        digests.add("strided", whole)
    digests.add("average", *comm.average([own if own is None else place(own) for own in gradients(rank)]))
    comm.synchronize()
    return digests


def fork(function, size):
    """What `function(rank)` gives in each of `size` processes."""
    context = multiprocessing.get_context("fork")
    readers = []
    for rank in range(size):
        reader, writer = context.Pipe(duplex=False)
        context.Process(target=lambda: writer.send(function(rank)), daemon=True).start()  # noqa: B023
        writer.close()
        readers.append(reader)
    return [reader.recv() for reader in readers]


def show(ranks):
    """Prints the digests of each setting, from those of the ranks that took part in it."""
    settings = dict.fromkeys(setting for rank in ranks for setting in rank)
    print(json.dumps({key: of_all([rank[key] for rank in ranks if key in rank]) for key in settings}))
