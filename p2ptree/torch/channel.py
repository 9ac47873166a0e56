"""Runs a group's calls on one Communicator, in the order in which they were made."""

import os
import threading
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.distributed as dist

from p2ptree.errors import Error, MismatchError, PeerError
from p2ptree.runtime import Communicator, lifetime
from p2ptree.runtime.cluster.machines import check_same, renumbered
from p2ptree.runtime.cluster.membership import ClusterMembership
from p2ptree.runtime.wording import HANDED_ON
from p2ptree.torch.work import Finished, Pending, Tensors
from p2ptree.torch.worker import Worker

Job = Callable[[], object]


class Channel:
    """For CPU tensors. Asynchronous calls go to a thread, which also runs their futures' callbacks.

    A call that such a callback makes runs at once, ahead of the queue. That is where it would have run
    had the future been ready when the callback was attached, so all ranks reach the same order.
    """

    uses_gpus = False

    def __init__(self, comm: Communicator, global_ranks: Sequence[int]) -> None:
        self.comm, self._global_ranks = comm, global_ranks
        self.member = comm._member
        self._cluster = self.member if isinstance(self.member, ClusterMembership) else None
        self._worker: Worker | None = None
        self._queued: deque[Pending] = deque()
        self._queueing = threading.RLock()
        self._untold: dict[Exception, None] = {}  # of calls that nobody has waited for; closing raises one
        self._loss_told = self._closed = False
        self._pid = os.getpid()

    def submit(self, job: Job, tensors: Tensors, blocking: bool) -> dist.Work:
        if blocking and not self._queued:
            self._run(job)
            return Finished(tensors)
        work = self.enqueue(job, tensors)
        if blocking:
            work.wait()
        return work

    def enqueue(self, job: Job, tensors: Tensors) -> Pending:
        work = Pending(self, tensors)
        self._dispatch(partial(self._complete, job, work), work)
        return work

    def _dispatch(self, complete: Callable[[], None], work: Pending) -> None:
        def take_turn() -> None:
            try:
                complete()
            except Exception as error:  # CUDA's, from before or after the job
                self._fail(work, error)
            finally:
                self._queued.popleft()

        if self._pid == os.getpid() and not (self._worker and self._worker.is_current):
            with self._queueing:
                if not self._closed:
                    self._worker = self._worker or Worker("p2ptree-calls")
                    self._queued.append(work)
                    self._worker.submit(take_turn)
                    return
        complete()  # After a close or a fork there is no thread, and the communicator refuses at once.

    def make_way_for(self, work: Pending) -> None:
        """Before a wait for a queued call, which a callback would hold up and a forked child never sees."""
        if self._pid != os.getpid():
            self.check_usable()
        while self._worker and self._worker.is_current and not work.has_run:
            self._worker.run_next()

    def _complete(self, job: Job, work: Pending) -> None:
        try:
            job()
        except Exception as error:
            self._fail(work, self._for_user(error) if isinstance(error, Error) else error)
        else:
            work.finish(None)

    def _fail(self, work: Pending, error: Exception) -> None:
        self._untold[error] = None
        work.finish(error)
        if work.watched:
            self.told(error)

    def _run(self, job: Job) -> None:
        try:
            job()
        except (PeerError, MismatchError) as error:
            raise self.told(self._for_user(error)) from None

    def told(self, error: Exception) -> Exception:
        """Notes that the caller is about to get this error."""
        self._loss_told |= isinstance(error, PeerError)
        self._untold.pop(error, None)
        return error

    def _for_user(self, error: Error) -> Error:
        return renumbered(error, self._global_ranks)

    def agree(self, call: str, wait: bool = True) -> None:
        """Part of a job: raises on every rank unless all make this call.

        Unless the host may wait, a GPU compares only its kind.
        """
        with self.member:
            if self._cluster:
                self._cluster.agree(call)
                return
            self.member.announce_host_call(HANDED_ON, wait)
            if wait or not self.member.gpu:
                check_same(self.member.gather(call, str, HANDED_ON))

    def exchange(self, report: Callable[[], str]) -> list[str]:
        """Part of a job that all ranks have agreed on: every rank's report."""
        with self.member:
            return self.member.gather(report(), str, HANDED_ON)

    def check_usable(self) -> None:
        """Raises what a call would, after a failure, a close or a fork."""
        if self.member._refusal:
            self._run(self.comm.synchronize)

    def check(self) -> None:
        """Raises what has gone wrong on the GPU so far."""
        if (gpu := self.member.gpu) and gpu.failed:
            self._run(self.comm.synchronize)

    def drain(self) -> None:
        """Returns when the queued calls have run."""
        if self._queued:
            self.enqueue(lambda: None, []).wait()

    def give_up(self) -> None:
        """Fails the call in progress, and with it the communicator."""
        self._loss_told = True
        if self._pid == os.getpid() and not self._closed:
            self.member.host.board.abort(self.member._job.rank)
            if self.member.gpu:
                self.member.gpu.abandon()

    def overdue(self, limit_s: float) -> Exception:
        """Gives up, for a caller who set a shorter limit than the group's."""
        job = self.member._job
        error = PeerError(f"a call did not finish within {limit_s:g} s")
        if not self._cluster:
            error = self.member.host.board.loss(job.rank, job.departures(), limit_s)
            job.leave(str(error), error.ranks)
        self.give_up()
        return self.told(self._for_user(error))

    def close(self, abandon: bool) -> None:
        earlier = list(self._untold)  # than the failures that abandoning causes
        try:
            if not abandon:
                self.drain()
        finally:
            with self._queueing:
                self._closed = True
            try:
                self._run(partial(lifetime.release, self.member, abandon))
            finally:
                if self._worker:
                    self._worker.stop()
        error = next(iter(earlier if abandon else self._untold), None)
        if error is None or self._loss_told:
            return
        if not abandon:
            raise error if isinstance(error, Error) else Error(str(error))
        # Raising would hide the exception that the caller is dealing with.
        warnings.warn(f"a call failed and nobody was told: {error!r}", RuntimeWarning, stacklevel=1)


class CudaChannel(Channel):
    """For one GPU's tensors. Asynchronous calls run beside the backward pass, on a high-priority stream."""

    uses_gpus = True

    def __init__(self, comm: Communicator, global_ranks: Sequence[int]) -> None:
        super().__init__(comm, global_ranks)
        self.stream = torch.cuda.Stream(comm.device, priority=-1)  # type: ignore[no-untyped-call]

    def submit(self, job: Job, tensors: Tensors, blocking: bool) -> dist.Work:
        if blocking:
            # The engine itself orders this launch after its earlier ones on other streams.
            self.drain()
            with torch.cuda.device(self.comm.device):
                self._run(job)
            return Finished(tensors)
        ready = torch.cuda.current_stream(self.comm.device).record_event()
        for tensor in tensors:
            tensor.record_stream(self.stream)  # or the allocator could reuse a freed tensor under the kernel
        work = Pending(self, tensors)

        def complete() -> None:
            # Leaving a stream selects the thread's earlier device, which would get a CUDA context.
            with torch.cuda.device(self.comm.device), torch.cuda.stream(self.stream):
                self.stream.wait_event(ready)
                self._complete(job, work)

        if self._cluster:
            self._dispatch(complete, work)  # the network makes the host wait
            return work
        complete()
        if work.error:
            work.wait()
        return work
