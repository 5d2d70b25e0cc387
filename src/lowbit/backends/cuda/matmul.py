"""Launches of the matmul kernel and of cuBLAS on `PackedWeights`."""

from typing import NamedTuple

import torch
from torch.nn import functional
from triton import next_power_of_2

from lowbit.backends.cuda.kernels import inputs as input_kernels
from lowbit.backends.cuda.kernels import matmul as kernels
from lowbit.backends.cuda.kernels import rows as row_kernels
from lowbit.backends.cuda.packed_weights import PANEL, PackedWeights
from lowbit.backends.cuda.tiling import Tiling, choose_tiling, count_splits
from lowbit.backends.torch.linear import round_inputs
from lowbit.core.arrays import ceil_div, round_up

_GATHER_BLOCK = 1024
_MAX_DECODED_ROWS = 512
"""Above this row count, a layer is dequantized once for cuBLAS, and not decoded for each tile of rows."""


class Routes(NamedTuple):
    """A step's (token, expert) pairs, numbered by token and then rank, for the experts of one `PackedWeights`."""

    chosen: torch.Tensor
    """[P], each pair's expert."""
    indices: torch.Tensor
    """[E + 1], each expert's index in the packed weights, or -1 if absent."""
    pairs: torch.Tensor
    """[packed experts, tokens], the pairs of each."""
    counts: torch.Tensor
    """[packed experts], how many of those there are."""


def multiply(
    weights: PackedWeights, x: torch.Tensor, out: torch.Tensor | None = None, *, float32: bool = False
) -> torch.Tensor:
    """Return [rows, splits, outputs], whose sum over the splits is the layer's output. With `out`, there is one."""
    target, row_count = weights.target, len(x)
    x, x_scales = _prepare_inputs(weights, x, row_count)
    dequantizes = row_count > _MAX_DECODED_ROWS and weights.rule is None
    if out is None and not float32 and (weights.kind == "float" or dequantizes):
        return _multiply_with_cublas(weights, x)[:, None]
    tiling = _choose_tiling(weights, row_count)
    splits = 1
    if out is None and row_count and not weights.gated:
        splits = count_splits(target, tiling, row_count, weights.row_count, weights.tile_count)
    if out is None:
        dtype = torch.float32 if float32 or splits > 1 else target.dtype
        out = target.empty(row_count, splits * weights.output_count, dtype=dtype)
    _launch(weights, tiling, ceil_div(row_count, tiling.block_m), splits, x, x_scales, out)
    return torch.unflatten(out, 1, (splits, weights.output_count))


def multiply_routed(weights: PackedWeights, x: torch.Tensor, out: torch.Tensor, routes: Routes) -> None:
    """Fill the rows of `out` whose pairs chose these experts. `x` has a row for each token, or for each pair."""
    pair_count, token_count = len(out), routes.pairs.shape[1]
    x, x_scales = _prepare_inputs(weights, x, pair_count, routes)
    rows_per_expert = next_power_of_2(token_count) * (pair_count // token_count) // (len(routes.indices) - 1)
    tiling = _choose_tiling(weights, rows_per_expert * 4 // 3)._replace(prefetch_tiles=0)
    row_tiles = min(pair_count, pair_count // tiling.block_m + weights.expert_count)
    _launch(weights, tiling, row_tiles, 1, x, x_scales, out, routes)


def _choose_tiling(weights: PackedWeights, row_count: int) -> Tiling:
    return choose_tiling(
        weights.target,
        row_count,
        decodes=weights.fields > 1,
        row_bytes=weights.items * weights.fields * weights.input_type.itemsize,
        output_bytes=weights.items * weights.codes.itemsize + 8 * weights.fields,
    )


def _launch(
    weights: PackedWeights,
    tiling: Tiling,
    row_tiles: int,
    splits: int,
    x: torch.Tensor,
    x_scales: torch.Tensor | None,
    out: torch.Tensor,
    routes: Routes | None = None,
) -> None:
    weights.target.launch(
        kernels.matmul, (row_tiles, ceil_div(weights.row_count, tiling.block_n), splits),
        x, x_scales, weights.codes, weights.parameters, weights.bias, out, routes and routes.counts,
        routes and routes.pairs, routes.pairs.shape[1] if routes else len(out), ceil_div(weights.tile_count, splits),
        x.stride(0), out.stride(0),
        N=weights.output_count, COLUMNS=weights.columns, ROWS=weights.row_count, TILES=weights.tile_count,
        ITEMS=weights.items, FIELDS=weights.fields, KIND=weights.kind, DOT=weights.dot_type, GROUP=weights.group,
        X_GROUP=weights.input_group, ACTIVATION=weights.activation, EXPERTS=weights.expert_count,
        FAN_OUT=len(out) // max(len(x), 1), BLOCK_M=tiling.block_m, BLOCK_N=tiling.block_n, STAGES=tiling.stages,
        SCALE_WEIGHTS=tiling.scale_weights, PREFETCH_TILES=0 if weights.kind == "float" else tiling.prefetch_tiles,
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip


def _multiply_with_cublas(weights: PackedWeights, x: torch.Tensor) -> torch.Tensor:
    target, matrix = weights.target, weights.codes
    if weights.kind != "float":
        matrix = target.empty(round_up(weights.row_count, PANEL), weights.tile_count * weights.items * weights.fields)
        target.launch(
            kernels.dequantize, (weights.tile_count, len(matrix) // PANEL), weights.codes, weights.parameters, matrix,
            TILES=weights.tile_count, ITEMS=weights.items, FIELDS=weights.fields, KIND=weights.kind,
            GROUP=weights.group,
        )  # fmt: skip
    bias = None if weights.bias is None else weights.bias[: weights.row_count].to(target.dtype)
    y = functional.linear(x, matrix[: weights.row_count, : weights.columns], bias)
    if not weights.gated:
        return y
    out = target.empty(len(x), weights.output_count)
    block = min(next_power_of_2(weights.output_count), 2048)
    block_rows = row_kernels.VALUES // block
    target.launch(
        row_kernels.apply_gate, (ceil_div(len(x), block_rows), ceil_div(weights.output_count, block)), y, out, len(x),
        y.stride(0), WIDTH=weights.output_count, ACTIVATION=weights.activation, BLOCK_ROWS=block_rows, BLOCK=block,
        num_warps=8,
    )  # fmt: skip
    return out


def _prepare_inputs(
    weights: PackedWeights, x: torch.Tensor, row_count: int, routes: Routes | None = None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Return the inputs as the matmul reads them, and their scales if they are quantized."""
    target, rule = weights.target, weights.rule
    if weights.unaligned_rule:
        x = round_inputs(x.float(), weights.unaligned_rule, 1.0, 0).to(x.dtype)
    if rule is None and weights.order is None:
        return x, None
    if weights.order is None and weights.static_inputs is None:  # the same for every expert
        row_count, routes = len(x), None
    group = weights.input_group if rule else _GATHER_BLOCK
    group_count, block = ceil_div(weights.columns, group), next_power_of_2(group)
    block_rows = ceil_div(row_kernels.VALUES, block)
    out = target.empty(row_count, weights.columns, dtype=weights.input_type)
    scales = target.empty(row_count, group_count, dtype=torch.float32) if rule else None
    target.launch(
        input_kernels.prepare_inputs, (ceil_div(row_count, block_rows), group_count), x, out, scales, weights.order,
        weights.static_inputs, routes and routes.chosen, routes and routes.indices, row_count, x.stride(0),
        float(rule.peak) if rule else 1.0, COLUMNS=weights.columns, GROUP=group, KIND=rule and rule.kind,
        FAN_OUT=row_count // max(len(x), 1), BLOCK_ROWS=block_rows, BLOCK=block,
        num_warps=8 if block <= row_kernels.VALUES else 16,
    )  # fmt: skip
    return out, scales
