"""Which norms may absorb a scale, and that absorbing one leaves the function unchanged."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lowbit import LowbitError
from lowbit.core.arrays import BFLOAT16
from lowbit.core.weight import TensorRef, Weight, WeightRef
from lowbit.graph.fusion import STANDARD_RULES, fuse_graph
from lowbit.graph.model_graph import ModelGraph
from lowbit.graph.ops import Input, Linear, Norm, Scale
from lowbit.quantizer.blocks import Block
from lowbit.quantizer.calibration.folding import can_fold_into_norm, fold_into_norm
from lowbit.quantizer.calibration.interpreter import require_calibration_support

SIZE = 16


def make_norm(size=SIZE, offset=0.0):
    return Norm(Input("x", SIZE), "rms", TensorRef("gain", (size,), 0, lambda: np.ones(size)), 1e-6, offset=offset)


def apply_linear(x):
    return Linear(x, WeightRef.from_weight(Weight.from_floats("layer", np.eye(SIZE, dtype=np.float32))))


@pytest.mark.parametrize(
    ("norm_size", "build_outputs", "expected"),
    [
        pytest.param(SIZE, lambda x: [apply_linear(x) * apply_linear(x)], True, id="two_linears"),
        pytest.param(SIZE, lambda x: [x + apply_linear(x)], False, id="also_residual"),
        pytest.param(SIZE, lambda x: [x * apply_linear(x)], False, id="also_gate"),
        pytest.param(SIZE, lambda x: [x, apply_linear(x)], False, id="also_output"),
        pytest.param(SIZE // 2, lambda x: [apply_linear(x)], False, id="per_head"),
    ],
)
def test_can_fold_into_norm_requires_only_linear_consumers(norm_size, build_outputs, expected):
    norm = make_norm(norm_size)
    graph = ModelGraph({str(index): value for index, value in enumerate(build_outputs(norm))})
    assert can_fold_into_norm(fuse_graph(graph, STANDARD_RULES), norm) == expected


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.sampled_from([0.0, 1.0]), st.sampled_from([BFLOAT16, np.float16, np.float32]), st.integers(0, 99))
def test_fold_into_norm_preserves_gain_times_divisors(offset, dtype, seed):
    rng = np.random.default_rng(seed)
    gain = rng.normal(0, 1, SIZE) * 10.0 ** rng.integers(-3, 1, SIZE)
    weight = (gain - offset).astype(dtype)
    tensors = {"gain": weight}
    divisors = torch.tensor(2 ** rng.uniform(-8, 8, SIZE), dtype=torch.float32)
    applied = fold_into_norm(make_norm(offset=offset), tensors, divisors).numpy()
    assert tensors["gain"].dtype == dtype
    assert (applied > 0).all()
    actual = (tensors["gain"].astype(np.float32) + np.float32(offset)) * applied
    np.testing.assert_allclose(actual, weight.astype(np.float32) + np.float32(offset), rtol=1e-6)


def test_calibration_refuses_unknown_operation():
    @dataclass(frozen=True, eq=False)
    class ShiftedScale(Scale):
        shift: float = 1.0

    with pytest.raises(LowbitError, match="does not implement the operation ShiftedScale"):
        require_calibration_support(Block("block-000", ModelGraph({"y": ShiftedScale(Input("x", SIZE), 2.0)})))
