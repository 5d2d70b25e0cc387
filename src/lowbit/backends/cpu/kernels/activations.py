"""Activation functions of tiles."""

import math

from lowbit.backends.cpu.compiler.language import Tile, compiled
from lowbit.backends.cpu.compiler.tiles import exp, fill_tile, fma, maximum

SILU, GELU, GELU_TANH = range(3)

_TANH_SLOPE = -2 * math.sqrt(2 / math.pi)


@compiled
def silu(x: Tile) -> Tile:
    return x / (exp(x * -1.0) + 1.0)


@compiled
def gelu_tanh(x: Tile) -> Tile:
    return x / (exp(x * fma(x * x, _TANH_SLOPE * 0.044715, _TANH_SLOPE)) + 1.0)


@compiled
def gelu(x: Tile) -> Tile:
    """With erfc to 1.5e-7, by formula 7.1.26 of Abramowitz and Stegun."""
    size = maximum(x, x * -1.0)
    t = fill_tile(1.0, 1, 1) / fma(size, 0.3275911 / math.sqrt(2), 1.0)
    series = fma(fma(fma(fma(t, 1.061405429, -1.453152027), t, 1.421413741), t, -0.284496736), t, 0.254829592) * t
    return fma(series * exp(x * x * -0.5), size * -0.5, maximum(x, 0.0))


@compiled
def activate(x: Tile, activation: int) -> Tile:
    if activation == SILU:
        return silu(x)
    return gelu(x) if activation == GELU else gelu_tanh(x)
