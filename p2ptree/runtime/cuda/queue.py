"""Puts a fabric's calls on CUDA streams, one after another, and waits for them."""

import threading
from collections.abc import Sequence

import cupy
from cupy.cuda import runtime

from p2ptree.runtime.cuda.fabric import Fabric, pause_until
from p2ptree.runtime.cuda.kernel import Launcher
from p2ptree.runtime.messages import Call

_NOT_READY = 600

# Two reducers that launched in different orders on two GPUs could each wait behind the other. Opening
# and closing take the lock too: they allocate, and that can wait for a call that is half launched.
launch_order = threading.RLock()


class _Gpu:
    """One GPU's place in the queue."""

    def __init__(self, launcher: Launcher) -> None:
        self.launcher, self.id = launcher, launcher.gpu
        self.latest_stream: int | None = None
        with cupy.cuda.Device(self.id):
            self.own_stream = cupy.cuda.Stream(non_blocking=True)
            self.ended = cupy.cuda.Event(disable_timing=True)
            self.reached = cupy.cuda.Event(disable_timing=True)

    def has_ended(self) -> bool:
        status = runtime.eventQuery(self.ended.ptr)
        if status != _NOT_READY:
            runtime.check_status(status)
        return bool(status == 0)


class Queue:
    def __init__(self, fabric: Fabric) -> None:
        self._gpus = [_Gpu(launcher) for launcher in fabric.launchers]
        self.own_streams = [0] * len(fabric.group.gpus)
        for gpu in self._gpus:
            for position in gpu.launcher.positions:
                self.own_streams[position] = gpu.own_stream.ptr
        self.captured = False

    def launch(
        self,
        call: Call,
        program: int,
        workers: int,
        inputs: Sequence[int],
        outputs: Sequence[int],
        streams: Sequence[int],
    ) -> None:
        """One launch a GPU. Nothing here waits for a GPU."""
        current = runtime.getDevice()
        try:
            with launch_order:
                for gpu in self._gpus:
                    runtime.setDevice(gpu.id)
                    positions = gpu.launcher.positions
                    stream = streams[positions[0]]
                    others = {streams[at] for at in positions} - {stream} if len(positions) > 1 else ()
                    for other in others:
                        _join(stream, other, gpu.reached)
                    # An event cannot tie a graph to work outside it.
                    capturing = runtime.streamIsCapturing(stream)
                    if stream != gpu.latest_stream and not capturing:
                        runtime.streamWaitEvent(stream, gpu.ended.ptr)
                    gpu.launcher.launch(call, program, workers, inputs, outputs, stream)
                    if capturing:
                        self.captured = True
                    else:
                        runtime.eventRecord(gpu.ended.ptr, stream)
                        gpu.latest_stream = None if stream == runtime.streamPerThread else stream
                    for other in others:
                        _join(other, stream, gpu.reached)
        finally:
            runtime.setDevice(current)

    def hold_back(self, held: Sequence[int], streams: Sequence[int]) -> None:
        """Keeps the next kernel on the `held` GPUs from starting until all streams have come this far."""
        for gpu in self._gpus:
            with cupy.cuda.Device(gpu.id):
                for position in gpu.launcher.positions:
                    if runtime.streamIsCapturing(streams[position]):
                        continue
                    runtime.eventRecord(gpu.reached.ptr, streams[position])
                    for waiter in (other for other in self._gpus if other.id in held and other is not gpu):
                        with cupy.cuda.Device(waiter.id):
                            runtime.streamWaitEvent(streams[waiter.launcher.positions[0]], gpu.reached.ptr)

    def drain_stream(self, stream: int) -> bool:
        """Waits for a single GPU's stream and earlier calls. False, at once, if the stream is capturing."""
        (gpu,) = self._gpus
        with cupy.cuda.Device(gpu.id):
            if runtime.streamIsCapturing(stream):
                return False
            runtime.streamWaitEvent(stream, gpu.ended.ptr)
            runtime.eventRecord(gpu.ended.ptr, stream)
        gpu.latest_stream = None
        return pause_until(gpu.has_ended)

    def has_ended(self) -> bool:
        return all(gpu.has_ended() for gpu in self._gpus)

    def await_replays(self) -> None:
        """A graph's replays leave no event, so after a capture only the whole GPU can be awaited."""
        for gpu in self._gpus if self.captured else ():
            cupy.cuda.Device(gpu.id).synchronize()


def _join(waiting: int, awaited: int, event: "cupy.cuda.Event") -> None:
    runtime.eventRecord(event.ptr, awaited)
    runtime.streamWaitEvent(waiting, event.ptr)
