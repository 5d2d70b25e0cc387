"""Reading a config: defaults, context, and refusals by name."""

import contextlib
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lowbit.core.config import Config
from lowbit.core.errors import LowbitError
from lowbit.models import read_architecture
from lowbit.models.layers import Moe
from lowbit.models.registry import list_families
from tests.support.tiny import FAMILIES, VISION_FAMILIES, describe_config, resave_config, tiny_config

YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 100}
LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}


def read_tiny(family="llama", **values):
    return read_architecture(Config("config.json", tiny_config(family) | values))


def read_rope(**values):
    return read_tiny(**values).config.attention_specs[0].rope


@pytest.mark.parametrize("family", FAMILIES)
def test_defaults_match_transformers(family):
    values = {"model_type": family} | {
        "deepseek_v2": {"num_experts_per_tok": 6},  # it has no default
        "qwen2": {"use_sliding_window": True},
        "qwen3_moe": {"use_sliding_window": True, "mlp_only_layers": [0]},
    }.get(family, {})
    assert describe_config(values) == describe_config(resave_config(values))


@pytest.mark.parametrize("family", FAMILIES)
def test_resaved_config_equals_original(family):
    assert describe_config(resave_config(tiny_config(family))) == describe_config(tiny_config(family))


def test_every_family_has_tiny_config():
    assert set(list_families()) == {*FAMILIES, *VISION_FAMILIES, "gemma3"}  # test_gemma3.py covers the last


@pytest.mark.parametrize(
    ("scaling", "context"),
    [(None, 256), ({}, 256), ({"type": "linear", "factor": 2.5}, 640), (LLAMA3, 256), (YARN, 400)],
)
def test_context_follows_vllm(scaling, context):
    assert read_tiny(rope_scaling=scaling).max_context == context


def test_scaling_added_to_saved_config_preserves_theta():
    actual = read_rope(rope_parameters={"rope_type": "default", "rope_theta": 1e6}, rope_scaling=YARN)
    assert np.array_equal(actual.frequencies, read_rope(rope_parameters=YARN | {"rope_theta": 1e6}).frequencies)
    assert not np.array_equal(actual.frequencies, read_rope(rope_parameters=YARN).frequencies)


def test_yarn_applies_vllm_keys():
    rope = read_rope(rope_scaling=YARN | {"attn_factor": 0.5, "extrapolation_factor": 0, "finetuned": True})
    assert rope.amplitude == pytest.approx(0.5 * (1 + 0.1 * math.log(4)))
    assert rope.frequencies == pytest.approx(1e4 ** -(np.arange(8) / 8) / 4)


@pytest.mark.parametrize(("top_k", "normalize", "scale"), [(3, True, 1.0), (1, False, 2.5)])
def test_deepseek_v2_normalizes_or_scales(top_k, normalize, scale):
    routing = read_tiny("deepseek_v2", norm_topk_prob=True, num_experts_per_tok=top_k).config.feed_forwards[1].routing
    assert (routing.normalize, routing.scale) == (normalize, scale)


def test_deepseek_reads_moe_layer_freq_without_shared_experts():
    config = read_tiny("deepseek_v2", num_hidden_layers=5, moe_layer_freq=2, n_shared_experts=None).config
    assert [index for index, layer in enumerate(config.feed_forwards) if isinstance(layer, Moe)] == [2, 4]
    assert config.num_shared_experts == 0


def test_registry_finds_family_by_class_name_or_model_type():
    assert read_tiny(model_type=None, architectures=["LLaMAForCausalLM"]).name == read_tiny().name == "LlamaForCausalLM"


@pytest.mark.parametrize(
    ("family", "values", "message"),
    [
        ("llama", {"model_type": "gpt2"}, "gpt2"),
        ("llama", {"model_type": None}, "model_type"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ("llama", {"architectures": ["MistralForCausalLM"]}, "model_type"),
        ("llama", {"hidden_act": "gelu"}, "gelu"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention_config"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ("llama", {"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ("llama", {"rope_parameters": {"full_attention": YARN}}, "full_attention"),
        ("llama", {"rope_scaling": {"factor": 2}}, "type"),
        ("llama", {"rope_scaling": {"type": "linear"}}, "factor"),
        ("llama", {"rope_scaling": YARN | {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ("llama", {"rope_scaling": YARN | {"factor": 1e20}}, "factor"),
        ("llama", {"rope_scaling": LLAMA3 | {"low_freq_factor": 5}}, "high_freq_factor"),
        ("llama", {"rope_theta": 0}, "rope_theta"),
        ("llama", {"num_key_value_heads": 3}, "num_key_value_heads"),
        ("llama", {"head_dim": 15}, "head_dim"),
        ("llama", {"head_dim": 10**12}, "head_dim"),
        ("llama", {"num_hidden_layers": 10**12}, "num_hidden_layers"),
        ("llama", {"max_position_embeddings": 10**12}, "max_position_embeddings"),
        ("llama", {"vocab_size": -1}, "vocab_size"),
        ("llama", {"layer_types": ["sliding_attention"] * 2}, "sliding_attention"),
        ("qwen3", {"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ("qwen3", {"layer_types": ["full_attention"]}, "layer_types"),
        ("granite", {"logits_scaling": 0}, "logits_scaling"),
        ("mixtral", {"num_local_experts": 10**12}, "num_local_experts"),
        ("mixtral", {"num_experts_per_tok": 7}, "num_experts_per_tok"),
        ("qwen3_moe", {"mlp_only_layers": ["0"]}, "mlp_only_layers"),
        ("deepseek_v2", {"topk_method": "random"}, "random"),
        ("deepseek_v3", {"scoring_func": "tanh"}, "tanh"),
        ("deepseek_v3", {"n_group": 5}, "n_group"),
        ("deepseek_v3", {"n_group": 12}, "n_group"),
        ("deepseek_v3", {"topk_group": 5}, "topk_group"),
        ("deepseek_v3", {"num_experts_per_tok": 7}, "num_experts_per_tok"),
        ("deepseek_v3", {"qk_rope_head_dim": 7}, "qk_rope_head_dim"),
        ("deepseek_v3", {"hidden_act": "gelu", "first_k_dense_replace": 0}, "gelu"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"hidden_activation": "relu"}, "relu"),
        ("gemma3_text", {"rope_parameters": YARN}, "rope_type"),
        ("gemma3_text", {"rope_parameters": {"sliding_attention": {"rope_type": "proportional"}}}, "proportional"),
        ("gemma3_text", {"rope_local_base_freq": 1}, "rope_local_base_freq"),
        ("gemma3_text", {"sliding_window": None}, "sliding_window"),
        ("lfm2", {"layer_types": ["conv", "sliding_attention"]}, "sliding_attention"),
        ("lfm2", {"conv_L_cache": 0}, "conv_L_cache"),
        ("lfm2", {"block_auto_adjust_ff_dim": True, "block_ff_dim": 1}, "block_ff_dim"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers"),
        ("smollm3", {"no_rope_layers": [1, 3]}, "no_rope_layers"),
        ("olmo2", {"layer_types": ["sliding_attention"] * 2}, "sliding_attention"),
    ],
)
def test_invalid_config_is_refused_by_name(family, values, message):
    with pytest.raises(LowbitError, match=rf"config\.json.*{message}"):
        read_tiny(family, **values)


KEYS = sorted(
    {key for family in FAMILIES for key in tiny_config(family)}
    | {"architectures", "layer_types", "mlp_only_layers", "rope_parameters", "rope_theta", "moe_layer_freq"}
    | {"no_rope_layers", "full_attn_idxs", "block_ff_dim", "block_ffn_dim_multiplier", "block_multiple_of"}
)
ROPE_KEYS = [*YARN, *LLAMA3, "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "extrapolation_factor", "rope_theta"]
INVALID_VALUES = st.sampled_from(
    [None, True, -1, 0, 1, 3, 0.5, 1e-300, 1e29, 1e300, 10**400, math.nan, "", "x", [], [[]], {}]
)


@pytest.mark.filterwarnings("error")
@settings(max_examples=400)
@given(
    st.sampled_from(list(FAMILIES)),
    st.dictionaries(st.sampled_from(KEYS), INVALID_VALUES, max_size=2),
    st.sampled_from([YARN, LLAMA3]),
    st.dictionaries(st.sampled_from(ROPE_KEYS), INVALID_VALUES, max_size=2),
)
def test_random_config_is_valid_or_refused(family, values, scaling, changes):
    with contextlib.suppress(LowbitError):
        architecture = read_tiny(family, **values, rope_scaling=scaling | changes)
        assert 1 <= architecture.max_context < 2**31
        config = architecture.config
        specs = getattr(config, "attention_specs", None) or [config.attention_spec]
        assert all(np.isfinite(spec.rope.frequencies).all() for spec in specs if spec.rope)
