"""The handles that torch.distributed's callers wait on."""

import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.futures import Future

from p2ptree.torch.compiler import never_compiled

if TYPE_CHECKING:
    from p2ptree.torch.channel import Channel

Tensors = list[torch.Tensor]
_NO_LIMIT = timedelta(0)


@never_compiled
class Finished(dist.Work):
    """A blocking call's result. On a GPU it is ordered on the stream that was current at the call."""

    def __init__(self, tensors: Tensors) -> None:
        super().__init__()
        self._tensors = tensors

    def wait(self, timeout: timedelta = _NO_LIMIT) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def result(self) -> Tensors:
        return self._tensors

    def get_future(self) -> Future[Any]:
        future = _future_for(self._tensors)
        future.set_result(self._tensors)
        return future


@never_compiled
class Pending(dist.Work):
    """An asynchronous call. On a GPU it finishes once launched, and waiting orders a stream after it."""

    def __init__(self, channel: "Channel", tensors: Tensors) -> None:
        super().__init__()
        self._channel, self._tensors = channel, tensors
        self._future = _future_for(tensors)
        self._finished = threading.Event()
        self._on_gpu: Any = None  # a CUDA event
        self.error: Exception | None = None
        self.watched = False  # through its future, which tells its holder of an error
        self.limit = _NO_LIMIT

    @property
    def has_run(self) -> bool:
        return self._finished.is_set()

    def finish(self, error: Exception | None) -> None:
        """Runs the future's callbacks. On a GPU, the call's stream must be current."""
        self.error = error
        if error is None and self._tensors and self._tensors[0].is_cuda:
            self._on_gpu = torch.cuda.current_stream().record_event()
        self._finished.set()
        if error is None:
            self._future.set_result(self._tensors)
        else:
            self._future.set_exception(error)

    def wait(self, timeout: timedelta = _NO_LIMIT) -> bool:
        limit_s = (timeout if timeout > _NO_LIMIT else self.limit).total_seconds() or None
        if not self.has_run:
            self._channel.make_way_for(self)
        try:
            finished = self._finished.wait(limit_s)
        except BaseException:
            self._channel.give_up()
            raise
        if not finished:
            raise self._channel.overdue(limit_s or 0)
        if self.error:
            raise self._channel.told(self.error)
        if self._on_gpu:
            self._future.wait()
            self._channel.check()
        return True

    def is_completed(self) -> bool:
        return self.has_run and (self._on_gpu is None or bool(self._on_gpu.query()))

    def is_success(self) -> bool:
        return self.error is None

    def exception(self) -> Exception | None:
        return self.error

    def result(self) -> Tensors:
        self.wait()
        return self._tensors

    def get_future(self) -> Future[Any]:
        self.watched = True
        if not self.has_run:
            self._channel.make_way_for(self)
        if self.has_run:
            if self.error is None:
                return self._future
            self._channel.told(self.error)
        # DDP would wait in C++, deaf to Ctrl-C, and turn our error into a RuntimeError. This runs first.
        if torch._C._current_graph_task_id() != -1:
            torch.autograd.Variable._execution_engine.queue_callback(self._await_in_backward)
        # C++ takes an exception that was set on a future for its value. Only a callback can fail one.
        return self._future.then(lambda done: done.wait())

    def _await_in_backward(self) -> None:
        self.wait()


@never_compiled
class Several(dist.Work):
    """Ends when its parts have, and `afterwards` has run."""

    def __init__(self, parts: Sequence[dist.Work], afterwards: Callable[[], object] | None = None) -> None:
        super().__init__()
        self._parts, self._afterwards, self._awaited = parts, afterwards, False

    def wait(self, timeout: timedelta = _NO_LIMIT) -> bool:
        if not self._awaited:  # a second wait for a message of Gloo's would never end
            for part in self._parts:
                part.wait(timeout)
            if self._afterwards:
                self._afterwards()
            self._awaited = True
        return True

    def is_completed(self) -> bool:
        return self._awaited

    def _source_rank(self) -> int:
        return self._parts[0]._source_rank()


def _future_for(tensors: Tensors) -> Future[Any]:
    # Without its device a future records no event, and its readers would race with the kernel.
    return Future(devices=[tensors[0].device] if tensors and tensors[0].is_cuda else None)
