"""Recording a collective of the tensor ranks, as a Python callback in the command buffer."""

import ctypes
import functools
from collections.abc import Callable

import numpy as np

from lowbit.backends.cpu.command_buffer import encode_argument
from lowbit.backends.cpu.kernels.rows import Rows
from lowbit.backends.cpu.tensor import Tensor
from lowbit.core.arrays import Array


def record_collective(x: Tensor, num_columns: int, collective: Callable[[Array, Array], None]) -> Tensor:
    """Record `collective(x, out)`, and return `out`. A step with no rows skips it."""
    out = x.allocate_like(num_columns)
    count = x.count
    operands = x.rows, out.rows  # the tensors would form a reference cycle with the command buffer

    @functools.cache  # addresses are known only once the command buffer is finished
    def get_views() -> list[Array]:
        return [_view_memory(operand, count.maximum) for operand in operands]

    def run_collective() -> None:
        if num_rows := int(count.cell[0]):
            source, target = get_views()
            collective(source[:num_rows], target[:num_rows])

    x.commands.add_callback(run_collective, x.data, out.data)
    return out


def _view_memory(rows: Rows, num_rows: int) -> Array:
    memory = (ctypes.c_float * (num_rows * rows.stride)).from_address(encode_argument(rows.data))
    return np.frombuffer(memory, np.float32).reshape(num_rows, rows.stride)[:, : rows.num_columns]
