"""A rank's part in a job on several machines."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from types import TracebackType
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from p2ptree.errors import Error, InputError, MismatchError, PeerError
from p2ptree.runtime.cluster.crossing import PIECE_BYTES, SLOTS, Crossing, local_op
from p2ptree.runtime.cluster.leaders import ALARM_BYTES, Alarm, Bytes, Leaders, Lost, Network, grace_s
from p2ptree.runtime.cluster.machines import Machines, check_same, renumbered
from p2ptree.runtime.gathering import gather
from p2ptree.runtime.membership import Membership
from p2ptree.runtime.messages import Call
from p2ptree.runtime.packing import packed
from p2ptree.runtime.tables import ALL_REDUCE, BROADCAST, HOST_CALL, MAX, REDUCE, SUM, Post, dtype_of
from p2ptree.runtime.views import View, view_of, window
from p2ptree.runtime.wording import USER, call_named

T = TypeVar("T")
_BYTE = np.dtype(np.uint8)


class ClusterMembership(Membership):
    """The engines join this machine's ranks, and number them from 0. Only the leader has a `network`.

    Every call first agrees with all ranks, and returns when it has ended, on a GPU too. A pass is one
    trip of an array through the machines. Errors leave here with the job's rank numbers.
    """

    def __init__(
        self, name: str, machines: Machines, network: Network | None, device: int | None, timeout_s: float
    ) -> None:
        self._machines, self._timeout_s = machines, timeout_s
        self._leaders = Leaders(network, machines, timeout_s) if network else None
        self._crossing = Crossing(self._leaders, machines, self._look_inside) if self._leaders else None
        self._notice: Bytes | None = None  # where the leader tells its machine what failed elsewhere
        self._staging = np.empty((SLOTS, PIECE_BYTES), np.uint8)
        # Ranks outwait their leader, so that they hear whom it was waiting for.
        patience_s = timeout_s + 2 * grace_s(timeout_s)
        # While its ranks meet a leader cannot answer the other machines, so it must give up in time.
        meeting_s = timeout_s if self._leaders else patience_s
        size = len(machines.neighbours)
        try:
            super().__init__(name, machines.local_rank, size, device, patience_s, meeting_s)
        except BaseException as error:
            verdict = getattr(self, "_refusal", None) or self._verdict(error)
            if self._leaders:
                self._leaders.close()
            if isinstance(error, PeerError):
                raise verdict from None
            raise
        try:
            with self:
                self._finish_opening(device)
        except BaseException:
            self.close(abandon=True)
            raise

    def _finish_opening(self, device: int | None) -> None:
        memory = self._job.shared_memory(ALARM_BYTES)
        self._notice = window(memory.address, _BYTE, [ALARM_BYTES], None, memory)
        self.host.also_watch = self._look_outside
        if device is not None:
            from p2ptree.runtime.cluster.pinned import pinned_bytes

            self._staging = pinned_bytes(self._staging.shape, device)
        self.agree("its opening")

    def try_quickly(self, collective: int, array: object, op: object, root: object) -> bool:
        return False

    def refuse(self, error: InputError) -> None:
        with suppress(MismatchError):
            self.agree(f"a bad argument ({error})")
        self._harmless = error

    def announce_host_call(self, purpose: int, wait: bool) -> None:
        self.agree(call_named(Post(HOST_CALL, 0, 0, 0, purpose), ""))

    def barrier(self) -> None:
        self.agree("barrier")

    def stream_for(self, view: View, given: Any) -> int | None:
        stream = super().stream_for(view, given)
        if stream is not None:
            from cupy.cuda import runtime

            if runtime.streamIsCapturing(stream):
                raise InputError("a call between machines cannot be captured in a graph; make it outside")
        return stream

    def send(self, collective: int, op: int, root: int, view: View, writes: bool, stream: int | None) -> None:
        place = "" if stream is None else " on a GPU"
        self.agree(call_named(Post(collective, view.nbytes, view.type, op, root), "") + place)
        if view.contiguous:
            self._pass(collective, op, root, view, writes, stream)
            return
        with packed([view], stream, writes) as flat:
            self._pass(collective, op, root, flat, writes, stream)

    def agree(self, call: str) -> None:
        """Raises MismatchError on every rank unless all give the same words."""
        digest = int.from_bytes(hashlib.blake2b(call.encode(errors="replace"), digest_size=7).digest())
        highest, minus_lowest = self._combined(np.array([digest, -digest], np.int64), MAX)
        if highest != -minus_lowest:
            check_same(self.gather(call.encode(errors="replace").decode(), str))

    def gather(self, value: T, value_type: type[T], purpose: int = USER) -> list[T]:
        """The ranks must have agreed on this call, so its purpose need not travel."""
        machines = self._machines
        return gather(
            value, value_type, machines.rank, machines.size, lambda array: self._combined(array, SUM)
        )

    def _combined(self, array: NDArray[Any], op: int) -> NDArray[Any]:
        self._pass(ALL_REDUCE, op, 0, view_of(array, "the array"), True, None)
        return array

    def _pass(
        self, collective: int, op: int, root: int, view: View, writes: bool, stream: int | None
    ) -> None:
        machines, dtype = self._machines, dtype_of(view.type)
        source = machines.holding(root) if collective == BROADCAST else None
        offsets = range(0, view.nbytes, PIECE_BYTES)

        def through_machines(slot: int, offset: int) -> Iterator[None]:
            nbytes = min(PIECE_BYTES, view.nbytes - offset)
            staged = self._staging[slot, :nbytes]
            own, stage = view.address + offset, staged.ctypes.data
            if source is None:
                call = (REDUCE, nbytes, view.type, local_op(op, dtype), 0)
                self._inside(call, own, stage if self._crossing else 0, stream)
            elif source == machines.own:
                self._inside(
                    (BROADCAST, nbytes, view.type, SUM, machines.neighbours.index(root)), own, stage, stream
                )
            if self._crossing:
                if stream is not None:
                    self.synchronize()
                yield from self._crossing.cross(slot, staged.view(dtype), op, source)
            else:
                yield
            self._inside((BROADCAST, nbytes, view.type, SUM, 0), stage, own if writes else stage, stream)

        earlier: Iterator[None] = iter(())
        for index, offset in enumerate(offsets):
            piece = through_machines(index % SLOTS, offset)
            next(piece)
            next(earlier, None)
            earlier = piece
        next(earlier, None)
        if stream is not None:
            self.synchronize()
        if self._leaders:
            self._leaders.passes += 1

    def _inside(self, call: Call, source: int, target: int, stream: int | None) -> None:
        if stream is not None and self.gpu:
            self.gpu.run(call, [source], [target], [stream])
        else:
            self.host.run(call, [source], [target])

    def _look_inside(self) -> None:
        """While the leader waits for the network, none of its ranks can have finished."""
        self.host.board.heed(0, self._job.departures())
        if self.host.board.statuses[0].abort_from:
            raise self._loss_inside()

    def _look_outside(self) -> None:
        if self._leaders and self._leaders.asked_who_is_late():
            raise self._loss_inside()

    def _loss_inside(self) -> PeerError:
        return self.host.board.loss(0, self._job.departures(), self._timeout_s)

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        super().__exit__(kind, error, traceback)
        if self._refusal and isinstance(error, Lost | PeerError):
            raise self._refusal from None

    def _note(self, error: BaseException) -> None:
        if self._refusal:
            return
        if isinstance(error, Lost) and self._notice is not None:
            self._notice[:] = error.alarm.packed()
            error = PeerError("another machine failed", [0])
        super()._note(error)
        if self._refusal:
            self._refusal = self._verdict(self._refusal)

    def _verdict(self, error: BaseException) -> Error:
        """The failure in the job's rank numbers, which the leader passes on to the other machines."""
        alarm = None if self._notice is None else Alarm.unpacked(self._notice)
        if alarm is None:
            rank = self._machines.local_rank
            cause = "was interrupted" if isinstance(error, KeyboardInterrupt) else f"failed: {error}"
            local = error if isinstance(error, PeerError) else PeerError(f"rank {rank} {cause}", [rank])
            named = renumbered(local, self._machines.neighbours)
            alarm = Alarm(str(named), [self._machines.neighbours[rank] for rank in local.ranks])
        if self._leaders:
            self._leaders.tell(alarm)
        return PeerError(alarm.reason, alarm.blamed)

    def _release(self) -> None:
        try:
            super()._release()
        finally:
            self._notice, self._crossing, self._staging = None, None, np.empty((SLOTS, 0), np.uint8)
            if self._leaders:
                self._leaders.close()
