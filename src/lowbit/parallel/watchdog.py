"""Detection of a rank that has died or hangs, and agreement among the ranks on the first failure."""

import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from lowbit.core.errors import LowbitError

HEARTBEAT_TIMEOUT_SECONDS = 15
_TICK_SECONDS = 0.25  # Timeouts count ticks, so that a job whose processes were all suspended can resume.
_STORE_TIMEOUT_SECONDS = 2
_IDLE_CPU_FRACTION = 0.02


class RankError(LowbitError):
    """The first failure of any rank, which ends them all."""


class DisconnectedError(Exception):
    """A connection was lost. The cause is a failure of another rank."""


class Watchdog:
    """Runs a rank's work on a task thread, so that the caller can return even if a connection blocks indefinitely.

    Heartbeats come from another thread, so slow loading or compilation is not a hang. They stop while the rank is in a
    step, waits for no other rank, and uses no CPU time.
    """

    def __init__(self, rank: int, num_ranks: int, find_worker_failure: Callable[[], str | None]) -> None:
        self.failure: str | None = None
        self.is_stepping = False
        self.is_waiting = False
        self._rank = rank
        self._num_ranks = num_ranks
        self._find_worker_failure = find_worker_failure
        self._local_failure: str | None = None  # detected here; another rank may have reported an earlier one
        self._teardown: Callable[[], None] | None = None
        self._missed_heartbeats: dict[int, int] = {}  # for each rank that has sent at least one
        self._stopped = threading.Event()
        self._tasks: SimpleQueue[Callable[[], Any] | None] = SimpleQueue()
        self._results: SimpleQueue[Any] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._start_thread(self._run_tasks)
        self._start_thread(self._monitor_ranks)

    def start_heartbeats(self, store: Any) -> None:
        """Exchange heartbeats through `store`, a torch.distributed store whose connection has no other user."""
        self._start_thread(lambda: self._exchange_heartbeats(store))

    def run_task[T](self, task: Callable[[], T]) -> T:
        """Return the result of `task`, or raise the first failure of any rank. An error in `task` is such a failure."""
        self.raise_if_stopped()
        self._tasks.put(task)
        result: T = self._results.get()
        self.raise_if_stopped()
        return result

    def raise_if_stopped(self) -> None:
        if self._stopped.is_set():
            raise RankError(self.failure or "The ranks have been stopped.")

    def report_error(self, error: BaseException) -> None:
        """Report `error`, and wait until the first failure is known, which may be another rank's."""
        if isinstance(error, DisconnectedError):
            self._stopped.wait(HEARTBEAT_TIMEOUT_SECONDS + _STORE_TIMEOUT_SECONDS)
        cause = str(error) if isinstance(error, LowbitError) else f"{type(error).__name__}: {error}"
        self._record_failure(f"Rank {self._rank} failed. {cause}")
        self._stopped.wait()

    def stop(self, teardown: Callable[[], None] | None = None) -> None:
        """Ignore all later failures, and run `teardown` on the task thread once its current task has returned."""
        self._teardown = teardown
        self._stopped.set()
        self._tasks.put(None)

    def join(self, timeout: float = 2) -> bool:
        """Return whether all threads have ended within `timeout` seconds. One may be blocked on a rank that hangs."""
        deadline = time.monotonic() + timeout
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(deadline - time.monotonic(), 0))
        return not any(thread.is_alive() for thread in self._threads)

    def _start_thread(self, target: Callable[[], None]) -> None:
        thread = threading.Thread(target=target, name="lowbit-rank", daemon=True)
        self._threads.append(thread)
        thread.start()

    def _run_tasks(self) -> None:
        while task := self._tasks.get():
            try:
                self._results.put(task())
            except Exception as error:
                self.report_error(error)
            del task
        if self._teardown:
            self._teardown()
            self._teardown = None

    def _record_failure(self, cause: str | None) -> None:
        self._local_failure = self._local_failure or cause

    def _set_failure(self, cause: str) -> None:
        if not self._stopped.is_set():
            self.failure = cause
            self._stopped.set()
            self._results.put(None)

    def _exchange_heartbeats(self, store: Any) -> None:
        keys = [f"heartbeats/{rank}" for rank in range(self._num_ranks)]
        previous_counts = [b"0"] * self._num_ranks
        previous_cpu_seconds = 0.0
        try:
            for key in keys:
                store.add(key, 0)
            while not self._stopped.wait(_TICK_SECONDS):
                cpu_seconds = time.process_time()
                is_busy = cpu_seconds - previous_cpu_seconds > _IDLE_CPU_FRACTION * _TICK_SECONDS
                previous_cpu_seconds = cpu_seconds
                if is_busy or self.is_waiting or not self.is_stepping:
                    store.add(keys[self._rank], 1)
                if self._local_failure:
                    store.compare_set("failure", "", self._local_failure)
                if store.check(["failure"]):
                    self._set_failure(store.get("failure").decode())
                counts = store.multi_get(keys)
                for rank, count in enumerate(counts):
                    if count != previous_counts[rank]:
                        self._missed_heartbeats[rank] = 0
                previous_counts = counts
        except RuntimeError:
            self._record_failure("Rank 0 has exited, or cannot be reached.")

    def _monitor_ranks(self) -> None:
        """Detect failures without using the store, which is in rank 0's process and may hang with it."""
        unconfirmed_ticks = 0
        while not self._stopped.wait(_TICK_SECONDS):
            self._record_failure(self._find_worker_failure())
            for rank in sorted(self._missed_heartbeats):
                self._missed_heartbeats[rank] += 1
                if self._missed_heartbeats[rank] * _TICK_SECONDS > HEARTBEAT_TIMEOUT_SECONDS:
                    self._record_failure(
                        f"Rank {rank} has died or hangs: it sent no heartbeat for {HEARTBEAT_TIMEOUT_SECONDS} s."
                    )
            if self._local_failure:
                unconfirmed_ticks += 1
                if unconfirmed_ticks * _TICK_SECONDS > _STORE_TIMEOUT_SECONDS:
                    self._set_failure(self._local_failure)
