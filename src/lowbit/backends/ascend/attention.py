"""Attention on `torch_npu`'s operators. They take lengths as lists, which the host has already."""

from functools import cache
from typing import NamedTuple, override

import numpy as np
import torch
import torch_npu
from torch.nn import functional

from lowbit.backends.ascend.linear import ACTIVATION_DTYPE, MAX_AXIS_LENGTH
from lowbit.backends.torch.attention import prepare_encoder_heads, rotate_heads, split_heads
from lowbit.backends.torch.cache import PagedCache
from lowbit.backends.torch.linear import to_device
from lowbit.backends.torch.step import DecoderStep, EncoderStep, SequenceSpan
from lowbit.core.arrays import ceil_div, round_up
from lowbit.core.batch import BLOCK_TOKENS
from lowbit.graph.ops import EncoderAttention
from lowbit.graph.specs import AttentionSpec, PagedCacheSpec, Rope

_MASK_SIZE = 2048  # the operator takes a mask of this size for causal attention of any length
_CAUSAL_MODE, _BAND_MODE = 3, 4  # values of `sparse_mode`, both aligned at the last query and the last key
_MAX_DECODE_LENGTH = 262144
_MAX_SEGMENTS = 1024


def supports_attention(spec: AttentionSpec) -> bool:
    return (
        spec.head_dim % 16 == 0
        and spec.head_dim <= 512
        and spec.num_heads <= min(256, 64 * spec.num_kv_heads)
        and spec.query_size < MAX_AXIS_LENGTH
    )


def supports_rope(rope: Rope, head_dim: int) -> bool:
    """`npu_rotary_mul` rotates whole heads, by factors within [-1, 1]."""
    return 2 * len(rope.frequencies) == head_dim and rope.amplitude <= 1 and not rope.interleaved


def _split_rotation(step: DecoderStep, rope: Rope) -> list[torch.Tensor]:
    """Return the cosines and the sines, each [1, T, 1, head_dim]."""
    rotation = step.get_rotation(rope).to(ACTIVATION_DTYPE)
    return [half.repeat(1, 2)[None, :, None] for half in rotation.chunk(2, dim=-1)]


def _rotate_heads(step: DecoderStep, x: torch.Tensor, spec: AttentionSpec) -> torch.Tensor:
    """Return `x` as [T, heads, head_dim], with the rope of `spec` applied."""
    heads = split_heads(x, spec.head_dim)
    if spec.rope is None or not supports_rope(spec.rope, spec.head_dim):
        return rotate_heads(step, heads, spec.rope).to(ACTIVATION_DTYPE)
    rotated: torch.Tensor = torch_npu.npu_rotary_mul(heads[None], *step.memoize(_split_rotation, spec.rope))
    return rotated[0]


class OperatorCache(PagedCache):
    """[2, blocks, BLOCK_TOKENS, KV heads, head_dim]: keys and values are apart, since each must be contiguous."""

    def __init__(self, spec: PagedCacheSpec, device: torch.device) -> None:
        super().__init__(spec, ACTIVATION_DTYPE, device)
        self._zero = self.storage.new_zeros(1)

    @override
    def create_storage(self, num_blocks: int) -> torch.Tensor:
        # The operator loads whole blocks, and a weight of 0 would not cancel an uninitialized NaN.
        return self.storage.new_zeros(2, num_blocks, BLOCK_TOKENS, self.spec.num_kv_heads, self.spec.key_size)

    @override
    def write_entries(self, step: DecoderStep, keys: torch.Tensor, values: torch.Tensor) -> None:
        # As in `PagedCache`, a value that is not finite becomes a NaN in its key, here by adding 0 times the value.
        keys = torch.addcmul(keys, values, self._zero).to(ACTIVATION_DTYPE).contiguous()
        values = values.to(ACTIVATION_DTYPE).nan_to_num(0, 0, 0).contiguous()
        slots = step.slot_mapping[self.spec.group]
        torch_npu.npu_scatter_pa_kv_cache(keys, values, *self.storage, slots, cache_mode="Norm")

    @override
    def read_entries(self, slots: torch.Tensor) -> torch.Tensor:
        return torch.cat(self.gather_slots(slots), dim=-1).float()

    def gather_slots(self, slots: torch.Tensor) -> list[torch.Tensor]:
        """Return the keys and the values in `slots`, each [len(slots), KV heads, head_dim]."""
        return [blocks.flatten(0, 1).index_select(0, slots) for blocks in self.storage]


def write_kv_cache(
    spec: AttentionSpec, cache: OperatorCache, step: DecoderStep, key: torch.Tensor, value: torch.Tensor
) -> OperatorCache:
    cache.write_entries(step, _rotate_heads(step, key, spec), split_heads(value, spec.head_dim))
    return cache


class _PagedCall(NamedTuple):
    """The sequences that one call serves from the cache in place. Each has one new token."""

    rows: torch.Tensor
    block_tables: torch.Tensor
    """Each starts at the first block that its sequence's window reaches."""
    lengths: list[int]
    """Counted from the start of that block."""
    mask: torch.Tensor | None
    """True for the tokens of that block that are before the window."""


def _plan_calls(
    step: DecoderStep, group: int, sliding_window: int | None, max_blocks: int
) -> tuple[_PagedCall | None, list[SequenceSpan]]:
    """Return the step's paged call, and the sequences that it cannot serve."""
    gathered_spans = []
    rows, tables, lengths, masked_counts = [], [], [], []
    for span in step.spans:
        window_start = 0 if sliding_window is None else max(span.length - sliding_window, 0)
        first_block, num_masked = divmod(window_start, BLOCK_TOKENS)
        length = span.length - first_block * BLOCK_TOKENS
        num_blocks = ceil_div(length, BLOCK_TOKENS)
        # The operator counts a shared block once for each sequence, and allows no more blocks than the cache has.
        if span.rows.stop - span.rows.start > 1 or length > _MAX_DECODE_LENGTH or num_blocks > max_blocks:
            gathered_spans.append(span)
            continue
        max_blocks -= num_blocks
        rows.append(span.rows.start)
        tables.append(step.batch.block_tables[group, span.sequence_index, first_block : first_block + num_blocks])
        lengths.append(length)
        masked_counts.append(num_masked)
    if not rows:
        return None, gathered_spans
    block_tables = np.zeros((len(rows), max(map(len, tables))), np.int32)
    for padded, table in zip(block_tables, tables, strict=True):
        padded[: len(table)] = table
    mask = None
    if any(masked_counts):
        offsets = np.arange(block_tables.shape[1] * BLOCK_TOKENS)
        mask = to_device(offsets < np.array(masked_counts)[:, None], step.device)
    call = _PagedCall(to_device(np.array(rows), step.device), to_device(block_tables, step.device), lengths, mask)
    return call, gathered_spans


def compute_attention(
    spec: AttentionSpec, step: DecoderStep, query: torch.Tensor, cache: OperatorCache
) -> torch.Tensor:
    queries = _rotate_heads(step, query, spec).flatten(1).contiguous()
    key_blocks = cache.storage[0]
    max_blocks = len(key_blocks) if key_blocks.numel() < 2**31 else 0  # a paged call indexes the cache with int32
    call, gathered_spans = step.memoize(_plan_calls, cache.spec.group, spec.sliding_window, max_blocks)
    if call and not gathered_spans:
        return _attend_paged(spec, queries, cache, call)
    output = torch.empty_like(queries)
    if call:
        output.index_copy_(0, call.rows, _attend_paged(spec, queries.index_select(0, call.rows), cache, call))
    for span in gathered_spans:
        slots = step.get_visible_slots(span, cache.spec.group, spec.sliding_window)
        output[span.rows] = _attend_gathered(spec, queries[span.rows], cache, slots)
    return output


def _attend_paged(spec: AttentionSpec, queries: torch.Tensor, cache: OperatorCache, call: _PagedCall) -> torch.Tensor:
    keys, values = cache.storage.flatten(3)
    return _call_operator(
        spec,
        queries[:, None],
        keys,
        values,
        block_size=BLOCK_TOKENS,
        block_table=call.block_tables,
        actual_seq_lengths_kv=call.lengths,
        atten_mask=call.mask,
    )[:, 0]


def _attend_gathered(
    spec: AttentionSpec, queries: torch.Tensor, cache: OperatorCache, slots: torch.Tensor
) -> torch.Tensor:
    """Attend to a copy of `slots`. With several queries, the operator pages only in blocks of 128 tokens or more."""
    num_queries = len(queries)
    if num_queries == 1 and len(slots) > _MAX_DECODE_LENGTH:  # only the kernel for several queries has no such limit
        queries = queries.repeat(2, 1)
    keys, values = (x.flatten(1)[None] for x in cache.gather_slots(slots))
    masking: dict[str, object] = {}
    if len(queries) > 1:
        masking = {"atten_mask": _get_causal_mask(queries.device), "sparse_mode": _CAUSAL_MODE}
        if spec.sliding_window is not None and len(slots) > spec.sliding_window:
            masking |= {"sparse_mode": _BAND_MODE, "pre_tokens": spec.sliding_window - 1, "next_tokens": 0}
    return _call_operator(spec, queries[None], keys, values, **masking)[0, -num_queries:]


def _call_operator(spec: AttentionSpec, *tensors: torch.Tensor, **options: object) -> torch.Tensor:
    output: torch.Tensor = torch_npu.npu_fused_infer_attention_score(
        *tensors,
        input_layout="BSH",
        num_heads=spec.num_heads,
        num_key_value_heads=spec.num_kv_heads,
        scale=spec.scale,
        **options,
    )[0]
    return output


@cache
def _get_causal_mask(device: torch.device) -> torch.Tensor:
    """True hides a key."""
    return torch.ones(_MASK_SIZE, _MASK_SIZE, dtype=torch.bool).triu(1).to(device)


def compute_encoder_attention(
    op: EncoderAttention, step: EncoderStep, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
) -> torch.Tensor:
    """Heads are padded with zeros to a multiple of 64, such as 80 to 128. After rope, that changes no score."""
    head_dim = op.size // op.num_heads
    padding = 0, round_up(head_dim, 64) - head_dim
    heads = prepare_encoder_heads(op, step, query, key, value)
    padded = [functional.pad(x.to(ACTIVATION_DTYPE), padding).contiguous() for x in heads]
    output = query.new_empty(len(query), op.num_heads, head_dim)
    segment_starts = step.batch.segments[op.segments].starts
    for first_segment in range(0, len(segment_starts) - 1, _MAX_SEGMENTS):
        starts = segment_starts[first_segment : first_segment + _MAX_SEGMENTS + 1]
        rows = slice(int(starts[0]), int(starts[-1]))
        ends = (starts[1:] - starts[0]).tolist()
        y, *_ = torch_npu.npu_fusion_attention(
            *(x[rows] for x in padded), op.num_heads, "TND", scale=op.scale, actual_seq_qlen=ends, actual_seq_kvlen=ends
        )
        output[rows] = y[..., :head_dim]
    return output.flatten(1)
