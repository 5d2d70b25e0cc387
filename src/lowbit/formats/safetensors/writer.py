"""Writing files atomically, and safetensors files from a stream of tensors."""

import contextlib
import json
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from lowbit.core.arrays import Array
from lowbit.core.errors import LowbitError
from lowbit.formats.safetensors.header import DTYPES
from lowbit.formats.safetensors.store import is_all_finite

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_COPY_BYTES = 1 << 20


class StackSlot(NamedTuple):
    """A matrix's position in the 3-D tensor `name`. Those at one `stack_index` are concatenated along their rows."""

    name: str
    stack_index: int
    row_order: int


class _SpooledArray(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    start: int
    nbytes: int


def get_partial_path(path: Path) -> Path:
    """Return where `atomic_file` writes `path` until it is complete."""
    return path.with_name(f".{path.name}.partial")


@contextlib.contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """Open a file that appears at `path` only once it is complete."""
    partial_path = get_partial_path(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial_path.unlink(missing_ok=True)  # a killed run's, which may share its inode with a hard-linked backup
        with partial_path.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial_path.replace(path)
    except OSError as error:
        raise LowbitError(
            f"Cannot write {path}: {error.strerror}. Free some space, or choose a directory that can be written to."
        ) from error
    finally:
        with contextlib.suppress(OSError):
            partial_path.unlink()


def write_safetensors(
    path: Path, tensors: Iterable[tuple[str | StackSlot, Array]], get_metadata: Callable[[], str]
) -> None:
    """Write `tensors` with only one in memory at a time. `get_metadata` is called after the last, for the header.

    The header comes first but depends on every tensor, so the tensors are spooled to a temporary file.
    """
    with atomic_file(path) as file, tempfile.TemporaryFile(dir=path.parent) as spool:
        spooled: dict[str, dict[tuple[int, ...], _SpooledArray]] = {}
        for key, values in tensors:
            name, position = (key, ()) if isinstance(key, str) else (key.name, (key.stack_index, key.row_order))
            if position in spooled.setdefault(name, {}):
                raise ValueError(f"The tensor {name!r} was given twice.")
            flat = np.ascontiguousarray(values).reshape(-1)
            if not is_all_finite(flat, _DTYPE_NAMES[flat.dtype]):
                raise LowbitError(
                    f"The tensor {name!r} would hold NaN or infinity, so {path} was not written. "
                    "Check the model's weights and any calibration data."
                )
            spooled[name][position] = _SpooledArray(values.dtype, values.shape, spool.tell(), flat.nbytes)
            spool.write(flat.view(np.uint8).data)
            del values, flat  # before the next one is made

        # The format allows no gaps, so only this order keeps every tensor aligned.
        types = {name: _get_dtype_and_shape(name, matrices) for name, matrices in spooled.items()}
        order = sorted(spooled, key=lambda name: (-types[name][0].itemsize, name))
        header: dict[str, object] = {"__metadata__": {"format": "pt", "lowbit": get_metadata()}}
        end = 0
        for name in order:
            dtype, shape = types[name]
            size = sum(matrix.nbytes for matrix in spooled[name].values())
            header[name] = {"dtype": _DTYPE_NAMES[dtype], "shape": shape, "data_offsets": [end, end + size]}
            end += size
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        file.write(len(text).to_bytes(8, "little") + text)
        for name in order:
            for _, matrix in sorted(spooled[name].items()):
                spool.seek(matrix.start)
                for offset in range(0, matrix.nbytes, _COPY_BYTES):
                    file.write(spool.read(min(_COPY_BYTES, matrix.nbytes - offset)))


def _get_dtype_and_shape(
    name: str, matrices: dict[tuple[int, ...], _SpooledArray]
) -> tuple[np.dtype[Any], tuple[int, ...]]:
    first = next(iter(matrices.values()))
    if () in matrices:
        return first.dtype, first.shape
    if any(matrix.dtype != first.dtype for matrix in matrices.values()):
        raise LowbitError(f"The layers that are stacked as {name!r} have different types. Save the model in one type.")
    stack_size = len({stack_index for stack_index, _ in matrices})
    return first.dtype, (stack_size, sum(matrix.shape[0] for matrix in matrices.values()) // stack_size, first.shape[1])


def read_metadata(path: Path) -> str:
    """Return the metadata string of a file that `write_safetensors` wrote."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    if "lowbit" not in header.get("__metadata__", {}):
        raise LowbitError(f"{path} was not written by lowbit. Choose an empty directory for the output.")
    return str(header["__metadata__"]["lowbit"])
