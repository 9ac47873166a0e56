"""Figures and lists as a reader would write them."""

from collections.abc import Iterable, Sequence
from itertools import groupby

from p2ptree.topology import Pair

ROUTES = {"nvlink": "NVLink", "pcie": "PCIe peer access", "host": "host memory"}
COLLECTIVES = {"all_reduce": "allreduce", "reduce_scatter": "reduce-scatter", "all_gather": "all-gather"}

_MOST_PAIRS_NAMED = 12


def figure(value: float) -> str:
    """To three digits or four decimals, and never with an exponent."""
    return f"{value:.0f}" if value >= 100 else f"{round(value, 4):.3g}"


def rate(bytes_per_s: float) -> str:
    return f"{figure(bytes_per_s / 1e9)} GB/s"


def rates(bytes_per_s: Sequence[float]) -> str:
    """The one speed, or the range of several."""
    return " to ".join(dict.fromkeys((rate(min(bytes_per_s)), rate(max(bytes_per_s)))))


def size(nbytes: int) -> str:
    for shift, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if nbytes >> shift:
            return f"{figure(nbytes / (1 << shift))} {unit}"
    return f"{nbytes} B"


def duration(time_s: float) -> str:
    for scale, unit in ((1.0, "s"), (1e-3, "ms")):
        if time_s >= scale:
            return f"{figure(time_s / scale)} {unit}"
    return f"{figure(time_s / 1e-6)} us"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count} {noun if count == 1 else plural or noun + 's'}"


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def joined(words: Sequence[str]) -> str:
    """As in "a, b and c"."""
    return " and ".join(filter(None, (", ".join(words[:-1]), *words[-1:])))


def numbers(devices: Iterable[int]) -> str:
    """As --devices takes them, with a run of four or more as a range: "0-3,6,7"."""
    runs = ([device for _, device in run] for _, run in groupby(enumerate(devices), lambda at: at[1] - at[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 3 else ",".join(map(str, run)) for run in runs)


def gpus(devices: Sequence[int]) -> str:
    return f"GPU{'s' * (len(devices) > 1)} {numbers(devices)}"


def pairs_among(pairs: Sequence[Pair], every: Sequence[Pair]) -> str:
    """Names some of a machine's pairs: one by one if they are few, and else by their labels."""
    if len(pairs) == 1:
        return f"GPUs {pairs[0].a} and {pairs[0].b}"
    if len(pairs) == len(every):
        return f"all {len(pairs)} pairs"
    labels = sorted({pair.link for pair in pairs})
    if len(pairs) > 4 and len(pairs) == sum(pair.link in labels for pair in every):
        return f"the {len(pairs)} {joined(labels)} pairs"
    if len(every) - len(pairs) < min(len(pairs) - 2, _MOST_PAIRS_NAMED):
        named = set(pairs)
        return f"all pairs but {joined([f'{pair.a}-{pair.b}' for pair in every if pair not in named])}"
    names = [f"{pair.a}-{pair.b}" for pair in pairs[:_MOST_PAIRS_NAMED]]
    if len(pairs) > len(names):
        names.append(f"{len(pairs) - len(names)} more")
    return f"pairs {joined(names)}"
