"""A Communicator for the ranks of an mpi4py communicator, on one machine or many."""

import os
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, Literal

import numpy as np

from p2ptree.errors import InputError, MismatchError, PeerError
from p2ptree.planning.planner import whole_number
from p2ptree.runtime import Communicator, arguments
from p2ptree.runtime.cluster import Machines, machine_id, open_communicator
from p2ptree.runtime.cluster.leaders import Bytes, Transfer, grace_s
from p2ptree.runtime.cluster.machines import absence
from p2ptree.runtime.wording import ranks_named

try:
    from mpi4py import MPI
except ModuleNotFoundError as missing:
    raise ModuleNotFoundError(
        "p2ptree.mpi needs mpi4py and an MPI. Install p2ptree with its mpi extra: pip install '.[mpi]'",
        name=missing.name,
    ) from None

__all__ = ["communicator"]

_HIGHEST_TAG, _ROLL_CALL_TAGS = 32767, 16384  # every MPI allows the first
_ROLL_CALL = b"p2ptree: who is there?\n"  # its length tells it from a message of the script's
_SPIN_S, _LONGEST_PAUSE_S = 0.001, 0.005
_HELLO = np.dtype([("machine", "V16"), ("random", "V16"), ("bad_argument", "?")])

# MPI cannot take back a collective or a send, and may touch their buffers until it ends.
_unfinished: list[object] = []


def communicator(
    comm: MPI.Intracomm, device: int | Literal["local"] | None = None, timeout: float = 600
) -> Communicator:
    """All ranks of `comm` call this, and keep their numbers. MPI sees only host memory.

    `device` is a CUDA ordinal, None for the CPU, or "local" for the rank's number within its machine (modulo
    the GPUs that it sees, so that a rank that was given one GPU takes that one).
    """
    if not isinstance(comm, MPI.Intracomm) or comm == MPI.COMM_NULL:
        raise InputError(f"comm is {comm!r}; pass an mpi4py intracommunicator, such as MPI.COMM_WORLD")
    timeout_s, problem = 600.0, None
    try:
        timeout_s = arguments.seconds(timeout)
        gpu = None if device is None or device == "local" else whole_number(device, "device")
    except InputError as error:
        problem = error  # raised once the others have heard of it

    tag = _fresh_tag(comm)
    hello = np.array([(machine_id(), secrets.token_bytes(16), problem is not None)], _HELLO)
    hellos = np.empty(comm.size, _HELLO)
    _await_everyone(
        comm.Iallgather(hello.view(np.uint8), hellos.view(np.uint8)), comm, tag, timeout_s, [hello, hellos]
    )
    machines = Machines([machine.tobytes() for machine in hellos["machine"]], comm.rank)
    culprits = np.flatnonzero(hellos["bad_argument"]).tolist()
    if culprits:
        raise problem or MismatchError(f"{ranks_named(culprits)} passed a bad device or timeout")
    if device == "local":
        gpu = machines.local_rank % _gpu_count()
    name = hellos["random"][0].tobytes().hex()
    network = None
    if machines.others:
        # Only now that all are here: Open MPI can confuse an unfinished Idup with the next attempt's.
        own, duplication = comm.Idup()
        _await_everyone(duplication, comm, tag, timeout_s, [own])
        network = _MpiNetwork(own, machines) if machines.local_rank == 0 else None
    return open_communicator(name, machines, lambda: network, gpu, timeout_s)


@cache
def _openings_key() -> int:
    return MPI.Comm.Create_keyval()


def _fresh_tag(comm: MPI.Intracomm) -> int:
    """For this opening's roll call, so that what is left of a failed one does not fail the next."""
    openings = int(comm.Get_attr(_openings_key()) or 0)
    comm.Set_attr(_openings_key(), openings + 1)
    return _HIGHEST_TAG - openings % _ROLL_CALL_TAGS


def _gpu_count() -> int:
    """At least 1, so that opening explains a missing GPU, to all ranks."""
    try:
        from cupy.cuda import runtime

        return max(int(runtime.getDeviceCount()), 1)
    except (ImportError, RuntimeError):
        return 1


def _await_everyone(
    request: MPI.Request, comm: MPI.Intracomm, tag: int, timeout_s: float, buffers: object
) -> None:
    """A collective cannot say whom it lacks, so the first rank to lose patience calls the roll."""
    held = (request, buffers)
    _unfinished.append(held)
    present = {comm.rank}

    def count_present() -> int:
        status = MPI.Status()
        for rank in set(range(comm.size)) - present if comm.Iprobe(MPI.ANY_SOURCE, tag) else ():
            if comm.Iprobe(rank, tag, status) and status.count == len(_ROLL_CALL):
                comm.Recv(bytearray(status.count), rank, tag)
                present.add(rank)
        return len(present)

    _poll(lambda: count_present() > 1 or request.Test(), timeout_s)
    if not request and count_present() == 1:
        _unfinished[:] = [other for other in _unfinished if other is not held]
        return
    _unfinished.extend(comm.Isend(_ROLL_CALL, rank, tag) for rank in range(comm.size) if rank != comm.rank)
    _poll(lambda: count_present() == comm.size, grace_s(timeout_s))
    if absent := sorted(set(range(comm.size)) - present):
        raise absence(absent, timeout_s)
    raise PeerError(f"a rank joined after the others had waited {timeout_s:g} s; raise the timeout")


def _poll(done: Callable[[], bool], at_most_s: float) -> None:
    started = time.monotonic()
    while not done() and (waited_s := time.monotonic() - started) < at_most_s:
        _pause(waited_s)


def _pause(waited_s: float) -> None:
    if waited_s < _SPIN_S:
        os.sched_yield()
    else:
        time.sleep(min(waited_s / 50, _LONGEST_PAUSE_S))


class _MpiNetwork:
    """Bytes only, so that MPI need know neither float16 nor bfloat16. Blocking calls have no timeout."""

    def __init__(self, comm: MPI.Intracomm, machines: Machines) -> None:
        self._comm, self._leaders = comm, machines.leaders
        self._requests: list[tuple[MPI.Request, Bytes, bool]] = []  # with whether it is a receive

    def send(self, data: Bytes, machine: int, tag: int) -> Transfer:
        return self._start(self._comm.Isend, data, machine, tag, receives=False)

    def receive(self, data: Bytes, machine: int, tag: int) -> Transfer:
        return self._start(self._comm.Irecv, data, machine, tag, receives=True)

    def _start(self, start: Any, data: Bytes, machine: int, tag: int, receives: bool) -> Transfer:
        request: MPI.Request | None = None
        if not MPI.Is_finalized():  # a script may finalize MPI, and leave the closing to its exit
            with suppress(MPI.Exception):
                request = started = start([data, MPI.BYTE], self._leaders[machine], tag)
                self._requests = [*(entry for entry in self._requests if entry[0]), (started, data, receives)]

        def ended() -> bool:
            if request is not None and not MPI.Is_finalized():
                with suppress(MPI.Exception):
                    return request.Test()
            raise ConnectionError

        return ended

    def pause(self, waited_s: float) -> None:
        _pause(waited_s)

    def close(self) -> None:
        if MPI.Is_finalized():
            return
        for request, data, receives in self._requests:
            if request and receives:
                request.Cancel()
            if not request.Test():
                _unfinished.append((request, data))
        # The copy of the communicator stays: once freed, a late message could reach its successor.
        self._requests = []
