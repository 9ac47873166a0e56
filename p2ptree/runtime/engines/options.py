"""What a Reducer was asked for."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from p2ptree.errors import InputError
from p2ptree.planning import Plan, Rung, check_plan, ladder
from p2ptree.planning.planner import ALGORITHMS, chosen_devices, whole_number
from p2ptree.runtime import settings
from p2ptree.runtime.calls import arguments
from p2ptree.runtime.schedules.ladders import cpu_ladder, ladder_of
from p2ptree.topology import Topology, synthetic


@dataclass(frozen=True)
class Options:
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
