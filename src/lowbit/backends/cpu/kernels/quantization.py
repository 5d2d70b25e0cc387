"""Kernels that prepare a linear layer's input rows: they gather, reorder, pad and optionally quantize them."""

from typing import NamedTuple

import numpy as np

from lowbit.backends.cpu.compiler.language import Constant, Float32, Pointer, Tile, compiled
from lowbit.backends.cpu.compiler.memory import load, store
from lowbit.backends.cpu.compiler.pointers import view
from lowbit.backends.cpu.compiler.tiles import (
    LANES,
    clamp,
    fill_tile,
    from_bits,
    lane_max,
    lane_sum,
    magnitude_bits,
    mask_lanes,
    maximum,
    order_evens_first,
    round_to_fp8,
    round_to_int,
)
from lowbit.backends.cpu.kernels.outliers import GroupStatistics, OutlierTable, extract_outliers
from lowbit.backends.cpu.kernels.rows import Rows
from lowbit.backends.cpu.kernels.winograd import WINOGRAD_QMAX, compute_row_terms, shift_codes
from lowbit.core.scheme import FP8_MAX

_MIN_SCALE: Float32 = np.finfo(np.float32).tiny


class Inputs(NamedTuple):
    x: Rows
    sources: Pointer
    """The index in `x` of each output row."""
    matrices: Pointer
    """The index of the matrix that each output row will be multiplied by."""
    orders: Rows
    """For each matrix, the input at each index, or -1 for padding. It has no columns if nothing is reordered."""


class InputQuantization(NamedTuple):
    inputs_per_scale: int
    """Inputs that share a scale, a multiple of 16."""
    qmax: float
    """A scale is `max|x| / qmax`. With 0, `static` has the scale and the zero point of each matrix."""
    static: Pointer


@compiled
def _fetch_row(inputs: Inputs, row: int, num_columns: int, buffer: Pointer) -> Pointer:
    """Return a row of `num_columns` values, a multiple of 16: in place if possible, or else copied to `buffer`."""
    x = inputs.x
    orders = inputs.orders
    source = x.data + inputs.sources[row] * x.stride
    if orders.num_columns:
        order = orders.data + inputs.matrices[row] * orders.stride
        for i in range(num_columns):
            buffer[i] = source[order[i]] if order[i] >= 0 else np.float32(0)
        return buffer
    if num_columns == x.num_columns:
        return source
    for i in range(0, num_columns, LANES):
        store(buffer + i, mask_lanes(load(source + min(i, x.num_columns)), 0, x.num_columns - i, 0.0))
    return buffer


@compiled
def _find_lane_maxima(values: Pointer, count: int) -> Tile:
    """Return the largest magnitude in each lane, as bits."""
    maxima = fill_tile(0, 1, 1)
    for i in range(0, count, LANES):
        maxima = maximum(maxima, magnitude_bits(load(values + i)))
    return maxima


@compiled
def _compute_dynamic_scale(abs_max: Float32, qmax: Float32) -> float:
    scale: float = abs_max / qmax
    return _MIN_SCALE if scale < _MIN_SCALE else scale


@compiled
def _compute_scale(
    quantization: InputQuantization, matrix: int, values: Pointer, count: int
) -> tuple[Float32, Float32]:
    if quantization.qmax == 0:
        return quantization.static[2 * matrix], quantization.static[2 * matrix + 1]
    return _compute_dynamic_scale(from_bits(lane_max(_find_lane_maxima(values, count))), quantization.qmax), np.float32(
        0
    )


@compiled
def copy_inputs(first: int, last: int, scratch: Pointer, inputs: Inputs, out: Rows) -> None:
    for row in range(first, last):
        values = _fetch_row(inputs, row, out.num_columns, view(scratch, "float32"))
        for i in range(0, out.num_columns, LANES):
            store(out.data + (row * out.stride + i), load(values + i))


@compiled
def quantize_to_fp8(
    first: int, last: int, scratch: Pointer, inputs: Inputs, out: Rows, quantization: InputQuantization
) -> None:
    """Round rows to fp8, and store them as float32, since CPUs have no fp8 arithmetic."""
    for row in range(first, last):
        values = _fetch_row(inputs, row, out.num_columns, view(scratch, "float32"))
        for start in range(0, out.num_columns, quantization.inputs_per_scale):
            stop = min(start + quantization.inputs_per_scale, out.num_columns)
            scale, _ = _compute_scale(quantization, inputs.matrices[row], values + start, stop - start)
            for i in range(start, stop, LANES):
                codes = round_to_fp8(clamp(load(values + i) / scale, -FP8_MAX, FP8_MAX))
                store(out.data + (row * out.stride + i), codes * scale)


@compiled
def _store_codes(target: Pointer, codes: Tile, bits: Constant) -> None:
    store(target, order_evens_first(codes) if bits == 4 else codes)


@compiled
def _store_terms(term: Pointer, scale: float, total: Tile, bits: Constant) -> None:
    """Store a group's scale, and the int32 that centers the weights' unsigned codes."""
    term[0] = scale
    view(term, "int32")[1] = -lane_sum(total) << (bits - 1)


@compiled
def quantize_as_declared(
    first: int,
    last: int,
    scratch: Pointer,
    inputs: Inputs,
    out: Rows,
    quantization: InputQuantization,
    group_size: int,
    terms: Rows,
    bits: Constant,
) -> None:
    """Quantize rows to int8 for `bits`-bit weights, with two `terms` for each `group_size` inputs."""
    for row in range(first, last):
        values = _fetch_row(inputs, row, out.num_columns, view(scratch, "float32"))
        term = terms.data + row * terms.stride
        for start in range(0, out.num_columns, quantization.inputs_per_scale):
            stop = min(start + quantization.inputs_per_scale, out.num_columns)
            scale, zero = _compute_scale(quantization, inputs.matrices[row], values + start, stop - start)
            for group_start in range(start, stop, group_size):
                total = fill_tile(0, 1, 1)
                for i in range(group_start, group_start + group_size, LANES):
                    codes = round_to_int(clamp(load(values + i) / scale + zero, -128.0, 127.0))
                    _store_codes(out.data + (row * out.stride + i), codes, bits)
                    total = total + codes
                _store_terms(term, scale, total, bits)
                term += 2


@compiled
def quantize_in_groups(
    first: int,
    last: int,
    scratch: Pointer,
    inputs: Inputs,
    out: Rows,
    terms: Rows,
    outliers: OutlierTable,
    column_energy: Rows,
    group_size: Constant,
    bits: Constant,
    uses_winograd: Constant,
) -> None:
    """Quantize rows to int8, with a scale for each `group_size` inputs. Outliers go to `outliers` as float32.

    `column_energy` has a row for each matrix. If `uses_winograd`, each row of `out` and of `terms` is followed by its
    shifted copy.
    """
    qmax = np.float32(WINOGRAD_QMAX if uses_winograd else 127)
    groups = out.num_columns // group_size
    values = view(scratch, "float32")
    statistics = GroupStatistics(values + out.num_columns, values + (out.num_columns + groups), groups)
    scales = statistics.energy + groups
    for row in range(first, last):
        source = _fetch_row(inputs, row, out.num_columns, values)
        energy = column_energy.data + inputs.matrices[row] * column_energy.stride
        extract_outliers(source, values, energy, outliers, row, statistics, group_size)
        for index in range(groups):  # in a loop of their own, the divisions overlap
            scales[2 * index] = _compute_dynamic_scale(statistics.abs_max[index], qmax)
            scales[2 * index + 1] = np.float32(1) / scales[2 * index]
        for index in range(groups):
            target = out.data + (row * out.stride + index * group_size)
            term = terms.data + (row * terms.stride + 2 * index)
            total = products = fill_tile(0, 1, 1)
            for i in range(0, group_size, LANES):
                codes = round_to_int(load(values + (index * group_size + i)) * scales[2 * index + 1])
                _store_codes(target + i, codes, bits)
                total = total + codes
                if uses_winograd:
                    _store_codes(target + (out.num_columns + i), shift_codes(codes), bits)
                    products = products + compute_row_terms(shift_codes(codes))
            _store_terms(term, scales[2 * index], total, bits)
            if uses_winograd:
                view(term, "int32")[terms.num_columns + 1] = view(term, "int32")[1] - (lane_sum(products) >> 1)
