"""Catches a reducer with the bug that crashed Caffe on three GPUs without P2P. It needs no GPU.

    pytest examples/odd_counts.py

`test_flawed_reducer` is meant to fail: at 3, 5, 6 and 7 devices, and not at 1, 2, 4 and 8.
"""

import numpy as np
import pytest

import p2ptree
from p2ptree.testing import assert_all_reduces, assert_trains_like_one_device, topologies

pytest_plugins = ["p2ptree.testing"]  # the fixtures `topology` and `reducer`


def pairs_of(topology, keep_odd_one):
    """(parent, child) pairs in the order of their sums: those with peer access first, then the rest."""
    left, pairs = list(topology.devices), []
    for _ in range((len(left) - 1).bit_length()):
        for parent in left:
            later = left[left.index(parent) + 1 :]
            child = next((device for device in later if topology.pair(parent, device).p2p), None)
            if child is not None:
                pairs.append((parent, child))
                left.remove(child)
    while len(left) > 1:
        # The bug: every device is taken to have a right-hand neighbour. Where the last had none, Caffe
        # read past the end of its list. Here that device drops out of the sum.
        neighbours = list(zip(left[::2], left[1::2], strict=False))
        pairs += neighbours
        left = left[::2] if keep_odd_one else [parent for parent, _ in neighbours]
    return pairs


def sum_over(pairs, arrays):
    for parent, child in pairs:
        arrays[parent] += arrays[child]
    for array in arrays[1:]:
        array[:] = arrays[0]


@pytest.mark.parametrize("topology", topologies(counts=range(1, 9), p2p=["none"]), ids=str)
def test_flawed_reducer(topology):
    pairs = pairs_of(topology, keep_odd_one=False)
    assert_all_reduces(lambda arrays: sum_over(pairs, arrays), topology)


def test_mended_reducer(topology):
    pairs = pairs_of(topology, keep_odd_one=True)
    assert_all_reduces(lambda arrays: sum_over(pairs, arrays), topology)


def test_p2ptree(topology, reducer):
    assert_all_reduces(reducer.all_reduce, topology)


def least_squares(topology, shards):
    """A row of a shard is a sample's features, then its target."""
    weights = [np.zeros(shard.shape[1] - 1) for shard in shards]
    for _ in range(10):
        gradients = [
            shard[:, :-1].T @ (shard[:, :-1] @ own - shard[:, -1]) / len(shard)
            for shard, own in zip(shards, weights, strict=True)
        ]
        p2ptree.all_reduce(gradients, "avg", topology)
        weights = [own - 0.1 * gradient for own, gradient in zip(weights, gradients, strict=True)]
    return weights


def test_trainer(topology):
    assert_trains_like_one_device(least_squares, topology, np.random.default_rng(0).normal(size=(64, 6)))
