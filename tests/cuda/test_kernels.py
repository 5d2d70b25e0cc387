"""Each kernel against the PyTorch back end, at sizes that fill no tile."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lowbit.backends.cuda.target import Target
from lowbit.core.arrays import FLOAT8
from lowbit.core.batch import EncoderBatch, Segments
from lowbit.core.scheme import ActivationQuantization, Scheme
from lowbit.core.weight import Weight, WeightRole
from lowbit.graph.backend import Precision
from lowbit.graph.model_graph import LOGITS, ModelGraph
from lowbit.graph.ops import CausalConv, EncoderAttention, Input, Linear, Norm
from lowbit.graph.specs import Activation, AttentionSpec, LatentAttentionSpec, Routing
from tests.cuda import cases
from tests.cuda.cases import SCHEMES, apply_experts, make_random_mlp, make_rope, random_rows, random_weight, to_ref
from tests.cuda.targets import AMPERE, HOPPER, kernel_backend
from tests.support.steps import (
    LoadedGraph,
    apply_ops,
    embed_rows,
    make_batch,
    make_torch_backend,
    relative_error,
    run_to_completion,
)

ROUNDING = 1e-3  # twice float16's largest relative error


def measure_error(build, x, target=HOPPER):
    backends = partial(kernel_backend, target=target), make_torch_backend
    return relative_error(*(apply_ops(make_backend, build, x, reference=False) for make_backend in backends))


def apply_linear(weight, role=WeightRole.LINEAR):
    return lambda x: Linear(x, to_ref(weight, role))


def add_residual(build):
    return lambda x: x + build(x) * 0.5


@pytest.mark.parametrize("name", SCHEMES)
@pytest.mark.parametrize(("count", "rows", "columns"), [(19, 70, 148), (2, 5, 1100)], ids=["ragged", "split"])
def test_linear_matches_reference(name, count, rows, columns):
    assert measure_error(apply_linear(random_weight(name, rows, columns)), random_rows(count, columns)) < ROUNDING


@settings(max_examples=15)
@given(st.sampled_from(list(SCHEMES)), st.integers(1, 140), st.integers(2, 70))
def test_linear_with_residual_matches_reference_at_any_shape(name, count, size):
    weight = random_weight(name, size, size, bias=count % 2)
    assert measure_error(add_residual(apply_linear(weight)), random_rows(count, size)) < ROUNDING


@pytest.mark.parametrize("name", ["w4-g128", "w4-g24", "w4-g64-act-order", "w8-g64-zeros", "fp8-weights"])
def test_dequantized_mlp_matches_reference(name, monkeypatch):
    monkeypatch.setattr("lowbit.backends.cuda.matmul._MAX_DECODED_ROWS", 0)
    mlp = make_random_mlp(name, 0, hidden_size=140, intermediate_size=43)
    assert measure_error(partial(cases.apply_mlp, mlp), random_rows(3, 140)) < 2e-3


@pytest.mark.parametrize("name", [name for name in SCHEMES if "fp8" in name])
def test_fp8_runs_without_fp8_tensor_cores(name):
    assert measure_error(apply_linear(random_weight(name, 9, 200)), random_rows(3, 200), AMPERE) < ROUNDING


def test_fp8_decodes_every_value_and_rounds_ties_to_even():
    codes = np.setdiff1d(np.arange(256), [0x7F, 0xFF]).astype(np.uint8).view(FLOAT8)[:, None]
    values = np.sort(codes.astype(np.float32), axis=0)
    x = np.concatenate([(values[1:] + values[:-1]) / 2, [[500], [-500]]], dtype=np.float32)
    scheme = Scheme("fp8", 8, None, ActivationQuantization("fp8", static=True))
    head = apply_linear(Weight("all", scheme, 1, codes, np.ones((254, 1), np.float32)), WeightRole.HEAD)
    actual = apply_ops(partial(kernel_backend, target=AMPERE), head, x, reference=False)
    assert np.array_equal(actual, x.clip(-448, 448).astype(FLOAT8).astype(np.float32) @ codes.astype(np.float32).T)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("name", ["w8a8", "w8a8-static", "fp8-dynamic"])
def test_input_quantization_propagates_nan(name):
    x = random_rows(2, 40)
    x[1, 3] = np.nan
    y = apply_ops(kernel_backend, apply_linear(random_weight(name, 8, 40)), x, reference=False)
    assert np.isfinite(y[0]).all()
    assert np.isnan(y[1]).all()


@pytest.mark.parametrize("index", range(4))
def test_merged_linear_supports_mixed_schemes(index):
    names = ["w4-g128", "w4-g128", "float", "w8a8"]
    weights = [random_weight(name, 7 + seed, 140, seed=seed, bias=seed % 2) for seed, name in enumerate(names)]
    weights[0] = replace(weights[0], zeros=np.full((7, 2), 3, np.uint8))
    outputs = []
    for make_backend in kernel_backend, make_torch_backend:
        x = embed_rows(random_rows(3, 140))
        graph = ModelGraph({LOGITS if i == index else str(i): Linear(x, to_ref(w)) for i, w in enumerate(weights)})
        outputs.append(LoadedGraph(graph, make_backend(Precision(reference=False)))(make_batch((range(3), 0, [0]))))
    assert relative_error(*outputs) < ROUNDING


@pytest.mark.parametrize("size", [60, 20])
def test_rms_norm_matches_reference(size):
    gain, bias = map(cases.to_tensor_ref, random_rows(2, size))
    assert measure_error(lambda x: Norm(x, "rms", gain, 1e-5, bias, 1.0), random_rows(3, 60, seed=1)) < ROUNDING


@pytest.mark.parametrize("activation", Activation)
def test_mlp_matches_reference(activation):
    build = partial(cases.apply_mlp, make_random_mlp("w4-g32-zeros", 0), activation=activation)
    assert measure_error(add_residual(build), random_rows(3, 72)) < 2e-3


@pytest.mark.parametrize(
    "names",
    [
        *([name] * 3 for name in ("float", "w4-g32-zeros", "w4-g64-act-order", "w8-channel", "w8a8", "fp8-block")),
        ["w8a8-static", "w4-g24", "w8a8-static", "float"],
    ],
    ids=lambda names: "+".join(dict.fromkeys(names)),
)
def test_experts_match_reference(names):
    experts = [make_random_mlp(name, seed) for seed, name in enumerate(names)]
    # A hidden value that float16 moves may round to the next 8-bit level.
    bound = 1e-2 if experts[0].down.scheme.activations else 2e-3
    assert measure_error(add_residual(partial(apply_experts, experts, Routing(2))), random_rows(5, 72)) < bound


@pytest.mark.parametrize("group_score_terms", [1, 2])
def test_grouped_routing_matches_reference(group_score_terms):
    experts = [make_random_mlp("float", seed) for seed in range(9)]
    routing = Routing(3, "sigmoid", 3, 2, group_score_terms, normalize=True, scale=2.5)
    build = partial(apply_experts, experts, routing, score_bias=cases.to_tensor_ref(random_rows(9) / 9))
    assert measure_error(build, random_rows(6, 72)) < 2e-3


def test_experts_support_one_expert_taking_every_token():
    experts = [make_random_mlp("w4-g128", seed) for seed in range(6)]
    score_bias = cases.to_tensor_ref(np.array([0, 0, 0, 0, 9, 0], np.float32))
    build = partial(apply_experts, experts, Routing(1, "sigmoid"), score_bias=score_bias)
    assert measure_error(build, random_rows(37, 72)) < 2e-3


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ["w4-g128", "w8a8-static"])
def test_local_experts_sum_to_full_output(name, monkeypatch):
    experts, x = [make_random_mlp(name, seed) for seed in range(3)], random_rows(4, 72)
    allocate = Target.empty
    monkeypatch.setattr(Target, "empty", lambda *shape, **options: _fill_with_nan(allocate(*shape, **options)))

    def compute_output(local_experts):
        selected = experts if local_experts is None else experts[local_experts.start : local_experts.stop]
        build = partial(apply_experts, selected, Routing(2), num_experts=3, local_experts=local_experts)
        return apply_ops(kernel_backend, build, x, reference=False)

    assert relative_error(compute_output(range(1)) + compute_output(range(1, 3)), compute_output(None)) < ROUNDING


def _fill_with_nan(tensor):
    return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor


def run_in_steps(make_backend, build, x):
    """Run two prompts, a later chunk beside a decode, and then decodes alone, which split the context."""
    model = LoadedGraph(ModelGraph({LOGITS: build(embed_rows(x))}), make_backend(Precision(reference=False)))
    long, short = [7, 2, 5], [3]
    batches = [
        make_batch((range(45), 0, long), (range(80, 83), 0, short), sequence_slots=[3, 1]),
        make_batch(([83], 3, short), (range(45, 70), 45, long), sequence_slots=[1, 3]),
        make_batch(([70], 70, long), ([84], 4, short), sequence_slots=[3, 1]),
    ]
    return np.concatenate([model(batch) for batch in batches])


def measure_stepwise_error(build, size):
    x = random_rows(85, size)
    outputs = (run_in_steps(make_backend, build, x) for make_backend in (kernel_backend, make_torch_backend))
    return relative_error(*outputs, axis=-1).max()


@pytest.mark.parametrize(
    ("num_heads", "num_kv_heads", "head_dim", "rope", "window"),
    [(3, 1, 24, make_rope(24), None), (2, 2, 16, None, 9), (2, 1, 8, make_rope(8), 66), (20, 1, 8, make_rope(8), None)],
)
def test_paged_attention_matches_reference(num_heads, num_kv_heads, head_dim, rope, window):
    spec = AttentionSpec(num_heads, num_kv_heads, head_dim, head_dim**-0.5, rope, window)
    assert measure_stepwise_error(partial(cases.apply_attention, spec), spec.query_size + 2 * spec.kv_size) < 2e-3


def test_partial_rope_runs_on_reference_and_is_reported():
    spec = AttentionSpec(2, 1, 16, 0.25, make_rope(8))
    assert measure_stepwise_error(partial(cases.apply_attention, spec), 64) < 2e-3
    backend = kernel_backend(Precision(reference=False))
    backend.load_graph(ModelGraph({LOGITS: cases.apply_attention(spec, embed_rows(random_rows(1, 64)))}))
    assert "eager PyTorch for Attention, WriteKVCache" in backend.describe()


@pytest.mark.parametrize("max_graph_tokens", [1024, 2], ids=["absorbed", "expanded"])
def test_latent_attention_matches_reference(max_graph_tokens, monkeypatch):
    monkeypatch.setattr("lowbit.backends.cuda.attention.MAX_GRAPH_TOKENS", max_graph_tokens)
    monkeypatch.setattr("lowbit.backends.cuda.attention._MAX_EXPANSION", 3)
    spec = LatentAttentionSpec(2, 40, 12, 8, 10, 0.2, make_rope(8, interleaved=True, amplitude=1.1))
    assert measure_stepwise_error(partial(cases.apply_latent_attention, spec, "w8-channel"), 88) < 3e-3


@pytest.mark.parametrize("num_taps", [2, 3, 5])
def test_convolution_matches_reference(num_taps):
    weight, bias = cases.to_tensor_ref(random_rows(130, 1, num_taps)), cases.to_tensor_ref(random_rows(130))
    assert measure_stepwise_error(lambda x: CausalConv(x, weight, bias), 130) < ROUNDING


@pytest.mark.filterwarnings("ignore:invalid value", "ignore:All-NaN")
def test_nan_value_reaches_only_tokens_that_attend_to_it():
    x, spec = random_rows(85, 48), AttentionSpec(1, 1, 16, 0.25, make_rope(16))
    x[40, -1] = np.nan
    is_corrupt = np.isnan(run_in_steps(kernel_backend, partial(cases.apply_attention, spec), x)).any(axis=1)
    assert np.flatnonzero(is_corrupt).tolist() == [*range(40, 45), *range(49, 75)]


@pytest.mark.parametrize("has_rope", [False, True])
def test_encoder_attention_matches_reference(has_rope):
    rotation = make_rope(20).compute_rotation(np.arange(75)) if has_rope else None
    batch = EncoderBatch({"x": random_rows(75, 120)}, {"runs": Segments(np.array([0, 1, 68, 75], np.int32), rotation)})
    graph = ModelGraph({"y": EncoderAttention(*cases.split_columns(Input("x", 120), [40] * 3), "runs", 2, 0.2)})
    backends = (make_backend(Precision(reference=False)) for make_backend in (kernel_backend, make_torch_backend))
    outputs = (run_to_completion(backend.load_encoder(graph)(batch)) for backend in backends)
    assert relative_error(*outputs, axis=-1).max() < 2e-3
