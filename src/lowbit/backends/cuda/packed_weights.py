"""Weights of one scheme and shape in the matmul kernel's layout: a dense layer, or the same layer of many experts."""

import math
from collections.abc import Hashable, Sequence

import numpy as np
import torch
import triton.language as tl
from torch.nn import functional

from lowbit.backends.cuda.kernels import decoding, matmul
from lowbit.backends.cuda.target import Target
from lowbit.backends.torch.linear import to_device
from lowbit.core.arrays import Array, ceil_div, round_up
from lowbit.core.weight import Weight
from lowbit.graph.specs import Activation

PANEL: int = decoding.PANEL.value
_GATE_RUN: int = matmul.GATE_RUN.value
_WIDEST_TILE, _NARROWEST_TILE = 128, 32
_DOT_TYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}

Fused = Sequence[Weight]
"""Layers that read their inputs alike, as one with all their outputs."""


def get_layout(fused: Fused) -> Hashable:
    """Equal for layers that can share one `PackedWeights`."""
    return fused[0].scheme, fused[0].group_index is None, _get_group_span(fused[0])


class PackedWeights:
    """Every 32 inputs lie within one group. Where a checkpoint's do not, inputs are reordered and padded."""

    def __init__(
        self,
        layers: Sequence[Fused],
        target: Target,
        activation: Activation | None = None,
        *,
        codes: torch.Tensor | None = None,
    ) -> None:
        """`layers` are by expert. With an `activation`, each is a gate and an up projection.

        `codes` are the weights of a float layer that is on the device already.
        """
        self.target, self.expert_count, self.gated = target, len(layers), activation is not None
        self.activation = activation and activation.value
        first, weights = layers[0][0], [weight for layer in layers for weight in layer]
        scheme, rule = first.scheme, first.scheme.activations
        self.output_count = first.rows if self.gated else sum(weight.rows for weight in layers[0])
        self.row_count = 2 * round_up(first.rows, _GATE_RUN) if self.gated else self.output_count
        self.kind = f"int{scheme.bits}" if scheme.kind == "int" else scheme.kind
        self.group = _get_group_span(first)
        groups = 1 if first.scales is None else first.scales.shape[1]
        reordered = groups > 1 and (first.group_index is not None or self.group != scheme.group_size)
        orders = [_gather_groups(layer[0], self.group, groups) for layer in layers] if reordered else None
        self.order = None if orders is None else self._upload(np.stack(orders))
        self.columns = groups * self.group if reordered else first.columns

        # The tensor cores take 8-bit codes as they are only with inputs of the same type, and no zero points.
        asymmetric = any(weight.zeros is not None for weight in weights)
        native = rule is not None and {"int8": not asymmetric, "fp8": target.has_fp8}.get(self.kind, False)
        self.input_group = min((not rule.static and rule.group_size) or self.columns, self.columns) if rule else 0
        self.rule, self.unaligned_rule = rule, None
        """The kernels quantize inputs by `rule`. PyTorch applies an `unaligned_rule`, whose groups fit no tile."""
        alignment = _NARROWEST_TILE if native else _WIDEST_TILE
        if not 0 < self.input_group < first.columns:
            self.input_group = self.columns
        elif reordered or self.input_group % alignment:
            self.rule, self.unaligned_rule, self.input_group, native = None, rule, self.columns, False

        self.dot_type, self.input_type = _DOT_TYPES[target.dtype], target.dtype
        if self.rule and self.kind == "fp8":
            self.input_type = torch.uint8
        if native:
            self.dot_type = tl.float8e4nv if self.kind == "fp8" else tl.int8
            self.input_type = torch.uint8 if self.kind == "fp8" else torch.int8
        self.fields = 1 if native or self.kind == "float" else 16 // scheme.bits
        """Codes in each item."""
        input_group = self.input_group if self.input_group < self.columns else 0
        self.items = math.gcd(_WIDEST_TILE // self.fields, self.group, input_group)
        if self.kind == "float":
            self.items = 64
        self.tile_count = ceil_div(self.columns, self.items * self.fields)

        if codes is None or codes.shape[1] % self.items or codes.dtype != target.dtype:
            codes = torch.cat([self._pack_codes(layer, index) for index, layer in enumerate(layers)])
        self.codes = codes
        self.parameters = self.bias = self.static_inputs = None
        if first.scales is not None:
            self.parameters = torch.cat([self._pack_parameters(layer) for layer in layers])
        if any(weight.bias is not None or weight.input_zero for weight in weights):
            biases = [self._join([self._upload(_get_bias(weight))[:, None] for weight in layer]) for layer in layers]
            self.bias = torch.cat([_pad(bias, PANEL, 1) for bias in biases]).flatten()
        if rule and rule.static:
            pairs = [(layer[0].input_scale, layer[0].input_zero) for layer in layers]
            self.static_inputs = self._upload(np.array(pairs, np.float32))

    def _pack_codes(self, layer: Fused, expert_index: int) -> torch.Tensor:
        codes = self._join([self._upload(weight.codes, as_bytes=self.kind != "float") for weight in layer])
        if self.kind == "float":
            return _pad(codes.to(self.target.dtype), 1, self.items)
        if self.kind == "int4":
            codes = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(1)
        elif self.kind == "int8":
            codes = codes ^ 0x80
        if self.order is not None:
            codes = codes.index_select(1, self.order[expert_index].clamp(min=0))
        codes = _pad(codes[:, : self.columns], PANEL, self.items * self.fields)
        tiles = codes.reshape(-1, PANEL, self.tile_count, self.fields, self.items).permute(0, 2, 1, 4, 3)
        if self.kind == "int4":
            tiles = tiles[..., 0::2] | tiles[..., 1::2] << 4
        return tiles.flatten().view(torch.int16 if self.fields > 1 else torch.int8)

    def _pack_parameters(self, layer: Fused) -> torch.Tensor:
        """Return int32 [panels, groups, PANEL]. A 16-bit scale stays exact, and a float32 one keeps 16 bits."""
        words = []
        for weight in layer:
            assert weight.scales is not None
            scales = self._upload(weight.scales).float().view(torch.int32)
            zeros = 2 ** (weight.scheme.bits - 1) if weight.zeros is None else self._upload(weight.zeros)
            words.append((scales + 128) & -256 | zeros)
        group_count = ceil_div(self.tile_count * self.items * self.fields, self.group)
        return _pad(self._join(words), PANEL, group_count).reshape(-1, PANEL, group_count).mT.flatten()

    def _join(self, matrices: list[torch.Tensor]) -> torch.Tensor:
        if not self.gated:
            return matrices[0] if len(matrices) == 1 else torch.cat(matrices)
        runs = [torch.unflatten(_pad(matrix, _GATE_RUN, 1), 0, (-1, _GATE_RUN)) for matrix in matrices]
        return torch.stack(runs, dim=1).flatten(0, 2)

    def _upload(self, array: Array, *, as_bytes: bool = False) -> torch.Tensor:
        tensor = to_device(array, self.target.device)
        return tensor.view(torch.uint8) if as_bytes else tensor


def _pad(matrix: torch.Tensor, row_multiple: int, column_multiple: int) -> torch.Tensor:
    padding = 0, -matrix.shape[1] % column_multiple, 0, -len(matrix) % row_multiple
    return functional.pad(matrix, padding) if any(padding) else matrix


def _get_group_span(weight: Weight) -> int:
    """Return the number of columns that each group of inputs takes, with padding."""
    if weight.scales is None or weight.scales.shape[1] == 1:
        return round_up(weight.columns, _WIDEST_TILE)
    return round_up(int(np.bincount(weight.get_input_groups()).max()), _NARROWEST_TILE)


def _gather_groups(weight: Weight, span: int, groups: int) -> Array:
    """Return the input for each column once the groups are gathered, or -1 for padding."""
    inputs = np.argsort(weight.get_input_groups(), kind="stable")
    group = weight.get_input_groups()[inputs]
    order = np.full((groups, span), -1, np.int32)
    order[group, np.arange(len(group)) - np.searchsorted(group, group)] = inputs
    return order.ravel()


def _get_bias(weight: Weight) -> Array:
    """Return the bias, less the constant that a static zero point adds to each output."""
    bias = np.zeros(weight.rows) if weight.bias is None else weight.bias
    if weight.input_zero:
        bias = bias - weight.input_zero * weight.input_scale * weight.dequantize().sum(axis=1, dtype=np.float64)
    return bias.astype(np.float32)
