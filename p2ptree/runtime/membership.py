"""A rank's part in a job: its engines, whose turn it is, and what follows a failure."""

import os
import threading
import weakref
from contextlib import ExitStack, suppress
from types import TracebackType
from typing import TYPE_CHECKING, Any, TypeVar

from p2ptree.errors import Error, InputError, MismatchError, PeerError
from p2ptree.runtime import settings
from p2ptree.runtime.cpu.plans import cpu_ladder
from p2ptree.runtime.cpu.rank import RankEngine
from p2ptree.runtime.job import Job
from p2ptree.runtime.messages import send
from p2ptree.runtime.tables import ALL_REDUCE, BARRIER, FIRST_COUNT, HOST_CALL, INVALID, last_finished
from p2ptree.runtime.views import View
from p2ptree.runtime.wording import USER, ladder_named

if TYPE_CHECKING:
    from p2ptree.runtime.cuda.engine import CudaEngine

T = TypeVar("T")
_everywhere: "weakref.WeakSet[Membership]" = weakref.WeakSet()


class Membership:
    """Every call is made inside `with membership`, which takes the turn and deals with failure."""

    host: RankEngine

    def __init__(
        self,
        name: str,
        rank: int,
        size: int,
        device: int | None,
        timeout_s: float,
        meeting_s: float | None = None,
    ) -> None:
        self._log = settings.log()
        self._lock = threading.RLock()
        self._refusal: Error | None = None  # what every call raises from now on
        self._harmless: BaseException | None = None
        self.gpu: CudaEngine | None = None
        self._watcher: threading.Thread | None = None
        self._job = Job(name, rank, size, device is not None, timeout_s, meeting_s)
        _everywhere.add(self)
        try:
            with self:
                self.host = RankEngine(self._job, cpu_ladder(range(size)))
                if device is not None:
                    self._open_gpu(device)
        except BaseException:
            self._job.close()
            raise
        if rank == 0:
            self._log.info("plan for %d ranks: %s", size, ladder_named((self.gpu or self.host).ladder))

    def _open_gpu(self, device: int) -> None:
        from p2ptree.runtime.cuda.placement import open_in_job

        self.gpu = open_in_job(self._job, self.host, device)
        self.host.also_watch = self.gpu.check
        self._watcher = threading.Thread(
            target=self._watch, args=[self.gpu], name="p2ptree-lifelines", daemon=True
        )
        self._watcher.start()

    def _watch(self, gpu: "CudaEngine") -> None:
        """A kernel waits while the caller does other things, so a thread tells it who has gone."""
        departures = self._job.departures()
        while self._job.rank not in departures:
            gpu.board.heed(self._job.rank, departures)
            departures = self._job.departures(known=departures)

    @property
    def uses_gpus(self) -> bool:
        return self.gpu is not None

    def __enter__(self) -> None:
        self._lock.acquire()
        if self._refusal:
            self._lock.release()
            raise self._refusal.with_traceback(None)

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            if error is not None:
                self._note(error)
        finally:
            self._lock.release()

    def _note(self, error: BaseException) -> None:
        """Leaves the job, unless all ranks raised together and are still in step."""
        harmless, self._harmless = error is self._harmless, None
        in_step = isinstance(error, MismatchError) and not (self.gpu and self.gpu.failed)
        if harmless or in_step or self._refusal:
            return
        rank = self._job.rank
        if isinstance(error, PeerError):
            self._refusal = PeerError(str(error), error.ranks)
            self._job.leave(str(error), error.ranks)
        else:
            cause = "was interrupted" if isinstance(error, KeyboardInterrupt) else f"failed: {error}"
            self._refusal = PeerError(f"rank {rank} {cause}", [rank])
            self._job.leave(str(self._refusal), [rank])
            if isinstance(error, MismatchError):
                self._refusal = MismatchError(str(error))
        if self.gpu:
            self.gpu.abandon()

    def try_quickly(self, collective: int, array: object, op: object, root: object) -> bool:
        """The quick way for a plain array of CuPy's or, without a GPU, for an allreduce of NumPy's."""
        with self._lock:
            if self._refusal:
                return False
            try:
                if self.gpu:
                    return self.gpu.try_in_place(collective, (array,), op, root)
                if collective != ALL_REDUCE:
                    return False
                outcome = self.host.try_all_reduce(array, op, self.host.look_out)
                if outcome:
                    self.host.fail(outcome)
            except BaseException as error:
                self._note(error)
                raise
            return outcome is not None

    def checking(self) -> "_Checking":
        """Wraps the checks of a call's arguments."""
        return _Checking(self)

    def refuse(self, error: InputError) -> None:
        """A bad argument still makes a call, an invalid one, so that the other ranks hear of it."""
        engine = self.gpu or self.host
        engine.board.leave_note(self._job.rank, str(error))
        with suppress(MismatchError):
            self._post(INVALID, USER, wait=True)
        self._harmless = None if self.gpu else error

    def _post(self, collective: int, purpose: int, wait: bool) -> None:
        call = (collective, 0, 0, 0, purpose)
        if self.gpu is None:
            self.host.run(call, [0], [0])
            return
        self.gpu.post(call)
        if wait:
            self.gpu.synchronize()

    def announce_host_call(self, purpose: int, wait: bool) -> None:
        """Ranks with GPUs agree on every call there. Else a host array and a GPU array would never meet."""
        if self.gpu:
            self._post(HOST_CALL, purpose, wait)

    def gather(self, value: T, value_type: type[T], purpose: int) -> list[T]:
        """Every rank's value."""
        return self.host.gather(value, value_type, purpose)

    def barrier(self) -> None:
        self._post(BARRIER, USER, wait=True)

    def stream_for(self, view: View, given: Any) -> int | None:
        if view.gpu is not None and self.gpu:
            return self.gpu.stream_of(view, given)
        if given is not None:
            raise InputError("a stream was given for an array in host memory; leave it out")
        return None

    def send(self, collective: int, op: int, root: int, view: View, writes: bool, stream: int | None) -> None:
        call, outputs = (collective, view.nbytes, view.type, op, root), [view if writes else None]
        if stream is not None and self.gpu:
            send(self.gpu.run, call, [view], outputs, [stream])
        else:
            self.announce_host_call(USER, wait=True)
            send(self.host.run, call, [view], outputs, [])

    def synchronize(self) -> None:
        if self.gpu:
            self.gpu.synchronize()

    def close(self, abandon: bool) -> None:
        rank = self._job.rank
        if not self._lock.acquire(blocking=False):
            # Another thread is in a call, which may be waiting for ever.
            self.host.board.abort(rank)
            if self.gpu:
                self.gpu.abandon()
            self._lock.acquire()
        with ExitStack() as closing:
            closing.callback(self._lock.release)
            closing.callback(self._release)
            if self._refusal is None and self.gpu:
                with self:
                    self.gpu.settle(abandon)

    def _release(self) -> None:
        job = self._job
        self._refusal = InputError("this Communicator is closed; open a new one")
        statuses = [engine.board.statuses[job.rank] for engine in (self.host, self.gpu) if engine]
        calls = sum(last_finished(status) - FIRST_COUNT for status in statuses)
        waited_s = sum(status.waited_ns for status in statuses) / 1e9
        self._log.info("rank %d spent %.3f s of %d calls waiting for other ranks", job.rank, waited_s, calls)
        job.leave(f"rank {job.rank} closed its communicator", [job.rank])
        try:
            if self._watcher:
                self._watcher.join()
            if self.gpu:
                self.gpu.close(abandon=True)
        finally:
            job.close()
            del self.host
            self.gpu = None

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
        self._refusal = InputError("this Communicator belongs to the parent process; open one in the child")


class _Checking:
    """A class, because a generator would add microseconds to every call."""

    __slots__ = ("_member",)

    def __init__(self, member: Membership) -> None:
        self._member = member

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if isinstance(error, InputError):
            self._member.refuse(error)


def _after_fork() -> None:
    for membership in list(_everywhere):
        membership._after_fork()


os.register_at_fork(after_in_child=_after_fork)
