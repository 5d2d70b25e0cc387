"""Rotary positions, and the cache write that follows them.

A cache entry is `KEY` rotated values and then `VALUE` values. A paged cache is found through its `address`, so that
graphs can be captured before it is allocated.
"""

import triton
import triton.language as tl

from lowbit.backends.cuda.kernels.chaining import wait_for_predecessor
from lowbit.backends.cuda.kernels.rows import sum_terms


@triton.jit
def locate_cache(entries: tl.tensor, address: tl.tensor) -> tl.tensor:
    """Return the pointer that `address` holds, with the type of `entries`, or else `entries`."""
    if address is not None:
        entries = tl.multiple_of(tl.load(address).to(entries.dtype), 16)
    return entries


@triton.jit(do_not_specialize=["row_count"])
def compute_rotations(
    positions: tl.tensor, axes: tl.tensor, frequencies: tl.tensor, out: tl.tensor, row_count: tl.tensor,
    amplitude: tl.tensor, HALF: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """Write each row's cosines and then its sines. With `axes`, `positions` is [axes, rows]."""
    wait_for_predecessor(CHAINED)
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    index = tl.arange(0, BLOCK)[None, :]
    mask = (row < row_count) & (index < HALF)
    axis = index * 0 if axes is None else tl.load(axes + index, mask=index < HALF, other=0)
    position = tl.load(positions + axis * row_count + row, mask=mask, other=0).to(tl.float32)
    angle = position * tl.load(frequencies + index, mask=index < HALF, other=0)
    tl.store(out + row * 2 * HALF + index, tl.cos(angle) * amplitude, mask=mask)
    tl.store(out + (row * 2 + 1) * HALF + index, tl.sin(angle) * amplitude, mask=mask)


@triton.jit
def _rotate(
    source: tl.tensor, target: tl.tensor, is_live: tl.tensor, rotation: tl.tensor, nan_marker: tl.tensor,
    term_stride: tl.tensor, TERMS: tl.constexpr, KEY: tl.constexpr, INTERLEAVED: tl.constexpr,
) -> None:  # fmt: skip
    HALF: tl.constexpr = KEY // 2
    if rotation is None:
        index = tl.arange(0, triton.next_power_of_2(KEY))[None, :]
        mask = is_live & (index < KEY)
        tl.store(target + index, sum_terms(source + index, mask, term_stride, TERMS) + nan_marker, mask=mask)
    else:
        index = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
        mask = is_live & (index < HALF)
        first = 2 * index if INTERLEAVED else index
        second = first + (1 if INTERLEAVED else HALF)
        real = sum_terms(source + first, mask, term_stride, TERMS)
        imaginary = sum_terms(source + second, mask, term_stride, TERMS)
        cos, sin = tl.load(rotation + index, mask=mask), tl.load(rotation + HALF + index, mask=mask)
        tl.store(target + first, real * cos - imaginary * sin + nan_marker, mask=mask)
        tl.store(target + second, real * sin + imaginary * cos, mask=mask)


@triton.jit(do_not_specialize=["row_count"])
def rotate_and_cache(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, rotation: tl.tensor, slots: tl.tensor, rotated: tl.tensor,
    entries: tl.tensor, address: tl.tensor, row_count: tl.tensor, q_head_stride: tl.tensor, q_stride: tl.tensor,
    q_term_stride: tl.tensor, k_stride: tl.tensor, k_term_stride: tl.tensor, v_stride: tl.tensor,
    v_term_stride: tl.tensor,
    Q_TERMS: tl.constexpr, K_TERMS: tl.constexpr, V_TERMS: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    KEY: tl.constexpr, VALUE: tl.constexpr, INTERLEAVED: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: (tiles of all rows' KV heads, and then of their query heads). A row whose slot is -1 is padding."""
    kv_tiles = tl.cdiv(row_count * KV_HEADS, BLOCK)
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    if tl.program_id(0) < kv_tiles:
        row, head = index // KV_HEADS, index % KV_HEADS
        slot = row if slots is None else tl.load(slots + row, mask=row < row_count).to(tl.int64)
        is_live = (row < row_count) & (slot >= 0)
        entry = locate_cache(entries, address) + (slot * KV_HEADS + head) * (KEY + VALUE)
        wait_for_predecessor(CHAINED)
        column = tl.arange(0, triton.next_power_of_2(VALUE))[None, :]
        mask = is_live & (column < VALUE)
        value = sum_terms(v + row * v_stride + head * VALUE + column, mask, v_term_stride, V_TERMS)
        nan_marker = tl.sum(value * 0.0, 1)[:, None]  # moved into the key, for the reason in `PagedCache.write`
        key_angles = None if rotation is None else rotation + row * KEY
        key = k + row * k_stride + head * KEY
        _rotate(key, entry, is_live, key_angles, nan_marker, k_term_stride, K_TERMS, KEY, INTERLEAVED)
        tl.store(entry + KEY + column, tl.where(nan_marker == 0, value, 0.0), mask=mask)
    else:
        wait_for_predecessor(CHAINED)
        index -= kv_tiles * BLOCK
        row = index // HEADS
        query = q + row * q_stride + index % HEADS * q_head_stride
        angles = None if rotation is None else rotation + row * KEY
        _rotate(query, rotated + index * KEY, row < row_count, angles, 0.0, q_term_stride, Q_TERMS, KEY, INTERLEAVED)
