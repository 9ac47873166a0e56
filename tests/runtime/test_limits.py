"""Opening a Communicator on an unusual Python, or at the edge of what the system allows."""

import os
import resource
import sys

import numpy as np
import pytest
from ranks import run_ranks

import p2ptree


def total(name, rank, size, timeout=60):
    with p2ptree.Communicator(name, rank, size, timeout=timeout) as comm:
        array = comm.empty(100_000)
        array[:] = 1
        comm.all_reduce(array)
        return np.unique(array).tolist()


@pytest.mark.parametrize("timeout", [1e10, 10**30, sys.float_info.max, 10**400], ids="{!s:.9}".format)
def test_any_finite_timeout_will_do(timeout):
    assert run_ranks(lambda *job: total(*job, timeout), 2) == [[2], [2]]


def test_a_python_without_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    assert run_ranks(total, 2) == [[2], [2]]


@pytest.mark.parametrize("short", [0, 1])
def test_a_rank_that_runs_out_of_descriptors_at_any_point_is_told_so_and_blames_nobody(short):
    def work(name, rank, size):
        total(name, rank, size)  # which makes every import
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        for spare in range(20):
            held = []
            if rank == short:
                resource.setrlimit(resource.RLIMIT_NOFILE, (300, hard))
                with pytest.raises(OSError):
                    while True:
                        held.append(os.dup(2))
                for _ in range(spare):
                    os.close(held.pop())
            try:
                outcome = total(f"{name}-{spare}", rank, size, timeout=0.3 if spare < 6 else 60)
            except p2ptree.Error as error:
                outcome = error
            for descriptor in held:
                os.close(descriptor)
            if isinstance(outcome, list):
                return spare, outcome
            if rank == short:
                assert "ulimit -n" in str(outcome), (spare, outcome)
            else:
                assert outcome.ranks == [short], (spare, outcome)
            total(f"{name}-{spare}-after", rank, size)
        raise AssertionError("it never opened")

    first, second = run_ranks(work, 2)
    assert first == second and first[0] > 2 and first[1] == [2]
