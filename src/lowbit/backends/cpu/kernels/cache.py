"""The paged cache, and the kernels that write it.

A token's key or value is a scale and codes: integers, or floats for the reference. Codes are always finite, so that
a weight of 0 cancels whatever a slot holds; a NaN is preserved in the scale. In a block, each KV head has:

- the scales of its keys, and those of its values, as float32 [token];
- keys as [dim / 2, token, 2], so that a vector sums the scores of 16 tokens;
- values as [token / 2, dim, 2], so that a vector sums 16 dimensions.

A latent cache stores only values, which also serve as keys.
"""

import math
from typing import NamedTuple

import numpy as np

from lowbit.backends.cpu.compiler.language import Constant, Float32, Pointer, compiled
from lowbit.backends.cpu.compiler.memory import load, store, store_first
from lowbit.backends.cpu.compiler.pointers import compare_and_swap, prefetch, view
from lowbit.backends.cpu.compiler.tiles import (
    LANES,
    fill_tile,
    fma,
    from_bits,
    lane_max,
    lane_sum,
    magnitude_bits,
    mask_lanes,
    maximum,
)
from lowbit.backends.cpu.kernels.pair_dot import store_alternate
from lowbit.backends.cpu.kernels.rows import Rows
from lowbit.backends.cpu.kernels.work_items import EXCLUSIVE, ITEM_WORDS
from lowbit.core.batch import BLOCK_TOKENS

INT16_QMAX = 32767.0
MIN_SCALE = np.float32(1e-30)
_TOKENS_AHEAD = 4
_MAX_NORM = np.float32(46_000)  # the product of two vectors of codes with this norm fits in an int32


class Cache(NamedTuple):
    """One layer's region of every block. Offsets and strides count codes."""

    data: Pointer
    block_stride: int
    head_stride: int
    num_kv_heads: int
    key_dim: int
    keys_offset: int
    values_offset: int
    padded_dim: int
    """`key_dim`, padded to a multiple of a tile's columns."""
    qmax: float
    """The largest code."""
    is_latent: Constant


class Sequences(NamedTuple):
    positions: Pointer
    last_positions: Pointer
    """The last position that each token attends to."""
    block_tables: Rows
    rotations: Rows
    is_interleaved: int
    items: Pointer
    group_size: int


class Heads(NamedTuple):
    """Queries or keys. A head has dimensions without rope, and then dimensions with rope. Either may be empty."""

    unrotated: Rows
    unrotated_stride: int
    rotated: Rows
    rotated_stride: int


@compiled
def prefetch_head(x: Rows, token: int, start: int, size: int) -> None:
    """Prefetch a head of a later token. The rows' stride defeats the hardware prefetcher."""
    for i in range(start, start + size, LANES):
        prefetch(x.data + ((token + _TOKENS_AHEAD) * x.stride + i))


@compiled
def read_head(heads: Heads, sequences: Sequences, token: int, head: int, out: Pointer) -> None:
    """Write a head to `out`, with rope applied. `out` needs capacity for two heads."""
    prefetch_head(heads.unrotated, token, head * heads.unrotated_stride, heads.unrotated.num_columns)
    prefetch_head(heads.rotated, token, head * heads.rotated_stride, heads.rotated.num_columns)
    unrotated = heads.unrotated.data + (token * heads.unrotated.stride + head * heads.unrotated_stride)
    for i in range(0, heads.unrotated.num_columns, LANES):
        store(out + i, load(unrotated + i))
    out += heads.unrotated.num_columns
    half = heads.rotated.num_columns // 2
    source = heads.rotated.data + (token * heads.rotated.stride + head * heads.rotated_stride)
    if sequences.is_interleaved:  # queries and keys are both reordered, which preserves their dot products
        deinterleaved = out + 2 * half
        for i in range(half):
            deinterleaved[i] = source[2 * i]
            deinterleaved[half + i] = source[2 * i + 1]
        source = deinterleaved
    rotation = sequences.rotations.data + token * sequences.rotations.stride
    for i in range(0, half, LANES):
        x = load(source + i)
        y = load(source + (half + i))
        cos = load(rotation + i)
        sin = load(rotation + (half + i))
        store_first(out + i, x * cos - y * sin, half - i)
        store_first(out + (half + i), fma(x, sin, y * cos), half - i)


@compiled
def quantize_vector(values: Pointer, count: int, qmax: Float32, codes: Pointer) -> Float32:
    """Write `values / scale` to `codes`, padded with zeros to full vectors, and return the scale."""
    max_bits = fill_tile(0, 1, 1)
    squares = fill_tile(0.0, 1, 1)
    for i in range(0, count, LANES):
        vector = mask_lanes(load(values + i), 0, count - i, 0.0)
        max_bits = maximum(max_bits, magnitude_bits(vector))
        squares = fma(vector, vector, squares)
    norm = np.float32(math.sqrt(lane_sum(squares)))
    scale = max(from_bits(lane_max(max_bits)) / qmax, norm / _MAX_NORM, MIN_SCALE)
    num_valid = count if math.isfinite(norm) else 0
    for i in range(0, count, LANES):
        store(codes + i, mask_lanes(load(values + i) * (np.float32(1) / scale), 0, num_valid - i, 0.0))
    return scale if num_valid else np.float32(np.nan)


@compiled
def write_item(
    scratch: Pointer, cache: Cache, sequences: Sequences, item: Pointer, head: int, keys: Heads, values: Rows
) -> None:
    """Cache one KV head of the tokens whose first query is in `item`."""
    key = view(scratch, "float32")
    codes = view(key + (2 * cache.key_dim + LANES), cache.data)
    table = sequences.block_tables.data + item[0] * sequences.block_tables.stride
    first_token = (item[1] + sequences.group_size - 1) // sequences.group_size
    last_token = (item[1] + item[2] - 1) // sequences.group_size
    for token in range(first_token, last_token + 1):
        block, slot = divmod(sequences.positions[token], BLOCK_TOKENS)
        base = cache.data + (table[block] * cache.block_stride + head * cache.head_stride)
        scales = view(base, "float32") + slot
        size = cache.key_dim
        if slot == 0:
            for line in range(0, cache.head_stride, 2 * LANES):
                prefetch(base + line)
        read_head(keys, sequences, token, head, key)
        scales[0] = scales[BLOCK_TOKENS] = quantize_vector(key, size, cache.qmax, codes)
        if not cache.is_latent:
            column = base + (cache.keys_offset + 2 * slot)
            for i in range(0, size, 2):
                column[i * BLOCK_TOKENS] = codes[i]
                column[i * BLOCK_TOKENS + 1] = codes[i + 1]
            prefetch_head(values, token, head * size, size)
            value = values.data + (token * values.stride + head * size)
            scales[BLOCK_TOKENS] = quantize_vector(value, size, cache.qmax, codes)
        row = base + (cache.values_offset + (slot & -2) * cache.padded_dim + (slot & 1))
        for i in range(0, size, LANES):
            store_alternate(row + 2 * i, load(codes + i))


@compiled
def write_cache(first: int, last: int, scratch: Pointer, cache: Cache, sequences: Sequences, k: Heads, v: Rows) -> None:
    """Cache one KV head of an item in each task. `attend` caches the `EXCLUSIVE` items itself."""
    for task in range(first, last):
        item = sequences.items + task // cache.num_kv_heads * ITEM_WORDS
        if EXCLUSIVE < item[3] <= 0:
            write_item(scratch, cache, sequences, item, task % cache.num_kv_heads, k, v)


@compiled
def commit_blocks(
    first: int, last: int, _: Pointer, blocks: Rows, tables: Rows, starts: Pointer, positions: Pointer, pages: int
) -> None:
    """Touch one of the `pages` of a block in each task, if the task's token is the block's first.

    A page fault can take milliseconds on a virtual machine. Here threads take one each, where later all would wait.
    """
    sequence = 0
    for task in range(first, last):
        token, page = divmod(task, pages)
        if positions[token] % BLOCK_TOKENS == 0:
            while starts[sequence + 1] <= token:
                sequence += 1
            block = tables.data[sequence * tables.stride + positions[token] // BLOCK_TOKENS]
            word = blocks.data + (block * blocks.stride + (page + 1) * blocks.num_columns // pages - 1)
            compare_and_swap(word, 0, 0)  # a write that changes nothing
