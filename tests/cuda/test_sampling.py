"""Choosing on the device, against the engine's own sampling."""

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lowbit.backends.cuda.sampling import choose_tokens
from lowbit.core.batch import RowSampling, SamplingMetadata
from lowbit.engine.sampling.host_sampler import iter_uniforms, sample_token
from lowbit.engine.sampling_params import SamplingParams
from tests.cuda.targets import DEVICE, HOPPER

LOGITS = np.array([0.5, 2, -1, 1, 1, -30, 0, 1.5], np.float32)


@pytest.fixture(autouse=True)
def several_chunks(monkeypatch):
    monkeypatch.setattr("lowbit.backends.cuda.sampling._CHUNK", 4)


def choose_rows(logits, rows, num_token_ids=2**62):
    tokens = HOPPER.empty(len(logits), dtype=torch.int32)
    choose_tokens(HOPPER, torch.from_numpy(logits).to(DEVICE), SamplingMetadata(rows, (), num_token_ids), tokens)
    return tokens.tolist()


@pytest.mark.parametrize(
    "filters", [{}, {"top_k": 3}, {"top_k": 99}, {"min_p": 0.2}, {"top_p": 0.7}, {"top_k": 5, "top_p": 0.6}]
)
def test_distribution_matches_host_sampler(filters):
    count, params = 12000, SamplingParams(temperature=0.8, **filters)
    rows = [RowSampling(0.8, uniform=(i + 0.5) / 120, **filters) for i in range(120)]
    actual = np.bincount(choose_rows(np.tile(LOGITS, (len(rows), 1)), rows), minlength=8) / len(rows)
    token_ids = [sample_token(LOGITS, 2, params, iter_uniforms(0, 0, position)) for position in range(count)]
    expected = np.bincount(token_ids, minlength=8) / count
    assert np.array_equal(actual > 0, expected > 0)
    assert np.abs(actual - expected).max() < 0.03  # over three standard deviations


@pytest.mark.parametrize("top_k", [2**63, 10**400], ids=["past int64", "past float64"])
def test_huge_top_k_filters_nothing(top_k):
    assert choose_rows(LOGITS[None], [RowSampling(1, top_k=top_k, uniform=0.0)]) == [0]


def test_rows_have_independent_settings_and_failures():
    logits = np.tile(LOGITS, (7, 1))
    logits[4:, 2] = np.nan, np.inf, -np.inf
    ends = [RowSampling(1, top_k=2, uniform=0), RowSampling(1, top_k=2, uniform=1 - 2**-53)]
    assert choose_rows(
        logits, [RowSampling(), RowSampling(1), *ends, RowSampling(1), RowSampling(), RowSampling(1)]
    ) == [
        1,
        0,
        1,
        7,
        -1,
        -1,
        -1,
    ]


def test_choose_tokens_skips_padding_ids():
    logits = np.tile(LOGITS[::-1], (2, 1))
    assert choose_rows(logits, [RowSampling(), RowSampling(1, uniform=1 - 2**-53)], num_token_ids=5) == [0, 4]


def sample_by_sorting(logits, row):
    weights = np.exp((logits.astype(np.float64) - logits.max()) / row.temperature)
    weights[weights < row.min_p] = 0
    if 0 < row.top_k < len(logits):
        weights[logits < np.sort(logits)[-row.top_k]] = 0
    order = np.argsort(-weights, kind="stable")
    weights[order[weights[order].cumsum() - weights[order] >= row.top_p * weights.sum()]] = 0
    return int(np.searchsorted(weights.cumsum(), row.uniform * weights.sum(), side="right"))


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])
@given(st.integers(0, 2**32), st.sampled_from([0, 1, 5]), st.booleans(), st.booleans())
def test_choose_tokens_matches_sorting_with_ties(seed, top_k, has_min_p, has_top_p):
    rng = np.random.default_rng(seed)
    logits = (rng.integers(-6, 6, 19) / 2).astype(np.float32)
    temperature, min_p, top_p, uniform = rng.uniform([0.3, 0, 0, 0], [3, 0.5, 1, 1]).tolist()
    row = RowSampling(temperature, min_p * has_min_p, top_k, top_p if has_top_p else 1.0, uniform)
    assert choose_rows(logits[None], [row]) == [sample_by_sorting(logits, row)]
