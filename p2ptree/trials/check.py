"""Runs a case: plans it, verifies the plans, and makes exact allreduces with each of them."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from p2ptree.errors import Error, InputError
from p2ptree.planning import Rung, check_plan
from p2ptree.runtime import Reducer
from p2ptree.runtime.tables import GRAIN_BYTES
from p2ptree.topology import Topology
from p2ptree.trials import buffers
from p2ptree.trials.cases import Case, wirings
from p2ptree.trials.exact import Pattern
from p2ptree.trials.site import BrokenEdge, Site, opened

_FLOAT = np.dtype("float32")
_SMALL_COUNTS = (0, 1, 37)
_RAGGED = 131  # elements past a round size, which end in part of a vector and part of a tree's grain


class Outcome(NamedTuple):
    case: Case
    failure: str | None  # None: it passed
    sizes: tuple[int, ...]  # the bytes of each allreduce that came out exact
    broken: Sequence[BrokenEdge]

    def to_dict(self) -> dict[str, Any]:
        return {
            **self.case._asdict(),
            "status": "failed" if self.failure else "ok",
            "failure": self.failure,
            "bytes": self.sizes,
            "broken_edges": [edge._asdict() for edge in self.broken],
        }


class _Failure(Error):
    pass


def outcomes(site: Site, cases: Iterable[Case], timeout_s: float) -> Iterator[Outcome]:
    """A broken edge fails the first case that meets it. Later ones go round it, and so test the rest."""
    machines = wirings(site)
    for case in cases:
        outcome = _outcome(site, machines[case.p2p], case, timeout_s)
        if lost := [(edge.source, edge.target) for edge in outcome.broken]:
            machines = {p2p: own.with_peer_access(lost, False, "verified") for p2p, own in machines.items()}
        yield outcome


def _outcome(site: Site, machine: Topology, case: Case, timeout_s: float) -> Outcome:
    sizes: list[int] = []
    broken: list[BrokenEdge] = []
    gpus = site.gpus(case.devices)
    try:
        with opened(site, machine, case.devices, case.algorithm, timeout_s) as ready:
            broken = ready.broken
            _verify(ready.ladder, machine)
            longest = ready.many_chunks_bytes // GRAIN_BYTES * GRAIN_BYTES // _FLOAT.itemsize + _RAGGED
            for count in _counts(ready.ladder, longest):
                sizes.append(_all_reduce(ready.reducer, gpus, count))
        # A plan for still larger messages runs by itself, which keeps the arrays small.
        for below, rung in zip(ready.ladder, ready.ladder[1:], strict=False):
            if (below.max_nbytes or 0) >= longest * _FLOAT.itemsize:
                with Reducer(machine, timeout=timeout_s, plan=rung.plan) as reducer:
                    sizes.append(_all_reduce(reducer, gpus, longest))
    except InputError:
        raise
    except Exception as error:
        failure = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        return Outcome(case, "; ".join([*map(str, broken), failure]), tuple(sizes), broken)
    fault = f"{'; '.join(map(str, broken))}. Planned round that, the sums were exact" if broken else None
    return Outcome(case, fault, tuple(sizes), broken)


def _verify(ladder: Sequence[Rung], machine: Topology) -> None:
    for rung in ladder:
        try:
            check_plan(rung.plan, machine)
        except InputError as error:
            raise _Failure(f"the {rung.plan.algorithm} plan is wrong: {error}") from None


def _counts(ladder: Sequence[Rung], longest: int) -> list[int]:
    """Empty, small, ragged and long messages, and those on either side of each change of plan."""
    limits = [rung.max_nbytes // _FLOAT.itemsize for rung in ladder if rung.max_nbytes is not None]
    wanted = {*_SMALL_COUNTS, longest // 8, longest, *limits, *(limit + 1 for limit in limits)}
    return sorted(count for count in wanted if count <= longest)


@lru_cache(1)
def _pattern(devices: int) -> Pattern:
    return Pattern(devices, _FLOAT, "sum")


def _all_reduce(reducer: Reducer, gpus: Sequence[int | None], count: int) -> int:
    """Returns the message's bytes. The elements past its end must stay as they were."""
    pattern, padded_count = _pattern(len(gpus)), count + _RAGGED
    padded = buffers.Buffers(gpus, padded_count * _FLOAT.itemsize).arrays(pattern, padded_count)
    buffers.fill(padded, pattern)
    reducer.all_reduce([array[:count] for array in padded])
    reducer.synchronize()
    for position, result in enumerate(buffers.fetched(padded)):
        if wrong := pattern.wrong(result[:count]):
            raise _Failure(f"{wrong} of {count} sums are wrong in arrays[{position}]")
        if not np.array_equal(result[count:], pattern.input(position, padded_count)[count:]):
            raise _Failure(f"memory past the {count} elements of arrays[{position}] was written")
    return count * _FLOAT.itemsize
