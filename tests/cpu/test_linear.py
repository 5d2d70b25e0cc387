"""Linear layers of any shape and grouping, against float64."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lowbit.core.arrays import BFLOAT16, ceil_div, pack_fields
from lowbit.core.scheme import ActivationQuantization, Scheme
from lowbit.core.weight import Weight
from lowbit.graph.backend import Precision
from tests.cpu.graphs import apply_linear
from tests.support.steps import CPU_BACKENDS, relative_error

pytestmark = pytest.mark.parametrize("make_backend", CPU_BACKENDS)


def allow_bfloat16(make_backend):
    return lambda precision: make_backend(replace(precision, bfloat16=True))


def make_integer_layer(rng, rows, columns, bits, group_size, *, scattered=False, transposed=False):
    """Return the weight, and the matrix that it represents."""
    fields = rng.integers(0, 2**bits, (rows, columns), np.uint8)
    scales = rng.uniform(0.5, 2, (rows, ceil_div(columns, group_size))).astype(np.float16)
    zeros = rng.integers(0, 2**bits, scales.shape, np.uint8)
    groups = (rng.permutation(columns) if scattered else np.arange(columns)).astype(np.int32) // group_size
    arrays = [np.asfortranarray(a) if transposed else a for a in (pack_fields(fields, bits), scales, zeros)]
    weight = Weight("layer", Scheme("int", bits, group_size), columns, *arrays, groups if scattered else None)
    return weight, (fields - zeros[:, groups].astype(float)) * scales[:, groups]


@settings(max_examples=40)
@given(
    shape=st.tuples(st.integers(1, 140), st.integers(1, 200), st.integers(1, 400)),
    bits=st.sampled_from([4, 8]),
    group_size=st.sampled_from([5, 16, 24, 32, 48, 128, 256, 1000]),
    scattered=st.booleans(),
    transposed=st.booleans(),
)
def test_linear_matches_float64_for_any_shape_and_grouping(
    make_backend, shape, bits, group_size, scattered, transposed
):
    rng = np.random.default_rng(shape)
    num_tokens, rows, columns = shape
    weight, dense = make_integer_layer(rng, rows, columns, bits, group_size, scattered=scattered, transposed=transposed)
    x = rng.standard_normal((num_tokens, columns), np.float32)
    # Rounding moves an input by at most half of a 127th of its row's largest.
    rounding = np.abs(x).max(axis=1, keepdims=True) / 254 * np.abs(dense).sum(axis=1)
    for reference, bound in (True, rounding / 1000), (False, rounding * 1.001):
        actual = apply_linear(make_backend, weight, x, reference=reference)
        assert (np.abs(actual - x @ dense.T) <= bound).all()


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("code", ["lowest", "highest"])
def test_integer_sums_are_exact_for_extreme_codes(make_backend, bits, code):
    field = 0 if code == "lowest" else 2**bits - 1
    columns = 1024
    codes = pack_fields(np.full((3, columns), field, np.uint8), bits)
    scheme = Scheme("int", bits, None, ActivationQuantization("int", static=True))
    weight = Weight("layer", scheme, columns, codes, np.ones((3, 1), np.float32))
    x = np.repeat(np.float32([[-128], [127], [-500], [500], [1]]), columns, axis=1)
    actual = apply_linear(make_backend, weight, x)
    np.testing.assert_array_equal(
        actual[:, 0], np.array([-128, 127, -128, 127, 1]) * columns * (field - 2 ** (bits - 1))
    )


@settings(max_examples=15)
@given(num_tokens=st.integers(15, 140), group_size=st.sampled_from([16, 64, 128]), seed=st.integers(0, 99))
def test_large_tiles_are_exact_for_extreme_codes(make_backend, num_tokens, group_size, seed):
    rng = np.random.default_rng(seed)
    fields = rng.choice(np.uint8([0, 15]), (70, 256))
    fields[0] = 0
    fields[1] = 15
    weight = Weight(
        "layer", Scheme("int", 4, group_size), 256, pack_fields(fields, 4), np.ones((70, 256 // group_size), "f2")
    )
    x = rng.choice(np.float32([-1, 1]), (num_tokens, 256))
    x[4] = -1
    x[5] = 1
    actual = apply_linear(make_backend, weight, x)
    np.testing.assert_allclose(actual, x @ (fields.T - 8.0), atol=1e-3)  # one unit of an integer sum is 8e-3


@settings(max_examples=25)
@given(shape=st.tuples(st.integers(1, 140), st.integers(1, 130), st.integers(1, 200)), transposed=st.booleans())
def test_inputs_are_rounded_to_bfloat16_only_if_allowed_and_faster(make_backend, shape, transposed):
    rng = np.random.default_rng(shape)
    num_tokens, rows, columns = shape
    dense = rng.standard_normal((rows, columns)).astype(BFLOAT16, order="F" if transposed else "C")
    x = rng.standard_normal((num_tokens, columns), np.float32)
    weight = Weight.from_floats("layer", dense)
    with closing(make_backend(Precision(False))) as backend:
        is_faster = "amd" in backend.describe() and columns % 2 == 0
    for make, dtype in (
        (make_backend, np.float32),
        (allow_bfloat16(make_backend), BFLOAT16 if is_faster else np.float32),
    ):
        actual = apply_linear(make, weight, x)
        np.testing.assert_allclose(actual, x.astype(dtype).astype(float) @ dense.astype(float).T, atol=5e-5)


def test_linear_preserves_accuracy_with_activation_outliers(make_backend):
    rng = np.random.default_rng(0)
    weight, dense = make_integer_layer(rng, 70, 1024, 4, 128)
    x = rng.standard_normal((6, 1024), np.float32)
    outliers = np.zeros_like(x)
    outliers[:, [3, 300, 301, 900]] = [400, -900, 250, 120]
    actual = apply_linear(make_backend, weight, x + outliers)
    assert (
        relative_error(actual - outliers @ dense.T, x @ dense.T) < 0.01
    )  # as for plain inputs; in their groups it is 0.5


@pytest.mark.parametrize("value", [np.nan, np.inf, np.uint32(2**31 - 1).view(np.float32)])
@pytest.mark.parametrize("is_quantized", [True, False])
def test_input_quantization_propagates_non_finite_values(make_backend, value, is_quantized):
    weight, dense = make_integer_layer(np.random.default_rng(0), 20, 256, 4, 128)
    weight = weight if is_quantized else Weight.from_floats("layer", dense.astype(BFLOAT16))
    x = np.ones((3, 256), np.float32)
    x[1, 77] = value
    actual = apply_linear(allow_bfloat16(make_backend), weight, x)
    assert np.isfinite(actual).all(axis=1).tolist() == [True, False, True]
