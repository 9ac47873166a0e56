"""Times allreduces of growing size, checks their data, and sets another library beside them."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import product
from typing import Any, NamedTuple

from p2ptree.errors import InputError
from p2ptree.runtime.calls.views import dtype_of
from p2ptree.runtime.tables import TYPE_NAMES
from p2ptree.trials import buffers
from p2ptree.trials.exact import Pattern
from p2ptree.trials.rival import Comparison, Rival
from p2ptree.trials.site import Opened, Site, opened
from p2ptree.trials.sweep import Sweep, Timing, timed


class Row(NamedTuple):
    nbytes: int
    elements: int
    type: str
    op: str
    out_of_place: Timing
    in_place: Timing
    comparison: Comparison | None

    @property
    def wrong(self) -> int | None:
        """Over all of the row's columns."""
        timings = [self.out_of_place, self.in_place, *filter(None, self.comparison or ())]
        return None if self.in_place.wrong is None else sum(timing.wrong or 0 for timing in timings)

    @property
    def contest(self) -> tuple[Timing, Timing]:
        """Ours and the rival's, taken in the same way."""
        assert self.comparison is not None
        return self.comparison.own or self.in_place, self.comparison.rival


class Bench:
    def __init__(self, site: Site, sweep: Sweep, ready: Opened, rival: Rival | None) -> None:
        self.site, self.sweep, self.rival = site, sweep, rival
        self._reducer, self.ladder, self.broken = ready.reducer, ready.ladder, ready.broken
        gpus = site.gpus(site.devices)
        buffers.check_room(gpus, sweep.sizes[-1], copies=4 if rival and rival.name == "gloo" else 2)
        self._inputs, self._outputs = (buffers.Buffers(gpus, sweep.sizes[-1]) for _ in range(2))

    def rows(self) -> Iterator[Row]:
        for type_name, op in product(self.sweep.types, self.sweep.ops):
            pattern = Pattern(len(self.site.devices), dtype_of(TYPE_NAMES.index(type_name)), op)
            itemsize = pattern.dtype.itemsize
            for count in dict.fromkeys(size // itemsize for size in self.sweep.sizes):
                inputs, outputs = self._inputs.arrays(pattern, count), self._outputs.arrays(pattern, count)
                yield Row(
                    count * itemsize,
                    count,
                    type_name,
                    op,
                    self._measure(inputs, outputs, pattern),
                    self._measure(inputs, None, pattern),
                    self.rival.measure(inputs, pattern, self.sweep.repeats) if self.rival else None,
                )

    def _measure(self, inputs: list[Any], outputs: list[Any] | None, pattern: Pattern) -> Timing:
        def refill() -> None:
            buffers.fill(inputs, pattern)
            if outputs:
                buffers.poison(outputs, pattern)

        timing = timed(
            partial(self._reducer.all_reduce, inputs, pattern.op, outputs),
            partial(buffers.wait_for, inputs),
            refill,
            lambda: sum(map(pattern.wrong, buffers.fetched(outputs or inputs))),
            self.sweep.repeats,
        )
        self._reducer.synchronize()
        return timing


@contextmanager
def open_bench(
    site: Site, sweep: Sweep, algorithm: str, rival_name: str | None, timeout_s: float
) -> Iterator[Bench]:
    if rival_name == "gloo" and "avg" in sweep.ops and any("int" in name for name in sweep.types):
        raise InputError("Gloo has no avg of integers; choose another -d or -o for --compare gloo.")
    with ExitStack() as stack:
        ready = stack.enter_context(opened(site, site.topology, site.devices, algorithm, timeout_s))
        rival: Rival | None = None
        if rival_name == "nccl":
            from p2ptree.trials.nccl import Nccl

            rival = stack.enter_context(closing(Nccl(site.devices, timeout_s, bool(ready.broken))))
        elif rival_name == "gloo":
            from p2ptree.trials.gloo import Gloo

            rival = stack.enter_context(closing(Gloo(len(site.devices), timeout_s)))
        yield Bench(site, sweep, ready, rival)
