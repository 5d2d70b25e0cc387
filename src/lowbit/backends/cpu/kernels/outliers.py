"""Activation outliers: inputs that are multiplied in float32, because they would coarsen their group's int8 scale.

Each row is handled independently, in two stages:

1. Values over about three times the row's typical maximum are extracted.
2. While the estimated quantization noise in the layer's outputs exceeds its budget, the largest values of the noisiest
   groups are extracted. This finds outliers that are too numerous or too moderate to stand out in stage 1.

Rounding a group adds noise in proportion to `abs_max ** 2 * sum(column_energy)`, where an input's column energy is the
sum of its squared weights. The outputs' power is `sum(x ** 2 * column_energy)`. So an input that is large only because
its weights are small, as after a norm with a large gain, counts as noise and not as signal.
"""

import math
from typing import NamedTuple

import numpy as np

from lowbit.backends.cpu.compiler.language import Constant, Float32, Pointer, compiled
from lowbit.backends.cpu.compiler.memory import load, store
from lowbit.backends.cpu.compiler.pointers import view
from lowbit.backends.cpu.compiler.tiles import (
    LANES,
    clamp,
    fill_tile,
    fma,
    from_bits,
    lane_max,
    lane_sum,
    lanes_above,
    magnitude_bits,
    maximum,
    to_bits,
    to_float,
    trailing_zeros,
)

ENTRY_WORDS = 3
"""An entry is the outlier's column, the index of its weights' scale, and its float32 value."""
PAGE_ENTRIES = 32
PAGE_WORDS = 1 + PAGE_ENTRIES * ENTRY_WORDS
"""The first word of a row's first page is its outlier count."""

_TRIPLING_BITS = 3 << 22  # added to a float's bits, this multiplies it by about 3
# Limits on the RMS of the groups' maxima, squared. Rows of real models have 3.5 to 5 times their own weighted RMS.
_MAX_RATIO_TO_RMS = np.float32(6**2)
# The geometric mean bounds the noise where outliers dominate the RMS too. Real rows have 7 to 22 times this mean.
_MAX_RATIO_TO_GEOMETRIC_MEAN = np.float32(32**2)
_MAX_GROUP_SHARE = np.float32(8)  # of the average budget of a group; it saves iterations on very large outliers


class OutlierTable(NamedTuple):
    """int32 [page, row, PAGE_WORDS]. It can hold every input, but pages that no row reaches are never touched."""

    data: Pointer
    row_stride: int
    page_stride: int
    scale_size: int
    """Inputs for each scale of the weights."""


class GroupStatistics(NamedTuple):
    """Scratch arrays of one float32 for each group of a row."""

    abs_max: Pointer
    energy: Pointer
    """The sum of the column energies of its nonzero inputs. Zeros are rounded exactly."""
    num_groups: int


@compiled
def get_outlier_count(table: OutlierTable, row: int) -> int:
    count: int = table.data[row * table.row_stride]
    return count


@compiled
def get_outlier_entry(table: OutlierTable, row: int, index: int) -> Pointer:
    page = index // PAGE_ENTRIES
    slot = index % PAGE_ENTRIES
    return table.data + (page * table.page_stride + row * table.row_stride + 1 + slot * ENTRY_WORDS)


@compiled
def _extract_above(values: Pointer, start: int, stop: int, limit_bits: int, table: OutlierTable, row: int) -> None:
    """Append those of `values[start:stop]` whose magnitude is over `limit_bits` to `table`, and zero them."""
    count = get_outlier_count(table, row)
    for i in range(start, stop, LANES):
        lanes = lanes_above(magnitude_bits(load(values + i)), limit_bits)
        while lanes:
            column = i + trailing_zeros(lanes)
            entry = get_outlier_entry(table, row, count)
            entry[0] = column
            entry[1] = column // table.scale_size
            view(entry, values)[2] = values[column]
            values[column] = 0
            lanes &= lanes - 1
            count += 1
    table.data[row * table.row_stride] = count


@compiled
def _measure_noise(
    values: Pointer, column_energy: Pointer, groups: GroupStatistics, group_size: Constant
) -> tuple[Float32, Float32, Float32]:
    """Fill `groups`. Return the row's noise, that of its noisiest group, and the row's noise budget."""
    signal = bit_sums = nonzero_counts = fill_tile(0.0, 1, 1)
    noise = max_noise = total_energy = np.float32(0)
    for group in range(groups.num_groups):
        max_bits = fill_tile(0, 1, 1)
        energies = fill_tile(0.0, 1, 1)
        for i in range(0, group_size, LANES):
            x = load(values + (group * group_size + i))
            energy = load(column_energy + (group * group_size + i))
            bits = magnitude_bits(x)
            is_nonzero = clamp(to_float(bits), 0.0, 1.0)
            max_bits = maximum(max_bits, bits)
            energies = fma(is_nonzero, energy, energies)
            signal = fma(x * x, energy, signal)
            bit_sums = bit_sums + to_float(bits)
            nonzero_counts = nonzero_counts + is_nonzero
        groups.abs_max[group] = from_bits(lane_max(max_bits))
        groups.energy[group] = lane_sum(energies)
        group_noise = _get_group_noise(groups, group)
        noise += group_noise
        max_noise = max(max_noise, group_noise)
        total_energy += groups.energy[group]
    # A float's bits are nearly its logarithm.
    mean_bits = lane_sum(bit_sums) / max(lane_sum(nonzero_counts), np.float32(1))
    geometric_mean = from_bits(np.int32(np.int64(mean_bits)))
    robust_signal = geometric_mean * geometric_mean * total_energy
    return noise, max_noise, min(_MAX_RATIO_TO_RMS * lane_sum(signal), _MAX_RATIO_TO_GEOMETRIC_MEAN * robust_signal)


@compiled
def _get_group_noise(groups: GroupStatistics, group: int) -> Float32:
    return groups.abs_max[group] * groups.abs_max[group] * groups.energy[group]


@compiled
def extract_outliers(
    source: Pointer,
    inliers: Pointer,
    column_energy: Pointer,
    table: OutlierTable,
    row: int,
    groups: GroupStatistics,
    group_size: Constant,
) -> None:
    """Split `source` into `inliers`, which may alias it, and entries of `table`. `groups` describes the inliers."""
    num_columns = groups.num_groups * group_size
    max_bits = fill_tile(0, 1, 1)
    for i in range(0, num_columns, LANES):
        max_bits = maximum(max_bits, magnitude_bits(load(source + i)))
        store(inliers + i, load(source + i))
    table.data[row * table.row_stride] = 0
    # The mean of the 16 lanes' bits is their geometric mean, which a few outliers change little.
    limit_bits = min(lane_sum(max_bits >> 4) + _TRIPLING_BITS, 0x7FFFFFFF)
    if lanes_above(max_bits, limit_bits):
        _extract_above(inliers, 0, num_columns, limit_bits, table, row)

    while True:
        noise, max_noise, budget = _measure_noise(inliers, column_energy, groups, group_size)
        if not noise > budget:  # or if either is NaN
            return
        previous_count = get_outlier_count(table, row)
        noise_limit = min(max_noise * np.float32(0.5), budget * _MAX_GROUP_SHARE / np.float32(groups.num_groups))
        for group in range(groups.num_groups):
            if _get_group_noise(groups, group) > noise_limit:
                limit = np.float32(math.sqrt(noise_limit / groups.energy[group]))
                _extract_above(inliers, group * group_size, (group + 1) * group_size, to_bits(limit), table, row)
        if get_outlier_count(table, row) == previous_count:  # only if the estimates overflowed or underflowed
            return
