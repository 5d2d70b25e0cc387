"""Quantizing the layers that read one input, from that input's activations."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lowbit.backends.torch.linear import round_inputs, to_device
from lowbit.core.errors import LowbitError
from lowbit.core.weight import Weight, WeightRef
from lowbit.quantizer.algorithms.gptq import (
    DAMPINGS,
    CholeskyFactor,
    QuantizationParams,
    factor_hessian,
    find_nearest_levels,
    find_params,
    run_coordinate_descent,
    run_gptq,
)
from lowbit.quantizer.algorithms.smoothing import compute_awq_divisors, compute_gptq_divisors, compute_smooth_divisors
from lowbit.quantizer.algorithms.statistics import InputStatistics
from lowbit.quantizer.calibration.activations import Activations, FoldFunction, map_rows, split_rows
from lowbit.quantizer.recipe import Recipe

_CORRECTION_STRENGTH = 0.6  # 1 fits the calibration data better, and other text worse
_SHRINKAGE = 1.0
_NUM_SWEEPS = 2


@dataclass(frozen=True)
class DenseLayer:
    """A layer with a float matrix. `stored` and `divisors` define its input quantization, if it has any."""

    matrix: Tensor
    bias: Tensor | None
    stored: Weight | None = None
    divisors: Tensor | float = 1.0

    def __call__(self, x: Tensor) -> Tensor:
        if self.stored and (quantization := self.stored.scheme.activations):
            x = round_inputs(x.float() / self.divisors, quantization, self.stored.input_scale, self.stored.input_zero)
            x *= self.divisors
        return functional.linear(x.to(self.matrix.dtype), self.matrix, self.bias)


class SolvedLayer(NamedTuple):
    original: DenseLayer
    quantized: DenseLayer
    fold_scales: FoldFunction | None = None


class OutputContext(NamedTuple):
    """How a layer's outputs are used, which decides the cost of their errors."""

    token_weights: Tensor | None = None
    """[T]: the factor of each token's error, before it is squared."""
    residual: Activations | None = None
    """The stream that `scale` times the outputs is added to."""
    scale: float = 1.0
    is_normalized: bool = False
    """Whether a norm comes between the outputs and the residual stream."""


class Solver:
    """Quantizes the layers of one block. Once the block has run, `results` has each layer as it is to be written."""

    def __init__(self, recipe: Recipe, selected_layers: Collection[str], dtype: torch.dtype) -> None:
        self._recipe = recipe
        self._grid = recipe.grid
        self._selected_layers = selected_layers
        self.dtype = dtype
        self.results: dict[str, Weight] = {}
        self.notes: list[str] = []

    def quantize_layers(self, refs: Sequence[WeightRef], x: Activations, context: OutputContext) -> list[SolvedLayer]:
        """Quantize the selected layers among `refs`, which all read `x`, and return every one in runnable form."""
        device = x.quantized.device
        solved: dict[str, SolvedLayer] = {}
        layers = []
        for layer in (ref.load_weight() for ref in refs):
            dense = self._make_dense_layer(layer, device)
            solved[layer.name] = SolvedLayer(dense, dense)
            if layer.name in self._selected_layers:
                layers.append(layer)
            else:
                self.results[layer.name] = _scale_columns(layer, x.divisors)
                x.fold_scales = None
        if not layers:
            return list(solved.values())

        weights = _stack_layers(layers, device)
        statistics, error_moment = self._collect_statistics(weights, x, context)
        params, levels = self._choose_levels(layers[0].name, weights, x, statistics, error_moment)
        input_scale, input_zero = self._compute_input_params(statistics, params.divisors)
        matrices = params.dequantize(levels).to(self.dtype)
        start = 0
        for layer in layers:
            outputs = slice(start, start + layer.rows)
            start = outputs.stop
            stored = self._encode_layer(layer, params, levels, outputs)
            stored = replace(stored, input_scale=input_scale, input_zero=input_zero)
            self.results[layer.name] = stored
            original = solved[layer.name].original
            quantized = DenseLayer(matrices[:, outputs].contiguous().T, original.bias, stored, params.divisors)
            solved[layer.name] = SolvedLayer(original, quantized, partial(self._fold_into_outputs, layer.name))
        return list(solved.values())

    def smooth_shared_input(self, refs: Sequence[WeightRef], x: Activations) -> None:
        """Fix the divisors of an input with several consumers. Powers of two keep a router's logits exact."""
        if x.fold_scales and self._recipe.smooths_inputs and any(ref.name in self._selected_layers for ref in refs):
            weights = _stack_layers([ref.load_weight() for ref in refs], x.quantized.device)
            statistics = InputStatistics(len(weights), weights.device)
            for rows in split_rows(len(x.quantized)):
                statistics.add_range(x.quantized[rows])
            x.divisors = x.fold_scales(self._compute_smoothing(weights, statistics).log2().round().exp2())
        x.fold_scales = None

    def _compute_smoothing(self, weights: Tensor, statistics: InputStatistics) -> Tensor:
        return compute_smooth_divisors(weights, statistics.compute_magnitudes(self._recipe.has_static_inputs))

    def _make_dense_layer(self, layer: Weight, device: torch.device) -> DenseLayer:
        bias = None if layer.bias is None else to_device(layer.bias, device).to(self.dtype)
        return DenseLayer(to_device(layer.codes, device).to(self.dtype), bias)

    def _collect_statistics(
        self, weights: Tensor, x: Activations, context: OutputContext
    ) -> tuple[InputStatistics, Tensor | None]:
        """Return the statistics, and `X̂ᵀ((X - X̂) W + R - R̂)`: how the error made so far depends on these inputs."""
        num_inputs, num_outputs = weights.shape
        statistics = InputStatistics(num_inputs, weights.device)
        residual = context.residual
        token_weights = _compute_token_weights(weights, x, context)
        # The product with the weights is taken for each token or once at the end, whichever is less work.
        is_per_token = residual is not None or 2 * num_outputs < num_inputs
        error_moment = None
        if self._recipe.corrects_error:
            error_moment = weights.new_zeros(num_inputs, num_outputs if is_per_token else num_inputs)
        cast_weights = weights.to(self.dtype) if is_per_token else weights
        for rows in split_rows(len(x.quantized)):
            inputs = x.quantized[rows].to(self.dtype)
            if self._recipe.smooths_inputs:
                statistics.add_range(inputs)
            if self._recipe.method == "rtn":
                continue
            factors = None if token_weights is None else token_weights[rows, None].to(self.dtype)
            weighted_inputs = inputs if factors is None else inputs * factors
            statistics.add_products(weighted_inputs)
            if error_moment is not None:
                errors = (x.original[rows] - x.quantized[rows]).to(self.dtype)
                if is_per_token:
                    errors = errors @ cast_weights
                if residual is not None:
                    errors += ((residual.original[rows] - residual.quantized[rows]) / context.scale).to(self.dtype)
                error_moment += weighted_inputs.T @ (errors if factors is None else errors.mul_(factors))
        if error_moment is not None and not is_per_token:
            error_moment = error_moment @ weights
        return statistics, error_moment

    def _choose_levels(
        self, name: str, weights: Tensor, x: Activations, statistics: InputStatistics, error_moment: Tensor | None
    ) -> tuple[QuantizationParams, Tensor]:
        grid = self._grid
        method = self._recipe.method
        if x.fold_scales and self._recipe.smooths_inputs:
            x.divisors = x.fold_scales(self._compute_smoothing(weights, statistics))
            x.fold_scales = None
        divisors = torch.ones_like(statistics.minimum) if x.divisors is None else x.divisors
        hessian = None if method == "rtn" else statistics.take_hessian()
        factor = None
        if hessian is not None and method != "awq":
            factor = self._factor_hessian(name, hessian, statistics.num_tokens)
        if hessian is None or factor is None:
            importance = None
            if hessian is not None and method == "awq":
                importance = hessian.diagonal()
                divisors = x.fold_scales(compute_awq_divisors(weights, hessian, grid)) if x.fold_scales else divisors
            params = find_params(grid, weights, divisors, importance)
            return params, find_nearest_levels(weights, params)

        if error_moment is not None:
            weights += _CORRECTION_STRENGTH * factor.solve(error_moment).nan_to_num(0, 0, 0)
        is_refined = method == "auto" and grid.scheme.bits == 4
        if is_refined and x.fold_scales:
            divisors = x.fold_scales(compute_gptq_divisors(weights, factor.get_pivots()))
        params = find_params(grid, weights, divisors, hessian.diagonal())
        levels = run_gptq(weights, params, factor)
        for _ in range(_NUM_SWEEPS if is_refined else 0):
            run_coordinate_descent(weights, levels, params, hessian)
        return params, levels

    def _factor_hessian(self, name: str, hessian: Tensor, num_tokens: int) -> CholeskyFactor | None:
        # The fewer tokens there are for each input, the less reliable their correlations are.
        factor = factor_hessian(hessian, _SHRINKAGE * len(hessian) / num_tokens)
        if factor is None:
            self.notes.append(f"The Hessian of {name} would not factor, so its layers were rounded to nearest.")
        elif factor.damping > DAMPINGS[0]:
            self.notes.append(f"The Hessian of {name} needed a damping of {factor.damping:g} to factor.")
        return factor

    def _compute_input_params(self, statistics: InputStatistics, divisors: Tensor) -> tuple[float, int]:
        """Return the scale and zero point of static inputs, which cover the range that calibration observed."""
        if not self._recipe.has_static_inputs:
            return 1.0, 0
        minimum = float((statistics.minimum / divisors).min())
        maximum = float((statistics.maximum / divisors).max())
        if not np.isfinite(maximum - minimum):
            raise LowbitError("The model's activations overflow on the calibration data. Check the model's weights.")
        scale = float(self._grid.round_scales(np.array((maximum - minimum) / 254)))
        return scale, min(round(-minimum / scale), 255) - 128

    def _encode_layer(self, layer: Weight, params: QuantizationParams, levels: Tensor, outputs: slice) -> Weight:
        fields = levels[:, outputs]
        scales = params.scales[:, outputs]
        zeros = params.zeros[:, outputs]
        if self._grid.scheme.kind == "int":
            fields = (torch.unflatten(fields, 0, (len(zeros), -1)) + zeros[:, None]).flatten(0, 1)
        host_fields, host_scales, host_zeros = (x.T.contiguous().cpu().numpy() for x in (fields, scales, zeros))
        return self._grid.make_weight(layer, self._grid.encode_codes(host_fields), host_scales, host_zeros)

    def _fold_into_outputs(self, name: str, divisors: Tensor) -> Tensor:
        layer = self.results[name]
        scale_dtype = self._grid.scale_dtype
        assert layer.scales is not None
        scales = layer.scales.astype(np.float32)
        applied = divisors.cpu().numpy()
        new_scales = self._grid.round_scales(scales / applied[:, None])
        if scales.shape[1] == 1:  # a row's only scale can absorb its own rounding
            applied = (scales / new_scales)[:, 0]
        bias = None if layer.bias is None else (layer.bias / applied).astype(scale_dtype).astype(np.float32)
        self.results[name] = replace(layer, scales=new_scales.astype(scale_dtype), bias=bias)
        return torch.from_numpy(applied).to(divisors)


def _stack_layers(layers: Sequence[Weight], device: torch.device) -> Tensor:
    """Return float32 [inputs, outputs of all layers]."""
    return torch.cat([to_device(layer.codes, device).T.float() for layer in layers], dim=1).contiguous()


def _scale_columns(layer: Weight, factors: Tensor | None) -> Weight:
    if factors is None:
        return layer
    return replace(layer, codes=(layer.dequantize() * factors.cpu().numpy()).astype(layer.codes.dtype))


def _compute_token_weights(weights: Tensor, x: Activations, context: OutputContext) -> Tensor | None:
    """Return each token's weight. Later norms divide an error by its token's norm, so huge tokens must not dominate."""
    if context.residual is None and not context.is_normalized:
        return context.token_weights
    gains = (weights * context.scale).square().sum(dim=1)

    def estimate_norms(inputs: Tensor, residual: Tensor | None = None) -> Tensor:
        squares = inputs.float().square() @ gains
        return (squares if residual is None else squares + residual.square().sum(dim=1)).sqrt()

    streams = [x.quantized] if context.residual is None else [x.quantized, context.residual.quantized]
    token_weights = compute_inverse_weights(map_rows(estimate_norms, torch.float32, *streams))
    return token_weights if context.token_weights is None else token_weights * context.token_weights


def compute_inverse_weights(norms: Tensor) -> Tensor:
    """Return weights that are inversely proportional to `norms`, with a median of 1 and a maximum of 4."""
    return (norms.median() / norms).nan_to_num(1).clamp(max=4)
