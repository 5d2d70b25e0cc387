"""The symbolic matrices that recording passes between operations. They have values only during a replay."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from lowbit.backends.cpu.command_buffer import PADDING_ROWS, BufferRef, CommandBuffer, Count, Tasks, allocate_temporary
from lowbit.backends.cpu.kernels.rows import Rows
from lowbit.core.arrays import Array, ceil_div

_TASK_VALUES = 12_000  # fewer values are not worth another thread


def allocate_padded_rows(num_rows: int, num_columns: int) -> Array:
    """Return float32 zeros, followed by padding that a kernel may read."""
    memory = np.zeros((num_rows + PADDING_ROWS) * num_columns + 64, np.float32)
    return memory[: num_rows * num_columns].reshape(num_rows, num_columns)


def copy_with_padding(values: Array) -> Array:
    copy = allocate_padded_rows(*values.shape)
    copy[:] = values
    return copy


@dataclass(frozen=True)
class Tensor:
    """float32 [count, num_columns]"""

    commands: CommandBuffer
    count: Count
    num_columns: int
    data: BufferRef | Array
    stride: int
    magnitudes: Array | None = None
    """[num_columns]: roughly the RMS of each column, where weights predict it. See `equalization.py`."""

    @classmethod
    def allocate(cls, commands: CommandBuffer, count: Count, num_columns: int) -> Tensor:
        return cls(commands, count, num_columns, allocate_temporary(count.maximum, num_columns), num_columns)

    @classmethod
    def from_array(cls, commands: CommandBuffer, values: Array) -> Tensor:
        """Wrap `values`, which must be contiguous and followed by readable padding."""
        return cls(commands, Count.from_value(len(values)), values.shape[1], values.reshape(-1), values.shape[1])

    def get_view(self) -> Array:
        """Return a view of the values of a retained output, after `CommandBuffer.finish`."""
        return self.commands.get_view(self.data, (self.count.maximum, self.stride))[:, : self.num_columns]

    def allocate_like(self, num_columns: int) -> Tensor:
        return Tensor.allocate(self.commands, self.count, num_columns)

    def slice_columns(self, start: int, num_columns: int) -> Tensor:
        data = self.data + start if isinstance(self.data, BufferRef) else self.data[start:]
        magnitudes = None if self.magnitudes is None else self.magnitudes[start : start + num_columns]
        return replace(self, data=data, num_columns=num_columns, magnitudes=magnitudes)

    @property
    def rows(self) -> Rows:
        return Rows(self.data, self.stride, self.num_columns)

    @property
    def row_tasks(self) -> Tasks:
        return Tasks(
            self.count,
            min_claim=ceil_div(_TASK_VALUES, self.num_columns),
            max_claim=ceil_div(16 * _TASK_VALUES, self.num_columns),
        )
