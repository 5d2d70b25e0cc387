"""Qwen2, which is Llama with biased queries, keys and values, and Qwen3, which normalizes each query and key head."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import override

from lowbit.core.config import Config
from lowbit.graph.builder import GraphBuilder
from lowbit.graph.model_graph import ModelGraph
from lowbit.graph.ops import Value
from lowbit.graph.specs import Routing
from lowbit.models import llama
from lowbit.models.config import find_key, read_integers
from lowbit.models.decoder import ModelFamily, build_decoder
from lowbit.models.layers import FeedForward, project_qkv, read_moe, read_swiglu, uses_sliding_window


class QwenConfig(llama.LlamaConfig):
    @override
    def read_sliding_layers(self, config: Config) -> Collection[int] | None:
        first_index = config.get("max_window_layers", int)
        return range(first_index, self.num_layers) if uses_sliding_window(config) else None


class Qwen2Config(QwenConfig):
    @override
    def read_attention_biases(self, config: Config) -> tuple[bool, bool]:
        return True, False


class Qwen3MoeConfig(llama.LlamaConfig):
    @override
    def read_sliding_layers(self, config: Config) -> Collection[int] | None:
        return range(self.num_layers) if uses_sliding_window(config) else None

    @override
    def read_feed_forwards(self, config: Config) -> Sequence[FeedForward]:
        routing = Routing(config.size("num_experts_per_tok"), normalize=config.get("norm_topk_prob", bool, False))
        moe = read_moe(config, find_key(config, "num_experts", "num_local_experts"), "moe_intermediate_size", routing)
        dense_layers = set(read_integers(config, "mlp_only_layers", []))
        period = config.size("decoder_sparse_step")
        return [
            read_swiglu(config) if index in dense_layers or (index + 1) % period else moe
            for index in range(self.num_layers)
        ]


def build_qwen3_layer(layer: GraphBuilder, config: llama.LlamaConfig, residual: Value) -> Value:
    apply_norm = partial(layer.apply_rms_norm, eps=config.norm_eps)
    spec = config.attention_specs[layer.layer_index]

    x = apply_norm("input_layernorm", residual)
    query, key, value = project_qkv(layer.get_scope("self_attn"), spec, x, bias=config.qkv_bias)
    query = apply_norm("self_attn.q_norm", query, size=spec.head_dim)
    key = apply_norm("self_attn.k_norm", key, size=spec.head_dim)
    x = layer.apply_attention(spec, query, layer.write_kv_cache(spec, key, value))
    residual = residual + layer.apply_row_linear("self_attn.o_proj", x, config.hidden_size, bias=config.output_bias)

    x = apply_norm("post_attention_layernorm", residual)
    return residual + config.feed_forwards[layer.layer_index].build(layer, x)


def build_qwen3_model(model: GraphBuilder, config: llama.LlamaConfig) -> ModelGraph:
    return build_decoder(model, config, build_qwen3_layer)


DEFAULTS = llama.DEFAULTS | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_MOE_DEFAULTS = DEFAULTS | {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
    "decoder_sparse_step": 1,
    "moe_intermediate_size": 768,
    "num_local_experts": 128,
    "num_experts_per_tok": 8,
}

FAMILIES = (
    ModelFamily("Qwen2ForCausalLM", "qwen2", Qwen2Config, llama.build_model, DEFAULTS),
    ModelFamily("Qwen3ForCausalLM", "qwen3", QwenConfig, build_qwen3_model, DEFAULTS | {"head_dim": 128}),
    ModelFamily("Qwen3MoeForCausalLM", "qwen3_moe", Qwen3MoeConfig, build_qwen3_model, _MOE_DEFAULTS),
)
