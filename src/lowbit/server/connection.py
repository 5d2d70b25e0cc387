"""Timeouts and a count limit for HTTP connections. uvicorn has none for headers or for writing."""

import asyncio
import sys
from contextlib import suppress
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

HEADER_TIMEOUT_SECONDS = 30
"""From connecting, or from the end of a response, to the end of the next request's headers."""
WRITE_TIMEOUT_SECONDS = 60
"""For which the write buffer may stay full."""
MAX_CONNECTIONS = 4096

_RESERVED_DESCRIPTORS = 256  # for model files, downloads and a burst of accepted sockets


def raise_descriptor_limit() -> int:
    """Raise the soft limit on open files as far as `MAX_CONNECTIONS` needs. Return the connections that then fit."""
    if sys.platform == "win32":
        return MAX_CONNECTIONS
    import resource

    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = 2 * MAX_CONNECTIONS  # asyncio accepts a whole backlog before any connection can be closed
    if hard_limit != resource.RLIM_INFINITY:
        limit = min(limit, hard_limit)
    if soft_limit == resource.RLIM_INFINITY or soft_limit >= limit:
        limit = max(limit, soft_limit)
    else:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard_limit))
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return min(MAX_CONNECTIONS, max(limit - _RESERVED_DESCRIPTORS, limit // 2))


def make_protocol(max_connections: int) -> type[asyncio.Protocol]:
    """Return the protocol class for one server. Past `max_connections` it closes the longest idle connection."""
    header_timers: dict[H11Protocol, asyncio.TimerHandle] = {}  # of idle connections, oldest first

    class LimitedProtocol(H11Protocol):
        _write_timer: asyncio.TimerHandle | None = None

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._start_header_timer()
            if len(self.connections) > max_connections:
                oldest = next(iter(header_timers))
                header_timers.pop(oldest).cancel()
                oldest.transport.abort()

        def connection_lost(self, exc: Exception | None) -> None:
            self._cancel_header_timer()
            self._cancel_write_timer()
            super().connection_lost(exc)

        def handle_events(self) -> None:
            super().handle_events()
            if self.cycle and not self.cycle.response_complete:
                self._cancel_header_timer()

        def on_response_complete(self) -> None:
            if self in self.connections:
                self._start_header_timer()
            super().on_response_complete()

        def pause_writing(self) -> None:
            super().pause_writing()
            self._write_timer = self.loop.call_later(WRITE_TIMEOUT_SECONDS, self.transport.abort)

        def resume_writing(self) -> None:
            self._cancel_write_timer()
            super().resume_writing()

        def _start_header_timer(self) -> None:
            # `close` would wait forever for a client that does not read.
            self._cancel_header_timer()
            header_timers[self] = self.loop.call_later(HEADER_TIMEOUT_SECONDS, self.transport.abort)

        def _cancel_header_timer(self) -> None:
            if timer := header_timers.pop(self, None):
                timer.cancel()

        def _cancel_write_timer(self) -> None:
            if self._write_timer:
                self._write_timer.cancel()

    return LimitedProtocol
