"""Kernels that pass over each row once."""

import triton
import triton.language as tl

from lowbit.backends.cuda.kernels.activations import activate
from lowbit.backends.cuda.kernels.chaining import wait_for_predecessor
from lowbit.backends.cuda.kernels.matmul import GATE_RUN

VALUES = 4096
"""A program takes about this many, from several rows if they are short."""


@triton.jit
def sum_terms(pointers: tl.tensor, mask: tl.tensor, term_stride: tl.tensor, TERMS: tl.constexpr) -> tl.tensor:
    """Return the float32 sum of a matmul's splits, added in a fixed order."""
    total = tl.load(pointers, mask=mask, other=0).to(tl.float32)
    for index in tl.static_range(1, TERMS):
        total += tl.load(pointers + index * term_stride, mask=mask, other=0)
    return total


@triton.jit(do_not_specialize=["row_count"])
def add_and_norm(
    terms: tl.tensor, weights: tl.tensor, residual: tl.tensor, gain: tl.tensor, shift: tl.tensor, total: tl.tensor,
    normed: tl.tensor, row_count: tl.tensor, row_stride: tl.tensor, term_stride: tl.tensor, residual_stride: tl.tensor,
    factor: tl.tensor, eps: tl.tensor,
    WIDTH: tl.constexpr, RUN: tl.constexpr, TERMS: tl.constexpr, BLOCK_RUNS: tl.constexpr, BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """Compute `total = residual + factor * sum(weights * terms)`, and its RMS norm over each `RUN` values of a row."""
    RUNS: tl.constexpr = (WIDTH + RUN - 1) // RUN
    run = tl.program_id(0).to(tl.int64) * BLOCK_RUNS + tl.arange(0, BLOCK_RUNS)[:, None]
    within = tl.arange(0, BLOCK)[None, :]
    row, column = run // RUNS, run % RUNS * RUN + within
    mask = (row < row_count) & (within < RUN) & (column < WIDTH)
    if gain is not None:
        gains = tl.load(gain + within, mask=within < RUN)
    wait_for_predecessor(CHAINED)
    pointers = terms + row * row_stride + column
    if weights is None:
        values = sum_terms(pointers, mask, term_stride, TERMS)
    else:
        values = tl.zeros((BLOCK_RUNS, BLOCK), tl.float32)
        for index in tl.static_range(TERMS):
            weight = tl.load(weights + row * TERMS + index, mask=row < row_count, other=0)
            term = tl.load(pointers + index * term_stride, mask=mask, other=0)
            values += tl.where(weight == 0, 0.0, weight * term)  # a term with no weight may never have been written
    values *= factor
    if residual is not None:
        values += tl.load(residual + row * residual_stride + column, mask=mask, other=0)
    if total is not None:
        values = values.to(total.dtype.element_ty).to(tl.float32)
        tl.store(total + row * WIDTH + column, values, mask=mask)
    if gain is not None:
        values *= tl.rsqrt(tl.sum(values * values, 1) / RUN + eps)[:, None] * gains
        if shift is not None:
            values += tl.load(shift + within, mask=within < RUN)
        tl.store(normed + row * WIDTH + column, values, mask=mask)


@triton.jit(do_not_specialize=["row_count"])
def apply_gate(
    x: tl.tensor, out: tl.tensor, row_count: tl.tensor, x_stride: tl.tensor,
    WIDTH: tl.constexpr, ACTIVATION: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """Compute `activate(gate) * up` from a gated layer's interleaved outputs. Grid: (row tiles, column tiles)."""
    wait_for_predecessor(CHAINED)
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    mask = (row < row_count) & (column < WIDTH)
    pointers = x + row * x_stride + (column // GATE_RUN * (2 * GATE_RUN) + column % GATE_RUN)
    gate, up = tl.load(pointers, mask=mask).to(tl.float32), tl.load(pointers + GATE_RUN, mask=mask).to(tl.float32)
    tl.store(out + row * WIDTH + column, activate(gate, ACTIVATION) * up, mask=mask)


@triton.jit
def embed_tokens(
    tokens: tl.tensor, sampled: tl.tensor, table: tl.tensor, out: tl.tensor, factor: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: (rows). A negative token `t` stands for `sampled[~t]`, which the previous step left on the device."""
    wait_for_predecessor(CHAINED)
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    token = tl.load(tokens + row)
    if token < 0:
        token = tl.maximum(tl.load(sampled - 1 - token), 0)  # -1 marks a row that was not finite
    values = tl.load(table + token.to(tl.int64) * WIDTH + column, mask=column < WIDTH).to(tl.float32)
    tl.store(out + row * WIDTH + column, values * factor, mask=column < WIDTH)
