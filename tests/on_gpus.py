"""Helpers for tests that run where CuPy has GPUs. They use copies only, so no CuPy kernel is compiled."""

import itertools
import multiprocessing
import uuid
import warnings

import cupy
import numpy as np
from reference import exact_inputs, exact_result

import p2ptree


def upload(arrays, gpus):
    uploaded = []
    for array, gpu in zip(arrays, gpus, strict=False):
        with cupy.cuda.Device(gpu) as device:
            uploaded.append(cupy.asarray(array))
            device.synchronize()
    return uploaded


def download(arrays):
    return [array.get() for array in arrays]


def assert_all_equal(arrays, expected, context=""):
    for array in download(arrays):
        np.testing.assert_array_equal(array, expected, err_msg=str(context))


def spawn_ranks(function, size):
    context, name = multiprocessing.get_context("spawn"), str(uuid.uuid4())
    ranks = [context.Process(target=function, args=(name, rank, size)) for rank in range(size)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert [process.exitcode for process in ranks] == [0] * size


def communicate(name, rank, size):
    gpu = rank % cupy.cuda.runtime.getDeviceCount()
    warnings.filterwarnings("ignore", ".*share the GPU")
    with p2ptree.Communicator(name, rank, size, gpu, timeout=120) as comm:
        for count, root in zip((0, 1, 1027, 200_003), itertools.cycle(range(size))):
            inputs = exact_inputs(size, count)
            total = exact_result(inputs)
            for call, options, expected in (
                (comm.all_reduce, {}, total),
                (comm.reduce, {"root": root}, total if rank == root else inputs[rank]),
                (comm.broadcast, {"root": root}, inputs[root]),
            ):
                arrays = upload([inputs[rank]], [gpu])
                call(arrays[0], **options)
                assert_all_equal(arrays, expected)
        comm.barrier()
        loss = np.array(float(rank))
        comm.all_reduce(loss, "max")
        own, shared = upload(np.full((2, 5), 3.0), [gpu, gpu])
        averaged = comm.average([own if rank == 1 else None, None, shared])
        assert loss == size - 1 and averaged[1] is None
        np.testing.assert_array_equal(download(averaged[::2]), [[3 / size] * 5, [3] * 5])
