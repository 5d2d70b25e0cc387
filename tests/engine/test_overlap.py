"""Submitting a step before the previous one is awaited. The scripted runner executes a step only when it is awaited."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engine.scripted import (
    add_requests,
    compute_logits,
    generate_greedy,
    make_engine,
    make_request,
    make_token_ids,
    run_requests,
    run_step,
    run_until_idle,
)
from tests.engine.test_kv_cache import engine_options, long_requests, run_alone

END_IDS = [7]


def compute_failing_logits(token_ids):
    """Return NaN after about one prefix in a hundred."""
    logits = compute_logits(token_ids)
    return logits * np.nan if sum(token_ids) % 101 == 0 else logits


schedules = st.tuples(long_requests, st.sampled_from([0, 0, 1, 9]), st.sampled_from([None, None, 1, 2, 12]))


@settings(max_examples=100)
@given(st.lists(schedules, min_size=1, max_size=6), engine_options(), st.booleans())
def test_overlap_does_not_change_results(schedule, options, has_failures):
    """Each request has the step at which it arrives, and the number of steps after which it is aborted, if any."""
    model = {"script": compute_failing_logits if has_failures else compute_logits, "end_ids": END_IDS}
    engine, _ = make_engine(supports_overlap=True, **model, **options)
    results = {}
    for step in range(22):
        for request, arrival_step, num_steps in schedule:
            if step == arrival_step:
                results |= add_requests(engine, request)
            elif num_steps and step == arrival_step + num_steps:
                engine.abort_request(request.request_id)
        run_step(engine, results)
    run_until_idle(engine, results)

    for request, _, num_steps in schedule:
        actual, expected = results[request.request_id], run_alone(request, samples_on_device=True, **model)
        if actual.finished and not actual.error:
            assert (actual.outputs, actual.prompt_logprobs) == (expected.outputs, expected.prompt_logprobs)
            continue
        assert actual.error == expected.error if actual.finished else num_steps
        for output, expected_output in zip(actual.outputs, expected.outputs, strict=True):
            length = min(len(output.token_ids), len(expected_output.token_ids))
            assert output.token_ids[:length] == expected_output.token_ids[:length]


def test_mixed_steps_are_overlapped():
    engine, runner = make_engine(supports_overlap=True, num_tokens=16)
    prompts = [[1], make_token_ids(200)]
    requests = [make_request(prompt, temperature=0, max_tokens=30, client_id="same") for prompt in prompts]
    batches = []
    runner.on_batch = batches.append
    results = run_requests(engine, *requests)
    assert [result.outputs[0].token_ids for result in results] == [generate_greedy(prompt, 30) for prompt in prompts]
    assert runner.num_computed_tokens == 201 + 2 * 29
    assert runner.num_pending_tokens >= 2 * 29 - 1
    assert runner.num_overlapped_steps >= len(batches) - 2


def test_stop_token_wastes_one_row_that_is_not_published():
    prompt = make_token_ids(28)
    expected = generate_greedy(prompt, 4)
    engine, runner = make_engine(supports_overlap=True)
    engine.add_request(make_request([1], max_tokens=200), is_streaming=False)
    for _ in range(3):
        engine.run_step()
    engine.add_request(request := make_request(prompt, temperature=0, stop_token_ids=expected[-1:]))
    positions = []
    runner.on_batch = lambda batch: positions.extend(batch.positions[1:])
    token_ids = [
        token_id
        for _ in range(10)
        for update in engine.run_step()
        for token_id in update.token_ids
        if update.request_id == request.request_id
    ]
    assert token_ids == expected
    assert positions == list(range(32))
    engine.add_request(make_request([*prompt, *expected, 1], max_tokens=1))
    engine.run_step()
    assert engine.get_stats().num_prefix_hits == 0


@pytest.mark.parametrize("params", [{"frequency_penalty": 1.0}, {"logit_bias": {3: 1}}, {"n": 2}])
def test_host_sampled_tokens_are_never_pending(params):
    request = make_request(make_token_ids(40), **params)
    engine, runner = make_engine(supports_overlap=True)
    assert run_requests(engine, request) == run_requests(make_engine()[0], request)
    assert runner.num_pending_tokens == 0


@pytest.mark.parametrize("failing_step", [0, 1, 4])
def test_engine_is_usable_after_runner_exception(failing_step):
    engine, runner = make_engine(supports_overlap=True)
    prompt, step_indices = make_token_ids(100), iter(range(1000))

    def check_step(batch):
        if next(step_indices) == failing_step:
            runner._queue.clear()
            raise MemoryError

    runner.on_batch = check_step
    with pytest.raises(MemoryError):
        run_requests(engine, request := make_request(prompt))
    engine.abort_request(request.request_id)
    [result] = run_requests(engine, make_request(prompt, temperature=0))
    assert result.outputs[0].token_ids == generate_greedy(prompt, 16)


@pytest.mark.parametrize("step_index", [2, 3, 6])
def test_step_in_flight_is_discarded_after_preemption_and_immediate_readmission(monkeypatch, step_index):
    engine, _ = make_engine(supports_overlap=True, num_tokens=40)
    scheduler, admit_waiting = engine.scheduler, engine.scheduler.admit_waiting

    def preempt_and_admit(prefills):
        if scheduler.step_index == step_index:
            for sequence in list(scheduler.running):
                scheduler._preempt_sequence(sequence)
        return admit_waiting(prefills)

    monkeypatch.setattr(scheduler, "admit_waiting", preempt_and_admit)
    prompt = make_token_ids(100)
    [result] = run_requests(engine, make_request(prompt, temperature=0))
    assert result.outputs[0].token_ids == generate_greedy(prompt, 16)
    assert engine.get_stats().num_preemptions == 1
