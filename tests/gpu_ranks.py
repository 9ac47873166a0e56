"""Runs a job with a process for each virtual GPU."""

import multiprocessing
import os

import numpy as np
from ranks import run_ranks

NEVER_S = 3600
STARTED = multiprocessing.get_context("fork").Event()


def in_job(function, size, may_die=()):
    """Ranks are forked before CUDA starts. Each sees only its own GPU, as device 0."""
    import on_gpus  # noqa: F401

    import p2ptree.runtime.engines.cuda.placement  # noqa: F401

    def work(name, rank, size):
        os.environ["CUDA_VISIBLE_DEVICES"] = str(rank)
        return function(name, rank, size)

    return run_ranks(work, size, may_die=may_die, timeout_s=200)


def ones(count):
    from on_gpus import upload

    return upload([np.ones(count, np.float32)], [0])[0]
