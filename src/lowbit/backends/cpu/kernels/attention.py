"""Attention over the paged cache, for both prefill and decode.

The context is divided into chunks at fixed positions. Each has a separate softmax, and they are merged in order. So a
query's result has the same bits in any batch, and on any threads.
"""

from typing import NamedTuple

import numpy as np

from lowbit.backends.cpu.compiler.language import Constant, Pointer, Tile, compiled
from lowbit.backends.cpu.compiler.memory import broadcast_rows, load, store, store_first
from lowbit.backends.cpu.compiler.pointers import prefetch, view
from lowbit.backends.cpu.compiler.tiles import (
    LANES,
    fill_tile,
    fma,
    lane_max,
    lane_sum,
    mask_lanes,
    maximum,
    multiply_unless_zero,
    softmax_exp2,
    to_float,
)
from lowbit.backends.cpu.kernels.cache import (
    INT16_QMAX,
    MIN_SCALE,
    Cache,
    Heads,
    Sequences,
    prefetch_head,
    quantize_vector,
    read_head,
    write_item,
)
from lowbit.backends.cpu.kernels.pair_dot import dot_pairs, make_zero_sums, transpose_pairs, view_as_operands
from lowbit.backends.cpu.kernels.rows import Rows
from lowbit.backends.cpu.kernels.work_items import CHUNK_TOKENS, EXCLUSIVE, ITEM_QUERIES, ITEM_WORDS
from lowbit.core.batch import BLOCK_TOKENS

TILE_COLUMNS = 2 * LANES
"""A tile's columns are a block's tokens, or as many dimensions of a value."""
HEADER_SIZE = LANES
"""The floats before a result's values. The first are its softmax's maximum score and sum."""

_MAX_SCORE, _SUM, _SCALE = range(3)
_BLOCKS = CHUNK_TOKENS // BLOCK_TOKENS
_SCORE_STRIDE = CHUNK_TOKENS + TILE_COLUMNS
_MIN_SCORE = np.finfo(np.float32).min  # where -inf would give NaN
_WEIGHT_SCALE = np.float32(1 / 32_000)  # weights that sum to 32,000 can multiply any codes within an int32


class _Workspace(NamedTuple):
    """The layout of a thread's scratch memory."""

    last_positions: Pointer
    query_scales: Pointer
    queries: Rows
    results: Rows
    # For the current tile:
    scores: Pointer
    weights: Pointer
    partials: Pointer
    """Each row's result for the current chunk only, with the stride of `results`."""
    # For the current chunk:
    offsets: Pointer
    """The offsets of its blocks in the cache, and then those of the blocks to prefetch."""
    scales: Pointer
    """The scales of its keys, and then those of its values."""
    keys: Pointer
    """The transposed keys of a latent cache."""


@compiled
def _multiply_pairs(
    sums: Tile, a: Rows, b: Pointer, b_stride: int, prefetch_address: Pointer, prefetches: bool
) -> Tile:
    """Add the products of `a.num_columns` pairs to `sums`. Only an item's first tile `prefetches`."""
    for i in range(a.num_columns):
        if prefetches:
            prefetch(prefetch_address + i * b_stride)
            prefetch(prefetch_address + (i * b_stride + TILE_COLUMNS))
        sums = dot_pairs(sums, b + i * b_stride, a.data + 2 * i, a.stride)
    return sums


@compiled
def _mask_scores(values: Pointer, first: int, last: int, start: int, stop: int, fill_value: float) -> None:
    """Set the values from `first` to `last` that are outside `start` to `stop` to `fill_value`."""
    for i in range(first, min(start, last), LANES):
        store(values + i, mask_lanes(load(values + i), start - i, LANES, fill_value))
    for i in range(max(first, stop & -LANES), last, LANES):
        store(values + i, mask_lanes(load(values + i), 0, stop - i, fill_value))


@compiled
def _compute_weights(
    workspace: _Workspace, last_positions: Pointer, count: int, first: int, last: int, chunk: int, window: int
) -> None:
    """Convert a tile's scores to weights for the values' codes. Each pass takes all rows, to pipeline them."""
    first &= -LANES
    for row in range(count):
        scores = workspace.scores + row * _SCORE_STRIDE
        stop = last_positions[row] + 1 - chunk
        _mask_scores(scores, first, last, stop - window, stop, -np.inf)
        maxima = fill_tile(_MIN_SCORE, 1, 1)
        for i in range(first, last, LANES):
            maxima = maximum(maxima, load(scores + i))
        header = mask_lanes(fill_tile(lane_max(maxima), 1, 1), 0, 1, 0.0)
        store(workspace.partials + row * workspace.results.stride, header)
    for row in range(count):
        scores = workspace.scores + row * _SCORE_STRIDE
        partial = workspace.partials + row * workspace.results.stride
        sums = fill_tile(0.0, 1, 1)
        totals = fill_tile(0.0, 1, 1)
        row_max = partial[_MAX_SCORE]
        for i in range(first, last, LANES):
            weights = softmax_exp2(load(scores + i) - row_max, workspace.weights)
            scaled = multiply_unless_zero(weights, load(workspace.scales + (CHUNK_TOKENS + i)))
            store(scores + i, scaled)
            sums = sums + weights
            totals = totals + scaled
        partial[_SUM] = lane_sum(sums)
        partial[_SCALE] = lane_sum(totals) * _WEIGHT_SCALE + MIN_SCALE
    for row in range(count):
        inverse = np.float32(1) / workspace.partials[row * workspace.results.stride + _SCALE]
        for i in range(row * _SCORE_STRIDE + first, row * _SCORE_STRIDE + last, LANES):
            store(workspace.weights + i, load(workspace.scores + i) * inverse)


@compiled
def _merge_result(result: Pointer, partial: Pointer, num_columns: int) -> None:
    max_score = max(result[_MAX_SCORE], partial[_MAX_SCORE])
    old = softmax_exp2(fill_tile(result[_MAX_SCORE] - max_score, 1, 1), result)
    new = softmax_exp2(fill_tile(partial[_MAX_SCORE] - max_score, 1, 1), result)
    for i in range(0, HEADER_SIZE + num_columns, LANES):
        store(result + i, fma(load(partial + i), new, load(result + i) * old))
    result[_MAX_SCORE] = max_score


@compiled
def _attend_tile(
    cache: Cache, workspace: _Workspace, query: int, num_remaining: int, chunk: int, window: int, rows: Constant
) -> int:
    """Add the chunk at position `chunk` to the results of up to `rows` queries. Return the count of queries."""
    count = min(num_remaining, rows)
    queries = workspace.queries
    results = workspace.results
    last_positions = workspace.last_positions + query
    first = max(last_positions[0] + 1 - window - chunk, 0)
    last = min(last_positions[count - 1] + 1 - chunk, CHUNK_TOKENS)
    if first >= last:
        return count
    blocks = range(first // BLOCK_TOKENS, (last - 1) // BLOCK_TOKENS + 1)
    for block in blocks:
        stored = cache.data + (workspace.offsets[block] + cache.keys_offset)
        keys = workspace.keys + block * cache.padded_dim * BLOCK_TOKENS if cache.is_latent else stored
        prefetch_address = cache.data + (workspace.offsets[_BLOCKS + block] + cache.keys_offset)
        q = Rows(queries.data + query * queries.stride, queries.stride, (cache.key_dim + 1) // 2)
        sums = _multiply_pairs(make_zero_sums(keys, rows), q, keys, 2 * BLOCK_TOKENS, prefetch_address, query == 0)
        key_scales = load(workspace.scales + block * BLOCK_TOKENS, 2)
        scores = to_float(sums) * key_scales * broadcast_rows(workspace.query_scales + query, rows, 1)
        store(workspace.scores + block * BLOCK_TOKENS, scores, _SCORE_STRIDE)
    _compute_weights(workspace, last_positions, count, first, last, chunk, window)
    for column in range(0, results.num_columns, TILE_COLUMNS):
        sums = make_zero_sums(cache.data, rows)
        for block in blocks:
            start = max(first & -2, block * BLOCK_TOKENS)
            stop = min(last + 1, (block + 1) * BLOCK_TOKENS)
            address = cache.data + (cache.values_offset + start % BLOCK_TOKENS * cache.padded_dim + 2 * column)
            values = address + workspace.offsets[block]
            prefetch_address = address + workspace.offsets[_BLOCKS + block]
            weights = Rows(workspace.weights + start, _SCORE_STRIDE, (stop - start) // 2)
            sums = _multiply_pairs(sums, weights, values, 2 * cache.padded_dim, prefetch_address, query == 0)
        outputs = to_float(sums) * broadcast_rows(workspace.partials + _SCALE, rows, results.stride)
        store(workspace.partials + (HEADER_SIZE + column), outputs, results.stride)
    for row in range(count):
        partial = workspace.partials + row * results.stride
        _merge_result(results.data + (query + row) * results.stride, partial, results.num_columns)
    return count


@compiled
def _locate_chunk(
    cache: Cache, workspace: _Workspace, table: Pointer, head: int, chunk: int, first: int, last: int
) -> None:
    """Find the chunk's blocks, and prefetch those of the next chunk, or else of the next head's first chunk."""
    first_block = first // CHUNK_TOKENS * _BLOCKS
    last_block = (last - 1) // BLOCK_TOKENS
    # Blocks before the window may have been freed.
    for i in range(max(first - chunk, 0) // BLOCK_TOKENS, min(_BLOCKS, last_block + 1 - chunk // BLOCK_TOKENS)):
        block = chunk // BLOCK_TOKENS + i
        workspace.offsets[i] = table[block] * cache.block_stride + head * cache.head_stride
        next_block, next_head = (
            (block + _BLOCKS, head) if block + _BLOCKS <= last_block else (first_block + i, head + 1)
        )
        workspace.offsets[_BLOCKS + i] = table[next_block] * cache.block_stride + next_head * cache.head_stride
        base = cache.data + workspace.offsets[i]
        store(workspace.scales + i * BLOCK_TOKENS, load(view(base, "float32"), 2, 2, BLOCK_TOKENS), CHUNK_TOKENS)
        for line in range(0, 2 * BLOCK_TOKENS, LANES):
            prefetch(view(cache.data + workspace.offsets[_BLOCKS + i], "float32") + line)
        if cache.is_latent:
            for token in range(0, BLOCK_TOKENS, LANES):
                for dim in range(0, cache.key_dim, LANES):
                    keys = workspace.keys + ((i * cache.padded_dim + dim) * BLOCK_TOKENS + 2 * token)
                    values = base + (cache.values_offset + token * cache.padded_dim + 2 * dim)
                    transpose_pairs(keys, 2 * BLOCK_TOKENS, values, 2 * cache.padded_dim)


@compiled
def _lay_out_workspace(scratch: Pointer, cache: Cache, value_dim: int) -> _Workspace:
    stride = HEADER_SIZE + cache.padded_dim  # it fits a key or a value, and is no power of two
    # `read_head` and `write_item` use the first `4 * stride` floats.
    floats = view(scratch, "float32") + 4 * stride
    last_positions = floats
    query_scales = floats + ITEM_QUERIES
    offsets = floats + 2 * ITEM_QUERIES
    scales = offsets + 4 * _BLOCKS
    scores = scales + 2 * CHUNK_TOKENS
    weights = scores + LANES * _SCORE_STRIDE
    partials = weights + LANES * _SCORE_STRIDE
    queries = partials + LANES * stride
    results = queries + ITEM_QUERIES * stride
    return _Workspace(
        view(last_positions, "int32"),
        query_scales,
        Rows(view_as_operands(queries, cache.data), stride, cache.key_dim),
        Rows(results, stride, value_dim),
        scores,
        view_as_operands(weights, cache.data),
        partials,
        view(offsets, "int64"),
        scales,
        view(results + ITEM_QUERIES * stride, cache.data),
    )


@compiled
def _clear_result(result: Pointer, num_columns: int) -> None:
    for i in range(0, HEADER_SIZE + num_columns, LANES):
        store(result + i, fill_tile(0.0, 1, 1))
    result[_MAX_SCORE] = _MIN_SCORE


@compiled
def _store_result(result: Pointer, out: Rows, token: int, head: int) -> None:
    prefetch_head(out, token, head * out.num_columns, out.num_columns)
    target = out.data + (token * out.stride + head * out.num_columns)
    for i in range(0, out.num_columns, LANES):
        store_first(target + i, load(result + (HEADER_SIZE + i)) * (np.float32(1) / result[_SUM]), out.num_columns - i)


@compiled
def attend(
    first: int,
    last: int,
    scratch: Pointer,
    cache: Cache,
    sequences: Sequences,
    k: Heads,
    v: Rows,
    writes_cache: int,
    q: Heads,
    scale: float,
    window: int,
    out: Rows,
    splits: Rows,
    num_tokens: Pointer,
    large_tile_rows: Constant,
    small_tile_rows: Constant,
) -> None:
    """Attend for one KV head of an item in each task. `out` has the columns of one head.

    Scores are in base 2, so `scale` includes 1 / ln 2. An item of one chunk writes its results to `splits`, as [chunk,
    token, head]. `k` and `v` are read only if `writes_cache`.
    """
    workspace = _lay_out_workspace(scratch, cache, out.num_columns)
    staged = view(scratch, "float32")
    for task in range(first, last):
        item = sequences.items + task // cache.num_kv_heads * ITEM_WORDS
        kv_head = task % cache.num_kv_heads
        table = sequences.block_tables.data + item[0] * sequences.block_tables.stride
        count = item[2]
        is_split = item[3] >= 0
        if writes_cache and item[3] == EXCLUSIVE:
            write_item(scratch, cache, sequences, item, kv_head, k, v)
        for query in range(count):
            token, member = divmod(item[1] + query, sequences.group_size)
            read_head(q, sequences, token, kv_head * sequences.group_size + member, staged)
            codes = workspace.queries.data + query * workspace.queries.stride
            workspace.query_scales[query] = (
                quantize_vector(staged, cache.key_dim, np.float32(INT16_QMAX), codes) * scale
            )
            workspace.last_positions[query] = sequences.last_positions[token]
            _clear_result(workspace.results.data + query * workspace.results.stride, out.num_columns)

        start = max(0, workspace.last_positions[0] + 1 - window)
        stop = workspace.last_positions[count - 1] + 1
        if is_split:
            start = max(start, item[3] * CHUNK_TOKENS)
            stop = min(stop, (item[3] + 1) * CHUNK_TOKENS)
        for chunk in range(start - start % CHUNK_TOKENS, stop, CHUNK_TOKENS):
            _locate_chunk(cache, workspace, table, kv_head, chunk, start, stop)
            query = 0
            while query < count:
                num_remaining = count - query
                if num_remaining > small_tile_rows:
                    query += _attend_tile(cache, workspace, query, num_remaining, chunk, window, large_tile_rows)
                elif num_remaining > 1:
                    query += _attend_tile(cache, workspace, query, num_remaining, chunk, window, small_tile_rows)
                else:
                    query += _attend_tile(cache, workspace, query, num_remaining, chunk, window, 1)

        for query in range(count):
            token, member = divmod(item[1] + query, sequences.group_size)
            head = kv_head * sequences.group_size + member
            result = workspace.results.data + query * workspace.results.stride
            if is_split:
                row = (item[3] * num_tokens[0] + token) * cache.num_kv_heads * sequences.group_size + head
                slot = splits.data + row * splits.stride
                for i in range(0, HEADER_SIZE + out.num_columns, LANES):
                    store(slot + i, load(result + i))
            else:
                _store_result(result, out, token, head)


@compiled
def merge_splits(
    first: int,
    last: int,
    scratch: Pointer,
    splits: Rows,
    num_tokens: Pointer,
    num_heads: int,
    last_positions: Pointer,
    out: Rows,
) -> None:
    """Merge the chunks' results for one head of a token in each task."""
    result = view(scratch, "float32")
    for task in range(first, last):
        token, head = divmod(task, num_heads)
        _clear_result(result, out.num_columns)
        for chunk in range(last_positions[token] // CHUNK_TOKENS + 1):
            _merge_result(
                result, splits.data + (chunk * num_tokens[0] * num_heads + task) * splits.stride, out.num_columns
            )
        _store_result(result, out, token, head)
