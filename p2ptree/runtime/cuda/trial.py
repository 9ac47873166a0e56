"""Proves peer edges with the real kernel, since a driver can advertise access that loses or damages data."""

import secrets
from collections.abc import Collection, Sequence
from contextlib import ExitStack

import numpy as np

from p2ptree.errors import PeerError
from p2ptree.runtime.cuda.engine import CudaEngine
from p2ptree.runtime.cuda.fabric import EdgeFault, Fabric, pause_until
from p2ptree.runtime.cuda.group import Group
from p2ptree.runtime.cuda.memory import DeviceMemory
from p2ptree.runtime.cuda.queue import Queue
from p2ptree.runtime.lanes import Channel, Lane, Program, RankPair
from p2ptree.runtime.layout import Layout, Tuning
from p2ptree.runtime.tables import ALL_REDUCE, DOWN, ROOT, SHARE_BITS, SLOTS, SUM, TYPE_NAMES

_SLOT_BYTES = 8 << 10
_SAMPLE_BYTES = SLOTS * _SLOT_BYTES  # fills a ring, so that a sender never waits
_ALREADY_THERE_S = 1e-3
_REHEARSAL_S = 20.0
_UINT8, _INT32 = TYPE_NAMES.index("uint8"), TYPE_NAMES.index("int32")


def _pattern(seed: int, rank: int, nbytes: int) -> bytes:
    """Has no zero byte, so that it never looks like memory that was not written."""
    return np.random.default_rng([seed, rank]).integers(1, 256, nbytes, np.uint8).tobytes()


def _buffers(group: Group, nbytes: int, stack: ExitStack) -> dict[int, DeviceMemory]:
    buffers = {}
    for rank, gpu in group.gpus.items():
        buffers[rank] = DeviceMemory(gpu, nbytes)
        stack.callback(buffers[rank].free)
    return buffers


def _layout(size: int, pairs: Collection[RankPair], parts: int) -> Layout:
    """In the first program each rank sends its part of an array to its peers. In the second they store it."""
    send, receive = Program(), Program()
    for rank in range(size):
        share = ((rank << SHARE_BITS) // parts, (rank + 1 << SHARE_BITS) // parts)
        channels = [Channel(rank, a + b - rank, by_host=False) for a, b in sorted(pairs) if rank in (a, b)]
        send.lanes.append(Lane(rank, ROOT, share, [], channels))
        receive.lanes += (Lane(channel.receiver, DOWN, share, [channel], []) for channel in channels)
    return Layout(size, [send, receive], Tuning(1, _SLOT_BYTES, _SLOT_BYTES, size * _SAMPLE_BYTES), pairs)


def faults_of_edges(group: Group, pairs: Collection[RankPair], threads: int) -> list[EdgeFault]:
    """Tries each direction of each pair apart, and lets the owner of the memory judge what arrived.

    All sending has ended before receiving starts, so a slow GPU cannot be taken for a silent edge.
    """
    parts = 1 << (group.size - 1).bit_length()
    nbytes = parts * _SAMPLE_BYTES
    seed = group.gather(secrets.randbits(63), int)[0]
    with ExitStack() as stack:
        fabric = Fabric(group, _layout(group.size, pairs, parts), threads, _ALREADY_THERE_S, alone=True)
        stack.callback(fabric.close)
        if fabric.refused:
            return fabric.refused
        buffers, queue = _buffers(group, nbytes, stack), Queue(fabric)
        stack.callback(queue.close)
        for rank, buffer in buffers.items():
            buffer.write(_pattern(seed, rank, _SAMPLE_BYTES), rank * _SAMPLE_BYTES)
        addresses = [buffer.address for buffer in buffers.values()]
        for program, outputs in enumerate(([0] * len(addresses), addresses)):
            queue.launch(
                (ALL_REDUCE, nbytes, _UINT8, SUM, 0), program, 1, addresses, outputs, queue.own_streams
            )
            _await(queue, group, stack)
            group.gather(0, int)

        faults = []
        for rank, buffer in buffers.items():
            received = buffer.read(nbytes).reshape(parts, _SAMPLE_BYTES)
            for source in sorted(a + b - rank for a, b in pairs if rank in (a, b)):
                wrong = np.count_nonzero(
                    received[source] != np.frombuffer(_pattern(seed, source, _SAMPLE_BYTES), np.uint8)
                )
                if not received[source].any():
                    faults.append(EdgeFault(source, rank, "silent", "its writes never arrived"))
                elif wrong:
                    faults.append(
                        EdgeFault(source, rank, "corrupt", f"{wrong} of {_SAMPLE_BYTES} bytes arrived wrong")
                    )
        return [fault for some in group.gather(faults, list[EdgeFault]) for fault in some]


def rehearses_exactly(engine: CudaEngine, group: Group) -> bool:
    """Runs every plan once on the engine's own buffers, with all edges at work together."""
    sizes = [min(rung.max_nbytes or _SAMPLE_BYTES, _SAMPLE_BYTES) // 4 * 4 for rung in engine.ladder]
    seed = group.gather(secrets.randbits(63), int)[0]
    with ExitStack() as stack:
        buffers = _buffers(group, _SAMPLE_BYTES, stack)
        for program, nbytes in enumerate(sizes):
            inputs = [_pattern(seed + program, rank, nbytes) for rank in range(group.size)]
            for rank, buffer in buffers.items():
                buffer.write(inputs[rank])
            group.gather(0, int)
            try:
                _run(engine, group, program, nbytes, [buffer.address for buffer in buffers.values()])
            finally:
                _await(engine.queue, group, stack)
            total = np.sum(
                [np.frombuffer(data, np.int32) for data in inputs], axis=0, dtype=np.int32
            ).tobytes()
            exact = not engine.failed and all(
                buffer.read(nbytes).tobytes() == total for buffer in buffers.values()
            )
            if not all(group.gather(exact, bool)):
                return False
    return True


def _run(engine: CudaEngine, group: Group, program: int, nbytes: int, addresses: Sequence[int]) -> None:
    queue, workers = engine.queue, engine.workers_for(program, nbytes)
    try:
        queue.launch(
            (ALL_REDUCE, nbytes, _INT32, SUM, 0), program, workers, addresses, addresses, queue.own_streams
        )
        pause_until(lambda: queue.has_ended() or bool(group.departures()), _REHEARSAL_S)
    finally:
        if not queue.has_ended():
            engine.abandon()


def _await(queue: Queue, group: Group, memory: ExitStack) -> None:
    """Memory that a stuck kernel may still use is not freed."""
    if not pause_until(queue.has_ended, max(group.timeout_s, _REHEARSAL_S)):
        memory.pop_all()
        raise PeerError("a GPU did not finish the proof of peer access; run `p2ptree doctor`", group.gpus)
