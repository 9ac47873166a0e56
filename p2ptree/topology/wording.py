"""Users' text and lists of GPUs, made fit for a message."""

import unicodedata
from collections.abc import Iterable

from p2ptree.topology.limits import MAX_NAME_LENGTH

_MOST_LISTED = 8


def printable(text: str, limit: int = MAX_NAME_LENGTH) -> str:
    """The text with control characters spelled out, so that a terminal shows them and obeys none."""
    if not text.isprintable():
        text = unicodedata.normalize("NFKC", text[: limit + 1])  # a non-breaking space is a space
        text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def listed(items: Iterable[object]) -> str:
    """As in "0, 1, 2", with a count in place of a long tail."""
    words = [str(item) for item in items]
    more = len(words) - _MOST_LISTED
    return ", ".join(words[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")


def listed_pairs(pairs: Iterable[tuple[int, int]]) -> str:
    return listed(f"{a}-{b}" for a, b in pairs)
