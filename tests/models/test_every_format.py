"""Every format's files, through a model with dense and expert layers, on both back ends."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.support.steps import logits_of, relative_error, torch_and_best_cpu
from tests.support.tiny import tiny_prompt, transformers_logits, write_tiny
from tests.support.writers import WRITERS, write_checkpoint

PROMPT = tiny_prompt(20)

# The fast path's median error comes from input quantization. The first key that a writer's name contains applies.
FAST_BOUNDS = {
    "fp8-weights": 0.015,  # only the head's, to int8
    "fp8": 0.13,  # to three bits of mantissa
    "static": 0.1,  # to int8, with one scale for all tokens
    **dict.fromkeys(("f16", "f32"), 0.001),  # not at all, but the cache has 16 bits
    "": 0.035,  # to int8, with a scale for each token
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Return DeepSeek, which has the most layer types: latent attention, a dense MLP, and shared and routed experts."""
    settings = {"n_routed_experts": 4, "num_experts_per_tok": 2, "topk_method": "greedy", "q_lora_rank": 32}
    directory = write_tiny(tmp_path_factory.mktemp("original"), "deepseek_v2", attention_bias=True, **settings)
    return json.loads((directory / "config.json").read_text()), load_file(directory / "model.safetensors")


@pytest.fixture(scope="module", params=WRITERS)
def model(request, original, tmp_path_factory):
    """Return a quantized directory, transformers' logits for its dequantized weights, and the fast path's bound."""
    config, tensors = original
    directory = tmp_path_factory.mktemp(request.param)
    float_directory = tmp_path_factory.mktemp("float")
    dequantized = write_checkpoint(directory, config, tensors, WRITERS[request.param])
    write_checkpoint(float_directory, config, dequantized, WRITERS["f32"])
    bound = next(bound for word, bound in FAST_BOUNDS.items() if word in request.param)
    return directory, transformers_logits(float_directory, PROMPT), bound


@torch_and_best_cpu
def test_format_runs_in_every_layer_type(make_backend, model):
    directory, expected, fast_bound = model
    assert relative_error(logits_of(directory, make_backend, PROMPT), expected, axis=-1).max() < 1e-4
    fast = logits_of(directory, make_backend, PROMPT, reference=False)
    assert np.median(relative_error(fast, expected, axis=-1)) < fast_bound
