"""Runs an engine on a dedicated thread, for callers on any thread and for the server.

Their requests share batches, and Ctrl-C, which reaches only the main thread, never interrupts a step.
"""

import contextlib
import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import NamedTuple, override

from lowbit.core.errors import LowbitError
from lowbit.engine.core import CLOSED_MESSAGE, EngineCore
from lowbit.engine.messages import EngineRequest, EngineStats, Update

logger = logging.getLogger("lowbit")

type UpdateCallback = Callable[[list[Update]], object]
"""It runs on the engine's thread, so it must return quickly."""

_POLL_SECONDS = 0.2  # On Windows, Ctrl-C does not end a wait.


class _Subscription(NamedTuple):
    callback: UpdateCallback
    unfinished_indices: set[int]


class EngineClient:
    """The thread ends on `close`, or once this object is collected. Any thread may call any method."""

    def __init__(self, engine: EngineCore, get_failure: Callable[[], str | None] = lambda: None) -> None:
        self.get_failure = get_failure
        """Returns the cause, once one of the model's ranks has failed. No request can succeed after that."""
        self._thread = _EngineThread(engine, get_failure)
        self._thread.start()
        self.close = weakref.finalize(self, self._thread.shut_down)

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive() and not self.get_failure()

    def add_requests(
        self, requests: Sequence[EngineRequest], callback: UpdateCallback, *, is_streaming: bool = True
    ) -> None:
        """Queue `requests`. A step's updates for all requests with an equal `callback` come in one call.

        Every sequence ends with a `finish_reason` unless it is aborted: "error" if the engine fails or is closed.
        The caller is assumed to serve several clients: see `EngineCore.expect_clients`.
        """
        self._thread.engine.expect_clients()
        self._enqueue_requests(requests, callback, is_streaming)

    def abort_requests(self, request_ids: Iterable[str]) -> None:
        """Cancel the unfinished ones among `request_ids`. The current step may still deliver updates."""
        self._thread.commands.put(partial(self._thread.abort_requests, list(request_ids)))

    def get_stats(self) -> EngineStats:
        """Return the counters without waiting for the current step."""
        stats, start_time = self._thread.engine.get_stats(), self._thread.command_start_time
        return stats if start_time is None else replace(stats, stalled_seconds=time.monotonic() - start_time)

    def iter_updates(self, requests: Sequence[EngineRequest], *, is_streaming: bool) -> Generator[Update, None, None]:
        """Run `requests`, and yield all their updates. Closing the generator cancels them.

        Unless `is_streaming`, updates are buffered until a sequence ends, since waking the caller takes a core from
        the kernels.
        """
        queue: SimpleQueue[list[Update]] = SimpleQueue()
        num_unfinished = sum(request.params.n for request in requests)
        try:
            self._enqueue_requests(requests, queue.put if is_streaming else _buffer_updates(queue.put), is_streaming)
            while num_unfinished:
                with contextlib.suppress(Empty):
                    for update in queue.get(timeout=_POLL_SECONDS):
                        num_unfinished -= update.finish_reason is not None
                        yield update
        finally:
            self.abort_requests(request.request_id for request in requests)

    def _enqueue_requests(
        self, requests: Sequence[EngineRequest], callback: UpdateCallback, is_streaming: bool
    ) -> None:
        if os.getpid() != self._thread.pid:
            raise LowbitError(
                "This model was loaded before the process forked, and its threads stayed in the parent. "
                "Start processes with multiprocessing's 'spawn' method, and load the model in each."
            )
        with self._thread.close_lock:
            if self._thread.is_closed:
                raise LowbitError(CLOSED_MESSAGE)
            self._thread.commands.put(partial(self._thread.add_requests, requests, callback, is_streaming))


def _buffer_updates(callback: UpdateCallback) -> UpdateCallback:
    """Return a callback that forwards its updates only when a sequence has finished."""
    buffer: list[Update] = []

    def add_updates(updates: list[Update]) -> None:
        buffer.extend(updates)
        if any(update.finish_reason for update in updates):
            callback(buffer.copy())
            buffer.clear()

    return add_updates


class _EngineThread(threading.Thread):
    def __init__(self, engine: EngineCore, get_failure: Callable[[], str | None]) -> None:
        super().__init__(name="lowbit-engine", daemon=True)
        self.engine, self._get_failure = engine, get_failure
        self.pid = os.getpid()
        self.commands: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self.close_lock = threading.RLock()  # so that no request is queued behind the last command
        self.is_closed = False
        self.command_start_time: float | None = None
        self._subscriptions: dict[str, _Subscription] = {}  # by request id

    def shut_down(self) -> None:
        if os.getpid() != self.pid:  # A forked child has no such thread, and may have inherited a locked lock.
            return
        with self.close_lock:
            self.is_closed = True
            self.commands.put(None)
        if threading.current_thread() is not self:  # Garbage is collected on any thread.
            self.join()

    def add_requests(self, requests: Sequence[EngineRequest], callback: UpdateCallback, is_streaming: bool) -> None:
        for request in requests:
            self._subscriptions[request.request_id] = _Subscription(callback, set(range(request.params.n)))
            try:
                self.engine.add_request(request, is_streaming=is_streaming)
            except Exception as error:
                self._handle_exception([request.request_id], error)

    def abort_requests(self, request_ids: Iterable[str]) -> None:
        for request_id in request_ids:
            if self._subscriptions.pop(request_id, None):
                self.engine.abort_request(request_id)

    @override
    def run(self) -> None:
        while command := self._get_next_command():
            self.command_start_time = time.monotonic()
            try:
                command()
            except BaseException as error:  # The engine fails single requests itself, so this concerns the batch.
                self._handle_exception(list(self._subscriptions), error)
            self.command_start_time = None
            del command  # or an idle thread would keep the last request's images
        self._fail_requests(list(self._subscriptions), CLOSED_MESSAGE)

    def _get_next_command(self) -> Callable[[], None] | None:
        return self._run_step if self._subscriptions and self.commands.empty() else self.commands.get()

    def _run_step(self) -> None:
        self._deliver_updates(self.engine.run_step())

    def _handle_exception(self, request_ids: Sequence[str], error: BaseException) -> None:
        if cause := self._get_failure():
            self._fail_requests(request_ids, cause)
            return
        logger.error("The engine failed, which ends %d request(s).", len(request_ids), exc_info=error)
        self._fail_requests(request_ids, f"The engine failed with {type(error).__name__}. The log has the cause.")

    def _fail_requests(self, request_ids: Sequence[str], error: str) -> None:
        updates: list[Update] = []
        for request_id in request_ids:
            self.engine.abort_request(request_id)
            indices = sorted(self._subscriptions[request_id].unfinished_indices)
            updates += [Update(request_id, index, finish_reason="error", error=error) for index in indices]
        self._deliver_updates(updates)

    def _deliver_updates(self, updates: list[Update]) -> None:
        updates_by_callback: dict[UpdateCallback, list[Update]] = {}
        for update in updates:
            callback, unfinished_indices = self._subscriptions[update.request_id]
            updates_by_callback.setdefault(callback, []).append(update)
            if update.finish_reason:
                unfinished_indices.remove(update.index)
                if not unfinished_indices:
                    del self._subscriptions[update.request_id]
        for callback, callback_updates in updates_by_callback.items():
            try:
                callback(callback_updates)
            except Exception:
                logger.exception("Updates could not be delivered, so their requests are canceled.")
                self.abort_requests(update.request_id for update in callback_updates)
