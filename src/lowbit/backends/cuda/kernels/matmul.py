"""One matmul for every scheme, for dense layers and experts alike.

The weights are the left operand, since tensor cores take that one from registers and let the other be narrow. They
are stored in panels of `PANEL` outputs: codes as [panels, tiles, PANEL, ITEMS], and parameters as [panels, groups,
PANEL], so that a program reads one contiguous range of each. Float weights stay row-major, as cuBLAS reads them.
"""

import triton
import triton.language as tl

from lowbit.backends.cuda.kernels.activations import activate
from lowbit.backends.cuda.kernels.chaining import prefetch, wait_for_predecessor
from lowbit.backends.cuda.kernels.decoding import PANEL, decode_fp8, decode_tile, get_scale

GATE_RUN = tl.constexpr(8)
"""A gated layer alternates this many gate outputs with as many up outputs, which puts each pair in one thread."""


@triton.jit
def _find_expert(
    counts: tl.tensor, tile: tl.tensor, EXPERTS: tl.constexpr, BLOCK_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the expert of row tile `tile`, its first row among the expert's pairs, and the count of those pairs."""
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    pair_counts = tl.load(counts + experts, mask=experts < EXPERTS, other=0)
    tile_counts = tl.cdiv(pair_counts, BLOCK_M)
    is_before = tl.cumsum(tile_counts, 0) <= tile
    expert = tl.sum(is_before.to(tl.int32))
    first_row = (tile - tl.sum(tl.where(is_before, tile_counts, 0))) * BLOCK_M
    return expert, first_row, tl.sum(tl.where(experts == expert, pair_counts, 0))


@triton.jit(do_not_specialize=["row_count", "tiles_per_split"])
def matmul(
    x: tl.tensor, x_scales: tl.tensor, codes: tl.tensor, parameters: tl.tensor, bias: tl.tensor, out: tl.tensor,
    counts: tl.tensor, pairs: tl.tensor, row_count: tl.tensor, tiles_per_split: tl.tensor, x_stride: tl.tensor,
    out_stride: tl.tensor,
    N: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr, TILES: tl.constexpr, ITEMS: tl.constexpr,
    FIELDS: tl.constexpr, KIND: tl.constexpr, DOT: tl.constexpr, GROUP: tl.constexpr, X_GROUP: tl.constexpr,
    ACTIVATION: tl.constexpr, EXPERTS: tl.constexpr, FAN_OUT: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, STAGES: tl.constexpr, SCALE_WEIGHTS: tl.constexpr,
    PREFETCH_TILES: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: (row tiles, output tiles, splits of the inputs). `out` is [rows, splits, N], and its reader sums splits.

    A weight has `ROWS` rows. With `ACTIVATION`, the result is `activate(gate) * up`. With `counts`, expert `e`
    computes the rows `pairs[e * row_count :][: counts[e]]`, each from row `pair // FAN_OUT` of `x`.
    """
    PANELS: tl.constexpr = (ROWS + PANEL - 1) // PANEL
    TILE: tl.constexpr = ITEMS * FIELDS
    GROUPS: tl.constexpr = (TILES * TILE + GROUP - 1) // GROUP
    X_GROUPS: tl.constexpr = (COLUMNS + X_GROUP - 1) // X_GROUP
    SCALE_TILE: tl.constexpr = GROUPS > 1 and FIELDS > 1 and (SCALE_WEIGHTS or GROUP % TILE != 0)
    # The fp8 tensor cores keep too few bits of a long sum.
    SCALE_SUMS: tl.constexpr = (GROUPS > 1 and not SCALE_TILE) or X_GROUPS > 1 or DOT.is_fp8()
    SUM: tl.constexpr = tl.int32 if DOT.is_int8() else tl.float32
    TILE_BYTES: tl.constexpr = PANEL * ITEMS * codes.dtype.element_ty.primitive_bitwidth // 8
    first_tile = tl.program_id(2) * tiles_per_split
    tile_count = tl.minimum(tiles_per_split, TILES - first_tile)
    first_panel = tl.program_id(1) * (BLOCK_N // PANEL)
    if CHAINED and PREFETCH_TILES > 0:
        ahead = tl.minimum(tile_count, PREFETCH_TILES)
        for index in tl.static_range(BLOCK_N // PANEL):
            next_panel = tl.minimum(first_panel + index, PANELS - 1).to(tl.int64)
            prefetch(codes + (next_panel * TILES + first_tile) * (PANEL * ITEMS), ahead * TILE_BYTES)
            if GROUPS > 1:
                first_group = next_panel * GROUPS + first_tile * TILE // GROUP
                prefetch(parameters + first_group * PANEL, tl.cdiv(ahead * TILE, GROUP) * (PANEL * 4))
    wait_for_predecessor(CHAINED)

    if counts is not None:
        expert, first_row, last_row = _find_expert(counts, tl.program_id(0), EXPERTS, BLOCK_M)
        if first_row >= last_row:
            return
    else:
        expert, first_row, last_row = tl.full((), 0, tl.int32), tl.program_id(0) * BLOCK_M, row_count
    rows = first_row + tl.arange(0, BLOCK_M)
    is_live = rows < last_row
    if counts is not None:
        rows = tl.load(pairs + expert * row_count + rows, mask=is_live, other=0)
    rows = rows.to(tl.int64)
    sources = rows // FAN_OUT
    lanes = tl.arange(0, BLOCK_N)
    panels = (expert * PANELS + tl.minimum(first_panel + lanes // PANEL, PANELS - 1)).to(tl.int64)
    if KIND == "float":
        weight_rows = tl.minimum(first_panel * PANEL + lanes, ROWS - 1).to(tl.int64) + expert * ROWS
        code_offsets = (weight_rows * TILES + first_tile) * ITEMS
    else:
        code_offsets = ((panels * TILES + first_tile) * PANEL + lanes % PANEL) * ITEMS
    code_pointers = codes + code_offsets[:, None] + tl.arange(0, ITEMS)[None, :]
    if parameters is not None:
        parameter_pointers = parameters + (panels * GROUPS * PANEL + lanes % PANEL)[:, None]
        parameter = tl.load(parameter_pointers) if GROUPS == 1 else tl.zeros((BLOCK_N, 1), tl.int32)
    columns = tl.arange(0, TILE)[:, None]
    x_pointers = x + (sources * x_stride + first_tile * TILE)[None, :] + columns

    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32 if SCALE_SUMS else SUM)
    tl.assume(tile_count > 0)  # or ptxas waits for each tensor-core instruction before it issues the next
    for tile in tl.range(tile_count, num_stages=STAGES):
        k = (first_tile + tile) * TILE
        mask = is_live[None, :]
        if COLUMNS < TILES * TILE:
            mask &= k + columns < COLUMNS
        inputs = tl.load(x_pointers, mask=mask, other=0)
        weights = tl.load(code_pointers)
        if GROUPS > 1:
            parameter = tl.load(parameter_pointers + k // GROUP * PANEL)
        if FIELDS > 1:
            weights = decode_tile(
                weights, parameter, parameter_pointers, k, ITEMS, FIELDS, KIND, DOT, GROUP, SCALE_TILE
            )
            if inputs.dtype == tl.uint8:
                inputs = decode_fp8(inputs, DOT)
        else:
            weights, inputs = weights.to(DOT, bitcast=True), inputs.to(DOT, bitcast=True)
        if SCALE_SUMS:
            scale = 1.0 if SCALE_TILE else get_scale(parameter)
            if X_GROUPS > 1:
                scale *= tl.load(x_scales + sources * X_GROUPS + k // X_GROUP, mask=is_live)[None, :]
            total += tl.dot(weights, inputs, out_dtype=SUM).to(tl.float32) * scale
        else:
            total = tl.dot(weights, inputs, total, out_dtype=SUM)
        code_pointers += ITEMS if KIND == "float" else PANEL * ITEMS
        x_pointers += TILE

    y = total.to(tl.float32)
    if parameters is not None and GROUPS == 1 and not SCALE_SUMS:
        y *= get_scale(parameter)
    if x_scales is not None and X_GROUPS == 1:
        y *= tl.load(x_scales + sources, mask=is_live)[None, :]
    if bias is not None:
        y += tl.where(tl.program_id(2) == 0, tl.load(bias + panels * PANEL + lanes % PANEL), 0.0)[:, None]
    if ACTIVATION is not None:
        runs = tl.permute(tl.reshape(y, (BLOCK_N // GATE_RUN // 2, 2, GATE_RUN, BLOCK_M)), (0, 2, 3, 1))
        gate, up = tl.split(tl.reshape(runs, (BLOCK_N // 2, BLOCK_M, 2)))
        y = activate(gate, ACTIVATION) * up
    outputs = tl.program_id(1) * y.shape[0] + tl.arange(0, y.shape[0])[:, None]
    targets = out + rows[None, :] * out_stride + tl.program_id(2) * N + outputs
    tl.store(targets, y, mask=(outputs < N) & is_live[None, :])


@triton.jit
def dequantize(
    codes: tl.tensor, parameters: tl.tensor, out: tl.tensor,
    TILES: tl.constexpr, ITEMS: tl.constexpr, FIELDS: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """Write the weights to the row-major 16-bit `out`, padding included. Grid: (tiles, panels)."""
    TILE: tl.constexpr = ITEMS * FIELDS
    GROUPS: tl.constexpr = (TILES * TILE + GROUP - 1) // GROUP
    tile, panel = tl.program_id(0), tl.program_id(1).to(tl.int64)
    lanes, items = tl.arange(0, PANEL)[:, None], tl.arange(0, ITEMS)[None, :]
    packed = tl.load(codes + ((panel * TILES + tile) * PANEL + lanes) * ITEMS + items)
    wait_for_predecessor(CHAINED)
    parameter_pointers = parameters + panel * GROUPS * PANEL + lanes
    parameter = tl.load(parameter_pointers + tile * TILE // GROUP * PANEL)
    weights = decode_tile(
        packed, parameter, parameter_pointers, tile * TILE, ITEMS, FIELDS, KIND, out.dtype.element_ty, GROUP, SCALE=True
    )
    tl.store(out + (panel * PANEL + lanes) * (TILES * TILE) + tile * TILE + tl.arange(0, TILE)[None, :], weights)
