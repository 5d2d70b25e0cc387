"""OLMo 2 (OLMo Team 2024, "2 OLMo 2 Furious"): norms follow the sublayers, and span all query and key heads."""

from functools import partial

from lowbit.graph.builder import GraphBuilder
from lowbit.graph.model_graph import ModelGraph
from lowbit.graph.ops import Value
from lowbit.models import llama
from lowbit.models.decoder import ModelFamily, build_decoder
from lowbit.models.layers import project_qkv


def build_layer(layer: GraphBuilder, config: llama.LlamaConfig, residual: Value) -> Value:
    apply_norm = partial(layer.apply_rms_norm, eps=config.norm_eps)
    spec = config.attention_specs[layer.layer_index]

    query, key, value = project_qkv(layer.get_scope("self_attn"), spec, residual, bias=config.qkv_bias)
    query = apply_norm("self_attn.q_norm", query)
    key = apply_norm("self_attn.k_norm", key)
    x = layer.apply_attention(spec, query, layer.write_kv_cache(spec, key, value))
    x = layer.apply_row_linear("self_attn.o_proj", x, config.hidden_size, bias=config.output_bias)
    residual = residual + apply_norm("post_attention_layernorm", x)

    x = config.feed_forwards[layer.layer_index].build(layer, residual)
    return residual + apply_norm("post_feedforward_layernorm", x)


def build_model(model: GraphBuilder, config: llama.LlamaConfig) -> ModelGraph:
    return build_decoder(model, config, build_layer)


_DEFAULTS = llama.DEFAULTS | {"vocab_size": 50304, "rms_norm_eps": 1e-5}

FAMILIES = (ModelFamily("Olmo2ForCausalLM", "olmo2", llama.LlamaConfig, build_model, _DEFAULTS),)
