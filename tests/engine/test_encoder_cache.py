from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lowbit.core.multimodal import MultimodalItem
from lowbit.engine.encoder_cache import EncoderCache
from lowbit.engine.messages import PlaceholderRange
from tests.engine.scripted import (
    Clock,
    compute_logits,
    generate_greedy,
    get_request_ids,
    make_engine,
    make_request,
    run_requests,
)

IMAGE_TOKENS, BROKEN = 20, 9


class ScriptedEncoder:
    def __init__(self, clock=None):
        self.clock, self.started, self.num_finished = clock, [], 0

    def __call__(self, mm_item):
        self.started.append(mm_item.key[0])
        try:
            for _ in range(20):
                if self.clock:
                    self.clock.now += 0.1
                yield
            if mm_item.key[0] == BROKEN:
                raise MemoryError
            return make_embeddings(mm_item.key[0])[:, None].astype(np.float32)
        finally:
            self.num_finished += 1


def make_embeddings(name):
    return 100 * name + np.arange(IMAGE_TOKENS)


def make_image_request(names, num_leading=5, num_trailing=10, **params):
    """Return a request in which each image's tokens share one rope position, and its expected greedy tokens."""
    token_ids, inputs, positions, placeholders = [1] * num_leading, [1] * num_leading, list(range(num_leading)), []
    for name in names:
        mm_item = MultimodalItem(np.zeros(0), (1, 1, IMAGE_TOKENS), bytes([name] * 32))
        placeholders.append(PlaceholderRange(len(token_ids), len(token_ids) + IMAGE_TOKENS, mm_item))
        token_ids += [0] * IMAGE_TOKENS
        inputs += make_embeddings(name).tolist()
        positions += [positions[-1] + 1] * IMAGE_TOKENS
    token_ids += [2] * num_trailing
    inputs += [2] * num_trailing
    positions += range(positions[-1] + 1, positions[-1] + 1 + num_trailing + 30)
    shifts = 3000 * (np.array(positions) - np.arange(len(positions)))
    expected = generate_greedy(inputs, 30, lambda values: compute_logits(values + shifts[: len(values)]))
    multimodal = {"mm_items": tuple(placeholders), "rope_positions": np.int32([positions[: len(token_ids)]] * 3)}
    return make_request(token_ids, temperature=0, max_tokens=30, **multimodal, **params), expected


cases = st.builds(
    make_image_request,
    st.lists(st.integers(1, 2), min_size=1, max_size=3),
    st.sampled_from([5, 13, 32]),
    st.integers(0, 1),
    n=st.integers(1, 2),
)


@settings(max_examples=50)
@given(
    st.lists(cases, min_size=1, max_size=4),
    st.sampled_from([7, 200]),
    st.sampled_from([4, 30]),
    st.booleans(),
    st.booleans(),
)
def test_results_are_independent_of_chunks_preemption_and_caches(
    cases, num_tokens, num_blocks, has_capacity, supports_overlap
):
    engine, _ = make_engine(
        encoder=EncoderCache(ScriptedEncoder(), has_capacity << 20),
        supports_overlap=supports_overlap,
        num_tokens=num_tokens,
        num_blocks=num_blocks,
        context_length=128,
    )
    for _ in ("fresh", "cached"):
        for (_, expected), result in zip(cases, run_requests(engine, *(request for request, _ in cases)), strict=True):
            assert all(output.token_ids == expected for output in result.outputs)


def test_every_key_byte_separates_images_in_both_caches():
    engine, _ = make_engine(encoder=EncoderCache(encoder := ScriptedEncoder()))
    request = make_image_request([1])[0]
    (placeholder,) = request.mm_items
    for index in range(33):
        mm_item = replace(placeholder.mm_item, key=bytes(1 + (offset == index) for offset in range(32)))
        (result,) = run_requests(engine, replace(request, mm_items=(placeholder._replace(mm_item=mm_item),)))
        assert (result.num_cached_tokens, len(encoder.started)) == (0, index + 1)


def test_encoder_runs_only_on_misses_in_both_caches():
    engine, _ = make_engine(encoder=EncoderCache(encoder := ScriptedEncoder(), capacity_bytes=2 * IMAGE_TOKENS * 4))
    run_requests(
        engine,
        make_image_request([1, 2])[0],
        make_image_request([1, 2], num_leading=6)[0],
        make_image_request([1], num_leading=7)[0],
    )
    assert encoder.started == [1, 2]
    run_requests(engine, make_image_request([3], num_leading=12)[0])
    run_requests(engine, make_image_request([4, 5])[0])
    (result,) = run_requests(engine, make_image_request([3, 1], num_leading=12)[0])
    assert (result.num_cached_tokens, encoder.started) == (32, [1, 2, 3, 4, 5, 1])


def test_text_continues_during_encoding_and_abort_cancels_it(monkeypatch):
    clock = Clock(monkeypatch)
    engine, _ = make_engine(encoder=EncoderCache(encoder := ScriptedEncoder(clock)))
    engine.add_request(image_request := make_image_request([1])[0])
    engine.add_request(text := make_request([1, 2]))
    for _ in range(5):
        before = clock.now
        assert get_request_ids(engine.run_step()) == [text.request_id]
        assert clock.now - before < 0.5
    assert (encoder.started, encoder.num_finished) == ([1], 0)
    engine.abort_request(image_request.request_id)
    assert encoder.num_finished == 1


@pytest.mark.parametrize("first", [True, False])
def test_encoder_failure_ends_only_its_request(first):
    engine, _ = make_engine(encoder=EncoderCache(ScriptedEncoder()))
    good, expected = make_image_request([1])
    failed, result = run_requests(engine, make_image_request([BROKEN, 1] if first else [1, BROKEN], n=2)[0], good)
    assert "MemoryError" in failed.error
    assert (result.error, result.outputs[0].token_ids) == (None, expected)


def test_cache_salt_separates_encoder_caches():
    engine, _ = make_engine(encoder=EncoderCache(encoder := ScriptedEncoder()))
    counts = []
    for num_leading, salt in enumerate([b"first", b"second", b"first"], 5):
        request, expected = make_image_request([1], num_leading=num_leading)
        (result,) = run_requests(engine, replace(request, cache_salt=salt))
        assert result.outputs[0].token_ids == expected
        counts.append(len(encoder.started))
    assert counts == [1, 2, 2]
