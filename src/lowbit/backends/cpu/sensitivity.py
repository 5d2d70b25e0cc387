"""Detecting a model that is too sensitive for int8 inputs, however its outliers are handled.

An outlier channel whose weights are far smaller than the others in their group loses them to weight quantization. A
model that lost many such channels amplifies small errors up to a hundredfold, even in layers that have no outliers.
"""

from collections.abc import Sequence

import numpy as np

from lowbit.backends.cpu.packed_weights import PackedMatrices
from lowbit.core.arrays import Array

_MIN_OUTLIER_RATIO = 3  # to the lower quartile of the inputs' magnitudes
_MIN_RESOLVED_LEVELS = 4  # a column whose typical weight is under 4 / 2 ** bits of the others' rounds to -1, 0 or 1
_MAX_LOST_FRACTION = 0.01


def measure_lost_channels(packed: PackedMatrices, input_magnitudes: Array) -> float:
    """Return the fraction of the first matrix's inputs that are outliers, and whose weights are unresolved."""
    if packed.orders.num_columns:
        order = packed.orders.data[0]
        magnitudes = input_magnitudes[order[order >= 0]]
        energy = packed.column_energy[0, order >= 0]
    else:
        magnitudes = input_magnitudes
        energy = packed.column_energy[0, : len(input_magnitudes)]
    quartile = len(magnitudes) // 4
    is_outlier = magnitudes > _MIN_OUTLIER_RATIO * np.sort(magnitudes)[quartile]
    is_unresolved = energy < (_MIN_RESOLVED_LEVELS / 2**packed.scheme.bits) ** 2 * np.sort(energy)[-1 - quartile]
    return float(np.mean(is_outlier & is_unresolved))


def needs_float_inputs(lost_fractions: Sequence[float]) -> bool:
    """Return whether a model needs float inputs, from `measure_lost_channels` of each of its layers."""
    return sum(lost_fractions) > _MAX_LOST_FRACTION * len(lost_fractions)
