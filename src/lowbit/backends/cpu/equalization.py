"""Channel equalization: per-channel factors, chosen at load, that keep outlier channels from coarsening a shared scale.

One operand of a product is divided by the factors and the other is multiplied by them (Xiao et al. 2023,
"SmoothQuant"). They are powers of two, so only the rounding to integers changes.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from lowbit.backends.cpu.kernels.rows import scale_columns
from lowbit.backends.cpu.tensor import Tensor, copy_with_padding
from lowbit.core.arrays import Array, ceil_div
from lowbit.core.weight import Weight

_MAX_EXPONENT = 20
_MAX_UNEQUALIZED_SPREAD = 16  # between the factors of a head; int16 has that much precision to spare
_MAX_UNEQUALIZED_COLUMN_EXPONENT = 2.5
_SAMPLED_COLUMNS = 64
_SLICE_VALUES = 1 << 17
_RMS_TO_MAX_LEVEL = 0.4  # of a group of normally distributed integer weights


def multiply_columns(x: Tensor, factors: Array | None) -> Tensor:
    """Record `x * factors`, with one factor for each column. None leaves `x` unchanged."""
    if factors is None:
        return x
    out = x.allocate_like(x.num_columns)
    x.commands.add_kernel(
        scale_columns, x.row_tasks, x.rows, copy_with_padding(factors.reshape(1, x.num_columns)), out.rows
    )
    return out


def divide_columns(x: Tensor, factors: Array | None) -> Tensor:
    return multiply_columns(x, None if factors is None else 1 / factors)


def compute_column_factors(weight: Weight, num_threads: int) -> Array:
    """Return float32 [columns], by which to divide the columns of a float `weight` before it is quantized.

    Small columns are raised to the upper quartile. Large ones are lowered only if extreme, because their error grows by
    the factor, and in real models they meet large inputs."""

    def sum_fourth_powers(start: int) -> Array:  # unlike the RMS, the 4-norm notices a column's few large weights
        squares = np.square(weight.codes[start : start + step].astype(np.float32))
        return np.asarray(np.einsum("ij,ij->j", squares, squares))

    step = ceil_div(_SLICE_VALUES, weight.columns)
    with ThreadPoolExecutor(num_threads) as pool:
        sums = sum(pool.map(sum_fourth_powers, range(0, weight.rows, step)), np.zeros(weight.columns))
    exponents = _compute_exponents(sums**0.25, quantile=0.75)
    return _round_to_factors(exponents - exponents.clip(0, _MAX_UNEQUALIZED_COLUMN_EXPONENT))


def estimate_output_magnitudes(weight: Weight) -> Array:
    """Return float64 [rows]: roughly the RMS of each output of `weight`, for inputs whose RMS is 1."""
    rms = np.ones(weight.rows) if weight.scales is None else _compute_row_rms(weight.scales)
    if weight.scheme.kind == "int":
        rms *= _RMS_TO_MAX_LEVEL * 2 ** (weight.scheme.bits - 1)
    else:
        rms *= _compute_row_rms(weight.codes[:, :: ceil_div(weight.columns, _SAMPLED_COLUMNS)])
    return np.asarray(np.hypot(rms * np.sqrt(weight.columns), 0 if weight.bias is None else weight.bias))


def estimate_norm_magnitudes(x: Tensor, weight: Array, bias: Array) -> Array:
    """Return float64 [x.width]: roughly the RMS of each output of a norm over each `len(weight)` columns of `x`."""
    magnitudes = get_magnitudes(x, len(weight))
    rms = _compute_row_rms(magnitudes)[:, None]
    return np.asarray(np.hypot(magnitudes / np.where(rms > 0, rms, 1) * weight, bias)).reshape(-1)


def compute_key_factors(queries: Array, keys: Array, partners: Array) -> Array | None:
    """Return float32 [kv_heads, head_dim], which balances `k / factors` with `q * factors`, or None if not needed.

    `queries` [heads, head_dim] and `keys` [kv_heads, head_dim] are magnitudes. Channel i shares its factor with
    channel `partners[i]`."""
    queries = queries.reshape(len(keys), -1, keys.shape[1]).max(axis=1)
    keys = np.maximum(keys, keys[:, partners])
    queries = np.maximum(queries, queries[:, partners])
    ratios = np.divide(keys, queries, out=np.zeros_like(keys), where=queries > 0)
    return _compute_head_factors(np.sqrt(ratios))


def compute_value_factors(values: Array) -> Array | None:
    """Return float32 [kv_heads, head_dim], which equalizes the magnitudes `values`, or None if not needed."""
    return _compute_head_factors(values)


def get_rope_partners(rope_dim: int, *, interleaved: bool) -> Array:
    """Return the channel that rope mixes with each channel."""
    channels = np.arange(rope_dim)
    return channels ^ 1 if interleaved else np.roll(channels, rope_dim // 2)


def get_magnitudes(x: Tensor, head_dim: int) -> Array:
    """Return `x.magnitudes` as [heads, head_dim]. Unknown or non-finite estimates count as uniform."""
    if x.magnitudes is None or not np.isfinite(x.magnitudes).all():
        return np.ones(x.num_columns).reshape(-1, head_dim)
    return x.magnitudes.reshape(-1, head_dim)


def _compute_row_rms(values: Array) -> Array:
    floats = values.astype(np.float32)
    return np.asarray(np.sqrt(np.einsum("ij,ij->i", floats, floats) / floats.shape[1]), np.float64)


def _compute_exponents(magnitudes: Array, quantile: float) -> Array:
    """Return log2 of `magnitudes` over their `quantile` along the last axis, and 0 where they are 0 or not finite."""
    is_usable = np.isfinite(magnitudes) & (magnitudes > 0)
    exponents = np.log2(np.where(is_usable, magnitudes, np.inf))  # unusable ones sort last
    ranks = (quantile * is_usable.sum(axis=-1, keepdims=True)).astype(int)
    reference = np.take_along_axis(np.sort(exponents), ranks, axis=-1)
    return np.asarray(np.subtract(exponents, reference, out=np.zeros_like(exponents), where=is_usable))


def _round_to_factors(exponents: Array) -> Array:
    return np.asarray(np.exp2(np.rint(exponents).clip(-_MAX_EXPONENT, _MAX_EXPONENT)), np.float32)


def _compute_head_factors(magnitudes: Array) -> Array | None:
    factors = _round_to_factors(_compute_exponents(magnitudes, quantile=0.5))
    return factors if (factors.max(axis=1) > _MAX_UNEQUALIZED_SPREAD * factors.min(axis=1)).any() else None
