"""The CUDA engine on whatever GPUs this process sees. Where there are too few, devices share a GPU."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import cupy
import numpy as np
import pytest
from on_gpus import assert_all_equal, communicate, communicate_as_on_a_desktop, download, spawn_ranks, upload
from reference import (
    FLOATS,
    INTEGERS,
    OPS,
    assert_same_bits,
    exact_inputs,
    exact_result,
    planned_result,
    rough_inputs,
)

import p2ptree
from p2ptree.runtime.tables import ALL_REDUCE, REDUCE_SCATTER, ROOT, SLOTS
from p2ptree.topology import synthetic

GPUS = cupy.cuda.runtime.getDeviceCount()
PERIOD = 65521  # a prime, so that a misplaced chunk does not land on its twin


def spread(devices):
    return [device % GPUS for device in range(devices)]


def counts_for(reducer, collective=ALL_REDUCE):
    """Empty, tiny, ragged, each side of every change of plan, and several times all of the rings."""
    engine = reducer._engines.latest
    layout = engine.fabric.layout
    *smaller, largest = (program for program in layout.programs if program.collective == collective)
    limits = [program.max_nbytes for program in smaller]
    roots = [lane for lane in largest.lanes if lane.role == ROOT]
    slices = sum(collective == ALL_REDUCE or lane.owner == 0 for lane in roots)
    ring_bytes = SLOTS * layout.tuning.slot_bytes * slices
    edges = [limit // 4 + extra for limit in limits if limit < 2**20 for extra in (0, 1)]
    return [0, 1, 1027, *edges, 3 * ring_bytes // 4 + 5]


@pytest.mark.parametrize("devices", range(1, 9))
def test_sums_are_exact_for_every_count_of_devices(devices):
    for algorithm in ("auto", "pairing"):
        with p2ptree.Reducer(algorithm=algorithm, timeout=60) as reducer:
            reducer.all_reduce(upload(exact_inputs(devices, 1), spread(devices)))
            for count in counts_for(reducer):
                # On real cards the largest is over 100 MB, so one period is made and repeated.
                inputs = exact_inputs(devices, min(count, PERIOD))
                arrays = upload((np.resize(values, count) for values in inputs), spread(devices))
                reducer.all_reduce(arrays)
                expected = np.resize(exact_result(inputs), count)
                if not all(np.array_equal(array.get(), expected) for array in arrays):
                    assert_all_equal(arrays, expected, (algorithm, count))  # far slower, and says where


def own_parts(wholes):
    return [whole.reshape(len(wholes), -1)[rank] for rank, whole in enumerate(wholes)]


@pytest.mark.parametrize("devices", [1, 2, 3, 5, 8])
def test_parts_are_exact_for_every_count_of_devices(devices):
    with p2ptree.Reducer(timeout=60) as reducer:
        reducer.all_reduce(upload(exact_inputs(devices, 1), spread(devices)))
        for count in counts_for(reducer, REDUCE_SCATTER)[1:]:
            inputs = exact_inputs(devices, min(devices * count, PERIOD))
            wholes = upload((np.resize(values, devices * count) for values in inputs), spread(devices))
            reducer.reduce_scatter(wholes, out=own_parts(wholes))
            reducer.all_gather(own_parts(wholes), out=wholes)
            expected = np.resize(exact_result(inputs), devices * count)
            assert all(np.array_equal(whole.get(), expected) for whole in wholes), count


@pytest.mark.parametrize("collective", ["all_reduce", "reduce", "broadcast", "reduce_scatter", "all_gather"])
def test_a_lone_device_copies_all_of_its_array_to_out(collective):
    with p2ptree.Reducer(timeout=60) as reducer:
        for count in (1, 40_001, 1_100_003):
            values = np.arange(count, dtype=np.float32)
            array, out = upload([values, np.full_like(values, np.nan)], [0, 0])
            getattr(reducer, collective)([array], out=[out])
            assert_all_equal([array, out], values)


@pytest.mark.parametrize("algorithm", ["auto", "pairing", "forest"])
def test_odd_parts_have_the_cpus_bits_and_only_out_is_written(algorithm):
    machine = p2ptree.probe() if GPUS >= 5 else synthetic(5, "none")
    devices = [4, 0, 3, 1, 2]
    gpus = [device % GPUS for device in devices]
    with p2ptree.Reducer(machine, devices, algorithm, timeout=60) as reducer:
        for dtype, op in zip(itertools.cycle(FLOATS + INTEGERS), OPS * 3 + ("avg",), strict=False):
            count = 9001 if op == "avg" else 203
            inputs = (rough_inputs if dtype in FLOATS else exact_inputs)(5, 5 * count, dtype)
            on_cpu, guarded = np.empty((5, count), dtype), upload(np.ones((5, count + 2), dtype), gpus)
            wholes, parts = upload(inputs, gpus), [array[1:-1] for array in guarded]
            reducer.reduce_scatter(inputs, op, out=list(on_cpu))
            reducer.reduce_scatter(wholes, op, out=parts)
            assert_same_bits(np.array(download(guarded)), np.pad(on_cpu, [(0, 0), (1, 1)], constant_values=1))
            assert_same_bits(np.array(download(wholes)), np.array(inputs))
            reducer.all_gather(parts, out=wholes)
            assert_same_bits(np.array(download(wholes)), np.array([on_cpu.ravel()] * 5))


def test_strided_arrays_of_any_type_are_gathered():
    for dtype in ("bool", "int16", "complex128"):
        values = (np.arange(30).reshape(3, 10) % 4).astype(dtype)
        wholes = upload(np.zeros((3, 10, 3), dtype), spread(3))
        with p2ptree.Reducer(timeout=60) as reducer:
            reducer.all_gather(upload(values, spread(3)), out=[whole.T for whole in wholes])
        assert_all_equal(wholes, values.T)


@pytest.fixture(scope="module", params=["one-shot", "pairing", "forest"])
def five(request):
    """A reducer of five devices with one plan for all sizes. It needs no peer access."""
    algorithm = "auto" if request.param == "one-shot" else request.param
    plan = p2ptree.plan(synthetic(5, "none"), algorithm=algorithm, nbytes=8)
    assert plan.algorithm == request.param
    with p2ptree.Reducer(plan=plan, timeout=60) as reducer:
        yield reducer


def test_every_op_on_every_type(five):
    for dtype, op in itertools.product(FLOATS + INTEGERS, OPS):
        inputs = exact_inputs(5, 1203, dtype)
        arrays = upload(inputs, spread(5))
        five.all_reduce(arrays, op)
        assert_all_equal(arrays, exact_result(inputs, op), (dtype, op))


def test_random_floats_have_the_cpus_bits_subnormals_included(five):
    for dtype, op in itertools.product(FLOATS, OPS):
        inputs = rough_inputs(5, 2053, dtype)
        arrays, on_cpu = upload(inputs, spread(5)), [array.copy() for array in inputs]
        five.all_reduce(arrays, op)
        five.all_reduce(on_cpu, op)
        for array in download(arrays):
            assert_same_bits(array, on_cpu[0], (dtype, op))
        np.testing.assert_array_equal(on_cpu[0], planned_result(five.plan_for(inputs[0].nbytes), inputs, op))


def test_nan_wins_and_a_float16_average_does_not_overflow(five):
    for dtype, op in itertools.product(FLOATS, ("min", "max")):
        arrays = upload(np.where(np.eye(5, 6), np.nan, 1).astype(dtype), spread(5))
        five.all_reduce(arrays, op)
        assert np.isnan(np.array(download(arrays), np.float64)).tolist() == [[True] * 5 + [False]] * 5
    arrays = upload(np.full((5, 999), 60000, np.float16), spread(5))
    five.all_reduce(arrays, "avg")
    assert_all_equal(arrays, 60000)


def test_reduce_broadcast_and_out(five):
    inputs = exact_inputs(5, 9001)
    total = exact_result(inputs)
    for root in range(5):
        arrays, out = upload(inputs, spread(5)), upload(np.zeros_like(inputs), spread(5))
        five.broadcast(arrays, root, out=out)
        assert_all_equal(out, inputs[root])
        five.all_reduce(arrays, out=out)
        assert_all_equal(out, total)
        five.reduce(arrays, root=root)
        np.testing.assert_array_equal(download(arrays), [*inputs[:root], total, *inputs[root + 1 :]])
        five.broadcast(arrays, root)
        assert_all_equal(arrays, total)


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_unaligned_arrays_leave_their_neighbours_alone(five, dtype):
    for count in (3, 4096, 5001):
        inputs = exact_inputs(5, count + 8, dtype)
        wholes = upload(inputs, spread(5))
        five.all_reduce([whole[i : i + count] for i, whole in enumerate(wholes)])
        total = exact_result([array[i : i + count] for i, array in enumerate(inputs)])
        for i, array in enumerate(inputs):
            array[i : i + count] = total
        np.testing.assert_array_equal(download(wholes), inputs)


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_strided_and_dlpack_arrays():
    inputs = [array.reshape(20, 20) for array in exact_inputs(3, 400)]
    a, b, c = upload(inputs, spread(3))
    p2ptree.all_reduce([a.T, b[::-1], OnlyDLPack(c)])
    total = inputs[0].T + inputs[1][::-1] + inputs[2]
    np.testing.assert_array_equal(download([a, b, c]), [total.T, total[::-1], total])


def test_average_of_mixed_lists_with_gaps():
    def gradients(gpu, value):
        arrays = [
            np.full(shape, value, dtype)
            for shape, dtype in [((3, 2), "f4"), ((), "i8"), (1001, "f2"), (0, "f4")]
        ]
        many = [np.full(n % 7, value, np.float32) for n in range(200)]
        return [*upload(arrays + many, itertools.repeat(gpu)), None, np.full(2, value)]

    lists = [gradients(gpu, 3 * (i + 1)) for i, gpu in enumerate(spread(3))]
    lists[0][0] = lists[1][2] = None
    lists[2][0] = upload([np.full((2, 3), 9, np.float32)], spread(3)[2:])[0].T
    with p2ptree.Reducer() as reducer:
        reducer.average(lists)
    for gpu, arrays in zip(spread(3), lists, strict=True):
        assert [np.unique(array).tolist() for array in download(arrays[:4])] == [[5], [6], [4], []]
        assert (np.concatenate(download(arrays[4:-2])) == 6).all()
        assert arrays[0].device.id == gpu and arrays[-2] is None and arrays[-1].tolist() == [6, 6]


def new_streams(gpus):
    streams = []
    for gpu in gpus:
        with cupy.cuda.Device(gpu):
            streams.append(cupy.cuda.Stream(non_blocking=True))
    return streams


def hold(stream, gpu, released):
    with cupy.cuda.Device(gpu):
        stream.launch_host_func(lambda event: event.wait(60), released)


def on_given(reducer, arrays, streams):
    reducer.all_reduce(arrays, streams=streams)


def on_current(reducer, arrays, streams):
    for choice in (streams, [cupy.cuda.Stream.null] * len(arrays)):
        for array, stream in zip(arrays, choice, strict=True):
            with array.device:
                stream.use()
        if choice is streams:
            reducer.all_reduce(arrays)


@pytest.mark.parametrize("call", [on_given, on_current])
def test_a_call_waits_for_its_streams_and_for_the_call_before_it(call):
    inputs, gpus = exact_inputs(3, 30_001), spread(3)
    arrays, late = upload(np.zeros_like(inputs), gpus), upload(inputs, gpus)
    first, second = ([by_gpu[gpu] for gpu in gpus] for by_gpu in (new_streams(range(GPUS)) for _ in range(2)))
    released = threading.Event()
    with p2ptree.Reducer(timeout=60) as reducer:
        reducer.all_reduce(arrays)
        reducer.synchronize()
        hold(first[-1], gpus[-1], released)
        for array, source, stream in zip(arrays, late, first, strict=True):
            with array.device:
                array.data.copy_from_device_async(source.data, source.nbytes, stream)
        call(reducer, arrays, first)
        call(reducer, arrays, second)
        time.sleep(0.1)
        assert not any(stream.done for stream in second)
        released.set()
    assert_all_equal(arrays, 3 * exact_result(inputs))


@pytest.mark.parametrize("count", [99, 150_003])
def test_a_captured_call_replays_on_fresh_inputs(count):
    gpus = spread(3)
    arrays = upload(exact_inputs(3, count), gpus)
    by_gpu = dict(zip(sorted(set(gpus)), new_streams(sorted(set(gpus))), strict=True))
    with p2ptree.Reducer(timeout=60) as reducer:
        reducer.all_reduce(arrays)
        reducer.synchronize()
        for gpu, stream in by_gpu.items():
            with cupy.cuda.Device(gpu):
                stream.begin_capture()
        streams = [by_gpu[gpu] for gpu in gpus]
        reducer.all_reduce(arrays, streams=streams)
        # Each is the first of its kind.
        reducer.reduce_scatter(arrays, out=own_parts(arrays), streams=streams)
        reducer.all_gather(own_parts(arrays), out=arrays, streams=streams)
        graphs = {}
        for gpu, stream in by_gpu.items():
            with cupy.cuda.Device(gpu):
                graphs[gpu] = stream.end_capture()
                graphs[gpu].upload(stream)
        for replay in range(3):
            inputs = exact_inputs(3, count, seed=replay + 1)
            for array, values in zip(arrays, inputs, strict=True):
                with array.device:
                    array.set(values)
                    array.device.synchronize()
            for gpu, graph in graphs.items():
                with cupy.cuda.Device(gpu):
                    graph.launch(by_gpu[gpu])
            reducer.synchronize()
            assert_all_equal(arrays, 3 * exact_result(inputs))
        reducer.all_reduce(arrays)
        assert_all_equal(arrays, 9 * exact_result(inputs))


def test_calls_on_two_streams_of_one_graph_keep_their_order():
    arrays = upload(np.ones((3, 20_001), np.int32), [0] * 3)
    main, side, held = new_streams([0] * 3)
    released, external = threading.Event(), 1
    with cupy.cuda.Device(0), p2ptree.Reducer(timeout=60) as reducer:
        reducer.all_reduce(arrays)
        delay = held.record()
        main.begin_capture()
        side.wait_event(main.record())
        cupy.cuda.runtime.streamWaitEvent(side.ptr, delay.ptr, external)
        reducer.all_reduce(arrays, streams=[side] * 3)
        reducer.all_reduce(arrays, "prod", streams=[main] * 3)
        main.wait_event(side.record())
        graph = main.end_capture()
        graph.upload(main)
        hold(held, 0, released)
        delay.record(held)
        graph.launch(main)
        time.sleep(0.2)  # in which the second call would run, were it free to
        released.set()
    assert_all_equal(arrays, (3 * 3) ** 3)


def test_synchronize_waits_for_a_replay_and_not_for_other_streams():
    arrays = upload(np.ones((2, 100), np.int32), [0, 0])
    main, unrelated = new_streams([0, 0])
    released = threading.Event()
    with cupy.cuda.Device(0), p2ptree.Reducer(timeout=60) as reducer:
        reducer.all_reduce(arrays)
        main.begin_capture()
        reducer.all_reduce(arrays, streams=[main] * 2)
        graph = main.end_capture()
        graph.upload(main)
        hold(unrelated, 0, released)
        graph.launch(main)
        reducer.synchronize()
        assert not unrelated.done
        assert_all_equal(arrays, 4)
        released.set()


def test_two_reducers_in_two_threads_do_not_deadlock():
    totals = []

    def work(gpus):
        arrays = upload(np.ones((3, 2000), np.int32), gpus)
        with p2ptree.Reducer(timeout=60) as reducer:
            for _ in range(15):
                reducer.all_reduce(arrays)
        totals.append(np.unique(download(arrays)).tolist())

    other = threading.Thread(target=work, args=[spread(3)[::-1]])
    other.start()
    work(spread(3))
    other.join()
    assert totals == [[3**15]] * 2


def test_a_new_thread_can_launch_kernels_after_its_first_call():
    arrays = upload(np.ones((2, 8), np.int32), [0, 0])
    cupy.negative(arrays[0], arrays[0])

    def work():
        with p2ptree.Reducer() as reducer:
            reducer.all_reduce([array[::2] for array in arrays])
            cupy.negative(arrays[0], arrays[0])

    with ThreadPoolExecutor() as pool:
        pool.submit(work).result()


def test_misplaced_arrays_are_refused_unwritten():
    arrays = upload(np.ones((2, 4), np.float32), [0, 0])
    with pytest.raises(p2ptree.InputError, match=r"arrays\[1\] is in host memory, arrays\[0\] is on GPU 0"):
        p2ptree.all_reduce([arrays[0], np.ones(4, np.float32)])
    with pytest.raises(p2ptree.InputError, match=r"arrays\[1\] is on GPU 0, but devices\[1\] is 1"):
        p2ptree.Reducer(devices=[0, 1]).all_reduce(arrays)
    with pytest.raises(p2ptree.InputError, match="share memory"):
        p2ptree.all_reduce([arrays[0][:3], arrays[0][1:]])
    assert_all_equal(arrays, 1)


def test_a_repeated_call_is_checked_like_the_first():
    gpus = spread(2)
    with p2ptree.Reducer(devices=gpus) as reducer:
        a, b = upload(np.ones((2, 8), np.float32), gpus)
        reducer.all_reduce([a, b])
        for arrays, op, told in (
            ([a, b[:4]], "sum", "4 elements"),
            ([a, b.view(np.int32)], "sum", "is int32"),
            ([a.view(np.uint32), b.view(np.uint32)], "sum", "has type uint32"),
            ([a, a], "sum", "share memory"),
            ([a], "sum", "1 entries"),
            ([a, b], "mean", "op is"),
        ):
            with pytest.raises(p2ptree.InputError, match=told):
                reducer.all_reduce(arrays, op)
        for rooted, root in itertools.product((reducer.reduce, reducer.broadcast), (2, -1, 1.5)):
            with pytest.raises(p2ptree.InputError, match="root"):
                rooted([a, b], root=root)
        reducer.all_reduce([a[:4], b[::2]])
    np.testing.assert_array_equal(download([a, b]), [[4] * 4 + [2] * 4, [4, 2] * 4])


def test_three_processes():
    spawn_ranks(communicate, 3)


def test_two_processes_on_desktop_gpus():
    spawn_ranks(communicate_as_on_a_desktop, 2)


def test_packing_keeps_a_stream_that_was_chosen_with_use():
    lists = [upload(np.ones((2, 5), np.float32), [0, 0]) for _ in range(2)]
    with cupy.cuda.Device(0), p2ptree.Reducer() as reducer:
        chosen = cupy.cuda.Stream(non_blocking=True).use()
        try:
            reducer.average(lists)
            assert cupy.cuda.get_current_stream() is chosen
        finally:
            cupy.cuda.Stream.null.use()
