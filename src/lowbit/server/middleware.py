"""The checks on a request before its body is parsed: its Host header, its API key and its size."""

import asyncio
import hmac
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from fastapi import Request
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lowbit.server.body_size import BodyMeter, check_body_bytes
from lowbit.server.budget import Budget, RequestQuota
from lowbit.server.errors import STATUS_HEADERS, HttpError, make_error_response
from lowbit.server.page import PAGE_PATHS

BODY_TIMEOUT_SECONDS = 60
"""Between two chunks of a body. The entire body gets this long, plus a second for each `MIN_BODY_BYTES_PER_SECOND`."""
MIN_BODY_BYTES_PER_SECOND = 16 << 10

_PUBLIC_PATHS = ("/health", *PAGE_PATHS)
_LOOPBACK_HOST = re.compile(r"(localhost|127(\.\d{1,3}){3}|0\.0\.0\.0|\[::1\])(:\d+)?", re.IGNORECASE)


@dataclass
class AccessMiddleware:
    """Sets `quota` and `cache_namespace` in each request's `state`."""

    app: ASGIApp
    api_keys: Sequence[str]
    loopback: bool
    """Refuse other host names, since a web page could point its name at this machine (DNS rebinding)."""
    budget: Budget
    _parse_lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        request = Request(scope)
        try:
            self._check_host(request.headers)
            request.state.cache_namespace = self._authenticate(request)
            check_body_bytes(int(request.headers.get("content-length", 0)))
        except HttpError as error:
            await (await make_error_response(request, error))(scope, receive, send)
            return
        quota = request.state.quota = RequestQuota(self.budget)
        try:
            await self.app(scope, self._limit_body(receive, quota), send)
        finally:
            quota.close()

    def _check_host(self, headers: Headers) -> None:
        host = headers.get("host", "localhost")
        if self.loopback and not _LOOPBACK_HOST.fullmatch(host):
            raise HttpError(
                400,
                f"This server answers to localhost, not to the Host {host!r:.80}. "
                "Start it with --host 0.0.0.0 to serve other names.",
            )

    def _authenticate(self, request: Request) -> bytes:
        """Return the request's API key, or no bytes if the route needs none."""
        if not self.api_keys or request.scope["path"] in _PUBLIC_PATHS:
            return b""
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        candidates = [bearer.strip() if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")]
        pairs = [(text.encode("latin-1"), key.encode()) for text in candidates for key in self.api_keys]
        matches = [key for text, key in pairs if hmac.compare_digest(text, key)]  # every pair, for constant time
        if not matches:
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY` or `x-api-key: KEY`."
            raise HttpError(401, message, code="invalid_api_key")
        return matches[0]

    def _limit_body(self, receive: Receive, quota: RequestQuota) -> Receive:
        """Measure the body as it arrives, since it may declare no length."""
        meter = BodyMeter()
        start_time = time.monotonic()
        is_complete = False

        async def receive_within_limits() -> Message:
            nonlocal is_complete
            if is_complete:
                return await receive()
            lag_seconds = time.monotonic() - start_time - meter.byte_count / MIN_BODY_BYTES_PER_SECOND
            # HTTPException is the one kind of error that FastAPI lets out of reading a body.
            try:
                message = await asyncio.wait_for(receive(), BODY_TIMEOUT_SECONDS - max(lag_seconds, 0))
                quota.charge_bytes(meter.add_chunk(message.get("body", b"")))
            except TimeoutError:
                raise HTTPException(408, "The body timed out. Send it again.", {"Connection": "close"}) from None
            except HttpError as error:
                raise HTTPException(error.status, str(error), STATUS_HEADERS.get(error.status)) from None
            is_complete = not message.get("more_body")
            quota.input_bytes = meter.byte_count
            if is_complete and quota.is_large:
                await self._wait_to_parse()
            return message

        return receive_within_limits

    async def _wait_to_parse(self) -> None:
        """Parsing a large body blocks the event loop, so the next one waits twice as long as this one takes."""
        await self._parse_lock.acquire()
        loop = asyncio.get_running_loop()
        start_time = loop.time()
        # FastAPI parses and validates without yielding, so this callback runs after that.
        loop.call_soon(lambda: loop.call_later(2 * (loop.time() - start_time), self._parse_lock.release))
