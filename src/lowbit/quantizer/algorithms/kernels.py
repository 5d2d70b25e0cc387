"""The solvers' inner loops, compiled. Arrays are float32 [inputs, outputs], so every loop runs along the outputs."""

import contextlib
from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np

from lowbit.core.arrays import Array

_TILE_SIZE = 256  # outputs that go through a block of inputs together, within the first-level cache


def _compile_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    kernel = numba.njit(function, error_model="numpy", fastmath={"contract"})
    with contextlib.suppress(RuntimeError):  # no directory can be written, so each run compiles
        kernel.enable_caching()
    return cast(Function, kernel)


@_compile_kernel
def _round_to_level(value: np.float32, zero: np.float32, span: np.float32, is_fp8: bool) -> np.float32:
    value = min(max(value, -zero), span - zero)
    # Adding 1.5 * 2 ** 23 steps rounds to an integer count of steps. An fp8 step is an eighth of a power of two.
    power = np.int32(np.float32(max(abs(value), np.float32(2.0**-6))).view(np.int32) & 0x7F80_0000).view(np.float32)
    shift = power * np.float32(1.5 * 2**20) if is_fp8 else np.float32(1.5 * 2**23)
    return np.float32(value + shift) - shift


@_compile_kernel
def round_sequentially(
    weights: Array, feedback: Array, coupling: Array, steps: Array, zeros: Array, span: np.float32, is_fp8: bool
) -> Array:
    """Return the levels nearest to `weights + feedback`. Input j's error, times `coupling[i, j]`, adds to a later i."""
    num_inputs, num_outputs = weights.shape
    levels = np.empty((num_inputs, num_outputs), np.float32)
    errors = np.empty((num_inputs, _TILE_SIZE), np.float32)
    target = np.empty(_TILE_SIZE, np.float32)
    for start in range(0, num_outputs, _TILE_SIZE):
        tile_size = min(_TILE_SIZE, num_outputs - start)
        for i in range(num_inputs):
            weight_row = weights[i, start:]
            feedback_row = feedback[i, start:]
            step_row = steps[i, start:]
            zero_row = zeros[i, start:]
            level_row = levels[i, start:]
            error_row = errors[i]
            for n in range(tile_size):
                target[n] = weight_row[n] + feedback_row[n]
            for j in range(i):
                coefficient = coupling[i, j]
                for n in range(tile_size):
                    target[n] += coefficient * errors[j, n]
            for n in range(tile_size):
                level_row[n] = _round_to_level(target[n] / step_row[n], zero_row[n], span, is_fp8)
            for n in range(tile_size):
                error_row[n] = weight_row[n] - level_row[n] * step_row[n]
    return levels


@_compile_kernel
def compute_group_errors(
    values: Array, importance: Array, scales: Array, zeros: Array, span: np.float32, is_fp8: bool
) -> Array:
    """Return each group's squared rounding error, [groups, outputs], with each input weighted by `importance`."""
    num_inputs, num_outputs = values.shape
    errors = np.zeros(scales.shape, np.float32)
    for i in range(num_inputs):
        group = i // (num_inputs // len(scales))
        cost = importance[i]
        for n in range(num_outputs):
            value = values[i, n]
            scale = scales[group, n]
            error = value - _round_to_level(value / scale, zeros[group, n], span, is_fp8) * scale
            errors[group, n] += cost * error * error
    return errors


def compile_ahead() -> None:
    """Store both kernels in Numba's cache, for this CPU."""
    ones = np.ones((1, 1), np.float32)
    span = np.float32(1)
    round_sequentially(ones, ones, ones, ones, ones, span, False)
    compute_group_errors(ones, ones[0], ones, ones, span, False)
