"""Least squares by SGD, with a process for each share of the batch, on one machine or many.

    mpiexec -n 3 python -m mpi4py examples/mpi_sgd.py

For CuPy arrays, pass device="local". The MPI need not be CUDA-aware.
"""

import numpy as np
from mpi4py import MPI

import p2ptree

true_weights, true_bias = np.random.default_rng(0).normal(size=8), 0.5

with p2ptree.mpi.communicator(MPI.COMM_WORLD) as comm:
    rng = np.random.default_rng([1, comm.rank])
    weights, bias = rng.normal(size=8), np.zeros(1)
    comm.broadcast(weights, root=0)
    for _ in range(30):
        x = rng.normal(size=(32, 8))
        errors = x @ weights + bias - (x @ true_weights + true_bias)
        gradients = comm.average([x.T @ errors / len(x), errors.mean(keepdims=True)])
        weights -= 0.3 * gradients[0]
        bias -= 0.3 * gradients[1]

    if comm.rank == 0:
        print(f"{comm.size} ranks: error {np.abs(weights - true_weights).max():.1e}")
