"""The one way from checked arrays to an engine."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

from p2ptree.runtime.packing import packed
from p2ptree.runtime.views import View

Call = tuple[int, int, int, int, int]  # collective, bytes, type, op, root
Run = Callable[[Call, Sequence[int], Sequence[int], Sequence[int]], None]


def send(
    run: Run, call: Call, inputs: Sequence[View], outputs: Sequence[View | None], streams: Sequence[int]
) -> None:
    """Runs the call on the arrays' addresses. A strided array travels as a contiguous copy.

    There is an input, an output and, on GPUs, a stream for each device of this process.
    """
    sources, targets = [], []
    for source, target in zip(inputs, outputs, strict=True):
        if not source.contiguous or (target and not target.contiguous):
            _send_copies(run, call, inputs, outputs, streams)
            return
        sources.append(source.address)
        targets.append(target.address if target else 0)
    run(call, sources, targets, streams)


def _send_copies(
    run: Run, call: Call, inputs: Sequence[View], outputs: Sequence[View | None], streams: Sequence[int]
) -> None:
    copies: dict[View, View] = {}
    with ExitStack() as stack:
        for index, (source, target) in enumerate(zip(inputs, outputs, strict=True)):
            for view in (source, target):
                if view and not view.contiguous and view not in copies:
                    copy = packed([view], streams[index] if streams else None, write_back=view is target)
                    copies[view] = stack.enter_context(copy)
        sources = [copies.get(view, view) for view in inputs]
        send(run, call, sources, [view and copies.get(view, view) for view in outputs], streams)
