"""Puts a fabric's calls on CUDA streams, one after another, and waits for them."""

import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager

from cupy.cuda import driver, runtime

from p2ptree.runtime.cuda.current import on_gpu
from p2ptree.runtime.cuda.fabric import Fabric, pause_until
from p2ptree.runtime.cuda.kernel import Launcher
from p2ptree.runtime.messages import Call

_NOT_READY = 600

# Two reducers that launched in different orders on two GPUs could each wait behind the other. Opening
# and closing take the lock too: they allocate, and that can wait for a call that is half launched.
launch_order = threading.RLock()


class _Gpu:
    """One GPU's place in the queue. Bare handles, since a forked child would destroy CuPy's objects."""

    def __init__(self, launcher: Launcher) -> None:
        self.launcher, self.id = launcher, launcher.gpu
        with on_gpu(self.id):
            self.own_stream: int = runtime.streamCreateWithFlags(runtime.streamNonBlocking)
            self.ended: int = runtime.eventCreateWithFlags(runtime.eventDisableTiming)
            self.reached: int = runtime.eventCreateWithFlags(runtime.eventDisableTiming)
            self.context: int = driver.ctxGetCurrent()

    def has_ended(self) -> bool:
        with on_gpu(self.id):
            status = runtime.eventQuery(self.ended)
        if status != _NOT_READY:
            runtime.check_status(status)
        return bool(status == 0)

    def join(self, waiting: int, awaited: int) -> None:
        runtime.eventRecord(self.reached, awaited)
        runtime.streamWaitEvent(waiting, self.reached)


class Queue:
    def __init__(self, fabric: Fabric) -> None:
        self._gpus = [_Gpu(launcher) for launcher in fabric.launchers]
        self.own_streams = [0] * len(fabric.group.gpus)
        for gpu in self._gpus:
            for position in gpu.launcher.positions:
                self.own_streams[position] = gpu.own_stream
        # A launch can block, so ranks that are threads of one process must not share a lock.
        self._order: AbstractContextManager[object] = launch_order if self._gpus[1:] else threading.RLock()
        self.untracked = False  # some kernel may have no event after it, as a graph's replays have not

    def launch(
        self,
        call: Call,
        program: int,
        workers: int,
        inputs: Sequence[int],
        outputs: Sequence[int],
        streams: Sequence[int],
        same_streams: bool = False,
    ) -> None:
        """One launch a GPU. Nothing here waits for a GPU.

        `same_streams` as the last call's need no ordering. Equal handles do not show that: a new stream can
        be given a destroyed one's.
        """
        context = current = driver.ctxGetCurrent()  # `on_gpu` would cost microseconds a device
        try:
            with self._order:
                for gpu in self._gpus:
                    if current != gpu.context:
                        current = gpu.context
                        runtime.setDevice(gpu.id)
                    positions = gpu.launcher.positions
                    stream = streams[positions[0]]
                    others = {streams[at] for at in positions} - {stream} if len(positions) > 1 else ()
                    for other in others:
                        gpu.join(stream, other)
                    # An event cannot tie a graph to work outside it. The default stream is never captured.
                    if stream and runtime.streamIsCapturing(stream):
                        self.untracked = True
                        gpu.launcher.launch(call, program, workers, inputs, outputs, stream)
                    else:
                        if not same_streams:
                            runtime.streamWaitEvent(stream, gpu.ended)
                        gpu.launcher.launch(call, program, workers, inputs, outputs, stream)
                        runtime.eventRecord(gpu.ended, stream)
                    for other in others:
                        gpu.join(other, stream)
        except BaseException:
            self.untracked = True
            raise
        finally:
            if current != context:
                driver.ctxSetCurrent(context)

    def hold_back(self, held: Sequence[int], streams: Sequence[int]) -> None:
        """Keeps the next kernel on the `held` GPUs from starting until all streams have come this far."""
        for gpu in self._gpus:
            for stream in {streams[position] for position in gpu.launcher.positions}:
                with on_gpu(gpu.id):
                    if runtime.streamIsCapturing(stream):
                        continue
                    runtime.eventRecord(gpu.reached, stream)
                for waiter in (other for other in self._gpus if other.id in held and other is not gpu):
                    with on_gpu(waiter.id):
                        runtime.streamWaitEvent(streams[waiter.launcher.positions[0]], gpu.reached)

    def drain_stream(self, stream: int) -> bool:
        """Waits for a single GPU's stream and earlier calls. False, at once, if the stream is capturing."""
        (gpu,) = self._gpus
        with on_gpu(gpu.id):
            if runtime.streamIsCapturing(stream):
                return False
            runtime.streamWaitEvent(stream, gpu.ended)
            runtime.eventRecord(gpu.ended, stream)
        return pause_until(gpu.has_ended)

    def has_ended(self) -> bool:
        return all(gpu.has_ended() for gpu in self._gpus)

    def await_untracked(self) -> None:
        """Without an event, only the whole GPU can be awaited."""
        for gpu in self._gpus if self.untracked else ():
            with on_gpu(gpu.id):
                runtime.deviceSynchronize()

    def close(self) -> None:
        while self._gpus:
            gpu = self._gpus.pop()
            with on_gpu(gpu.id):
                runtime.eventDestroy(gpu.ended)
                runtime.eventDestroy(gpu.reached)
                runtime.streamDestroy(gpu.own_stream)
