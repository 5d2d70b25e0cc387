"""Granite 3: Llama or Mixtral, with constant multipliers of the embedding, the scores, the sublayers and the logits."""

from collections.abc import Sequence
from dataclasses import replace
from typing import override

from lowbit.core.config import Config
from lowbit.graph.builder import GraphBuilder
from lowbit.graph.model_graph import ModelGraph
from lowbit.graph.ops import Value
from lowbit.models import llama
from lowbit.models.config import read_positive
from lowbit.models.decoder import ModelFamily, build_decoder
from lowbit.models.layers import FeedForward


class GraniteConfig(llama.LlamaConfig):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        attention_multiplier = read_positive(config, "attention_multiplier", 1.0)
        self.attention_specs = [replace(spec, scale=attention_multiplier) for spec in self.attention_specs]
        self.embedding_multiplier = read_positive(config, "embedding_multiplier", 1.0)
        self.residual_multiplier = read_positive(config, "residual_multiplier", 1.0)
        self.logits_scaling = read_positive(config, "logits_scaling", 1.0)


class GraniteMoeConfig(GraniteConfig):
    @override
    def read_feed_forwards(self, config: Config) -> Sequence[FeedForward]:
        return [llama.read_mixtral_moe(config)] * self.num_layers


def build_layer(layer: GraphBuilder, config: GraniteConfig, residual: Value) -> Value:
    x = layer.apply_rms_norm("input_layernorm", residual, eps=config.norm_eps)
    residual = residual + llama.build_attention(layer, config, x) * config.residual_multiplier

    x = layer.apply_rms_norm("post_attention_layernorm", residual, eps=config.norm_eps)
    return residual + config.feed_forwards[layer.layer_index].build(layer, x) * config.residual_multiplier


def build_model(model: GraphBuilder, config: GraniteConfig) -> ModelGraph:
    return build_decoder(
        model, config, build_layer, embedding_scale=config.embedding_multiplier, logit_scale=1 / config.logits_scaling
    )


_MOE_DEFAULTS = llama.DEFAULTS | {"num_local_experts": 8, "num_experts_per_tok": 2}

FAMILIES = (
    ModelFamily("GraniteForCausalLM", "granite", GraniteConfig, build_model, llama.DEFAULTS),
    ModelFamily("GraniteMoeForCausalLM", "granitemoe", GraniteMoeConfig, build_model, _MOE_DEFAULTS),
)
