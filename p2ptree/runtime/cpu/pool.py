"""The CPU engine of a Reducer."""

import os
from collections.abc import Sequence

from p2ptree import _native
from p2ptree.errors import InputError
from p2ptree.planning import Rung
from p2ptree.runtime.cpu.plans import forests_of
from p2ptree.runtime.lanes import limits_of
from p2ptree.runtime.messages import Call
from p2ptree.runtime.views import View

_MAX_THREADS = 16  # memory, not arithmetic, is the limit well before this


class PoolEngine:
    failed = False

    def __init__(self, ladder: Sequence[Rung]) -> None:
        self.ladder = ladder
        threads = min(len(os.sched_getaffinity(0)), _MAX_THREADS)
        self._pool = _native.Pool(len(ladder[0].plan.devices), limits_of(ladder), forests_of(ladder), threads)
        self.try_all_reduce = self._pool.try_all_reduce

    def try_in_place(self, collective: int, arrays: object, op: object, root: object) -> bool:
        """On the CPU only `try_all_reduce` is quick."""
        return False

    def streams_for(self, views: Sequence[View], given: Sequence[object]) -> list[int]:
        if any(stream is not None for stream in given):
            raise InputError("streams were given for arrays in host memory; leave them out")
        return []

    def run(self, call: Call, inputs: Sequence[int], outputs: Sequence[int], streams: Sequence[int]) -> None:
        self._pool.run(*call, inputs, outputs)

    def synchronize(self) -> None:
        """A call on the CPU has ended when it returns."""

    def close(self, abandon: bool) -> None:
        self._pool.stop()
