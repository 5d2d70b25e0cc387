"""Chat templates, and the conversion of messages to the form that each template expects."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import jinja2

from lowbit.core.errors import LowbitError
from lowbit.text.parsers.json_calls import GRANITE, detect_tool_call_format
from lowbit.text.sandbox import compile_template, run_template

Message = Mapping[str, Any]

_SENTINEL = "LOWBITMARK7Q"
_PRECEDING_ROLES = {"system": [], "user": [], "assistant": ["user"], "tool": ["user", "assistant"]}


class _ToolCallShape(NamedTuple):
    """The form in which a template expects earlier tool calls."""

    arguments_type: type
    empty_content: Message
    """The content field, if any, of a message that has only tool calls."""


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.source = source
        self._defaults = {**special_tokens, "tools": None, "documents": None, "add_generation_prompt": False}
        self._tool_call_format = detect_tool_call_format(source)

    @cached_property
    def compiled(self) -> jinja2.Template:
        if "messages" not in self.source:  # every conversation would render to the same prompt
            raise LowbitError(
                f"{self.source!r:.80} is not a chat template, since it never reads `messages`. "
                "Give Jinja source with --chat-template, check the name of the file, or download the model again."
            )
        return compile_template(self.source)

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any], *, leave_open: bool = False) -> str:
        """Render the conversation. `leave_open` ends the text inside the last message, for the model to continue."""
        if not isinstance(messages, list | tuple) or not messages:
            raise LowbitError("A conversation must be a list of at least one message.")
        normalized = [self._normalize_message(message, f"messages[{index}]") for index, message in enumerate(messages)]
        if not leave_open:
            return self._render_messages(normalized, variables)

        last = normalized[-1]
        content = last.get("content") or ""
        if isinstance(content, str):
            last["content"] = f"{content}{_SENTINEL} "
        elif content[-1]["type"] == "text":
            last["content"] = [*content[:-1], {**content[-1], "text": f"{content[-1]['text']}{_SENTINEL} "}]
        else:
            raise LowbitError("The last message ends in an image. Add text, or leave continue_final_message unset.")
        text, found, rest = self._render_messages(normalized, variables).rpartition(_SENTINEL)
        if not found:
            raise LowbitError("The chat template drops the last message. Leave continue_final_message unset.")
        return text if rest.startswith(" ") else text.rstrip()  # a template that strips the sentinel strips the text

    def _render_messages(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        return run_template(self.compiled, {**self._defaults, **variables, "messages": messages})

    def _normalize_message(self, message: Any, location: str) -> dict[str, Any]:
        if callable(getattr(message, "model_dump", None)):  # a message object of the openai client
            message = message.model_dump()
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise LowbitError(f'{location} must be like {{"role": "user", "content": "Hello"}}.')
        normalized = {key: value for key, value in message.items() if value is not None}
        for key in ("reasoning_content", "thinking", "reasoning"):  # clients and templates differ in the key
            if key in normalized:
                normalized = {"thinking": normalized[key], **normalized, "reasoning_content": normalized[key]}
                break
        if "content" in normalized:
            normalized["content"] = self._normalize_content(normalized["content"], normalized["role"], location)
        if "tool_call_id" in normalized:
            normalized["tool_call_id"] = self._normalize_call_id(normalized["tool_call_id"])
        if calls := normalized.pop("tool_calls", None):
            if not isinstance(calls, list | tuple):
                raise LowbitError(f"{location}.tool_calls must be a list.")
            normalized["tool_calls"] = [
                self._normalize_tool_call(call, f"{location}.tool_calls[{i}]") for i, call in enumerate(calls)
            ]
            if "content" not in normalized and self._tool_call_format is GRANITE and "tool_calls" not in self.source:
                # Granite 3's template fails on such a message, and the model repeats a call that it cannot see.
                functions = [call["function"] for call in normalized["tool_calls"]]
                normalized["content"] = GRANITE.openings[0][0] + json.dumps(functions, ensure_ascii=False)
            elif not normalized.get("content"):
                normalized |= self._tool_call_shape.empty_content
        return normalized

    def _normalize_content(self, content: Any, role: str, location: str) -> Any:
        if isinstance(content, str):
            return [{"type": "text", "text": content}] if role in self._roles_with_only_parts else content
        _check_parts(content, location)
        if content and role in self._roles_with_parts:
            return content
        if kind := next((part["type"] for part in content if part["type"] != "text"), None):
            self._render_messages(
                [{"role": "user", "content": "a"}], {}
            )  # a broken template raises its own error first
            raise LowbitError(
                f"{location}.content has a part of type {kind!r}, but the chat template takes only text in a message "
                f"of the role {role!r:.40}. Send only text there."
            )
        return "\n".join(part["text"] for part in content)

    def _normalize_tool_call(self, call: Any, location: str) -> dict[str, Any]:
        function = call.get("function") if isinstance(call, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise LowbitError(
                f'{location} must be like {{"id": "a", "function": {{"name": "f", "arguments": "{{}}"}}}}.'
            )
        arguments = function.get("arguments") or {}
        try:
            values = json.loads(arguments) if isinstance(arguments, str) else arguments
            if self._tool_call_shape.arguments_type is dict:
                arguments = values
            elif not isinstance(arguments, str):
                arguments = json.dumps(arguments, ensure_ascii=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise LowbitError(f"The arguments of {location} are not valid JSON: {error}. Fix or remove it.") from error
        id_field = {"id": self._normalize_call_id(call["id"])} if call.get("id") else {}
        return {**id_field, "type": "function", "function": {"name": function["name"], "arguments": arguments}}

    def _normalize_call_id(self, call_id: Any) -> Any:
        """Hash an id to the only length that the template accepts, identically for a call and its result."""
        call_format = self._tool_call_format
        if call_format and not call_format.id_prefix and len(str(call_id)) != call_format.id_length:
            return hashlib.sha256(ascii(call_id).encode()).hexdigest()[: call_format.id_length]
        return call_id

    # Templates do not declare what they accept, so the properties below probe them with test messages.

    @cached_property
    def assistant_suffixes(self) -> list[str]:
        """The text after an assistant message that is the last message, and after one that a user message follows."""
        reply = {"role": "assistant", "content": _SENTINEL}
        question = {"role": "user", "content": _SENTINEL}
        return [next(iter(self._split_at_sentinels(*messages)), "") for messages in ([reply], [reply, question])]

    @cached_property
    def assistant_separators(self) -> str:
        """The text within one assistant message: between its reasoning, its content and a tool call."""
        reply: dict[str, Any] = {"role": "assistant", "content": _SENTINEL}
        call = {"id": "a" * 9, "function": {"name": _SENTINEL}}
        replies = (reply | {"reasoning_content": _SENTINEL}, reply | {"tool_calls": [call]})
        return "\n".join(text for message in replies for text in self._split_at_sentinels(message)[:-1])

    def _split_at_sentinels(self, *messages: Message) -> list[str]:
        """Render a user message and `messages`. Return the text that follows each sentinel, up to the next."""
        try:
            return self.render([{"role": "user", "content": "a"}, *messages], {}).split(_SENTINEL)[1:]
        except LowbitError:
            return []

    @cached_property
    def _roles_with_parts(self) -> set[str]:
        parts = [{"type": "text", "text": _SENTINEL, f"{_SENTINEL}_": 0}]  # a printed list has the sentinel twice
        return {role for role in _PRECEDING_ROLES if self._render_probe(role, content=parts).count(_SENTINEL) == 1}

    @cached_property
    def _roles_with_only_parts(self) -> set[str]:
        return {role for role in self._roles_with_parts if _SENTINEL not in self._render_probe(role, content=_SENTINEL)}

    @cached_property
    def _tool_call_shape(self) -> _ToolCallShape:
        empty_contents: list[Message] = [{}, {"content": None}, {"content": ""}]
        for arguments, empty_content in product(({}, "{}"), empty_contents):
            call = {"id": "a" * 9, "type": "function", "function": {"name": _SENTINEL, "arguments": arguments}}
            text = self._render_probe("assistant", **empty_content, tool_calls=[call])
            if _SENTINEL in text and "None" not in text:
                return _ToolCallShape(type(arguments), empty_content)
        return _ToolCallShape(dict, empty_contents[-1])

    def _render_probe(self, role: str, **fields: Any) -> str:
        messages: list[Message] = [{"role": earlier, "content": "a"} for earlier in _PRECEDING_ROLES[role]]
        messages.append({"role": role, **fields})
        messages += [{"role": "user", "content": "a"}] if role == "system" else []
        try:
            return self._render_messages(messages, {})
        except LowbitError:
            return ""


def _check_parts(parts: Any, location: str) -> None:
    if not isinstance(parts, list | tuple) or not all(isinstance(part, Mapping) for part in parts):
        raise LowbitError(f"{location}.content must be text or a list of parts.")
    for part in parts:
        if part.get("type") not in ("text", "image", "video"):
            raise LowbitError(
                f"{location}.content has a part of type {part.get('type')!r:.40}, which is not supported. "
                "Send text, image or video parts."
            )
        if part["type"] == "text" and not isinstance(part.get("text"), str):
            raise LowbitError(f"A text part of {location}.content has no 'text'. Give it one.")
