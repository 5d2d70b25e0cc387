"""The size of a JSON body, and the memory that it takes once parsed, measured while it arrives."""

from collections import Counter
from typing import NamedTuple

from lowbit.server.errors import HttpError

MAX_BODY_BYTES = 32 << 20
MAX_VALUES = 1 << 21
MAX_KEYS = 1 << 18
MAX_CONTAINERS = 1 << 17

_MEMORY_PER_BYTE = 6  # the raw bytes, and strings of up to four bytes for each character, some of them copied


class _Element(NamedTuple):
    name: str
    delimiters: bytes
    max_count: int
    memory_bytes: int


_ELEMENTS = (
    _Element("values", b",", MAX_VALUES, 80),
    _Element("object keys", b":", MAX_KEYS, 160),
    _Element("lists and objects", b"[{", MAX_CONTAINERS, 800),
)


def check_body_bytes(byte_count: int) -> None:
    if byte_count > MAX_BODY_BYTES:
        raise HttpError(413, f"The body is over the limit of {MAX_BODY_BYTES} bytes. Send less at a time.")


class BodyMeter:
    """Counts the delimiters outside strings, so that no text is refused for its punctuation."""

    def __init__(self) -> None:
        self.byte_count = 0
        self._counts: Counter[str] = Counter()
        self._in_string = False
        self._pending_escape = b""

    def add_chunk(self, chunk: bytes) -> int:
        """Return the bytes of memory that `chunk` adds to the parsed body. Raise past a limit."""
        self.byte_count += len(chunk)
        check_body_bytes(self.byte_count)
        structure = self._remove_strings(chunk)
        memory_bytes = len(chunk) * _MEMORY_PER_BYTE
        for element in _ELEMENTS:
            count = sum(map(structure.count, element.delimiters))
            memory_bytes += count * element.memory_bytes
            self._counts[element.name] += count
            if self._counts[element.name] > element.max_count:
                message = f"The body is over the limit of {element.max_count} {element.name}. Send less at a time."
                raise HttpError(413, message)
        return memory_bytes

    def _remove_strings(self, chunk: bytes) -> bytes:
        if b"\0" in chunk:  # UTF-16 or UTF-32, in which a quote's byte may be part of another character
            return chunk
        unescaped = (self._pending_escape + chunk).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._pending_escape = b"\\" if unescaped.endswith(b"\\") else b""
        spans = unescaped.split(b'"')
        structure = b"".join(spans[self._in_string :: 2])
        self._in_string ^= len(spans) % 2 == 0
        return structure
