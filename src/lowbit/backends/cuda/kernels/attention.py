"""Attention with an online softmax (Dao 2023, "FlashAttention-2"), over the work items of `attention_plan`.

An entry is `KEY` values of the key, then `EXTRA` more, then `VALUE` values. In absorbed MLA the value is the latent,
which is also the rest of the key. A sequence's queries of one KV head are numbered by token and then by head, so that
they share each load.
"""

import triton
import triton.language as tl

from lowbit.backends.cuda.kernels.chaining import wait_for_predecessor
from lowbit.backends.cuda.kernels.rope import locate_cache
from lowbit.core.batch import BLOCK_TOKENS

PAGE = tl.constexpr(BLOCK_TOKENS)
ITEM_SIZE = tl.constexpr(8)
"""A list is a header of this size, which starts with the count of items, and then the items."""
MAX_SPLITS = tl.constexpr(64)


@triton.jit
def _load_rows(pointers: tl.tensor, is_live: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, max(triton.next_power_of_2(SIZE), 16))[None, :]
    return tl.load(pointers[:, None] + columns, mask=is_live[:, None] & (columns < SIZE), other=0)


@triton.jit(do_not_specialize=["cache_group"])
def attend(
    q: tl.tensor, q_extra: tl.tensor, entries: tl.tensor, address: tl.tensor, items: tl.tensor, tables: tl.tensor,
    out: tl.tensor, partials: tl.tensor, log_sums: tl.tensor, scale: tl.tensor, cache_group: tl.tensor,
    extra_stride: tl.tensor, extra_head_stride: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, KEY: tl.constexpr, EXTRA: tl.constexpr, VALUE: tl.constexpr,
    CACHE_GROUPS: tl.constexpr, CAUSAL: tl.constexpr, WINDOW: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """Programs take (item, KV head) pairs in turn. `scale` includes log2(e). Without `tables`, nothing is paged."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    ENTRY: tl.constexpr = KEY + EXTRA + VALUE
    BLOCK_VALUE: tl.constexpr = max(triton.next_power_of_2(VALUE), 16)
    cache = locate_cache(entries, address)
    for work in tl.range(tl.program_id(0), tl.load(items) * KV_HEADS, tl.num_programs(0), num_stages=1):
        item, kv_head = items + (work // KV_HEADS + 1) * ITEM_SIZE, work % KV_HEADS
        first_row, first_query, query_count = tl.load(item), tl.load(item + 1), tl.load(item + 2)
        partial_index, first_position = tl.load(item + 3), tl.load(item + 4)
        begin, end, table_start = tl.load(item + 5), tl.load(item + 6), tl.load(item + 7)
        queries = first_query + tl.arange(0, BLOCK_M)
        is_live = queries < query_count
        rows, heads = (first_row + queries // GROUP).to(tl.int64), kv_head * GROUP + queries % GROUP
        positions = first_position + queries // GROUP
        wait_for_predecessor(CHAINED)
        query = _load_rows(q + (rows * HEADS + heads) * KEY, is_live, KEY)
        if q_extra is not None:
            extra_query = _load_rows(q_extra + rows * extra_stride + heads * extra_head_stride, is_live, EXTRA or VALUE)
        visible_to_all = tl.minimum(first_position + first_query // GROUP + 1, end) if CAUSAL else end
        row_max = tl.full((BLOCK_M,), -1e30, tl.float32)  # finite, since a query may see nothing in a tile
        row_sum = tl.zeros((BLOCK_M,), tl.float32)
        mixed = tl.zeros((BLOCK_M, BLOCK_VALUE), tl.float32)
        tl.assume(begin < end)
        for offset in range(begin, end, BLOCK_N):
            tokens = offset + tl.arange(0, BLOCK_N)
            in_range = tokens < end
            if tables is None:
                slots = table_start + tokens
            else:
                blocks = tables + cache_group + (table_start + tokens // PAGE) * CACHE_GROUPS
                slots = tl.load(blocks, mask=in_range, other=0) * PAGE + tokens % PAGE
            entry = cache + kv_head * ENTRY + slots.to(tl.int64) * (KV_HEADS * ENTRY)
            scores = tl.dot(query, tl.trans(_load_rows(entry, in_range, KEY)))
            values = _load_rows(entry + KEY + EXTRA, in_range, VALUE)
            if q_extra is not None:
                extra_keys = _load_rows(entry + KEY, in_range, EXTRA) if EXTRA > 0 else values
                scores = tl.dot(extra_query, tl.trans(extra_keys), scores)
            needs_mask = offset + BLOCK_N > visible_to_all
            if WINDOW is not None:
                needs_mask |= offset + WINDOW <= first_position + (first_query + BLOCK_M) // GROUP
            if needs_mask:
                is_visible = in_range[None, :]
                if CAUSAL:
                    is_visible &= tokens[None, :] <= positions[:, None]
                if WINDOW is not None:
                    is_visible &= tokens[None, :] > positions[:, None] - WINDOW
                scores = tl.where(is_visible, scores, float("-inf"))
            new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
            weights, decay = tl.exp2(scores * scale - new_max[:, None]), tl.exp2(row_max - new_max)
            row_sum = row_sum * decay + tl.sum(weights, 1)
            mixed = tl.dot(weights.to(values.dtype), values, mixed * decay[:, None])
            row_max = new_max
        row_sum = tl.where(row_sum == 0, 1.0, row_sum)
        mixed *= (1 / row_sum)[:, None]
        columns = tl.arange(0, BLOCK_VALUE)[None, :]
        mask = is_live[:, None] & (columns < VALUE)
        if partial_index < 0:
            tl.store(out + (rows * HEADS + heads)[:, None] * VALUE + columns, mixed, mask=mask)
        else:
            indices = (partial_index * KV_HEADS + kv_head) * BLOCK_M + tl.arange(0, BLOCK_M)
            tl.store(partials + indices[:, None] * VALUE + columns, mixed, mask=mask)
            tl.store(log_sums + indices, row_max + tl.log2(row_sum), mask=is_live)
    wait_for_predecessor(CHAINED)


@triton.jit(do_not_specialize=["queries_per_item"])
def merge_splits(
    merges: tl.tensor, partials: tl.tensor, log_sums: tl.tensor, out: tl.tensor, queries_per_item: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, VALUE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """Combine the partial results of split contexts. Grid: (programs, tiles of the value)."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    splits, columns = tl.arange(0, MAX_SPLITS), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    for work in range(tl.program_id(0), tl.load(merges) * KV_HEADS * queries_per_item, tl.num_programs(0)):
        within, kv_head = work % queries_per_item, work // queries_per_item % KV_HEADS
        item = merges + (work // queries_per_item // KV_HEADS + 1) * ITEM_SIZE
        first_row, query, query_count = tl.load(item), tl.load(item + 1) + within, tl.load(item + 2)
        first_partial, split_count = tl.load(item + 3), tl.load(item + 4)
        wait_for_predecessor(CHAINED)
        if query < query_count:
            indices = ((first_partial + splits) * KV_HEADS + kv_head) * BLOCK_M + within
            logs = tl.load(log_sums + indices, mask=splits < split_count, other=float("-inf"))
            mask = (splits < split_count)[:, None] & (columns < VALUE)[None, :]
            values = tl.load(partials + indices[:, None] * VALUE + columns[None, :], mask=mask, other=0)
            weights = tl.exp2(logs - tl.max(logs))
            head = (first_row + query // GROUP).to(tl.int64) * HEADS + kv_head * GROUP + query % GROUP
            merged = tl.sum(values * weights[:, None], 0) / tl.sum(weights)
            tl.store(out + head * VALUE + columns, merged, mask=columns < VALUE)
    wait_for_predecessor(CHAINED)
