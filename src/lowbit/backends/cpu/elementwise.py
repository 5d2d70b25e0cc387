"""Recording the operations that read each row by itself: arithmetic, activations, norms and row copies."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from lowbit.backends.cpu.command_buffer import Count
from lowbit.backends.cpu.equalization import estimate_norm_magnitudes
from lowbit.backends.cpu.kernels.activations import GELU, GELU_TANH, SILU
from lowbit.backends.cpu.kernels.rows import (
    NormParameters,
    Rows,
    activate_rows,
    add_normalized_rows,
    combine_rows,
    move_rows,
    normalize_rows,
)
from lowbit.backends.cpu.packed_weights import Packer
from lowbit.backends.cpu.tensor import Tensor
from lowbit.core.arrays import Array
from lowbit.core.errors import LowbitError
from lowbit.graph.ops import Norm
from lowbit.graph.specs import Activation

_ACTIVATION_IDS = {Activation.SILU: SILU, Activation.GELU: GELU, Activation.GELU_TANH: GELU_TANH}


def get_kernel_setting[Key](settings: Mapping[Key, int], key: Key, description: str) -> int:
    """Return the kernel argument `settings[key]`, and refuse a `key` that the kernels do not implement."""
    if key not in settings:
        raise LowbitError(f"The CPU back end does not implement the {description} '{key}'.")
    return settings[key]


def get_activation_id(activation: Activation) -> int:
    return get_kernel_setting(_ACTIVATION_IDS, activation, "activation")


def record_activation(x: Tensor, activation_id: int) -> Tensor:
    out = x.allocate_like(x.num_columns)
    x.commands.add_kernel(activate_rows, x.row_tasks, x.rows, activation_id, out.rows)
    return out


def record_sum(x: Tensor, y: Tensor) -> Tensor:
    out = x.allocate_like(x.num_columns)
    x.commands.add_kernel(combine_rows, x.row_tasks, x.rows, y.rows, False, out.rows)
    return replace(out, magnitudes=_combine_magnitudes(np.hypot, x.magnitudes, y.magnitudes))


def record_product(x: Tensor, y: Tensor) -> Tensor:
    out = x.allocate_like(x.num_columns)
    x.commands.add_kernel(combine_rows, x.row_tasks, x.rows, y.rows, True, out.rows)
    return replace(out, magnitudes=_combine_magnitudes(np.multiply, x.magnitudes, y.magnitudes))


def record_scale(x: Tensor, factor: float) -> Tensor:
    out = record_gather(x, x.count, x.count.indices, factor)
    return replace(out, magnitudes=None if x.magnitudes is None else x.magnitudes * abs(factor))


def record_gather(x: Tensor, count: Count, row_indices: Array, scale: float = 1.0) -> Tensor:
    """Record `scale * x[row_indices[:count]]`."""
    out = Tensor.allocate(x.commands, count, x.num_columns)
    x.commands.add_kernel(move_rows, out.row_tasks, x.rows, row_indices, float(scale), out.rows, count.indices)
    return out


def record_scatter(values: Tensor, row_indices: Array, out: Tensor) -> Tensor:
    """Record `out[row_indices] = values`, in place."""
    out.commands.add_kernel(move_rows, values.row_tasks, values.rows, values.count.indices, 1.0, out.rows, row_indices)
    return out


def record_row_concatenation(x: Tensor, num_rows: int) -> Tensor:
    """Return each `num_rows` consecutive rows of `x`, whose count is constant, as one row."""
    if x.stride != x.num_columns:
        x = record_gather(x, x.count, x.count.indices)
    size = x.num_columns * num_rows
    return Tensor(x.commands, Count.from_value(x.count.maximum // num_rows), size, x.data, size)


def load_norm(packer: Packer, op: Norm) -> NormParameters:
    subtracts_mean = get_kernel_setting({"rms": False, "layer": True}, op.kind, "norm")
    affine = packer.allocate(2 * op.weight.shape[0], np.float32).reshape(2, -1)
    affine[0] = op.load_gain()
    if op.bias:
        affine[1] = op.bias.load_tensor()
    return NormParameters(Rows.from_array(affine), float(op.eps), subtracts_mean)


def record_norm(x: Tensor, norm: NormParameters) -> Tensor:
    out = x.allocate_like(x.num_columns)
    x.commands.add_kernel(normalize_rows, x.row_tasks, x.rows, norm, out.rows)
    return replace(out, magnitudes=estimate_norm_magnitudes(x, *norm.affine.data))


def record_residual_norm(
    residual: Tensor, x: Tensor, norm: NormParameters, next_norm: NormParameters | None = None
) -> list[Tensor]:
    """Record `total = residual + norm(x)`. Return `total`, and then `next_norm(total)` if there is a `next_norm`."""
    magnitudes = _combine_magnitudes(np.hypot, residual.magnitudes, estimate_norm_magnitudes(x, *norm.affine.data))
    total = replace(x.allocate_like(x.num_columns), magnitudes=magnitudes)
    normalized = x.allocate_like(x.num_columns if next_norm else 0)
    arguments = residual.rows, x.rows, norm, total.rows, next_norm or norm, normalized.rows
    x.commands.add_kernel(add_normalized_rows, x.row_tasks, *arguments)
    if next_norm is None:
        return [total]
    return [total, replace(normalized, magnitudes=estimate_norm_magnitudes(total, *next_norm.affine.data))]


def _combine_magnitudes(combine: np.ufunc, x: Array | None, y: Array | None) -> Array | None:
    """Combine two operands' magnitudes. One that is unknown is assumed to add no outlier channel."""
    if x is None or y is None:
        return y if x is None else x
    return np.asarray(combine(x, y))
