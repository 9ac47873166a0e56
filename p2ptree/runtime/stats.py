"""What a rank's calls have carried and waited for, over one endpoint or all of a torch group's."""

import json
from collections.abc import Callable
from operator import sub
from typing import Any, NamedTuple

from p2ptree.runtime.settings import log


class Usage(NamedTuple):
    totals: dict[str, tuple[int, int]]  # calls and bytes, by collective
    waited_for_s: list[float]


class Stats:
    """`title` names the job in the log, which gets the figures when the last endpoint has closed."""

    def __init__(self, title: str, number: int) -> None:
        self.title, self._number = title, number
        self._open: dict[object, Callable[[], Usage]] = {}
        self._closed: dict[object, Usage] = {}
        self._handed_on: dict[str, tuple[int, int]] = {}
        self._in_opening_s: dict[object, list[float]] = {}

    def follow(self, usage: Callable[[], Usage]) -> Callable[[], None]:
        """Returns what to call once that endpoint has closed."""
        key = object()
        self._in_opening_s[key], self._open[key] = usage().waited_for_s, usage

        def close() -> None:
            self._closed[key] = self._open[key]()
            del self._open[key]
            if not self._open:
                log().info("rank %d of %s: %s", self._number, self.title, json.dumps(self.to_dict()))

        return close

    def start_now(self) -> None:
        """Leaves out the waits so far, which were part of opening."""
        self._in_opening_s |= {key: usage().waited_for_s for key, usage in self._open.items()}

    def count_handed_on(self, name: str, nbytes: int) -> None:
        calls, earlier_bytes = self._handed_on.get(name, (0, 0))
        self._handed_on[name] = calls + 1, earlier_bytes + nbytes

    def to_dict(self) -> dict[str, Any]:
        usages = {key: usage() for key, usage in list(self._open.items())} | self._closed
        each_s = (map(sub, usage.waited_for_s, self._in_opening_s[key]) for key, usage in usages.items())
        waits_s = zip(*each_s, strict=True)
        return {
            "carried": _added(*(usage.totals for usage in usages.values())),
            "handed_on": _added(self._handed_on),
            "waited_for_s": [round(sum(each), 6) for each in waits_s],
        }


def _added(*totals: dict[str, tuple[int, int]]) -> dict[str, dict[str, int]]:
    added: dict[str, dict[str, int]] = {}
    for name, (calls, nbytes) in (item for some in totals for item in list(some.items())):
        if calls:
            entry = added.setdefault(name, {"calls": 0, "bytes": 0})
            entry["calls"] += calls
            entry["bytes"] += nbytes
    return added
