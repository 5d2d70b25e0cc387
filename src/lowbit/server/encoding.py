"""JSON written incrementally, so that a large response is never in memory at once and never holds the GIL for long."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from lowbit.server.errors import to_json

CHUNK_CHARACTERS = 1 << 16

_MAX_EAGER_ITEMS = 16
_INTEGERS_PER_FRAGMENT = 1 << 13


def map_lazily(function: Callable[..., Any], first: Sequence[Any], *others: Iterable[Any]) -> Iterable[Any]:
    """`map` for `iter_json`. A short result is a list, which is faster to encode."""
    items = map(function, first, *others)
    return list(items) if len(first) <= _MAX_EAGER_ITEMS else items


def iter_json(value: Any) -> Iterator[str]:
    """Yield fragments of the JSON of `value`, in which iterators and integer arrays stand for lists."""
    try:
        text = to_json(value)
    except TypeError:
        if not isinstance(value, dict | list | array | Iterator):
            raise
    else:
        yield text
        return
    yield "{" if isinstance(value, dict) else "["
    if isinstance(value, dict):
        for index, (key, item) in enumerate(value.items()):
            yield f"{',' if index else ''}{to_json(str(key))}:"
            yield from iter_json(item)
    elif isinstance(value, array):
        for start in range(0, len(value), _INTEGERS_PER_FRAGMENT):
            yield ("," if start else "") + to_json(value[start : start + _INTEGERS_PER_FRAGMENT].tolist())[1:-1]
    else:
        for index, item in enumerate(value):
            yield "," if index else ""
            yield from iter_json(item)
    yield "}" if isinstance(value, dict) else "]"


def read_chunk(fragments: Iterator[str]) -> str:
    """Join fragments until there are `CHUNK_CHARACTERS`. A shorter result means that `fragments` is exhausted."""
    chunk = []
    character_count = 0
    for fragment in fragments:
        chunk.append(fragment)
        character_count += len(fragment)
        if character_count >= CHUNK_CHARACTERS:
            break
    return "".join(chunk)
