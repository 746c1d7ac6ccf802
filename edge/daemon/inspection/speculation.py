"""Runs one task in a background thread before it is requested. Only an equal task gets its result."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

Task = TypeVar("Task")
Result = TypeVar("Result")
# One for a speculation that has been claimed and is being waited for, and one for the next.
THREAD_COUNT = 2


class Speculator(Generic[Task, Result]):
    def __init__(
        self, execute: Callable[[Task], Result], timeout_s: float, on_timeout: Callable[[], None]
    ) -> None:
        """`execute` must be a pure function of its task. `on_timeout` is called in another thread."""
        self._execute = execute
        self._timeout_s = timeout_s
        self._on_timeout = on_timeout
        self._executor = ThreadPoolExecutor(THREAD_COUNT, "speculation")
        self._lock = threading.Lock()
        self._unclaimed: tuple[Task, Future[Result]] | None = None

    def start_task(self, task: Task) -> None:
        """Replace the unclaimed speculation, unless that is still running or is `task` itself."""
        with self._lock:
            if self._unclaimed is None or (self._unclaimed[0] != task and self._unclaimed[1].done()):
                self._unclaimed = task, self._executor.submit(self._execute_with_timeout, task)

    def claim_task(self, task: Task) -> Callable[[], Result]:
        """Return a function that waits for the speculative result of `task`, or else computes it."""
        with self._lock:
            if self._unclaimed is None or self._unclaimed[0] != task:
                return lambda: self._execute(task)
            future = self._unclaimed[1]
            self._unclaimed = None
        # An exception may be due to the speculation, for example to memory that two tasks needed at once.
        return lambda: self._execute(task) if future.exception() else future.result()

    def _execute_with_timeout(self, task: Task) -> Result:
        # No caller would notice a hang in a speculation that is never claimed.
        timer = threading.Timer(self._timeout_s, self._on_timeout)
        timer.start()
        try:
            return self._execute(task)
        finally:
            timer.cancel()
