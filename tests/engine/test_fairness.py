"""One client must not delay another. Time is simulated: a scripted runner advances the clock by its cost."""

import threading
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from lowbit.core.batch import BatchLimits, StepOutput
from lowbit.engine import generation
from lowbit.engine.core import EngineCore
from lowbit.engine.encoder_cache import EncoderCache
from lowbit.engine.grammar_cache import GrammarCache
from lowbit.engine.logprobs import PackedLogprobs
from lowbit.engine.messages import GrammarSpec
from lowbit.engine.sampling_params import StructuredOutputsParams
from lowbit.text.grammar import Grammar
from lowbit.text.tokenizer import Tokenizer
from tests.engine.scripted import (
    VOCAB_SIZE,
    Clock,
    add_requests,
    make_engine,
    make_request,
    make_token_ids,
    run_requests,
    run_step,
)
from tests.engine.test_encoder_cache import ScriptedEncoder, make_image_request
from tests.support.chat_model import byte_level_tokenizer, write_tokenizer

CONTEXT_LENGTH = 4096


class Device(NamedTuple):
    """The seconds for reading the weights, for one token, and for one token of a decode's context."""

    step_seconds: float
    token_seconds: float
    context_seconds: float


CPU = Device(0.015, 0.0017, 4e-6)  # 1.7 billion parameters on two cores
GPU = Device(0.008, 1e-5, 2e-8)


class Simulation:
    """An engine, and a `ModelRunner` whose device runs one step at a time while the host continues."""

    def __init__(
        self,
        monkeypatch,
        device=CPU,
        *,
        num_tokens=512,
        num_sequences=256,
        num_blocks=4096,
        is_server=True,
        supports_overlap=False,
        **cache,
    ):
        self.clock, self.device, self.step_sizes = Clock(monkeypatch), device, []
        self.supports_overlap = self.samples_on_device = supports_overlap
        self.busy_until = self.busy_seconds = 0.0
        limits = BatchLimits(num_tokens, num_sequences, max(num_sequences, 128), CONTEXT_LENGTH, num_blocks)
        self.engine = EngineCore(self, limits, None, frozenset(), **cache)
        if is_server:
            self.engine.expect_clients()
        self.client_ids, self.token_counts = {}, Counter()

    def submit_forward(self, batch):
        lengths = np.diff(batch.query_start_loc)
        is_decode = np.repeat(lengths == 1, lengths)
        seconds = self.device.token_seconds * (len(batch.input_ids) + batch.positions[~is_decode].sum() / 4800)
        seconds += self.device.context_seconds * batch.positions[is_decode].sum()
        seconds = max(seconds, self.device.step_seconds)
        self.busy_until = max(self.busy_until, self.clock.now) + seconds
        self.busy_seconds += seconds
        self.step_sizes.append(len(batch.input_ids))
        self.num_rows = len(batch.logits_indices)

    def submit_sampling(self, metadata):
        end_time, num_rows = self.busy_until, self.num_rows

        def wait_for_output():
            self.clock.now = max(self.clock.now, end_time)
            return StepOutput([0] * num_rows, np.zeros((num_rows, VOCAB_SIZE), np.float32))

        return wait_for_output

    def add_client(self, num_prompts, length, *, is_streaming=False, **params):
        client_id = f"client {len(self.client_ids)}"
        seed = len(self.engine.scheduler.clients) + len(self.step_sizes)
        for index in range(num_prompts):
            request = make_request(
                make_token_ids(length, 1000 * seed + index), temperature=0, client_id=client_id, **params
            )
            self.client_ids[request.request_id] = client_id
            self.engine.add_request(request, is_streaming=is_streaming)
        return client_id

    def run_steps(self, num_steps=1):
        for _ in range(num_steps):
            self.token_counts.update(self.client_ids[update.request_id] for update in self.engine.run_step())

    def slow_down_logprobs(self, monkeypatch, seconds):
        def compute_slowly(*arguments, compute=generation.compute_logprobs):
            self.clock.advance(seconds)
            return compute(*arguments)

        monkeypatch.setattr(generation, "compute_logprobs", compute_slowly)

    def measure_latency(self, length=40, max_tokens=2, num_tokens=2):
        """Return the latency of a request that arrives just as a step starts, which is the worst case."""
        start = self.clock.now
        self.run_steps()
        client_id = self.add_client(1, length, max_tokens=max_tokens)
        while self.token_counts[client_id] < num_tokens and self.clock.now - start < 60:
            self.run_steps()
        return self.clock.now - start


large_clients = st.fixed_dictionaries(
    {
        "num_prompts": st.sampled_from([1, 2, 60]),
        "length": st.sampled_from([3, 300, 3900]),
        "n": st.sampled_from([1, 128]),
        "max_tokens": st.sampled_from([100, None]),
        "prompt_logprobs": st.sampled_from([None, None, 0]),
        "is_streaming": st.booleans(),
    }
)


@settings(max_examples=40)
@given(
    st.lists(large_clients, min_size=1, max_size=4),
    st.sampled_from([1, 4, 256]),
    st.sampled_from([128, 4096]),
    st.integers(0, 40),
    st.booleans(),
)
@example([{"num_prompts": 2, "length": 1, "n": 128, "max_tokens": 4000}], 256, 4096, 20, False)
@example([{"num_prompts": 1, "length": 4090, "max_tokens": None}], 256, 128, 3, False)
@example([{"num_prompts": 1, "length": 3, "max_tokens": None}] * 256, 256, 4096, 20, False)
def test_two_token_request_takes_under_one_second(clients, num_sequences, num_blocks, num_steps, supports_overlap):
    with pytest.MonkeyPatch.context() as monkeypatch:
        simulation = Simulation(
            monkeypatch, num_sequences=num_sequences, num_blocks=num_blocks, supports_overlap=supports_overlap
        )
        for client in clients:
            simulation.add_client(**client)
        for _ in range(3):
            simulation.run_steps(num_steps)
            assert simulation.measure_latency() < 1


def test_two_token_request_overtakes_long_prompt_on_slow_model(monkeypatch):
    simulation = Simulation(monkeypatch, CPU._replace(token_seconds=0.01))
    simulation.add_client(1, 4000, max_tokens=1)
    simulation.run_steps(40)
    assert simulation.measure_latency(length=1) < 1


@pytest.mark.parametrize("length", [1, 40])
def test_two_token_request_overtakes_burst_of_new_clients(monkeypatch, length):
    simulation = Simulation(monkeypatch, CPU._replace(token_seconds=0.003))
    simulation.measure_latency()
    for _ in range(250):
        simulation.add_client(1, length, max_tokens=None)
    assert simulation.measure_latency(length) < 1


@pytest.mark.parametrize(("num_sequences", "num_blocks"), [(1, 4096), (256, 128)], ids=["slots", "blocks"])
def test_short_prompt_with_unlimited_output_overtakes_and_then_yields(monkeypatch, num_sequences, num_blocks):
    simulation = Simulation(monkeypatch, num_sequences=num_sequences, num_blocks=num_blocks)
    first = simulation.add_client(1, 3900, max_tokens=None)
    simulation.run_steps(60)
    assert simulation.measure_latency(length=200, max_tokens=None) < 1
    simulation.run_steps(300)
    assert simulation.token_counts[first] == CONTEXT_LENGTH - 3900


@pytest.mark.parametrize(("num_sequences", "num_blocks"), [(1, 4096), (4, 4096), (256, 128)])
@pytest.mark.parametrize("max_tokens", [2, 100])
@pytest.mark.parametrize("options", [{}, {"supports_overlap": True}, {"has_state": True}, {"cache_windows": [512]}])
def test_continuous_short_requests_do_not_starve_long_request(
    monkeypatch, num_sequences, num_blocks, max_tokens, options
):
    simulation = Simulation(monkeypatch, num_sequences=num_sequences, num_blocks=num_blocks, **options)
    long = simulation.add_client(1, 4070, max_tokens=24)
    for _ in range(3000):
        while len(simulation.engine.scheduler.clients) < 8:
            simulation.add_client(1, 40, max_tokens=max_tokens)
        simulation.run_steps()
        if simulation.token_counts[long] == 24:
            return
    pytest.fail(f"The long request has {simulation.token_counts[long]} of its 24 tokens.")


def test_clients_share_slots_equally(monkeypatch):
    simulation = Simulation(monkeypatch, num_sequences=30)
    client_ids = []
    for _ in range(3):
        client_ids.append(simulation.add_client(40, 5, max_tokens=None))
        simulation.run_steps(5)
    simulation.token_counts.clear()
    simulation.run_steps(10)
    assert [simulation.token_counts[client_id] for client_id in client_ids] == [100] * 3


def test_clients_alternate_when_decodes_exceed_step_time(monkeypatch):
    simulation = Simulation(monkeypatch, CPU._replace(context_seconds=1e-4))
    simulation.measure_latency()
    client_ids = [simulation.add_client(1, 1000, max_tokens=None) for _ in range(12)]
    simulation.run_steps(200)
    simulation.token_counts.clear()
    simulation.run_steps(24)
    counts = [simulation.token_counts[client_id] for client_id in client_ids]
    assert 0 < max(counts) - 1 <= min(counts) < 12


def test_medium_prompt_overtakes_long_prompts(monkeypatch):
    simulation = Simulation(monkeypatch)
    simulation.add_client(8, 4000, max_tokens=1)
    simulation.run_steps(5)
    seconds_alone = 1000 * CPU.token_seconds * 1.1
    assert simulation.measure_latency(length=1000, max_tokens=200, num_tokens=1) < 2 * seconds_alone + 1


def test_step_size_is_unlimited_for_single_offline_client(monkeypatch):
    simulation = Simulation(monkeypatch, is_server=False)
    simulation.add_client(16, 128, max_tokens=1)
    simulation.run_steps(4)
    assert simulation.step_sizes == [512] * 4


@pytest.mark.parametrize("num_tokens", [2048, 8192])
@pytest.mark.parametrize("supports_overlap", [False, True])
def test_step_size_is_unlimited_on_gpu(monkeypatch, num_tokens, supports_overlap):
    simulation = Simulation(
        monkeypatch, GPU, num_tokens=num_tokens, num_blocks=20_000, supports_overlap=supports_overlap
    )
    for _ in range(100):
        simulation.add_client(1, 200, max_tokens=None, is_streaming=True)
    simulation.run_steps(30)
    simulation.add_client(1, 40, max_tokens=100)
    simulation.run_steps(3)
    for _ in range(40):
        simulation.add_client(1, 1000, max_tokens=100)
    simulation.run_steps(4)
    assert simulation.step_sizes[-4:] == [num_tokens] * 4


def test_full_queue_of_equal_requests_causes_few_preemptions(monkeypatch):
    simulation = Simulation(monkeypatch, GPU, num_tokens=2048, num_sequences=32)
    for _ in range(128):
        simulation.add_client(1, 100, max_tokens=200)
    while simulation.engine.has_requests:
        simulation.run_steps()
    assert sum(simulation.step_sizes) < 1.03 * 128 * 299


@pytest.mark.parametrize("num_clients", [1, 8])
@pytest.mark.parametrize("options", [{}, {"supports_overlap": True}, {"has_state": True}])
def test_slow_host_work_is_rationed(monkeypatch, num_clients, options):
    simulation = Simulation(monkeypatch, GPU, **options)
    simulation.slow_down_logprobs(monkeypatch, 0.02)
    client_ids = [simulation.add_client(1, 5, n=128, logprobs=1, max_tokens=None) for _ in range(num_clients)]
    for _ in range(8):
        assert simulation.measure_latency() < 1
    assert all(simulation.token_counts[client_id] for client_id in client_ids)


@settings(max_examples=60)
@given(
    st.integers(1, 5),
    st.sampled_from([31, 32, 64]),
    st.sampled_from([0.03, 1.0]),
    st.sampled_from([4, 64]),
    st.sampled_from([None, 1]),
    st.fixed_dictionaries({"has_state": st.booleans(), "supports_overlap": st.booleans()}),
)
def test_deferred_rows_do_not_change_results(n, length, seconds, num_blocks, prompt_logprobs, options):
    params = {"n": n, "max_tokens": 6, "logprobs": 1, "prompt_logprobs": prompt_logprobs}
    requests = [
        make_request(make_token_ids(length, seed), seed=seed, client_id=str(seed % 2), **params) for seed in range(4)
    ]
    is_device = options["supports_overlap"]
    expected = [run_requests(make_engine(samples_on_device=is_device)[0], request)[0] for request in requests]
    with pytest.MonkeyPatch.context() as monkeypatch:
        clock = Clock(monkeypatch)

        def compute_slowly(*arguments, compute=generation.compute_logprobs):
            clock.now += seconds
            return compute(*arguments)

        monkeypatch.setattr(generation, "compute_logprobs", compute_slowly)
        assert run_requests(make_engine(context_length=128, num_blocks=num_blocks, **options)[0], *requests) == expected


def test_clients_alternate_at_vision_encoder(monkeypatch):
    engine, _ = make_engine(
        encoder=EncoderCache(encoder := ScriptedEncoder(Clock(monkeypatch))), num_tokens=256, num_blocks=100
    )
    engine.add_request(make_image_request([1, 2, 3, 4, 5])[0])
    for _ in range(5):
        engine.run_step()
    engine.add_request(make_image_request([6])[0])
    while engine.has_requests:
        engine.run_step()
    assert encoder.started == [1, 6, 2, 3, 4, 5]


def test_requests_with_same_params_share_processors():
    engine, _ = make_engine()
    first = make_request([1], stop_token_ids=[7], allowed_token_ids=[3, 4])
    for request in (
        first,
        replace(first, request_id="second", prompt_token_ids=[2]),
        make_request([1], allowed_token_ids=[5]),
    ):
        engine.add_request(request)
    processors = [completion.state.processors for completion in engine.scheduler.waiting]
    assert [item is processors[0] for item in processors] == [True, True, False]


def test_packed_logprobs_equal_dictionary():
    logits = np.random.default_rng(0).standard_normal(VOCAB_SIZE, np.float32)
    expected = generation.compute_logprobs(logits, 7, 20)
    packed = PackedLogprobs(expected)
    assert list(packed.items()) == list(expected.items())
    assert (list(packed), list(packed.values()), len(packed)) == (
        list(expected),
        list(expected.values()),
        len(expected),
    )
    assert (packed[7], VOCAB_SIZE in packed) == (expected[7], False)


@pytest.mark.parametrize("options", [{}, {"supports_overlap": True}, {"has_state": True}])
def test_blocked_grammar_mask_delays_only_its_request(tmp_path, monkeypatch, options):
    tokenizer = Tokenizer(write_tokenizer(tmp_path, byte_level_tokenizer()))
    grammars = GrammarCache(tokenizer, 512, [2])
    rows = np.random.default_rng(0).standard_normal((97, 512), np.float32)

    def make_grammar_engine(**options):
        return make_engine(lambda tokens: rows[sum(tokens) % 97], tokenizer, [2], grammars=grammars, **options)[0]

    def make_grammar_request(regex):
        return make_request(
            make_token_ids(32), n=3, top_p=0.9, grammar=GrammarSpec(StructuredOutputsParams(regex=regex))
        )

    slow, fast = make_grammar_request("[a-z]{9}"), make_grammar_request("[0-9]{9}")
    expected = [run_requests(make_grammar_engine(), request)[0].outputs for request in (slow, fast)]
    released = threading.Event()

    def compute_mask(grammar, compute=Grammar._compute_mask):
        assert grammar._compiled is not grammars.get_grammar(slow.grammar)._compiled or released.wait(60)
        return compute(grammar)

    monkeypatch.setattr(Grammar, "_compute_mask", compute_mask)
    engine = make_grammar_engine(**options)
    results = add_requests(engine, slow, fast)
    while engine.has_requests:
        run_step(engine, results)
        assert released.is_set() or not any(output.token_ids for output in results[slow.request_id].outputs)
        if results[fast.request_id].finished:
            released.set()
    assert [result.outputs for result in results.values()] == expected


def test_overlap_keeps_device_busy_during_host_work(monkeypatch):
    simulation = Simulation(monkeypatch, GPU, supports_overlap=True)
    simulation.slow_down_logprobs(monkeypatch, GPU.step_seconds / 20)
    simulation.add_client(10, 200, max_tokens=None, logprobs=0)
    simulation.run_steps(10)
    idle_seconds = simulation.busy_until - simulation.busy_seconds
    for _ in range(20):
        simulation.add_client(1, 700, max_tokens=20)
        simulation.run_steps(5)
    assert simulation.busy_until - simulation.busy_seconds == pytest.approx(idle_seconds)


def test_overlapped_host_time_does_not_shrink_steps(monkeypatch):
    simulation = Simulation(monkeypatch, GPU, num_tokens=2048, supports_overlap=True)
    simulation.add_client(1, 200, max_tokens=None)
    simulation.run_steps(5)
    for _ in range(5):
        simulation.run_steps()
        simulation.clock.advance(0.5)
    simulation.add_client(8, 1000, max_tokens=100)
    simulation.run_steps(3)
    assert simulation.step_sizes[-3:] == [2048] * 3


def test_no_step_is_queued_behind_long_step(monkeypatch):
    simulation = Simulation(monkeypatch, supports_overlap=True)
    simulation.add_client(4, 4000, max_tokens=1)
    for _ in range(30):
        start_time = simulation.clock.now
        simulation.run_steps()
        assert simulation.busy_until - start_time < 0.6
    assert max(simulation.step_sizes) > 200
