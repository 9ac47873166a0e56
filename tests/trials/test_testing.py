"""`p2ptree.testing`, and the example that uses it."""

import re
import subprocess
import sys

import numpy as np
import pytest
from support import REPO

from p2ptree import InputError, Reducer, machine
from p2ptree.testing import (
    assert_all_gathers,
    assert_all_reduces,
    assert_reduce_scatters,
    assert_trains_like_one_device,
    topologies,
)

(FIVE,) = topologies([5], "none")
BATCH = np.random.default_rng(0).normal(size=(23, 4))


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], cwd=REPO, capture_output=True, text=True, timeout=120)


def test_topologies_have_the_peer_access_that_their_names_say():
    access = {str(t): [(p.a, p.b) for p in t.pairs if p.p2p] for t in topologies(counts=[3])}
    assert access == {
        "3gpu-p2p-all": [(0, 1), (0, 2), (1, 2)],
        "3gpu-p2p-pairs": [(0, 1)],
        "3gpu-p2p-none": [],
    }
    assert len(topologies()) == 24
    for bad in ({"counts": [0]}, {"counts": [2.5]}, {"p2p": ["some"]}):
        with pytest.raises(InputError):
            topologies(**bad)


def test_the_example_catches_caffes_bug_at_the_counts_that_crashed_caffe():
    output = python("-m", "pytest", "-q", "-rA", "-p", "no:cacheprovider", "examples/odd_counts.py").stdout
    flawed = re.findall(r"^(PASSED|FAILED) \S+test_flawed_reducer\[(\d)gpu", output, re.MULTILINE)
    assert {int(count): verdict for verdict, count in flawed} == {
        count: "FAILED" if count in (3, 5, 6, 7) else "PASSED" for count in range(1, 9)
    }
    assert "4 failed, 76 passed in" in output
    assert "on 3gpu-p2p-none, device 2's input is missing" in output


def test_it_loads_neither_cupy_nor_torch_and_works_without_pytest():
    done = python(
        "-c",
        "import sys; sys.modules.update(pytest=None, cupy=None, torch=None); import p2ptree\n"
        "(three,) = p2ptree.testing.topologies([3], ['pairs'])\n"
        "p2ptree.testing.assert_all_reduces(p2ptree.all_reduce, three)",
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("topology", topologies([1, 3, 7]), ids=str)
def test_a_reducer_passes_the_sharded_assertions(topology):
    with Reducer(topology) as reducer:
        assert_reduce_scatters(reducer.reduce_scatter, topology)
        assert_reduce_scatters(
            lambda arrays, out: reducer.reduce_scatter(arrays, "avg", out=out), topology, "avg"
        )
        assert_all_gathers(reducer.all_gather, topology)


@pytest.mark.parametrize(
    ("check", "flawed", "words"),
    [
        (assert_reduce_scatters, lambda arrays, out: None, "an element is left unwritten"),
        (
            assert_reduce_scatters,
            lambda arrays, out: np.split(sum(arrays[:4]), 5),
            "device 4's input is missing",
        ),
        (assert_reduce_scatters, lambda arrays, out: np.split(sum(arrays), 5)[::-1], "misplaced"),
        (assert_reduce_scatters, lambda arrays, out: [sum(arrays)] * 5, r"shape \(5,\), not \(1,\)"),
        (
            assert_all_gathers,
            lambda arrays, out: [np.concatenate([*arrays[:3], *arrays[:2]])] * 5,
            "device 3's part",
        ),
        (assert_all_gathers, lambda arrays, out: None, "device 0's part is missing"),
    ],
)
def test_a_flawed_sharded_collective_is_told_its_culprit(check, flawed, words):
    with pytest.raises(AssertionError, match=words):
        check(flawed, FIVE)


def weighted(weights, scale=1):
    return lambda arrays: [sum(w * array for w, array in zip(weights, arrays, strict=True)) * scale] * 5


def tail_lacks_a_term(arrays):
    total = sum(arrays)
    total[512:] -= arrays[1][512:]
    return [sum(arrays)] * 3 + [total] * 2


@pytest.mark.parametrize(
    ("all_reduce", "op", "words"),
    [
        (weighted([1, 1, 1, 0, 1]), "sum", "device 3's input is missing in device 0's sum"),
        (weighted([1, 2, 0, 1, 1], 0.2), "avg", "1's input is doubled and device 2's input is missing"),
        (weighted([1] * 5), "avg", "counted 5 times"),
        (tail_lacks_a_term, "sum", "1's input is missing in device 3's sum: element 512 of 1000.*: 3, 4."),
        (lambda arrays: None, "sum", "inputs of devices 1, 2, 3, 4 are missing"),
        (lambda arrays: [sum(arrays)[::-1]] * 5, "sum", "misplaced"),
        (lambda arrays: [sum(arrays) * np.nan] * 5, "sum", "is nan"),
        (lambda arrays: [sum(arrays)[:1]] * 5, "sum", r"shape \(1,\), not \(7,\)"),
        (sum, "sum", "must return a list of 5"),
    ],
)
def test_a_flawed_reducer_is_explained(all_reduce, op, words):
    with pytest.raises(AssertionError, match=words):
        assert_all_reduces(all_reduce, FIVE, op)


def test_an_average_may_be_rounded_and_devices_keep_their_numbers():
    assert_all_reduces(weighted([0.2] * 5), FIVE, "avg")
    with pytest.raises(AssertionError, match="device 7's input is missing"):
        assert_all_reduces(weighted([1, 1, 1, 1, 0]), machine("dgx1-v100").subset([1, 2, 4, 6, 7]))


def trainer(weights):
    def train(topology, shards):
        means = [shard.mean(axis=0) for shard in shards]
        return means if len(shards) == 1 else weighted(weights, 0.2)(means)

    return train


@pytest.mark.parametrize(
    ("train", "words"),
    [
        (trainer([1, 1, 1, 1, 0]), "device 4's input is missing"),
        (trainer([2, 1, 1, 1, 1]), "device 0's input is doubled"),
        (trainer([5] * 5), "a sum in place of an average"),
        (lambda _, shards, rng=np.random.default_rng(0): [rng.random(4) for _ in shards], "seed the trainer"),  # noqa: B008
    ],
)
def test_a_flawed_trainer_is_explained(train, words):
    with pytest.raises(AssertionError, match=words):
        assert_trains_like_one_device(train, FIVE, BATCH)


def test_a_sound_trainer_passes_with_numpy_or_torch():
    import torch

    assert_trains_like_one_device(trainer([1] * 5), FIVE, BATCH)
    assert_trains_like_one_device(trainer([1] * 5), FIVE, torch.tensor(BATCH, requires_grad=True))
    with pytest.raises(InputError, match="3 rows for 5 devices"):
        assert_trains_like_one_device(trainer([1] * 5), FIVE, BATCH[:3])
