"""Runs a grammar's slow calls on worker threads, so that the engine's thread never has to wait for one."""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from weakref import WeakMethod

from lowbit.core.arrays import Array

SLOW_CALL_SECONDS = 0.02
"""A call is slow if it takes more CPU time than this."""


class ResultPending(Exception):
    """A call did not finish within its timeout. It goes on, and repeating the call later returns its result."""


class Workers:
    """Queues whose last call was slow share one thread, so together they take one core and delay no other queue."""

    def __init__(self) -> None:
        self.fast = ThreadPoolExecutor(4, "lowbit-mask")
        self.slow = ThreadPoolExecutor(1, "lowbit-slow-mask")


class WorkerQueue:
    """Runs calls one at a time, in order. After each it yields its thread to the other queues."""

    def __init__(self, workers: Workers) -> None:
        self.is_slow = False
        self._workers = workers
        self._lock = threading.Lock()
        self._calls: deque[tuple[WeakMethod[Callable[[], Array]], Future[Array]]] = deque()

    @property
    def is_busy(self) -> bool:
        return bool(self._calls)

    def submit(self, method: Callable[[], Array]) -> Future[Array]:
        """Queue `method`. The call is dropped if its object is garbage-collected before it starts."""
        future: Future[Array] = Future()
        with self._lock:
            self._calls.append((WeakMethod(method), future))
            if len(self._calls) == 1:
                self._start_next()
        return future

    def _start_next(self) -> None:
        (self._workers.slow if self.is_slow else self._workers.fast).submit(self._run_next)

    def _run_next(self) -> None:
        get_method, future = self._calls[0]
        start = time.thread_time()
        try:
            result = method() if (method := get_method()) else None
        except BaseException as error:  # a Rust panic is not an `Exception`
            future.set_exception(error)
            result = None
        with self._lock:
            if method:
                self.is_slow = time.thread_time() - start > SLOW_CALL_SECONDS
            self._calls.popleft()
            if self._calls:
                self._start_next()
        if result is not None:  # last, so that a caller that wakes finds the queue idle
            future.set_result(result)
