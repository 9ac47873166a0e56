"""Runs a group's calls on one Communicator, in the order in which they were made."""

import os
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.distributed as dist

from p2ptree.errors import Error, MismatchError, PeerError
from p2ptree.runtime import Communicator, lifetime
from p2ptree.runtime.cluster.machines import check_same, renumbered
from p2ptree.runtime.cluster.membership import ClusterMembership
from p2ptree.runtime.job import Departure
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
        self._untold: Exception | None = None  # of a call that nobody has waited for; closing raises it
        self._loss_told = False
        self._pid: int | None = os.getpid()  # None once closed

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
        # After a close or a fork there is no thread, and the communicator refuses at once.
        if self._pid != os.getpid() or (self._worker and self._worker.is_current):
            complete()
            return

        def take_turn() -> None:
            try:
                complete()
            finally:
                self._queued.popleft()

        self._worker = self._worker or Worker("p2ptree-calls")
        self._queued.append(work)
        self._worker.submit(take_turn)

    def _complete(self, job: Job, work: Pending) -> None:
        try:
            job()
        except Exception as raised:
            error = self._for_user(raised) if isinstance(raised, Error) else raised
            self._untold = self._untold or error
            work.finish(error)
            if work.watched:
                self.told(error)
        else:
            work.finish(None)

    def _run(self, job: Job) -> None:
        try:
            job()
        except (PeerError, MismatchError) as error:
            raise self.told(self._for_user(error)) from None

    def told(self, error: Exception) -> Exception:
        """Notes that the caller is about to get this error."""
        self._loss_told |= isinstance(error, PeerError)
        if error is self._untold:
            self._untold = None
        return error

    def _for_user(self, error: Error) -> Error:
        return renumbered(error, self._global_ranks)

    def agree(self, call: str, wait: bool = True) -> None:
        """Part of a job: raises on every rank unless all make this call. A GPU compares only its kind."""
        with self.member:
            if self._cluster:
                self._cluster.agree(call)
            elif self.member.gpu:
                self.member.announce_host_call(HANDED_ON, wait)
            else:
                check_same(self.member.gather(call, str, HANDED_ON))

    def check(self) -> None:
        """Raises what has gone wrong on the GPU so far."""
        if (gpu := self.member.gpu) and gpu.failed:
            self._run(self.comm.synchronize)

    def look_for_deaths(self) -> None:
        """For waits outside a call. Raising inside the membership passes the blame on to later ranks."""

        def fail(gone: Departure) -> None:
            with self.member:
                raise PeerError(gone.reason, gone.blamed)

        for gone in self.member._job.departures().values():
            if gone.died:
                self._run(partial(fail, gone))

    def drain(self) -> None:
        """Returns when the queued calls have run."""
        if self._queued:
            self.enqueue(lambda: None, []).wait()

    def give_up(self) -> None:
        """Fails the call in progress, and with it the communicator."""
        self._loss_told = True
        if self._pid == os.getpid():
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
        try:
            if not abandon:
                self.drain()
        finally:
            self._pid = None
            try:
                self._run(partial(lifetime.release, self.member, abandon))
            finally:
                if self._worker:
                    self._worker.stop()
        if self._untold and not (abandon or self._loss_told):
            raise self._untold if isinstance(self._untold, Error) else Error(str(self._untold))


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
