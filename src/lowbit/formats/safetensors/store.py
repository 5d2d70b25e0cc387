"""A checkpoint's tensors by name: memory-mapped on demand, validated as they are read, and tracked as used."""

import math
import mmap
import weakref
from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate
from pathlib import Path

import numpy as np

from lowbit.core.arrays import Array, ceil_div, round_up
from lowbit.core.errors import LowbitError
from lowbit.core.machine import drop_pages
from lowbit.formats.safetensors.header import DTYPES, Entry, ReadHeader, read_header
from lowbit.formats.safetensors.holes import BLOCK_BYTES, HoleDetector, find_zero_runs
from lowbit.formats.safetensors.integrity import require_complete_file

FLOAT_DTYPES = ("BF16", "F16", "F32")

_MIN_MAPPED_BYTES = 1 << 17
_SCAN_BYTES = 1 << 19
_FAULT_AROUND_BYTES = 2 << 20  # a page fault also maps neighboring pages, up to this distance
# The smallest bit pattern, without the sign, that is an infinity or a NaN.
_FIRST_NON_FINITE = {"F8_E4M3": 0x7F, "F16": 0x7C00, "BF16": 0x7F80, "F32": 0x7F80_0000}


class TensorStore:
    def __init__(self, directory: Path, files: Sequence[str], read_header: ReadHeader = read_header) -> None:
        self.directory = directory
        self.entries: dict[str, Entry] = {}
        self._hole_detectors: dict[Path, HoleDetector] = {}
        for file in files:
            entries = read_header(directory / file)
            self._hole_detectors[directory / file] = HoleDetector(entries)
            if (directory / file).exists():  # otherwise only its header was downloaded
                require_complete_file(entries)
            for name, entry in entries.items():
                if self.entries.setdefault(name, entry) is not entry:
                    raise self.make_error(name, f"is in {file} too", "Remove the shards of any other checkpoint")
        self._prefixes = {prefix for name in self.entries for prefix in _list_prefixes(name)}
        self._opened_names: set[str] = set()
        self._skipped_prefixes: set[str] = set()
        self._maps: dict[Path, mmap.mmap] = {}
        self._zero_runs: dict[str, set[tuple[int, int]]] = {}

    def has_prefix(self, prefix: str) -> bool:
        """Return whether there is a tensor of this name, or any under it."""
        return prefix in self._prefixes

    def get_entry(self, name: str) -> Entry:
        if name not in self.entries:
            raise self.make_error(name, "is missing")
        return self.entries[name]

    def check_entry(self, name: str, dtypes: Collection[str], shape: tuple[int, ...]) -> Entry:
        """Validate the tensor's type and shape in the header, and mark it as opened."""
        entry = self.get_entry(name)
        self.mark_opened(name)
        if entry.dtype not in dtypes:
            raise self.make_error(name, f"has the type {entry.dtype}, but the config calls for {' or '.join(dtypes)}")
        if _squeeze_shape(entry.shape) != _squeeze_shape(shape):  # writers use both [N] and [N, 1], and [] and [1]
            raise self.make_error(name, f"has the shape {list(entry.shape)}, but the config calls for {list(shape)}")
        return entry

    def read_tensor(self, name: str, shape: tuple[int, ...]) -> Array:
        size = math.prod(shape)
        return self.read_slice(name, 1, range(size), range(1)).reshape(shape)

    def read_slice(self, name: str, num_columns: int, rows: range, columns: range) -> Array:
        """Read a slice of the tensor, viewed as a matrix of `num_columns` columns.

        The slice must be finite and have no hole. A large one is a read-only view of its file.
        """
        entry = self.entries[name]
        dtype = DTYPES[entry.dtype]
        start = rows.start * num_columns * dtype.itemsize
        stop = rows.stop * num_columns * dtype.itemsize
        # Whole blocks, so that a hole is detected however the tensor is sliced.
        block_start = start - start % BLOCK_BYTES
        block_stop = min(round_up(stop, BLOCK_BYTES), entry.nbytes)
        try:
            content = self._read_bytes(entry, entry.start + block_start, block_stop - block_start)
        except (OSError, ValueError) as error:
            raise self.make_error(name, f"cannot be read ({error})", "Check the file and the free memory") from error
        if runs := find_zero_runs(content):
            self._hole_detectors[entry.path].require_no_hole(entry.start + block_start, runs)
            known_runs = self._zero_runs.setdefault(name, set())
            known_runs.update([(block_start + run_start, block_start + run_stop) for run_start, run_stop in runs])
        matrix = content[start - block_start : stop - block_start].view(dtype).reshape(len(rows), num_columns)
        values = matrix[:, columns.start : columns.stop]
        if not is_all_finite(values, entry.dtype):
            problem = "holds non-finite values (NaN or infinity)"
            raise self.make_error(name, problem, "Download or quantize the model again")
        return values

    def list_zero_runs(self, name: str) -> list[tuple[int, int]]:
        """Return the longest runs of zeros in each slice that has been read, as byte ranges within the tensor."""
        return list(self._zero_runs.get(name, ()))

    def is_zero(self, name: str) -> bool:
        entry = self.get_entry(name)
        return bool(entry.nbytes) and not self.read_tensor(name, entry.shape).any()

    def mark_opened(self, name: str) -> None:
        self._opened_names.add(name)

    def mark_skipped(self, prefix: str) -> None:
        """Mark a tensor, or all tensors under a module, as expected to stay unopened."""
        self._skipped_prefixes.add(prefix)

    def list_unopened(self) -> list[str]:
        return [name for name in self.entries if name not in self._opened_names]

    def list_unused(self) -> list[str]:
        """Return the tensors that were neither opened nor skipped."""
        return [name for name in self.list_unopened() if self._skipped_prefixes.isdisjoint(_list_prefixes(name))]

    def make_error(self, name: str, problem: str, hint: str = "") -> LowbitError:
        path = self.entries[name].path if name in self.entries else self.directory
        hint = hint or "Check that config.json and the weights belong together, or download the model again"
        return LowbitError(f"{path}: tensor {name!r} {problem}. {hint}.")

    def _read_bytes(self, entry: Entry, file_offset: int, num_bytes: int) -> Array:
        is_aligned = entry.start % DTYPES[entry.dtype].itemsize == 0
        if num_bytes < _MIN_MAPPED_BYTES or not is_aligned:
            content = np.empty(num_bytes, np.uint8)
            with entry.path.open("rb") as file:
                file.seek(file_offset)
                if file.readinto(content.data) != num_bytes:
                    raise ValueError("its file has been cut off")
            return content
        if entry.path not in self._maps:
            with entry.path.open("rb") as file:
                self._maps[entry.path] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        memory = self._maps[entry.path]
        if memory.size() < file_offset + num_bytes:  # the file's current size: reading past it raises SIGBUS
            raise ValueError("its file has been cut off")
        content = np.frombuffer(memory, np.uint8, num_bytes, file_offset)
        # Every view has `content` as its base, so the pages are released with the last view.
        start = max(file_offset - _FAULT_AROUND_BYTES, 0)
        stop = file_offset + num_bytes + _FAULT_AROUND_BYTES
        weakref.finalize(content, drop_pages, memory, start, stop - start)
        return content


def _list_prefixes(name: str) -> Iterator[str]:
    """Yield `a`, `a.b` and `a.b.c`, for `a.b.c`."""
    return accumulate(name.split("."), "{}.{}".format)


def _squeeze_shape(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def is_all_finite(values: Array, dtype: str) -> bool:
    """Scan the bit patterns: the signed maximum is the largest positive value, and the unsigned the most negative."""
    if dtype not in _FIRST_NON_FINITE or not values.size:
        return True
    first_non_finite = _FIRST_NON_FINITE[dtype]
    sign_bit = 1 << (8 * values.itemsize - 1)
    signed = values.view(f"i{values.itemsize}")
    unsigned = values.view(f"u{values.itemsize}")
    step = ceil_div(_SCAN_BYTES, values.nbytes // len(values))
    return all(
        signed[start : start + step].max() < first_non_finite
        and unsigned[start : start + step].max() < sign_bit + first_non_finite
        for start in range(0, len(values), step)
    )
