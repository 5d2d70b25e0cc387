import math
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.generation import logits_process as oracle

from lowbit import LowbitError
from lowbit.engine.sampling.host_sampler import compute_logprobs, iter_uniforms, sample_token
from lowbit.engine.sampling.logits_processors import SharedProcessors
from lowbit.engine.sampling.sampler import Sampler
from tests.engine.scripted import make_request


def make_logits(size, spread, seed=0):
    return spread * np.random.default_rng(seed).standard_normal(size, np.float32)


def compute_distribution(logits, temperature=1.0, min_p=0.0, top_k=0, top_p=1.0):
    scores = torch.from_numpy(logits).double()[None] / temperature
    scores = oracle.MinPLogitsWarper(min_p)(None, scores)
    scores = oracle.TopKLogitsWarper(top_k or len(logits))(None, scores)
    return oracle.TopPLogitsWarper(top_p)(None, scores).softmax(-1)[0].numpy()


def sample_tokens(logits, count, **options):
    params = make_request([0], **options).params
    return np.array(
        [sample_token(logits, float(logits.max()), params, iter_uniforms(1, 0, index)) for index in range(count)]
    )


@pytest.mark.parametrize(
    ("size", "spread", "options"),
    [
        (1500, 3, {}),
        (1500, 3, {"temperature": 0.6, "top_p": 0.9}),
        (1500, 0.3, {"top_p": 0.02}),
        (1500, 0.3, {"top_p": 0.7}),
        (513, 1, {"top_k": 12, "temperature": 2.0}),
        (512, 2, {"min_p": 0.1, "temperature": 1.5}),
        (2000, 1, {"top_k": 30, "top_p": 0.6, "min_p": 0.15, "temperature": 0.8}),
        (7, 1, {"top_k": 100, "top_p": 0.8}),
    ],
)
def test_samples_match_transformers_distribution(size, spread, options):
    logits, count = make_logits(size, spread), 4000
    expected = compute_distribution(logits, **options)
    frequencies = np.bincount(sample_tokens(logits, count, **options), minlength=size) / count
    assert not frequencies[expected == 0].any()
    assert frequencies[expected > 15 / count].all()
    # By the Dvoretzky-Kiefer-Wolfowitz inequality a true sampler passes this with probability 1 - 1e-4.
    for order in (np.arange(size), np.argsort(expected)):
        assert np.abs(np.cumsum((frequencies - expected)[order])).max() < math.sqrt(math.log(2e4) / (2 * count))


@settings(max_examples=60)
@given(
    st.integers(1, 1100),
    st.sampled_from([0.1, 2, 40]),
    st.floats(0.01, 3),
    st.floats(0, 1),
    st.integers(0, 40),
    st.floats(1e-9, 1),
    st.sampled_from([0.0, 0.5, 1 - 2**-53]),
)
def test_sample_token_stays_within_filters(size, spread, temperature, min_p, top_k, top_p, uniform):
    logits = make_logits(size, spread, size)
    options = {"temperature": temperature, "min_p": min_p, "top_k": top_k, "top_p": top_p}
    token = sample_token(logits, float(logits.max()), make_request([0], **options).params, iter([uniform] * (size + 1)))
    assert compute_distribution(logits, **options)[token] > 0


def test_ties_are_cut_by_top_p_and_kept_by_top_k():
    logits = np.array([0, 0, -np.inf, 0, 0], np.float32)
    assert set(sample_tokens(logits, 200, top_p=0.5)) == {0, 1}
    assert set(sample_tokens(logits, 200, top_k=2)) == set(sample_tokens(logits, 200, top_k=5)) == {0, 1, 3, 4}


def test_long_tail_counts_toward_top_p():
    logits = np.full(5000, math.log(0.04 / 5000), np.float32)
    logits[:3] = np.log([1, 0.105, 0.003])
    assert (compute_distribution(logits, top_p=0.9) > 0).sum() == 2
    assert (compute_distribution(logits[:3], top_p=0.9) > 0).sum() == 1
    assert set(sample_tokens(logits, 2000, top_p=0.9)) == {0, 1}


def test_uniforms_differ_by_seed_index_and_position():
    keys = [(seed, index, position) for seed in (-2, 0, 1, 2**64 - 1) for index in range(3) for position in range(3)]
    assert len({number for key in keys for number in islice(iter_uniforms(*key), 3)}) == 3 * len(keys)


@pytest.mark.parametrize("top", [0, 1, 5, 1000, -1])
def test_logprobs_and_ranks_match_log_softmax(top):
    logits = make_logits(700, 4)
    expected = torch.from_numpy(logits).double().log_softmax(0)
    order = expected.argsort(descending=True).tolist()
    entries = compute_logprobs(logits, order[30], top)
    assert list(entries) == list(dict.fromkeys([order[30], *(order if top < 0 else order[:top])]))
    for token, entry in entries.items():
        assert entry.logprob == pytest.approx(expected[token].item(), abs=1e-5)
        assert entry.rank == order.index(token) + 1


def make_greedy_sampler(prompt, end_ids=(), **options):
    request = make_request(prompt, temperature=0, max_tokens=None, **options)
    return Sampler(request, 0, SharedProcessors(request, frozenset(end_ids), None))


@given(
    st.lists(st.integers(0, 11), min_size=1, max_size=6),
    st.sampled_from([1.0, 0.7, 1.8]),
    st.sampled_from([0.0, -0.3, 0.4]),
    st.sampled_from([0.0, -0.5, 1.1]),
    st.dictionaries(st.integers(0, 11), st.floats(-3, 3), max_size=4),
    st.lists(st.lists(st.integers(2, 11), min_size=1, max_size=3).map(tuple), max_size=4),
    st.integers(0, 10),
    st.sampled_from([None, [1, 0, 4, 5, 6]]),
)
@settings(max_examples=50)
def test_logits_processors_apply_in_vllm_order(prompt, repetition, frequency, presence, bias, bad, min_tokens, allowed):
    sampler = make_greedy_sampler(
        prompt,
        end_ids=[4],
        stop_token_ids=[5],
        repetition_penalty=repetition,
        frequency_penalty=frequency,
        presence_penalty=presence,
        logit_bias=bias,
        bad_sequences=tuple(bad),
        min_tokens=min_tokens,
        allowed_token_ids=allowed,
    )
    generated = []
    for position in range(20):
        logits = make_logits(12, 1, position)
        scores = torch.tensor(logits)[None]
        for token in range(12):
            is_banned = any(tuple([*generated, token][-len(words) :]) == words for words in bad)
            if is_banned or token not in (allowed or range(12)) or (position < min_tokens and token in (4, 5)):
                scores[0, token] = -math.inf
            scores[0, token] += bias.get(token, 0)
        scores = oracle.RepetitionPenaltyLogitsProcessor(repetition)(torch.tensor([prompt + generated]), scores)
        counts = np.bincount(np.array(generated, int), minlength=12)
        expected = scores[0].numpy() - frequency * counts - presence * (counts > 0)
        generated.append(sampler.choose_token(logits, int(logits.argmax()), generated))
        assert generated[-1] == expected.argmax()
        assert np.array_equal(logits, make_logits(12, 1, position))


def test_sampler_raises_when_no_token_is_allowed():
    sampler = make_greedy_sampler([0], end_ids=[1], allowed_token_ids=[1], min_tokens=1)
    with pytest.raises(LowbitError, match="no token"):
        sampler.choose_token(make_logits(5, 1), 0, [])


@given(st.integers(1, 3000), st.sampled_from([1, 7, 512, 600]), st.integers(0, 2))
def test_top_logprobs_match_stable_sort(size, top, digits):
    logits = np.random.default_rng(size).standard_normal(size, np.float32).round(digits)
    expected = np.argsort(-logits, kind="stable")[:top].tolist()
    assert list(compute_logprobs(logits, expected[0], top)) == expected


@pytest.mark.parametrize(("top_k", "expected"), [(-1, 0), (5, 5), (2**40, 0)])
def test_row_sampling_top_k_fits_int32(top_k, expected):
    request = make_request([0], top_k=top_k)
    sampler = Sampler(request, 0, SharedProcessors(request, frozenset(), None), samples_on_device=True)
    assert sampler.get_row_sampling(1).top_k == expected
