"""Sliding windows and recurrent state. The scripted runner checks every cache entry and state that a step reads."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lowbit.core.batch import BLOCK_TOKENS
from lowbit.engine.kv_cache import count_sequence_blocks
from lowbit.engine.speculative.ngram import PromptLookup
from lowbit.engine.speculative.proposer import Speculator
from tests.engine.scripted import generate_greedy, make_engine, make_request, make_token_ids, run_requests

CONTEXT_LENGTH = 384

cache_windows = st.sampled_from([(None,), (2,), (33,), (34, None), (None, 65, 65), (9, 100)])
long_requests = st.builds(
    lambda prefix_length, suffix_length, seed, **options: make_request(
        make_token_ids(prefix_length) + make_token_ids(suffix_length, seed), seed=seed, **options
    ),
    prefix_length=st.sampled_from([0, 63, 160]),
    suffix_length=st.sampled_from([1, 20, 130]),
    seed=st.integers(1, 3),
    client_id=st.sampled_from("abc"),
    n=st.sampled_from([1, 1, 3]),
    max_tokens=st.sampled_from([1, 5, 70]),
    temperature=st.sampled_from([0, 1.0]),
    frequency_penalty=st.sampled_from([0, 0, 0.5]),
    prompt_logprobs=st.sampled_from([None, None, 0]),
)


@st.composite
def engine_options(draw):
    """Draw the options of `make_engine`. The cache may hold just one sequence."""
    windows, num_tokens = draw(cache_windows), draw(st.sampled_from([7, 40, 200]))
    min_blocks = count_sequence_blocks(windows, CONTEXT_LENGTH, num_tokens)
    return {
        "cache_windows": windows,
        "num_tokens": num_tokens,
        "num_blocks": min_blocks + draw(st.sampled_from([0, 1, 5, min_blocks, 200])),
        "num_sequences": draw(st.sampled_from([1, 3, 7])),
        "context_length": CONTEXT_LENGTH,
        "has_state": draw(st.sampled_from([False, False, True])),
        "prefix_caching": draw(st.sampled_from([True, True, False])),
    }


def run_alone(request, **options):
    """Return the result from one chunk, with full attention and no other request."""
    limits = {"num_tokens": CONTEXT_LENGTH, "num_logit_rows": CONTEXT_LENGTH, "context_length": CONTEXT_LENGTH}
    return run_requests(make_engine(**limits, **options)[0], request)[0]


@settings(max_examples=60)
@given(st.lists(long_requests, min_size=2, max_size=5), engine_options(), st.booleans())
def test_results_are_independent_of_windows_and_state(requests, options, speculates):
    engine, _ = make_engine(speculator=Speculator(PromptLookup(1, 4), 4) if speculates else None, **options)
    expected = [run_alone(request) for request in requests]
    for _ in ("uncached", "cached"):
        for actual, result in zip(run_requests(engine, *requests), expected, strict=True):
            assert (actual.outputs, actual.prompt_logprobs) == (result.outputs, result.prompt_logprobs)


@pytest.mark.parametrize(
    ("num_layers", "group_size", "num_window_groups", "window"),
    [(26, 4, 6, 512), (34, 6, 5, 1024), (48, 10, 4, 1024), (62, 13, 4, 1024)],
    ids=["1b", "4b", "12b", "27b"],
)
@pytest.mark.parametrize("step_tokens", [512, 8192])
def test_gemma3_shapes_need_under_30_percent_of_full_cache(
    num_layers, group_size, num_window_groups, window, step_tokens
):
    num_blocks = count_sequence_blocks([None] + [window] * num_window_groups, 32_768, step_tokens)
    assert num_blocks * group_size <= 0.3 * num_layers * 32_768 / BLOCK_TOKENS


@pytest.mark.parametrize("supports_overlap", [False, True])
def test_long_context_runs_in_30_percent_of_full_cache(supports_overlap):
    engine, runner = make_engine(
        cache_windows=[None] + [1024] * 5,
        context_length=32_768,
        num_tokens=8192,
        num_blocks=int(0.3 * 6 * 32_768 / BLOCK_TOKENS),
        supports_overlap=supports_overlap,
    )
    prompt = make_token_ids(32_728)
    [result] = run_requests(engine, make_request(prompt, temperature=0, max_tokens=None))
    assert result.outputs[0].token_ids == generate_greedy(prompt, 40)
    assert runner.num_computed_tokens == 32_767


def test_prefix_hit_needs_only_blocks_in_window():
    engine, runner = make_engine(cache_windows=[40], context_length=1024, num_tokens=32, num_blocks=5)
    prompt = make_token_ids(1000)
    results = [run_requests(engine, make_request(prompt, temperature=0, max_tokens=2))[0] for _ in range(2)]
    assert [result.num_cached_tokens for result in results] == [0, 992]
    assert results[1].outputs[0].token_ids == generate_greedy(prompt, 2)
    assert runner.num_computed_tokens == 1001 + 9


@pytest.mark.parametrize("supports_overlap", [False, True])
def test_windowed_requests_compute_shared_prefix_once(supports_overlap):
    options = {"cache_windows": [None, 40], "context_length": 512, "num_blocks": 200}
    engine, runner = make_engine(supports_overlap=supports_overlap, **options)
    prompts = [make_token_ids(320) + make_token_ids(100, seed) for seed in (1, 2, 3)]
    results = run_requests(engine, *(make_request(prompt, max_tokens=1) for prompt in prompts))
    assert sum(result.num_cached_tokens for result in results) == 2 * 320
    assert runner.num_computed_tokens == 320 + 3 * 100


def test_recurrent_model_computes_each_sample_from_start():
    engine, runner = make_engine(has_state=True, speculator=Speculator(PromptLookup(1, 4), 4))
    request = make_request([1, 2] * 40, n=3, max_tokens=10)
    results = run_requests(engine, request) + run_requests(engine, request)
    assert [result.num_cached_tokens for result in results] == [0, 0]
    assert runner.num_computed_tokens == 2 * 3 * (80 + 9)
