"""The engine of a rank whose job has several machines."""

from collections.abc import Iterator

import numpy as np

from p2ptree._native import Call
from p2ptree.errors import InputError
from p2ptree.runtime.calls.collectives import call_named, label_of, only_root_gives
from p2ptree.runtime.calls.views import dtype_of
from p2ptree.runtime.engines.interface import HostEngine, RankEngine
from p2ptree.runtime.engines.machines.crossing import PIECE_BYTES, PIECES_IN_FLIGHT, Crossing, local_op
from p2ptree.runtime.membership.failure import disagreement, likeliest_cause
from p2ptree.runtime.membership.leaders import Leaders
from p2ptree.runtime.membership.machines import Machines
from p2ptree.runtime.tables import BROADCAST, MAX, REDUCE, SUM


class MachinesEngine(HostEngine):
    """Every call first agrees with all ranks, and returns when it has ended, on a GPU too.

    `cpu` and `gpu` join this machine's ranks. Only its leader has `leaders`.
    """

    def __init__(
        self,
        machines: Machines,
        leaders: Leaders | None,
        cpu: HostEngine,
        gpu: RankEngine | None,
        device: int | None,
    ) -> None:
        self.rank, self.size = machines.rank, machines.size
        self.membership, self.ladder = cpu.membership, cpu.ladder
        self._machines, self._leaders, self._cpu, self._gpu = machines, leaders, cpu, gpu
        self._crossing = Crossing(leaders, machines, self._look_inside) if leaders else None
        if device is None:
            staging = np.empty(PIECES_IN_FLIGHT * PIECE_BYTES, np.uint8)
        else:
            from p2ptree.runtime.gpu.memory import pinned_bytes

            staging = pinned_bytes(PIECES_IN_FLIGHT * PIECE_BYTES, device)
        self._staging = staging.reshape(PIECES_IN_FLIGHT, PIECE_BYTES)
        self.membership.lookouts.append(self._look_outside)

    def agree(self, words: str, wait: bool = True) -> None:
        label = label_of(words)
        highest, minus_lowest = self.combine(np.array([label, -label], np.int64), MAX)
        if highest != -minus_lowest:
            calls = self.gather(words.encode(errors="replace").decode(), str)
            mismatch = disagreement(zip(self._machines.numbers, calls, strict=True))
            raise self.membership.in_step(mismatch.error())

    def run(self, call: Call) -> None:
        if call.on_gpu:
            from p2ptree.runtime.gpu.current import is_capturing

            if is_capturing(call.part(0)[3]):
                self.refuse(InputError("a graph cannot capture a call between machines; make it outside"))
        self.agree(call_named(call) + " on a GPU" * call.on_gpu)
        self.run_agreed(call)

    def run_agreed(self, call: Call) -> None:
        engine = self._gpu if self._gpu and call.on_gpu else self._cpu
        earlier: Iterator[None] = iter(())
        for index, offset in enumerate(range(0, call.nbytes, PIECE_BYTES)):
            piece = self._through_machines(engine, call, offset, index % PIECES_IN_FLIGHT)
            next(piece)
            next(earlier, None)
            earlier = piece
        next(earlier, None)
        engine.synchronize()
        if self._leaders:
            self._leaders.passes += 1

    def _through_machines(self, engine: RankEngine, call: Call, offset: int, slot: int) -> Iterator[None]:
        """One piece of the call. It yields once, while the piece is on the network."""
        machines, dtype = self._machines, dtype_of(call.type)
        source, target, gpu, stream = call.part(0)
        staged = self._staging[slot, : min(PIECE_BYTES, call.nbytes - offset)]
        stage = staged.ctypes.data

        def inside(collective: int, op: int, root: int, source: int, target: int) -> None:
            engine.run(Call(collective, staged.size, call.type, op, root, [(source, target, gpu, stream)]))

        giver = machines.holding(call.root) if only_root_gives(call.collective) else None
        if giver is None:
            inside(REDUCE, local_op(call.op, dtype), 0, source + offset, stage if self._crossing else 0)
        elif giver == machines.own:
            inside(BROADCAST, SUM, machines.neighbours.index(call.root), source + offset, stage)
        if self._crossing:
            engine.synchronize()
            yield from self._crossing.cross(slot, staged.view(dtype), call.op, giver)
        else:
            yield
        inside(BROADCAST, SUM, 0, stage, target + offset if target else stage)

    def _look_inside(self) -> None:
        """While the leader waits for the network, none of its ranks can have finished."""
        self.membership.check()
        if departures := self.membership.departures():
            raise self.membership.fail(likeliest_cause(list(departures.values())))

    def _look_outside(self) -> None:
        if self._leaders and self._leaders.asked_who_is_late():
            raise self.membership.fail(self._cpu.blame(self.membership.timeout_s))
