"""The settings of operations, and of the caches that they keep between steps."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal, NamedTuple

import numpy as np

from lowbit.core.arrays import Array
from lowbit.core.weight import Weight, WeightRef


class Activation(StrEnum):
    SILU = "silu"
    GELU = "gelu"
    GELU_TANH = "gelu_tanh"


class Parallelism(StrEnum):
    """How tensor ranks may divide a linear layer (Shoeybi et al. 2019, "Megatron-LM")."""

    REPLICATED = "replicated"
    COLUMN = "column"
    """By outputs."""
    ROW = "row"
    """By inputs, which needs a sum over the ranks."""


@dataclass(frozen=True, eq=False)
class Rope:
    """Rotary positions over `2 * len(frequencies)` values. Layers with the same rope share one instance."""

    frequencies: Array
    amplitude: float = 1.0
    interleaved: bool = False
    """Rotate pairs (2i, 2i + 1), and not (i, i + d/2)."""
    axes: Array | None = None
    """For positions with several axes, the axis that each frequency follows."""

    def compute_rotation(self, positions: Array) -> Array:
        """Return cosines then sines, float32 [T, d], for `positions` [T] or [axes, T]."""
        columns = positions[:, None] if positions.ndim == 1 else positions.T[:, self.axes]
        # Models are trained on angles rounded to float32.
        angles = np.multiply(columns, self.frequencies, dtype=np.float32).astype(np.float64)
        return np.asarray(np.concatenate([np.cos(angles), np.sin(angles)], axis=1) * self.amplitude, np.float32)


@dataclass(frozen=True)
class AttentionSpec:
    """Causal attention with grouped queries."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    rope: Rope | None
    sliding_window: int | None = None
    """The count of tokens that a query attends to, its own included."""

    @property
    def query_size(self) -> int:
        return self.num_heads * self.head_dim

    @property
    def kv_size(self) -> int:
        return self.num_kv_heads * self.head_dim


@dataclass(frozen=True)
class LatentAttentionSpec:
    """DeepSeek's MLA. The cache holds one latent and one rope key for all heads."""

    num_heads: int
    latent_dim: int
    nope_dim: int
    rope_dim: int
    value_dim: int
    scale: float
    rope: Rope

    def absorb(self, kv_b: Weight) -> tuple[Weight, Weight]:
        """Return the heads' maps from query to latent, [H * latent, nope], and latent to value, [H * value, latent]."""
        by_head = kv_b.dequantize().reshape(self.num_heads, -1, self.latent_dim)
        keys, values = np.split(by_head, [self.nope_dim], axis=1)
        # A bias in the keys shifts all of a query's scores equally, which softmax ignores.
        bias = None if kv_b.bias is None else kv_b.bias.reshape(self.num_heads, -1)[:, self.nope_dim :].flatten()
        return (
            Weight.from_floats(kv_b.name, keys.transpose(0, 2, 1).reshape(-1, self.nope_dim)),
            Weight.from_floats(kv_b.name, values.reshape(-1, self.latent_dim), bias),
        )


@dataclass(frozen=True)
class Routing:
    """How a token chooses experts from the router's logits, in float32. Ties go to the lower index."""

    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    num_groups: int = 1
    top_k_groups: int = 1
    """Only experts in the best `top_k_groups` of `num_groups` runs of consecutive experts can be chosen."""
    group_score_terms: Literal[1, 2] = 1
    """A group's score is the sum of this many of its best experts' scores."""
    normalize: bool = False
    """Divide the chosen scores by their sum."""
    scale: float = 1.0
    """Multiplies the chosen scores last."""


class GatedMlp[W: (Weight, WeightRef)](NamedTuple):
    """`down(activation(gate(x)) * up(x))`"""

    gate: W
    up: W
    down: W


@dataclass(frozen=True)
class PagedCacheSpec:
    """What a layer stores for each token, in the blocks of cache group `group`."""

    num_kv_heads: int
    key_size: int
    value_size: int
    sliding_window: int | None
    group: int = field(kw_only=True)


@dataclass(frozen=True)
class StateCacheSpec:
    """What a recurrent layer stores for each sequence slot: float32, and zero where a sequence's position is 0."""

    shape: tuple[int, ...]
