"""Causal attention over a paged cache, and an encoder's attention within segments."""

from itertools import pairwise

import torch

from lowbit.backends.torch.cache import PagedCache
from lowbit.backends.torch.functions import apply_rope
from lowbit.backends.torch.linear import LinearLayer
from lowbit.backends.torch.step import DecoderStep, EncoderStep
from lowbit.graph.ops import EncoderAttention
from lowbit.graph.specs import AttentionSpec, LatentAttentionSpec, Rope

_TILE_SCORES = 1 << 22  # queries run in tiles of about this many scores, whatever the prompt's length


def split_heads(x: torch.Tensor, head_dim: int) -> torch.Tensor:
    return torch.unflatten(x, 1, (-1, head_dim))


def rotate_heads(step: DecoderStep, x: torch.Tensor, rope: Rope | None) -> torch.Tensor:
    """Apply `rope`, if there is one, to `x` [T, heads, head_dim] at the step's positions."""
    return x if rope is None else apply_rope(x, step.get_rotation(rope), interleaved=rope.interleaved)


def write_kv_cache(
    spec: AttentionSpec, cache: PagedCache, step: DecoderStep, key: torch.Tensor, value: torch.Tensor
) -> PagedCache:
    keys = rotate_heads(step, split_heads(key, spec.head_dim), spec.rope)
    cache.write_entries(step, keys, split_heads(value, spec.head_dim))
    return cache


def compute_attention(spec: AttentionSpec, step: DecoderStep, query: torch.Tensor, cache: PagedCache) -> torch.Tensor:
    queries = rotate_heads(step, split_heads(query, spec.head_dim), spec.rope)
    return _attend_cache(step, queries * spec.scale, cache).flatten(1)


def compute_latent_attention(
    spec: LatentAttentionSpec,
    to_latent: LinearLayer,
    to_values: LinearLayer,
    cache: PagedCache,
    step: DecoderStep,
    query: torch.Tensor,
    latent: torch.Tensor,
    rope_key: torch.Tensor,
) -> torch.Tensor:
    """With the maps of `spec.absorb`, all heads share one entry. All of it is the key, and its latent is the value."""
    cache.write_entries(step, rotate_heads(step, rope_key[:, None], spec.rope), latent[:, None])
    nope_queries, rope_queries = split_heads(query, spec.nope_dim + spec.rope_dim).tensor_split([spec.nope_dim], -1)
    queries = torch.cat([rotate_heads(step, rope_queries, spec.rope), _project_heads(to_latent, nope_queries)], -1)
    return _project_heads(to_values, _attend_cache(step, queries * spec.scale, cache)).flatten(1)


def _project_heads(layer: LinearLayer, x: torch.Tensor) -> torch.Tensor:
    """Multiply each head of `x` [T, H, inputs] by its own run of the outputs of a float32 `layer`."""
    num_heads = x.shape[1]
    y = torch.einsum("thi,hoi->tho", x, torch.unflatten(layer.codes, 0, (num_heads, -1)))
    return y if layer.bias is None else y + torch.unflatten(layer.bias, 0, (num_heads, -1))


def _attend_cache(step: DecoderStep, queries: torch.Tensor, cache: PagedCache) -> torch.Tensor:
    """Return [T, H, value_size] for scaled `queries` [T, H, size], whose keys are each entry's first `size` values."""
    spec = cache.spec
    output = queries.new_empty(*queries.shape[:2], spec.value_size)
    for span in step.spans:
        entries = cache.read_entries(step.get_visible_slots(span, spec.group, spec.sliding_window)).transpose(0, 1)
        num_entries = entries.shape[1]
        window = spec.sliding_window or num_entries
        entry_offset = num_entries - span.rows.stop  # from a row to its token's entry
        tile_rows = max(1, _TILE_SCORES // (queries.shape[1] * num_entries))
        for start in range(span.rows.start, span.rows.stop, tile_rows):
            stop = min(start + tile_rows, span.rows.stop)
            visible = entries[:, max(0, start + entry_offset - window + 1) : stop + entry_offset]
            output[start:stop] = _attend_tile(queries[start:stop], visible, spec.value_size, window)
    return output


def _attend_tile(queries: torch.Tensor, entries: torch.Tensor, value_size: int, window: int) -> torch.Tensor:
    """The `queries` [Q, H, size] belong to the last Q of `entries` [KV heads, N, entry size]."""
    num_queries, _, key_size = queries.shape
    num_kv_heads, num_entries, _ = entries.shape
    grouped_queries = torch.unflatten(queries, 1, (num_kv_heads, -1))
    scores = torch.einsum("qhgd,hnd->hgqn", grouped_queries, entries[..., :key_size])
    positions = torch.arange(num_entries, device=queries.device)
    distance = positions[-num_queries:, None] - positions
    scores.masked_fill_((distance < 0) | (distance >= window), -torch.inf)
    return torch.einsum("hgqn,hnd->qhgd", scores.softmax(dim=-1), entries[..., -value_size:]).flatten(1, 2)


def prepare_encoder_heads(
    op: EncoderAttention, step: EncoderStep, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return all three as [N, heads, head_dim], with the segments' rope applied to the queries and keys."""
    queries, keys, values = (torch.unflatten(x, 1, (op.num_heads, -1)) for x in (query, key, value))
    if (rotation := step.get_rotation(op.segments)) is not None:
        queries, keys = apply_rope(queries, rotation), apply_rope(keys, rotation)
    return queries, keys, values


def compute_encoder_attention(
    op: EncoderAttention, step: EncoderStep, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
) -> torch.Tensor:
    queries, keys, values = prepare_encoder_heads(op, step, query, key, value)
    queries, keys, values = (x.transpose(0, 1).contiguous() for x in (queries * op.scale, keys, values))
    output = torch.empty_like(queries)
    for start, stop in pairwise(step.batch.segments[op.segments].starts.tolist()):
        tile_rows = max(1, _TILE_SCORES // (op.num_heads * (stop - start)))
        for tile_start in range(start, stop, tile_rows):
            rows = slice(tile_start, min(tile_start + tile_rows, stop))
            scores = queries[:, rows] @ keys[:, start:stop].mT
            output[:, rows] = scores.softmax(dim=-1) @ values[:, start:stop]
    return output.transpose(0, 1).flatten(1)
