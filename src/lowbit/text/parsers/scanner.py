"""A scanner for streamed text. A `Step` is a coroutine that yields when it needs input, and resumes after `feed`."""

import re
from collections.abc import Callable, Generator, Iterable

type Step[T] = Generator[None, None, T]

_SPACE = re.compile(r"\s*")
_SCALAR = re.compile(r"[\w.+-]*")
_IN_STRING = re.compile(r'[^"\\]*(?:\\.[^"\\]*)*', re.DOTALL)
_BETWEEN_STRINGS = re.compile(r'[^"{}\[\]<`]*')


class Scanner:
    """Never backtracks. Consumed text is buffered until the caller calls `release`, to emit or discard it."""

    def __init__(self) -> None:
        self.ended = False
        self._text = ""
        self._position = 0
        self._buffer: list[str] = []

    def feed(self, text: str) -> None:
        self._text = self._text[self._position :] + text
        self._position = 0

    def release(self) -> str:
        """Return and clear the buffered text."""
        text = "".join(self._buffer)
        self._buffer = []
        return text

    def buffer_text(self, text: str) -> None:
        self._buffer.append(text)

    def peek(self) -> Step[str]:
        """Return the next character, or an empty string at the end."""
        while self._position == len(self._text) and not self.ended:
            yield
        return self._text[self._position : self._position + 1]

    def accept(self, *literals: str) -> Step[bool]:
        """Consume `literals` in order, with any whitespace before each. Return False at the first mismatch."""
        for literal in filter(None, map(str.strip, literals)):
            yield from self.skip_whitespace()
            while not self.ended and self._is_partial_match(literal, self._position):
                yield
            if not self._text.startswith(literal, self._position):
                return False
            self.buffer_text(self._advance(self._position + len(literal)))
        return True

    def skip_whitespace(self) -> Step[None]:
        yield from self._consume_pattern(_SPACE, self.buffer_text)

    def consume_until(self, markers: Iterable[str], sink: Callable[[str], None]) -> Step[str | None]:
        """Send the text before the first of `markers` to `sink`, and return that marker without consuming it."""
        markers = tuple(markers)
        first_characters = re.compile("|".join(re.escape(marker[0]) for marker in markers) or "(?!)")
        while True:
            for match in first_characters.finditer(self._text, self._position):
                start = match.start()
                found = next((marker for marker in markers if self._text.startswith(marker, start)), None)
                if found or (not self.ended and any(self._is_partial_match(marker, start) for marker in markers)):
                    break
            else:
                start, found = len(self._text), None
            sink(self._advance(start))
            if found or self.ended:
                return found
            yield

    def read_value(self) -> Step[str]:
        """Consume one JSON value, and return its text."""
        yield from self.skip_whitespace()
        first = len(self._buffer)
        yield from self.stream_value(self.buffer_text)
        return "".join(self._buffer[first:])

    def stream_value(self, sink: Callable[[str], None]) -> Step[None]:
        """Send one JSON value to `sink` as it arrives. An unterminated value ends at a marker or a code fence."""
        if (yield from self.peek()) not in ('"', "{", "["):
            yield from self._consume_pattern(_SCALAR, sink)
            return
        depth = 0
        while (character := (yield from self.peek())) not in ("", "<", "`"):
            sink(self._advance(self._position + 1))
            if character == '"':
                yield from self._consume_string(sink)
            else:
                depth += 1 if character in "{[" else -1
            if depth == 0:
                return
            yield from self._consume_pattern(_BETWEEN_STRINGS, sink)

    def _consume_string(self, sink: Callable[[str], None]) -> Step[None]:
        while True:
            yield from self._consume_pattern(_IN_STRING, sink)
            if self.ended or self._text[self._position] == '"':
                sink(self._advance(self._position + 1))
                return
            yield  # the text ends in a backslash, so the escaped character has not arrived

    def _consume_pattern(self, pattern: re.Pattern[str], sink: Callable[[str], None]) -> Step[None]:
        while True:
            if (match := pattern.match(self._text, self._position)) and match[0]:
                sink(self._advance(match.end()))
            if self._position < len(self._text) or self.ended:
                return
            yield

    def _is_partial_match(self, literal: str, start: int) -> bool:
        return len(self._text) - start < len(literal) and literal.startswith(self._text[start:])

    def _advance(self, end: int) -> str:
        text = self._text[self._position : end]
        self._position += len(text)
        return text
