"""A model's format for tool calls and reasoning: the parser for it, and the grammars that enforce it."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lowbit.core.errors import LowbitError
from lowbit.text.parsers import json_calls as json_calls
from lowbit.text.parsers.base import CallArguments, CallStart, Content, OutputDelta, OutputParser, Reasoning
from lowbit.text.parsers.json_calls import (
    ONE_LINE_JSON,
    REASONING_MARKERS,
    TOOL_CALL_FORMATS,
    ReasoningMarkers,
    Slot,
    ToolCallFormat,
)
from lowbit.text.tokenizer import Tokenizer

__all__ = ["CallArguments", "CallStart", "Content", "OutputDelta", "OutputParser", "OutputSyntax", "Reasoning"]

Tools = Sequence[Mapping[str, Any]] | None
ToolChoice = str | Mapping[str, Any] | None

_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}
_OPTIONAL_WHITESPACE = r"/[ \n]{1,2}/?"


@dataclass(frozen=True)
class OutputSyntax:
    """`tools` and `tool_choice` are in the form of OpenAI's chat API, and `parallel` is its `parallel_tool_calls`."""

    tool_call_format: ToolCallFormat | None
    thinking: ReasoningMarkers | None
    token_ids: Mapping[str, int]  # the markers that are single tokens

    @classmethod
    def detect(
        cls, tokenizer: Tokenizer | None, tool_call_parser: str | None = None, reasoning_parser: str | None = None
    ) -> OutputSyntax:
        template = tokenizer.template_source if tokenizer else ""
        added = tokenizer.pieces.added_ids if tokenizer else {}
        tool_call_format = _look_up_parser(TOOL_CALL_FORMATS, tool_call_parser, "--tool-call-parser")
        if tool_call_format is None:
            tool_call_format = json_calls.detect_tool_call_format(template)
        if tool_call_format is json_calls.MISTRAL and "[ARGS]" not in added and "[ARGS]" not in template:
            tool_call_format = json_calls.MISTRAL_LIST  # one name covers both generations
        thinking = _look_up_parser(
            REASONING_MARKERS, reasoning_parser, "--reasoning-parser"
        ) or json_calls.detect_reasoning_markers(template)
        words = (
            *(tool_call_format.words if tool_call_format else ()),
            *((thinking.start, thinking.end) if thinking else ()),
        )
        return cls(tool_call_format, thinking, {word: added[word] for word in words if word in added})

    @property
    def markers(self) -> tuple[str, ...]:
        """The tokens that the parser must see, even where special tokens are skipped."""
        return tuple(self.token_ids)

    def get_reasoning_end(self, prompt_tail: str) -> str | None:
        """Return the marker that a grammar must wait for, if the prompt ends with the start of reasoning."""
        if self.thinking and prompt_tail.rstrip().endswith(self.thinking.start):
            return self.thinking.end
        return None

    def make_parser(
        self, tools: Tools, tool_choice: ToolChoice, prompt_tail: str, *, parallel: bool = True
    ) -> OutputParser:
        """Return a parser for one sequence. `prompt_tail` is the end of its prompt, with special tokens."""
        schemas, is_required = _resolve_tool_choice(tools, tool_choice)
        if schemas and not is_required and self.tool_call_format is None:
            raise LowbitError(
                "The chat template has no known tool call format, so the model cannot choose to call a tool. "
                f"Name one with --tool-call-parser ({', '.join(TOOL_CALL_FORMATS)}), "
                "or set tool_choice to 'required', a tool or 'none'."
            )
        tool_call_format = (self.tool_call_format or json_calls.PLAIN_LIST) if schemas else None
        in_thought = self.get_reasoning_end(prompt_tail) is not None
        return OutputParser(tool_call_format, schemas, self.thinking, in_thought=in_thought, parallel=parallel)

    def build_constraint(
        self, tools: Tools, tool_choice: ToolChoice, *, parallel: bool = True, or_json: Mapping[str, Any] | None = None
    ) -> dict[str, str] | None:
        """Return the `structured_outputs` that force a call, if `tool_choice` requires one.

        If a call is optional and the content must match the schema `or_json`, they allow a call or such content.
        """
        schemas, is_required = _resolve_tool_choice(tools, tool_choice)
        if not is_required and (or_json is None or not schemas):
            return None
        tool_call_format = self.tool_call_format or json_calls.PLAIN_LIST
        start = f"start: {_OPTIONAL_WHITESPACE} {self._format_literals(tool_call_format.openings[0])} calls"
        if not is_required and or_json is not None:
            start += " | %json " + json.dumps({**or_json, "x-guidance": ONE_LINE_JSON})
        allows_multiple = parallel and not isinstance(tool_choice, Mapping)
        return {"grammar": "\n".join([start, *self._format_call_rules(tool_call_format, schemas, allows_multiple)])}

    def build_strict_constraint(
        self, tools: Tools, tool_choice: ToolChoice, *, parallel: bool
    ) -> dict[str, str] | None:
        """Return the `structured_outputs` that allow any text, but enforce the schema of each `strict` tool."""
        schemas, _ = _resolve_tool_choice(tools, tool_choice)
        tool_call_format = self.tool_call_format
        if not schemas or tool_call_format is None:
            return None
        strict = {tool["function"]["name"] for tool in tools or () if tool["function"].get("strict")}
        if not strict:
            return None
        text = "(?s:.*)"
        alternatives = []
        lines = []
        if tool_call_format.bare is not None:
            text = rf"\s*([^\s{re.escape((*tool_call_format.bare, '{')[0])}]{text})?"
            alternatives.append(f"{_OPTIONAL_WHITESPACE} {self._format_literals(tool_call_format.bare)}")
        for index, (marker, *rest) in enumerate(filter(None, tool_call_format.openings)):
            lines.append(f"spelled_{index}[lazy]: TEXT {_format_literal(marker)}")
            token_alternative = f" | TEXT {self._format_literals([marker])}" if marker in self.token_ids else ""
            alternatives.append(f"(spelled_{index}{token_alternative}) {self._format_literals(rest)}")
        reasoning_rule = ""
        if self.thinking and self.thinking.start in self.token_ids:  # no regex matches a special token
            start_marker = self._format_literals([self.thinking.start])
            end_marker = self._format_literals([self.thinking.end])
            reasoning_rule = f"({_OPTIONAL_WHITESPACE} {start_marker} /(?s:.*)/ {end_marker})?"
        effective_schemas = {name: schema if name in strict else {"type": "object"} for name, schema in schemas.items()}
        lines += [f"TEXT: /{text}/", *self._format_call_rules(tool_call_format, effective_schemas, parallel)]
        return {"grammar": "\n".join([f"start: {reasoning_rule} (TEXT | ({' | '.join(alternatives)}) calls)", *lines])}

    def _format_call_rules(
        self, tool_call_format: ToolCallFormat, schemas: Mapping[str, dict[str, Any]], allows_multiple: bool
    ) -> list[str]:
        """Return the Lark rules that define `calls`, which is everything after an opening."""
        repetition = f"({self._format_literals(tool_call_format.between)} call)*" if allows_multiple else ""
        lines = [
            f"calls: call {repetition} {self._format_literals(tool_call_format.closing)}",
            "call: " + " | ".join(self._format_call_rule(tool_call_format, *tool) for tool in enumerate(schemas)),
        ]
        for index, schema in enumerate(schemas.values()):
            lines.append(f"arguments_{index}: %json " + json.dumps(schema | {"x-guidance": ONE_LINE_JSON}))
        return lines

    def _format_call_rule(self, tool_call_format: ToolCallFormat, index: int, name: str) -> str:
        arguments = f"arguments_{index}"
        head = f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{tool_call_format.arguments_key}": '
        slots = {
            Slot.NAME: _format_literal(name),
            Slot.ARGUMENTS: arguments,
            Slot.OBJECT: f'{_format_literal(head)} {arguments} "}}"',
        }
        return " ".join(
            slots[element] if isinstance(element, Slot) else self._format_literals([element])
            for element in tool_call_format.call
        )

    def _format_literals(self, words: Iterable[str]) -> str:
        return " ".join(
            f"<[{self.token_ids[word]}]>" if word in self.token_ids else _format_literal(word) for word in words
        )


def _format_literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _look_up_parser[T](parsers: Mapping[str, T], name: str | None, flag: str) -> T | None:
    if name and name not in parsers:
        raise LowbitError(f"{flag} {name!r:.60} is not known. Give one of {', '.join(parsers)}, or leave it out.")
    return parsers[name] if name else None


def _resolve_tool_choice(tools: Tools, tool_choice: ToolChoice) -> tuple[dict[str, dict[str, Any]], bool]:
    """Return the schema of each tool that may be called, by name, and whether a call is required."""
    if tool_choice == "none":
        return {}, False
    schemas: dict[str, dict[str, Any]] = {}
    for index, tool in enumerate(tools or ()):
        function = _get_function(tool, f"tools[{index}]")
        if function["name"] in schemas:
            raise LowbitError(f"Two tools are named {function['name']!r:.80}. Give each a unique name.")
        parameters = function.get("parameters") or _NO_PARAMETERS
        if not isinstance(parameters, Mapping) or parameters.get("type", "object") != "object":
            raise LowbitError(f"The parameters of tools[{index}] must be a JSON schema of type 'object'.")
        schemas[function["name"]] = {"type": "object", **parameters}
    if tool_choice in (None, "auto"):
        return schemas, False
    if not schemas:
        raise LowbitError("tool_choice asks for a call, but there are no tools. Give some, or leave it out.")
    if tool_choice == "required":
        return schemas, True
    if isinstance(tool_choice, str):
        raise LowbitError(f"tool_choice must be 'auto', 'none', 'required' or a function, not {tool_choice!r:.60}.")
    name = _get_function(tool_choice, "tool_choice")["name"]
    if name not in schemas:
        raise LowbitError(f"tool_choice names {name!r:.80}, which is not among the tools. Add it, or name another.")
    return {name: schemas[name]}, True


def _get_function(entry: Any, location: str) -> Mapping[str, Any]:
    function = entry.get("function") if isinstance(entry, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str) or not function["name"].strip():
        raise LowbitError(f'{location} must be like {{"type": "function", "function": {{"name": "get_weather"}}}}.')
    return function
