"""Tiny random models against transformers."""

import numpy as np
import pytest
import torch

from tests.support.steps import (
    ALL_BACKENDS,
    logits_of,
    make_ascend_backend,
    make_batch,
    make_cuda_backend,
    relative_error,
    running,
    torch_and_best_cpu,
)
from tests.support.tiny import FAMILIES, VISION_FAMILIES, edit_config, tiny_prompt, transformers_logits, write_tiny

PROMPT = tiny_prompt()
SHORT_PROMPT = tiny_prompt(8) % 100  # without image placeholders
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
SLIDING = {"use_sliding_window": True, "sliding_window": 9}
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"]}
ODD = {"hidden_size": 75, "intermediate_size": 37, "num_attention_heads": 3, "num_key_value_heads": 1}
ODD_LATENT = {"num_key_value_heads": 3, "q_lora_rank": 21, "kv_lora_rank": 19, "moe_intermediate_size": 11}
ROPE_BY_TYPE = {
    "full_attention": YARN | {"rope_theta": 300.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
}
LFM2_ORIGINAL = {
    "layer_types": None,
    "full_attn_idxs": [0],
    "tie_embedding": False,
    "block_auto_adjust_ff_dim": True,
    "block_ff_dim": 100,
    "block_multiple_of": 16,
}

CASES = {family: (family, {}) for family in FAMILIES} | {
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "tied-bfloat16": ("llama", {"tie_word_embeddings": True, "dtype": torch.bfloat16}),
    "float16": ("llama", {"dtype": torch.float16, "rms_norm_eps": 0.01}),
    "odd-head-20": ("llama", ODD | {"head_dim": 20}),
    "odd-head-80": ("qwen3", ODD | {"head_dim": 80, "attention_bias": True, "rms_norm_eps": 0.01}),
    "odd-head-2": ("qwen2", ODD | {"head_dim": 2, "num_key_value_heads": 3}),
    "odd-experts": ("mixtral", ODD | {"head_dim": 6, "num_local_experts": 5, "num_experts_per_tok": 5}),
    "odd-latent": ("deepseek_v3", ODD | ODD_LATENT | {"qk_nope_head_dim": 5, "qk_rope_head_dim": 6, "v_head_dim": 7}),
    "one-layer": ("llama", {"num_hidden_layers": 1}),
    "theta": ("llama", {"rope_theta": 50}),
    "theta-in-parameters": ("llama", {"rope_theta": 50, "rope_parameters": {"rope_type": "default", "rope_theta": 9}}),
    "linear": ("llama", {"rope_scaling": {"type": "linear", "factor": 3}}),
    "llama3": ("llama", {"rope_theta": 100.0, "rope_scaling": LLAMA3 | {"rope_type": "llama3"}}),
    "yarn": ("qwen2", {"rope_parameters": YARN | {"rope_theta": 100.0}}),
    "yarn-old-keys": ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 4.0}}),
    "yarn-implied-factor": ("qwen2", {"rope_scaling": YARN | {"factor": None}}),
    "yarn-outer-original": ("qwen2", {"rope_scaling": YARN, "original_max_position_embeddings": 16}),
    "yarn-betas": ("qwen3", {"rope_scaling": YARN | {"beta_fast": 4.0, "beta_slow": 0.5, "truncate": False}}),
    "yarn-attention-factor": ("llama", {"rope_scaling": YARN | {"attention_factor": 0.8}}),
    "yarn-mscales": ("llama", {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.7}}),
    "yarn-one-mscale": ("deepseek_v2", {"rope_scaling": YARN | {"mscale": 2.0}}),
    "yarn-latent": ("deepseek_v3", {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}}),
    "window-null": ("mistral", {"sliding_window": None}),
    "window-1": ("mistral", {"sliding_window": 1}),
    "window-mistral-listed": ("mistral", ALTERNATING | {"head_dim": 16}),
    "window-mixtral": ("mixtral", {"sliding_window": 33}),
    "window-unused": ("qwen2", {"sliding_window": 9, "max_window_layers": 0}),
    "window-later-layers": ("qwen2", SLIDING | {"max_window_layers": 1}),
    "window-listed": ("qwen3", SLIDING | ALTERNATING),
    "window-qwen3-moe": ("qwen3_moe", SLIDING | {"max_window_layers": 2}),
    "granite-biases": ("granite", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "some-layers-dense": (
        "qwen3_moe",
        {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3], "norm_topk_prob": True},
    ),
    "v2-lite": ("deepseek_v2", {"q_lora_rank": None, "topk_method": "greedy", "rms_norm_eps": 0.01}),
    "v2-biases": ("deepseek_v2", {"attention_bias": True, "mlp_bias": True, "first_k_dense_replace": 0}),
    "v3-neox-rope": ("deepseek_v3", {"rope_interleave": False, "norm_topk_prob": False, "n_group": 1, "topk_group": 1}),
    "gemma3-linear": ("gemma3_text", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    "gemma3-rope-by-type": ("gemma3_text", {"rope_parameters": ROPE_BY_TYPE, "attention_bias": True}),
    "gemma3-untied": ("gemma3_text", {"tie_word_embeddings": False, "layer_types": ALTERNATING["layer_types"][::-1]}),
    "gemma3-pattern": ("gemma3_text", {"num_hidden_layers": 7, "sliding_window_pattern": 3}),
    "lfm2-biases": ("lfm2", ODD | {"head_dim": 20, "conv_bias": True, "conv_L_cache": 5, "norm_eps": 0.01}),
    "lfm2-original-keys": ("lfm2", LFM2_ORIGINAL | {"block_ffn_dim_multiplier": 1.3}),
    "smollm3-window": ("smollm3", SLIDING | {"no_rope_layers": [0, 1], "mlp_bias": True, "attention_bias": True}),
    "olmo2-biases": ("olmo2", ODD | {"head_dim": 20, "attention_bias": True, "rms_norm_eps": 0.01}),
    **{
        f"{family}-stacked": (family, {"original_names": False})
        for family in ("mixtral", "qwen3_moe", "granitemoe", "deepseek_v3")
    },
}


@pytest.fixture(scope="module", params=CASES)
def model(request, tmp_path_factory):
    family, settings = CASES[request.param]
    directory = write_tiny(tmp_path_factory.mktemp(family), family, **settings)
    return directory, transformers_logits(directory, PROMPT)


@torch_and_best_cpu
def test_reference_matches_transformers(make_backend, model):
    directory, expected = model
    assert relative_error(logits_of(directory, make_backend, PROMPT), expected, axis=-1).max() < 1e-4


@torch_and_best_cpu
def test_fast_path_preserves_float_precision(make_backend, model):
    directory, expected = model
    logits = logits_of(directory, make_backend, PROMPT, reference=False)
    assert np.median(relative_error(logits, expected, axis=-1)) < 0.01


@pytest.fixture(scope="module", params=[*FAMILIES, *VISION_FAMILIES])
def short_model(request, tmp_path_factory):
    """Return a model whose window is shorter than `SHORT_PROMPT`, and transformers' logits."""
    family = request.param
    settings = {"sliding_window": 5} if "sliding_window" in FAMILIES.get(family, {}) else {}
    directory = write_tiny(tmp_path_factory.mktemp(family), family, **settings)
    return directory, transformers_logits(directory, SHORT_PROMPT)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Triton's interpreter computes on uninitialized padding rows
@pytest.mark.parametrize("make_backend", ALL_BACKENDS)
def test_prefill_and_decode_match_transformers_on_every_backend(make_backend, short_model):
    directory, expected = short_model
    is_16_bit = make_backend in (make_cuda_backend, make_ascend_backend)
    with running(directory, make_backend, reference=not is_16_bit) as model:
        prefill = model(make_batch((SHORT_PROMPT[:-1], 0, [1])))
        decode = model(make_batch((SHORT_PROMPT[-1:], len(SHORT_PROMPT) - 1, [1])))
    errors = relative_error(np.concatenate([prefill, decode]), expected, axis=-1)
    assert errors.max() < {make_cuda_backend: 0.01, make_ascend_backend: 0.05}.get(make_backend, 1e-4)


@torch_and_best_cpu
@pytest.mark.parametrize(
    ("family", "wrong_settings"),
    [
        ("llama", {"rope_theta": 12000}),
        ("mistral", {"sliding_window": 20}),
        ("qwen3_moe", {"norm_topk_prob": True}),
        ("deepseek_v2", {"topk_group": 3}),
        ("deepseek_v3", {"rope_interleave": False}),
        ("gemma3_text", {"rope_local_base_freq": 120}),
        ("gemma3_text", {"query_pre_attn_scalar": 32}),
        ("lfm2", {"rope_theta": 1200}),
        ("smollm3", {"no_rope_layer_interval": 3}),
        ("olmo2", {"rope_theta": 12000}),
    ],
)
def test_small_config_change_exceeds_tolerance(make_backend, tmp_path, family, wrong_settings):
    expected = transformers_logits(write_tiny(tmp_path, family), PROMPT)
    edit_config(tmp_path, **wrong_settings)
    assert relative_error(logits_of(tmp_path, make_backend, PROMPT), expected) > 1e-2
