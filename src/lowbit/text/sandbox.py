"""Jinja's sandbox, with the settings and helpers that chat templates expect, and limits on time and output size."""

import json
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from lowbit.core.errors import LowbitError

MAX_RENDERED_CHARACTERS = 1 << 24
MAX_RENDER_SECONDS = 10  # of the thread's CPU time, so that load on the machine causes no error

_deadline: ContextVar[float] = ContextVar("deadline")


def compile_template(source: str) -> jinja2.Template:
    try:
        tree = _SANDBOX.parse(source)
        _AddChecks().visit(tree).set_environment(_SANDBOX)
        return _SANDBOX.from_string(tree)
    except (jinja2.TemplateError, SyntaxError, RecursionError) as error:
        raise LowbitError(
            f"The chat template is not valid Jinja: {error}. Fix it, or pass another with --chat-template."
        ) from error


def run_template(template: jinja2.Template, variables: Mapping[str, Any]) -> str:
    _deadline.set(time.thread_time() + MAX_RENDER_SECONDS)
    try:
        return _join_chunks(template.generate(variables))
    except Exception as error:  # a template is a program, and can fail in any way
        raise LowbitError(f"The chat template cannot render these messages: {error}") from error


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _AddChecks(NodeTransformer):
    """The sandbox has hooks for calls and arithmetic, but none for loops, filters or `~`."""

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = self.generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = nodes.Filter(node.iter, "_iter_with_limits", [], [], None, None, lineno=node.lineno)
        elif isinstance(node, nodes.Concat | nodes.Filter):
            return nodes.Filter(node, "_check_limits", [], [], None, None, lineno=node.lineno)
        return node


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**"})

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _check_limits(context, super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "**":
            _check_size(abs(right) * int(left).bit_length() * 256)  # a big integer costs far more than a string
        elif operator == "*":
            for items, count in ((left, right), (right, left)):
                if isinstance(items, Sequence) and isinstance(count, int):
                    _check_size(len(items) * count)
            if isinstance(left, int) and isinstance(right, int):
                _check_size((left.bit_length() + right.bit_length()) * 256)
        return _check_limits(context, super().call_binop(context, operator, left, right))


@jinja2.pass_context  # prevents constant folding at compile time
def _check_limits(context: Context, value: Any) -> Any:
    if time.thread_time() > _deadline.get():
        _raise_template_error(f"it runs for more than {MAX_RENDER_SECONDS} seconds")
    if isinstance(value, str | list | tuple):
        _check_size(len(value))
    return value


@jinja2.pass_context
def _iter_with_limits(context: Context, items: Iterable[Any]) -> Iterator[Any]:
    return (_check_limits(context, item) for item in items)


def _join_chunks(chunks: Iterable[str]) -> str:
    buffered_chunks = []
    length = 0
    for chunk in chunks:
        length += len(chunk)
        _check_size(length)
        buffered_chunks.append(chunk)
    return "".join(buffered_chunks)


def _check_size(size: int) -> None:
    if size > MAX_RENDERED_CHARACTERS:
        _raise_template_error(f"it produces more than {MAX_RENDERED_CHARACTERS} characters")


def _raise_template_error(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Serialize `value`. Unlike Jinja's filter, this preserves the order of keys and escapes no HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


_SANDBOX = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
_SANDBOX.concat = _join_chunks  # type: ignore[method-assign]  # joins the output of a macro or a `set` block
_SANDBOX.filters.update(tojson=_to_json, _check_limits=_check_limits, _iter_with_limits=_iter_with_limits)
_SANDBOX.globals.update(
    raise_exception=_raise_template_error, strftime_now=lambda date_format: datetime.now().strftime(date_format)
)
