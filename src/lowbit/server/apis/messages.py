"""/v1/messages, Anthropic's API."""

from __future__ import annotations

import json
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from lowbit.server.apis.conversation import (
    Conversation,
    ConversationBody,
    ServedModel,
    TextPart,
    make_function_tool,
    make_image_part,
    make_named_tool_choice,
    make_tool_call,
)
from lowbit.server.apis.events import Block, BlockResponseBuilder
from lowbit.server.apis.fields import make_unsupported_error
from lowbit.server.apis.schemas import (
    CheckedModel,
    Items,
    Json,
    MessageList,
    Stops,
    drop_none_values,
    wrap_string_as_part,
)
from lowbit.server.errors import HttpError

_DELTA_FIELDS = {
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class Text(TextPart):
    type: Literal["text"]


class InlineSource(BaseModel):
    type: Literal["base64"]
    media_type: str
    data: str

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


class UrlSource(BaseModel):
    type: Literal["url"]
    url: str


class Image(BaseModel):
    type: Literal["image"]
    source: InlineSource | UrlSource = Field(discriminator="type")
    transformations: Json | None = None

    def to_content_part(self) -> Json:
        if self.transformations:
            raise make_unsupported_error("transformations", "Use mm_processor_kwargs.")
        return make_image_part(self.source.url)


class Thinking(BaseModel):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUse(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ToolResult(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: (
        Annotated[Items[Annotated[Text | Image, Field(discriminator="type")]], wrap_string_as_part("text")] | None
    ) = None
    is_error: bool | None = None

    def to_message(self) -> Json:
        error_prefix = (
            [{"type": "text", "text": "Error:"}] if self.is_error else []
        )  # templates have no field for an error
        parts = [block.to_content_part() for block in self.content or ()]
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": error_prefix + parts}


class Message(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        Items[Annotated[Text | Image | Thinking | ToolUse | ToolResult, Field(discriminator="type")]],
        wrap_string_as_part("text"),
    ]

    def to_messages(self) -> list[Json]:
        """Return the turn as chat messages. Each tool result is a separate message, before the rest of the turn."""
        results = [block.to_message() for block in self.content if isinstance(block, ToolResult)]
        parts = [block.to_content_part() for block in self.content if isinstance(block, Text | Image)]
        calls = [
            make_tool_call(block.id, block.name, block.input) for block in self.content if isinstance(block, ToolUse)
        ]
        reasoning = "".join(block.thinking for block in self.content if isinstance(block, Thinking))
        rest = drop_none_values(
            {"role": self.role, "content": parts, "tool_calls": calls or None, "reasoning": reasoning or None}
        )
        return results if results and not (parts or calls) else [*results, rest]


class Tool(CheckedModel):
    type: Literal["custom"] | None = None
    name: str
    description: str | None = None
    input_schema: Json
    strict: bool | None = None


class ToolChoice(CheckedModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None

    def to_tool_choice(self) -> str | Json:
        if self.type == "tool":
            return make_named_tool_choice(self.name)
        return "required" if self.type == "any" else self.type


class ThinkingConfig(CheckedModel):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(None, ge=0)
    display: Literal["summarized", "omitted"] | None = None


class OutputFormat(BaseModel):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(CheckedModel):
    effort: str | None = None
    format: OutputFormat | None = None


class MessagesBody(ConversationBody):
    messages: MessageList[Message]
    system: Annotated[Items[Text], wrap_string_as_part("text")] | None = None
    stop_sequences: Stops | None = None
    tools: Items[Tool] | None = None
    tool_choice: ToolChoice | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None
    """The older name of `output_config.format`."""

    def get_sampling_keywords(self) -> Json:
        output_schema = (self.output_config.format if self.output_config else None) or self.output_format
        stops = {} if self.stop_sequences is None else {"stop": [*(self.stop or ()), *self.stop_sequences]}
        return (
            super().get_sampling_keywords()
            | stops
            | self.merge_response_format({"json": output_schema.schema_} if output_schema else None)
        )

    def to_conversation(self) -> Conversation:
        for tool in self.tools or ():
            tool.check_fields()
        system = [text.to_content_part() for text in self.system or () if text.text]
        turns = [message for turn in self.messages for message in turn.to_messages()]
        return Conversation(
            messages=[{"role": "system", "content": system}, *turns] if system else turns,
            tools=[
                make_function_tool(tool.name, tool.description, tool.input_schema, tool.strict)
                for tool in self.tools or ()
            ],
            tool_choice=self.tool_choice.to_tool_choice() if self.tool_choice else None,
            parallel_calls=not (self.tool_choice and self.tool_choice.disable_parallel_tool_use),
            thinking=self.thinking.type != "disabled" if self.thinking else None,
            thinking_budget=self.thinking.budget_tokens if self.thinking else None,
            effort=self.output_config.effort if self.output_config else None,
            show_thinking=not (self.thinking and self.thinking.display == "omitted"),
            continue_final_message=turns[-1]["role"] == "assistant",
        )


class MessagesResponseBuilder(BlockResponseBuilder):
    def build_result(self) -> Json:
        envelope = {"id": f"msg_{self.id}", "type": "message", "role": "assistant", "model": self.model}
        return {
            **envelope,
            "content": list(map(_format_block, self.blocks)),
            **self._get_stop_fields(),
            "usage": self._get_usage(),
        }

    def make_start_events(self) -> list[Json]:
        return [{"type": "message_start", "message": self.build_result()}]

    def make_block_start_events(self, block: Block) -> list[Json]:
        return [{"type": "content_block_start", "index": block.index, "content_block": _format_block(block)}]

    def make_delta_event(self, block: Block, text: str) -> Json:
        kind, key = _DELTA_FIELDS[block.kind]
        return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}

    def make_block_end_events(self, block: Block) -> list[Json]:
        return [{"type": "content_block_stop", "index": block.index}]

    def make_end_events(self, error: HttpError | None) -> list[Json]:
        if error:
            return [error.to_anthropic_body()]
        return [
            {"type": "message_delta", "delta": self._get_stop_fields(), "usage": self._get_usage()},
            {"type": "message_stop"},
        ]

    def _get_stop_fields(self) -> Json:
        reason = sequence = None
        if self.last_update.finish_reason == "length":
            reached_max_tokens = self.output_tokens == self.requests[0].params.max_tokens
            reason = "max_tokens" if reached_max_tokens else "model_context_window_exceeded"
        elif isinstance(self.last_update.stop_reason, str):
            reason, sequence = "stop_sequence", self.last_update.stop_reason
        elif self.last_update.finish_reason:
            reason = "tool_use" if self.reader.has_tool_calls else "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _get_usage(self) -> Json:
        """Return the usage. Unlike in OpenAI's APIs, the input tokens exclude cached tokens."""
        return {
            "input_tokens": self.prompt_tokens - self.last_update.num_cached_tokens,
            "cache_read_input_tokens": self.last_update.num_cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.output_tokens,
        }


def count_tokens(served_model: ServedModel, body: MessagesBody) -> Json:
    return {"input_tokens": sum(map(len, served_model.iter_token_ids(body)))}


def _format_block(block: Block) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "thinking":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    try:
        arguments = json.loads(block.text)
    except (ValueError, RecursionError):  # empty or truncated
        arguments = None
    inputs = arguments if isinstance(arguments, dict) else {}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": inputs}
