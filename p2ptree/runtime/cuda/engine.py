"""The CUDA engine, of a Reducer or a Communicator."""

from bisect import bisect_left
from collections.abc import Sequence
from operator import is_
from typing import Any

from cupy import ndarray
from cupy.cuda import get_current_stream, runtime
from cupy.cuda.runtime import streamPerThread

from p2ptree.errors import Error, PeerError
from p2ptree.planning import Rung
from p2ptree.runtime import lifetime
from p2ptree.runtime.arguments import writes
from p2ptree.runtime.cuda.arrays import stream_of
from p2ptree.runtime.cuda.fabric import EdgeFault, Fabric, pause_until
from p2ptree.runtime.cuda.queue import Queue, launch_order
from p2ptree.runtime.lanes import limits_of
from p2ptree.runtime.messages import Call
from p2ptree.runtime.tables import ALL_REDUCE, MISMATCH, OP_CODES, TYPE_CODES, has_arrived, last_finished
from p2ptree.runtime.views import View

_LISTS = (list, tuple)
_ABORT_GRACE_S = 5.0  # a kernel notices an abort in microseconds, once the work ahead of it is done


class CudaEngine:
    """After any failure on the GPUs, every call raises that error."""

    def __init__(self, fabric: Fabric, ladder: Sequence[Rung], shot_block_bytes: int) -> None:
        self.fabric, self.board, self.ladder = fabric, fabric.board, ladder
        self.faults: list[EdgeFault] = []  # the edges that opening planned round
        self.queue = Queue(fabric)
        self._group = fabric.group
        self._limits, self._one_shot = limits_of(ladder), [rung.plan.one_shot for rung in ladder]
        self._workers, self._shot_block_bytes = fabric.layout.tuning.workers, shot_block_bytes
        self._statuses = {rank: fabric.board.statuses[rank] for rank in self._group.gpus}
        self._error: Error | None = None
        # The last call's, kept alive so that `is` can compare them.
        self._held_streams: list[Any] | None = None
        lifetime.running.add(self)
        gpus = list(dict.fromkeys(self._group.gpus.values()))
        self._distinct_gpus = gpus if len(gpus) == len(self._statuses) else []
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
        if nbytes and not self._one_shot[program]:
            return self._workers
        wanted = nbytes // self._shot_block_bytes + 1
        return wanted if wanted < self._workers else self._workers

    def try_all_reduce(self, arrays: object, op: object, out: object) -> bool:
        return out is None and self.try_in_place(ALL_REDUCE, arrays, op, 0)

    def try_in_place(self, collective: int, arrays: Any, op: object, root: object) -> bool:
        """The quick way for contiguous CuPy arrays on GPUs of their own. False leaves them to the checks."""
        gpus = self._distinct_gpus
        if type(arrays) not in _LISTS or not 0 < len(arrays) == len(gpus) or type(arrays[0]) is not ndarray:
            return False
        if type(op) is not str or type(root) is not int or not 0 <= root < self._group.size:
            return False
        dtype, nbytes = arrays[0].dtype, arrays[0].nbytes
        op_code, type_ = OP_CODES.get(op), TYPE_CODES.get(dtype)
        if op_code is None or type_ is None:
            return False
        inputs: list[int] = []
        streams, handles = [], []
        for array in arrays:
            if type(array) is not ndarray or array.dtype is not dtype or array.nbytes != nbytes:
                return False
            memory, gpu = array.data, gpus[len(inputs)]
            if memory.device_id != gpu or not array.flags.c_contiguous:
                return False
            inputs.append(memory.ptr)
            streams.append(stream := get_current_stream(gpu))
            handles.append(stream.ptr)
        outputs = inputs if collective == ALL_REDUCE else self._written(collective, root, inputs)
        held = self._held_streams
        same = held is not None and not self.queue.untracked and all(map(is_, streams, held))
        self.run((collective, nbytes, type_, op_code, root), inputs, outputs, handles, same)
        # The per-thread stream is one object for many streams.
        self._held_streams = streams if same or streamPerThread not in handles else None
        return True

    def _written(self, collective: int, root: int, inputs: list[int]) -> list[int]:
        return [inputs[at] * writes(collective, rank, root) for at, rank in enumerate(self._statuses)]

    def run(
        self,
        call: Call,
        inputs: Sequence[int],
        outputs: Sequence[int],
        streams: Sequence[int],
        same_streams: bool = False,
    ) -> None:
        self.check()
        self._held_streams = None
        program = bisect_left(self._limits, call[1])
        try:
            if self._displays:
                self._spare_watchdog(streams)
            workers = self.workers_for(program, call[1])
            self.queue.launch(call, program, workers, inputs, outputs, streams, same_streams)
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
