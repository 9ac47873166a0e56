"""Caffe's regression: least-squares SGD with the batch split among devices matches one device."""

import multiprocessing
import uuid
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import virtual
from ranks import run_ranks

import p2ptree
from p2ptree.testing import topologies

COUNTS = range(1, 9)
ROWS = 840  # divides among 1 to 8 devices
FEATURES = 301
STEPS = 4
LEARNING_RATE, MOMENTUM, WEIGHT_DECAY = 0.1, 0.5, 0.01
BATCH = np.random.default_rng(0).normal(size=(ROWS, FEATURES + 1)).astype(np.float32)


def train(shards, average):
    """Each shard's weights. `average` turns this process's gradients into the means over all devices."""
    weights, velocities = (np.zeros((len(shards), FEATURES), shards[0].dtype) for _ in range(2))
    for _ in range(STEPS):
        gradients = [
            shard[:, :-1].T @ (shard[:, :-1] @ own - shard[:, -1]) / len(shard)
            for shard, own in zip(shards, weights, strict=True)
        ]
        velocities = MOMENTUM * velocities + np.array(average(gradients)) + WEIGHT_DECAY * weights
        weights = weights - LEARNING_RATE * velocities
    return list(weights)


def assert_matches_one_device(weights, count):
    (expected,) = train([BATCH.astype(np.float64)], list)
    assert len(weights) == count and abs(expected).max() > 0.01
    for own in weights:
        np.testing.assert_array_equal(own, weights[0])
    np.testing.assert_allclose(weights[0], expected, rtol=0, atol=1e-7)


def averaging(all_reduce, gpus):
    """With `gpus`, the gradients are reduced there."""

    def average(gradients):
        if gpus is None:
            all_reduce(gradients, "avg")
            return gradients
        from on_gpus import download, upload

        arrays = upload(gradients, gpus)
        all_reduce(arrays, "avg")
        return download(arrays)

    return average


def train_rank(name, rank, size, gpu=None):
    with p2ptree.Communicator(name, rank, size, gpu, timeout=120) as comm:
        average = averaging(lambda arrays, op: comm.all_reduce(*arrays, op), None if gpu is None else [gpu])
        return train([np.split(BATCH, size)[rank]], average)[0]


@pytest.mark.parametrize("algorithm", ["auto", "pairing", "forest"])
@pytest.mark.parametrize("topology", topologies(COUNTS), ids=str)
def test_a_reducer_on_the_cpu(topology, algorithm):
    with p2ptree.Reducer(topology, algorithm=algorithm) as reducer:
        weights = train(np.split(BATCH, len(topology.devices)), averaging(reducer.all_reduce, None))
    assert_matches_one_device(weights, len(topology.devices))


@pytest.mark.parametrize("count", COUNTS)
def test_a_communicator_on_the_cpu(count):
    assert_matches_one_device(run_ranks(train_rank, count), count)


def test_a_lost_gradient_fails_the_regression():
    weights = train(np.split(BATCH, 8), lambda gradients: [np.mean(gradients[:-1], axis=0)] * 8)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        assert_matches_one_device(weights, 8)


def with_reducers():
    """For each count and algorithm: the weights, and whether the plan used peer access."""
    runs = []
    for count in COUNTS:
        for algorithm in ("auto", "pairing"):
            with p2ptree.Reducer(algorithm=algorithm, timeout=120) as reducer:
                weights = train(np.split(BATCH, count), averaging(reducer.all_reduce, range(count)))
                edges = reducer.plan_for(4 * FEATURES).trees[0].edges
                runs.append((count, weights, any(edge.via != "host" for edge in edges)))
    return runs


def rank_of_every_job(name, rank):
    return {size: train_rank(f"{name}-{size}", rank, size, rank) for size in COUNTS if rank < size}


def with_communicators():
    """Eight processes make up all the jobs, since starting one is the slow part."""
    size, name = max(COUNTS), str(uuid.uuid4())
    with ProcessPoolExecutor(size, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        ranks = list(pool.map(rank_of_every_job, [name] * size, range(size)))
    return {count: [rank[count] for rank in ranks[:count]] for count in COUNTS}


WITH_AND_WITHOUT_P2P = pytest.mark.parametrize("level", ["PXB", "LOC"], ids=["p2p", "no-p2p"])


@WITH_AND_WITHOUT_P2P
def test_a_reducer_on_virtual_gpus(level):
    runs = virtual.call("dgx1-v100", with_reducers, options=["--p2p-level", level])
    assert {count for count, _, _ in runs} == set(COUNTS)
    for count, weights, used_peers in runs:
        assert_matches_one_device(weights, count)
        assert used_peers == (level != "LOC" and count > 1)


@WITH_AND_WITHOUT_P2P
def test_a_communicator_on_virtual_gpus(level):
    jobs = virtual.call("dgx1-v100", with_communicators, options=["--p2p-level", level])
    for count in COUNTS:
        assert_matches_one_device(jobs[count], count)
