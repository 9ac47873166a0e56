"""The processes that hold a plan's devices. A Reducer is a group of one."""

from typing import TypeVar

from p2ptree import _native
from p2ptree.runtime.cpu.rank import RankEngine
from p2ptree.runtime.job import Departure, Job, whole_pages
from p2ptree.runtime.wording import OPENING

T = TypeVar("T")


class Group:
    """`gpus` maps each rank in this process to its CUDA ordinal."""

    def __init__(self, gpus: dict[int, int], timeout_s: float) -> None:
        self.gpus, self.timeout_s = gpus, timeout_s
        self.size = len(gpus)

    def gather(self, value: T, value_type: type[T]) -> list[T]:
        """Each process's value."""
        return [value]

    def host_memory(self, nbytes: int) -> _native.Mapping:
        return _native.Mapping(-1, 0, whole_pages(nbytes))

    def departures(self) -> dict[int, Departure]:
        return {}


class JobGroup(Group):
    def __init__(self, job: Job, host: RankEngine, gpu: int) -> None:
        super().__init__({job.rank: gpu}, job.timeout_s)
        self.size, self._job, self._host = job.size, job, host

    def gather(self, value: T, value_type: type[T]) -> list[T]:
        return self._host.gather(value, value_type, OPENING)

    def host_memory(self, nbytes: int) -> _native.Mapping:
        return self._job.shared_memory(nbytes)

    def departures(self) -> dict[int, Departure]:
        return self._job.departures()
