"""The engine's work is linear in its input, and it keeps no reference to a request that has ended."""

import gc
import sys
import weakref

import pytest

from lowbit.engine.speculative.ngram import PromptLookup
from lowbit.engine.speculative.proposer import Speculator
from tests.engine.scripted import Clock, make_engine, make_request, make_token_ids, run_requests


def count_executed_lines(num_prompts, length):
    engine, _ = make_engine(context_length=32_064, num_blocks=1002, speculator=Speculator(PromptLookup(1, 4), 4))
    requests = [make_request(make_token_ids(length, seed), temperature=0, max_tokens=3) for seed in range(num_prompts)]
    count, before = 0, sys.gettrace()

    def count_event(frame, event, argument):
        nonlocal count
        count += 1
        return count_event

    sys.settrace(count_event)
    try:
        run_requests(engine, *requests)
    finally:
        sys.settrace(before)
    return count


@pytest.mark.parametrize(("small", "large"), [((1, 3200), (1, 32_000)), ((100, 40), (1000, 40))], ids=["long", "many"])
def test_engine_work_is_linear_in_input_size(monkeypatch, small, large):
    Clock(monkeypatch)
    assert count_executed_lines(*large) < 11 * count_executed_lines(*small)


@pytest.mark.parametrize("steps", [0, 3, 99], ids=["waiting", "running", "finished"])
@pytest.mark.parametrize("supports_overlap", [False, True])
def test_ended_request_is_released(steps, supports_overlap):
    speculator = None if supports_overlap else Speculator(PromptLookup(1, 4), 4)
    engine, _ = make_engine(speculator=speculator, supports_overlap=supports_overlap)
    engine.add_request(request := make_request(make_token_ids(40), temperature=0, max_tokens=20, n=2))
    for _ in range(steps):
        engine.run_step()
    engine.abort_request(request.request_id)
    request = weakref.ref(request)
    gc.collect()
    assert request() is None


def test_request_aborted_while_waiting_for_blocks_is_released():
    engine, _ = make_engine(context_length=128, num_blocks=4)
    engine.add_request(make_request(make_token_ids(100), max_tokens=20))
    engine.add_request(request := make_request(make_token_ids(100, 1)))
    for _ in range(3):
        engine.run_step()
    engine.abort_request(request.request_id)
    request = weakref.ref(request)
    gc.collect()
    assert request() is None
