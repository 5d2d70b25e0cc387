"""Conversion of exceptions to HTTP responses, in the error format of each API."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from lowbit.api.multimodal_inputs import MultimodalBudgetError
from lowbit.core.errors import LowbitError

_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
_ANTHROPIC_ERROR_TYPES = _ERROR_TYPES | {500: "api_error", 503: "overloaded_error"}
STATUS_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}

# ASCII only: lone surrogates cannot be encoded, and some clients take U+2028 for the end of an event's line.
to_json = json.JSONEncoder(separators=(",", ":")).encode


class HttpError(LowbitError):
    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    def to_openai_body(self) -> dict[str, Any]:
        error_type = _ERROR_TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return {"error": {"message": str(self), "type": error_type, "param": self.param, "code": self.code}}

    def to_anthropic_body(self) -> dict[str, Any]:
        error_type = _ANTHROPIC_ERROR_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": error_type, "message": str(self)}}


def is_anthropic(request: Request) -> bool:
    return request.scope["path"].startswith("/v1/messages") or "anthropic-version" in request.headers


def make_json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(content), status, headers, "application/json")


async def make_error_response(request: Request, error: Exception) -> Response:
    http_error = _convert_to_http_error(request, error)
    headers = error.headers if isinstance(error, HTTPException) else STATUS_HEADERS.get(http_error.status)
    body = http_error.to_anthropic_body() if is_anthropic(request) else http_error.to_openai_body()
    return make_json_response(body, http_error.status, headers)


def _convert_to_http_error(request: Request, error: Exception) -> HttpError:
    if isinstance(error, HttpError):
        return error
    if isinstance(error, LowbitError):
        return HttpError(429 if isinstance(error, MultimodalBudgetError) else 400, str(error))
    if isinstance(error, HTTPException):
        return HttpError(error.status_code, f"{request.method} {request.scope['path']:.100}: {error.detail}")
    if isinstance(error, RequestValidationError):
        return _make_invalid_body_error(error.errors()[0])
    return HttpError(500, "The server failed on this request. Its log has the cause.")


def _make_invalid_body_error(detail: Mapping[str, Any]) -> HttpError:
    if detail["type"] == "json_invalid":
        return HttpError(400, f"The body is not valid JSON: {detail['ctx']['error']}, at {detail['loc'][1]}.")
    param = ".".join(map(str, detail["loc"][1:]))[:100]
    if param:
        return HttpError(400, f"{param}: {detail['msg']:.300}.", param=param)
    return HttpError(400, "The body must be a JSON object, sent with the header `Content-Type: application/json`.")
