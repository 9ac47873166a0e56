"""Helpers for tests that run where CuPy has GPUs. They use copies only, so no CuPy kernel is compiled."""

import itertools
import multiprocessing
import time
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


def communicate_as_on_a_desktop(name, rank, size):
    """Few test machines have a display, and so the streams of any GPU are made to wait as if it had one."""
    runtime = cupy.cuda.runtime
    ask = runtime.deviceGetAttribute
    runtime.deviceGetAttribute = lambda key, gpu: key == runtime.cudaDevAttrKernelExecTimeout or ask(key, gpu)
    gpu = rank % runtime.getDeviceCount()
    warnings.filterwarnings("ignore", ".*share the GPU")
    (array,) = upload([np.ones(1000, np.float32)], [gpu])
    with cupy.cuda.Device(gpu), p2ptree.Communicator(name, rank, size, gpu, timeout=120) as comm:
        stream = cupy.cuda.Stream(non_blocking=True)
        stream.begin_capture()
        comm.all_reduce(array, stream=stream)
        graph = stream.end_capture()
        for _ in range(2):
            time.sleep(0.1 * rank)
            comm.all_reduce(array)
            graph.launch(stream)
        comm.synchronize()
        assert comm._endpoint._gpu.board.statuses[rank].ready_for
        assert rank or comm.stats()["waited_for_s"][1] > 0.05
    assert_all_equal([array], size**4)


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
            array, out = upload([inputs[rank], np.zeros_like(total)], [gpu, gpu])
            comm.all_reduce(array, out=out)
            np.testing.assert_array_equal(download([array, out]), [inputs[rank], total])
            whole, part = upload([np.resize(inputs[rank], (size, count)), np.zeros_like(total)], [gpu, gpu])
            comm.reduce_scatter(whole, out=part)
            comm.all_gather(part, out=whole)
            assert_all_equal([whole], np.resize(total, (size, count)))
        flags, whole = upload([np.array([rank == 1]), np.zeros(size, bool)], [gpu, gpu])
        comm.all_gather(flags, out=whole)
        assert_all_equal([whole], np.arange(size) == 1)
        assert comm.stats()["carried"]["reduce_scatter"] == {"calls": 4, "bytes": 4 * size * 201_031}
        comm.barrier()
        loss = np.array(float(rank))
        comm.all_reduce(loss, "max")
        own, shared = upload(np.full((2, 5), 3.0), [gpu, gpu])
        averaged = comm.average([own if rank == 1 else None, None, shared])
        assert loss == size - 1 and averaged[1] is None
        np.testing.assert_array_equal(download(averaged[::2]), [[3 / size] * 5, [3] * 5])
