"""Layers whose inputs have outlier channels, against float64, on every instruction set."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lowbit.core.quantization import round_to_nearest
from lowbit.core.weight import WeightRef, WeightRole
from lowbit.graph.ops import Attention, Experts, LatentAttention, Linear, Norm, WriteKVCache
from lowbit.graph.specs import AttentionSpec, GatedMlp, LatentAttentionSpec, Rope, Routing
from tests.cpu.graphs import apply_linear, make_tensor_ref, make_weight, make_weight_ref, run_weight_only
from tests.cpu.outliers import Outliers
from tests.support.steps import CPU_BACKENDS, apply_ops, relative_error

pytestmark = pytest.mark.parametrize("make_backend", CPU_BACKENDS)

NUM_TOKENS = 19
# Normally distributed inputs get 0.006. The budget allows groups whose maxima are 6 times the RMS: 6 / 127 / sqrt(12).
MAX_LINEAR_ERROR = 0.016

any_outliers = st.builds(
    Outliers,
    fraction=st.sampled_from([0, 0.02, 0.05, 0.1, 0.25, 0.5]),
    gains=st.sampled_from([(5, 5), (12, 12), (32, 32), (1000, 1000), (5, 1000)]),
    is_clustered=st.booleans(),
)


@settings(max_examples=40)
@given(
    outliers=any_outliers,
    num_columns=st.integers(200, 1100),
    bits=st.sampled_from([4, 8]),
    group_size=st.sampled_from([32, 128]),
)
def test_linear_preserves_accuracy_with_any_outliers(make_backend, outliers, num_columns, bits, group_size):
    rng = np.random.default_rng(num_columns)
    gains = outliers.sample_gains(rng, num_columns)
    weight = round_to_nearest(make_weight(rng.standard_normal((330, num_columns)) / gains), bits, group_size)
    x = rng.standard_normal((NUM_TOKENS, num_columns), np.float32) * gains
    actual = apply_linear(make_backend, weight, x)
    assert relative_error(actual, x @ weight.dequantize().T.astype(np.float64), axis=-1).max() < MAX_LINEAR_ERROR
    # A row's bits do not depend on its batch.
    np.testing.assert_array_equal(apply_linear(make_backend, weight, x[7:8]), actual[7:8])


@pytest.mark.parametrize(("count", "gain"), [(33, 100), (100, 100), (256, 1000), (512, 1000)])
def test_linear_resolves_small_inputs_when_outliers_dominate_the_output(make_backend, count, gain):
    rng = np.random.default_rng(count)
    weight = round_to_nearest(make_weight(rng.standard_normal((70, 1024))), 4, 64)
    dense = weight.dequantize().T.astype(np.float64)
    x = rng.standard_normal((NUM_TOKENS, 1024), np.float32)
    offsets = Outliers(count / 1024, (gain, gain)).sample_gains(rng, 1024) - 1
    actual = apply_linear(make_backend, weight, x + offsets)
    assert relative_error(actual - offsets @ dense, x @ dense) < 0.01


def test_linear_handles_zero_sparse_and_extreme_rows(make_backend):
    rng = np.random.default_rng(0)
    weight = round_to_nearest(make_weight(rng.standard_normal((70, 512))), 8, 64)
    x = rng.standard_normal((6, 512), np.float32)
    x[0] = 0
    x[1, 1:] = 0
    x[2] *= 1e-25  # squares underflow
    x[3] *= 1e25  # squares overflow
    x[4] = np.maximum(x[4], 0)
    x[5] *= np.logspace(-30, 18, 512)
    actual = apply_linear(make_backend, weight, x)
    expected = x @ weight.dequantize().T.astype(np.float64)
    assert not actual[0].any()
    assert relative_error(actual[1:], expected[1:], axis=-1).max() < MAX_LINEAR_ERROR


def test_experts_preserve_accuracy_with_different_outliers_in_each(make_backend):
    rng = np.random.default_rng(0)
    outliers = Outliers(0.3, (10, 10))
    input_gains = outliers.sample_gains(rng, 256)
    x = rng.standard_normal((NUM_TOKENS, 256), np.float32) * input_gains
    router = rng.standard_normal((4, 256)) / input_gains / 16
    experts = []
    for _ in range(4):
        gains = outliers.sample_gains(rng, 256)
        gate, up, down = rng.standard_normal((3, 256, 256)) / 16
        matrices = gate / input_gains, up / input_gains * gains[:, None], down / gains
        experts.append(GatedMlp(*(round_to_nearest(make_weight(matrix), 8, 64) for matrix in matrices)))

    scores = np.exp(x @ router.T)
    expected = np.zeros(x.shape)
    for token, index in enumerate(scores.argmax(axis=1)):
        gate, up, down = (weight.dequantize().astype(np.float64) for weight in experts[index])
        hidden = gate @ x[token] / (1 + np.exp(-gate @ x[token])) * (up @ x[token])
        expected[token] = down @ hidden * scores[token, index] / scores[token].sum()

    def build(value):
        router_logits = Linear(value, make_weight_ref(router, WeightRole.ROUTER))
        references = [GatedMlp(*map(WeightRef.from_weight, expert)) for expert in experts]
        return Experts(value, router_logits, Routing(1), references)

    actual = apply_ops(make_backend, build, x, reference=False)
    assert relative_error(actual, expected) < 3**0.5 * MAX_LINEAR_ERROR  # three independent errors


@settings(max_examples=15)
@given(outliers=any_outliers)
def test_head_preserves_accuracy_with_any_outliers(make_backend, outliers):
    rng = np.random.default_rng(0)
    gains = outliers.sample_gains(rng, 200)
    dense = rng.standard_normal((300, 200)) / gains
    dense[:, 0] = 0
    x = rng.standard_normal((NUM_TOKENS, 200), np.float32) * gains
    head = make_weight_ref(dense, WeightRole.HEAD)
    actual, description = run_weight_only(make_backend, lambda value: Linear(value, head), x)
    assert "int8 head" in description
    assert relative_error(actual, x @ dense.T) < MAX_LINEAR_ERROR


@pytest.mark.parametrize("is_interleaved", [False, True])
@pytest.mark.parametrize("is_latent", [False, True])
def test_attention_is_invariant_to_channel_gains(make_backend, is_latent, is_interleaved):
    """The expected output is that of float32 attention without the gains, which cancel."""
    x = np.random.default_rng(0).standard_normal((NUM_TOKENS, 64), np.float32)
    rope = Rope(np.linspace(0.1, 1, 16, dtype=np.float32), interleaved=is_interleaved)

    def build(value, gain):
        rng = np.random.default_rng(1)
        outliers = Outliers(0.4, (gain, gain))
        pair_gains = outliers.sample_gains(rng, 32).reshape(2, 16)
        key_gains = np.repeat(pair_gains, 2, axis=1) if is_interleaved else np.tile(pair_gains, 2)
        value_gains = outliers.sample_gains(rng, 64).reshape(2, 32)

        def project(*row_gains):
            matrices = [rng.standard_normal((gains.size, 64)) / 8 * gains.reshape(-1, 1) for gains in row_gains]
            return [Linear(value, make_weight_ref(matrix)) for matrix in matrices]

        if is_latent:
            query_gains = np.tile(np.concatenate([np.ones(16), 1 / key_gains[0]]), 4)
            kv_b = make_weight_ref(rng.standard_normal((4 * 48, 32)) / 6 / value_gains[0], WeightRole.ABSORBED)
            inputs = project(query_gains, value_gains[0], key_gains[0])
            return LatentAttention(*inputs, kv_b, LatentAttentionSpec(4, 32, 16, 32, 32, 0.15, rope))
        spec = AttentionSpec(4, 2, 32, 0.18, rope)
        query, *entries = project(1 / np.repeat(key_gains, 2, axis=0), key_gains, value_gains)
        output_gains = 1 / np.repeat(value_gains, 2, axis=0).reshape(-1)
        return Linear(Attention(query, WriteKVCache(*entries, spec), spec), make_weight_ref(np.diag(output_gains)))

    expected, _ = run_weight_only(make_backend, lambda value: build(value, 1), x, reference=True)
    actual, _ = run_weight_only(make_backend, lambda value: build(value, 1000), x)
    assert relative_error(actual, expected) < 1e-3


@pytest.mark.parametrize(("norm_size", "offset"), [(32, 1.0), (64, 0.0)], ids=["gemma3", "olmo2"])
def test_attention_is_invariant_to_gains_of_query_and_key_norms(make_backend, norm_size, offset):
    """A second layer reads the same cache, so its queries must take the factors that the first layer chose."""
    x = np.random.default_rng(0).standard_normal((NUM_TOKENS, 64), np.float32)
    spec = AttentionSpec(2, 2, 32, 0.18, Rope(np.linspace(0.1, 1, 16, dtype=np.float32)))

    def build(value, gain):
        rng = np.random.default_rng(1)
        pair_gains = Outliers(0.4, (gain, gain)).sample_gains(rng, norm_size // 2).round()
        key_gains = np.tile(pair_gains.reshape(-1, 16), 2).reshape(-1)

        def project(inputs, gains):
            projected = Linear(inputs, make_weight_ref(rng.standard_normal((64, 64)) / 8))
            return Norm(projected, "rms", make_tensor_ref(gains - offset), 0.0, offset=offset)

        cache = WriteKVCache(project(value, key_gains), value, spec)
        hidden = Attention(project(value, 1 / key_gains), cache, spec)
        return Attention(project(hidden, 1 / key_gains), cache, spec)

    expected, _ = run_weight_only(make_backend, lambda value: build(value, 1), x, reference=True)
    actual, _ = run_weight_only(make_backend, lambda value: build(value, 1024), x)
    assert relative_error(actual, expected) < 1e-3


@pytest.mark.parametrize("structure", ["input_norm", "input_norm_with_offset", "output_norm"])
@pytest.mark.parametrize(
    ("bits", "fraction", "gain", "has_int8_inputs"),
    [(4, 0.2, 32, False), (8, 0.2, 1000, False), (8, 0.2, 32, True), (4, 0.006, 32, True), (4, 0.2, 1, True)],
)
def test_backend_uses_float_inputs_only_if_many_outlier_weights_are_erased(
    make_backend, structure, bits, fraction, gain, has_int8_inputs
):
    rng = np.random.default_rng(0)
    gains = Outliers(fraction, (gain, gain)).sample_gains(rng, 500)
    dense = rng.standard_normal((70, 500)) / gains
    dense[:, gains == 1] *= np.arange((gains == 1).sum()) % 10 > 0  # pruned columns of ordinary inputs do not count
    weight = round_to_nearest(make_weight(dense), bits, 64)
    x = rng.standard_normal((NUM_TOKENS, 500), np.float32)

    offset = float(structure == "input_norm_with_offset")
    is_added_to_residual = structure == "output_norm"  # as in OLMo 2, whose projections read the residual

    def build(value):
        normalized = Norm(value, "rms", make_tensor_ref(gains - offset), 0.0, offset=offset)
        return Linear(value + normalized if is_added_to_residual else normalized, WeightRef.from_weight(weight))

    actual, description = run_weight_only(make_backend, build, x)
    inputs = x / np.sqrt(np.mean(np.square(x, dtype=np.float64), axis=1, keepdims=True)) * gains
    inputs += x * is_added_to_residual
    assert ("int8 inputs" in description) == has_int8_inputs
    assert relative_error(actual, inputs @ weight.dequantize().T) < (MAX_LINEAR_ERROR if has_int8_inputs else 1e-5)
