"""What a model's file calls to describe itself."""

from dataclasses import dataclass, replace

from lowbit.core.source import ModelSource
from lowbit.core.weight import TensorRef, WeightRef, WeightRole
from lowbit.graph.ops import (
    BEFORE_LAYERS,
    Activate,
    Attention,
    CausalConv,
    Linear,
    Norm,
    SliceColumns,
    Value,
    WriteKVCache,
)
from lowbit.graph.specs import Activation, AttentionSpec, Parallelism


@dataclass(frozen=True)
class GraphBuilder:
    """A prefix in the checkpoint's names, within one layer. Its linear layers have `role` unless they name another."""

    source: ModelSource
    path: str = ""
    layer_index: int = BEFORE_LAYERS
    role: WeightRole = WeightRole.LINEAR

    def get_scope(self, name: str | int, *, layer_index: int | None = None) -> "GraphBuilder":
        index = self.layer_index if layer_index is None else layer_index
        return replace(self, path=self.get_full_name(name), layer_index=index)

    def get_full_name(self, name: str | int) -> str:
        return f"{self.path}.{name}" if self.path else str(name)

    def has_tensor(self, name: str | int) -> bool:
        return self.source.has_tensor(self.get_full_name(name))

    def find_stored_name(self, *names: str) -> str:
        """Return the first of a module's names that is on disk, or else the first, for the error to name."""
        return next(filter(self.has_tensor, names), names[0])

    def open_tensor(self, name: str, *shape: int) -> TensorRef:
        return self.source.open_tensor(self.get_full_name(name), shape)

    def open_weight(self, name: str, *shape: int, role: WeightRole | None = None, bias: bool = False) -> WeightRef:
        return self.source.open_weight(self.get_full_name(name), shape, role or self.role, bias=bias)

    def apply_linear(
        self,
        name: str,
        x: Value,
        size: int,
        *,
        bias: bool = False,
        role: WeightRole | None = None,
        parallelism: Parallelism = Parallelism.REPLICATED,
    ) -> Value:
        weight = self.open_weight(name, size, x.size, role=role, bias=bias)
        return Linear(x, weight, parallelism, layer_index=self.layer_index)

    def apply_column_linear(self, name: str, x: Value, size: int, *, bias: bool = False) -> Value:
        return self.apply_linear(name, x, size, bias=bias, parallelism=Parallelism.COLUMN)

    def apply_row_linear(self, name: str, x: Value, size: int, *, bias: bool = False) -> Value:
        return self.apply_linear(name, x, size, bias=bias, parallelism=Parallelism.ROW)

    def apply_rms_norm(self, name: str, x: Value, *, eps: float, size: int | None = None, offset: float = 0.0) -> Value:
        """`size` is that of one head, to normalize each separately. The gain is `offset + weight`."""
        norm, size = self.get_scope(name), size or x.size
        # Outlier smoothing can give a norm a bias, and can put the smoothed norm under `module`, beside the plain one.
        weight_name = "module.weight" if norm.has_tensor("module.weight") else "weight"
        bias_name = "module.bias" if norm.has_tensor("module.bias") else "bias"
        for key in {"weight", "bias"} - {weight_name, bias_name}:
            self.source.skip_tensors(norm.get_full_name(key))
        bias = norm.open_tensor(bias_name, size) if norm.has_tensor(bias_name) else None
        return Norm(x, "rms", norm.open_tensor(weight_name, size), eps, bias, offset, layer_index=self.layer_index)

    def apply_layer_norm(self, name: str, x: Value, *, eps: float) -> Value:
        weight, bias = (self.open_tensor(f"{name}.{key}", x.size) for key in ("weight", "bias"))
        return Norm(x, "layer", weight, eps, bias, layer_index=self.layer_index)

    def apply_activation(self, x: Value, activation: Activation) -> Value:
        return Activate(x, activation)

    def split_columns(self, x: Value, *sizes: int) -> list[Value]:
        starts = [sum(sizes[:index]) for index in range(len(sizes))]
        return [SliceColumns(x, range(start, start + size)) for start, size in zip(starts, sizes, strict=True)]

    def write_kv_cache(self, spec: AttentionSpec, key: Value, value: Value) -> WriteKVCache:
        return WriteKVCache(key, value, spec)

    def apply_attention(self, spec: AttentionSpec, query: Value, cache: WriteKVCache) -> Value:
        return Attention(query, cache, spec)

    def apply_causal_conv(self, name: str, x: Value, num_taps: int, *, bias: bool = False) -> Value:
        weight = self.open_tensor(f"{name}.weight", x.size, 1, num_taps)
        return CausalConv(x, weight, self.open_tensor(f"{name}.bias", x.size) if bias else None)
