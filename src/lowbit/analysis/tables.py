"""CSV and TSV files, as programs and spreadsheets write them."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from lowbit.core.errors import LowbitError

TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".psv")

_DELIMITERS = "\t,;|"
_NO_DELIMITER = "\0"  # no line has it, so a table of one column may have unquoted commas
_MAX_HEADER_LINE = 20
_STRICT_HEADER = re.compile(r'(?:[\w "-]*\t)+[\w "-]*|(?:[\w"-]*[,;])+[\w"-]*')


class _Header(NamedTuple):
    line_index: int
    names: list[str]
    delimiter: str
    has_padding: bool
    """A space follows each delimiter."""


def starts_with_header(head: bytes, columns: Sequence[str]) -> bool:
    """Return whether a file's first line is several column names, one of them in `columns`, and so is not prose."""
    line = re.split("[\r\n]", head.decode("utf-8-sig", "replace"), maxsplit=1)[0]
    return bool(_STRICT_HEADER.fullmatch(line) and _find_header([line], columns))


def read_table(
    path: Path, lines: Iterator[str], columns: Sequence[str], max_cell_length: int
) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield the location and the `columns` and `tools` cells of each row that has a value in one of `columns`."""
    csv.field_size_limit(max(csv.field_size_limit(), max_cell_length))
    head = list(islice(lines, _MAX_HEADER_LINE))
    if (header := _find_header(head, columns)) is None:
        first_line = next(filter(None, map(str.strip, head)), "")
        raise LowbitError(
            f"{path} has no header with the column {' or '.join(map(repr, columns))}: it starts with "
            f"{first_line!r:.200}. Name a column with --text-column. For plain text, use a .txt file without that flag."
        )
    indices = {column: _find_column(path, header, column) for column in (*columns, "tools")}
    body = chain(head[header.line_index + 1 :], lines)
    reader = csv.reader(body, delimiter=header.delimiter, skipinitialspace=header.has_padding, strict=True)
    while True:
        location = f"{path}, line {header.line_index + reader.line_num + 2}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            raise LowbitError(f"{location} has a wrongly quoted cell: {error}. Double each quote in a cell.") from error
        if any(map(str.strip, cells[len(header.names) :])):
            raise LowbitError(
                f"{location} has {len(cells)} cells, but the header has {len(header.names)}. "
                f"Quote each cell that contains {header.delimiter!r}."
            )
        row = {key: cells[i] for key, i in indices.items() if i is not None and i < len(cells) and cells[i].strip()}
        if any(column in row for column in columns) and cells != header.names:  # joined files repeat the header
            yield location, row


def _find_header(lines: Sequence[str], columns: Sequence[str]) -> _Header | None:
    """Return the line that has one of `columns` as a cell. Titles and empty rows may precede it."""
    candidates = list(_list_header_candidates(lines, columns))
    # A title may be a column's name too, such as "Messages".
    strict = (header for header in candidates if _STRICT_HEADER.fullmatch(lines[header.line_index].rstrip("\n")))
    return next(chain(strict, candidates), None)


def _list_header_candidates(lines: Sequence[str], columns: Sequence[str]) -> Iterator[_Header]:
    expected_names = set(map(_normalize_name, columns))
    for line_index, line in enumerate(lines):
        # A name may contain another delimiter, as in "length, in words", but the true one is the most frequent.
        delimiters = sorted((delimiter for delimiter in _DELIMITERS if delimiter in line), key=line.count, reverse=True)
        for delimiter in (*delimiters, _NO_DELIMITER):
            names = _list_cells(line, delimiter)
            if expected_names.isdisjoint(map(_normalize_name, names)):
                continue
            # Below a row that is as full as this one, this one is data.
            max_title_cells = max(_count_values(names) - 1, 1)
            if all(_count_values(_list_cells(title, delimiter)) <= max_title_cells for title in lines[:line_index]):
                yield _Header(line_index, names, delimiter, 0 < line.count(delimiter) == line.count(f"{delimiter} "))


def _list_cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _count_values(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _find_column(path: Path, header: _Header, column: str) -> int | None:
    exact = [index for index, name in enumerate(header.names) if name == column]
    similar = [index for index, name in enumerate(header.names) if _normalize_name(name) == _normalize_name(column)]
    if len(indices := exact or similar) > 1:
        raise LowbitError(f"{path}, line {header.line_index + 1} has {len(indices)} columns {column!r}. Rename one.")
    return indices[0] if indices else None


def _normalize_name(name: str) -> str:
    return name.strip().casefold()
