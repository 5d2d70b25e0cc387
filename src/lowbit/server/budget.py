"""One memory budget for all requests, and the threads that prepare them."""

from __future__ import annotations

import asyncio
import contextvars
import ctypes
import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, get_args

from lowbit.core.quota import Quota, WorkKind, current_quota
from lowbit.server.errors import HttpError

MAX_BUDGET_BYTES = 768 << 20
"""Bodies, token ids, images, workspaces and unsent results of all requests."""
SMALL_BYTES = 1 << 20
RESERVES = {SMALL_BYTES: 32 << 20, 128 << 10: 32 << 20}
"""A request that holds at most the key may exceed `MAX_BUDGET_BYTES` by the value, so large ones cannot starve it."""
LARGE_WORKSPACE_BYTES = 64 << 20
MAX_DOWNLOADS = 32
SMALL_JOB_THREADS = min(max((os.cpu_count() or 1) // 2, 1), 4)
"""For each kind of work. Large jobs have one thread."""

_MAX_REQUEST_THREADS = 4096  # more than the queue admits, so that no request waits for a thread

_on_worker = contextvars.ContextVar("on_worker", default=False)


def _count_threads(kind: WorkKind, is_large: bool) -> int:
    if kind == "download":
        return MAX_DOWNLOADS
    return 1 if is_large or kind == "video" else SMALL_JOB_THREADS


class Budget:
    """Thread-safe.

    Each request has a dedicated thread, which mostly waits. Its expensive work runs on a few workers for each kind
    and size class. That bounds the workspaces alive at once, the threads that compete with the engine for the GIL, and
    the malloc arenas that retain freed workspaces.
    """

    def __init__(self) -> None:
        self.used_bytes = 0
        self.peak_bytes = 0
        """The maximum of `used_bytes` since the heap was last trimmed."""
        self.lock = threading.Lock()
        self.request_threads = ThreadPoolExecutor(_MAX_REQUEST_THREADS, "lowbit-request")
        self.encoders = {is_large: ThreadPoolExecutor(1, "lowbit-encoder") for is_large in (False, True)}
        self.workers = {
            (kind, is_large): ThreadPoolExecutor(_count_threads(kind, is_large), f"lowbit-{kind}")
            for kind in get_args(WorkKind)
            for is_large in (False, True)
        }

    @property
    def needs_trim(self) -> bool:
        return self.peak_bytes - self.used_bytes > LARGE_WORKSPACE_BYTES

    def trim_heap(self) -> None:
        """Return freed memory to the system. glibc keeps it in each thread's arena, where no other thread reuses it."""
        self.peak_bytes = self.used_bytes
        if sys.platform == "linux" and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
            malloc_trim(0)


class RequestQuota(Quota):
    """One HTTP request's share of a `Budget`. At most one thread at a time works for the request."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._charged_bytes = 0
        self._closed = False
        self._running_call: Future[Any] | None = None

    @property
    def is_large(self) -> bool:
        return self._charged_bytes > SMALL_BYTES

    def check_cancelled(self) -> None:
        if self._closed:
            raise HttpError(499, "The client has disconnected.")

    def charge_bytes(self, byte_count: int) -> None:
        budget = self._budget
        with budget.lock:
            self.check_cancelled()
            total_bytes = self._charged_bytes + byte_count
            limit = MAX_BUDGET_BYTES + sum(extra for max_bytes, extra in RESERVES.items() if total_bytes <= max_bytes)
            if total_bytes > limit:
                raise HttpError(
                    400,
                    f"The request needs more than the server's limit of {limit >> 20} MiB of memory. "
                    "Send fewer or smaller prompts and images, or lower n, max_tokens or logprobs.",
                )
            if byte_count and budget.used_bytes + byte_count > limit:
                raise HttpError(
                    429,
                    f"Requests in progress use {budget.used_bytes >> 20} MiB of the {MAX_BUDGET_BYTES >> 20} MiB "
                    f"limit, and this one needs {byte_count} more bytes. Retry later.",
                )
            self._charged_bytes = total_bytes
            budget.used_bytes += byte_count
            budget.peak_bytes = max(budget.peak_bytes, budget.used_bytes)

    def refund_bytes(self, byte_count: int) -> None:
        with self._budget.lock:
            self._charged_bytes -= byte_count
            self._budget.used_bytes -= byte_count

    @contextmanager
    def temporary_charges(self) -> Iterator[None]:
        initial_bytes = self._charged_bytes
        try:
            yield
        finally:
            self.refund_bytes(self._charged_bytes - initial_bytes)

    def run_work[Result](self, kind: WorkKind, workspace_bytes: int, work: Callable[[], Result]) -> Result:
        def run_with_workspace() -> Result:
            if workspace_bytes > LARGE_WORKSPACE_BYTES and self._budget.needs_trim:
                self._budget.trim_heap()
            self.charge_bytes(workspace_bytes)
            try:
                return work()
            finally:
                self.refund_bytes(workspace_bytes)

        is_trivial = kind == "text" and workspace_bytes <= SMALL_BYTES and not self.is_large
        if is_trivial or _on_worker.get():
            return run_with_workspace()
        context = contextvars.copy_context()
        context.run(_on_worker.set, True)
        is_large = workspace_bytes > LARGE_WORKSPACE_BYTES or (kind == "text" and self.is_large)
        worker = self._budget.workers[kind, is_large]
        return worker.submit(context.run, run_with_workspace).result()

    async def run_in_thread[Result](self, work: Callable[[], Result]) -> Result:
        """Return `work()`, which runs off the event loop with this as its `current_quota`."""
        context = contextvars.copy_context()
        context.run(current_quota.set, self)
        self._running_call = self._budget.request_threads.submit(context.run, work)
        try:
            result: Result = await asyncio.wrap_future(self._running_call)
            return result
        finally:
            if self._running_call and self._running_call.done():  # its result or traceback holds the request's memory
                self._running_call = None

    async def run_encoder(self, encode: Callable[[], str]) -> str:
        """Return `encode()`, a chunk of the response. It never waits for the preparation of a request."""
        return await asyncio.wrap_future(self._budget.encoders[self.is_large].submit(encode))

    def close(self) -> None:
        """Cancel the remaining work, and refund everything once no thread uses the memory."""
        self._closed = True
        call, self._running_call = self._running_call, None
        if call:
            call.add_done_callback(lambda _: self.refund_bytes(self._charged_bytes))
        else:
            self.refund_bytes(self._charged_bytes)
