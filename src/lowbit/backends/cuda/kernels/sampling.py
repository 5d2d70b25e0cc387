"""Sampling with no sort: each filter is a threshold on the logits, which bisection finds."""

import triton
import triton.language as tl

from lowbit.backends.cuda.kernels.chaining import wait_for_predecessor

_SMALLEST_WEIGHT = tl.constexpr(1e-30)  # of the likeliest token's; no uniform number selects a token below it


@triton.jit
def _load_chunk(row: tl.tuple, chunk: tl.tensor, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """`row` is a pointer to the logits, and the count of those that may be chosen."""
    tokens = chunk * BLOCK + tl.arange(0, BLOCK)
    return tl.where(tokens < row[1], tl.load(row[0] + tokens, mask=tokens < VOCABULARY), float("-inf"))


@triton.jit(do_not_specialize=["num_token_ids"])
def summarize_chunks(
    logits: tl.tensor, summaries: tl.tensor, num_token_ids: tl.tensor,
    VOCABULARY: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: (rows, chunks). Write the maximum, its index in the chunk, and the minimum (-inf if not finite)."""
    wait_for_predecessor(CHAINED)
    row, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    values = _load_chunk((logits + row * VOCABULARY, num_token_ids), chunk, VOCABULARY, BLOCK)
    largest, index = tl.max(values, 0, return_indices=True)
    values = tl.where(tl.abs(values) < float("inf"), values, float("-inf"))
    smallest = tl.min(tl.where(chunk * BLOCK + tl.arange(0, BLOCK) < num_token_ids, values, float("inf")))
    summary = summaries + (row * tl.num_programs(1) + chunk) * 3
    tl.store(summary, largest)
    tl.store(summary + 1, index.to(tl.float32))
    tl.store(summary + 2, smallest)


@triton.jit
def _weigh(values: tl.tensor, threshold: tl.tensor, largest: tl.tensor, inverse_temperature: tl.tensor) -> tl.tensor:
    """Return unnormalized probabilities at the inverse temperature `inverse_temperature`, or 0 below `threshold`."""
    return tl.where(values >= threshold, tl.exp((values - largest) * inverse_temperature), 0.0)


@triton.jit
def _sum_chunks(
    row: tl.tuple, threshold: tl.tensor, largest: tl.tensor, inverse_temperature: tl.tensor,
    VOCABULARY: tl.constexpr, BLOCK: tl.constexpr, CHUNKS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Return each chunk's weight above `threshold`, and its count of logits that equal it."""
    totals, tie_counts = tl.zeros((CHUNKS,), tl.float64), tl.zeros((CHUNKS,), tl.int32)
    for chunk in tl.range(tl.cdiv(VOCABULARY, BLOCK), num_stages=3):
        values = _load_chunk(row, chunk, VOCABULARY, BLOCK)
        total = tl.sum(tl.where(values == threshold, 0.0, _weigh(values, threshold, largest, inverse_temperature)))
        is_current = tl.arange(0, CHUNKS) == chunk
        totals = tl.where(is_current, total.to(tl.float64), totals)
        tie_counts = tl.where(is_current, tl.sum((values == threshold).to(tl.int32)), tie_counts)
    return totals, tie_counts


@triton.jit
def _find_threshold(
    row: tl.tuple, low: tl.tensor, largest: tl.tensor, inverse_temperature: tl.tensor, required: tl.tensor,
    VOCABULARY: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return the largest logit from `low` on with a weight of `required` at or above it.

    An `inverse_temperature` of 0 gives each logit a weight of 1.
    """
    high = largest
    while low < high:
        middle = low + (high - low) * 0.5
        middle = tl.where(middle > low, tl.minimum(middle, high), high)
        weights = tl.zeros((BLOCK,), tl.float32)
        above, below = tl.full((BLOCK,), float("inf"), tl.float32), tl.full((BLOCK,), float("-inf"), tl.float32)
        for chunk in tl.range(tl.cdiv(VOCABULARY, BLOCK), num_stages=3):
            values = _load_chunk(row, chunk, VOCABULARY, BLOCK)
            weights += _weigh(values, middle, largest, inverse_temperature)
            above = tl.where(values >= middle, tl.minimum(above, values), above)
            below = tl.where(values >= middle, below, tl.maximum(below, values))
        if tl.sum(weights) >= required:
            low = tl.min(above)
        else:
            high = tl.max(below)
    return low


@triton.jit
def _invert_distribution(weights: tl.tensor, target: tl.tensor) -> tl.tensor:
    """Return the first index whose running sum exceeds `target`, or else the last one with any weight."""
    indices = tl.arange(0, weights.shape[0])
    last = tl.max(tl.where(weights > 0, indices, 0))
    return tl.min(tl.where((weights > 0) & (tl.cumsum(weights, 0) > target), indices, last))


@triton.jit
def _sample_row(
    row: tl.tuple, setting: tl.tensor, smallest: tl.tensor, largest: tl.tensor,
    VOCABULARY: tl.constexpr, BLOCK: tl.constexpr, CHUNKS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Apply min-p, then top-k with all its ties, then top-p with its earliest ties, and sample."""
    temperature = tl.clamp(tl.load(setting).to(tl.float32), 1e-5, 1e30)
    min_p, top_k, top_p = tl.load(setting + 1), tl.load(setting + 2), tl.load(setting + 3)
    inverse_temperature = 1 / temperature
    log_ratio = tl.log(tl.maximum(min_p.to(tl.float32), _SMALLEST_WEIGHT))
    threshold = tl.maximum(smallest, largest + temperature * log_ratio)
    if (top_k > 0) & (top_k < VOCABULARY):
        threshold = _find_threshold(row, threshold, largest, 0.0, top_k, VOCABULARY, BLOCK)
    totals, tie_counts = _sum_chunks(row, threshold, largest, inverse_temperature, VOCABULARY, BLOCK, CHUNKS)
    tie_weight = tl.exp((threshold - largest) * inverse_temperature).to(tl.float64)
    if top_p < 1:
        required = top_p * tl.sum(totals + tie_counts * tie_weight)
        threshold = _find_threshold(row, threshold, largest, inverse_temperature, required, VOCABULARY, BLOCK)
        totals, tie_counts = _sum_chunks(row, threshold, largest, inverse_temperature, VOCABULARY, BLOCK, CHUNKS)
        tie_weight = tl.exp((threshold - largest) * inverse_temperature).to(tl.float64)
        tie_limit = tl.minimum(tl.maximum(tl.ceil((required - tl.sum(totals)) / tie_weight), 1), VOCABULARY)
        earlier_ties = tl.cumsum(tie_counts, 0) - tie_counts
        tie_counts = tl.minimum(tl.maximum(tie_limit.to(tl.int32) - earlier_ties, 0), tie_counts)
    totals += tie_counts * tie_weight

    target = tl.load(setting + 4) * tl.sum(totals)
    chunks, chunk = tl.arange(0, CHUNKS), _invert_distribution(totals, target)
    values = _load_chunk(row, chunk, VOCABULARY, BLOCK)
    is_tie = values == threshold
    is_cut = is_tie & (tl.cumsum(is_tie.to(tl.int32), 0) > tl.sum(tl.where(chunks == chunk, tie_counts, 0)))
    weights = tl.where(is_cut, 0.0, _weigh(values, threshold, largest, inverse_temperature)).to(tl.float64)
    return chunk * BLOCK + _invert_distribution(weights, target - tl.sum(tl.where(chunks < chunk, totals, 0.0)))


@triton.jit(do_not_specialize=["num_token_ids"])
def choose_tokens(
    logits: tl.tensor, summaries: tl.tensor, settings: tl.tensor, tokens: tl.tensor, num_token_ids: tl.tensor,
    VOCABULARY: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: (rows). `settings` has each row's `RowSampling`, or is None for greedy. A non-finite row gives -1."""
    CHUNK_COUNT: tl.constexpr = (VOCABULARY + BLOCK - 1) // BLOCK
    CHUNKS: tl.constexpr = triton.next_power_of_2(CHUNK_COUNT)
    wait_for_predecessor(CHAINED)
    index, chunks = tl.program_id(0).to(tl.int64), tl.arange(0, CHUNKS)
    summary = summaries + index * CHUNK_COUNT * 3
    maxima = tl.load(summary + chunks * 3, mask=chunks < CHUNK_COUNT, other=float("-inf"))
    smallest = tl.min(tl.load(summary + chunks * 3 + 2, mask=chunks < CHUNK_COUNT, other=float("inf")))
    largest, best_chunk = tl.max(maxima, 0, return_indices=True)
    token = -1
    if smallest > float("-inf"):
        token = best_chunk * BLOCK + tl.load(summary + best_chunk * 3 + 1).to(tl.int32)
        if settings is not None:
            setting, row = settings + index * 5, (logits + index * VOCABULARY, num_token_ids)
            if tl.load(setting) > 0:
                token = _sample_row(row, setting, smallest, largest, VOCABULARY, BLOCK, CHUNKS)
    tl.store(tokens + index, token)
