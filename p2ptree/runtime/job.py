"""The processes of one job: their shared memory, and the lifelines that tell when one has gone."""

import mmap
import os
import select
import socket
from collections.abc import Collection
from contextlib import suppress

import msgspec

from p2ptree import _native
from p2ptree.runtime.rendezvous import MAX_MESSAGE_BYTES, Hello, Ranks, meet, private

_LONGEST_REASON = 500


class Departure(msgspec.Struct, frozen=True):
    """Why a rank has gone. One that leaves because of other ranks passes the blame on to them."""

    reason: str
    blamed: Ranks
    died: bool = False


class Job:
    """A lifeline is a socket whose one writer is its rank. It closes when the rank dies, however it dies."""

    def __init__(
        self, name: str, rank: int, size: int, has_gpu: bool, timeout_s: float, meeting_s: float | None = None
    ) -> None:
        """`meeting_s` is the timeout of the rendezvous, where that differs."""
        self.rank, self.size, self.timeout_s = rank, size, timeout_s
        hello = Hello(rank, size, has_gpu)
        self._own_end, far_end = map(private, socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        try:
            with far_end:
                self._memory, self._lifelines = meet(name, hello, far_end, meeting_s or timeout_s)
        except BaseException:
            self._own_end.close()
            raise
        self._used_bytes = 0
        self._departures: dict[int, Departure] = {}

    def shared_memory(self, nbytes: int) -> _native.Mapping:
        """Fresh zeroed memory, the same on all ranks provided that all ask for the same sizes in order."""
        offset, nbytes = self._used_bytes, whole_pages(nbytes)
        self._used_bytes += nbytes
        # Unlike truncating, this can only make the file longer.
        os.posix_fallocate(self._memory.fileno(), self._used_bytes - 1, 1)
        return _native.Mapping(self._memory.fileno(), offset, nbytes)

    def departures(self, known: Collection[int] | None = None) -> dict[int, Departure]:
        """The ranks that have gone, this one too. Given those that are `known`, it waits for one more."""
        poller = select.poll()
        ranks = {lifeline.fileno(): rank for rank, lifeline in enumerate(self._lifelines)}
        for descriptor, rank in ranks.items():
            if known is None or rank not in known:
                poller.register(descriptor, select.POLLIN)
        for descriptor, _ in poller.poll(0 if known is None else None):
            if ranks[descriptor] not in self._departures:
                self._departures[ranks[descriptor]] = self._farewell(ranks[descriptor])
        return dict(self._departures)

    def _farewell(self, rank: int) -> Departure:
        # Every rank reads the same socket, so the message is left in it.
        with suppress(msgspec.DecodeError, ConnectionError):
            data = self._lifelines[rank].recv(MAX_MESSAGE_BYTES, socket.MSG_PEEK | socket.MSG_DONTWAIT)
            return msgspec.json.decode(data, type=Departure)
        return Departure(f"rank {rank} died", [rank], died=True)

    def leave(self, reason: str, blamed: list[int]) -> None:
        """Tells the others that this rank will make no more calls. Only the first time counts."""
        text = reason[:_LONGEST_REASON].encode(errors="replace").decode()
        with self._own_end, suppress(OSError):
            self._own_end.send(msgspec.json.encode(Departure(text, blamed)), socket.MSG_NOSIGNAL)

    def close(self) -> None:
        self._own_end.close()
        self._memory.close()
        for lifeline in self._lifelines:
            lifeline.close()


def whole_pages(nbytes: int) -> int:
    return max(1, -(-nbytes // mmap.PAGESIZE)) * mmap.PAGESIZE
