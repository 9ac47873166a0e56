"""A thread that runs tasks in order."""

import threading
from collections.abc import Callable
from queue import SimpleQueue


class TaskThread:
    """A daemon, since Python joins other threads before it runs the exit handlers that end their waits."""

    def __init__(self, name: str) -> None:
        self._tasks: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self.submit = self._tasks.put
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def _run(self) -> None:
        while self.run_next():
            pass

    def run_next(self) -> bool:
        """False at the end. A task may call this, to let the next one overtake it."""
        if task := self._tasks.get():
            task()
        return task is not None

    @property
    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def stop(self, at_most_s: float) -> None:
        """Waits for the tasks already submitted. One that is stuck inside Gloo is left behind."""
        self._tasks.put(None)
        if not self.is_current:
            self._thread.join(at_most_s)
