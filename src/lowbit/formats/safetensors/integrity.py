"""Detection of an interrupted download into a preallocated file, whose end is still zeros.

Valid files can end in zeros too: biases, zero points, zeroed output projections, and padded rows or columns.
Those start at a tensor or a row, whereas a download stops at any byte.

This runs when a file is opened, before any model has declared its weights, so it can only use the header.
"""

import re
from collections.abc import Mapping
from typing import BinaryIO

from lowbit.core.errors import LowbitError
from lowbit.formats.safetensors.header import DTYPES, Entry

MAY_END_IN_ZEROS = re.compile(r"(bias|offset|zero_point|zeros|g_idx)$|rotary_emb")
_MAY_BE_ALL_ZEROS = re.compile(r"\b(o_proj|down_proj)\b")  # in layers that were added to deepen a model
_MAX_INCIDENTAL_BYTES = 32  # values that happen to be zero
_MIN_READ_BYTES = 1 << 12
_MAX_READ_BYTES = 1 << 22


def require_complete_file(entries: Mapping[str, Entry]) -> None:
    """Raise if the file of `entries` is unfinished. For a valid file, this reads little more than the last page."""
    pending_error = None  # for an all-zero tensor of a kind that is not normally zero
    for name, entry in sorted(entries.items(), key=lambda item: -item[1].start):
        with entry.path.open("rb") as file:
            num_zeros = count_trailing_zeros(file, entry)
        is_incidental = num_zeros <= _MAX_INCIDENTAL_BYTES
        is_expected = is_incidental or MAY_END_IN_ZEROS.search(name)
        if num_zeros < entry.nbytes:
            if not is_incidental and (pending_error or not (is_expected or _is_padding(entry, num_zeros))):
                raise _make_unfinished_error(name, entry, num_zeros)
            return
        if not (is_expected or _MAY_BE_ALL_ZEROS.search(name)):
            pending_error = _make_unfinished_error(name, entry, num_zeros)
    if pending_error:  # the file has nothing but its header
        raise pending_error


def _is_padding(entry: Entry, num_zeros: int) -> bool:
    row_bytes = entry.shape[-1] * DTYPES[entry.dtype].itemsize
    has_padded_rows = num_zeros % row_bytes <= _MAX_INCIDENTAL_BYTES and num_zeros <= entry.nbytes // 4
    return len(entry.shape) > 1 and (num_zeros < row_bytes or has_padded_rows)


def _make_unfinished_error(name: str, entry: Entry, num_zeros: int) -> LowbitError:
    return LowbitError(
        f"{entry.path} is unfinished: it holds only zeros from byte {entry.start + entry.nbytes - num_zeros} on, "
        f"in the tensor {name!r}. Copy or download it again."
    )


def count_trailing_zeros(file: BinaryIO, entry: Entry) -> int:
    """Return the number of zero bytes at the end of the tensor."""
    num_zeros = 0
    while read_size := min(max(num_zeros, _MIN_READ_BYTES), _MAX_READ_BYTES, entry.nbytes - num_zeros):
        file.seek(entry.start + entry.nbytes - num_zeros - read_size)
        stripped_size = len(file.read(read_size).rstrip(b"\0"))
        num_zeros += read_size - stripped_size
        if stripped_size:
            break
    return num_zeros
