"""Moving magnitude from a layer's inputs to its weights, which changes nothing until they are quantized.

Each function takes weights [inputs, outputs], and returns the divisor of each input.
"""

import torch
from torch import Tensor

from lowbit.core.quantization import QuantizationGrid
from lowbit.quantizer.algorithms.gptq import find_nearest_levels, find_params

_SMOOTHING_STRENGTH = 0.8
_NUM_AWQ_POWERS = 20
_NUM_AWQ_OUTPUTS = 256


def compute_smooth_divisors(weights: Tensor, magnitudes: Tensor) -> Tensor:
    """Apply Xiao et al. 2022, "SmoothQuant", with the weights' root mean square, which multiplies an input's error."""
    weight_rms = weights.square().mean(dim=1).sqrt()
    divisors = _clamp_small(magnitudes) ** _SMOOTHING_STRENGTH / _clamp_small(weight_rms) ** (1 - _SMOOTHING_STRENGTH)
    return _normalize_divisors(divisors, 256)


def compute_awq_divisors(weights: Tensor, hessian: Tensor, grid: QuantizationGrid) -> Tensor:
    """Return the power of the input magnitudes that minimizes the rounding loss (Lin et al. 2023, "AWQ")."""
    sampled_weights = weights[:, :: max(1, weights.shape[1] // _NUM_AWQ_OUTPUTS)].contiguous()
    magnitudes = _clamp_small(hessian.diagonal().sqrt())

    def compute_loss(divisors: Tensor) -> float:
        params = find_params(grid, sampled_weights, divisors)
        errors = sampled_weights - params.dequantize(find_nearest_levels(sampled_weights, params))
        return float((errors * (hessian @ errors)).sum())

    powers = (step / _NUM_AWQ_POWERS for step in range(_NUM_AWQ_POWERS))
    return min((_normalize_divisors(magnitudes**power, 16) for power in powers), key=compute_loss)


def compute_gptq_divisors(weights: Tensor, pivots: Tensor) -> Tensor:
    """Give finer steps to the inputs whose errors GPTQ cannot compensate for, and to those with small weights.

    The product of a group's squared range and its cost of errors is minimal for `pivots ** 0.25 / weight_rms ** 0.5`. A
    range follows the largest weight more than the root mean square, which moves both powers.
    """
    squares = weights**2
    weight_rms = (squares / _clamp_small(squares.mean(dim=0))).mean(dim=1).sqrt()
    return _normalize_divisors(pivots**0.16 / _clamp_small(weight_rms) ** 0.6, 16)


def _clamp_small(magnitudes: Tensor) -> Tensor:
    return magnitudes.clamp(min=1e-3 * magnitudes.median()).clamp(min=1e-20)


def _normalize_divisors(divisors: Tensor, limit: float) -> Tensor:
    """Scale the median to 1 and clamp by the factor `limit`, so that the folded weights stay in float16's range."""
    return torch.nan_to_num(divisors / divisors.median(), 1).clamp(1 / limit, limit)
