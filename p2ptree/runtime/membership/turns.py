"""Lets one call at a time into a Reducer or a Communicator."""

from copy import copy

from p2ptree._native import CallBuilder, Face
from p2ptree.errors import Error, InputError, PeerError
from p2ptree.runtime.membership.forking import on_fork


class Turns(Face):
    """Every call is made inside `with turns`. Threads wait for their turn; a signal handler is refused."""

    def __init__(self, name: str, builder: CallBuilder, rank: int | None, size: int, gpu: int | None) -> None:
        super().__init__(builder, rank, size, gpu)
        self._name = name
        self._refusal: Error | None = None  # what every call raises from now on
        self._put_off_abandon: bool | None = None  # of a close from inside a call
        on_fork(self, Turns._after_fork)

    def _note(self, error: BaseException) -> None:
        """A call has raised, or has been entered again."""

    def _end_running_call(self, abandon: bool) -> None:
        """Closing must not wait for ever."""

    def _release(self, abandon: bool) -> None:
        raise NotImplementedError

    def _disown(self) -> None:
        """In a forked child, lets go of what is the parent's without closing it."""

    def _bar(self, refusal: Error) -> None:
        self._refusal, self.barred = refusal, True

    def refuse(self) -> None:
        """The native lock calls this in place of giving the turn."""
        if not self.is_mine:
            raise copy(self._refusal or PeerError(f"this {self._name} was interrupted; open a new one"))
        error = InputError(
            f"this {self._name} was called from inside one of its own calls, as by a signal handler; "
            "have the handler set a flag, and make the call afterwards"
        )
        self._note(error)
        raise error

    def ended(self, error: BaseException | None) -> None:
        """The native lock calls this, still holding the turn, after a call that raised or is the last."""
        if error is not None:
            self._note(error)
        abandon, self._put_off_abandon = self._put_off_abandon, None
        if abandon is not None:
            self._release(abandon or error is not None)
        self.barred = self._refusal is not None

    def close(self, abandon: bool) -> None:
        """With `abandon`, calls that still run on a GPU are given up rather than awaited."""
        self._bar(InputError(f"this {self._name} is closed; open a new one"))
        if self.is_taken:
            self._end_running_call(abandon)
        if self.is_mine:
            self._put_off_abandon = abandon
            return
        try:
            self.take()
            self._release(abandon)
        finally:
            self.give_back()

    def _after_fork(self) -> None:
        self.forget_holder()
        self._disown()
