"""A process's part in a job, as its engines see it."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from p2ptree._native import Mapping
from p2ptree.errors import Error
from p2ptree.runtime.membership.failure import Failure, failure_of
from p2ptree.runtime.membership.waiting import grace_s
from p2ptree.runtime.tables import MAX_DEVICES

E = TypeVar("E", bound=Error)


class Membership:
    """As it stands, of a process that holds all devices. JoinedMembership adds other processes.

    Engines number this machine's ranks from 0, and `numbers` gives the caller's number for each.
    """

    def __init__(
        self,
        timeout_s: float,
        rank: int = 0,
        numbers: Sequence[int] = range(MAX_DEVICES),
        remote: bool = False,
    ) -> None:
        """`remote` says that the job has other machines too."""
        self.rank, self.numbers, self._remote = rank, numbers, remote
        self.failure: Failure | None = None
        self.lookouts: list[Callable[[], None]] = []  # called every few milliseconds of a wait; may raise
        self.on_failure: list[Callable[[Failure], None]] = []  # called once, from any thread
        self.is_asked_to_leave = False  # by a close; the running call's wait does so, and raises
        self._in_step: Error | None = None
        self.set_timeout(timeout_s)

    def set_timeout(self, timeout_s: float) -> None:
        self.timeout_s = timeout_s
        # Ranks outwait their leader, so that they hear whom it was waiting for.
        self.wait_s = timeout_s + 2 * grace_s(timeout_s) * self._remote

    def fail(self, failure: Failure) -> Error:
        """Ends this rank's part in the job, and returns what to raise. Only the first failure counts."""
        if self.failure is None:
            self.failure = failure
            for react in list(self.on_failure):
                react(failure)
        return self.failure.error()

    def in_step(self, error: E) -> E:
        """Marks an error that all ranks raise in the same call, so that the job can go on."""
        self._in_step = error
        return error

    def note(self, error: BaseException) -> None:
        """A call has raised. Unless all ranks did so together, they may now be in different calls."""
        in_step, self._in_step = self._in_step, None
        if error is not in_step:
            self.fail(failure_of(error, self.numbers[self.rank]))

    def leave(self) -> Failure:
        """Returns this rank's last words."""
        self.fail(closed := Failure("closed", [self.numbers[self.rank]]))
        return self.failure or closed

    def check(self) -> None:
        """For a wait that has not ended."""
        if self.failure or self.is_asked_to_leave:
            raise self.leave().error()

    def look_out(self) -> None:
        self.check()
        for lookout in self.lookouts:
            lookout()

    def departures(self) -> dict[int, Failure]:
        """The ranks that have gone, and why."""
        return {}

    def shared_memory(self, nbytes: int) -> Mapping:
        """Fresh zeroed memory, the same on all of the machine's ranks, which all ask for it."""
        return Mapping(-1, nbytes)

    def close(self) -> None:
        self.leave()
        self.lookouts, self.on_failure = [], []
