"""A thread that runs jobs in order."""

import threading
from collections.abc import Callable
from queue import SimpleQueue


class Worker:
    """A daemon, since Python joins other threads before it runs the exit handlers that end their waits."""

    def __init__(self, name: str) -> None:
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self.submit = self._jobs.put
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def _run(self) -> None:
        while self.run_next():
            pass

    def run_next(self) -> bool:
        """False at the end. A job may call this, to let the next one overtake it."""
        if job := self._jobs.get():
            job()
        return job is not None

    @property
    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def stop(self) -> None:
        """Returns when the jobs already submitted have run."""
        self._jobs.put(None)
        if not self.is_current:
            self._thread.join()
