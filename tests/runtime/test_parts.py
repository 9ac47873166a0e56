"""Reduce-scatter and all-gather on the CPU: the collectives in which one array has a part for each device."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from ranks import job_name, run_ranks
from reference import (
    BFLOAT16,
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
from p2ptree.planning import ladders
from p2ptree.runtime.calls.arguments import is_own_part
from p2ptree.runtime.calls.views import view_of

DGX = p2ptree.machine("dgx1-v100")
COUNTS = (0, 1, 515, 40_001, 300_001)  # of a part
UNREDUCED = ["?", "i2", "u8", "c16", ">f4", "M8[s]", "S3", "i1,f8", ml_dtypes.float8_e4m3fn]


def random_bits(shape, dtype):
    noise = np.random.default_rng(0).integers(0, 2, (*shape, np.dtype(dtype).itemsize), np.uint8)
    return noise.view(dtype)[..., 0]


@pytest.mark.parametrize("size", [1, 2, 3, 5, 8])
def test_a_reducer_is_exact_in_and_out_of_place(size):
    with p2ptree.Reducer() as reducer:
        for count, in_place in itertools.product(COUNTS, (False, True)):
            inputs = exact_inputs(size, size * count)
            wholes, total = np.array(inputs), exact_result(inputs).reshape(size, count)
            parts = [
                whole.reshape(size, count)[index] if in_place else np.full(count, np.nan, whole.dtype)
                for index, whole in enumerate(wholes)
            ]
            reducer.reduce_scatter(list(wholes), out=parts)
            np.testing.assert_array_equal(parts, total)
            for index, whole in enumerate(inputs):
                whole.reshape(size, count)[index] = (
                    total[index] if in_place else whole.reshape(size, -1)[index]
                )
            np.testing.assert_array_equal(wholes, inputs, "only out is written")
            if not in_place:
                wholes[:] = np.nan  # a lone device's input is the result already
            reducer.all_gather(parts, out=list(wholes))
            np.testing.assert_array_equal(wholes, [total.ravel()] * size)


@pytest.mark.parametrize("size", [1, 2, 3, 5])
def test_a_communicator_is_exact_wherever_the_arrays_lie(size):
    def work(name, rank, size):
        with p2ptree.Communicator(name, rank, size) as comm:
            for count in COUNTS:
                inputs = exact_inputs(size, size * count, BFLOAT16)
                total, own = exact_result(inputs), slice(rank * count, (rank + 1) * count)
                shared, private = comm.empty(size * count + rank, BFLOAT16)[rank:], np.empty_like(total)
                strided = np.empty((size * count, 2), BFLOAT16)[:, 0]
                apart = [comm.empty(count, BFLOAT16), np.empty(count, BFLOAT16)]
                for whole in (private, shared, strided, [shared, private, strided][rank % 3]):
                    for part in (whole[own], *apart):
                        part[:] = np.nan
                        whole[:] = expected = inputs[rank].copy()
                        comm.reduce_scatter(whole, out=part)
                        assert_same_bits(part.copy(), total[own])
                        if np.shares_memory(part, whole):
                            expected[own] = total[own]
                        assert_same_bits(whole.copy(), expected, "only out is written")
                        whole[:], part[:] = np.nan, total[own]
                        comm.all_gather(part, out=whole)
                        assert_same_bits(whole.copy(), total)

    run_ranks(work, size)


@pytest.mark.parametrize("size", [2, 3])
def test_results_large_enough_to_bypass_the_cache_are_whole_at_any_alignment(size):
    count = (4 << 20) // size + 37
    expected = np.random.default_rng(0).integers(1, 256, size * count, np.uint8)

    def work(name, rank, size):
        with p2ptree.Communicator(name, rank, size) as comm:
            for empty, shift in itertools.product((np.empty, comm.empty), (1, 13, 32)):
                padded = empty(size * count + 64, np.uint8)
                whole = padded[shift + rank :][: size * count]
                padded[:] = 0
                comm.all_gather(np.split(expected, size)[rank], out=whole)
                assert np.array_equal(whole, expected) and np.count_nonzero(padded) == whole.size
                whole *= rank == 1
                comm.broadcast(whole, root=1)
                assert np.array_equal(whole, expected) and np.count_nonzero(padded) == whole.size

    run_ranks(work, size)


def test_every_op_on_every_type_has_a_reducers_bits():
    def work(name, rank, size):
        with p2ptree.Communicator(name, rank, size) as comm, p2ptree.Reducer() as reducer:
            for dtype, op, count in itertools.product(FLOATS + INTEGERS, OPS, (5, 20_001)):
                inputs = exact_inputs(size, size * count, dtype)
                comm.reduce_scatter(inputs[rank], op, out=(part := np.empty(count, dtype)))
                np.testing.assert_array_equal(part, np.split(exact_result(inputs, op), size)[rank])
                if dtype in FLOATS:
                    inputs, expected = rough_inputs(size, size * count, dtype), np.empty((size, count), dtype)
                    reducer.reduce_scatter(inputs, op, out=list(expected))
                    comm.reduce_scatter(inputs[rank], op, out=part)
                    assert_same_bits(part, expected[rank], (dtype, op, count))

    run_ranks(work, 3)


@pytest.mark.parametrize("algorithm", ["auto", "pairing", "forest"])
def test_sums_follow_the_plans_order_within_each_part(algorithm):
    devices = [6, 0, 1, 4, 3]
    plan = p2ptree.plan(DGX, devices, algorithm, 5 * 9001 * 2, collective="reduce_scatter")
    for reducer in (p2ptree.Reducer(DGX, devices, algorithm), p2ptree.Reducer(plan=plan)):
        for dtype, op in itertools.product(FLOATS[:2], ("sum", "avg")):
            inputs, parts = rough_inputs(5, 5 * 9001, dtype), np.empty((5, 9001), dtype)
            reducer.reduce_scatter(inputs, op, out=list(parts))
            assert_same_bits(parts.ravel(), planned_result(plan, inputs, op), (dtype, op))


def test_a_given_plan_serves_its_own_collective_and_the_others_keep_to_its_peers():
    plan = p2ptree.plan(DGX.limited_to("NVL"), [0, 1, 2, 4], "pairing", collective="all_gather")
    bare = {key: value for key, value in plan.to_dict().items() if key in ("format", "version", "algorithm")}
    keys = ("devices", "trees", "collective")
    plan = p2ptree.Plan.from_dict(bare | {key: plan.to_dict()[key] for key in keys})
    with p2ptree.Reducer(DGX, plan=plan) as reducer:
        arrays = list(np.ones((4, 8), np.float32))
        reducer.all_reduce(arrays)
        used = reducer._engines.latest.ladders
        assert (np.array(arrays) == 4).all() and [rung.plan for rung in used["all_gather"]] == [plan]
        assert reducer.plan_for().collective == "all_reduce"
        assert {rung.plan.peers for ladder in used.values() for rung in ladder} == {plan.peers}
        assert ladders(DGX, plan.devices)["all_reduce"][0].plan.peers != plan.peers


def test_any_type_is_gathered_and_broadcast_and_types_of_one_size_are_told_apart():
    def work(name, rank, size):
        with p2ptree.Communicator(name, rank, size) as comm:
            for dtype, step in itertools.product(UNREDUCED, (1, 2)):
                values, whole = random_bits((size, 7), dtype), np.zeros((size, 7 * step), dtype)[:, ::step]
                comm.all_gather(values[rank], out=whole)
                assert whole.tobytes() == values.tobytes(), dtype
                comm.broadcast(whole[rank], root=1)
                assert whole[rank].tobytes() == values[1].tobytes(), dtype
            for odd, usual in (("bool", "uint8"), ("int16", "uint16")):
                whole = np.zeros(size, odd if rank == 1 else usual)
                with pytest.raises(
                    p2ptree.MismatchError, match=rf"rank 1 passed all_gather\(parts of 1 {odd}\)"
                ):
                    comm.all_gather(np.ones(1, whole.dtype), out=whole)
                assert not whole.any()
            with pytest.raises(p2ptree.InputError, match="has type object"):
                comm.all_gather(np.ones(1, object), out=np.ones(size, object))

    run_ranks(work, 3)


def test_torch_tensors_of_any_type_are_gathered():
    import torch

    for dtype in (torch.bool, torch.complex64, torch.float8_e5m2, torch.int16):
        values = (torch.arange(12) % 3).to(dtype).reshape(2, 6)
        wholes = [torch.zeros(2, 6, dtype=dtype), torch.zeros(6, 2, dtype=dtype).T]
        p2ptree.Reducer().all_gather(list(values), out=wholes)
        assert all(torch.equal(whole.to(torch.complex64), values.to(torch.complex64)) for whole in wholes)


BAD_ARRAYS = {
    r"has 12 elements, .* has 5 \(their shapes are \(3, 4\) and \(5,\)\); give .* 3 times": lambda w, r: (
        w.ravel()[:5].copy()
    ),
    r"share memory \(their shapes are .*\(3, 4\).*own slice": lambda whole, rank: whole[rank - 1],
    r"share memory \(their shapes are .*\(4,\)": lambda whole, rank: whole.ravel()[rank + 1 : rank + 5],
    "share memory": lambda whole, rank: whole[rank, ::-1],
    "is float32, .* is int32": lambda whole, rank: np.ones(4, np.int32),
    "is a NoneType": lambda whole, rank: None,
}


@pytest.mark.parametrize(("told", "part_of"), BAD_ARRAYS.items(), ids=range(len(BAD_ARRAYS)))
def test_a_wrong_size_or_a_bad_overlap_is_named_and_nothing_is_written(told, part_of):
    def work(name, rank, size):
        whole = np.full((3, 4), rank, np.float32)
        part = part_of(whole, rank) if rank == 1 else whole[rank]
        with p2ptree.Communicator(name, rank, size) as comm:
            for call, array, out in ((comm.reduce_scatter, whole, part), (comm.all_gather, part, whole)):
                with pytest.raises(p2ptree.InputError if rank == 1 else p2ptree.MismatchError, match=told):
                    call(array, out=out)
        assert (whole == rank).all()

    run_ranks(work, 3)
    wholes = list(np.arange(36, dtype=np.float32).reshape(3, 3, 4))
    parts = [wholes[0][0], part_of(wholes[1], 1), wholes[2][2]]
    with p2ptree.Reducer() as reducer:
        for call, arrays, out in (
            (reducer.reduce_scatter, wholes, parts),
            (reducer.all_gather, parts, wholes),
        ):
            with pytest.raises(p2ptree.InputError):
                call(arrays, out=out)
    assert np.ravel(wholes).tolist() == list(range(36))


def test_a_part_may_not_lie_in_another_devices_whole_and_out_is_needed():
    wholes = list(np.ones((2, 4)))
    with p2ptree.Reducer() as reducer:
        with pytest.raises(p2ptree.InputError, match="share memory"):
            reducer.reduce_scatter(wholes, out=[wholes[0][:2], wholes[0][2:]])
        with pytest.raises(p2ptree.InputError, match="out is a NoneType"):
            reducer.reduce_scatter(wholes, out=None)
    with p2ptree.Communicator(job_name(), 0, 1) as comm, pytest.raises(p2ptree.InputError, match="NoneType"):
        comm.all_gather(wholes[0], out=None)


def test_ranks_that_differ_in_size_or_collective_are_told_who_passed_what():
    def work(name, rank, size):
        with p2ptree.Communicator(name, rank, size) as comm:
            for count in (3, 100_000):
                whole = np.full((size, count + (rank == 2)), 7, np.float32)
                with pytest.raises(
                    p2ptree.MismatchError, match=rf"2 passed reduce_scatter\(parts of {count + 1} "
                ):
                    comm.reduce_scatter(whole, out=whole[rank])
                same = whole.ravel()[: size * count].reshape(size, count)
                with pytest.raises(p2ptree.MismatchError, match="rank 0 passed all_reduce"):
                    comm.all_gather(same[rank], out=same) if rank else comm.all_reduce(same[0])
                comm.reduce_scatter(same, "avg", out=same[rank])
                assert (whole == 7).all()

    run_ranks(work, 3)


def test_an_own_part_is_told_from_any_other_view_whatever_the_strides():
    rng, addresses = np.random.default_rng(1), np.arange(8 * 12 * 6).reshape(8, 12, 6)

    def cut(array, lengths):
        starts = [rng.integers(0, have - want + 1) for have, want in zip(array.shape, lengths, strict=True)]
        return array[
            tuple(slice(start, start + length) for start, length in zip(starts, lengths, strict=True))
        ]

    verdicts = []
    for _ in range(3000):
        whole = cut(addresses[:: rng.choice([1, -1]), :: rng.choice([1, 2])], (2, 6, rng.choice([1, 3, 6])))
        lengths = [(2, 6), (1, 6), (1, 3), (1, 2), (1, 1), (2, 3)][rng.integers(6)]
        part = cut(whole, (*lengths, whole.shape[2]))
        whole, part = (whole.T, part.T) if rng.random() < 0.2 else (whole, part)
        rank = int(rng.integers(parts := whole.size // part.size))
        verdicts.append(np.array_equal(whole.reshape(parts, -1)[rank], part.ravel()))
        assert is_own_part(view_of(part, ""), view_of(whole, ""), rank, parts) == verdicts[-1]
    assert 500 < sum(verdicts) < 2500
