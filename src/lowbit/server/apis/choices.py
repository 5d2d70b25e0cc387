"""The response format that OpenAI's two completion routes share: choices, usage and token strings.

A non-streaming response is built from each choice's merged updates, so that it cannot differ from a stream.
"""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import ClassVar

from pydantic import BaseModel, Field

from lowbit.api.outputs import decode_logprobs
from lowbit.core.quota import get_quota
from lowbit.engine.logprobs import Logprob, Logprobs
from lowbit.engine.messages import EngineRequest, Update
from lowbit.server.apis.schemas import (
    MAX_N,
    CheckedModel,
    FormatType,
    GenerationBody,
    Json,
    convert_response_format,
    drop_none_values,
)
from lowbit.server.dispatcher import estimate_logprobs_bytes
from lowbit.server.encoding import iter_json, map_lazily
from lowbit.server.errors import HttpError, to_json
from lowbit.text.tokenizer import Tokenizer

MAX_PROMPT_LOGPROBS = 1 << 21
"""Of one request, counting each position's alternatives."""

_TEXT_SENTINEL = "\0\0text\0\0"


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class NamedSchema(BaseModel):
    schema_: Json = Field(alias="schema")


class ResponseFormat(CheckedModel):
    type: FormatType
    json_schema: NamedSchema | None = None
    schema_: Json | None = Field(None, alias="schema")
    """The location that llama.cpp's clients use."""


class ChoicesBody(GenerationBody):
    n: int | None = Field(None, ge=1, le=MAX_N)
    prompt_logprobs: int | None = None
    response_format: ResponseFormat | None = None
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None

    @property
    def num_sequences(self) -> int:
        return self.n or 1

    def get_sampling_keywords(self) -> Json:
        response_format = self.response_format
        constraint = (
            convert_response_format(response_format.type, (response_format.json_schema or response_format).schema_)
            if response_format
            else None
        )
        route_params = drop_none_values({"n": self.n, "prompt_logprobs": self.prompt_logprobs})
        return super().get_sampling_keywords() | route_params | self.merge_response_format(constraint)

    def check_fields(self) -> None:
        super().check_fields()
        if self.stream and self.prompt_logprobs is not None:
            raise HttpError(400, "prompt_logprobs cannot be streamed. Leave out stream.", param="prompt_logprobs")


class ChoicesResponseBuilder(ABC):
    id_prefix: ClassVar[str]
    response_object: ClassVar[str]
    chunk_object: ClassVar[str]
    has_one_prompt: ClassVar[bool] = False
    """Whether a non-streaming response has the prompt's fields at the top level, as in vLLM, or in each choice."""

    def __init__(
        self, body: ChoicesBody, model: str, requests: Sequence[EngineRequest], tokenizer: Tokenizer | None
    ) -> None:
        params = requests[0].params
        self.requests = requests
        self.is_slow = params.logprobs is not None
        self._options = body
        self._params = params
        self._tokenizer = tokenizer
        self._usage_options = body.stream_options or StreamOptions()
        self._requests_by_id = {request.request_id: request for request in requests}
        self._first_index = {request.request_id: index * params.n for index, request in enumerate(requests)}
        self._started_indices: set[int] = set()
        self._cached_tokens: dict[str, int] = {}
        self._prompt_tokens = sum(len(request.prompt_token_ids) for request in requests)
        self._completion_tokens = 0
        self._envelope = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object if body.stream else self.response_object,
            "created": int(time.time()),
            "model": model,
        }
        self._templates: dict[tuple[int, str], list[str]] = {}
        self._uses_templates = not (self.is_slow or body.return_token_ids or self._usage_options.continuous_usage_stats)
        if params.prompt_logprobs is not None:
            count = self._prompt_tokens * params.n * (params.prompt_logprobs + 1)
            if count > MAX_PROMPT_LOGPROBS:
                message = f"The request has {count} prompt logprobs, and the limit is {MAX_PROMPT_LOGPROBS}."
                raise HttpError(400, f"{message} Request fewer.")
            get_quota().charge_bytes(self._prompt_tokens * estimate_logprobs_bytes(params.prompt_logprobs + 1))

    @abstractmethod
    def build_content(self, update: Update, index: int, *, is_first: bool) -> Json:
        """Return the route-specific fields of a choice."""

    @abstractmethod
    def find_text_delta(self, choice: Json) -> tuple[Json, str] | None:
        """Return the object and the key of a choice's text, if the choice adds nothing else."""

    def build_response(self, updates: list[Update]) -> Json:
        by_choice: dict[int, list[Update]] = {}
        for update in updates:
            by_choice.setdefault(self._get_choice_index(update), []).append(update)
            self._count_usage(update)
        choices = (self._build_choice(_merge_updates(by_choice[index])) for index in sorted(by_choice))
        prompt_fields = self._get_prompt_fields(by_choice[0][0], is_first=True) if self.has_one_prompt else {}
        return {**self._envelope, "choices": choices, "usage": self._get_usage(), **prompt_fields}

    def iter_events(self, updates: list[Update]) -> Iterator[str]:
        for update in updates:
            self._count_usage(update)
            choice = self._build_choice(update)
            if self._uses_templates and not update.finish_reason and (location := self.find_text_delta(choice)):
                yield self._fill_template(choice, *location)
            else:
                yield from self._iter_event(choice)

    def format_final_events(self, error: HttpError | None) -> str:
        last = ""
        if error:
            last = _format_event(error.to_openai_body())
        elif self._usage_options.include_usage:
            last = _format_event({**self._envelope, "choices": [], "usage": self._get_usage()})
        return last + "data: [DONE]\n\n"

    def _fill_template(self, choice: Json, container: Json, key: str) -> str:
        """Format an event from a cached template. Most events differ only in their text, `container[key]`."""
        text = container[key]
        template_key = (choice["index"], key)
        if template_key not in self._templates:
            container[key] = _TEXT_SENTINEL
            self._templates[template_key] = "".join(self._iter_event(choice)).rsplit(to_json(_TEXT_SENTINEL), 1)
        return to_json(text).join(self._templates[template_key])

    def _iter_event(self, choice: Json) -> Iterator[str]:
        chunk = {**self._envelope, "choices": [choice]}
        if self._usage_options.include_usage:
            chunk["usage"] = self._get_usage() if self._usage_options.continuous_usage_stats else None
        yield "data: "
        yield from iter_json(chunk)
        yield "\n\n"

    def _get_choice_index(self, update: Update) -> int:
        return self._first_index[update.request_id] + update.index

    def _build_choice(self, update: Update) -> Json:
        index = self._get_choice_index(update)
        is_first = index not in self._started_indices
        self._started_indices.add(index)
        finish_fields = {"finish_reason": update.finish_reason, "stop_reason": update.stop_reason}
        choice = {"index": index, **finish_fields, **self.build_content(update, index, is_first=is_first)}
        if self._options.return_token_ids:
            choice["token_ids"] = update.token_ids
        if self._options.stream or not self.has_one_prompt:
            choice |= self._get_prompt_fields(update, is_first=is_first)
        return choice

    def _get_prompt_fields(self, update: Update, *, is_first: bool) -> Json:
        fields: Json = {}
        if self._options.return_token_ids:
            prompt_token_ids = self._requests_by_id[update.request_id].prompt_token_ids
            fields["prompt_token_ids"] = prompt_token_ids if is_first else None
        if self._options.prompt_logprobs is not None:
            fields["prompt_logprobs"] = map_lazily(self._format_prompt_logprobs, update.prompt_logprobs or ())
        return fields

    def _format_prompt_logprobs(self, entries: Logprobs | None) -> dict[int, Json] | None:
        if entries is None:
            return None
        tokenizer = self._tokenizer if self._params.detokenize else None
        return {token: asdict(entry) for token, entry in decode_logprobs(entries, tokenizer).items()}

    def _count_usage(self, update: Update) -> None:
        self._completion_tokens += len(update.token_ids)
        self._cached_tokens[update.request_id] = update.num_cached_tokens

    def _get_usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached_tokens.values())},
        }

    def _format_token(self, token: int) -> str:
        """Return a token's text. The bytes of an incomplete character are written as `\\xNN`."""
        if self._tokenizer is None or self._options.return_tokens_as_token_ids:
            return f"token_id:{token}"
        return self._tokenizer.token_bytes(token).decode(errors="backslashreplace")


def sort_by_rank(entries: Logprobs) -> list[tuple[int, Logprob]]:
    return sorted(entries.items(), key=lambda item: item[1].rank)


def _merge_updates(updates: list[Update]) -> Update:
    return replace(
        updates[-1],
        text="".join(update.text for update in updates),
        token_ids=[token for update in updates for token in update.token_ids],
        logprobs=[entries for update in updates for entries in update.logprobs or ()],
        prompt_logprobs=updates[0].prompt_logprobs,
    )


def _format_event(data: Json) -> str:
    return f"data: {to_json(data)}\n\n"
