"""Least squares by SGD in one process, with each batch split among the GPUs (or three CPU devices).

python examples/one_process.py
"""

from contextlib import nullcontext

import numpy as np

import p2ptree

try:
    import cupy as xp

    devices = [xp.cuda.Device(index) for index in range(xp.cuda.runtime.getDeviceCount())]
except (ImportError, RuntimeError):
    xp, devices = np, [nullcontext()] * 3

rng = np.random.default_rng(0)
true_weights = rng.normal(size=8).astype(np.float32)
replicas = []
for device in devices:
    with device:
        replicas.append(xp.zeros(8, np.float32))

with p2ptree.Reducer() as reducer:
    for _ in range(30):
        gradients = []
        for device, weights in zip(devices, replicas, strict=True):
            inputs = rng.normal(size=(32, 8)).astype(np.float32)
            with device:
                x, y = xp.asarray(inputs), xp.asarray(inputs @ true_weights)
                errors = (x * weights).sum(axis=1) - y
                gradients.append((x * errors[:, None]).mean(axis=0))
        reducer.all_reduce(gradients, op="avg")
        for device, weights, gradient in zip(devices, replicas, gradients, strict=True):
            with device:
                weights -= 0.3 * gradient

error = np.abs(replicas[0].tolist() - true_weights).max()
print(f"{len(devices)} devices, {xp.__name__}: error {error:.1e}")
