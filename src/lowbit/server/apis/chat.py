"""/v1/chat/completions"""

from typing import Any

from pydantic import Field

from lowbit.engine.logprobs import Logprob, Logprobs
from lowbit.engine.messages import Update
from lowbit.server.apis.choices import ChoicesBody, ChoicesResponseBuilder, sort_by_rank
from lowbit.server.apis.conversation import Conversation, ConversationBody, ServedModel, make_tool_call
from lowbit.server.apis.fields import make_unsupported_error
from lowbit.server.apis.schemas import Items, Json, MessageList, drop_none_values
from lowbit.server.encoding import map_lazily
from lowbit.server.errors import HttpError
from lowbit.text.parsers.syntax import CallArguments, CallStart, Content, OutputDelta


class ChatBody(ChoicesBody, ConversationBody):
    messages: MessageList[Json]
    tools: Items[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    thinking_token_budget: int | None = Field(None, ge=0)
    include_reasoning: bool | None = None
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0)
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def check_fields(self) -> None:
        super().check_fields()
        if self.top_logprobs and not self.logprobs:
            raise HttpError(400, "top_logprobs needs logprobs. Set that to true.", param="top_logprobs")

    def get_sampling_keywords(self) -> Json:
        logprobs = (self.top_logprobs or 0) if self.logprobs else None
        return super().get_sampling_keywords() | drop_none_values(
            {"logprobs": logprobs, "max_tokens": self.max_completion_tokens}
        )

    def to_conversation(self) -> Conversation:
        return Conversation(
            messages=[_validate_message(message, index) for index, message in enumerate(self.messages)],
            tools=self.tools or [],
            tool_choice=self.tool_choice,
            parallel_calls=self.parallel_tool_calls is not False,
            effort=self.reasoning_effort,
            thinking_budget=self.thinking_token_budget,
            show_thinking=self.include_reasoning is not False,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=bool(self.continue_final_message),
        )


def _validate_message(message: Json, index: int) -> Json:
    for name in ("function_call", "audio", "images", "prefix", "partial"):
        if message.get(name):
            raise make_unsupported_error(f"messages.{index}.{name}")
    if message.get("content") is None and message.get("role") != "assistant":
        raise HttpError(400, f"messages.{index} has no content. Give it text.", param=f"messages.{index}")
    return message


class ChatResponseBuilder(ChoicesResponseBuilder):
    id_prefix = "chatcmpl"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    has_one_prompt = True

    def __init__(self, served_model: ServedModel, body: ChatBody, model: str) -> None:
        request, self._readers = served_model.prepare_chat(body)
        super().__init__(body, model, [request], served_model.llm.get_tokenizer())
        self._token_bytes = served_model.llm.get_tokenizer().token_bytes

    def build_content(self, update: Update, index: int, *, is_first: bool) -> Json:
        reader = self._readers[index]
        is_streaming = self._options.stream
        message = _build_message(reader.parse_update(update))
        if not is_streaming:
            for call in message.get("tool_calls", ()):
                del call["index"]
            message = {
                "role": "assistant",
                "content": None if reader.has_tool_calls else "",
                "reasoning": None,
                **message,
            }
        elif is_first:
            message = {"role": "assistant", "content": "", **message}
        content: Json = {"delta" if is_streaming else "message": message or {"content": ""}, "logprobs": None}
        if self._params.logprobs is not None:
            content["logprobs"] = {
                "content": map_lazily(self._format_position, update.token_ids, update.logprobs or ())
            }
        if reader.has_tool_calls and update.finish_reason == "stop":
            content["finish_reason"] = "tool_calls"
        return content

    def find_text_delta(self, choice: Json) -> tuple[Json, str] | None:
        delta = choice["delta"]
        return (delta, next(iter(delta))) if len(delta) == 1 and "tool_calls" not in delta else None

    def _format_position(self, token: int, entries: Logprobs) -> Json:
        top = sort_by_rank(entries)[: self._params.logprobs]
        return {
            **self._format_logprob(token, entries[token]),
            "top_logprobs": [self._format_logprob(*item) for item in top],
        }

    def _format_logprob(self, token: int, entry: Logprob) -> Json:
        return {"token": self._format_token(token), "logprob": entry.logprob, "bytes": list(self._token_bytes(token))}


def _build_message(pieces: list[OutputDelta]) -> Json:
    """Return the fields that `pieces` add to a message."""
    message: dict[str, Any] = {}
    calls: dict[int, Json] = {}
    for piece in pieces:
        if isinstance(piece, CallStart):
            calls[piece.index] = {"index": piece.index, **make_tool_call(piece.id, piece.name, "")}
        elif isinstance(piece, CallArguments):
            call = calls.setdefault(piece.index, {"index": piece.index, "function": {"arguments": ""}})
            call["function"]["arguments"] += piece.text
        else:
            key = "content" if isinstance(piece, Content) else "reasoning"
            message[key] = message.get(key, "") + piece.text
    if calls:
        message["tool_calls"] = list(calls.values())
    return message
