"""An incremental parser that splits generated text into reasoning, content and tool calls."""

import json
import secrets
import string
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from lowbit.text.parsers.json_calls import ReasoningMarkers, Slot, ToolCallFormat, Words
from lowbit.text.parsers.scanner import Scanner, Step


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Content:
    text: str


@dataclass(frozen=True)
class CallStart:
    index: int
    id: str
    name: str


@dataclass(frozen=True)
class CallArguments:
    index: int
    text: str


OutputDelta = Reasoning | Content | CallStart | CallArguments

_ARGUMENT_KEYS = ("arguments", "parameters")
_CALL_KEYS = ("name", "id", "type", *_ARGUMENT_KEYS)


class OutputParser:
    """Returns the same pieces however the text is chunked.

    Text is buffered from the opening of a call until it has named one of `names` and started the arguments. If it does
    not, it is content. Only whitespace next to reasoning or a call is dropped.
    """

    def __init__(
        self,
        tool_call_format: ToolCallFormat | None,
        names: Collection[str],
        thinking: ReasoningMarkers | None,
        *,
        in_thought: bool = False,
        parallel: bool = True,
    ) -> None:
        self._names = sorted(names, key=len, reverse=True)  # one name may be a prefix of another
        self._parallel = parallel
        self._scanner = Scanner()
        self._pieces: list[OutputDelta] = []
        self._arguments: list[str] = []
        self._num_calls = 0
        self._strip_leading_whitespace = False
        self._has_content = False
        self._coroutine = self._parse_reply(tool_call_format, thinking, in_thought)

    def push(self, text: str) -> list[OutputDelta]:
        self._scanner.feed(text)
        next(self._coroutine, None)
        self._flush_arguments()
        pieces, self._pieces = self._pieces, []
        return pieces

    def finish(self) -> list[OutputDelta]:
        """Return the buffered pieces, after the last text."""
        self._scanner.ended = True
        return self.push("")

    def _parse_reply(
        self, tool_call_format: ToolCallFormat | None, thinking: ReasoningMarkers | None, in_thought: bool
    ) -> Step[None]:
        scanner = self._scanner
        if thinking and ((yield from scanner.accept(thinking.start)) or in_thought):
            scanner.release()
            self._strip_leading_whitespace = True
            yield from scanner.consume_until([thinking.end], partial(self._emit_stripped, Reasoning))
            yield from scanner.accept(thinking.end)
            scanner.release()
            self._strip_leading_whitespace = True
        if tool_call_format is None:
            self._emit_text(Content, scanner.release())
            yield from scanner.consume_until([], partial(self._emit_text, Content))
            return

        if tool_call_format.bare is not None:
            yield from self._parse_call_list(tool_call_format, tool_call_format.bare)
        openings = {opening[0]: opening for opening in tool_call_format.openings if opening}
        while True:
            self._emit_stripped(Content, scanner.release())
            marker = yield from scanner.consume_until(openings, partial(self._emit_stripped, Content))
            if not marker:
                break
            yield from self._parse_call_list(tool_call_format, openings[marker])
        if not self._num_calls:
            self._emit_text(Content, scanner.release())

    def _parse_call_list(self, tool_call_format: ToolCallFormat, opening: Words) -> Step[None]:
        scanner = self._scanner
        has_more = yield from scanner.accept(*opening)
        while has_more and (yield from self._parse_call(tool_call_format)):
            if tool_call_format.closing and (yield from scanner.accept(*tool_call_format.closing)):
                scanner.release()
                return
            has_more = yield from scanner.accept(*tool_call_format.between)

    def _parse_call(self, tool_call_format: ToolCallFormat) -> Step[bool]:
        scanner = self._scanner
        initial_num_calls = self._num_calls
        name = ""
        for element in tool_call_format.call:
            if element is Slot.OBJECT:
                if not (yield from self._parse_call_object(tool_call_format)):
                    return False
            elif element is Slot.NAME:
                name = yield from self._parse_name()
                if not name:
                    return False
                if tool_call_format.id_marker and (yield from scanner.accept(tool_call_format.id_marker)):
                    yield from scanner.read_value()
            elif element is Slot.ARGUMENTS:
                if not (yield from self._stream_arguments(tool_call_format, name)):
                    return False
            elif (yield from scanner.accept(element)):
                if self._num_calls > initial_num_calls and element.strip():
                    scanner.release()
            elif self._num_calls == initial_num_calls:  # once a call has started, its closing literals are optional
                return False
        return True

    def _parse_name(self) -> Step[str]:
        for name in self._names:
            if (yield from self._scanner.accept(name)):
                return name
        return ""

    def _parse_call_object(self, tool_call_format: ToolCallFormat) -> Step[bool]:
        """Parse `{"name": ..., "arguments": ...}`, in either order. Return False if it is not a call."""
        scanner = self._scanner
        has_started = False
        name = None
        arguments = "{}"
        has_more = yield from scanner.accept("{")
        while has_more:
            yield from scanner.skip_whitespace()
            if (yield from scanner.peek()) != '"':
                break
            key = _try_parse_json((yield from scanner.read_value()))
            if not (has_started or key in _CALL_KEYS) or not (yield from scanner.accept(":")):
                return has_started
            can_stream = key in _ARGUMENT_KEYS and not has_started
            if can_stream and name and (yield from self._stream_arguments(tool_call_format, name)):
                has_started = True
            else:
                text = yield from scanner.read_value()
                if key == "name" and not has_started:
                    name = _try_parse_json(text)
                    if name not in self._names:
                        return False
                if key in _ARGUMENT_KEYS:
                    arguments = text
            has_more = yield from scanner.accept(",")
        if not (yield from scanner.accept("}")):
            return has_started
        if not has_started:
            normalized_arguments = _normalize_arguments(arguments)
            if not name or normalized_arguments is None:
                return False
            self._start_call(tool_call_format, name)
            self._arguments.append(normalized_arguments)
        scanner.release()
        return True

    def _stream_arguments(self, tool_call_format: ToolCallFormat, name: str) -> Step[bool]:
        yield from self._scanner.skip_whitespace()
        if (yield from self._scanner.peek()) != "{":
            return False
        self._start_call(tool_call_format, name)
        yield from self._scanner.stream_value(self._arguments.append)
        return True

    def _start_call(self, tool_call_format: ToolCallFormat, name: str) -> None:
        self._flush_arguments()
        self._scanner.release()
        self._strip_leading_whitespace = not self._has_content
        if self._parallel or not self._num_calls:
            id_characters = (
                secrets.choice(string.ascii_letters + string.digits) for _ in range(tool_call_format.id_length)
            )
            self._pieces.append(CallStart(self._num_calls, tool_call_format.id_prefix + "".join(id_characters), name))
        self._num_calls += 1

    def _flush_arguments(self) -> None:
        if self._arguments and (self._parallel or self._num_calls == 1):
            self._pieces.append(CallArguments(self._num_calls - 1, "".join(self._arguments)))
        self._arguments.clear()

    def _emit_stripped(self, piece_type: type[Reasoning | Content], text: str) -> None:
        """Emit `text`, but buffer its trailing whitespace, since a marker may follow."""
        if stripped_text := text.rstrip():
            self._emit_text(piece_type, self._scanner.release() + stripped_text)
        self._scanner.buffer_text(text[len(stripped_text) :])

    def _emit_text(self, piece_type: type[Reasoning | Content], text: str) -> None:
        if self._strip_leading_whitespace:
            text = text.lstrip()
        if text:
            self._flush_arguments()
            self._pieces.append(piece_type(text))
            self._strip_leading_whitespace = False
            self._has_content = piece_type is Content


def _try_parse_json(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return None


def _normalize_arguments(text: str) -> str | None:
    """Return the JSON of arguments that could not be streamed: they precede the name, or are null or a string."""
    value = _try_parse_json(text)
    if isinstance(value, str):
        text = value
        value = _try_parse_json(text)
    if isinstance(value, dict):
        return text
    return "{}" if text in ("null", "") else None
