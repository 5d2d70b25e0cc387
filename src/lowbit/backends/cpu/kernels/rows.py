"""Kernels whose task is one row."""

import math
from typing import NamedTuple

import numpy as np

from lowbit.backends.cpu.compiler.language import Pointer, compiled
from lowbit.backends.cpu.compiler.memory import load, store_first
from lowbit.backends.cpu.compiler.tiles import (
    LANES,
    fill_tile,
    fma,
    from_bits,
    lane_max,
    lane_sum,
    lanes_above,
    magnitude_bits,
    mask_lanes,
    maximum,
    trailing_zeros,
)
from lowbit.backends.cpu.kernels.activations import activate
from lowbit.core.arrays import Array


class Rows(NamedTuple):
    """A matrix in memory. Kernels may read a little past its end, but never write there."""

    data: Pointer
    stride: int
    num_columns: int

    @classmethod
    def from_array(cls, array: Array) -> "Rows":
        return cls(array, array.shape[1], array.shape[1])


class NormParameters(NamedTuple):
    affine: Rows
    """Two rows: the gain and the bias. Each run of `affine.num_columns` values is normalized by itself."""
    eps: float
    subtracts_mean: int


@compiled
def move_rows(
    first: int, last: int, _: Pointer, x: Rows, sources: Pointer, scale: float, out: Rows, targets: Pointer
) -> None:
    for row in range(first, last):
        source = x.data + sources[row] * x.stride
        target = out.data + targets[row] * out.stride
        for i in range(0, out.num_columns, LANES):
            store_first(target + i, load(source + i) * scale, out.num_columns - i)


@compiled
def scale_columns(first: int, last: int, _: Pointer, x: Rows, factors: Pointer, out: Rows) -> None:
    for row in range(first, last):
        source = x.data + row * x.stride
        target = out.data + row * out.stride
        for i in range(0, out.num_columns, LANES):
            store_first(target + i, load(source + i) * load(factors + i), out.num_columns - i)


@compiled
def combine_rows(first: int, last: int, _: Pointer, x: Rows, y: Rows, multiplies: int, out: Rows) -> None:
    """Compute `x * y` if `multiplies`, and otherwise `x + y`."""
    for row in range(first, last):
        for i in range(0, out.num_columns, LANES):
            left = load(x.data + (row * x.stride + i))
            right = load(y.data + (row * y.stride + i))
            store_first(
                out.data + (row * out.stride + i), left * right if multiplies else left + right, out.num_columns - i
            )


@compiled
def activate_rows(first: int, last: int, _: Pointer, x: Rows, activation: int, out: Rows) -> None:
    for row in range(first, last):
        for i in range(0, out.num_columns, LANES):
            activated = activate(load(x.data + (row * x.stride + i)), activation)
            store_first(out.data + (row * out.stride + i), activated, out.num_columns - i)


@compiled
def _normalize_row(x: Rows, row: int, norm: NormParameters, out: Rows) -> None:
    affine = norm.affine
    size = affine.num_columns
    for start in range(0, x.num_columns, size):
        source = x.data + (row * x.stride + start)
        target = out.data + (row * out.stride + start)
        sums = squares = fill_tile(0.0, 1, 1)
        for i in range(0, size * norm.subtracts_mean, LANES):
            sums = sums + mask_lanes(load(source + i), 0, size - i, 0.0)
        mean = lane_sum(sums) / np.float32(size)
        for i in range(0, size, LANES):
            values = mask_lanes(load(source + i) - mean, 0, size - i, 0.0)
            squares = fma(values, values, squares)
        scale = np.float32(1) / math.sqrt(lane_sum(squares) / np.float32(size) + norm.eps)
        for i in range(0, size, LANES):
            gain = load(affine.data + i)
            bias = load(affine.data + (affine.stride + i))
            store_first(target + i, fma((load(source + i) - mean) * scale, gain, bias), size - i)


@compiled
def normalize_rows(first: int, last: int, _: Pointer, x: Rows, norm: NormParameters, out: Rows) -> None:
    for row in range(first, last):
        _normalize_row(x, row, norm, out)


@compiled
def add_normalized_rows(
    first: int,
    last: int,
    scratch: Pointer,
    residual: Rows,
    x: Rows,
    norm: NormParameters,
    total: Rows,
    next_norm: NormParameters,
    normalized: Rows,
) -> None:
    """Compute `total = residual + norm(x)`, and `normalized = next_norm(total)` unless its width is 0."""
    for row in range(first, last):
        _normalize_row(x, row, norm, total)
        combine_rows(row, row + 1, scratch, residual, total, 0, total)
        if normalized.num_columns:
            _normalize_row(total, row, next_norm, normalized)


@compiled
def find_argmax(first: int, last: int, _: Pointer, x: Rows, indices: Pointer) -> None:
    """Write the first index of each row's maximum, or -1 if any value of the row is not finite."""
    for row in range(first, last):
        values = x.data + row * x.stride
        maxima = mask_lanes(load(values + (x.num_columns & -LANES)), 0, x.num_columns % LANES, values[0])
        magnitudes = magnitude_bits(maxima)
        for i in range(0, x.num_columns & -LANES, LANES):
            maxima = maximum(maxima, load(values + i))
            magnitudes = maximum(magnitudes, magnitude_bits(load(values + i)))
        indices[row] = -1
        row_max = lane_max(maxima)
        for i in range(0, x.num_columns if math.isfinite(from_bits(lane_max(magnitudes))) else 0, LANES):
            lane = trailing_zeros(~lanes_above(magnitude_bits(load(values + i) - row_max), 0))
            if lane < LANES:
                indices[row] = i + lane
                break
