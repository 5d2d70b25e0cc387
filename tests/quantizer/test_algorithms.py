import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lowbit.core.arrays import BFLOAT16
from lowbit.core.quantization import QuantizationGrid
from lowbit.core.scheme import Scheme
from lowbit.core.weight import Weight
from lowbit.quantizer.algorithms.gptq import (
    factor_hessian,
    find_nearest_levels,
    find_params,
    run_coordinate_descent,
    run_gptq,
)
from lowbit.quantizer.algorithms.statistics import InputStatistics
from lowbit.quantizer.recipe import SCHEMES

FOUR_BITS = QuantizationGrid(Scheme("int", 4, 32))
GRIDS = [
    FOUR_BITS,
    QuantizationGrid(Scheme("int", 4, 32), symmetric=False),
    QuantizationGrid(SCHEMES["w8a8"]),
    QuantizationGrid(SCHEMES["fp8"]),
]


def make_problem(inputs=160, outputs=300, seed=0):
    generator = torch.Generator().manual_seed(seed)
    weights, mixing, x = (
        torch.randn(rows, n, generator=generator) for rows, n in [(inputs, outputs), (inputs, inputs), (999, inputs)]
    )
    x = x @ (mixing * torch.rand(inputs, generator=generator))
    return weights, x.T @ x


def compute_loss(weights, rounded, hessian):
    return ((weights - rounded) * (hessian @ (weights - rounded))).sum()


@settings(max_examples=40, deadline=None)
@given(st.sampled_from(GRIDS), st.sampled_from([0.0, 1e-3, 1.0, 1e3]), st.integers(0, 99))
def test_rounding_selects_nearest_storable_value(grid, size, seed):
    values = (np.random.default_rng(seed).standard_t(3, (5, 64)) * size).astype(np.float32)
    weight = grid.quantize_weight(Weight.from_floats("layer", values))
    groups, scales = weight.get_input_groups(), weight.scales.astype(np.float64)
    if grid.scheme.kind == "fp8":
        levels = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).double().nan_to_num(0).numpy()
    else:
        zeros = 2 ** (grid.scheme.bits - 1) if grid.symmetric else weight.zeros[:, groups, None].astype(int)
        levels = np.arange(2**grid.scheme.bits) - zeros
    steps = scales[:, groups]
    min_errors = abs(steps[..., None] * levels - values[..., None]).min(axis=2)
    matrix = torch.tensor(values.T)
    params = find_params(grid, matrix, torch.ones(64))
    for rounded in (weight.dequantize(), params.dequantize(find_nearest_levels(matrix, params)).numpy().T):
        assert (abs(rounded - values) <= min_errors + 1e-4 * abs(steps)).all()
    assert min_errors.max() <= abs(values).max() / 7


@given(st.floats(-6e4, 6e4, width=32))
def test_bfloat16_scales_convert_exactly_to_float16(scale):
    stored = FOUR_BITS.round_scales(np.float32([scale]))
    assert stored != 0
    assert stored.astype(BFLOAT16).astype(np.float32) == stored == stored.astype(np.float16)


def test_hessian_accumulates_over_chunks_and_is_symmetric():
    x, statistics = torch.randn(90, 1100, generator=torch.manual_seed(0)), InputStatistics(1100, torch.device("cpu"))
    for rows in x.split(50):
        statistics.add_products(rows)
    torch.testing.assert_close(statistics.take_hessian(), x.T @ x, atol=1e-4, rtol=1e-4)


def test_gptq_matches_inverse_hessian_update():
    weights, hessian = make_problem()
    cholesky = factor_hessian(hessian, 0.0)
    params = find_params(FOUR_BITS, weights, torch.rand(160, generator=torch.manual_seed(0)) + 0.5)
    steps, remaining, inverse = (
        params.get_steps(torch.arange(160)).double(),
        weights.double(),
        hessian.double().inverse(),
    )
    expected = torch.empty_like(remaining)
    for i in hessian.diagonal().argsort(descending=True):
        expected[i] = (remaining[i] / steps[i]).round().clamp(-8, 7)
        remaining = remaining - torch.outer(inverse[i] / inverse[i, i], remaining[i] - expected[i] * steps[i])
        inverse = inverse - torch.outer(inverse[i], inverse[i]) / inverse[i, i]
    # A near tie may fall either way, and then changes the remaining of its output.
    assert (run_gptq(weights, params, cholesky) == expected).all(dim=0).float().mean() > 0.97


@pytest.mark.parametrize("grid", GRIDS[:2])
def test_each_refinement_lowers_loss(grid):
    weights, hessian = make_problem()
    cholesky, ones = factor_hessian(hessian, 0.0), torch.ones(160)
    plain, searched = find_params(grid, weights, ones), find_params(grid, weights, ones, hessian.diagonal())
    losses = [
        compute_loss(weights, params.dequantize(find_nearest_levels(weights, params)), hessian)
        for params in (plain, searched)
    ]
    levels = run_gptq(weights, searched, cholesky)
    for _ in range(3):
        losses.append(compute_loss(weights, searched.dequantize(levels), hessian))
        run_coordinate_descent(weights, levels, searched, hessian)
    assert (np.diff(losses) < 0).all()


def test_factor_hessian_increases_damping_until_success():
    def get_damping(coupling):
        cholesky = factor_hessian(torch.tensor([[1.0, coupling], [coupling, 1.0]]), 0.0)
        return cholesky and cholesky.damping

    assert [get_damping(coupling) for coupling in (1.0, 1.05, 1.5, 3.0, np.nan)] == [0.01, 0.1, 1.0, None, None]
