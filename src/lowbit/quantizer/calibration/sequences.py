"""The operations that mix tokens, over concatenated complete samples and with no cache."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lowbit.backends.torch.attention import split_heads
from lowbit.backends.torch.functions import Function, apply_convolution, apply_rope
from lowbit.backends.torch.linear import to_device
from lowbit.core.arrays import Array
from lowbit.core.batch import Segments
from lowbit.graph.ops import Attention, EncoderAttention
from lowbit.graph.specs import LatentAttentionSpec, Rope


@dataclass(frozen=True)
class SampleBatch:
    """The T rows of all calibration samples. A tensor passed to a method may end after any sample."""

    starts: Sequence[int] = ()
    """For a decoder: each sample's first row, and then T."""
    positions: Array | None = None
    """For a decoder: [3, T]."""
    segments: Mapping[str, Segments] = field(default_factory=dict)
    """For an encoder."""

    def compute_attention(self, op: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        spec = op.spec
        rotate_queries = self._make_rotator(spec.rope, query.device)
        key_rope = op.cache.spec.rope
        rotate_keys = rotate_queries if key_rope is spec.rope else self._make_rotator(key_rope, key.device)

        def attend_sample(rows: slice) -> Tensor:
            queries, keys, values = (split_heads(x[rows], spec.head_dim) for x in (query, key, value))
            queries = rotate_queries(queries, rows)
            keys = rotate_keys(keys, rows)
            return _attend(queries, keys, values, spec.scale, is_causal=True, window=spec.sliding_window)

        return _map_samples(attend_sample, self.starts, len(query))

    def compute_latent_attention(
        self, spec: LatentAttentionSpec, kv_b: Function, query: Tensor, latent: Tensor, rope_key: Tensor
    ) -> Tensor:
        rotate = self._make_rotator(spec.rope, query.device)

        def split_nope(x: Tensor) -> Sequence[Tensor]:
            return torch.unflatten(x, 1, (spec.num_heads, -1)).tensor_split([spec.nope_dim], dim=-1)

        def attend_sample(rows: slice) -> Tensor:
            nope_queries, rope_queries = split_nope(query[rows])
            nope_keys, values = split_nope(kv_b(latent[rows]))
            rope_keys = rotate(rope_key[rows, None], rows).expand(-1, spec.num_heads, -1)
            queries = torch.cat([nope_queries, rotate(rope_queries, rows)], dim=-1)
            keys = torch.cat([nope_keys, rope_keys], dim=-1)
            return _attend(queries, keys, values, spec.scale, is_causal=True)

        return _map_samples(attend_sample, self.starts, len(query))

    def compute_encoder_attention(self, op: EncoderAttention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        segments = self.segments[op.segments]
        rotation = None if segments.rotation is None else to_device(segments.rotation, query.device)

        def attend_segment(rows: slice) -> Tensor:
            queries, keys, values = (torch.unflatten(x[rows], 1, (op.num_heads, -1)) for x in (query, key, value))
            if rotation is not None:
                queries = apply_rope(queries, rotation[rows])
                keys = apply_rope(keys, rotation[rows])
            return _attend(queries, keys, values, op.scale, is_causal=False)

        return _map_samples(attend_segment, segments.starts.tolist(), len(query))

    def compute_convolution(self, weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
        def convolve_sample(rows: slice) -> Tensor:
            padded = functional.pad(x[rows].float(), (0, 0, weight.shape[-1] - 1, 0))
            return apply_convolution(padded, weight, bias).to(x.dtype)

        return _map_samples(convolve_sample, self.starts, len(x))

    def _make_rotator(self, rope: Rope | None, device: torch.device) -> Callable[[Tensor, slice], Tensor]:
        """Return a function that applies `rope` to the heads of the given rows."""
        if rope is None:
            return lambda x, rows: x
        assert self.positions is not None
        if rope.axes is None:
            table = rope.compute_rotation(np.arange(self.positions.max() + 1))
            rotation = to_device(table[self.positions[0]], device)
        else:
            rotation = to_device(rope.compute_rotation(self.positions), device)
        return lambda x, rows: apply_rope(x, rotation[rows], interleaved=rope.interleaved)


def _map_samples(function: Callable[[slice], Tensor], starts: Sequence[int], num_rows: int) -> Tensor:
    return torch.cat([function(slice(start, stop)) for start, stop in pairwise(starts) if stop <= num_rows])


def _attend(
    queries: Tensor, keys: Tensor, values: Tensor, scale: float, *, is_causal: bool, window: int | None = None
) -> Tensor:
    """Return [T, heads * d] for one sample's [T, heads, d]."""
    num_tokens = len(queries)
    mask = None
    if window is not None and window < num_tokens:
        mask = torch.ones(num_tokens, num_tokens, dtype=torch.bool, device=queries.device).tril().triu(1 - window)
    q, k, v = (x.float().transpose(0, 1)[None] for x in (queries, keys, values))
    output = functional.scaled_dot_product_attention(
        q, k, v, mask, is_causal=is_causal and mask is None, scale=scale, enable_gqa=True
    )
    return output[0].transpose(0, 1).to(values.dtype).flatten(1)
