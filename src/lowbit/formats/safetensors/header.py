"""The header of a safetensors file, validated in full before any tensor is read.

The safetensors library copies each tensor that it returns and hides its offset, so it cannot be used for mapping.
"""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lowbit.core.arrays import BFLOAT16, FLOAT8
from lowbit.core.errors import LowbitError

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
MAX_NAME_LENGTH = 1000
MAX_AXES = 8

DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    "BF16": BFLOAT16,
    "F8_E4M3": FLOAT8,
    **{f"F{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    **{f"{kind.upper()}{8 * size}": np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)},
}


class Entry(NamedTuple):
    """A tensor's location. `start` is the offset from the beginning of the file."""

    path: Path
    dtype: str
    shape: tuple[int, ...]
    start: int
    nbytes: int


ReadHeader = Callable[[Path], dict[str, Entry]]


def read_header(path: Path) -> dict[str, Entry]:
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            prefix = file.read(8)
            length = int.from_bytes(prefix, "little")
            text = file.read(length) if length <= min(size, MAX_HEADER_BYTES) else b""
    except OSError as error:
        raise LowbitError(f"Cannot read {path}: {error.strerror}. Copy or download the model again.") from error
    if prefix == b"version ":
        raise LowbitError(f"{path} is a Git LFS pointer, not the weights. Run 'git lfs pull' in its directory.")
    if length > MAX_HEADER_BYTES:
        raise _make_damaged_error(path, "it does not begin like a safetensors file")
    _require_size(path, size, 8 + length)
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise _make_damaged_error(path, "its header is not JSON") from error
    if not isinstance(fields, dict):
        raise _make_damaged_error(path, "its header is not a JSON object")
    fields.pop("__metadata__", None)
    entries = {name: parse_entry(path, name, field, 8 + length) for name, field in fields.items()}

    end = 8 + length
    for name, entry in sorted(entries.items(), key=lambda item: (item[1].start, item[1].nbytes)):
        if entry.start != end:
            raise _make_damaged_error(path, f"tensor {name!r} does not begin where the one before it ends")
        end += entry.nbytes
    _require_size(path, size, end)
    if size > end:
        raise _make_damaged_error(path, f"{size - end} bytes follow its last tensor")
    return entries


def parse_entry(path: Path, name: str, field: Any, data_start: int) -> Entry:
    match field:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [begin, end]} if (
            len(name) <= MAX_NAME_LENGTH
            and len(shape) <= MAX_AXES
            and all(type(number) is int and 0 <= number < 2**63 for number in (*shape, begin, end))
        ):
            if dtype not in DTYPES:
                raise LowbitError(
                    f"{path}: tensor {name!r} has the type {dtype!r:.40}, which lowbit cannot run. "
                    "Use a checkpoint in BF16, F16, F32, FP8 (E4M3) or integers."
                )
            if end - begin != math.prod(shape) * DTYPES[dtype].itemsize:
                raise _make_damaged_error(
                    path, f"tensor {name!r} takes {end - begin} bytes, which is wrong for {dtype} {shape}"
                )
            return Entry(path, dtype, tuple(shape), data_start + begin, end - begin)
    raise _make_damaged_error(path, f"the header's entry for {name!r:.200} is malformed")


def _require_size(path: Path, size: int, required_size: int) -> None:
    if size < required_size:
        raise LowbitError(
            f"{path} is cut off: it has {size} bytes and needs {required_size}. Copy or download it again."
        )


def _make_damaged_error(path: Path, problem: str) -> LowbitError:
    return LowbitError(f"{path} is damaged: {problem}. Copy or download it again.")
