"""What another library must offer to be timed beside p2ptree."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from p2ptree.errors import InputError
from p2ptree.trials.exact import Pattern
from p2ptree.trials.sweep import Repeats, Timing

RIVALS = ("nccl", "gloo")


class Comparison(NamedTuple):
    """Both in place. `own` is given where the rival does not run the way that the Reducer does."""

    rival: Timing
    own: Timing | None = None


class Rival(Protocol):
    name: str
    method: str  # a sentence for the table's header

    def measure(self, arrays: Sequence[Any], pattern: Pattern, repeats: Repeats) -> Comparison: ...

    def close(self) -> None: ...


def engine_for_rival(engine: str, rival: str | None) -> str:
    """A comparison settles `auto`: NCCL runs on GPUs, and Gloo on the CPU."""
    if rival is None:
        return engine
    if rival not in RIVALS:
        raise InputError(f"--compare {rival!r:.40} is unknown; choose {' or '.join(RIVALS)}.")
    needed, other = ("cuda", "cpu") if rival == "nccl" else ("cpu", "cuda")
    if engine == other:
        raise InputError(
            f"--compare {rival} runs with --engine {needed}; compare with nccl on GPUs and gloo on the CPU."
        )
    return needed if engine == "auto" else engine
