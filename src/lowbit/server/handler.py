"""The life cycle of a request in any API: admission, tokenization, the response, and cancellation on disconnect."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from functools import partial
from typing import Any, Protocol

from fastapi import Response
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from lowbit.engine.messages import EngineRequest, Update
from lowbit.server.budget import RequestQuota
from lowbit.server.dispatcher import Dispatcher, Job
from lowbit.server.encoding import CHUNK_CHARACTERS, iter_json, read_chunk
from lowbit.server.errors import HttpError

_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class ResponseBuilder(Protocol):
    """Formats the updates of its `requests` as one API's response."""

    requests: Sequence[EngineRequest]
    is_slow: bool
    """Whether `iter_events` may take long or use the tokenizer, and so must stay off the event loop."""

    def build_response(self, updates: list[Update]) -> dict[str, Any]:
        """Return the non-streaming response, as a value for `iter_json`."""

    def iter_events(self, updates: list[Update]) -> Iterator[str]: ...

    def format_final_events(self, error: HttpError | None) -> str: ...


class CancellableResponse(Response):
    """A response that `respond` computes and sends. It is canceled if the client disconnects."""

    def __init__(self, respond: Callable[[Send], Coroutine[Any, Any, None]]) -> None:
        super().__init__()
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response_task = asyncio.create_task(self._respond(send))
        disconnect_task = asyncio.create_task(_cancel_on_disconnect(response_task, receive))
        try:
            await asyncio.wait([response_task])
            if not response_task.cancelled():  # it is canceled if the client disconnected or stopped reading
                response_task.result()
        finally:
            disconnect_task.cancel()
            response_task.cancel()
            del (
                response_task,
                disconnect_task,
            )  # an error's traceback holds this frame, and the cycle would retain the request's memory


async def send_generation(
    dispatcher: Dispatcher,
    quota: RequestQuota,
    prepare: Callable[[], ResponseBuilder],
    num_sequences: int,
    stream: bool,
    send: Send,
) -> None:
    """Admit, run and answer a request. `prepare` tokenizes and validates it, off the event loop."""
    with dispatcher.admit(num_sequences, quota, is_streaming=stream) as job:
        builder = await quota.run_in_thread(prepare)
        dispatcher.start(job, builder.requests)
        if stream:
            events = _iter_events(job, quota, builder)
            await StreamingResponse(events, 200, _STREAM_HEADERS, "text/event-stream").stream_response(send)
        else:
            updates = [update async for batch in job.iter_batches() for update in batch]
            await _send_json(quota, partial(builder.build_response, updates), send)


async def send_computation(dispatcher: Dispatcher, quota: RequestQuota, compute: Callable[[], Any], send: Send) -> None:
    """Admit and answer a request that uses the tokenizer but not the engine."""
    with dispatcher.admit(1, quota, is_streaming=False):
        result = await quota.run_in_thread(compute)
        await _send_json(quota, lambda: result, send)


async def _send_json(quota: RequestQuota, get_value: Callable[[], Any], send: Send) -> None:
    """Send `get_value()`. A response of several chunks has no Content-Length, and is encoded as the client reads."""

    def iter_fragments() -> Iterator[str]:
        yield from iter_json(get_value())

    chunks = _iter_chunks(quota, iter_fragments(), in_thread=True)
    first_chunk = await anext(chunks)
    headers = [(b"content-type", b"application/json")]
    if len(first_chunk) < CHUNK_CHARACTERS:
        headers.append((b"content-length", b"%d" % len(first_chunk)))  # the JSON is ASCII
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": first_chunk.encode(), "more_body": True})
    async for chunk in chunks:
        await send({"type": "http.response.body", "body": chunk.encode(), "more_body": True})
    await send({"type": "http.response.body"})


async def _iter_events(job: Job, quota: RequestQuota, builder: ResponseBuilder) -> AsyncIterator[str]:
    try:
        async for updates in job.iter_batches():
            async for chunk in _iter_chunks(quota, builder.iter_events(updates), in_thread=builder.is_slow):
                yield chunk
    except HttpError as error:  # the status has been sent
        yield builder.format_final_events(error)
    else:
        yield builder.format_final_events(None)


async def _iter_chunks(quota: RequestQuota, fragments: Iterator[str], *, in_thread: bool) -> AsyncIterator[str]:
    while chunk := await quota.run_encoder(partial(read_chunk, fragments)) if in_thread else read_chunk(fragments):
        yield chunk
        if len(chunk) < CHUNK_CHARACTERS:
            return
        await asyncio.sleep(0)  # `send` does not yield to the event loop while the socket accepts data


async def _cancel_on_disconnect(response_task: asyncio.Task[None], receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    response_task.cancel()
