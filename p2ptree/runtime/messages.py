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
    strided = {
        view: index
        for views in (inputs, outputs)
        for index, view in enumerate(views)
        if view and not view.contiguous
    }
    if not strided:
        run(
            call,
            [view.address for view in inputs],
            [view.address if view else 0 for view in outputs],
            streams,
        )
        return
    with ExitStack() as stack:
        copies = {
            view: stack.enter_context(
                packed([view], streams[index] if streams else None, view is outputs[index])
            )
            for view, index in strided.items()
        }
        send(
            run,
            call,
            [copies.get(view, view) for view in inputs],
            [view and copies.get(view, view) for view in outputs],
            streams,
        )
