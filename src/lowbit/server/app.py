"""The FastAPI application and its routes."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from lowbit.api.llm import LLM
from lowbit.core.errors import LowbitError
from lowbit.core.version import __version__
from lowbit.server.apis.chat import ChatBody, ChatResponseBuilder
from lowbit.server.apis.completions import CompletionBody, CompletionResponseBuilder
from lowbit.server.apis.conversation import ServedModel
from lowbit.server.apis.messages import MessagesBody, MessagesResponseBuilder, count_tokens
from lowbit.server.apis.responses import ResponsesBody, ResponsesResponseBuilder
from lowbit.server.apis.schemas import Body, GenerationBody, Json
from lowbit.server.apis.tokens import DetokenizeBody, TokenizeBody, detokenize, tokenize
from lowbit.server.budget import Budget
from lowbit.server.dispatcher import Dispatcher
from lowbit.server.errors import HttpError, is_anthropic, make_error_response, make_json_response
from lowbit.server.handler import CancellableResponse, ResponseBuilder, send_computation, send_generation
from lowbit.server.metrics import Metrics
from lowbit.server.middleware import AccessMiddleware
from lowbit.server.options import ServerOptions
from lowbit.server.page import add_page

TICK_SECONDS = 1.0
_TICKS_PER_STATUS = 10


def create_app(llm: LLM, options: ServerOptions, *, loopback: bool = True) -> FastAPI:
    """Return the application. Its `state` has the `dispatcher` and the `budget`."""
    metrics = Metrics(llm.client, options.names[0])
    dispatcher = Dispatcher(llm.client, metrics)
    budget = Budget()

    async def run_periodic_tasks() -> None:
        for count in itertools.count(1):
            await asyncio.sleep(TICK_SECONDS)
            dispatcher.drop_idle_readers()
            if budget.needs_trim:
                await asyncio.to_thread(budget.trim_heap)
            if options.log_stats and count % _TICKS_PER_STATUS == 0:
                metrics.log_status()

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        periodic_task = asyncio.create_task(run_periodic_tasks())
        yield
        periodic_task.cancel()

    # FastAPI's documentation pages load scripts from other sites.
    app = FastAPI(title="lowbit", version=__version__, lifespan=lifespan, docs_url=None, redoc_url=None)
    app.state.dispatcher = dispatcher
    app.state.budget = budget
    app.add_middleware(AccessMiddleware, api_keys=options.api_keys, loopback=loopback, budget=budget)
    if options.allowed_origins:  # outside `AccessMiddleware`, since a browser's preflight request has no key
        app.add_middleware(
            CORSMiddleware, allow_origins=options.allowed_origins, allow_methods=["*"], allow_headers=["*"]
        )
    for error_type in (LowbitError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(error_type, make_error_response)

    served_model = ServedModel.from_llm(llm, options.tool_call_parser, options.reasoning_parser)
    _add_model_routes(app, served_model, dispatcher, options)
    _add_model_list_routes(app, llm, options)
    add_page(app)

    @app.get("/health")
    async def health() -> Response:
        dispatcher.check_health()
        return Response()

    @app.get("/version")
    async def show_version() -> Response:
        return make_json_response({"version": app.version})

    @app.get("/metrics")
    async def show_metrics() -> Response:
        return Response(metrics.format_text(), media_type=CONTENT_TYPE_LATEST)

    return app


def _add_model_routes(app: FastAPI, served_model: ServedModel, dispatcher: Dispatcher, options: ServerOptions) -> None:
    def handle_generation[B: GenerationBody](
        request: Request, make_builder: Callable[[ServedModel, B, str], ResponseBuilder], body: B
    ) -> Response:
        name = _resolve_model_name(options, body.model)
        body.check_fields()
        prepare = partial(
            make_builder, replace(served_model, cache_namespace=request.state.cache_namespace), body, name
        )
        quota = request.state.quota
        return CancellableResponse(
            partial(send_generation, dispatcher, quota, prepare, body.num_sequences, bool(body.stream))
        )

    def handle_computation[B: Body](request: Request, compute: Callable[[ServedModel, B], Json], body: B) -> Response:
        _resolve_model_name(options, body.model)
        body.check_fields()
        return CancellableResponse(
            partial(send_computation, dispatcher, request.state.quota, partial(compute, served_model, body))
        )

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request, body: ChatBody) -> Response:
        return handle_generation(request, ChatResponseBuilder, body)

    @app.post("/v1/completions")
    async def completions(request: Request, body: CompletionBody) -> Response:
        return handle_generation(request, CompletionResponseBuilder, body)

    @app.post("/v1/responses")
    async def responses(request: Request, body: ResponsesBody) -> Response:
        return handle_generation(request, ResponsesResponseBuilder, body)

    @app.post("/v1/messages")
    async def messages(request: Request, body: MessagesBody) -> Response:
        return handle_generation(request, MessagesResponseBuilder, body)

    @app.post("/v1/messages/count_tokens")
    async def count_message_tokens(request: Request, body: MessagesBody) -> Response:
        return handle_computation(request, count_tokens, body)

    @app.post("/tokenize")
    async def text_to_tokens(request: Request, body: TokenizeBody) -> Response:
        return handle_computation(request, tokenize, body)

    @app.post("/detokenize")
    async def tokens_to_text(request: Request, body: DetokenizeBody) -> Response:
        return handle_computation(request, detokenize, body)


def _add_model_list_routes(app: FastAPI, llm: LLM, options: ServerOptions) -> None:
    names = options.names
    created = int(time.time())

    def describe_model(request: Request, name: str) -> dict[str, Any]:
        if is_anthropic(request):
            lifecycle_fields = {
                "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(created)),
                "lifecycle": "active",
            }
            return {
                "id": name,
                "type": "model",
                "display_name": name,
                **lifecycle_fields,
                "max_input_tokens": llm.max_model_len,
            }
        limits = {"max_model_len": llm.max_model_len}
        return {"id": name, "object": "model", "created": created, "owned_by": "lowbit", **limits}

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        pagination = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
        return make_json_response(
            {"object": "list", "data": [describe_model(request, name) for name in names], **pagination}
        )

    @app.get("/v1/models/{name:path}")
    async def model(request: Request, name: str) -> Response:
        return make_json_response(describe_model(request, _resolve_model_name(options, name)))


def _resolve_model_name(options: ServerOptions, name: str | None) -> str:
    if name and name not in options.names:
        message = f"The model {name!r:.100} is not served here. Request {' or '.join(map(repr, options.names))}."
        raise HttpError(404, message, param="model", code="model_not_found")
    return name or options.names[0]
