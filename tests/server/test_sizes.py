"""Measuring bodies, and encoding large responses."""

import json
from array import array

from hypothesis import given
from hypothesis import strategies as st

from lowbit.server.body_size import BodyMeter
from lowbit.server.encoding import CHUNK_CHARACTERS, iter_json, read_chunk

texts = st.text('a\\",:[{é', max_size=6)
values = st.recursive(
    st.integers() | texts, lambda inner: st.lists(inner) | st.dictionaries(texts, inner), max_leaves=9
)


def mask_strings(value):
    """Return the JSON of `value` with each string replaced by letters of the same encoded length."""
    if isinstance(value, str):
        return '"' + "a" * (len(json.dumps(value)) - 2) + '"'
    if isinstance(value, dict):
        return "{" + ", ".join(f"{mask_strings(key)}: {mask_strings(item)}" for key, item in value.items()) + "}"
    return "[" + ", ".join(map(mask_strings, value)) + "]" if isinstance(value, list) else str(value)


@given(value=values, chunk_size=st.integers(1, 9))
def test_body_meter_ignores_string_contents_and_chunk_boundaries(value, chunk_size):
    body, meter = json.dumps(value).encode(), BodyMeter()
    actual = sum(meter.add_chunk(body[start : start + chunk_size]) for start in range(0, len(body), chunk_size))
    assert actual == BodyMeter().add_chunk(mask_strings(value).encode())


def make_lazy(value):
    if isinstance(value, dict):
        return {key: make_lazy(item) for key, item in value.items()}
    return map(make_lazy, value) if isinstance(value, list) else value


@given(value=values, count=st.sampled_from([0, 1, 8192, 8193]))
def test_iter_json_matches_json_module(value, count):
    actual = "".join(iter_json([make_lazy(value), array("I", range(count))]))
    assert json.loads(actual) == [value, list(range(count))]


def test_read_chunk_consumes_only_one_chunk_of_items():
    items = iter(range(10**9))
    assert len(read_chunk(iter_json({"items": items}))) < CHUNK_CHARACTERS + 10
    assert next(items) < CHUNK_CHARACTERS


def test_large_response_matches_stream(http):
    body = {"prompt": "a", "n": 4, "max_tokens": 250, "ignore_eos": True, "logprobs": 5, "seed": 1}
    response = http.post("/v1/completions", json=body)
    assert "content-length" not in response.headers
    events = http.post("/v1/completions", json=body | {"stream": True}).text.split("data: ")[1:-1]
    deltas = [json.loads(event)["choices"][0] for event in events]
    assert response.json()["usage"]["completion_tokens"] == 1000
    for choice in response.json()["choices"]:
        choice_deltas = [delta for delta in deltas if delta["index"] == choice["index"]]
        assert choice["text"] == "".join(delta["text"] for delta in choice_deltas)
        for key, actual in choice["logprobs"].items():
            assert actual == [item for delta in choice_deltas for item in delta["logprobs"][key]]


def test_token_routes_count_prompts_beyond_context(http, llm):
    messages = [{"role": "user", "content": "今日は, [hello]: " * 10_000}]
    expected = llm.get_tokenizer().apply_chat_template(messages, add_generation_prompt=True)
    assert http.post("/tokenize", json={"messages": messages}).json()["tokens"] == expected
    assert http.post("/v1/messages/count_tokens", json={"messages": messages}).json()["input_tokens"] == len(expected)
