"""The membership of a rank among other processes of its machine.

A lifeline is a socket pair. Its rank alone holds one end, which closes when the rank dies, however it dies.
All ranks hold the other: they read the rank's last words there, and rank 0 sends shared memory through it.
"""

import mmap
import os
import select
import socket
import threading
from collections.abc import Callable, Collection, Sequence

from p2ptree._native import Mapping, anonymous_file
from p2ptree.runtime.membership.failure import Failure
from p2ptree.runtime.membership.joining import join
from p2ptree.runtime.membership.membership import Membership
from p2ptree.runtime.membership.sockets import naming_limits, private, receive, send
from p2ptree.runtime.membership.waiting import wait_until


class JoinedMembership(Membership):
    def __init__(self, timeout_s: float, rank: int, numbers: Sequence[int], remote: bool) -> None:
        super().__init__(timeout_s, rank, numbers, remote)
        self._lifelines: list[socket.socket] = []
        self._departures: dict[int, Failure] = {}
        self._watcher: threading.Thread | None = None

    def join(self, name: str, has_gpu: bool) -> None:
        """Waits for all ranks."""
        with naming_limits():
            self._own_end, far_end = map(private, socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            self.on_failure.append(self._say_last_words)
            with far_end:
                self._lifelines = join(name, self, has_gpu, far_end)

    def _say_last_words(self, failure: Failure) -> None:
        send(self._own_end, failure.shortened())

    def departures(self) -> dict[int, Failure]:
        self._listen(ignoring=(), wait_ms=0)
        return dict(self._departures)

    def _listen(self, ignoring: Collection[int], wait_ms: int | None) -> None:
        poller = select.poll()
        ranks = {line.fileno(): rank for rank, line in enumerate(self._lifelines) if rank not in ignoring}
        for descriptor in ranks:
            poller.register(descriptor, select.POLLIN)
        for rank in {ranks[descriptor] for descriptor, _ in poller.poll(wait_ms)} - self._departures.keys():
            # Every rank reads the same socket, so the message is left in it.
            words, _ = receive(self._lifelines[rank], Failure, socket.MSG_PEEK)
            self._departures[rank] = words or Failure("died", [self.numbers[rank]])

    def watch(self, react: Callable[[], None]) -> None:
        """Has a thread call `react` whenever a rank goes, until this one does."""

        def keep_watch() -> None:
            while self.rank not in (known := self.departures()):
                react()
                self._listen(ignoring=known, wait_ms=None)

        (watcher := threading.Thread(target=keep_watch, name="p2ptree-lifelines", daemon=True)).start()
        self._watcher = watcher

    def shared_memory(self, nbytes: int) -> Mapping:
        """Each is a file of its own, which the kernel frees when the last rank unmaps it."""
        with naming_limits():
            descriptor = self._await_memory() if self.rank else anonymous_file()
            try:
                if self.rank == 0:
                    os.fchmod(descriptor, 0o600)
                    os.ftruncate(descriptor, whole_pages(nbytes))
                    for lifeline in self._lifelines[1:]:
                        send(lifeline, True, [descriptor])
                return Mapping(descriptor, whole_pages(nbytes))
            finally:
                os.close(descriptor)

    def _await_memory(self) -> int:
        inbox = select.poll()
        inbox.register(self._own_end, select.POLLIN)

        def has_come() -> bool:
            departure = self.departures().get(0)  # first, since rank 0 may send it and then go
            if inbox.poll(0 if departure else 20):
                return True
            if departure:
                raise self.fail(departure)
            self.look_out()
            return False

        if not wait_until(has_come, self.wait_s):
            raise self.fail(Failure("late", self.numbers[:1], "", self.timeout_s))
        return receive(self._own_end, bool)[1][0]

    def close(self) -> None:
        super().close()
        if self._watcher:
            self._own_end.shutdown(socket.SHUT_WR)  # which ends it, had Ctrl-C cut the last words short
            self._watcher.join()
            self._watcher = None
        self.departures()
        lifelines, self._lifelines = self._lifelines, []
        for opened in (*lifelines, getattr(self, "_own_end", None)):
            if opened:
                opened.close()


def whole_pages(nbytes: int) -> int:
    return max(1, -(-nbytes // mmap.PAGESIZE)) * mmap.PAGESIZE
