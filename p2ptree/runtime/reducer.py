"""Collectives among the devices of one process."""

import os
import threading
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from types import TracebackType
from typing import Any, Self

from p2ptree.errors import InputError
from p2ptree.planning import Plan
from p2ptree.runtime import arguments, averaging, lifetime
from p2ptree.runtime.engines import Engines, Request
from p2ptree.runtime.messages import send
from p2ptree.runtime.tables import ALL_REDUCE, AVG, BROADCAST, REDUCE, SUM
from p2ptree.runtime.views import View, view_of
from p2ptree.topology import Topology

_KEPT_REDUCERS = 8


class Reducer:
    """Reduces one array a device, in place. `arrays[i]` belongs to `devices[i]`.

    Where the arrays live chooses the engine, so NumPy arrays rehearse a GPU machine's plan on the CPU.
    With no topology, GPU arrays get the plans for this machine and host arrays those for a CPU. With no
    devices either, they are the ones that the arrays are on. The first call plans, allocates and, unless
    `verify` is False, proves each peer edge. A wait of more than `timeout` seconds raises PeerError.

    A call on GPUs returns before its kernel ends. The result is ready for later work on the same streams,
    and an error is raised by the next call, `synchronize` or `close`. Threads take turns.
    """

    def __init__(
        self,
        topology: Topology | None = None,
        devices: Iterable[int] | None = None,
        algorithm: str = "auto",
        timeout: float = 600,
        plan: Plan | None = None,
        verify: bool = True,
    ) -> None:
        self._engines = Engines(Request.checked(topology, devices, algorithm, timeout, plan, verify))
        lifetime.keep(self, self._engines)

    def all_reduce(
        self,
        arrays: Sequence[Any],
        op: str = "sum",
        out: Sequence[Any] | None = None,
        streams: Sequence[Any] | None = None,
    ) -> None:
        """Every array, or every array of `out`, becomes the sum, avg, prod, min or max of all."""
        if streams is not None or not self._engines.try_all_reduce(arrays, op, out):
            self._call(ALL_REDUCE, arrays, arguments.op_code(op), 0, out, streams)

    def reduce(
        self,
        arrays: Sequence[Any],
        op: str = "sum",
        out: Sequence[Any] | None = None,
        streams: Sequence[Any] | None = None,
        *,
        root: int = 0,
    ) -> None:
        """Like `all_reduce`, but only `arrays[root]`, or `out[root]`, is written."""
        if not (out is streams is None and self._engines.try_in_place(REDUCE, arrays, op, root)):
            self._call(REDUCE, arrays, arguments.op_code(op), root, out, streams)

    def broadcast(
        self,
        arrays: Sequence[Any],
        root: int = 0,
        out: Sequence[Any] | None = None,
        streams: Sequence[Any] | None = None,
    ) -> None:
        """Every array, or every array of `out`, becomes a copy of `arrays[root]`."""
        if not (out is streams is None and self._engines.try_in_place(BROADCAST, arrays, "sum", root)):
            self._call(BROADCAST, arrays, SUM, root, out, streams)

    def average(self, lists: Sequence[Sequence[Any]]) -> list[list[Any]]:
        """Averages each position of the devices' lists, in place, and returns the lists.

        None counts as zeros and is replaced by the average, unless every device has None there.
        """
        lists = arguments.one_each(lists, self._engines.device_count, "lists")
        names = [
            f"lists[{index}]" for index in range(arguments.device_count(len(lists), "the number of lists"))
        ]
        views = [averaging.views_of(arrays, name) for arrays, name in zip(lists, names, strict=True)]
        averaging.check_apart(views, names)
        entries = averaging.merge_entries(list(map(averaging.entries_of, views)), "lists[{}]", InputError)
        with self._engines.turn():
            gpus = [next((view.gpu for view in own if view and view.gpu is not None), None) for own in views]
            if any(entry and entry.on_gpu for entry in entries):
                gpus = list(self._engines.gpus_for(gpus))
                self._engines.engine_for(gpus)  # refuses misplaced arrays before any is written
            complete = [
                averaging.fill_in(arrays, own, entries, gpu)
                for arrays, own, gpu in zip(lists, views, gpus, strict=True)
            ]
            averaging.average(
                views, lambda messages, streams: self._run(ALL_REDUCE, AVG, 0, messages, messages, streams)
            )
        return complete

    def plan_for(self, nbytes: int | None = None) -> Plan:
        """The plan for a message of that size (None: a large one) among the arrays of the latest call."""
        *smaller, last = self._engines.latest_ladder()
        fitting = (rung for rung in smaller if nbytes is not None and nbytes <= (rung.max_nbytes or 0))
        return next(fitting, last).plan

    def synchronize(self) -> None:
        """Waits for the GPUs, and raises what went wrong there."""
        self._engines.synchronize()

    def close(self) -> None:
        """Synchronizes, then frees everything."""
        lifetime.release(self._engines, abandon=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        lifetime.release(self._engines, abandon=kind is KeyboardInterrupt)

    def _call(self, collective: int, arrays: Any, op: int, root: int, out: Any, streams: Any) -> None:
        arrays = arguments.one_each(arrays, self._engines.device_count, "arrays")
        count = arguments.device_count(len(arrays), "the number of arrays")
        root = arguments.number_below(root, count, "root, a position in arrays,")
        inputs = [view_of(array, "arrays", index) for index, array in enumerate(arrays)]
        outputs = _outputs(collective, root, inputs, out)
        streams = [None] * count if streams is None else arguments.one_each(streams, count, "streams")
        with self._engines.turn():
            self._run(collective, op, root, inputs, outputs, streams)

    def _run(
        self,
        collective: int,
        op: int,
        root: int,
        inputs: Sequence[View],
        outputs: Sequence[View | None],
        streams: Sequence[Any],
    ) -> None:
        engine = self._engines.engine_for([view.gpu for view in inputs])
        call = (collective, inputs[0].nbytes, inputs[0].type, op, root)
        send(engine.run, call, inputs, outputs, engine.streams_for(inputs, streams))


def _outputs(collective: int, root: int, inputs: list[View], out: Any) -> list[View | None]:
    """The array that each device writes, if any. Checks all of the call's arrays against each other."""
    first = inputs[0]
    arguments.check_size(first, "arrays[0]")
    for index, view in enumerate(inputs):
        if (view.type, view.nbytes, view.gpu is None) != (first.type, first.nbytes, first.gpu is None):
            arguments.check_alike(view, f"arrays[{index}]", first, "arrays[0]")

    name = "arrays" if out is None else "out"
    if out is None:
        outputs = [view if arguments.writes(collective, i, root) else None for i, view in enumerate(inputs)]
    else:
        out = arguments.one_each(out, len(inputs), "out")
        outputs = [
            None if collective == REDUCE and i != root else _output(out[i], view, i)
            for i, view in enumerate(inputs)
        ]
    for index, output in enumerate(outputs):
        if output and not (output.writable and output.contiguous):
            arguments.check_writable(output, f"{name}[{index}]")

    only_read = [view for view, output in zip(inputs, outputs, strict=True) if view is not output]
    if overlap := arguments.first_overlap([output for output in outputs if output], only_read):
        a, b = (f"arrays[{inputs.index(v)}]" if v in inputs else f"out[{outputs.index(v)}]" for v in overlap)
        raise InputError(f"{a} and {b} share memory; give each device an array of its own")
    return outputs


def _output(array: Any, own_input: View, index: int) -> View:
    output = view_of(array, "out", index)
    arguments.check_alike(output, f"out[{index}]", own_input, f"arrays[{index}]")
    if output.gpu != own_input.gpu:
        raise InputError(
            f"out[{index}] is on GPU {output.gpu}, arrays[{index}] on GPU {own_input.gpu}; use one"
        )
    same_layout = (output.contiguous and own_input.contiguous) or (
        (output.shape, output.strides) == (own_input.shape, own_input.strides)
    )
    return own_input if output.address == own_input.address and same_layout and own_input.writable else output


_kept: OrderedDict[Topology | None, Reducer] = OrderedDict()
_kept_lock = threading.Lock()


def all_reduce(arrays: Sequence[Any], op: str = "sum", topology: Topology | None = None) -> None:
    """Every array becomes the sum, avg, prod, min or max of all. The Reducer is kept for next time."""
    reducer = _kept.get(topology) if topology is None or isinstance(topology, Topology) else None
    if reducer is None or reducer._engines.failed:
        with _kept_lock:
            unreported, reducer = reducer, Reducer(topology)
            _kept[topology] = reducer
            if len(_kept) > _KEPT_REDUCERS:
                _kept.popitem(last=False)
        if unreported:
            unreported.close()
    reducer.all_reduce(arrays, op)


def _forget_parents() -> None:
    global _kept_lock
    _kept.clear()
    _kept_lock = threading.Lock()


os.register_at_fork(after_in_child=_forget_parents)
