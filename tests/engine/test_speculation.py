import zlib
from array import array

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lowbit.core.batch import BatchLimits
from lowbit.engine.kv_cache import count_sequence_blocks
from lowbit.engine.speculative.draft_model import DraftModel
from lowbit.engine.speculative.ngram import NgramMatcher, PromptLookup
from lowbit.engine.speculative.proposer import Speculator
from tests.engine.scripted import (
    VOCAB_SIZE,
    Clock,
    ScriptedRunner,
    compute_logits,
    generate_greedy,
    make_engine,
    make_request,
    make_token_ids,
    run_requests,
)
from tests.engine.test_core import requests


def compute_copying_logits(tokens):
    """Usually favor the token from 9 positions earlier, but depend on all tokens."""
    logits = compute_logits(tokens).copy()
    if len(tokens) >= 9 and zlib.crc32(bytes(tokens)) % 12:
        logits[tokens[-9]] += 14
    return logits


def compute_draft_logits(tokens):
    return compute_copying_logits(tokens) if len(tokens) % 7 else compute_logits([*tokens, 0])


def make_draft_model(script, num_blocks=64, cache_windows=(None,)):
    lengths = range(1, 1025)
    context_length = max(size for size in lengths if count_sequence_blocks(cache_windows, size, 16) <= num_blocks)
    limits = BatchLimits(16 if cache_windows[0] else 64, 8, 8, context_length, num_blocks)
    runner = ScriptedRunner(limits, script, cache_windows=cache_windows)
    return DraftModel(runner, limits, VOCAB_SIZE, cache_windows), runner


@settings(max_examples=60)
@given(
    st.lists(requests, min_size=1, max_size=3),
    st.sampled_from([0, 1, 40]),
    st.sampled_from([0, 3, 64]),
    st.sampled_from([(None,), (9,), (34, None)]),
    st.booleans(),
)
def test_speculation_does_not_change_results(requests, num_extra_blocks, num_draft_blocks, cache_windows, is_device):
    proposer = (
        make_draft_model(compute_draft_logits, num_draft_blocks, cache_windows)[0]
        if num_draft_blocks
        else PromptLookup(1, 4)
    )
    options = {
        "end_ids": [7],
        "context_length": 128,
        "num_tokens": 24,
        "num_logit_rows": 12,
        "supports_overlap": is_device,
    }
    expected = run_requests(make_engine(compute_copying_logits, **options)[0], *requests)
    num_blocks = count_sequence_blocks(cache_windows, 128, 24) + num_extra_blocks
    options |= {"cache_windows": cache_windows, "num_blocks": num_blocks}
    actual = run_requests(
        make_engine(compute_copying_logits, speculator=Speculator(proposer, 6), **options)[0], *requests
    )
    assert [result.outputs for result in actual] == [result.outputs for result in expected]
    if num_draft_blocks:
        assert proposer.cache.pool.num_free_blocks == num_draft_blocks


def test_windowed_draft_model_proposes_beyond_its_cache_size(monkeypatch):
    Clock(monkeypatch)
    proposer, _ = make_draft_model(compute_logits, num_blocks=3, cache_windows=(9,))
    engine, _ = make_engine(speculator=Speculator(proposer, 4), context_length=1024)
    prompt = make_token_ids(200)
    [result] = run_requests(engine, make_request(prompt, temperature=0, max_tokens=300))
    assert result.outputs[0].token_ids == generate_greedy(prompt, 300)
    assert engine.get_stats().num_accepted_tokens == engine.get_stats().num_draft_tokens > 150


def measure_time_ratio(monkeypatch, script, proposer, get_cost, num_streams=1, **params):
    """Return the time with speculation over the time without, where a step of n rows takes `get_cost(n)`."""
    clock, times = Clock(monkeypatch), []
    proposer, draft_runner = proposer if isinstance(proposer, tuple) else (proposer, None)
    if draft_runner:
        draft_runner.on_batch = lambda batch: clock.advance(0.1)
    limits = {"context_length": 1024, "num_blocks": 640, "num_logit_rows": 64, "num_sequences": 16}
    params = {"temperature": 0, "max_tokens": 600 // num_streams, **params}
    for speculator in (None, Speculator(proposer, 15)):
        engine, runner = make_engine(script, speculator=speculator, **limits)
        runner.on_batch = lambda batch: clock.advance(get_cost(len(batch.input_ids)))
        start_time = clock.now
        run_requests(engine, *(make_request(make_token_ids(9, seed), **params) for seed in range(num_streams)))
        times.append(clock.now - start_time)
    return times[1] / times[0]


def get_dense_cost(num_rows):
    return max(1, num_rows / 8)


def test_accepted_drafts_save_time(monkeypatch):
    assert measure_time_ratio(monkeypatch, compute_copying_logits, PromptLookup(1, 4), get_dense_cost) < 0.7
    assert (
        measure_time_ratio(monkeypatch, compute_copying_logits, make_draft_model(compute_draft_logits), get_dense_cost)
        < 0.5
    )
    assert (
        measure_time_ratio(monkeypatch, compute_logits, make_draft_model(compute_logits), get_dense_cost, temperature=1)
        < 0.3
    )


def test_speculation_backs_off_with_low_acceptance_or_costly_rows(monkeypatch):
    assert measure_time_ratio(monkeypatch, compute_logits, PromptLookup(1, 4), lambda rows: 0.85 + 0.15 * rows) < 1.03
    assert measure_time_ratio(monkeypatch, compute_copying_logits, PromptLookup(1, 4), lambda rows: rows) < 1.1
    assert (
        measure_time_ratio(monkeypatch, compute_copying_logits, PromptLookup(1, 4), get_dense_cost, num_streams=16) <= 1
    )
    assert (
        measure_time_ratio(
            monkeypatch, compute_logits, make_draft_model(lambda tokens: compute_logits([*tokens, 0])), get_dense_cost
        )
        < 1.1
    )


@given(st.lists(st.integers(0, 3), min_size=1, max_size=90), st.integers(1, 40), st.integers(1, 3))
def test_prompt_lookup_proposes_continuation_of_earlier_match(text, stride, min_length):
    tokens = array("i")
    matcher = NgramMatcher(tokens, [4, min_length])
    for start in range(0, len(text), stride):
        tokens.extend(text[start : start + stride])
        matcher.index_new_tokens()
        suffix = tokens[-min_length:]
        continuations = {tokens[i] for i in range(min_length, len(tokens)) if tokens[i - min_length : i] == suffix}
        if matcher.estimate_acceptance(3):
            assert matcher.propose_draft(3)[0] in continuations
            assert np.all(np.diff(matcher.estimate_acceptance(3)) <= 0)
        elif start == 0:
            assert not continuations


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_draft_logits_do_not_change_results(value):
    proposer, _ = make_draft_model(lambda tokens: np.full(VOCAB_SIZE, value, np.float32))
    request = make_request([1, 2, 3])
    assert run_requests(make_engine(speculator=Speculator(proposer, 4))[0], request) == run_requests(
        make_engine()[0], request
    )
