"""Gemma 3's language model (Gemma Team 2025, "Gemma 3 Technical Report", section 2)."""

from dataclasses import replace
from functools import partial

from lowbit.core.config import Config
from lowbit.graph.builder import GraphBuilder
from lowbit.graph.model_graph import ModelGraph
from lowbit.graph.ops import Value
from lowbit.graph.specs import Activation
from lowbit.models.config import MAX_CONTEXT, MAX_SIZE, read_activation, read_positive, read_size, require_default
from lowbit.models.decoder import DecoderConfig, ModelFamily, build_decoder
from lowbit.models.layers import Mlp, project_qkv, read_attention_spec, read_head_dim, read_windows
from lowbit.models.rope import read_layer_ropes


class Gemma3Config(DecoderConfig):
    root_names = ("model", "language_model.model", "model.language_model")
    head_names = ("lm_head", "language_model.lm_head")

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        require_default(config, "use_bidirectional_attention", False)
        self.max_context = read_size(config, "max_position_embeddings", MAX_CONTEXT)  # it includes rope's scaling
        full_rope, sliding_rope = read_layer_ropes(config, read_head_dim(config), full_theta=1e6, sliding_theta=1e4)
        spec = read_attention_spec(config, None)
        scale = read_positive(config, "query_pre_attn_scalar") ** -0.5
        period = config.size("sliding_window_pattern", 6)
        sliding_layers = {index for index in range(self.num_layers) if (index + 1) % period}
        self.attention_specs = [
            replace(spec, scale=scale, rope=sliding_rope if window else full_rope, sliding_window=window)
            for window in read_windows(config, self.num_layers, sliding_layers)
        ]
        self.attention_bias = config.get("attention_bias", bool, False)
        activation = read_activation(config, "hidden_activation", Activation.GELU_TANH)
        self.mlp = Mlp(read_size(config, "intermediate_size", MAX_SIZE), activation)


def build_layer(layer: GraphBuilder, config: Gemma3Config, residual: Value) -> Value:
    apply_norm = partial(layer.apply_rms_norm, eps=config.norm_eps, offset=1.0)
    spec = config.attention_specs[layer.layer_index]

    x = apply_norm("input_layernorm", residual)
    query, key, value = project_qkv(layer.get_scope("self_attn"), spec, x, bias=config.attention_bias)
    query = apply_norm("self_attn.q_norm", query, size=spec.head_dim)
    key = apply_norm("self_attn.k_norm", key, size=spec.head_dim)
    x = layer.apply_attention(spec, query, layer.write_kv_cache(spec, key, value))
    x = layer.apply_row_linear("self_attn.o_proj", x, config.hidden_size, bias=config.attention_bias)
    residual = residual + apply_norm("post_attention_layernorm", x)

    x = config.mlp.build(layer, apply_norm("pre_feedforward_layernorm", residual))
    return residual + apply_norm("post_feedforward_layernorm", x)


def build_model(model: GraphBuilder, config: Gemma3Config) -> ModelGraph:
    for name in ("vision_tower", "multi_modal_projector"):  # the larger sizes have them, but run on text only
        model.source.skip_tensors(model.find_stored_name(name, f"model.{name}"))
    return build_decoder(model, config, build_layer, embedding_scale=config.hidden_size**0.5, norm_offset=1.0)


_DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}

FAMILIES = (
    ModelFamily("Gemma3ForCausalLM", "gemma3_text", Gemma3Config, build_model, _DEFAULTS),
    ModelFamily(
        "Gemma3ForConditionalGeneration",
        "gemma3",
        Gemma3Config,
        build_model,
        _DEFAULTS,
        has_text_config=True,
        inherits_top_level=False,
    ),
)
