"""The CUDA engine, of a Reducer or a Communicator."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

from cupy.cuda import runtime

from p2ptree.errors import Error, PeerError
from p2ptree.planning import Rung
from p2ptree.runtime import lifetime
from p2ptree.runtime.cuda.arrays import stream_of
from p2ptree.runtime.cuda.fabric import EdgeFault, Fabric, pause_until
from p2ptree.runtime.cuda.queue import Queue, launch_order
from p2ptree.runtime.lanes import limits_of
from p2ptree.runtime.messages import Call
from p2ptree.runtime.tables import MISMATCH, has_arrived, last_finished
from p2ptree.runtime.views import View

_ABORT_GRACE_S = 5.0  # a kernel notices an abort in microseconds, once the work ahead of it is done


class CudaEngine:
    """After any failure on the GPUs, every call raises that error."""

    def __init__(self, fabric: Fabric, ladder: Sequence[Rung], shot_block_bytes: int) -> None:
        self.fabric, self.board, self.ladder = fabric, fabric.board, ladder
        self.faults: list[EdgeFault] = []  # the edges that opening planned round
        self.queue = Queue(fabric)
        self._group = fabric.group
        self._limits = limits_of(ladder)
        self._shot_block_bytes = shot_block_bytes
        self._statuses = {rank: fabric.board.statuses[rank] for rank in self._group.gpus}
        self._error: Error | None = None
        lifetime.running.add(self)
        gpus = set(self._group.gpus.values())
        self._displays = [
            gpu for gpu in gpus if runtime.deviceGetAttribute(runtime.cudaDevAttrKernelExecTimeout, gpu)
        ]

    @property
    def failed(self) -> bool:
        return self._error is not None or any(status.outcome for status in self._statuses.values())

    stream_of = staticmethod(stream_of)

    def streams_for(self, views: Sequence[View], given: Sequence[Any]) -> list[int]:
        return list(map(stream_of, views, given))

    def check(self) -> None:
        """Raises what has gone wrong so far. It reads host memory only."""
        for rank, status in self._statuses.items():
            if status.outcome and self._error is None:
                if status.outcome == MISMATCH:
                    self._error = self.board.mismatch(last_finished(status) + 1)
                else:
                    self._error = self.board.loss(rank, self._group.departures(), self._group.timeout_s)
                self.fabric.abort()
        if self._error:
            raise self._error.with_traceback(None)

    def workers_for(self, program: int, nbytes: int) -> int:
        workers = self.fabric.layout.tuning.workers
        if nbytes and not self.ladder[program].plan.one_shot:
            return workers
        return min(workers, -(-nbytes // self._shot_block_bytes)) or 1

    def run(self, call: Call, inputs: Sequence[int], outputs: Sequence[int], streams: Sequence[int]) -> None:
        self.check()
        program = bisect_left(self._limits, call[1])
        try:
            if self._displays:
                self._spare_watchdog(streams)
            self.queue.launch(call, program, self.workers_for(program, call[1]), inputs, outputs, streams)
        except BaseException as error:
            # Some GPUs may have been launched, and would wait for the rest.
            self._error = self._error or PeerError(
                f"an earlier call was not launched on every GPU ({error!r})"
            )
            self.fabric.abort()
            raise

    def post(self, call: Call) -> None:
        """A call with no data, on a stream that the user cannot order after a graph's replays."""
        self.queue.await_untracked()
        self.run(call, [0], [0], self.queue.own_streams)

    def _spare_watchdog(self, streams: Sequence[int]) -> None:
        """A GPU that drives a display may not run a kernel for long, so its waiting is done beforehand."""
        group = self._group
        if len(group.gpus) == group.size:
            self.queue.hold_back(self._displays, streams)
            return
        if not self.queue.drain_stream(streams[0]):
            return
        self.check()
        ((rank, status),) = self._statuses.items()
        number = last_finished(status) + 1
        status.ready_for = number
        others = [other for other in self.board.statuses if other is not status]

        def all_here() -> bool:
            return all(has_arrived(other, number) for other in others)

        if (
            not pause_until(lambda: all_here() or 0 < status.abort_from <= number, group.timeout_s)
            or not all_here()
        ):
            self._error = self.board.loss(rank, group.departures(), group.timeout_s)
            self.check()

    def synchronize(self) -> None:
        pause_until(lambda: self.failed or self.queue.has_ended())
        if not self.failed:
            self.queue.await_untracked()
        self.check()

    def abandon(self) -> None:
        """Gives up the calls that are still running."""
        if not self.failed:
            self._error = PeerError("calls that had not finished were given up", self._group.gpus)
        self.fabric.abort()

    def settle(self, abandon: bool) -> None:
        """Raises an error that nobody has heard yet. Unless abandoning, it first waits for the calls."""
        if self._error is None:
            self.check() if abandon else self.synchronize()

    def close(self, abandon: bool) -> None:
        try:
            self.settle(abandon)
        finally:
            self._error = self._error or PeerError("the engine is closed")
            self.fabric.abort()
            # Memory that a kernel may still use is never freed.
            if pause_until(self.queue.has_ended, _ABORT_GRACE_S):
                self.queue.await_untracked()
                with launch_order:
                    self.queue.close()
                    self.fabric.close()
            else:
                _abandoned.append(self)


_abandoned: list[CudaEngine] = []
