"""Gemma 3's published configs, and the checkpoints that also have a vision encoder."""

import json

import numpy as np
import pytest
import transformers
from transformers.models.gemma3.modeling_gemma3 import Gemma3RotaryEmbedding

from lowbit.core.config import Config
from lowbit.models import read_architecture
from tests.support.steps import logits_of, make_torch_backend, relative_error
from tests.support.tiny import resave_config, tiny_prompt, transformers_logits, write_tiny

SMALL = {
    "architectures": ["Gemma3ForCausalLM"],
    "model_type": "gemma3_text",
    "vocab_size": 262144,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "max_position_embeddings": 32768,
    "sliding_window": 512,
    "rope_theta": 1000000,
    "rope_local_base_freq": 10000,
    "rope_scaling": None,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
}
CONFIGS = {
    "270m": SMALL
    | {"hidden_size": 640, "intermediate_size": 2048, "num_hidden_layers": 18, "_sliding_window_pattern": 6}
    | {"layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 3, "use_bidirectional_attention": False},
    "1b": SMALL | {"hidden_size": 1152, "intermediate_size": 6912, "sliding_window_pattern": 6},
    "4b": {
        "architectures": ["Gemma3ForConditionalGeneration"],
        "model_type": "gemma3",
        "text_config": {
            "model_type": "gemma3_text",
            "hidden_size": 2560,
            "intermediate_size": 10240,
            "num_hidden_layers": 34,
            "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
            "sliding_window": 1024,
        },
    },
}


@pytest.mark.parametrize("is_resaved", [False, True])
@pytest.mark.parametrize("name", CONFIGS)
def test_published_config_matches_transformers(name, is_resaved):
    expected = transformers.AutoConfig.for_model(**json.loads(json.dumps(CONFIGS[name]))).get_text_config()
    rotary = Gemma3RotaryEmbedding(expected)
    values = resave_config(CONFIGS[name]) if is_resaved else CONFIGS[name]
    architecture = read_architecture(Config("config.json", values))
    assert architecture.max_context == expected.max_position_embeddings
    assert architecture.vocab_size == expected.vocab_size
    assert architecture.config.tie_word_embeddings
    for spec, layer_type in zip(architecture.config.attention_specs, expected.layer_types, strict=True):
        assert spec.sliding_window == (expected.sliding_window if layer_type == "sliding_attention" else None)
        assert spec.query_size == expected.num_attention_heads * expected.head_dim
        assert spec.kv_size == expected.num_key_value_heads * expected.head_dim
        assert spec.scale == expected.query_pre_attn_scalar**-0.5
        np.testing.assert_allclose(spec.rope.frequencies, getattr(rotary, f"{layer_type}_inv_freq"), rtol=1e-5)


@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize("original_names", [True, False])
def test_multimodal_checkpoint_runs_on_text(tmp_path, original_names, is_tied):
    write_tiny(tmp_path, "gemma3", original_names=original_names, tie_word_embeddings=is_tied)
    assert_matches_transformers(tmp_path)


def assert_matches_transformers(directory):
    prompt = tiny_prompt() % 100
    expected = transformers_logits(directory, prompt)
    assert relative_error(logits_of(directory, make_torch_backend, prompt), expected, axis=-1).max() < 1e-4


def test_top_level_key_does_not_replace_text_default(tmp_path):
    write_tiny(tmp_path, "gemma3")
    path = tmp_path / "config.json"
    values = json.loads(path.read_text())
    values["text_config"].pop("rms_norm_eps", None)
    path.write_text(json.dumps(values | {"rms_norm_eps": 0.1}))
    assert_matches_transformers(tmp_path)


def test_theta_of_layer_type_has_precedence_over_top_level_theta(tmp_path):
    by_type = {f"{name}_attention": {"rope_type": "default", "rope_theta": 50.0} for name in ("full", "sliding")}
    scaling = {"rope_type": "linear", "factor": 4.0}
    write_tiny(tmp_path, "gemma3_text", rope_theta=1000.0, rope_scaling=scaling, rope_parameters=by_type)
    assert_matches_transformers(tmp_path)
