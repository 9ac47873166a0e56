"""What a Reducer was asked for, and the engines that it opens as arrays arrive."""

import os
import threading
import weakref
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from p2ptree.errors import InputError
from p2ptree.planning import Plan, Rung, check_plan, ladder
from p2ptree.planning.planner import ALGORITHMS, chosen_devices, whole_number
from p2ptree.runtime import arguments, settings
from p2ptree.runtime.cpu.plans import cpu_ladder
from p2ptree.runtime.cpu.pool import PoolEngine
from p2ptree.runtime.lanes import ladder_of
from p2ptree.runtime.wording import ladder_named
from p2ptree.topology import Topology, synthetic

if TYPE_CHECKING:
    from p2ptree.runtime.cuda.engine import CudaEngine

Placement = tuple[int | None, ...]  # each device's GPU, or None for host memory
_MAX_ENGINES = 8  # for different placements, in a Reducer that names no devices


@dataclass(frozen=True)
class Request:
    topology: Topology | None
    devices: tuple[int, ...] | None
    algorithm: str
    timeout_s: float
    plan: Plan | None
    verify: bool

    @classmethod
    def checked(
        cls,
        topology: Topology | None,
        devices: Iterable[int] | None,
        algorithm: str,
        timeout: float,
        plan: Plan | None,
        verify: bool,
    ) -> Self:
        if algorithm not in ALGORITHMS:
            raise InputError(f"unknown algorithm {algorithm!r}; choose one of {', '.join(ALGORITHMS)}")
        if plan is not None and not isinstance(plan, Plan):
            raise InputError(
                f"plan is a {type(plan).__name__}; get one from p2ptree.plan or p2ptree.load_plan"
            )
        if devices is None and plan is not None:
            devices = plan.devices
        if topology is not None:
            devices = chosen_devices(topology, devices)
        elif isinstance(devices, str) or not isinstance(devices, Iterable | None):
            raise InputError(f"devices is {devices!r}; give a list of GPU numbers, such as [0, 1]")
        chosen = None if devices is None else tuple(whole_number(device, "a device") for device in devices)
        if chosen is not None:
            arguments.device_count(len(chosen), "the number of devices")
        if plan is not None:
            check_plan(plan, topology)
            if chosen != plan.devices:
                raise InputError(f"the plan is for devices {plan.devices}, not {chosen}; leave devices out")
        return cls(topology, chosen, algorithm, arguments.seconds(timeout), plan, bool(verify))

    def host_ladder(self, count: int) -> Sequence[Rung]:
        if self.plan is not None:
            return ladder_of(self.plan)
        if self.topology is not None:
            return ladder(self.topology.limited_to(settings.p2p_level()), self.devices, self.algorithm)
        if self.algorithm == "pairing":
            return ladder(synthetic(count, "none"), None, "pairing")
        return cpu_ladder(range(count))[0 if self.algorithm == "auto" else -1 :]


_everywhere: "weakref.WeakSet[Engines]" = weakref.WeakSet()


class Engines:
    """One engine for each placement of arrays that has been seen. Callers take a turn first."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self.device_count = None if request.devices is None else len(request.devices)
        self._engines: dict[Placement, PoolEngine | CudaEngine] = {}
        self._latest: PoolEngine | CudaEngine | None = None
        self._lock = threading.RLock()
        self._closed = False
        _everywhere.add(self)

    @property
    def uses_gpus(self) -> bool:
        return any(placement[0] is not None for placement in list(self._engines))

    @property
    def failed(self) -> bool:
        return self._latest is not None and self._latest.failed

    def turn(self) -> AbstractContextManager[Any]:
        return self._lock

    def try_all_reduce(self, arrays: object, op: object, out: object) -> bool:
        """Plain arrays that lie as the latest call's did need only a few quick checks."""
        with self._lock:
            return self._latest is not None and self._latest.try_all_reduce(arrays, op, out)

    def try_in_place(self, collective: int, arrays: object, op: object, root: object) -> bool:
        with self._lock:
            return self._latest is not None and self._latest.try_in_place(collective, arrays, op, root)

    def engine_for(self, gpus: Sequence[int | None]) -> "PoolEngine | CudaEngine":
        placement = tuple(gpus)
        engine = self._engines.get(placement) or self._open(placement)
        self._latest = engine
        return engine

    def _open(self, placement: Placement) -> "PoolEngine | CudaEngine":
        if self._closed:
            raise InputError("this Reducer is closed; make a new one")
        if len(self._engines) == _MAX_ENGINES:
            self._latest = None  # it may be the one to go, and the opening may fail
            self._engines.pop(next(iter(self._engines))).close(abandon=False)
        engine: PoolEngine | CudaEngine
        if placement[0] is None:
            engine = PoolEngine(self._request.host_ladder(len(placement)))
        else:
            from p2ptree.runtime.cuda.placement import open_in_process

            engine = open_in_process(self._request, [gpu for gpu in placement if gpu is not None])
        where = "the CPU" if placement[0] is None else f"GPUs {list(placement)}"
        settings.log().info(
            "plan for %d devices on %s: %s", len(placement), where, ladder_named(engine.ladder)
        )
        self._engines[placement] = engine
        return engine

    def gpus_for(self, known: Sequence[int | None]) -> Placement:
        """Completes a placement in which some devices have shown no array."""
        if None not in known:
            return tuple(known)
        seen = [placement for placement in self._engines if placement[0] is not None]
        for placement in (*seen, self._request.devices or ()):
            if len(placement) == len(known) and all(
                a in (None, b) for a, b in zip(known, placement, strict=True)
            ):
                return placement
        raise InputError(
            f"lists[{known.index(None)}] has no GPU array to show its GPU; give the Reducer its devices"
        )

    def latest_ladder(self) -> Sequence[Rung]:
        if self._latest is not None:
            return self._latest.ladder
        if self._request.topology is None and self._request.plan is None:
            raise InputError("the plan depends on where the arrays are; make a call first")
        return self._request.host_ladder(self.device_count or 0)

    def synchronize(self) -> None:
        with self._lock:
            for engine in self._engines.values():
                engine.synchronize()

    def close(self, abandon: bool) -> None:
        with self._lock, ExitStack() as closing:
            self._closed, self._latest = True, None
            while self._engines:
                closing.callback(self._engines.popitem()[1].close, abandon)

    def _after_fork(self) -> None:
        # Another thread may have been in the middle of a call, and CUDA does not survive a fork.
        self._lock = threading.RLock()
        self._engines, self._latest = {}, None


def _after_fork() -> None:
    for engines in list(_everywhere):
        engines._after_fork()


os.register_at_fork(after_in_child=_after_fork)
