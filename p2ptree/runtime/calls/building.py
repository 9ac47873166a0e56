"""Builds a Call, for every face.

The native builder takes contiguous arrays of a class and type that have been seen before, and otherwise
declines. The checks here then word the error, or accept the arrays and copy the strided ones.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from p2ptree._native import Call, CallBuilder
from p2ptree.errors import InputError
from p2ptree.runtime.calls import arguments
from p2ptree.runtime.calls.collectives import gets, writes_in_place
from p2ptree.runtime.calls.packing import packed
from p2ptree.runtime.calls.views import ARRAY_CLASSES, TYPE_CODES, View, view_of
from p2ptree.runtime.tables import OPS

_OP_CODES = {op: code for code, op in enumerate(OPS)}
BUILDER = CallBuilder(ARRAY_CLASSES, TYPE_CODES, _OP_CODES, arguments.stream_handle)
_IN_PLACE: Any = object()


class Operands(NamedTuple):
    """One device's. In place, the output is the input."""

    input: View
    output: View | None
    stream: int


class CheckedCall(NamedTuple):
    """A call whose arrays may be strided."""

    collective: int
    op: int
    root: int
    operands: Sequence[Operands]

    def send(self, run: Callable[[Call], None]) -> None:
        """Runs the call, on contiguous copies where it needs them."""
        with ExitStack() as copies:
            parts = []
            for source, target, stream in self.operands:
                addresses = {
                    view: view.address
                    if view.contiguous
                    else copies.enter_context(packed([view], stream, write_back=view is target)).address
                    for view in {source, target or source}
                }
                parts.append((addresses[source], addresses[target] if target else 0, source.gpu, stream))
            run(Call(self.collective, source.nbytes, source.type, self.op, self.root, parts))


def checked_for_rank(
    rank: int,
    size: int,
    gpu: int | None,
    collective: int,
    array: Any,
    op: Any,
    root: Any,
    out: Any,
    stream: Any,
) -> CheckedCall:
    op, root = arguments.op_code(op), arguments.number_below(root, size, "root")
    source = view_of(array, "the array")
    arguments.check_place(source, gpu)
    operands = _operands(collective, rank, root, source, _IN_PLACE if out is None else out, "out", stream)
    _check_apart([operands], "pass the array itself as out, or one that lies apart from it")
    return CheckedCall(collective, op, root, [operands])


def checked_for_devices(
    size: int | None, collective: int, arrays: Any, op: Any, root: Any, outs: Any, streams: Any
) -> CheckedCall:
    op = arguments.op_code(op)
    arrays = arguments.one_each(arrays, size, "arrays")
    size = arguments.device_count(len(arrays), "the number of arrays")
    root = arguments.number_below(root, size, "root, a position in arrays,")
    sources = [view_of(array, f"arrays[{index}]") for index, array in enumerate(arrays)]
    for source in sources:
        arguments.check_alike(source, sources[0])
    outs = [_IN_PLACE] * size if outs is None else arguments.one_each(outs, size, "out")
    streams = [None] * size if streams is None else arguments.one_each(streams, size, "streams")
    operands = [
        _operands(collective, index, root, source, outs[index], f"out[{index}]", streams[index])
        for index, source in enumerate(sources)
    ]
    _check_apart(operands, "give each device an array of its own")
    return CheckedCall(collective, op, root, operands)


def _operands(
    collective: int, rank: int, root: int, source: View, out: Any, out_name: str, stream: Any
) -> Operands:
    arguments.check_size(source)
    if out is _IN_PLACE:
        target = source if writes_in_place(collective, rank, root) else None
    else:
        target = _output(view_of(out, out_name), source) if gets(collective, rank, root) else None
    if target:
        arguments.check_writable(target)
    handle = source.current_stream if stream is None else arguments.stream_handle(stream, source.gpu)
    return Operands(source, target, handle)


def _output(target: View, source: View) -> View:
    """The source itself, if `target` is another view of the same elements."""
    arguments.check_alike(target, source)
    if target.gpu != source.gpu:
        raise InputError(f"{target.name} is on GPU {target.gpu}, {source.name} on GPU {source.gpu}; use one")
    same_steps = (target.shape, target.strides) == (source.shape, source.strides)
    same_layout = same_steps or (target.contiguous and source.contiguous)
    same = target.address == source.address and same_layout and source.writable and target.writable
    return source if same else target


def _check_apart(operands: Sequence[Operands], remedy: str) -> None:
    written = [target for _, target, _ in operands if target]
    arguments.check_apart(written, [source for source, target, _ in operands if source is not target], remedy)
