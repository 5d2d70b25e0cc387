"""Llama (Touvron et al. 2023, "LLaMA"), and the families that differ from it only in their settings."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import ClassVar, override

from lowbit.core.config import Config
from lowbit.graph.builder import GraphBuilder
from lowbit.graph.model_graph import ModelGraph
from lowbit.graph.ops import Value
from lowbit.graph.specs import Routing
from lowbit.models.config import find_key
from lowbit.models.decoder import DecoderConfig, ModelFamily, build_decoder
from lowbit.models.layers import (
    FeedForward,
    Moe,
    project_qkv,
    read_attention_spec,
    read_head_dim,
    read_moe,
    read_swiglu,
    read_windows,
)
from lowbit.models.rope import RopeConfig, read_rope


class LlamaConfig(DecoderConfig):
    default_theta: ClassVar[float] = 1e4

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        rope_config = self.read_rope(config)
        self.max_context = rope_config.max_context
        spec = read_attention_spec(config, rope_config.rope)
        windows = read_windows(config, self.num_layers, self.read_sliding_layers(config))
        self.attention_specs = [replace(spec, sliding_window=window) for window in windows]
        self.qkv_bias, self.output_bias = self.read_attention_biases(config)
        self.feed_forwards = self.read_feed_forwards(config)

    def read_rope(self, config: Config) -> RopeConfig:
        return read_rope(config, read_head_dim(config), default_theta=self.default_theta)

    def read_sliding_layers(self, config: Config) -> Collection[int] | None:
        """Return the layers with a window if `layer_types` is absent, or None if no layer may have one."""
        return None

    def read_attention_biases(self, config: Config) -> tuple[bool, bool]:
        """Return whether the query, key and value projections have a bias, and whether the output projection has."""
        bias = config.get("attention_bias", bool, False)
        return bias, bias

    def read_feed_forwards(self, config: Config) -> Sequence[FeedForward]:
        return [read_swiglu(config)] * self.num_layers


class MistralConfig(LlamaConfig):
    @override
    def read_sliding_layers(self, config: Config) -> Collection[int] | None:
        return range(self.num_layers) if "sliding_window" in config else None


class MixtralConfig(MistralConfig):
    default_theta = 1e6

    @override
    def read_feed_forwards(self, config: Config) -> Sequence[FeedForward]:
        return [read_mixtral_moe(config)] * self.num_layers


def read_mixtral_moe(config: Config) -> Moe:
    # A softmax over the selected logits equals the selected probabilities, normalized.
    routing = Routing(config.size("num_experts_per_tok"), normalize=True)
    return read_moe(config, find_key(config, "num_experts", "num_local_experts"), "intermediate_size", routing)


def build_attention(layer: GraphBuilder, config: LlamaConfig, x: Value) -> Value:
    attention = layer.get_scope("self_attn")
    spec = config.attention_specs[layer.layer_index]
    query, key, value = project_qkv(attention, spec, x, bias=config.qkv_bias)
    x = attention.apply_attention(spec, query, attention.write_kv_cache(spec, key, value))
    return attention.apply_row_linear("o_proj", x, config.hidden_size, bias=config.output_bias)


def build_layer(layer: GraphBuilder, config: LlamaConfig, residual: Value) -> Value:
    x = layer.apply_rms_norm("input_layernorm", residual, eps=config.norm_eps)
    residual = residual + build_attention(layer, config, x)

    x = layer.apply_rms_norm("post_attention_layernorm", residual, eps=config.norm_eps)
    return residual + config.feed_forwards[layer.layer_index].build(layer, x)


def build_model(model: GraphBuilder, config: LlamaConfig) -> ModelGraph:
    return build_decoder(model, config, build_layer)


DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
}
_MISTRAL_DEFAULTS = DEFAULTS | {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}
_MIXTRAL_DEFAULTS = _MISTRAL_DEFAULTS | {
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
}

FAMILIES = (
    ModelFamily("LlamaForCausalLM", "llama", LlamaConfig, build_model, DEFAULTS),
    ModelFamily("MistralForCausalLM", "mistral", MistralConfig, build_model, _MISTRAL_DEFAULTS),
    ModelFamily("MixtralForCausalLM", "mixtral", MixtralConfig, build_model, _MIXTRAL_DEFAULTS),
)
