"""Detecting a range of zeros inside a file, as an interrupted parallel download leaves it.

Valid files have long runs of zeros too: whole matrices, unused or pruned rows, padded columns and sparse weights.
Those end where a row does, or repeat in the neighboring rows. A hole cuts a row of an otherwise dense matrix,
or reaches from inside one tensor, over whole matrices, to inside another.
"""

from bisect import bisect_right
from collections.abc import Mapping
from typing import BinaryIO

import numpy as np

from lowbit.core.arrays import Array
from lowbit.core.errors import LowbitError
from lowbit.formats.safetensors.header import DTYPES, Entry
from lowbit.formats.safetensors.integrity import MAY_END_IN_ZEROS, count_trailing_zeros

BLOCK_BYTES = 1 << 11  # one word of each block is probed, so a run of twice this length cannot be missed
_BLOCKS_PER_PASS = 1 << 9
_MAX_RUNS = 4  # the longest runs of a tensor that are examined, since a pruned one may have thousands
_MIN_CONTEXT_ROWS = 2
_CONTEXT_ROWS = 16
_MIN_ROW_PART_BYTES = 8  # on each side of a cut, since shorter runs occur by chance
_MIN_RUN_RATIO = 4  # of the zeros in a cut row to the longest run of zeros in its context
_MAX_DENSE_ZEROS = 0.05  # the share of zeros that rounding to 8 bits leaves in a dense matrix
_MIN_LEADING_ROWS = 4  # more than the special tokens that an embedding may begin with


class HoleDetector:
    """Checks the tensors of one file as they are read."""

    def __init__(self, entries: Mapping[str, Entry]) -> None:
        self._entries = sorted((item for item in entries.items() if item[1].nbytes), key=lambda item: item[1].start)

    def require_no_hole(self, file_offset: int, runs: list[list[int]]) -> None:
        """`runs` are those of `find_zero_runs` in a range of a tensor's bytes, which starts at `file_offset`."""
        for start, stop in runs:
            with self._entries[0][1].path.open("rb") as file:
                # The run may continue in the adjacent tensors. Further out, it is found when those are read.
                window_start = max(file_offset + start - 2 * BLOCK_BYTES, 0)
                file.seek(window_start)
                if before := file.read(file_offset + start - window_start).rstrip(b"\0"):
                    self._check_boundary(file, window_start + len(before) - 1, is_run_start=True)
                file.seek(file_offset + stop)
                if after := file.read(2 * BLOCK_BYTES).lstrip(b"\0"):
                    self._check_boundary(file, file.tell() - len(after), is_run_start=False)

    def _check_boundary(self, file: BinaryIO, offset: int, *, is_run_start: bool) -> None:
        """`offset` is that of the nonzero byte next to a run of zeros."""
        index = bisect_right(self._entries, offset, key=lambda item: item[1].start) - 1
        if index < 0:  # it is in the header
            return
        name, entry = self._entries[index]
        if len(entry.shape) < 2 or MAY_END_IN_ZEROS.search(name):
            return
        is_hole = _cuts_dense_row(file, entry, offset, is_run_start=is_run_start)
        if is_hole or (not is_run_start and self._spans_matrices(file, index, offset)):
            raise LowbitError(
                f"{entry.path} is unfinished: a range of zeros {'starts' if is_run_start else 'ends'} at byte "
                f"{offset + is_run_start}, inside the tensor {name!r}. Copy or download it again."
            )

    def _spans_matrices(self, file: BinaryIO, index: int, offset: int) -> bool:
        """Return whether the zeros before `offset`, in tensor `index`, cover matrices and start inside another."""
        entry = self._entries[index][1]
        num_leading = offset - entry.start
        if num_leading < _MIN_LEADING_ROWS * _get_row_bytes(entry):
            return False
        if count_trailing_zeros(file, entry._replace(nbytes=num_leading)) < num_leading:
            return False
        first_row = num_leading // _get_row_bytes(entry)
        if _read_zero_mask(file, entry, first_row, first_row + _CONTEXT_ROWS).mean() > _MAX_DENSE_ZEROS:
            return False
        covers_matrix = False
        for _, previous in reversed(self._entries[:index]):
            if (num_trailing := count_trailing_zeros(file, previous)) < previous.nbytes:
                return covers_matrix and num_trailing >= _get_row_bytes(previous)
            covers_matrix |= len(previous.shape) > 1
        return False


def find_zero_runs(octets: Array) -> list[list[int]]:
    """Return the byte ranges of the longest runs of blocks that hold only zeros."""
    num_blocks = len(octets) // BLOCK_BYTES
    blocks = octets[: num_blocks * BLOCK_BYTES].view(np.uint64).reshape(num_blocks, BLOCK_BYTES // 8)
    if blocks[:, 0].all():
        return []
    is_zero = (blocks[:, 0] | blocks[:, 1] | blocks[:, -1]) == 0
    candidates = np.flatnonzero(is_zero)
    for start in range(0, len(candidates), _BLOCKS_PER_PASS):
        indices = candidates[start : start + _BLOCKS_PER_PASS]
        is_zero[indices] = blocks[indices].max(axis=1) == 0
    runs = _list_runs(is_zero)
    longest = np.argsort(runs[:, 0] - runs[:, 1], kind="stable")[:_MAX_RUNS]
    ranges: list[list[int]] = (runs[longest] * BLOCK_BYTES).tolist()
    return ranges


def _list_runs(mask: Array) -> Array:
    """Return `[num_runs, 2]`: the start and stop index of each run of true values."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)


def _cuts_dense_row(file: BinaryIO, entry: Entry, offset: int, *, is_run_start: bool) -> bool:
    """Return whether the zeros next to the byte at `offset` are far longer than any run in the preceding rows.

    For the end of a run, the rows after it are the context.
    """
    itemsize = DTYPES[entry.dtype].itemsize
    num_columns = entry.shape[-1]
    row, column = divmod((offset - entry.start) // itemsize, num_columns)
    num_zeroed = num_columns - column - 1 if is_run_start else column
    if min(num_zeroed, num_columns - num_zeroed) * itemsize < _MIN_ROW_PART_BYTES:
        return False
    first_row, last_row = (max(row - _CONTEXT_ROWS, 0), row) if is_run_start else (row, row + _CONTEXT_ROWS)
    is_zero = _read_zero_mask(file, entry, first_row, last_row + 1)
    is_zero = is_zero[~is_zero.all(axis=1)]
    if len(is_zero) <= _MIN_CONTEXT_ROWS:
        return False
    context = is_zero.reshape(-1)[:-num_zeroed] if is_run_start else is_zero.reshape(-1)[num_zeroed:]
    return bool(num_zeroed > _MIN_RUN_RATIO * np.diff(_list_runs(context)).max(initial=0))


def _read_zero_mask(file: BinaryIO, entry: Entry, start_row: int, stop_row: int) -> Array:
    """Return bool `[num_rows, num_columns]`: which values of those rows, as far as they exist, have no bit set."""
    row_bytes = _get_row_bytes(entry)
    file.seek(entry.start + start_row * row_bytes)
    content = file.read(min(stop_row * row_bytes, entry.nbytes) - start_row * row_bytes)
    is_zero: Array = np.frombuffer(content, f"u{DTYPES[entry.dtype].itemsize}") == 0
    return is_zero.reshape(-1, entry.shape[-1])


def _get_row_bytes(entry: Entry) -> int:
    return entry.shape[-1] * DTYPES[entry.dtype].itemsize if entry.shape else entry.nbytes
