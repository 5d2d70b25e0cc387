from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lowbit.core.batch import BLOCK_TOKENS
from tests.engine.scripted import (
    VOCAB_SIZE,
    Clock,
    add_requests,
    compute_logits,
    generate_greedy,
    get_request_ids,
    make_engine,
    make_request,
    make_token_ids,
    run_requests,
)

NAN_MARKER = VOCAB_SIZE - 1


def compute_logprob(prefix, token):
    logits = compute_logits(prefix).astype(float)
    return logits[token] - np.log(np.exp(logits).sum())


requests = st.builds(
    lambda prefix_length, suffix_length, seed, **params: make_request(
        make_token_ids(prefix_length) + make_token_ids(suffix_length, seed), seed=seed, **params
    ),
    prefix_length=st.sampled_from([0, 31, 63]),
    suffix_length=st.integers(1, 20),
    seed=st.integers(1, 3),
    n=st.integers(1, 3),
    max_tokens=st.sampled_from([1, 5, 40]),
    temperature=st.sampled_from([0, 1.0]),
    top_p=st.sampled_from([1.0, 0.8]),
    frequency_penalty=st.sampled_from([0, 0.5]),
    logprobs=st.sampled_from([None, 2]),
    prompt_logprobs=st.sampled_from([None, 1]),
)


@settings(max_examples=40)
@given(st.lists(requests, min_size=2, max_size=5), st.sampled_from([5, 40, 200]), st.integers(4, 8), st.booleans())
def test_results_are_independent_of_batching_caching_and_preemption(requests, num_tokens, num_blocks, caching):
    engine, _ = make_engine(num_tokens=num_tokens, num_blocks=num_blocks, context_length=128, prefix_caching=caching)
    for request, result in zip(requests, run_requests(engine, *requests), strict=True):
        (expected,) = run_requests(make_engine(num_tokens=256, num_logit_rows=256)[0], request)
        assert (result.outputs, result.prompt_logprobs) == (expected.outputs, expected.prompt_logprobs)


def test_preempted_sequences_are_recomputed():
    engine, runner = make_engine(num_blocks=4, context_length=128)
    prompts = [make_token_ids(20, seed) for seed in range(4)]
    results = run_requests(engine, *(make_request(prompt, temperature=0, max_tokens=90) for prompt in prompts))
    assert [result.outputs[0].token_ids for result in results] == [generate_greedy(prompt, 90) for prompt in prompts]
    assert runner.num_computed_tokens > 4 * 110


@pytest.mark.parametrize("caching", [True, False])
def test_prefix_cache_includes_generated_tokens(caching):
    engine, runner = make_engine(prefix_caching=caching)
    prompt = make_token_ids(40)
    (first,) = run_requests(engine, make_request(prompt, max_tokens=30))
    prompt, before = prompt + first.outputs[0].token_ids, runner.num_computed_tokens
    (second,) = run_requests(engine, make_request(prompt, temperature=0, max_tokens=1))
    assert second.num_cached_tokens == (64 if caching else 0)
    assert runner.num_computed_tokens - before == 70 - second.num_cached_tokens
    assert second.outputs[0].token_ids == generate_greedy(prompt, 1)


def test_cache_salt_separates_prefix_caches():
    engine, _ = make_engine()
    request = make_request(make_token_ids(70))
    salts = [b"", b"first", b"second", b"first", b""]
    counts = [run_requests(engine, replace(request, cache_salt=salt))[0].num_cached_tokens for salt in salts]
    assert counts == [0, 0, 0, 64, 64]


@pytest.mark.parametrize("caching", [True, False])
def test_samples_share_prompt_and_differ(caching):
    engine, runner = make_engine(prefix_caching=caching)
    (result,) = run_requests(engine, make_request(make_token_ids(6 * BLOCK_TOKENS), n=12, max_tokens=10))
    assert len({tuple(output.token_ids) for output in result.outputs}) == 12
    assert runner.num_computed_tokens == 6 * BLOCK_TOKENS + 12 * 9


def test_decode_continues_during_long_prefill():
    engine, _ = make_engine(num_tokens=16)
    short, long = make_request([1], max_tokens=100), make_request(make_token_ids(200))
    engine.add_request(short)
    engine.add_request(long)
    assert [get_request_ids(engine.run_step()) for _ in range(13)] == [[short.request_id]] * 13


@pytest.mark.parametrize("tokens", [50, 512])
def test_concurrent_requests_compute_shared_prefix_once(tokens):
    engine, runner = make_engine(num_tokens=tokens)
    prompts = [make_token_ids(5 * BLOCK_TOKENS) + make_token_ids(7, seed) for seed in range(1, 7)]
    results = run_requests(engine, *(make_request(prompt, temperature=0, max_tokens=3) for prompt in prompts))
    assert [result.outputs[0].token_ids for result in results] == [generate_greedy(prompt, 3) for prompt in prompts]
    assert runner.num_computed_tokens == 5 * BLOCK_TOKENS + 6 * (7 + 2)
    assert [result.num_cached_tokens for result in results] == [0] + [5 * BLOCK_TOKENS] * 5


@pytest.mark.parametrize(
    ("step", "token", "is_streaming"), [(0.01, 0.001, True), (0.2, 0.01, True), (0.01, 0.004, False)]
)
def test_prefill_chunks_fit_step_time_limit(monkeypatch, step, token, is_streaming):
    engine, runner = make_engine(num_tokens=512, context_length=8192, num_blocks=300)
    clock, seconds = Clock(monkeypatch), []

    def advance_clock(batch):
        seconds.append(max(step, token * (1 + batch.positions / 2000).sum()))
        clock.now += seconds[-1]

    runner.on_batch = advance_clock
    engine.add_request(make_request([1], max_tokens=None), is_streaming=is_streaming)
    for _ in range(30):
        engine.run_step()
    engine.add_request(long := make_request(make_token_ids(8000)))
    while long.request_id not in get_request_ids(engine.run_step()):
        pass
    if is_streaming:
        assert 0.5 * max(10 * step, 0.5) < np.median(seconds[30:]) <= max(seconds) <= max(10 * step, 0.5)
    else:
        assert 0.35 < np.median(seconds[30:]) <= max(seconds) <= 0.7


def test_logprobs_are_unprocessed_and_complete_with_cached_prompt():
    engine, _ = make_engine()
    prompt = make_token_ids(100)
    run_requests(engine, make_request(prompt))
    (result,) = run_requests(
        engine, make_request(prompt, temperature=0.3, logit_bias={3: 5}, logprobs=0, prompt_logprobs=0)
    )
    output = result.outputs[0]
    tokens, entries = prompt + output.token_ids, result.prompt_logprobs + output.logprobs
    expected = [compute_logprob(tokens[:index], tokens[index]) for index in range(1, len(tokens))]
    assert entries[0] is None
    actual = [entry[token].logprob for token, entry in zip(tokens[1:], entries[1:], strict=True)]
    assert actual == pytest.approx(expected, abs=1e-5)
    assert output.cumulative_logprob == pytest.approx(sum(expected[99:]), abs=1e-4)


def test_prompt_logits_survive_preemption():
    engine, runner = make_engine(num_blocks=5, context_length=128, num_logit_rows=3)
    prompt = make_token_ids(128)
    older = make_request([1] * 20, max_tokens=100, client_id="same")
    newer = make_request(prompt, max_tokens=0, prompt_logprobs=0, returns_prompt_logits=True, client_id="same")
    add_requests(engine, older, newer)
    updates = []
    while engine.has_requests:
        updates += engine.run_step()
    [update] = [update for update in updates if update.request_id == newer.request_id]
    assert runner.num_computed_tokens > 128 + 120
    assert (update.token_ids, update.finish_reason) == ([], "length")
    assert np.array_equal(update.prompt_logits, [compute_logits(prompt[: index + 1]) for index in range(128)])


def test_finish_reasons():
    expected = generate_greedy([1], 63)
    end, stop = expected[2], expected[5]
    assert (expected.index(end), expected.index(stop)) == (2, 5)

    def get_finish(**params):
        engine, _ = make_engine(end_ids=[end], context_length=64)
        output = run_requests(engine, make_request([1], temperature=0, **params))[0].outputs[0]
        return output.token_ids, output.finish_reason, output.stop_reason

    assert get_finish() == get_finish(max_tokens=3) == (expected[:3], "stop", None)
    assert get_finish(max_tokens=2) == (expected[:2], "length", None)
    assert get_finish(ignore_eos=True, stop_token_ids=[stop]) == (expected[:6], "stop", stop)
    assert (
        get_finish(ignore_eos=True, max_tokens=None)
        == get_finish(ignore_eos=True, max_tokens=999)
        == (expected, "length", None)
    )
    tokens, reason, _ = get_finish(min_tokens=5, logit_bias={end: 100})
    assert (tokens.index(end), reason) == (5, "stop")


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("length", [70, 80])
def test_non_finite_logits_fail_one_request_and_unpublish_its_blocks(value, length):
    def script(tokens):
        logits = compute_logits(tokens).copy()
        if tokens[0] == NAN_MARKER and len(tokens) == length:
            logits[7] = value
        return logits

    engine, _ = make_engine(script)
    bad, good = [NAN_MARKER, *make_token_ids(69)], make_token_ids(50)
    failed, result = run_requests(engine, make_request(bad, n=3), make_request(good, temperature=0))
    assert "not finite" in failed.error
    assert [output.finish_reason for output in failed.outputs] == ["error"] * 3
    assert (result.error, result.outputs[0].token_ids) == (None, generate_greedy(good, 16))
    again = run_requests(engine, make_request(bad[:66], max_tokens=1), make_request(good))
    assert [result.num_cached_tokens for result in again] == [0, 32]


@pytest.mark.parametrize("steps", [0, 1, 4, 6])
def test_abort_request_works_at_any_stage(steps):
    engine, _ = make_engine(num_tokens=32, num_sequences=2)
    request = make_request(make_token_ids(100), n=4)
    engine.add_request(request)
    for _ in range(steps):
        engine.run_step()
    engine.abort_request(request.request_id)
    engine.abort_request(request.request_id)
    assert not engine.has_requests
    assert engine.run_step() == []
    (result,) = run_requests(engine, make_request(make_token_ids(100), temperature=0))
    assert result.outputs[0].token_ids == generate_greedy(make_token_ids(100), 16)
