"""The event loop's interface to the engine: admission, and the delivery of each step's updates to their clients."""

from __future__ import annotations

import asyncio
import logging
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager

from lowbit.api.client import EngineClient
from lowbit.engine.messages import EngineRequest, Update
from lowbit.server.budget import RequestQuota
from lowbit.server.errors import HttpError
from lowbit.server.metrics import Metrics, RequestTiming

logger = logging.getLogger("lowbit")

MAX_QUEUED_SEQUENCES = 2048
"""Running and waiting, over all clients."""
RESERVED_SEQUENCES = 512
"""Beyond `MAX_QUEUED_SEQUENCES`, for requests of one sequence, so that a few large ones cannot fill the queue."""
MAX_STEP_SECONDS = 120
MAX_UNREAD_SECONDS = 60
MAX_UNREAD_UPDATES = 1 << 16
"""A streaming client that falls this far behind is dropped."""

# Each write to a socket takes a core from the kernels, so with more clients, updates are buffered for longer.
_DELAY_SECONDS_PER_JOB = 0.005
_MAX_DELAY_SECONDS = 0.1

_UPDATE_BYTES = 320
_TOKEN_BYTES = 48
_MAX_MERGED_TOKENS = 256


def estimate_logprobs_bytes(entry_count: int) -> int:
    """Return the memory of one position's log probabilities."""
    return 256 + 16 * entry_count


class Job:
    """Buffers the updates of one HTTP request, so that a client that reads slowly blocks no other."""

    def __init__(self, num_sequences: int, quota: RequestQuota, *, is_streaming: bool) -> None:
        self.requests: Sequence[EngineRequest] = ()
        self.timing = RequestTiming(time.monotonic())
        self.is_streaming = is_streaming
        self._num_unfinished = num_sequences
        self._updates: list[Update] = []
        self._quota = quota
        self._unread_bytes = 0
        # A single sequence keeps one update for each step, from which the Responses API counts thinking tokens.
        self._merges_updates = num_sequences > 1 and not is_streaming
        self._last_updates: dict[tuple[str, int], Update] = {}
        self._unread_since = 0.0
        self._error: HttpError | None = None
        self._ready_event = asyncio.Event()
        self._task = asyncio.current_task()

    def add_update(self, update: Update, now: float) -> None:
        if not self._updates:
            self._unread_since = now
        try:
            self._buffer_update(update)
        except HttpError as error:
            self.fail(error)
            return
        self._num_unfinished -= update.finish_reason is not None
        if update.error:
            self.fail(HttpError(400 if update.is_invalid_request else 500, update.error))
        elif self.is_streaming or not self._num_unfinished:
            self._ready_event.set()

    def _buffer_update(self, update: Update) -> None:
        previous = self._last_updates.get((update.request_id, update.index))
        is_merged = previous and not update.finish_reason and len(previous.token_ids) < _MAX_MERGED_TOKENS
        byte_count = (0 if is_merged else _UPDATE_BYTES) + _TOKEN_BYTES * len(update.token_ids) + len(update.text)
        if update.logprobs:
            byte_count += sum(estimate_logprobs_bytes(len(entries)) for entries in update.logprobs)
        self._quota.charge_bytes(byte_count)
        self._unread_bytes += byte_count
        if previous and is_merged:
            previous.text += update.text
            previous.token_ids += update.token_ids
            if previous.logprobs is not None:
                previous.logprobs += update.logprobs or ()
            return
        self._updates.append(update)
        if self._merges_updates:
            self._last_updates[update.request_id, update.index] = update

    def fail(self, error: HttpError) -> None:
        self._error = self._error or error
        self._ready_event.set()

    def release(self) -> None:
        """Break the reference cycles through the task and the error, which would keep the request's images alive."""
        self._task = self._error = None

    def drop_if_unread(self, now: float) -> None:
        is_late = len(self._updates) > MAX_UNREAD_UPDATES or now - self._unread_since > MAX_UNREAD_SECONDS
        if self.is_streaming and self._updates and is_late and self._task:
            logger.warning("A client has stopped reading its response, so it is dropped.")
            self._updates = []
            self._task.cancel()

    async def iter_batches(self) -> AsyncIterator[list[Update]]:
        """Yield the updates since the last batch. A non-streaming job has one batch, at its end."""
        while self._num_unfinished or self._updates:
            await self._ready_event.wait()
            self._ready_event.clear()
            if self._error:
                raise self._error
            updates, self._updates = self._updates, []
            batch_bytes, self._unread_bytes = self._unread_bytes, 0
            yield updates
            if self.is_streaming:
                self._quota.refund_bytes(batch_bytes)


class Dispatcher:
    """All methods but `_enqueue_updates` run on the event loop."""

    def __init__(self, client: EngineClient, metrics: Metrics) -> None:
        self._client = client
        self._metrics = metrics
        self._loop: asyncio.AbstractEventLoop
        self._admitted_jobs: set[Job] = set()
        self._jobs: dict[str, Job] = {}  # by request id
        self._pending_prompt_lengths: dict[str, int] = {}  # of the requests that have had no update, by id
        self._update_queue: deque[tuple[float, list[Update]]] = deque()
        self._next_delivery: asyncio.TimerHandle | None = None
        self._num_queued = 0

    @contextmanager
    def admit(self, num_sequences: int, quota: RequestQuota, *, is_streaming: bool) -> Iterator[Job]:
        """Reserve capacity in the queue. On exit, abort whatever the job has not finished."""
        self.check_health()
        limit = MAX_QUEUED_SEQUENCES + (RESERVED_SEQUENCES if num_sequences == 1 else 0)
        if self._num_queued + num_sequences > limit:
            raise HttpError(429, f"{self._num_queued} sequences are queued, and the limit is {limit}. Retry later.")
        job = Job(num_sequences, quota, is_streaming=is_streaming)
        self._num_queued += num_sequences
        self._admitted_jobs.add(job)
        try:
            yield job
        finally:
            self._num_queued -= num_sequences
            self._admitted_jobs.remove(job)
            request_ids = [request.request_id for request in job.requests]
            for request_id in request_ids:
                del self._jobs[request_id]
                self._pending_prompt_lengths.pop(request_id, None)
            self._client.abort_requests(request_ids)
            job.release()

    def start(self, job: Job, requests: Sequence[EngineRequest]) -> None:
        self.check_health()
        self._loop = asyncio.get_running_loop()
        job.requests = requests
        for request in requests:
            self._jobs[request.request_id] = job
            self._pending_prompt_lengths[request.request_id] = len(request.prompt_token_ids)
        self._client.add_requests(requests, self._enqueue_updates, is_streaming=job.is_streaming)

    def check_health(self) -> None:
        if not self._client.is_alive:
            raise HttpError(503, "The engine has stopped. Restart the server; its log has the cause.")
        seconds = self._client.get_stats().stalled_seconds
        if seconds > MAX_STEP_SECONDS:
            raise HttpError(
                503,
                f"The engine has made no progress for {seconds:.0f} seconds. Restart the server, with a lower "
                "--max-num-batched-tokens if the model is just slow.",
            )

    def drop_idle_readers(self) -> None:
        now = time.monotonic()
        for job in self._admitted_jobs:
            job.drop_if_unread(now)

    def fail_all(self, error: HttpError) -> None:
        for job in self._admitted_jobs:
            job.fail(error)

    def _enqueue_updates(self, updates: list[Update]) -> None:
        """Queue a step's updates, on the engine's thread. A first or last token is delivered without delay."""
        self._update_queue.append((time.monotonic(), updates))
        if not self._next_delivery or any(map(self._is_first_or_last, updates)):
            self._loop.call_soon_threadsafe(self._deliver_updates)

    def _is_first_or_last(self, update: Update) -> bool:
        return update.finish_reason is not None or update.request_id in self._pending_prompt_lengths

    def _deliver_updates(self) -> None:
        # Cleared before the queue is read, so that a concurrent update is either read or schedules a delivery.
        pending, self._next_delivery = self._next_delivery, None
        if pending:
            pending.cancel()
        if not self._update_queue:
            return
        for _ in range(len(self._update_queue)):
            now, updates = self._update_queue.popleft()
            for update in updates:
                self._deliver_update(update, now)
        delay = min(_DELAY_SECONDS_PER_JOB * len(self._admitted_jobs), _MAX_DELAY_SECONDS)
        self._next_delivery = self._loop.call_later(delay, self._deliver_updates)

    def _deliver_update(self, update: Update, now: float) -> None:
        job = self._jobs.get(update.request_id)
        if job is None:
            return
        num_prompt_tokens = self._pending_prompt_lengths.pop(update.request_id, None)
        if num_prompt_tokens is not None and not update.error:
            self._metrics.record_first_update(num_prompt_tokens, job.timing, now)
        self._metrics.record_update(update, job.timing, now)
        job.add_update(update, now)
