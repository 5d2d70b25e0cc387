"""Choosing levels for weights `W` [inputs, outputs] so that `(W - Q)ᵀ H (W - Q)` is small, for a Hessian `H`."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lowbit.core.arrays import Array
from lowbit.core.quantization import QuantizationGrid
from lowbit.quantizer.algorithms.kernels import compute_group_errors, round_sequentially

DAMPINGS = (0.01, 0.1, 1.0)
"""Fractions of the Hessian's mean diagonal that are added to it, tried in order."""

_BLOCK_SIZE = 64
_CLIP_RATIOS = np.linspace(1.14, 0.8, 16, dtype=np.float32)


class CholeskyFactor(NamedTuple):
    """`H = lower @ lower.T`, once its inputs are permuted by `order`, which sorts the diagonal."""

    order: Tensor
    lower: Tensor
    damping: float

    def solve(self, values: Tensor) -> Tensor:
        """Return `H⁻¹ @ values`."""
        return torch.cholesky_solve(values[self.order], self.lower)[self.order.argsort()]

    def get_pivots(self) -> Tensor:
        """Return the cost of a squared error in each input, once the inputs rounded after it have compensated."""
        return self.lower.diagonal()[self.order.argsort()] ** 2


class QuantizationParams(NamedTuple):
    """Input k has a step of its group's scale divided by `divisors[k]`."""

    grid: QuantizationGrid
    scales: Tensor
    zeros: Tensor
    """Both [groups, outputs]."""
    divisors: Tensor

    def get_steps(self, inputs: Tensor) -> Tensor:
        return self.scales[self._get_groups(inputs)] / self.divisors[inputs, None]

    def dequantize(self, levels: Tensor) -> Tensor:
        return self.get_steps(torch.arange(len(levels), device=levels.device)).mul_(levels)

    def round_block(self, inputs: Tensor, weights: Tensor, feedback: Tensor, coupling: Tensor) -> Tensor:
        """Return the levels of the rows `inputs`, as `round_sequentially` defines them."""
        steps = self.get_steps(inputs)
        zeros = self.zeros[self._get_groups(inputs)]
        arrays = _to_numpy(weights), _to_numpy(feedback), _to_numpy(coupling), _to_numpy(steps), _to_numpy(zeros)
        return torch.from_numpy(round_sequentially(*arrays, *_get_level_range(self.grid))).to(weights.device)

    def _get_groups(self, inputs: Tensor) -> Tensor:
        return inputs // (len(self.divisors) // len(self.scales))


def factor_hessian(hessian: Tensor, shrinkage: float) -> CholeskyFactor | None:
    """Damp `hessian` in place until it factors, or return None. Its diagonal first grows by `shrinkage` of itself."""
    diagonal = hessian.diagonal().clone()
    order = diagonal.argsort(stable=True)
    for damping in DAMPINGS:
        hessian.diagonal().copy_(diagonal * (1 + shrinkage) + damping * diagonal.mean())
        lower = hessian[order[:, None], order].mT
        status = order.new_empty((), dtype=torch.int32)
        torch.linalg.cholesky_ex(lower, out=(lower, status))  # in LAPACK's own layout, it needs no second copy
        if status == 0 and lower.diagonal().isfinite().all():
            return CholeskyFactor(order, lower, damping)
    return None


def find_params(
    grid: QuantizationGrid, weights: Tensor, divisors: Tensor, importance: Tensor | None = None
) -> QuantizationParams:
    """Return scales that cover each group's range or, given each input's `importance`, that minimize the error."""
    values = _to_numpy(weights * divisors[:, None])
    groups = values.reshape(-1, grid.scheme.group_size or len(values), values.shape[1])
    minimum, maximum = groups.min(axis=1), groups.max(axis=1)
    scales, zeros = grid.compute_parameters(minimum, maximum)
    if importance is not None:
        costs = _to_numpy(importance / importance.mean() / divisors**2)
        min_errors = compute_group_errors(values, costs, scales, zeros, *_get_level_range(grid))
        for ratio in _CLIP_RATIOS:
            candidate = grid.compute_parameters(minimum * ratio, maximum * ratio)
            errors = compute_group_errors(values, costs, *candidate, *_get_level_range(grid))
            scales, zeros = np.where(errors < min_errors, candidate, (scales, zeros))
            min_errors = np.minimum(errors, min_errors)
    return QuantizationParams(grid, torch.from_numpy(scales).to(weights), torch.from_numpy(zeros).to(weights), divisors)


def find_nearest_levels(weights: Tensor, params: QuantizationParams) -> Tensor:
    levels = torch.empty_like(weights)
    no_coupling = weights.new_zeros(_BLOCK_SIZE, _BLOCK_SIZE)
    for inputs in torch.split(torch.arange(len(weights), device=weights.device), _BLOCK_SIZE):
        levels[inputs] = params.round_block(inputs, weights[inputs], torch.zeros_like(weights[inputs]), no_coupling)
    return levels


def run_gptq(weights: Tensor, params: QuantizationParams, factor: CholeskyFactor) -> Tensor:
    """Return the levels of Frantar et al. 2022, "GPTQ", in the form of Chee et al. 2023, "QuIP", with no inverse.

    Inputs are rounded from the end of the factor's order, each after absorbing the errors of the earlier ones.
    """
    order, lower, _ = factor
    levels = torch.empty_like(weights)
    errors = torch.empty_like(weights)
    for stop in range(len(order), 0, -_BLOCK_SIZE):
        block = slice(max(stop - _BLOCK_SIZE, 0), stop)
        inputs = order[block].flip(0)
        pivots = lower.diagonal()[block, None]
        feedback = (lower[stop:, block].T @ errors[stop:] / pivots).flip(0)
        coupling = (lower[block, block].T / pivots).flip(0, 1)
        levels[inputs] = params.round_block(inputs, weights[inputs], feedback, coupling)
        errors[block] = (weights[inputs] - levels[inputs] * params.get_steps(inputs)).flip(0)
    return levels


def run_coordinate_descent(weights: Tensor, levels: Tensor, params: QuantizationParams, hessian: Tensor) -> None:
    """Update `levels` and then the scales in place, by one sweep (Behdin et al. 2023, "QuantEase")."""
    quantized = params.dequantize(levels)
    errors = weights - quantized
    for start in range(0, len(weights), _BLOCK_SIZE):
        block = slice(start, start + _BLOCK_SIZE)
        inputs = torch.arange(len(weights), device=weights.device)[block]
        coupling = hessian[block] / hessian.diagonal()[block, None]
        levels[block] = params.round_block(inputs, quantized[block], coupling @ errors, coupling[:, block])
        quantized[block] = levels[block] * params.get_steps(inputs)
        errors[block] = weights[block] - quantized[block]
    group_size = len(weights) // len(params.scales)
    for index, scales in enumerate(params.scales):
        group = slice(index * group_size, (index + 1) * group_size)
        values = quantized[group]
        gradient = (values * (hessian[group] @ errors)).sum(dim=0)
        curvature = (values * (hessian[group, group] @ values)).sum(dim=0)
        optimal_scales = scales * (1 + (gradient / curvature).nan_to_num(0).clamp(-0.5, 0.5))
        stored_scales = torch.from_numpy(params.grid.round_scales(_to_numpy(optimal_scales))).to(scales)
        errors[group] -= values * (stored_scales / scales - 1)
        scales.copy_(stored_scales)


def _to_numpy(values: Tensor) -> Array:
    return values.contiguous().cpu().numpy()


def _get_level_range(grid: QuantizationGrid) -> tuple[np.float32, bool]:
    """Return the kernels' `span` and `is_fp8` arguments."""
    return np.float32(grid.code_range), grid.scheme.kind == "fp8"
