"""Checkpoints that real quantizers wrote, against the logits stored beside them."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from lowbit.formats.source import Checkpoint
from lowbit.graph.builder import GraphBuilder
from tests.support.steps import apply_ops, each_backend, logits_of, relative_error

FIXTURES = Path(__file__).parents[1] / "fixtures"

# The fixtures' README: 2.5 times its "int8/32" column or, with declared input quantization, 1.8 times "act bf16".
FAST_BOUNDS = {
    "llama_awq_w4g128": 2.5 * 0.021,
    "qwen2_awq_w4g64_tied": 2.5 * 0.013,
    "llama_gptq_w4g64_actorder": 2.5 * 0.018,
    "llama_gptq_w8g128": 2.5 * 0.017,
    "llama_gptq_v2_w4g32": 2.5 * 0.014,
    "llama_ct_w4a16_asym_actorder": 2.5 * 0.019,
    "llama_ct_w8a8_static": 1.8 * 0.064,
    "llama_ct_fp8_dynamic": 1.8 * 0.065,
    "qwen3_ct_fp8_block": 1.8 * 0.064,
    "deepseek_v2_ct_w4a16": 2.5 * 0.037,
    "deepseek_v2_lite_modelslim_w8a8": 1.8 * 0.038,
}

pytestmark = [each_backend, pytest.mark.parametrize("name", FAST_BOUNDS)]


def load_expected(name):
    return load_file(FIXTURES / name / "expected.safetensors")


def test_reference_matches_weight_only_logits(make_backend, name):
    expected = load_expected(name)
    logits = logits_of(FIXTURES / name, make_backend, expected["input_ids"][0])
    bound = 1e-2 if "modelslim" in name else 1e-5  # its `deq_scale` is rounded
    assert relative_error(logits, expected.get("logits_weight_only", expected["logits"])[0]) < bound


def test_fast_path_is_within_bound(make_backend, name):
    expected = load_expected(name)
    logits = logits_of(FIXTURES / name, make_backend, expected["input_ids"][0], reference=False)
    assert np.median(relative_error(logits, expected["logits"][0], axis=-1)) < FAST_BOUNDS[name]


def test_probed_layers_quantize_inputs_as_declared(make_backend, name):
    checkpoint = Checkpoint(FIXTURES / name)
    errors = measure_probe_errors(make_backend, checkpoint, load_expected(name), reference=checkpoint.weight_only)
    assert errors
    assert max(errors.values()) < 1e-5, errors


def measure_probe_errors(make_backend, checkpoint, expected, *, reference):
    """Return the relative error of each linear layer whose input and output are in `expected`."""
    modules = [key.removeprefix("probe.").removesuffix(".input") for key in expected if key.endswith(".input")]
    errors = {}
    for module in modules:
        x = expected[f"probe.{module}.input"].astype(np.float32)
        y = expected[f"probe.{module}.output"].astype(np.float32)
        has_bias = checkpoint.has_tensor(f"{module}.bias")
        build = partial(GraphBuilder(checkpoint).apply_linear, module, size=y.shape[1], bias=has_bias)
        errors[module] = relative_error(apply_ops(make_backend, build, x, reference=reference), y)
    return errors
