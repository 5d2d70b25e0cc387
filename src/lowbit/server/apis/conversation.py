"""The path from a conversation to its parsed output. Each chat API converts to and from these types."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from pydantic import BaseModel

from lowbit.api.llm import LLM
from lowbit.core.errors import LowbitError
from lowbit.core.quota import get_quota
from lowbit.engine.messages import EngineRequest, ThinkingBudget, Update
from lowbit.engine.sampling_params import copy_structured_outputs
from lowbit.server.apis.fields import make_unsupported_error
from lowbit.server.apis.schemas import GenerationBody, Json, drop_none_values
from lowbit.server.errors import HttpError
from lowbit.text.parsers.syntax import CallStart, OutputDelta, OutputParser, OutputSyntax, Reasoning
from lowbit.text.tokenizer import Tokenizer

MAX_TOOLS = 512
MAX_NESTING = 100

_RESERVED_VARIABLES = {"chat_template", "messages", "self", "tokenize", "tools"}
_PROMPT_TAIL_LENGTH = 256  # characters; enough to see whether the template has opened or closed the thinking


@dataclass(frozen=True, kw_only=True)
class Conversation:
    """Messages, tools and `tool_choice` are in the format of OpenAI's chat API, which templates read."""

    messages: list[Json]
    tools: list[Json] = field(default_factory=list)
    tool_choice: str | Json | None = None
    parallel_calls: bool = True
    thinking: bool | None = None
    """None leaves it to the template."""
    effort: str | None = None
    thinking_budget: int | None = None
    show_thinking: bool = True
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False


class TextPart(BaseModel):
    text: str

    def to_content_part(self) -> Json:
        return {"type": "text", "text": self.text}


class ConversationBody(GenerationBody, ABC):
    chat_template_kwargs: Json | None = None
    mm_processor_kwargs: Json | None = None

    def check_fields(self) -> None:
        super().check_fields()
        if reserved := _RESERVED_VARIABLES.intersection(self.chat_template_kwargs or ()):
            raise make_unsupported_error(f"chat_template_kwargs.{min(reserved)}")

    @abstractmethod
    def to_conversation(self) -> Conversation: ...


class OutputReader:
    """Parses the updates of one sequence."""

    def __init__(self, parser: OutputParser, show_thinking: bool) -> None:
        self._parser = parser
        self._show_thinking = show_thinking
        self.has_tool_calls = False

    def parse_update(self, update: Update) -> list[OutputDelta]:
        pieces = self._parser.push(update.text)
        if update.finish_reason:
            pieces = [*pieces, *self._parser.finish()]
        self.has_tool_calls = self.has_tool_calls or any(isinstance(piece, CallStart) for piece in pieces)
        return pieces if self._show_thinking else [piece for piece in pieces if not isinstance(piece, Reasoning)]


@dataclass(frozen=True)
class ServedModel:
    """A model and its output syntax. The methods tokenize, so they must not run on the event loop."""

    llm: LLM
    tokenizer: Tokenizer | None
    syntax: OutputSyntax
    cache_namespace: bytes = field(default=b"", repr=False)
    """The API key of the request. Requests with different keys share no cached prefix."""

    @classmethod
    def from_llm(cls, llm: LLM, tool_call_parser: str | None, reasoning_parser: str | None) -> ServedModel:
        try:
            tokenizer = llm.get_tokenizer()
        except LowbitError:  # token ids can still be served
            tokenizer = None
        return cls(llm, tokenizer, OutputSyntax.detect(tokenizer, tool_call_parser, reasoning_parser))

    def make_requests(self, prompts: Iterable[Json], sampling: Json, cache_salt: str | None) -> list[EngineRequest]:
        """Return the engine's requests. `sampling` has the keywords of `SamplingParams` that override the defaults."""
        defaults = self.llm.get_default_sampling_params()
        params = get_quota().run_work("text", 0, partial(defaults.with_overrides, **sampling))
        salted_prompts = (prompt | {"cache_salt": cache_salt} for prompt in prompts)
        return self.llm.make_requests(salted_prompts, params, cache_namespace=self.cache_namespace)

    def iter_token_ids(self, body: ConversationBody) -> Iterator[list[int]]:
        """Yield consecutive runs of the prompt's ids, which may exceed the context."""
        _, options = get_quota().run_work("text", 0, partial(self._read_conversation, body))
        text, media, _ = self.llm.render_chat(**options)
        return self.llm.iter_token_ids(text, media, add_special_tokens=False)

    def _read_conversation(self, body: ConversationBody) -> tuple[Conversation, Json]:
        """Return the conversation, and the keywords of `LLM.render_chat` for it."""
        conversation = body.to_conversation()
        _check_tools(conversation.tools)
        thinking = conversation.thinking
        if thinking is None and conversation.effort:
            thinking = conversation.effort != "none"
        # Templates differ in which of these they read.
        variables = drop_none_values(
            {"enable_thinking": thinking, "thinking": thinking, "reasoning_effort": conversation.effort}
        )
        return conversation, {
            "messages": [_normalize_message(message) for message in conversation.messages],
            "tools": conversation.tools or None,
            "add_generation_prompt": conversation.add_generation_prompt,
            "continue_final_message": conversation.continue_final_message,
            "chat_template_kwargs": variables | (body.chat_template_kwargs or {}),
            "mm_processor_kwargs": body.mm_processor_kwargs,
        }

    def prepare_chat(self, body: ConversationBody) -> tuple[EngineRequest, Sequence[OutputReader]]:
        """Return the engine's request, and a reader for each of its sequences."""
        quota = get_quota()
        conversation, options = quota.run_work("text", 0, partial(self._read_conversation, body))
        prompt = self.llm.chat_prompt(**options)
        prompt_tail = prompt["prompt"][-_PROMPT_TAIL_LENGTH:]
        reasoning_end = self.syntax.get_reasoning_end(prompt_tail)

        sampling: Json = body.get_sampling_keywords() | {"keep_special_tokens": self.syntax.markers}
        if constraint := self._select_constraint(conversation, sampling.get("structured_outputs")):
            sampling |= {"structured_outputs": constraint, "grammar_after": reasoning_end}
        [request] = self.make_requests([prompt], sampling, body.cache_salt)
        markers = self.syntax.thinking
        if conversation.thinking_budget is not None and markers:
            is_open = reasoning_end is not None
            budget = ThinkingBudget(conversation.thinking_budget, markers.start, markers.end, is_open)
            request = replace(request, thinking_budget=budget)

        make_parser = partial(
            self.syntax.make_parser,
            conversation.tools,
            conversation.tool_choice,
            prompt_tail,
            parallel=conversation.parallel_calls,
        )
        parsers = [quota.run_work("text", 0, make_parser) for _ in range(request.params.n)]
        return request, [OutputReader(parser, conversation.show_thinking) for parser in parsers]

    def _select_constraint(self, conversation: Conversation, requested: Json | None) -> Json | None:
        """Return the `structured_outputs` that combine the tools' constraints with the `requested` format."""
        tools, tool_choice = conversation.tools, conversation.tool_choice
        parallel = conversation.parallel_calls
        form, value = copy_structured_outputs(requested).form if requested else (None, None)
        schema = _get_json_schema(form, value) if tools else None
        constraint = self.syntax.build_constraint(tools, tool_choice, parallel=parallel, or_json=schema)
        if constraint and form and schema is None:
            message = f"structured_outputs.{form} conflicts with a tool_choice that requires a call. Remove one."
            raise HttpError(400, message, param="structured_outputs")
        return constraint or requested or self.syntax.build_strict_constraint(tools, tool_choice, parallel=parallel)


def _normalize_message(message: Json) -> Json:
    if message.get("role") == "developer":  # OpenAI's newer name for the role, which most templates would drop
        message = message | {"role": "system"}
    if message.get("content") is None and not message.get("tool_calls"):  # most templates fail without content
        message = message | {"content": ""}
    return message


def make_function_tool(name: str, description: str | None, parameters: Json | None, strict: bool | None) -> Json:
    function = {"name": name, "description": description or "", "parameters": parameters or {}}
    return {"type": "function", "function": function | drop_none_values({"strict": strict or None})}


def make_named_tool_choice(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def make_tool_call(call_id: str, name: str, arguments: str | Json) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def make_image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def _get_json_schema(form: str | None, value: Any) -> Json | None:
    """Return the parsed schema for the field `form` of `structured_outputs`, or None if it does not specify JSON."""
    if form == "json_object":
        return {"type": "object"}
    if form != "json":
        return None
    try:
        schema = json.loads(value.removeprefix("\ufeff")) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise HttpError(400, f"structured_outputs.json is not valid JSON: {error}.") from error
    if not isinstance(schema, dict):
        raise HttpError(400, f"structured_outputs.json must be a JSON object, not {schema!r:.60}.")
    return schema


def _check_tools(tools: list[Json]) -> None:
    if len(tools) > MAX_TOOLS:
        raise HttpError(400, f"There are {len(tools)} tools, and the limit is {MAX_TOOLS}. Give fewer.", param="tools")
    level: list[Any] = tools
    for _ in range(MAX_NESTING):
        containers = (value.values() if isinstance(value, dict) else value for value in level)
        level = [value for values in containers for value in values if isinstance(value, dict | list)]
        if not level:
            return
    raise HttpError(400, f"A tool is nested more than {MAX_NESTING} levels deep. Flatten it.", param="tools")
