"""LFM2 (Liquid AI 2025, "LFM2 Technical Report"): gated short convolutions, with attention in a few layers."""

from lowbit.core.arrays import ceil_div
from lowbit.core.config import Config
from lowbit.graph.builder import GraphBuilder
from lowbit.graph.model_graph import ModelGraph
from lowbit.graph.ops import Value
from lowbit.graph.specs import Activation
from lowbit.models.config import MAX_COUNT, MAX_SIZE, find_key, read_integers, read_positive, read_size
from lowbit.models.decoder import DecoderConfig, ModelFamily, build_decoder
from lowbit.models.layers import Mlp, project_qkv, read_attention_spec, read_head_dim, read_layer_types
from lowbit.models.rope import FULL_ATTENTION, read_rope

_CONV = "conv"


class Lfm2Config(DecoderConfig):
    final_norm_name = "embedding_norm"
    norm_eps_key = "norm_eps"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.tie_word_embeddings = config.get("tie_embedding", bool, self.tie_word_embeddings)
        rope_config = read_rope(config, read_head_dim(config), default_theta=1e6)
        self.max_context = rope_config.max_context
        self.attention_spec = read_attention_spec(config, rope_config.rope)
        attention_layers = set(read_integers(config, "full_attn_idxs", range(self.num_layers)))
        default_types = [FULL_ATTENTION if index in attention_layers else _CONV for index in range(self.num_layers)]
        self.layer_types = read_layer_types(config, default_types, (FULL_ATTENTION, _CONV))
        self.num_conv_taps = read_size(config, "conv_L_cache", MAX_COUNT)
        self.conv_bias = config.get("conv_bias", bool, False)
        self.mlp = Mlp(_read_intermediate_size(config), Activation.SILU, name="feed_forward")


def _read_intermediate_size(config: Config) -> int:
    """Return the MLP's size, from which `block_auto_adjust_ff_dim` takes two thirds, to multiply and round up."""
    key = find_key(config, "block_ff_dim", "intermediate_size")
    size = read_size(config, key, MAX_SIZE)
    if not config.get("block_auto_adjust_ff_dim", bool, False):
        return size
    size = 2 * size // 3
    if "block_ffn_dim_multiplier" in config:
        size = int(read_positive(config, "block_ffn_dim_multiplier") * size)
        multiple = read_size(config, "block_multiple_of", MAX_SIZE)
        size = ceil_div(size, multiple) * multiple
    if not 1 <= size <= MAX_SIZE:
        raise config.error(key, f"gives an intermediate size of {size}, which is not between 1 and {MAX_SIZE}")
    return size


def build_convolution(conv: GraphBuilder, config: Lfm2Config, x: Value) -> Value:
    size = config.hidden_size
    projected = conv.apply_column_linear("in_proj", x, 3 * size, bias=config.conv_bias)
    input_gate, output_gate, x = conv.split_columns(projected, size, size, size)
    x = conv.apply_causal_conv("conv", input_gate * x, config.num_conv_taps, bias=config.conv_bias)
    return conv.apply_row_linear("out_proj", output_gate * x, size, bias=config.conv_bias)


def build_attention(attention: GraphBuilder, config: Lfm2Config, x: Value) -> Value:
    spec = config.attention_spec
    query, key, value = project_qkv(attention, spec, x)
    query = attention.apply_rms_norm("q_layernorm", query, eps=config.norm_eps, size=spec.head_dim)
    key = attention.apply_rms_norm("k_layernorm", key, eps=config.norm_eps, size=spec.head_dim)
    x = attention.apply_attention(spec, query, attention.write_kv_cache(spec, key, value))
    return attention.apply_row_linear("out_proj", x, config.hidden_size)


def build_layer(layer: GraphBuilder, config: Lfm2Config, residual: Value) -> Value:
    x = layer.apply_rms_norm("operator_norm", residual, eps=config.norm_eps)
    if config.layer_types[layer.layer_index] == _CONV:
        residual = residual + build_convolution(layer.get_scope("conv"), config, x)
    else:
        residual = residual + build_attention(layer.get_scope("self_attn"), config, x)

    x = layer.apply_rms_norm("ffn_norm", residual, eps=config.norm_eps)
    return residual + config.mlp.build(layer, x)


def build_model(model: GraphBuilder, config: Lfm2Config) -> ModelGraph:
    return build_decoder(model, config, build_layer)


_DEFAULTS = {
    "vocab_size": 65536,
    "hidden_size": 2560,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 128000,
    "norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "conv_L_cache": 3,
    "block_auto_adjust_ff_dim": True,
    "block_ffn_dim_multiplier": 1.0,
    "block_multiple_of": 256,
}

FAMILIES = (ModelFamily("Lfm2ForCausalLM", "lfm2", Lfm2Config, build_model, _DEFAULTS),)
