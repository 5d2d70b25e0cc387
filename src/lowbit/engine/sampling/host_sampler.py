"""Sampling a token from one row of logits, and computing log probabilities, without sorting the vocabulary."""

import math
import struct
from collections.abc import Callable, Iterator
from hashlib import blake2b
from itertools import count

import numpy as np

from lowbit.core.arrays import Array
from lowbit.engine.logprobs import Logprob, Logprobs
from lowbit.engine.sampling_params import SamplingParams

_SEGMENT_SIZE = 512  # A cumulative sum is slow, so it is taken over the totals of segments, and then within one.
_COUNTER = struct.Struct("<4Q")


def get_uniform(seed: int, sample_index: int, position: int, attempt: int = 0) -> float:
    """Return a number in [0, 1) that depends only on the arguments, and so not on batching or preemption."""
    digest = blake2b(_COUNTER.pack(seed % 2**64, sample_index, position, attempt), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53


def iter_uniforms(seed: int, sample_index: int, position: int) -> Iterator[float]:
    for attempt in count():
        yield get_uniform(seed, sample_index, position, attempt)


def sample_token(logits: Array, max_logit: float, params: SamplingParams, uniforms: Iterator[float]) -> int:
    """Apply temperature, min-p, top-k and top-p, in that order, and sample a token id."""
    temperature, top_p, max_tail_weight = params.temperature, params.top_p, 0.0
    min_logit = max_logit + temperature * math.log(params.min_p) if params.min_p else -math.inf
    if 0 < params.top_k < len(logits):
        candidates = _find_top_k(logits, params.top_k, min_logit)
    elif params.min_p:
        candidates = (logits >= min_logit).nonzero()[0]
    elif top_p < 1:
        # The excluded tokens weigh less than `max_tail_weight` in total, so none of them is in the nucleus.
        max_tail_weight = min(1 - top_p, 0.2)
        candidates = (logits >= max_logit + temperature * math.log(max_tail_weight / len(logits))).nonzero()[0]
    else:
        return _sample_index(_compute_weights(logits, max_logit, temperature), next(uniforms))[0]

    def is_in_nucleus(preceding_weight: float, total: float) -> bool:
        """Compute the weight of the excluded tokens only for a token at the boundary."""
        if top_p * total <= preceding_weight < top_p * (total + max_tail_weight):
            total = float(_compute_weights(logits, max_logit, temperature).sum())
        return preceding_weight < top_p * total

    weights = _compute_weights(logits.take(candidates), max_logit, temperature)
    return int(candidates[_sample_from_nucleus(weights, top_p, is_in_nucleus, uniforms)])


def compute_logprobs(logits: Array, token_id: int, num_top: int) -> Logprobs:
    """Return the log probabilities of `token_id` and of the `num_top` most likely tokens, where -1 is all."""
    max_logit = float(logits.max())
    log_total = max_logit + math.log(_compute_weights(logits, max_logit, 1.0).sum())
    token_logit = float(logits[token_id])
    entries = {token_id: Logprob(token_logit - log_total, int(np.count_nonzero(logits >= token_logit)))}
    num_top = len(logits) if num_top < 0 else min(num_top, len(logits))
    if num_top:
        top_ids = _find_top_k(logits, num_top)
        top_ids = top_ids[np.argsort(-logits[top_ids], kind="stable")[:num_top]]
        for rank, (top_id, logit) in enumerate(zip(top_ids.tolist(), logits[top_ids].tolist(), strict=True), 1):
            entries[top_id] = Logprob(logit - log_total, rank)
    return entries


def _find_top_k(values: Array, k: int, min_value: float = -math.inf) -> Array:
    """Return the ascending indices of the `k` largest values and their ties, but of none below `min_value`."""
    if k <= _SEGMENT_SIZE <= len(values):  # Any k values give a lower bound, far faster than a full selection.
        segments = values[: len(values) // _SEGMENT_SIZE * _SEGMENT_SIZE].reshape(-1, _SEGMENT_SIZE)
        min_value = max(min_value, _find_kth_largest(segments.max(axis=0), k))
    indices = np.flatnonzero(values >= min_value)
    if len(indices) <= k:
        return indices
    return indices[values[indices] >= _find_kth_largest(values[indices], k)]


def _find_kth_largest(values: Array, k: int) -> float:
    return float(np.partition(values, -k)[-k])


def _compute_weights(logits: Array, max_logit: float, temperature: float) -> Array:
    """Return unnormalized probabilities."""
    weights: Array = logits - max_logit
    if temperature != 1:
        weights *= 1 / temperature
    np.exp(weights, out=weights)
    return weights


def _sample_from_nucleus(
    weights: Array, top_p: float, is_in_nucleus: Callable[[float, float], bool], uniforms: Iterator[float]
) -> int:
    """Apply top-p by rejection sampling, which is exact. This overwrites `weights`.

    `is_in_nucleus` takes the weight of the tokens that precede a token (more likely, or tied with a lower index) and
    the total. The entire nucleus precedes a rejected token, so the next attempt samples only from those tokens.
    """
    index, total = _sample_index(weights, next(uniforms))
    while (weight := weights.item(index)) <= (1 - top_p) * total:
        precedes = weights > weight
        np.greater_equal(weights[:index], weight, out=precedes[:index])
        weights *= precedes
        if is_in_nucleus(float(np.add.reduce(weights)), total):
            break
        index, _ = _sample_index(weights, next(uniforms))
    return index


def _sample_index(weights: Array, uniform: float) -> tuple[int, float]:
    """Return an index, and the total of `weights`."""
    if len(weights) <= _SEGMENT_SIZE:
        totals = np.add.accumulate(weights, dtype=np.float64)
        return _invert_cdf(totals, uniform)[0], totals.item(-1)
    segment_weights = np.add.reduceat(weights, np.arange(0, len(weights), _SEGMENT_SIZE))
    totals = np.add.accumulate(segment_weights, dtype=np.float64)
    segment, fraction = _invert_cdf(totals, uniform)
    start = segment * _SEGMENT_SIZE
    offset, _ = _sample_index(weights[start : start + _SEGMENT_SIZE], fraction)
    return start + offset, totals.item(-1)


def _invert_cdf(totals: Array, fraction: float) -> tuple[int, float]:
    """Return the nonempty interval of a cumulative sum at `fraction` of its total, and the fraction within it."""
    total = totals.item(-1)
    target = min(fraction * total, math.nextafter(total, 0))
    index = int(totals.searchsorted(target, "right"))
    lower_bound = totals.item(index - 1) if index else 0.0
    return index, (target - lower_bound) / (totals.item(index) - lower_bound)
