"""The sublayers that several families share, each with the reader of its settings."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from lowbit.core.config import Config
from lowbit.core.errors import LowbitError
from lowbit.core.weight import WeightRef, WeightRole
from lowbit.graph.builder import GraphBuilder
from lowbit.graph.ops import Experts, Value
from lowbit.graph.specs import Activation, AttentionSpec, GatedMlp, Rope, Routing
from lowbit.models.config import MAX_CONTEXT, MAX_COUNT, MAX_SIZE, read_activation, read_rope_dim, read_size
from lowbit.models.rope import ATTENTION_TYPES, FULL_ATTENTION, SLIDING_ATTENTION

_MLP_NAMES = ("gate_proj", "up_proj", "down_proj")
_NUMBERED_MLP_NAMES = ("w1", "w3", "w2")
_STACKED_EXPERT_NAMES = (("experts.gate_up_proj", "experts.down_proj"), ("input_linear", "output_linear"))


def read_head_dim(config: Config) -> int:
    hidden_size = read_size(config, "hidden_size", MAX_SIZE)
    return read_rope_dim(config, "head_dim", hidden_size // read_size(config, "num_attention_heads", MAX_COUNT))


def read_attention_spec(config: Config, rope: Rope | None) -> AttentionSpec:
    """Return grouped-query attention (Ainslie et al. 2023, "GQA"), with the default scale and no window."""
    num_heads = read_size(config, "num_attention_heads", MAX_COUNT)
    num_kv_heads = read_size(config, "num_key_value_heads", MAX_COUNT, num_heads)
    if num_heads % num_kv_heads:
        raise config.error(
            "num_key_value_heads", f"is {num_kv_heads}, which does not divide the {num_heads} attention heads"
        )
    head_dim = read_head_dim(config)
    return AttentionSpec(num_heads, num_kv_heads, head_dim, head_dim**-0.5, rope)


def read_layer_types(config: Config, default: Sequence[str], supported: Sequence[str]) -> list[str]:
    """Return `layer_types`. `default` has an entry for each layer."""
    layer_types = config.get("layer_types", list, list(default))
    if len(layer_types) != len(default):
        raise config.error("layer_types", f"has {len(layer_types)} entries, but 'num_hidden_layers' is {len(default)}")
    for layer_type in layer_types:
        if layer_type not in supported:
            raise config.error(
                "layer_types", f"has {layer_type!r:.60}, but this config allows only {' and '.join(supported)}"
            )
    return layer_types


def uses_sliding_window(config: Config) -> bool:
    return config.get("use_sliding_window", bool, False) and "sliding_window" in config


def read_windows(config: Config, num_layers: int, sliding_layers: Collection[int] | None) -> list[int | None]:
    """Return each layer's sliding window. `layer_types` overrides `sliding_layers`, for which None allows no window."""
    default = [SLIDING_ATTENTION if index in (sliding_layers or ()) else FULL_ATTENTION for index in range(num_layers)]
    if sliding_layers is None:
        return [None for _ in read_layer_types(config, default, [FULL_ATTENTION])]
    window = read_size(config, "sliding_window", MAX_CONTEXT)
    layer_types = read_layer_types(config, default, ATTENTION_TYPES)
    return [window if layer_type == SLIDING_ATTENTION else None for layer_type in layer_types]


def project_qkv(
    attention: GraphBuilder, spec: AttentionSpec, x: Value, *, bias: bool = False
) -> tuple[Value, Value, Value]:
    query = attention.apply_column_linear("q_proj", x, spec.query_size, bias=bias)
    key = attention.apply_column_linear("k_proj", x, spec.kv_size, bias=bias)
    value = attention.apply_column_linear("v_proj", x, spec.kv_size, bias=bias)
    return query, key, value


class FeedForward(Protocol):
    def build(self, layer: GraphBuilder, x: Value) -> Value: ...


@dataclass(frozen=True)
class Mlp:
    """A gated MLP (Shazeer 2020, "GLU Variants Improve Transformer")."""

    intermediate_size: int
    activation: Activation
    bias: bool = False
    name: str = "mlp"

    def build(self, layer: GraphBuilder, x: Value) -> Value:
        mlp = layer.get_scope(self.name)
        gate_name, up_name, down_name = _find_mlp_names(mlp)
        gate = mlp.apply_column_linear(gate_name, x, self.intermediate_size, bias=self.bias)
        up = mlp.apply_column_linear(up_name, x, self.intermediate_size, bias=self.bias)
        return mlp.apply_row_linear(down_name, mlp.apply_activation(gate, self.activation) * up, x.size, bias=self.bias)


def read_swiglu(config: Config) -> Mlp:
    activation = read_activation(config, "hidden_act", Activation.SILU)
    return Mlp(read_size(config, "intermediate_size", MAX_SIZE), activation, config.get("mlp_bias", bool, False))


@dataclass(frozen=True)
class Moe:
    """A mixture of gated MLPs, from which a router selects a few for each token."""

    num_experts: int
    num_experts_key: str = field(repr=False)
    """The config's key for `num_experts`, for error messages."""
    intermediate_size: int
    activation: Activation
    routing: Routing
    has_score_bias: bool = False
    """The router has `e_score_correction_bias` (Wang et al. 2024, "Auxiliary-Loss-Free Load Balancing")."""

    def build(self, layer: GraphBuilder, x: Value) -> Value:
        moe = get_moe_scope(layer)
        experts = self._open_experts(moe, x.size)
        router_name = moe.find_stored_name("gate", "router.layer", "router")
        score_bias = None
        if self.has_score_bias:
            score_bias = moe.open_tensor(f"{router_name}.e_score_correction_bias", self.num_experts)
        router_logits = moe.apply_linear(router_name, x, self.num_experts, role=WeightRole.ROUTER)
        return Experts(x, router_logits, self.routing, experts, self.activation, score_bias)

    def _open_experts(self, moe: GraphBuilder, hidden_size: int) -> list[GatedMlp[WeightRef]]:
        size = self.intermediate_size
        for gate_up_name, down_name in _STACKED_EXPERT_NAMES:
            if moe.has_tensor(gate_up_name) or moe.has_tensor(down_name):
                gate_ups = self._open_stacked(moe.get_scope(gate_up_name), 2 * size, hidden_size)
                downs = self._open_stacked(moe.get_scope(down_name), hidden_size, size)
                return [
                    GatedMlp(gate_up.slice_weight(range(size)), gate_up.slice_weight(range(size, 2 * size)), down)
                    for gate_up, down in zip(gate_ups, downs, strict=True)
                ]
        experts = moe.get_scope("experts")
        self._check_expert_ids(experts)
        return [self._open_expert(experts.get_scope(index), hidden_size) for index in range(self.num_experts)]

    def _open_expert(self, expert: GraphBuilder, hidden_size: int) -> GatedMlp[WeightRef]:
        gate_name, up_name, down_name = _find_mlp_names(expert)
        return GatedMlp(
            expert.open_weight(gate_name, self.intermediate_size, hidden_size, role=WeightRole.EXPERT),
            expert.open_weight(up_name, self.intermediate_size, hidden_size, role=WeightRole.EXPERT),
            expert.open_weight(down_name, hidden_size, self.intermediate_size, role=WeightRole.EXPERT),
        )

    def _open_stacked(self, stack: GraphBuilder, *shape: int) -> list[WeightRef]:
        if not stack.has_tensor("experts"):
            return stack.source.open_stacked(stack.path, self.num_experts, (shape[0], shape[1]), WeightRole.EXPERT)
        experts = stack.get_scope("experts")
        self._check_expert_ids(experts)
        return [experts.open_weight(str(index), *shape, role=WeightRole.EXPERT) for index in range(self.num_experts)]

    def _check_expert_ids(self, experts: GraphBuilder) -> None:
        declared = f"the config's '{self.num_experts_key}' is {self.num_experts}"
        hint = "Check that the config and the weights belong to one model, and that no shard is missing."
        if experts.has_tensor(self.num_experts):
            name = experts.get_full_name(self.num_experts)
            raise LowbitError(f"The checkpoint has the expert {name}, but {declared}. {hint}")
        for index in range(self.num_experts):
            if not experts.has_tensor(index):
                raise LowbitError(f"The expert {experts.get_full_name(index)} is missing, though {declared}. {hint}")


def read_moe(config: Config, num_experts_key: str, size_key: str, routing: Routing) -> Moe:
    num_experts = read_size(config, num_experts_key, MAX_COUNT)
    if num_experts % routing.num_groups or num_experts < routing.num_groups * routing.group_score_terms:
        raise config.error(
            "n_group",
            f"must divide the {num_experts} experts into equal groups of at least {routing.group_score_terms}",
        )
    num_eligible = num_experts // routing.num_groups * routing.top_k_groups
    if routing.top_k > num_eligible:
        raise config.error(
            "num_experts_per_tok",
            f"is {routing.top_k}, but '{num_experts_key}' leaves a token only {num_eligible} to choose from",
        )
    activation = read_activation(config, "hidden_act", Activation.SILU)
    return Moe(num_experts, num_experts_key, read_size(config, size_key, MAX_SIZE), activation, routing)


def get_moe_scope(layer: GraphBuilder) -> GraphBuilder:
    return layer.get_scope(layer.find_stored_name("mlp", "block_sparse_moe"))


def _find_mlp_names(mlp: GraphBuilder) -> tuple[str, str, str]:
    return _NUMBERED_MLP_NAMES if any(map(mlp.has_tensor, _NUMBERED_MLP_NAMES)) else _MLP_NAMES
