"""The documents and conversations of a data file, read only as far as they are consumed."""

import contextlib
import importlib.util
import io
import json
import re
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from lowbit.analysis.json_values import make_json_error, read_json_values
from lowbit.analysis.tables import TABLE_SUFFIXES, read_table, starts_with_header
from lowbit.core.errors import LowbitError, format_install_hint

MAX_RECORD_CHARACTERS = 1 << 26

_CHUNK_CHARACTERS = 1 << 16
_MIN_TRUNCATED_BYTES = 1 << 12  # a shorter first read holds the whole file
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")
_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
_RECORD_START = re.compile(r'\{\s*"[^"]*"\s*:|\[\s*\{\s*"')
_DEFAULT_COLUMNS = ("text", "messages")

type _Rows = Iterator[tuple[str, Any]]
"""Values, each after its location."""


class Record(NamedTuple):
    location: str
    """The file and the line or row, for error messages."""
    content: str | list[Any]
    """A document, or a conversation's messages."""
    is_continuation: bool = False
    """Whether it is the next chunk of the previous document."""
    tools: list[Any] | None = None
    """The tool definitions of a conversation."""


def read_records(path: Path, text_column: str | None = None) -> Generator[Record, None, None]:
    """Yield the records of a JSON, JSON Lines, Parquet or table file, according to its suffix.

    Any other file is JSON Lines if it starts with such records, a table if `text_column` is set or it starts with a
    header, and otherwise one text document.
    """
    suffix = path.suffix.lower()
    columns = _DEFAULT_COLUMNS if text_column is None else (text_column,)
    try:
        if suffix == ".parquet":
            yield from _parse_records(_read_parquet_rows(path), columns)
            return
        with path.open("rb") as binary, io.TextIOWrapper(binary, "utf-8-sig", "surrogateescape") as file:
            if suffix == ".json":
                values = read_json_values(path, _read_line_chunks(path, file), MAX_RECORD_CHARACTERS)
                yield from _parse_records(values, columns)
            elif suffix in _JSON_LINES_SUFFIXES or (suffix not in TABLE_SUFFIXES and _is_json_lines(binary.peek())):
                yield from _parse_records(_read_json_lines(path, file), columns)
            elif suffix in TABLE_SUFFIXES or text_column is not None or starts_with_header(binary.peek(), columns):
                rows = read_table(path, _read_lines(path, file), columns, MAX_RECORD_CHARACTERS)
                yield from _parse_records(rows, columns)
            else:
                yield from _read_text_chunks(path, file)
    except OSError as error:
        raise LowbitError(f"Cannot read {path}: {error.strerror or error}. Check its path.") from error


def _is_json_lines(head: bytes) -> bool:
    """Return whether the first line of `head`, and most of its lines, are JSON objects or lists of them.

    The last line may be truncated. Lines are not parsed, so that a malformed record is an error and not text.
    """
    *complete_lines, last_line = (line.strip() for line in re.split("[\r\n]", head.decode("utf-8-sig", "replace")))
    is_record = [bool(_RECORD_START.match(line)) and line.endswith(("}", "]")) for line in complete_lines if line]
    if _RECORD_START.match(last_line):
        is_record.append(bool(is_record) or len(head) >= _MIN_TRUNCATED_BYTES or last_line.endswith(("}", "]")))
    elif last_line and len(head) < _MIN_TRUNCATED_BYTES:
        is_record.append(False)
    return bool(is_record) and is_record[0] and 2 * sum(is_record) > len(is_record)


def _parse_records(rows: _Rows, columns: tuple[str, ...]) -> Iterator[Record]:
    return (_parse_record(location, value, columns) for location, value in rows)


def _parse_record(location: str, value: Any, columns: tuple[str, ...]) -> Record:
    fields = {}
    if isinstance(value, dict):
        fields = value
        present_columns = [column for column in columns if fields.get(column) is not None]
        if not present_columns:
            other_columns = [key for key, item in fields.items() if item is not None]
            raise LowbitError(
                f"{location} has no {' or '.join(map(repr, columns))}, only {other_columns!r:.200}. "
                "Fix it, or name the column with --text-column."
            )
        column = next(filter(fields.get, present_columns), present_columns[0])
        value = fields[column]
        if column == "messages" and value:
            value = _decode_cell(location, column, value)
        elif column != "text":
            with contextlib.suppress(LowbitError):
                decoded = _decode_cell(location, column, value)
                value = decoded if _is_conversation(decoded) else value
    if isinstance(value, str):
        return Record(location, value)
    if _is_conversation(value):
        return Record(location, value, tools=_read_tools(location, fields.get("tools")))
    raise LowbitError(
        f"{location} holds {value!r:.60}, which is neither text nor a list of messages with roles. Fix it."
    )


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) and "role" in item for item in value)


def _decode_cell(location: str, column: str, value: Any) -> Any:
    """Parse a list or an object that is stored as JSON text, as in tables and many data sets."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    return _parse_json(f"{location}, column {column!r}", value)


def _parse_json(location: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise make_json_error(location, error) from error


def _read_tools(location: str, value: Any) -> list[Any] | None:
    tools = _decode_cell(location, "tools", value)
    if not tools:
        return None
    if isinstance(tools, list):
        tools = [_decode_cell(location, "tools", tool) for tool in tools]
        if all(isinstance(tool, dict) for tool in tools):
            return tools
    raise LowbitError(f"{location}: 'tools' must be a list of tool definitions, not {value!r:.60}.")


def _require_utf8(path: Path, text: str, first_line: int) -> None:
    if match := _UNDECODED_BYTE.search(text) or re.search("\0", text):
        line = first_line + text.count("\n", 0, match.start())
        raise LowbitError(f"{path}, line {line} is not UTF-8 text. Save the file as UTF-8, and not compressed.")


def split_text(text: str) -> Iterator[str]:
    """Yield chunks to tokenize. A tokenizer needs 100 times a text's size, and only its start may be needed."""
    start = 0
    while len(text) - start > _CHUNK_CHARACTERS:
        stop = start + _find_last_boundary(text[start : start + _CHUNK_CHARACTERS])
        yield text[start:stop]
        start = stop
    yield text[start:]


def _find_last_boundary(text: str) -> int:
    """Return the index of the last space between two words, which no token crosses, or else the length."""
    match = re.match(r".*\w(?= \w)", text, re.DOTALL)
    return match.end() if match else len(text)


def _read_text_chunks(path: Path, file: TextIO) -> Iterator[Record]:
    line = 1
    remainder = ""
    is_continuation = False
    while chunk := file.read(_CHUNK_CHARACTERS):
        text = remainder + chunk
        _require_utf8(path, text, line)
        stop = _find_last_boundary(text) if len(chunk) == _CHUNK_CHARACTERS else len(text)
        yield Record(f"{path}, line {line}", text[:stop], is_continuation)
        line += text.count("\n", 0, stop)
        remainder = text[stop:]
        is_continuation = True
    if remainder:
        yield Record(f"{path}, line {line}", remainder, is_continuation)


def _read_line_chunks(path: Path, file: TextIO) -> Iterator[tuple[int, str]]:
    """Yield each line with its number. A long line comes in several chunks."""
    line = 1
    while chunk := file.readline(_CHUNK_CHARACTERS):
        _require_utf8(path, chunk, line)
        yield line, chunk
        line += chunk.endswith("\n")


def _read_lines(path: Path, file: TextIO) -> Iterator[str]:
    for line, text in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARACTERS), ""), 1):
        if len(text) == MAX_RECORD_CHARACTERS:
            raise LowbitError(
                f"{path}, line {line} has over {MAX_RECORD_CHARACTERS} characters. Put one record on each line."
            )
        _require_utf8(path, text, line)
        yield text


def _read_json_lines(path: Path, file: TextIO) -> _Rows:
    for line, text in enumerate(_read_lines(path, file), 1):
        if text.strip():
            location = f"{path}, line {line}"
            yield location, _parse_json(location, text)


def _remove_nulls(value: Any) -> Any:
    """Drop the null keys that Parquet adds to each object of a column, which a chat template would print."""
    if isinstance(value, dict):
        return {key: _remove_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_remove_nulls, value)) if isinstance(value, list) else value


def _read_parquet_rows(path: Path) -> _Rows:
    if importlib.util.find_spec("pyarrow") is None:
        raise LowbitError(f"Reading {path} needs pyarrow. {format_install_hint('pyarrow', 'parquet')}")
    import pyarrow
    from pyarrow import parquet

    try:
        with path.open("rb") as binary, parquet.ParquetFile(binary, buffer_size=1 << 20, pre_buffer=False) as file:
            rows = (row for batch in file.iter_batches(batch_size=64) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield f"{path}, row {number}", _remove_nulls(row)
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise LowbitError(f"{path} is not a valid Parquet file: {error}. Write or download it again.") from error
