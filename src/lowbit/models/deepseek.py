"""DeepSeek-V2 and V3 (DeepSeek-AI 2024): latent attention, then shared and routed experts after a few dense layers."""

from dataclasses import replace

from lowbit.core.config import Config
from lowbit.core.weight import WeightRole
from lowbit.graph.builder import GraphBuilder
from lowbit.graph.model_graph import ModelGraph
from lowbit.graph.ops import LatentAttention, Value
from lowbit.graph.specs import LatentAttentionSpec, Routing
from lowbit.models import llama
from lowbit.models.config import (
    MAX_COUNT,
    MAX_SIZE,
    find_key,
    read_choice,
    read_optional_size,
    read_positive,
    read_rope_dim,
    read_size,
)
from lowbit.models.decoder import DecoderConfig, ModelFamily, build_decoder
from lowbit.models.layers import Mlp, Moe, get_moe_scope, read_moe, read_swiglu
from lowbit.models.rope import read_rope

_LATENT_NORM_EPS = 1e-6  # independent of the config's rms_norm_eps


class DeepseekConfig(DecoderConfig):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        nope_dim = read_size(config, "qk_nope_head_dim", MAX_COUNT)
        rope_dim = read_rope_dim(config, "qk_rope_head_dim")
        rope_config = read_rope(config, rope_dim, interleaved=config.get("rope_interleave", bool, False))
        self.max_context = rope_config.max_context
        self.attention_spec = LatentAttentionSpec(
            num_heads=read_size(config, "num_attention_heads", MAX_COUNT),
            latent_dim=read_size(config, "kv_lora_rank", MAX_SIZE),
            nope_dim=nope_dim,
            rope_dim=rope_dim,
            value_dim=read_size(config, "v_head_dim", MAX_COUNT),
            scale=(nope_dim + rope_dim) ** -0.5 * rope_config.softmax_mscale,
            rope=rope_config.rope,
        )
        self.q_lora_rank = read_optional_size(config, "q_lora_rank", MAX_SIZE)
        self.attention_bias = config.get("attention_bias", bool, False)

        first_moe_layer = config.get("first_k_dense_replace", int, 0)
        period = config.size("moe_layer_freq", 1)
        self.feed_forwards = [
            _read_routed_experts(config) if index >= first_moe_layer and index % period == 0 else read_swiglu(config)
            for index in range(self.num_layers)
        ]
        self.num_shared_experts = read_optional_size(config, "n_shared_experts", MAX_COUNT)
        self.mlp_bias = config.get("mlp_bias", bool, False)
        mtp_key = find_key(config, "num_mtp_layers", "num_nextn_predict_layers")
        self.num_mtp_layers = read_optional_size(config, mtp_key, MAX_COUNT)


def _read_routed_experts(config: Config) -> Moe:
    method = read_choice(config, "topk_method", ("greedy", "group_limited_greedy", "noaux_tc"))
    num_experts_key = find_key(config, "num_experts", "num_local_experts", "n_routed_experts")
    moe = read_moe(config, num_experts_key, "moe_intermediate_size", _read_routing(config, method))
    return replace(moe, has_score_bias=method == "noaux_tc")


def _read_routing(config: Config, method: str) -> Routing:
    top_k = config.size("num_experts_per_tok")
    is_sigmoid = read_choice(config, "scoring_func", ("softmax", "sigmoid")) == "sigmoid"
    normalize = config.get("norm_topk_prob", bool, False)
    scale = read_positive(config, "routed_scaling_factor")
    if method != "noaux_tc":
        # V2's reference code either normalizes several weights or scales them. V3's does both.
        normalize = normalize and top_k > 1
        scale = 1.0 if normalize else scale
    routing = Routing(top_k, "sigmoid" if is_sigmoid else "softmax", normalize=normalize, scale=scale)
    if method == "greedy":
        return routing
    num_groups = read_size(config, "n_group", MAX_COUNT)
    top_k_groups = read_size(config, "topk_group", num_groups)
    if top_k_groups == num_groups:
        return routing
    return replace(
        routing, num_groups=num_groups, top_k_groups=top_k_groups, group_score_terms=2 if method == "noaux_tc" else 1
    )


def build_attention(attention: GraphBuilder, config: DeepseekConfig, x: Value) -> Value:
    """Return multi-head latent attention ("DeepSeek-V2", section 2.1)."""
    spec = config.attention_spec
    bias = config.attention_bias
    query_size = spec.num_heads * (spec.nope_dim + spec.rope_dim)
    if config.q_lora_rank:
        query = attention.apply_linear("q_a_proj", x, config.q_lora_rank, bias=bias)
        query = attention.apply_rms_norm("q_a_layernorm", query, eps=_LATENT_NORM_EPS)
        query = attention.apply_column_linear("q_b_proj", query, query_size)
    else:
        query = attention.apply_column_linear("q_proj", x, query_size)
    compressed = attention.apply_linear("kv_a_proj_with_mqa", x, spec.latent_dim + spec.rope_dim, bias=bias)
    latent, rope_key = attention.split_columns(compressed, spec.latent_dim, spec.rope_dim)
    latent = attention.apply_rms_norm("kv_a_layernorm", latent, eps=_LATENT_NORM_EPS)
    kv_size = spec.num_heads * (spec.nope_dim + spec.value_dim)
    kv_b = attention.open_weight("kv_b_proj", kv_size, spec.latent_dim, role=WeightRole.ABSORBED)
    x = LatentAttention(query, latent, rope_key, kv_b, spec)
    return attention.apply_row_linear("o_proj", x, config.hidden_size, bias=bias)


def build_layer(layer: GraphBuilder, config: DeepseekConfig, residual: Value) -> Value:
    x = layer.apply_rms_norm("input_layernorm", residual, eps=config.norm_eps)
    residual = residual + build_attention(layer.get_scope("self_attn"), config, x)

    x = layer.apply_rms_norm("post_attention_layernorm", residual, eps=config.norm_eps)
    feed_forward = config.feed_forwards[layer.layer_index]
    output = feed_forward.build(layer, x)
    if isinstance(feed_forward, Moe) and config.num_shared_experts:
        size = config.num_shared_experts * feed_forward.intermediate_size
        shared_experts = Mlp(size, feed_forward.activation, config.mlp_bias, "shared_experts")
        residual = residual + shared_experts.build(get_moe_scope(layer), x)
    return residual + output


def build_model(model: GraphBuilder, config: DeepseekConfig) -> ModelGraph:
    for index in range(config.num_layers, config.num_layers + config.num_mtp_layers):
        # A layer without `eh_proj` does not predict further tokens: the config has too few layers, which is an error.
        if model.has_tensor(f"model.layers.{index}.eh_proj"):
            model.source.skip_tensors(f"model.layers.{index}")
    return build_decoder(model, config, build_layer)


_V2_DEFAULTS = llama.DEFAULTS | {
    "vocab_size": 102400,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "rope_interleave": True,
    "moe_intermediate_size": 1407,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "topk_method": "greedy",
    "scoring_func": "softmax",
    "routed_scaling_factor": 1.0,
}
_V3_DEFAULTS = _V2_DEFAULTS | {
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "max_position_embeddings": 4096,
    "first_k_dense_replace": 3,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 1,
}

FAMILIES = (
    ModelFamily("DeepseekV2ForCausalLM", "deepseek_v2", DeepseekConfig, build_model, _V2_DEFAULTS),
    ModelFamily("DeepseekV3ForCausalLM", "deepseek_v3", DeepseekConfig, build_model, _V3_DEFAULTS),
)
