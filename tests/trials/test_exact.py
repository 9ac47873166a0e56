"""The inputs that bench and check rely on."""

import numpy as np
import pytest
from reference import FLOATS, INTEGERS, OPS, UFUNCS, exact_result

from p2ptree.trials.exact import Pattern


def inputs_of(pattern, count):
    return [pattern.input(position, count) for position in range(pattern.devices)]


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=str)
def test_the_result_is_the_references_and_poison_is_not(dtype, op):
    pattern = Pattern(3, dtype, op)
    assert pattern.wrong(exact_result(inputs_of(pattern, 500), op)) == 0
    assert pattern.wrong(pattern.poison(500)) == 500


@pytest.mark.parametrize("op", ["sum", "prod"])
@pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)
def test_no_order_rounds_or_overflows_even_on_the_most_devices(dtype, op):
    pattern = Pattern(128, dtype, op)
    inputs = np.array(inputs_of(pattern, 300))
    for ordered in (inputs, np.sort(inputs.astype("f8"), axis=0).astype(dtype)):
        total = ordered[0]
        for array in ordered[1:]:
            total = UFUNCS[op](total, array)
        assert np.isfinite(total).all() and pattern.wrong(total) == 0


def test_a_missing_term_a_misplaced_chunk_and_stale_data_all_show():
    pattern = Pattern(5, np.dtype("float32"), "sum")
    inputs = inputs_of(pattern, 2**18)
    total = exact_result(inputs)
    assert pattern.wrong(total) == 0
    assert pattern.wrong(total - inputs[4]) == len(total)
    assert all(pattern.wrong(np.roll(total, 2**shift)) > 0.99 * len(total) for shift in range(18))
    pattern.advance()
    assert pattern.wrong(total) > 0.99 * len(total)
    assert pattern.wrong(exact_result(inputs_of(pattern, 2**18))) == 0


def test_a_rivals_average_may_be_rounded_but_not_lack_a_term():
    pattern = Pattern(3, np.dtype("float32"), "avg")
    thirds = [array * np.float32(1 / 3) for array in inputs_of(pattern, 1000)]
    assert pattern.wrong(sum(thirds)) > 0
    assert pattern.wrong(sum(thirds), may_scale_first=True) == 0
    assert pattern.wrong(sum(thirds[1:]), may_scale_first=True) == 1000
