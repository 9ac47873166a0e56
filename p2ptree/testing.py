"""Runs your own reducer or trainer over odd device counts and patterns of peer access. It needs no GPU.

For the fixtures `topology` and `reducer`, put `pytest_plugins = ["p2ptree.testing"]` in conftest.py.
PYTEST_DONT_REWRITE: the failures here word themselves.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np

from p2ptree.errors import InputError
from p2ptree.planning.planner import whole_number
from p2ptree.runtime import Reducer
from p2ptree.topology import Topology, synthetic
from p2ptree.topology.wording import listed
from p2ptree.trials.buffers import operands
from p2ptree.trials.exact import Array, Pattern

__all__ = [
    "assert_all_gathers",
    "assert_all_reduces",
    "assert_reduce_scatters",
    "assert_trains_like_one_device",
    "topologies",
]

_LENGTHS = (1, 7, 1000, 100_003)


def topologies(
    counts: Iterable[int] = range(1, 9), p2p: Iterable[str] = ("all", "pairs", "none")
) -> list[Topology]:
    """A made-up machine for each count and pattern. `str` of one is a test id, such as 3gpu-p2p-none.

    Peer access joins "all" GPUs, the "pairs" 0-1, 2-3 and so on, or "none".
    """
    patterns = [p2p] if isinstance(p2p, str) else list(p2p)
    return [synthetic(whole_number(count, "a count"), pattern) for count in counts for pattern in patterns]


def assert_all_reduces(
    all_reduce: Callable[[list[Array]], Sequence[Any] | None],
    topology: Topology,
    op: str = "sum",
    lengths: Iterable[int] = _LENGTHS,
) -> None:
    """Fails unless `all_reduce(arrays)` gives every device the "sum" or "avg" of all the arrays.

    It is given a float32 NumPy array for each device. It works in place, or returns the results as NumPy,
    CuPy or torch arrays. A failure says whose input is missing or counted more than once.
    """
    __tracebackhide__ = True
    _assert_collective("all_reduce", all_reduce, topology, op, lengths)


def assert_reduce_scatters(
    reduce_scatter: Callable[..., Sequence[Any] | None],
    topology: Topology,
    op: str = "sum",
    lengths: Iterable[int] = _LENGTHS,
) -> None:
    """Fails unless `reduce_scatter(arrays, out=parts)` gives each device its part of the "sum" or "avg".

    It fills `out` or returns the results, and `lengths` are a part's. A failure says whose input is wrong.
    """
    __tracebackhide__ = True
    _assert_collective("reduce_scatter", reduce_scatter, topology, op, lengths)


def assert_all_gathers(
    all_gather: Callable[..., Sequence[Any] | None], topology: Topology, lengths: Iterable[int] = _LENGTHS
) -> None:
    """Fails unless `all_gather(arrays, out=wholes)` gives every device all the arrays, in order.

    It fills `out` or returns the results. A failure says whose part is wrong.
    """
    __tracebackhide__ = True
    _assert_collective("all_gather", all_gather, topology, "sum", lengths)


def _assert_collective(
    collective: str, call: Callable[..., Any], topology: Topology, op: str, lengths: Iterable[int]
) -> None:
    __tracebackhide__ = True
    if op not in ("sum", "avg"):
        raise InputError(f"op is {op!r}; choose 'sum' or 'avg'")
    devices, positions = topology.devices, range(len(topology.devices))
    # Sums of these are exact. An average may be rounded, so its terms are kept small enough to be told apart.
    pattern = Pattern(len(devices), np.dtype("float32" if op == "sum" else "float16"), "sum", collective)
    scale = len(devices) if op == "avg" else 1

    def results_for(wholes: Iterable[Array]) -> list[Array]:
        sources = [whole.astype(np.float32) for whole in wholes]
        targets = sources if collective == "all_reduce" else [np.full_like(own, np.nan) for own in sources]
        arrays, outs = operands(pattern, sources, targets)
        shape = outs[0].shape
        returned = call(arrays) if collective == "all_reduce" else call(arrays, out=outs)
        in_place = arrays if collective == "all_reduce" else outs
        results = _one_each(in_place if returned is None else returned, topology, collective)
        for device, result in zip(devices, results, strict=True):
            if result.shape != shape:
                raise AssertionError(
                    f"on {topology}, device {device}'s result has shape {result.shape}, not {shape}"
                )
        return [result.astype(np.float64) * scale for result in results]

    for length in lengths:
        pattern.advance()
        count = length * pattern.parts
        wholes = [pattern.input(position, count) for position in positions]
        results = results_for(wholes)
        expected = [pattern.expected(position, len(results[0])) for position in positions]
        wrong = [~(abs(result - right) < 0.25) for result, right in zip(results, expected, strict=True)]
        if not (failing := [position for position in positions if wrong[position].any()]):
            continue
        position = failing[0]
        at = int(wrong[position].argmax())
        if collective == "all_gather":
            fault, name = f"device {devices[at // length]}'s part is missing or misplaced", "result"
        else:
            # One device's input is all ones and the others' all zeros, so the result counts that input.
            lone_inputs = (np.repeat(row[:, None], count, axis=1) for row in np.eye(len(devices)))
            fault, name = _miscounted(devices, [results_for(lone)[position][at] for lone in lone_inputs]), op
        raise AssertionError(
            f"on {topology}, {fault} in device {devices[position]}'s {name}: "
            f"element {at} of {len(results[0])} is {results[position][at] / scale:.9g}, "
            f"not {float(expected[position][at]) / scale:.9g}. "
            f"Devices with a wrong result: {listed(devices[position] for position in failing)}."
        )


def assert_trains_like_one_device(
    train: Callable[[Topology, list[Any]], Sequence[Any]],
    topology: Topology,
    batch: Any,
    rtol: float = 1e-5,
    atol: float = 1e-6,
) -> None:
    """Fails unless training with `batch` split among the devices equals training with all of it on one.

    `train(topology, shards)` starts from the same parameters each time, and returns one array of trained
    parameters for each device. Rows of `batch` that do not divide evenly among the devices are left out.
    """
    __tracebackhide__ = True
    devices, rows = topology.devices, len(batch) // len(topology.devices)
    if not rows:
        raise InputError(
            f"the batch has {len(batch)} rows for {len(devices)} devices; give at least one each"
        )
    shards = [batch[position * rows : (position + 1) * rows] for position in range(len(devices))]

    def trained(machine: Topology, parts: Sequence[Any]) -> list[Array]:
        return _one_each(train(machine, list(parts)), machine, "train")

    def close(a: Array, b: Array) -> bool:
        return a.shape == b.shape and np.allclose(a, b, rtol, atol)

    (expected,) = trained(topology.subset(devices[:1]), [batch[: rows * len(devices)]])
    results = trained(topology, shards)
    failing = [position for position, result in enumerate(results) if not close(result, expected)]
    if not failing:
        return
    position = failing[0]

    def unchanged_by(changes: dict[int, int]) -> bool:
        parts = [shards[changes.get(at, at)] for at in range(len(shards))]
        return close(trained(topology, parts)[position], results[position])

    raise AssertionError(
        f"on {topology}, device {devices[position]}'s parameters differ from those of one device with the "
        f"whole batch: {_misweighted(devices, unchanged_by)}. "
        f"Devices with wrong parameters: {listed(devices[position] for position in failing)}."
    )


def _one_each(results: Any, topology: Topology, function: str) -> list[Array]:
    """Copies in host memory."""
    if not isinstance(results, list | tuple) or len(results) != len(topology.devices):
        raise AssertionError(
            f"on {topology}, {function} must return a list of {len(topology.devices)} arrays, one a device"
        )
    on_host = (
        result.detach().cpu().numpy()
        if hasattr(result, "detach")
        else result.get()
        if hasattr(result, "__cuda_array_interface__")
        else result
        for result in results
    )
    return [np.array(result) for result in on_host]


def _miscounted(devices: Sequence[int], weights: Sequence[float]) -> str:
    if np.isnan(weights).all():
        return "an element is left unwritten, or is NaN,"
    faults: dict[str, list[int]] = {}
    for device, weight in zip(devices, np.round(weights, 3).tolist(), strict=True):
        if weight != 1:
            fault = {0: "missing", 2: "doubled"}.get(weight, f"counted {weight:g} times")
            faults.setdefault(fault, []).append(device)
    sentences = [f"{_inputs_of(culprits)} {fault}" for fault, culprits in faults.items()]
    return " and ".join(sentences) or "each input is counted once, but values are misplaced or rounded"


def _misweighted(devices: Sequence[int], unchanged_by: Callable[[dict[int, int]], bool]) -> str:
    """A shard is missing if another can stand in for it. Two weigh the same if they can change places."""
    if len(devices) == 1 or not unchanged_by({}):
        return "two runs on the same input differ, so seed the trainer and start it afresh each time"
    positions = range(len(devices))
    if missing := [devices[at] for at in positions if unchanged_by({at: (at + 1) % len(devices)})]:
        return f"{_inputs_of(missing)} missing"
    equals: list[list[int]] = []
    for at in positions:
        group = next((group for group in equals if unchanged_by({at: group[0], group[0]: at})), None)
        if group is None:
            equals.append([at])
        else:
            group.append(at)
    if len(equals) == 1:
        return "all inputs weigh the same, so look at the scale, such as a sum in place of an average"
    usual = max(equals, key=len)
    odd = [devices[at] for at in positions if at not in usual]
    return f"{_inputs_of(odd)} doubled, or otherwise weighted unlike device {devices[usual[0]]}'s"


def _inputs_of(devices: Sequence[int]) -> str:
    return (
        f"the inputs of devices {listed(devices)} are" if devices[1:] else f"device {devices[0]}'s input is"
    )


if find_spec("pytest"):
    import pytest

    __all__ += ["reducer", "topology"]

    @pytest.fixture(params=topologies(), ids=str)
    def topology(request: pytest.FixtureRequest) -> Topology:
        """Each of `topologies()` in turn. Parametrize `topology` to choose others."""
        machine: Topology = request.param
        return machine

    @pytest.fixture
    def reducer(topology: Topology) -> Iterator[Reducer]:
        """A Reducer with the plans for `topology`, closed after the test."""
        with Reducer(topology, timeout=60) as opened:
            yield opened
