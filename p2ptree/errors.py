"""The errors that p2ptree raises."""

from collections.abc import Iterable


class Error(Exception):
    """The base of every p2ptree error."""


class InputError(Error, ValueError):
    """A bad file or argument. Nothing has been written."""


class MismatchError(Error):
    """Ranks disagreed about a call. No array has been written."""


class PeerError(Error):
    """Ranks died, stopped or never came. The contents of the call's arrays are undefined."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = sorted(ranks)
