"""The partition of attention into work items. A task is one KV head of an item.

The `group_size` heads that share a KV head have the query indices `token * group_size + index`. An item is four int32:
a sequence, a first query, a count of queries, and the index of the one chunk of the context that it covers. That index
may be `ALL_CHUNKS`, or `EXCLUSIVE` if the item also has all of its sequence's queries.
"""

from lowbit.backends.cpu.compiler.language import Pointer, compiled

ITEM_WORDS = 4
EXCLUSIVE = -2
ALL_CHUNKS = -1
ITEM_QUERIES = 64
CHUNK_TOKENS = 256
"""Tokens of context that have a separate softmax."""

# What `plan_items` counts: the items; the items again unless all are exclusive; the tokens if chunks are split.
ITEMS, ITEMS_TO_WRITE, SPLIT_TOKENS, NUM_COUNTS = range(4)


@compiled
def plan_items(
    _: int,
    __: int,
    ___: Pointer,
    starts: Pointer,
    positions: Pointer,
    num_sequences: Pointer,
    group_size: int,
    min_items: int,
    split_capacity: int,
    items: Pointer,
    counts: Pointer,
) -> None:
    """Write the items, in one task. If there would be fewer than `min_items`, split by chunks and then by queries.

    `split_capacity` is the count of partial results, of one token and one chunk, that fit.
    """
    num_tokens = starts[num_sequences[0]]
    num_unsplit_items = num_chunk_items = max_chunks = 0
    for sequence in range(num_sequences[0]):
        num_items = ((starts[sequence + 1] - starts[sequence]) * group_size - 1) // ITEM_QUERIES + 1
        num_chunks = positions[starts[sequence + 1] - 1] // CHUNK_TOKENS + 1
        num_unsplit_items += num_items
        num_chunk_items += num_items * num_chunks
        max_chunks = max(max_chunks, num_chunks)
    splits_context = num_unsplit_items < min_items and max_chunks > 1 and num_tokens * max_chunks <= split_capacity
    num_splits = (min_items - 1) // (num_chunk_items if splits_context else num_unsplit_items) + 1
    size = ITEM_QUERIES
    if num_splits > 1:
        size = max(1, min(num_tokens * group_size // num_sequences[0], ITEM_QUERIES) // num_splits)
    count = has_shared_items = 0
    for sequence in range(num_sequences[0]):
        start = starts[sequence] * group_size
        stop = starts[sequence + 1] * group_size
        for chunk in range(positions[starts[sequence + 1] - 1] // CHUNK_TOKENS + 1 if splits_context else 1):
            for query in range(start, stop, size):
                item = items + count * ITEM_WORDS
                item[0] = sequence
                item[1] = query
                item[2] = min(size, stop - query)
                item[3] = chunk if splits_context else EXCLUSIVE if stop - start <= size else ALL_CHUNKS
                count += 1
                has_shared_items |= item[3] != EXCLUSIVE
    counts[ITEMS] = count
    counts[ITEMS_TO_WRITE] = count * has_shared_items
    counts[SPLIT_TOKENS] = num_tokens * splits_context
