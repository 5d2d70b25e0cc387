"""The division of columns, heads, experts and layers among ranks."""

import math
from itertools import pairwise

from lowbit.core.arrays import ceil_div
from lowbit.core.weight import WeightRef

type Spans = tuple[range, ...]
"""A range of indices for each rank. Ranks that share a KV head have the same range."""

_VECTOR_SIZE = 16


def partition_range(length: int, num_ranks: int, alignment: int = 1) -> Spans:
    """Divide `range(length)` evenly, at multiples of `alignment`. Some spans are empty if `length` is too small."""
    num_units = ceil_div(length, alignment)
    bounds = [min(ceil_div(num_units * rank, num_ranks) * alignment, length) for rank in range(num_ranks + 1)]
    return tuple(range(start, stop) for start, stop in pairwise(bounds))


def partition_outputs(num_outputs: int, num_ranks: int) -> Spans:
    """Divide a layer's outputs, at multiples of the kernels' vector size unless there are few."""
    has_many_outputs = num_outputs >= 4 * _VECTOR_SIZE * num_ranks
    return partition_range(num_outputs, num_ranks, _VECTOR_SIZE if has_many_outputs else 1)


def partition_inputs(weight: WeightRef, num_ranks: int) -> Spans | None:
    """Divide a layer's inputs. Return None if that would change its quantization, or leave a rank without any."""
    alignment = _get_input_alignment(weight)
    spans = partition_range(weight.columns, num_ranks, math.lcm(alignment, _VECTOR_SIZE))
    return spans if all(spans) else None


def partition_heads(num_heads: int, num_kv_heads: int, num_ranks: int) -> tuple[Spans, Spans]:
    """Return each rank's query heads and KV heads. With more ranks than KV heads, several ranks share one."""
    group_size = num_heads // num_kv_heads
    if num_ranks <= num_kv_heads:
        kv_spans = partition_range(num_kv_heads, num_ranks)
        return scale_spans(kv_spans, group_size), kv_spans
    query_heads: list[range] = []
    kv_heads: list[range] = []
    for kv_head, ranks in enumerate(partition_range(num_ranks, num_kv_heads)):
        query_heads += shift_spans(partition_range(group_size, len(ranks)), kv_head * group_size)
        kv_heads += [range(kv_head, kv_head + 1)] * len(ranks)
    return tuple(query_heads), tuple(kv_heads)


def can_slice_inputs(weight: WeightRef, spans: Spans) -> bool:
    """Return whether the layer's partial sums over `spans` use the same quantization as the full layer."""
    return all(spans) and are_aligned(spans, _get_input_alignment(weight))


def are_aligned(spans: Spans, alignment: int) -> bool:
    return all(span.start % alignment == 0 for span in spans)


def scale_spans(spans: Spans, factor: int) -> Spans:
    return tuple(range(span.start * factor, span.stop * factor) for span in spans)


def shift_spans(spans: Spans, offset: int) -> Spans:
    return tuple(range(span.start + offset, span.stop + offset) for span in spans)


def _get_input_alignment(weight: WeightRef) -> int:
    """Return the count of consecutive inputs that share a packed word, a weight scale or a dynamic input scale."""
    if weight.has_scattered_groups():
        return weight.columns
    scheme = weight.scheme
    codes_per_word = 32 // math.gcd(32, scheme.bits) if scheme.kind == "int" else 1
    input_group_size = 1
    if scheme.activations and not scheme.activations.static:
        input_group_size = scheme.activations.group_size or weight.columns
    return math.lcm(codes_per_word, scheme.group_size or 1, input_group_size)
