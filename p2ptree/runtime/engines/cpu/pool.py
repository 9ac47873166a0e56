"""The CPU engine of a Reducer."""

import os

from p2ptree._native import Call, Pool
from p2ptree.runtime.engines.interface import Engine
from p2ptree.runtime.schedules.ladders import Ladders, forests_of

_MAX_THREADS = 16  # memory, not arithmetic, is the limit well before this


class PoolEngine(Engine):
    native: Pool

    def __init__(self, ladders: Ladders) -> None:
        self.ladders = ladders
        threads = min(len(os.sched_getaffinity(0)), _MAX_THREADS)
        self.native = Pool(len(ladders["all_reduce"][0].plan.devices), forests_of(ladders), threads)

    def run(self, call: Call) -> None:
        self.native.run(call)

    def close(self, abandon: bool) -> None:
        self.native.stop()
