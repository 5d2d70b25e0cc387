"""The records of a `.json` file, parsed as they are read."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from lowbit.core.errors import LowbitError

_MAX_DEPTH = 200


def read_json_values(path: Path, chunks: Iterable[tuple[int, str]], max_length: int) -> Iterator[tuple[str, Any]]:
    """Yield the location and value of each item of a top-level list, or else of each top-level value (JSON Lines).

    `chunks` are line numbers, each with some text of that line. A value has at most `max_length` characters.
    """
    import ijson

    record_length = 0

    def count_chunks() -> Iterator[tuple[int, str]]:
        nonlocal record_length
        for line, text in chunks:
            record_length += len(text)
            if record_length > max_length:
                raise LowbitError(f"{path}, line {line} is in a record of over {max_length} characters. Split it.")
            yield line, text

    record_depth = None  # 1 within a top-level list, and otherwise 0
    depth = 0
    for line, event, value in _parse_events(path, count_chunks()):
        if record_depth is None:
            record_depth = int(event == "start_array")
        elif depth < record_depth:
            raise make_json_error(f"{path}, line {line}", "Extra data after the list")
        if depth == record_depth:
            location = f"{path}, line {line}"
            builder = ijson.ObjectBuilder()
        previous_depth = depth
        depth += event.startswith("start_") - event.startswith("end_")
        if depth > _MAX_DEPTH:
            raise make_json_error(f"{path}, line {line}", f"It is nested over {_MAX_DEPTH} levels deep")
        if min(previous_depth, depth) < record_depth:  # a bracket of the top-level list
            continue
        builder.event(event, value)
        if depth == record_depth:
            record_length = 0
            yield location, builder.value


def _parse_events(path: Path, chunks: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str, Any]]:
    """Yield ijson's events with their line numbers. The events before a syntax error are yielded first."""
    import ijson

    events = ijson.sendable_list()
    # The C back end silently replaces lone surrogates, and raises SystemError for an overlong integer.
    parser = ijson.get_backend("python").basic_parse_coro(events, multiple_values=True, use_float=True)
    line = 1
    is_blank = True
    error = None
    try:
        for line, text in chunks:
            is_blank = is_blank and text.isspace()
            parser.send(text.encode())
            yield from ((line, event, value) for event, value in events)
            events.clear()
        if not is_blank:
            parser.close()
    except (ijson.JSONError, ValueError) as syntax_error:
        error = syntax_error
    finally:
        with contextlib.suppress(ijson.JSONError, ValueError):  # reading may stop before the end of the file
            parser.close()
    yield from ((line, event, value) for event, value in events)
    if error:
        raise make_json_error(f"{path}, line {line}", error) from error


def make_json_error(location: str, reason: Exception | str) -> LowbitError:
    return LowbitError(f"{location} is not valid JSON: {getattr(reason, 'msg', reason)!s:.100}. Fix or remove it.")
