"""Every scheme in dense and expert layers, and every routing method, against plain NumPy."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lowbit.core.arrays import BFLOAT16, FLOAT8, ceil_div, pack_fields
from lowbit.core.scheme import FP8_MAX, ActivationQuantization, Scheme
from lowbit.core.weight import TensorRef, Weight, WeightRef, WeightRole
from lowbit.graph.ops import Activate, Experts, Linear
from lowbit.graph.specs import Activation, GatedMlp, Routing
from tests.support.steps import apply_ops, each_backend, relative_error

pytestmark = each_backend

HIDDEN_SIZE = 168
INTERMEDIATE_SIZE = 136
SCHEMES = {
    "bf16": (Scheme("float", 16), ()),
    "f32": (Scheme("float", 32), ()),
    "w4a16": (Scheme("int", 4, 128), ()),
    "w4a16-asymmetric": (Scheme("int", 4, 32), ("zeros",)),
    "w4a16-act-order": (Scheme("int", 4, 64), ("zeros", "scattered")),
    "w8a16": (Scheme("int", 8), ()),
    "w8a16-asymmetric": (Scheme("int", 8, 64), ("zeros",)),
    "w8a8": (Scheme("int", 8, None, ActivationQuantization("int", peak=127.5)), ()),
    "w8a8-static": (Scheme("int", 8, None, ActivationQuantization("int", static=True)), ()),
    "w4a8": (Scheme("int", 4, 128, ActivationQuantization("int")), ()),
    "fp8-weights": (Scheme("fp8", 8), ()),
    "fp8": (Scheme("fp8", 8, None, ActivationQuantization("fp8", peak=FP8_MAX)), ()),
    "fp8-static": (Scheme("fp8", 8, None, ActivationQuantization("fp8", static=True, peak=FP8_MAX)), ()),
    "fp8-block": (Scheme("fp8", 8, 128, ActivationQuantization("fp8", group_size=128, peak=FP8_MAX)), ()),
}


def random_weight(rng, name, rows, columns):
    scheme, traits = SCHEMES[name]
    if scheme.kind == "float":
        values = rng.normal(0, columns**-0.5, (rows, columns))
        return Weight.from_floats(name, values.astype(BFLOAT16 if scheme.bits == 16 else np.float32))
    group = scheme.group_size or columns
    levels = 2**scheme.bits
    scales = rng.uniform(2, 4, (rows, ceil_div(columns, group))) / levels / columns**0.5
    if scheme.kind == "int":
        codes = pack_fields(rng.integers(0, levels, (rows, columns), np.uint8), scheme.bits)
    else:
        codes = rng.normal(0, 70, (rows, columns)).astype(FLOAT8)
    static = scheme.activations and scheme.activations.static
    return Weight(
        name,
        scheme,
        columns,
        codes,
        scales.astype(np.float16),
        zeros=rng.integers(0, levels, scales.shape, np.uint8) if "zeros" in traits else None,
        group_index=rng.permutation(columns).astype(np.int32) // group if "scattered" in traits else None,
        input_scale=float(np.float32(rng.uniform(0.02, 0.03))) if static else 1.0,
        input_zero=int(rng.integers(-20, 20)) if static and scheme.kind == "int" else 0,
    )


def random_mlp(rng, name):
    return GatedMlp(
        *(
            random_weight(rng, name, *shape)
            for shape in [
                (INTERMEDIATE_SIZE, HIDDEN_SIZE),
                (INTERMEDIATE_SIZE, HIDDEN_SIZE),
                (HIDDEN_SIZE, INTERMEDIATE_SIZE),
            ]
        )
    )


def quantize_inputs(token, weight):
    quantization = weight.scheme.activations
    groups = []
    for start in range(0, len(token), quantization.group_size or len(token)):
        group = token[start:][: quantization.group_size]
        scale = np.float32(weight.input_scale if quantization.static else np.abs(group).max() / quantization.peak or 1)
        if quantization.kind == "int":
            codes = np.clip(np.rint(group / scale + weight.input_zero), -128, 127) - weight.input_zero
        else:
            codes = np.clip(group / scale, -448, 448).astype(FLOAT8).astype(np.float32)
        groups.append(codes * scale)
    return np.concatenate(groups)


def compute_linear(weight, token, reference):
    is_quantized = weight.scheme.activations and not reference
    return weight.dequantize() @ (quantize_inputs(token, weight) if is_quantized else token)


def compute_mlp(mlp, token, reference):
    gate = compute_linear(mlp.gate, token, reference)
    up = compute_linear(mlp.up, token, reference)
    return compute_linear(mlp.down, gate / (1 + np.exp(-gate)) * up, reference)


def compute_experts(router, routing, experts, token, reference, score_bias=None):
    logits = router.dequantize().astype(np.float64) @ token
    scores = np.exp(logits) / np.exp(logits).sum() if routing.scoring == "softmax" else 1 / (1 + np.exp(-logits))
    biased_scores = scores if score_bias is None else scores + score_bias
    groups = np.split(np.arange(len(experts)), routing.num_groups)
    groups.sort(key=lambda group: -sum(sorted(biased_scores[group])[-routing.group_score_terms :]))
    candidates = np.concatenate(groups[: routing.top_k_groups])
    selected = sorted(candidates, key=lambda index: (-biased_scores[index], index))[: routing.top_k]
    factor = routing.scale / (scores[selected].sum() if routing.normalize else 1)
    return sum(factor * scores[index] * compute_mlp(experts[index], token, reference) for index in selected)


def build_mlp(mlp, x):
    gate, up, down = map(WeightRef.from_weight, mlp)
    return Linear(Activate(Linear(x, gate), Activation.SILU) * Linear(x, up), down)


def build_experts(router, routing, experts, x, score_bias=None):
    router_logits = Linear(x, WeightRef.from_weight(router, WeightRole.ROUTER))
    refs = [GatedMlp(*(WeightRef.from_weight(weight, WeightRole.EXPERT) for weight in mlp)) for mlp in experts]
    bias = None if score_bias is None else TensorRef("bias", score_bias.shape, score_bias.nbytes, score_bias.copy)
    return Experts(x, router_logits, routing, refs, score_bias=bias)


def make_inputs(rng, num_tokens=21):
    """Return tokens of very different magnitudes, so that a shared quantization scale would cause large errors."""
    return (rng.normal(size=(num_tokens, HIDDEN_SIZE)) * rng.uniform(0.1, 2, (num_tokens, 1))).astype(np.float32)


@pytest.mark.parametrize("reference", [True, False])
@pytest.mark.parametrize("layer", ["mlp", "experts"])
@pytest.mark.parametrize("name", SCHEMES)
def test_every_scheme_runs_in_dense_and_expert_layers(make_backend, name, layer, reference):
    rng = np.random.default_rng(0)
    x = make_inputs(rng)
    experts = [random_mlp(rng, name) for _ in range(4)]
    router = random_weight(rng, "f32", 4, HIDDEN_SIZE)
    if layer == "mlp":
        build = partial(build_mlp, experts[0])
        expected = [compute_mlp(experts[0], token, reference) for token in x]
    else:
        build = partial(build_experts, router, Routing(2), experts)
        expected = [compute_experts(router, Routing(2), experts, token, reference) for token in x]
    errors = relative_error(apply_ops(make_backend, build, x, reference=reference), np.array(expected), axis=-1)
    scheme, _ = SCHEMES[name]
    if reference:
        assert errors.max() < 1e-5
    else:  # A weight-only layer may quantize its inputs in groups. The median tolerates a code that is off by 1.
        assert np.median(errors) < (1e-4 if scheme.activations or scheme.kind == "float" else 0.03)


@settings(max_examples=15)
@given(st.data())
def test_routing_matches_numpy_with_mixed_schemes(make_backend, data):
    rng = np.random.default_rng(data.draw(st.integers(0, 999)))
    num_groups = data.draw(st.integers(1, 4))
    group_size = data.draw(st.integers(2, 3))
    top_k_groups = data.draw(st.integers(1, num_groups))
    num_experts = num_groups * group_size
    routing = Routing(
        top_k=data.draw(st.integers(1, top_k_groups * group_size)),
        scoring=data.draw(st.sampled_from(["softmax", "sigmoid"])),
        num_groups=num_groups,
        top_k_groups=top_k_groups,
        group_score_terms=data.draw(st.sampled_from([1, 2])),
        normalize=data.draw(st.booleans()),
        scale=data.draw(st.sampled_from([1.0, 2.5])),
    )
    score_bias = rng.normal(-0.5, 0.3, num_experts).astype(np.float32) if data.draw(st.booleans()) else None
    router = random_weight(rng, "f32", num_experts, HIDDEN_SIZE)
    x = make_inputs(rng, 6)
    if data.draw(st.booleans()):
        router.codes[:] = 0  # every choice is a tie
    experts = [random_mlp(rng, name) for name in rng.choice(list(SCHEMES), num_experts)]
    actual = apply_ops(make_backend, partial(build_experts, router, routing, experts, score_bias=score_bias), x)
    expected = np.array([compute_experts(router, routing, experts, token, True, score_bias) for token in x])
    assert relative_error(actual, expected, axis=-1).max() < 1e-5


@pytest.mark.parametrize("name", ["w8a8", "fp8-block"])
def test_zero_token_quantizes_to_zeros(make_backend, name):
    weight = WeightRef.from_weight(random_weight(np.random.default_rng(0), name, 5, HIDDEN_SIZE))
    zeros = np.zeros((2, HIDDEN_SIZE), np.float32)
    assert not apply_ops(make_backend, partial(Linear, weight=weight), zeros, reference=False).any()
