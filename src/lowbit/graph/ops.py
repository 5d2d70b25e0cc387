"""The primitive operations. Each has one result, a [num_rows, size] matrix, and stands for that result.

An optional field that a back end does not list in `require_supported` is refused by name, so adding one is safe.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from typing import Literal

import numpy as np

from lowbit.core.arrays import Array
from lowbit.core.errors import LowbitError
from lowbit.core.weight import TensorRef, WeightRef
from lowbit.graph.specs import (
    Activation,
    AttentionSpec,
    GatedMlp,
    LatentAttentionSpec,
    PagedCacheSpec,
    Parallelism,
    Routing,
    StateCacheSpec,
)

BEFORE_LAYERS = -1
"""The `layer_index` of the embedding or an encoder's stem. What follows the last layer has the count of layers."""


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    """The base of all operations. A field that holds a `Value` is an input. Values are compared by identity."""

    layer_index: int = field(default=BEFORE_LAYERS, kw_only=True)
    """At least that of each input."""
    size: int = field(init=False)

    def __post_init__(self) -> None:
        layer_indices = [value.layer_index for value in self.get_inputs().values()]
        object.__setattr__(self, "layer_index", max([self.layer_index, *layer_indices]))
        object.__setattr__(self, "size", self._compute_size())

    def get_inputs(self) -> dict[str, "Value"]:
        """Return the inputs by field name."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Value)}

    def _compute_size(self) -> int:
        return next(iter(self.get_inputs().values())).size

    def __add__(self, other: "Value") -> "Value":
        return Add(self, other)

    def __mul__(self, other: "Value | float") -> "Value":
        if isinstance(other, Value):
            return Multiply(self, other)
        return self if other == 1 else Scale(self, other)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(size={self.size}, layer_index={self.layer_index})"


@dataclass(frozen=True, eq=False, repr=False)
class Input(Value):
    """Every row of the batch's input `name`: the previous stage's output, or an encoder's patches."""

    name: str
    num_columns: int

    def _compute_size(self) -> int:
        return self.num_columns


@dataclass(frozen=True, eq=False, repr=False)
class Embedding(Value):
    """The rows of `table` for the batch's `input_ids`, times `scale`. A quantized table is dequantized on load."""

    table: WeightRef
    scale: float = 1.0

    def _compute_size(self) -> int:
        return self.table.columns


@dataclass(frozen=True, eq=False, repr=False)
class MergeRows(Value):
    """`x`, with some rows replaced by those of the batch's input `name`, if the batch has it."""

    x: Value
    name: str


@dataclass(frozen=True, eq=False, repr=False)
class Linear(Value):
    x: Value
    weight: WeightRef
    parallelism: Parallelism = Parallelism.REPLICATED

    def _compute_size(self) -> int:
        return self.weight.rows


@dataclass(frozen=True, eq=False, repr=False)
class Norm(Value):
    """Normalizes each run of `weight.shape[0]` values: a whole row, or each of its heads."""

    x: Value
    kind: Literal["rms", "layer"]
    weight: TensorRef
    eps: float
    bias: TensorRef | None = None
    offset: float = 0.0

    def load_gain(self) -> Array:
        """Return `offset + weight` as float32."""
        return self.weight.load_tensor().astype(np.float32) + np.float32(self.offset)


@dataclass(frozen=True, eq=False, repr=False)
class Add(Value):
    x: Value
    y: Value


@dataclass(frozen=True, eq=False, repr=False)
class Multiply(Value):
    x: Value
    y: Value


@dataclass(frozen=True, eq=False, repr=False)
class Scale(Value):
    x: Value
    factor: float


@dataclass(frozen=True, eq=False, repr=False)
class Activate(Value):
    x: Value
    activation: Activation


@dataclass(frozen=True, eq=False, repr=False)
class SliceColumns(Value):
    x: Value
    columns: range

    def _compute_size(self) -> int:
        return len(self.columns)


@dataclass(frozen=True, eq=False, repr=False)
class GatherRows(Value):
    """The rows at the batch's `logits_indices`."""

    x: Value


@dataclass(frozen=True, eq=False, repr=False)
class ConcatRows(Value):
    """Each `count` consecutive rows as one. Only for encoders."""

    x: Value
    count: int

    def _compute_size(self) -> int:
        return self.count * self.x.size


@dataclass(frozen=True, eq=False, repr=False)
class WriteKVCache(Value):
    """Applies rope to `key`, and stores it with `value`. It has no columns: only `Attention` reads it, in any layer."""

    key: Value
    value: Value
    spec: AttentionSpec
    cache_group: int = 0

    @property
    def cache_spec(self) -> PagedCacheSpec:
        spec = self.spec
        return PagedCacheSpec(
            spec.num_kv_heads, spec.head_dim, spec.head_dim, spec.sliding_window, group=self.cache_group
        )

    def _compute_size(self) -> int:
        return 0


@dataclass(frozen=True, eq=False, repr=False)
class Attention(Value):
    """Applies rope to `query`, and attends over `cache`, whose spec has the same KV heads and window."""

    query: Value
    cache: WriteKVCache
    spec: AttentionSpec


@dataclass(frozen=True, eq=False, repr=False)
class LatentAttention(Value):
    """Applies rope, caches the normalized `latent` and `rope_key`, and attends. A query is [nope, rope] by head."""

    query: Value
    latent: Value
    rope_key: Value
    kv_b: WeightRef
    spec: LatentAttentionSpec
    cache_group: int = 0

    @property
    def cache_spec(self) -> PagedCacheSpec:
        return PagedCacheSpec(1, self.spec.rope_dim, self.spec.latent_dim, None, group=self.cache_group)

    def _compute_size(self) -> int:
        return self.spec.num_heads * self.spec.value_dim


@dataclass(frozen=True, eq=False, repr=False)
class EncoderAttention(Value):
    """Bidirectional attention within the batch's segments called `segments`, with no cache."""

    query: Value
    key: Value
    value: Value
    segments: str
    num_heads: int
    scale: float


@dataclass(frozen=True, eq=False, repr=False)
class CausalConv(Value):
    """A depthwise convolution over tokens. `weight` is [size, 1, taps], with the last tap on the current token."""

    x: Value
    weight: TensorRef
    bias: TensorRef | None = None

    @property
    def cache_spec(self) -> StateCacheSpec:
        return StateCacheSpec((self.weight.shape[-1] - 1, self.size))


@dataclass(frozen=True, eq=False, repr=False)
class Experts(Value):
    """The weighted sum of each token's chosen experts. Every weight may have a scheme of its own."""

    x: Value
    router_logits: Value
    routing: Routing
    experts: Sequence[GatedMlp[WeightRef]]
    activation: Activation = Activation.SILU
    score_bias: TensorRef | None = None
    """Added to the scores for choosing, but not for weighting."""
    local_experts: range | None = None
    """The ids of `experts`, where other ranks hold the rest. Those add nothing here."""

    def _compute_size(self) -> int:
        return self.experts[0].down.rows


@dataclass(frozen=True, eq=False, repr=False)
class AllReduce(Value):
    """The sum of `x` over the tensor ranks."""

    x: Value


@dataclass(frozen=True, eq=False, repr=False)
class AllGather(Value):
    """All ranks' columns of `x` side by side. Rank `r` has the columns `spans[r]`."""

    x: Value
    spans: Sequence[range]

    def _compute_size(self) -> int:
        return self.spans[-1].stop


def require_supported(op: Value, backend: str, options: Collection[str] = ()) -> None:
    """Refuse `op` if an optional field of it or its specs differs from its default, and is not in `options`."""
    if names := list_unsupported_options(op, options):
        raise LowbitError(
            f"The {backend} back end does not implement '{names[0]}' of the operation {type(op).__name__}."
        )


def list_unsupported_options(op: Value, options: Collection[str]) -> list[str]:
    """Return the fields for which `require_supported` would refuse `op`."""
    return [name for name in _list_set_options(op) if name not in (*options, "layer_index", "parallelism")]


def _list_set_options(settings: object) -> Iterator[str]:
    assert is_dataclass(settings)
    for setting in fields(settings):
        value = getattr(settings, setting.name)
        if setting.default is not MISSING and (isinstance(value, np.ndarray) or value != setting.default):
            yield setting.name
        if is_dataclass(value) and not isinstance(value, Value | WeightRef | TensorRef):
            yield from _list_set_options(value)
