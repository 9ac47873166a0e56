"""The CPU engine of a Reducer."""

import os
from collections.abc import Sequence

from p2ptree._native import Call, Pool
from p2ptree.planning import Rung
from p2ptree.runtime.engines.interface import Engine
from p2ptree.runtime.schedules.ladders import forests_of, limits_of

_MAX_THREADS = 16  # memory, not arithmetic, is the limit well before this


class PoolEngine(Engine):
    native: Pool

    def __init__(self, ladder: Sequence[Rung]) -> None:
        self.ladder = ladder
        threads = min(len(os.sched_getaffinity(0)), _MAX_THREADS)
        self.native = Pool(len(ladder[0].plan.devices), limits_of(ladder), forests_of(ladder), threads)

    def run(self, call: Call) -> None:
        self.native.run(call)

    def close(self, abandon: bool) -> None:
        self.native.stop()
