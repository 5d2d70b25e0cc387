"""Operations on the stand-in, against the eager back end."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lowbit.core.arrays import BFLOAT16, ceil_div, pack_fields
from lowbit.core.batch import EncoderBatch, Segments
from lowbit.core.scheme import ActivationQuantization, Scheme
from lowbit.core.weight import Weight, WeightRef, WeightRole
from lowbit.graph.backend import Precision
from lowbit.graph.model_graph import ModelGraph
from lowbit.graph.ops import Activate, Attention, EncoderAttention, Experts, Input, Linear, SliceColumns, WriteKVCache
from lowbit.graph.specs import Activation, AttentionSpec, GatedMlp, Rope, Routing
from tests.graph.graphs import RandomOps, compute_outputs, make_graph
from tests.support.steps import (
    LIMITS,
    LoadedGraph,
    apply_ops,
    embed_rows,
    make_ascend_backend,
    make_batch,
    make_torch_backend,
    relative_error,
    run_to_completion,
)

FAST = Precision(reference=False)
BOUND = 0.02  # a few roundings to bfloat16, each of up to 0.4%, or inputs rounded to int8 on another grid
BACKENDS = make_ascend_backend, make_torch_backend

input_quantizations = st.sampled_from(
    [
        None,
        ActivationQuantization("int"),
        ActivationQuantization("int", static=True),
        ActivationQuantization("int", group_size=32),
    ]
)
group_sizes = st.sampled_from([None, 16, 32, 64])
schemes = st.builds(Scheme, st.just("int"), st.sampled_from([4, 8]), group_sizes, input_quantizations)


def make_random_weight(rng, scheme, rows, columns, *, zeros=False, scattered=False, bias=False):
    scale_shape = rows, ceil_div(columns, scheme.group_size or columns)
    num_codes = 2**scheme.bits
    codes = pack_fields(rng.integers(0, num_codes, (rows, columns), np.uint8), scheme.bits)
    scales = (rng.uniform(2, 4, scale_shape) / num_codes / columns**0.5).astype(np.float16)
    weight = Weight("layer", scheme, columns, codes, scales, input_scale=0.04, input_zero=-7)
    return replace(
        weight,
        zeros=rng.integers(0, num_codes, scale_shape, np.uint8) if zeros else None,
        group_index=rng.permutation(weight.get_input_groups()) if scattered else None,
        bias=rng.standard_normal(rows, np.float32) if bias else None,
    )


def make_random_rows(rng, *shape):
    """Return values that bfloat16 holds exactly, so that both back ends start from the same ones."""
    return rng.standard_normal(shape, np.float32).astype(BFLOAT16).astype(np.float32)


def apply_weight(x, weight, role=WeightRole.LINEAR):
    return Linear(x, WeightRef.from_weight(weight, role))


@settings(max_examples=150)
@given(schemes, st.sampled_from([7, 24]), st.sampled_from([32, 77, 128]), st.booleans(), st.booleans(), st.booleans())
def test_integer_linear_matches_eager(scheme, rows, columns, zeros, scattered, bias):
    rng = np.random.default_rng(0)
    weight = make_random_weight(rng, scheme, rows, columns, zeros=zeros, scattered=scattered, bias=bias)
    graph = make_graph(apply_weight(embed_rows(make_random_rows(rng, 5, columns)), weight))
    model, eager_model = (LoadedGraph(graph, make_backend(FAST)) for make_backend in BACKENDS)
    batch = make_batch((range(5), 0, [1]))
    assert relative_error(model(batch), eager_model(batch)) < BOUND
    assert model(make_batch((range(5), 0, [1]), logits_indices=[])).shape == (0, rows)


@settings(max_examples=60)
@given(schemes, st.data())
def test_projections_of_one_input_match_eager(scheme, data):
    rng = np.random.default_rng(0)
    options = {name: data.draw(st.booleans()) for name in ("zeros", "bias")}
    weights = [make_random_weight(rng, scheme, 24, 64, **options) for _ in range(2)]
    # The second weight differs from the first in at most one respect that could prevent one matmul for both.
    variants = [
        weights[1],
        replace(weights[1], input_scale=0.1),
        replace(weights[1], scales=weights[1].scales.astype(BFLOAT16)),
        make_random_weight(rng, scheme, 24, 64, **options, scattered=True),
        make_random_weight(rng, replace(scheme, bits=12 - scheme.bits), 24, 64, **options),
        *(make_random_weight(rng, scheme, 24, 64, **options | {name: not options[name]}) for name in options),
    ]
    weights[1] = variants[data.draw(st.integers(0, len(variants) - 1))]
    x = embed_rows(make_random_rows(rng, 5, 64))
    first, second, gate, up = (apply_weight(x, weight) for weight in 2 * weights)
    gated = Activate(gate, data.draw(st.sampled_from(Activation))) * up
    graph = make_graph(gated, first=first, second=second)
    actual, expected = (compute_outputs(make_backend, graph, reference=False) for make_backend in BACKENDS)
    for name in expected:
        assert relative_error(actual[name], expected[name]) < BOUND


@settings(max_examples=40)
@given(schemes, st.sampled_from([64, 72]), st.booleans(), st.booleans(), st.sampled_from([1, 9]))
def test_experts_match_eager(scheme, intermediate_size, zeros, floats, num_tokens):
    rng = np.random.default_rng(0)

    def make_weight(*shape):
        weight = make_random_weight(rng, scheme, *shape, zeros=zeros)
        if floats:
            weight = Weight.from_floats("layer", weight.dequantize().astype(np.float16))
        return WeightRef.from_weight(weight, WeightRole.EXPERT)

    shapes = (intermediate_size, 64), (intermediate_size, 64), (64, intermediate_size)
    experts = [GatedMlp(*(make_weight(*shape) for shape in shapes)) for _ in range(4)]
    router = Weight.from_floats("router", make_random_rows(rng, 4, 64) / 8)
    rows = make_random_rows(rng, num_tokens, 64)

    def build(x):
        return Experts(x, apply_weight(x, router, WeightRole.ROUTER), Routing(2), experts)

    actual, expected = (apply_ops(make_backend, build, rows, reference=False) for make_backend in BACKENDS)
    assert relative_error(actual, expected) < 3 * BOUND  # three layers


def make_rope(size, **options):
    return Rope(np.geomspace(1, 0.01, size // 2, dtype=np.float32), **options)


def make_attention_graph(spec):
    x = embed_rows(make_random_rows(np.random.default_rng(0), 80, spec.query_size + 2 * spec.kv_size))
    value_start = spec.query_size + spec.kv_size
    columns = range(spec.query_size), range(spec.query_size, value_start), range(value_start, x.size)
    query, key, value = (SliceColumns(x, span) for span in columns)
    return make_graph(Attention(query, WriteKVCache(key, value, spec), spec))


@pytest.mark.parametrize("num_blocks", [5, 32], ids=["shared-blocks-exceed-cache", "large-cache"])
@pytest.mark.parametrize(
    ("head_dim", "window", "rope", "fallbacks"),
    [
        *[(16, window, make_rope(16), "") for window in (None, 1, 5, 41)],
        (16, None, make_rope(8), "rope"),
        (16, None, make_rope(16, amplitude=1.1), "rope"),
        (16, None, make_rope(16, interleaved=True), "rope"),
        (24, None, make_rope(24), "Attention, WriteKVCache"),
    ],
)
def test_attention_matches_eager_with_prompts_and_decodes(head_dim, window, rope, fallbacks, num_blocks):
    graph = make_attention_graph(AttentionSpec(4, 2, head_dim, 0.3, rope, window))
    steps = [
        [(range(40), 0, [3, 1]), ([50], 0, [0])],
        [([41], 40, [3, 1]), (range(51, 60), 1, [0]), ([42], 32, [3, 2]), ([43], 32, [3, 4])],
        [([60], 10, [0]), (range(61, 70), 41, [3, 1]), ([44], 33, [3, 2])],
    ]
    limits = replace(LIMITS, num_blocks=num_blocks)
    models = [LoadedGraph(graph, make_backend(FAST), limits) for make_backend in BACKENDS]
    actual, expected = (np.concatenate([model(make_batch(*chunks)) for chunks in steps]) for model in models)
    assert relative_error(actual, expected, axis=-1).max() < BOUND
    assert models[0].backend.describe().partition("; eager PyTorch for ")[2] == fallbacks


def test_decodes_past_sliding_window_share_one_call(calls):
    graph = make_attention_graph(AttentionSpec(4, 2, 16, 0.3, make_rope(16), 20))
    model = LoadedGraph(graph, make_ascend_backend(FAST))
    model(make_batch(([0], 70, [0, 1, 2]), ([1], 3, [3]), ([2], 63, [0, 4])))
    assert calls["npu_fused_infer_attention_score"] == 1


def test_fuse_add_norm_keeps_sum_for_other_consumers(calls):
    ops = RandomOps()
    total = ops.embed_tokens() + ops.embed_tokens()
    norms = {
        "first": ops.apply_norm(total, bias=ops.make_tensor(total.size), offset=1.0),
        "second": ops.apply_norm(total),
        "by_head": ops.apply_norm(total, 8),
    }
    graph = make_graph(total, **norms)
    actual, expected = (compute_outputs(make_backend, graph, reference=False) for make_backend in BACKENDS)
    assert calls == {"npu_add_rms_norm": 1, "npu_rms_norm": 2}
    for name in expected:
        assert relative_error(actual[name], expected[name]) < BOUND


@pytest.mark.parametrize("lengths", [[5, 1, 30], [2] * 1025], ids=["ragged", "segments-exceed-one-call"])
def test_encoder_attention_keeps_scale_and_rope_of_padded_heads(lengths):
    num_rows = sum(lengths)
    segments = Segments(np.cumsum([0, *lengths], dtype=np.int32), make_rope(80).compute_rotation(np.arange(num_rows)))
    inputs = dict(zip("qkv", make_random_rows(np.random.default_rng(0), 3, num_rows, 160), strict=True))
    graph = ModelGraph({"output": EncoderAttention(*(Input(name, 160) for name in inputs), "all", 2, 80**-0.5)})
    batch = EncoderBatch(inputs, {"all": segments})
    actual, expected = (run_to_completion(make_backend(FAST).load_encoder(graph)(batch)) for make_backend in BACKENDS)
    assert relative_error(actual, expected, axis=-1).max() < BOUND
