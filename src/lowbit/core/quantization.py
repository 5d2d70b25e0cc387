"""The values that a scheme can represent, and round-to-nearest quantization of float weights."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from lowbit.core.arrays import BFLOAT16, FLOAT8, Array, ceil_div, pack_fields
from lowbit.core.scheme import FP8_MAX, Scheme
from lowbit.core.weight import Weight

_CHUNK_VALUES = 1 << 17  # every pass over a chunk stays in the L2 cache
_FLOAT16_STEP = 2.0**-24
_MIN_SCALE = 1e-30


@dataclass(frozen=True)
class QuantizationGrid:
    """A weight is `level * scale`. An integer level is its code minus the group's zero point."""

    scheme: Scheme
    symmetric: bool = True
    scale_dtype: np.dtype[Any] = BFLOAT16

    @property
    def code_range(self) -> float:
        """The difference between a group's highest level and its lowest, which is minus its zero point."""
        return 2 * FP8_MAX if self.scheme.kind == "fp8" else float(2**self.scheme.bits - 1)

    def compute_parameters(self, minimum: Array, maximum: Array) -> tuple[Array, Array]:
        """Return the float32 scales and zero points of groups whose weights range from `minimum` to `maximum`."""
        if not self.symmetric:
            minimum = np.minimum(minimum, 0)
            maximum = np.maximum(maximum, 0)
            scales = self.round_scales((maximum - minimum) / self.code_range)
            return scales, np.rint(-minimum / scales).clip(0, self.code_range)
        midpoint = FP8_MAX if self.scheme.kind == "fp8" else 2 ** (self.scheme.bits - 1)
        if self.scheme.activations:
            scales = np.maximum(-minimum, maximum) / (self.code_range - midpoint)
        else:  # There is one more negative level than positive, so the scale's sign maps the largest weight to it.
            scales = np.where(maximum > -minimum, maximum, minimum) / -midpoint
        return self.round_scales(scales), np.full(scales.shape, midpoint, np.float32)

    def round_scales(self, scales: Array) -> Array:
        """Return nonzero float32 values that are exact in `scale_dtype`. Small bfloat16 ones are exact in float16."""
        magnitudes = np.abs(scales, dtype=np.float64).clip(_MIN_SCALE)
        if self.scale_dtype.itemsize == 2:
            magnitudes = np.ceil(magnitudes / _FLOAT16_STEP) * _FLOAT16_STEP
        return np.asarray(np.copysign(magnitudes, scales).astype(self.scale_dtype), np.float32)

    def encode_codes(self, fields: Array) -> Array:
        """Return `Weight.codes` for float32 [N, K]: the levels plus their zero points, or for fp8 the levels alone."""
        if self.scheme.kind == "fp8":
            return fields.clip(-FP8_MAX, FP8_MAX).astype(FLOAT8)
        return pack_fields(fields.astype(np.uint8), self.scheme.bits)

    def make_weight(self, float_weight: Weight, codes: Array, scales: Array, zeros: Array) -> Weight:
        """Return `float_weight` with its values replaced by these codes, scales and zero points."""
        stored_scales = scales.astype(self.scale_dtype)
        stored_zeros = None if self.symmetric else zeros.astype(np.uint8)
        return replace(float_weight, scheme=self.scheme, codes=codes, scales=stored_scales, zeros=stored_zeros)

    def quantize_weight(self, weight: Weight, num_threads: int = 1, *, column_divisors: Array | None = None) -> Weight:
        """Quantize `weight`, or with `column_divisors` (float32 [K]) `weight / column_divisors`."""
        quantize_rows = partial(self._quantize_rows, column_divisors=column_divisors)
        step = ceil_div(_CHUNK_VALUES, weight.columns)
        chunks = [weight.codes[start : start + step] for start in range(0, weight.rows, step)]
        with ThreadPoolExecutor(num_threads) as pool:
            codes, scales, zeros = map(np.concatenate, zip(*pool.map(quantize_rows, chunks), strict=True))
        return self.make_weight(weight, codes, scales, zeros)

    def _quantize_rows(self, values: Array, column_divisors: Array | None) -> tuple[Array, Array, Array]:
        if column_divisors is not None:
            values = np.divide(values, column_divisors, dtype=np.float32)
        rows, columns = values.shape
        group_size = self.scheme.group_size or columns
        if num_missing := -columns % group_size:
            values = np.pad(values, [(0, 0), (0, num_missing)])
        groups = values.astype(np.float32, order="C").reshape(-1, group_size)
        # Over short rows, `argmin` and `argmax` are faster than `min` and `max`.
        group_starts = np.arange(0, groups.size, group_size)
        minimum = groups.reshape(-1)[group_starts + groups.argmin(axis=1)]
        maximum = groups.reshape(-1)[group_starts + groups.argmax(axis=1)]
        scales, zeros = self.compute_parameters(minimum, maximum)
        groups /= scales[:, None]
        if self.scheme.kind == "int":
            np.rint(groups, out=groups)
            groups += zeros[0] if self.symmetric else zeros[:, None]
            groups.clip(0, self.code_range, out=groups)
        codes = self.encode_codes(groups.reshape(rows, -1)[:, :columns])
        return codes, scales.reshape(rows, -1), zeros.reshape(rows, -1)


def round_to_nearest(
    weight: Weight, bits: int, group_size: int, num_threads: int = 1, *, column_divisors: Array | None = None
) -> Weight:
    """Quantize a float layer to symmetric `bits`-bit groups, with bfloat16 scales."""
    grid = QuantizationGrid(Scheme("int", bits, group_size))
    return grid.quantize_weight(weight, num_threads, column_divisors=column_divisors)
