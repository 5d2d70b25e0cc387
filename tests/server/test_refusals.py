import json

import httpx
import pytest
from anthropic.types import ErrorResponse
from hypothesis import given, settings
from hypothesis import strategies as st

from lowbit.server.apis.chat import ChatBody
from lowbit.server.apis.completions import CompletionBody
from lowbit.server.apis.messages import MessagesBody
from lowbit.server.apis.responses import ResponsesBody
from lowbit.server.apis.tokens import TokenizeBody
from lowbit.server.body_size import MAX_BODY_BYTES, MAX_CONTAINERS

CHAT, TEXT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
VALID_BODIES = {
    CHAT: {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2},
    TEXT: {"prompt": "a", "max_tokens": 2},
    RESPONSES: {"input": "a", "max_tokens": 2},
    MESSAGES: {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2},
    "/tokenize": {"prompt": "a"},
}
TOOL = {"type": "function", "function": {"name": "f"}}
DEEP_OBJECT = json.loads('{"a":' * 200 + "1" + "}" * 200)
JSON = {"Content-Type": "application/json"}


def post_fields(http, route, fields):
    return http.post(route, content=json.dumps(VALID_BODIES[route] | fields), headers=JSON)


def assert_error(response, status, message):
    error = response.json()["error"]
    if response.url.path == MESSAGES:
        ErrorResponse.model_validate(response.json())
    else:
        assert set(error) == {"message", "type", "param", "code"}
    assert (response.status_code, message in error["message"]) == (status, True), error


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "fields", "message"),
    [
        (CHAT, {"tools": [{"type": "function"}]}, "tools[0]"),
        (CHAT, {"tools": [TOOL]}, "--tool-call-parser"),
        (CHAT, {"tools": [TOOL] * 513}, "limit is 512"),
        (RESPONSES, {"tools": [{"type": "function", "name": "f", "parameters": DEEP_OBJECT}]}, "100 levels"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools.0.type"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"background": True}, "background"),
        (RESPONSES, {"n": 2}, "n is not supported"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        (RESPONSES, {"text": {"format": {"type": "json_schema", "schema": {"not": {}}}}}, "cannot be enforced"),
        (MESSAGES, {"messages": [{"role": "user", "content": [{"type": "document"}]}]}, "document"),
        (MESSAGES, {"messages": [{"role": "user", "content": "z" * 300}]}, "the context holds 256"),
        (MESSAGES, {"chat_template": "{{ messages }}"}, "chat_template"),
        (MESSAGES, {"stop_sequences": ["a"] * 65}, "64"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"tools": [TOOL], "tool_choice": "required", "structured_outputs": {"regex": "a"}}, "regex conflicts"),
        (CHAT, {"tools": [TOOL], "structured_outputs": {"json": "{"}}, "json is not valid JSON"),
        (CHAT, {"tools": [TOOL], "structured_outputs": {"json": "[]"}}, "json must be a JSON object"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "needs a schema"),
        (TEXT, {"response_format": {"type": "json_object"}, "structured_outputs": {"regex": "a"}}, "not both"),
        (CHAT, {"guided_regex": "a+"}, "guided_regex"),
        (CHAT, {"chat_template": "{{ messages }}"}, "chat_template"),
        (CHAT, {"chat_template_kwargs": {"chat_template": "{{ messages }}"}}, "chat_template_kwargs.chat_template"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, "image"),
        (CHAT, {"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "messages[0].tool_calls[0]"),
        (CHAT, {"messages": [{"role": "user"}]}, "no content"),
        (CHAT, {"messages": [{"role": "wizard", "content": "a"}]}, "Unknown role"),
        (CHAT, {"messages": [{"role": "user", "content": "\ud83d"}]}, "surrogate"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"top_logprobs": 2}, "needs logprobs"),
        (CHAT, {"logprobs": True, "top_logprobs": 21}, "limit is 20"),
        (CHAT, {"temprature": 0}, "Did you mean 'temperature'"),
        (TEXT, {"best_of": 2}, "best_of"),
        (TEXT, {"suffix": "b"}, "suffix"),
        (TEXT, {"truncate_prompt_tokens": 5}, "truncate_prompt_tokens"),
        (TEXT, {"prompt": ""}, "empty"),
        (TEXT, {"prompt": []}, "empty"),
        (TEXT, {"prompt": [1, "a"]}, "text, token ids, or a list"),
        (TEXT, {"prompt": [5] * 300}, "300 tokens"),
        (TEXT, {"prompt": [[1], [512]]}, "vocabulary has 512"),
        (TEXT, {"prompt": ["a"] * 9, "n": 128}, "limit is 1024"),
        (TEXT, {"n": 129}, "128"),
        (TEXT, {"stop": ["a"] * 65}, "64"),
        (TEXT, {"temperature": float("nan")}, "temperature"),
        (TEXT, {"max_tokens": 0}, "max_tokens"),
        (TEXT, {"prompt": [[5] * 200] * 8, "n": 128, "echo": True, "logprobs": 20}, "prompt logprobs"),
    ],
)
def test_invalid_request_returns_400_with_cause(http, route, fields, message, stream):
    assert_error(post_fields(http, route, fields | {"stream": stream}), 400, message)


def test_neutral_fields_are_accepted(http):
    neutral = {"tools": [], "tool_choice": "auto", "response_format": {"type": "text"}, "best_of": 1, "stop": ""}
    ignored = {"user": "me", "store": False, "metadata": {}, "parallel_tool_calls": True, "guided_json": None}
    assert post_fields(http, CHAT, neutral | ignored | {"ignore_eos": True}).json()["usage"]["completion_tokens"] == 2


def test_malformed_body_and_unknown_route_are_refused(http):
    assert_error(http.post(TEXT, content='{"prompt": ', headers=JSON), 400, "not valid JSON")
    assert_error(http.post(TEXT, content="[" * 100_000, headers=JSON), 400, "parsing the body")
    assert_error(
        http.post(TEXT, content='{"prompt": "a"}', headers={"Content-Type": "text/plain"}), 400, "Content-Type"
    )
    assert_error(http.get("/v1/nothing"), 404, "/v1/nothing")
    assert_error(http.get(TEXT), 405, "GET")


@pytest.mark.parametrize("chunked", [False, True])
def test_large_bodies_are_refused(http, chunked):
    body = b" " * (MAX_BODY_BYTES + 1)
    assert_error(http.post(TEXT, content=iter([body]) if chunked else body, headers=JSON), 413, str(MAX_BODY_BYTES))


def test_body_with_too_many_lists_is_refused(http):
    assert_error(post_fields(http, TEXT, {"prompt": [[]] * MAX_CONTAINERS}), 413, "lists and objects")


def test_headers_are_bounded(http):
    try:
        assert http.get("/health", headers={"Cookie": "a" * (1 << 20)}).status_code == 400
    except httpx.TransportError:  # the server may close before all is sent
        assert http.get("/health").status_code == 200


def test_cross_origin_access_is_off_by_default(http):
    assert "access-control-allow-origin" not in http.get("/health", headers={"Origin": "https://a.example"}).headers


def test_only_loopback_names_are_served(http):
    for host in ("localhost", "LOCALHOST:8000", "[::1]:8000"):
        assert http.get("/health", headers={"Host": host}).status_code == 200
    for host in ("site.example", "localhost.site.example", "127.0.0.1.site.example:80"):
        assert_error(http.get("/v1/models", headers={"Host": host}), 400, "--host 0.0.0.0")


BODIES = [ChatBody, CompletionBody, ResponsesBody, MessagesBody, TokenizeBody]
scalars = st.none() | st.booleans() | st.integers(-2, 3) | st.floats() | st.sampled_from([2**70, "", "a", "\udc00"])
keys = st.sampled_from(["role", "content", "type", "text", "7", "\udc00", "add_generation_prompt"])
values = st.recursive(scalars, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner), max_leaves=4)


@pytest.mark.parametrize(("route", "body"), list(zip(VALID_BODIES, BODIES, strict=True)))
@settings(max_examples=80)
@given(data=st.data())
def test_arbitrary_field_value_never_returns_500(http, route, body, data):
    fields = data.draw(st.dictionaries(st.sampled_from(list(body.model_fields)), values, max_size=2))
    assert post_fields(http, route, fields).status_code in (200, 400, 404)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"allowed_token_ids": [2], "min_tokens": 1}, "no token"),
        ({"images": ["data:,"]}, "images"),
        ({"messages": [{"role": "user", "content": "a", "images": ["data:,"]}]}, "messages.0.images"),
        ({"system": "Be brief."}, "system"),
        ({"stop_sequences": ["a"]}, "stop_sequences"),
        ({"max_new_tokens": 1}, "max_new_tokens"),
    ],
)
def test_unsupported_chat_request_returns_400(http, fields, cause):
    response = http.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": "a"}], **fields})
    assert (response.status_code, cause in response.json()["error"]["message"]) == (400, True)


def test_null_assistant_content_equals_empty_string(http):
    def tokenize_history(content):
        turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": content}]
        return http.post("/tokenize", json={"messages": turns}).json()["tokens"]

    assert tokenize_history(None) == tokenize_history("")
