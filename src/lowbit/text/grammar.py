"""Structured outputs: the tokens that a JSON schema, regex, choice or grammar allows next, by llguidance."""

from __future__ import annotations

import json
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from

from lowbit.core.arrays import Array
from lowbit.core.errors import LowbitError
from lowbit.text.parsers.json_calls import ONE_LINE_JSON
from lowbit.text.tokenizer import Tokenizer
from lowbit.text.worker_queue import ResultPending, WorkerQueue, Workers

MAX_GRAMMAR_CHARACTERS = 1 << 18
MAX_REGEX_CHARACTERS = 1 << 14
"""Lower than the grammar limit, since some regexes take quadratic time to compile."""
MAX_WHITESPACE = 40
"""The limit on whitespace between two JSON tokens. Without it, a model can generate whitespace until `max_tokens`."""
MAX_TOKEN_SECONDS = 0.1
"""CPU time to parse one token, during which llguidance holds the GIL. Only highly ambiguous grammars come near it."""
MAX_GBNF_SECONDS = 20
"""The timeout for converting GBNF to Lark, which is quadratic in the depth of the rules."""

_MAX_INLINE_GBNF_CHARACTERS = 1 << 13
_GBNF_CONVERTER = """
import sys
from llguidance import grammar_from
try:
    sys.stdout.buffer.write(grammar_from("gbnf", sys.stdin.buffer.read().decode()).encode())
except ValueError as error:
    sys.exit(str(error))
"""
# A compiled grammar takes up to about 250 bytes for each character.
_MAX_SMALL_CHARACTERS = 1 << 13
_CACHED_SMALL_GRAMMARS = 64
_CACHED_LARGE_GRAMMARS = 2
_MAX_TOKEN_BYTES = 128
_STACK_BYTES = 255 << 20  # the maximum on Windows; only the pages that are touched take memory
_STACK_LOCK = threading.Lock()
_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+\s*::=", re.MULTILINE)
# The time to compile some regexes is quadratic in their fuel, and a list of choices of the largest size needs 160,000.
# Verbose errors, which are logged, would quote the generated text.
_LIMITS = LLParserLimits(initial_lexer_fuel=200_000, verbose_errors=False)
_STRICT_OPTIONS = {"lenient": False, "coerce_one_of": False}
_WHITESPACE_OPTIONS = {"whitespace_pattern": rf"[ \n\r\t]{{1,{MAX_WHITESPACE}}}"}


class GrammarCompiler:
    """Compiles and caches grammars for one model. Thread-safe."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_ids: Collection[int]) -> None:
        if not end_ids:
            raise LowbitError("structured_outputs needs an end token. Set eos_token_id in the model's config.json.")
        source, size = tokenizer.serialize()
        try:
            vocabulary = LLTokenizer(source, n_vocab=max(size, vocab_size), eos_token=sorted(end_ids))
        except ValueError as error:
            raise LowbitError(f"structured_outputs cannot work with this tokenizer: {error}. Leave it out.") from error
        workers = Workers()

        def compile_text(form: str, text: str, one_line: bool, _cache_salt: bytes) -> _CompiledGrammar:
            matcher = _compile_on_deep_stack(vocabulary, _build_definition(form, text, one_line))
            return _CompiledGrammar(matcher, vocabulary, tokenizer, WorkerQueue(workers))

        self._compile_small = lru_cache(_CACHED_SMALL_GRAMMARS)(compile_text)
        self._compile_large = lru_cache(_CACHED_LARGE_GRAMMARS)(compile_text)

    def compile(
        self, form: str, value: Any, *, one_line: bool = False, after: str | None = None, cache_salt: bytes = b""
    ) -> Grammar:
        """Compile `value`, the field `form` of `StructuredOutputsParams`. The grammar applies after the text `after`.

        Only calls with an equal `cache_salt` share a compiled grammar, since the latency reveals a cache hit.
        """
        try:
            text = _serialize(form, value)
            compile_text = self._compile_small if len(text) <= _MAX_SMALL_CHARACTERS else self._compile_large
            compiled = compile_text(form, text, one_line, cache_salt)
            marker = (after or "").encode()
        except (ValueError, TypeError, RecursionError) as error:
            raise LowbitError(
                f"structured_outputs.{form} cannot be enforced: {str(error).strip():.400}. Fix or simplify it."
            ) from error
        return Grammar(compiled, marker)


def _serialize(form: str, value: Any) -> str:
    if form == "json_object":
        value = {"type": "object"}
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, allow_nan=False)
    _check_size("it", text, MAX_REGEX_CHARACTERS if form == "regex" else MAX_GRAMMAR_CHARACTERS)
    return text


def _build_definition(form: str, text: str, one_line: bool) -> str:
    if form == "regex":
        return grammar_from("regex", text)
    if form == "choice":
        choices = ("".join(rf"\x{{{ord(char):x}}}" for char in choice) for choice in json.loads(text))
        return grammar_from("regex", "|".join(choices))
    text = text.removeprefix("\ufeff")
    if form == "grammar":
        text = text.replace("\r\n", "\n")
        return _convert_gbnf(text) if _GBNF_RULE.search(text) else grammar_from("lark", text)
    schema = json.loads(text, object_hook=_check_pattern)
    if not isinstance(schema, Mapping):
        raise ValueError("a schema must be a JSON object")
    # The schema's own x-guidance options are overridden, since they could disable its checks.
    options = _STRICT_OPTIONS | (ONE_LINE_JSON if one_line else _WHITESPACE_OPTIONS)
    return LLMatcher.grammar_from_json_schema(json.dumps({**schema, "x-guidance": options}))


def _convert_gbnf(text: str) -> str:
    """Convert GBNF to Lark. The converter holds the GIL, so a large grammar is converted in a child process."""
    if len(text) <= _MAX_INLINE_GBNF_CHARACTERS:
        return grammar_from("gbnf", text)
    command = [sys.executable, "-P", "-c", _GBNF_CONVERTER]
    try:
        child = subprocess.run(command, input=text.encode(), capture_output=True, timeout=MAX_GBNF_SECONDS, check=False)
    except subprocess.TimeoutExpired:
        raise ValueError(f"converting it from GBNF takes over {MAX_GBNF_SECONDS} seconds") from None
    if child.returncode:
        raise ValueError(child.stderr.decode(errors="replace"))
    return child.stdout.decode()


def _check_size(subject: str, text: str, limit: int) -> None:
    if len(text) > limit:
        raise ValueError(f"{subject} has {len(text)} characters, and the limit is {limit}")


def _check_pattern(node: dict[str, Any]) -> dict[str, Any]:
    key_patterns = node.get("patternProperties")
    for pattern in (node.get("pattern"), *(key_patterns if isinstance(key_patterns, dict) else ())):
        if isinstance(pattern, str):
            _check_size("a pattern", pattern, MAX_REGEX_CHARACTERS)
    return node


def _compile_on_deep_stack(vocabulary: LLTokenizer, definition: str) -> LLMatcher:
    """Compile on a thread with a large stack, since llguidance recurses along chains of references."""
    with ThreadPoolExecutor(1, "lowbit-grammar") as pool:
        with _STACK_LOCK:
            default_stack_bytes = threading.stack_size(_STACK_BYTES)
            try:
                compiled = pool.submit(_compile_matcher, vocabulary, definition)
            finally:
                threading.stack_size(default_stack_bytes)
        return compiled.result()


def _compile_matcher(vocabulary: LLTokenizer, definition: str) -> LLMatcher:
    matcher = LLMatcher(vocabulary, definition, log_level=0, limits=_LIMITS)
    matcher.compute_bitmask()  # detects an unsatisfiable grammar
    if problem := matcher.get_error() or "; ".join(matcher.get_grammar_warnings()):
        raise ValueError("nothing satisfies it" if problem.startswith("NoExtension") else problem)
    return matcher


@lru_cache(1)
def _index_tokens_by_bytes(tokenizer: Tokenizer) -> dict[bytes, int]:
    tokens = set(range(tokenizer.serialize()[1])) - tokenizer.pieces.special_ids
    return {tokenizer.token_bytes(token): token for token in sorted(tokens)}


class _CompiledGrammar(NamedTuple):
    matcher: LLMatcher
    """In its initial state. Its copies share one lexer, and a call on any of them holds that lexer's mutex."""
    vocabulary: LLTokenizer
    tokenizer: Tokenizer
    queue: WorkerQueue


class Grammar:
    """The state of one sequence in its grammar. No end token is ever allowed: the caller ends the sequence."""

    def __init__(self, compiled: _CompiledGrammar, marker: bytes) -> None:
        self.timeout: float | None = None
        """Seconds to wait for a mask or for alternative tokens before `ResultPending` is raised, or None."""
        self._compiled = compiled
        self._vocabulary = compiled.vocabulary
        self._tokenizer = compiled.tokenizer
        self._end_ids = compiled.vocabulary.eos_tokens
        self._marker = marker  # any text is allowed until it has been generated
        self._tail = b""
        self._futures: dict[str, Future[Array]] = {}  # for the current position, by the method's name

    def copy(self) -> Grammar:
        """Return a copy. This object must not have consumed a token."""
        return Grammar(self._compiled, self._marker)

    @cached_property
    def _matcher(self) -> LLMatcher:
        """Copied on first use, so that a queued sequence holds none."""
        return self._compiled.matcher.deep_copy()

    @property
    def is_busy(self) -> bool:
        """Whether a worker is computing for any copy. Every method but `prefetch_mask` may then block on it."""
        return self._compiled.queue.is_busy

    def prefetch_mask(self) -> None:
        """Start the work of `get_allowed_mask` without waiting."""
        if not self._marker:
            self._submit(self._compute_mask)

    @property
    def is_satisfied(self) -> bool:
        """Whether the sequence may end here."""
        return not self._marker and self._matcher.is_accepting()

    @property
    def is_exhausted(self) -> bool:
        """Whether the sequence must end here."""
        return not self._marker and self._matcher.is_stopped()

    def accept_token(self, token: int) -> bool:
        """Consume `token` and return True if it is allowed. This is far cheaper than computing the mask."""
        piece = self._tokenizer.token_bytes(token)
        if token in self._end_ids or not piece:
            return False
        if not self._marker:
            return self._consume_tokens([token])
        text = self._tail + piece
        _, found_marker, rest = text.partition(self._marker)
        if rest and not self._consume_tokens(self._vocabulary.tokenize_bytes(rest)):
            return False
        self._tail = text[-len(self._marker) :]
        if found_marker:
            self._marker = b""
        return True

    def get_allowed_mask(self, vocab_size: int) -> Array:
        """Return the mask of allowed tokens, bool [vocab_size]. `accept_token` may still reject one of them."""
        if self._marker:
            mask = np.ones(vocab_size, np.bool_)
        else:
            bits = self._wait_for(self._compute_mask)
            self._raise_if_failed()
            mask = np.unpackbits(bits, count=vocab_size, bitorder="little").view(np.bool_)
        mask[self._end_ids] = False
        return mask

    def find_alternative_tokens(self) -> Array:
        """Return all tokens that start the forced text, of which `get_allowed_mask` has only the canonical one.

        They are needed if that one is banned or wrong: a special token's name, or a `▁` that decodes to a space.
        """
        return self._wait_for(self._compute_alternative_tokens)

    def _submit(self, method: Callable[[], Array]) -> Future[Array]:
        if method.__name__ not in self._futures:
            self._futures[method.__name__] = self._compiled.queue.submit(method)
        return self._futures[method.__name__]

    def _wait_for(self, method: Callable[[], Array]) -> Array:
        is_known_slow = self.timeout is not None and self._compiled.queue.is_slow
        try:
            return self._submit(method).result(0 if is_known_slow else self.timeout)
        except TimeoutError:
            raise ResultPending from None

    def _compute_mask(self) -> Array:
        return np.frombuffer(self._matcher.compute_bitmask(), np.uint8)

    def _compute_alternative_tokens(self) -> Array:
        forced_bytes = self._matcher.compute_ff_bytes()[:_MAX_TOKEN_BYTES]
        token_ids = _index_tokens_by_bytes(self._tokenizer)
        prefixes = (forced_bytes[: end + 1] for end in range(len(forced_bytes)))
        return np.array([token_ids[prefix] for prefix in prefixes if prefix in token_ids], np.intp)

    def _consume_tokens(self, tokens: list[int]) -> bool:
        start = time.thread_time()
        valid = self._matcher.validate_tokens(tokens) == len(tokens) and self._matcher.consume_tokens(tokens)
        self._raise_if_failed()
        if time.thread_time() - start > MAX_TOKEN_SECONDS:
            raise LowbitError(
                f"structured_outputs took over {MAX_TOKEN_SECONDS} seconds to parse one token. "
                "Make the grammar less ambiguous."
            )
        if valid:
            self._futures.clear()
        return valid

    def _raise_if_failed(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.stop_reason()
            raise LowbitError(f"structured_outputs could not be followed any further ({reason}). Simplify it.")
