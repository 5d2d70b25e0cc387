"""/v1/responses, without stored state: each request contains its entire conversation."""

from __future__ import annotations

import itertools
import time
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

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
    FormatType,
    Items,
    Json,
    MessageList,
    convert_response_format,
    drop_none_values,
    wrap_string_as_part,
)
from lowbit.server.errors import HttpError

_EVENT_NAMES = {"thinking": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
_ID_PREFIXES = {"thinking": "rs", "text": "msg", "call": "fc"}


class InputText(TextPart):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]


class InputImage(BaseModel):
    type: Literal["input_image"]
    image_url: str

    def to_content_part(self) -> Json:
        return make_image_part(self.image_url)


Parts = Annotated[
    Items[Annotated[InputText | InputImage, Field(discriminator="type")]], wrap_string_as_part("input_text")
]


class MessageItem(BaseModel):
    type: Literal["message"]
    role: Literal["user", "assistant", "system", "developer"]
    content: Parts

    def to_message(self) -> Json:
        return {"role": self.role, "content": [part.to_content_part() for part in self.content]}


class ReasoningItem(BaseModel):
    type: Literal["reasoning"]
    content: Items[InputText] | None = None
    summary: Items[InputText] | None = None

    def to_message(self) -> Json:
        return {"role": "assistant", "reasoning": "".join(part.text for part in self.content or self.summary or ())}


class CallItem(BaseModel):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str

    def to_message(self) -> Json:
        return {"role": "assistant", "tool_calls": [make_tool_call(self.call_id, self.name, self.arguments)]}


class CallOutputItem(BaseModel):
    type: Literal["function_call_output"]
    call_id: str
    output: Parts

    def to_message(self) -> Json:
        return {
            "role": "tool",
            "tool_call_id": self.call_id,
            "content": [part.to_content_part() for part in self.output],
        }


def _convert_to_items(value: Any) -> Any:
    """Convert a string to a user message, and give an item with no type the type "message"."""
    items = [{"role": "user", "content": value}] if isinstance(value, str) else value
    if not isinstance(items, list):
        return items
    return [{"type": "message", **item} if isinstance(item, dict) else item for item in items]


Item = Annotated[MessageItem | ReasoningItem | CallItem | CallOutputItem, Field(discriminator="type")]


class FunctionChoice(BaseModel):
    type: Literal["function"]
    name: str


class FunctionTool(FunctionChoice):
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    defer_loading: Literal[False] | None = Field(None, exclude=True)


class TextFormat(BaseModel):
    type: FormatType
    schema_: Json | None = Field(None, alias="schema")


class TextConfig(CheckedModel):
    format: TextFormat | None = None
    verbosity: Literal["medium"] | None = None


class ReasoningConfig(CheckedModel):
    effort: str | None = None
    context: Literal["auto", "all_turns"] | None = None
    mode: Literal["standard"] | None = None


class ResponsesBody(ConversationBody):
    input: Annotated[MessageList[Item], BeforeValidator(_convert_to_items)]
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: Items[FunctionTool] | None = None
    tool_choice: Literal["none", "auto", "required"] | FunctionChoice | None = None
    parallel_tool_calls: bool | None = None
    text: TextConfig | None = None
    reasoning: ReasoningConfig | None = None
    include_reasoning: bool | None = None
    include: Items[str] | None = None
    metadata: dict[str, str] | None = None

    def check_fields(self) -> None:
        super().check_fields()
        if "message.output_text.logprobs" in (self.include or ()):
            raise make_unsupported_error("include: message.output_text.logprobs", "Use /v1/chat/completions.")

    def get_sampling_keywords(self) -> Json:
        text_format = self.text.format if self.text else None
        constraint = convert_response_format(text_format.type, text_format.schema_) if text_format else None
        return (
            super().get_sampling_keywords()
            | drop_none_values({"max_tokens": self.max_output_tokens})
            | self.merge_response_format(constraint)
        )

    def to_conversation(self) -> Conversation:
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for message in (item.to_message() for item in self.input):
            if messages and messages[-1]["role"] == message.get("role") == "assistant":  # one turn is several items
                for key in message.keys() - {"role"}:
                    messages[-1][key] = messages[-1][key] + message[key] if key in messages[-1] else message[key]
            else:
                messages.append(message)
        choice = self.tool_choice
        return Conversation(
            messages=messages,
            tools=[
                make_function_tool(tool.name, tool.description, tool.parameters, tool.strict)
                for tool in self.tools or ()
            ],
            tool_choice=make_named_tool_choice(choice.name) if isinstance(choice, FunctionChoice) else choice,
            parallel_calls=self.parallel_tool_calls is not False,
            effort=self.reasoning.effort if self.reasoning else None,
            show_thinking=self.include_reasoning is not False,
        )


class ResponsesResponseBuilder(BlockResponseBuilder):
    def __init__(self, served_model: ServedModel, body: ResponsesBody, model: str) -> None:
        super().__init__(served_model, body, model)
        params = self.requests[0].params
        tool_choice = body.tool_choice or "auto"
        self._sequence_numbers = itertools.count()
        self._envelope = {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "instructions": body.instructions,
            "max_output_tokens": params.max_tokens,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "tools": [tool.model_dump() for tool in body.tools or ()],
            "tool_choice": dict(tool_choice) if isinstance(tool_choice, BaseModel) else tool_choice,
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "metadata": body.metadata or {},
            "store": False,
            "error": None,
        }

    def format_event(self, event: Json) -> str:
        return super().format_event({**event, "sequence_number": next(self._sequence_numbers)})

    def build_result(self) -> Json:
        reason = self.last_update.finish_reason
        usage = {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.last_update.num_cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.output_tokens,
            "output_tokens_details": {"reasoning_tokens": self.thinking_tokens},
            "total_tokens": self.prompt_tokens + self.output_tokens,
        }
        return {
            **self._envelope,
            "status": "incomplete" if reason == "length" else "completed" if reason else "in_progress",
            "incomplete_details": {"reason": "max_output_tokens"} if reason == "length" else None,
            "output": [self._format_item(block, self._get_final_status(block)) for block in self.blocks],
            "usage": usage if reason else None,
        }

    def make_start_events(self) -> list[Json]:
        return [{"type": f"response.{state}", "response": self.build_result()} for state in ("created", "in_progress")]

    def make_block_start_events(self, block: Block) -> list[Json]:
        item = self._format_item(block, "in_progress")
        added = {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.kind == "call":
            return [added]
        return [added, self._make_block_event("content_part.added", block, part=item["content"].pop())]

    def make_delta_event(self, block: Block, text: str) -> Json:
        return self._make_text_event("delta", block, delta=text)

    def make_block_end_events(self, block: Block) -> list[Json]:
        item = self._format_item(block, self._get_final_status(block))
        done = {"type": "response.output_item.done", "output_index": block.index, "item": item}
        if block.kind == "call":
            return [self._make_text_event("done", block, name=block.name, arguments=block.text), done]
        part_done = self._make_block_event("content_part.done", block, part=item["content"][0])
        return [self._make_text_event("done", block, text=block.text), part_done, done]

    def make_end_events(self, error: HttpError | None) -> list[Json]:
        response = self.build_result()
        if error:
            response |= {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        return [{"type": f"response.{response['status']}", "response": response}]

    def _get_final_status(self, block: Block) -> str:
        return "incomplete" if block is self.blocks[-1] and self.last_update.finish_reason == "length" else "completed"

    def _get_item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self.id}{block.index}"

    def _format_item(self, block: Block, status: str) -> Json:
        item = {"id": self._get_item_id(block), "status": status}
        part = {"type": _EVENT_NAMES[block.kind], "text": block.text}
        if block.kind == "text":
            return {**item, "type": "message", "role": "assistant", "content": [{**part, "annotations": []}]}
        if block.kind == "thinking":
            return {**item, "type": "reasoning", "summary": [], "content": [part]}
        return {**item, "type": "function_call", "call_id": block.call_id, "name": block.name, "arguments": block.text}

    def _make_block_event(self, name: str, block: Block, /, **fields: Any) -> Json:
        event = {"type": f"response.{name}", "item_id": self._get_item_id(block), "output_index": block.index, **fields}
        return event if block.kind == "call" else {**event, "content_index": 0}

    def _make_text_event(self, name: str, block: Block, /, **fields: Any) -> Json:
        event = self._make_block_event(f"{_EVENT_NAMES[block.kind]}.{name}", block, **fields)
        return {**event, "logprobs": []} if block.kind == "text" else event
