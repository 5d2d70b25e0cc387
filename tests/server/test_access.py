"""API keys, and the separation of prefix caches."""

import httpx
import pytest

from lowbit import SamplingParams
from lowbit.cli import main
from tests.server.process import serving

ROUTES = ["/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"]


@pytest.fixture(scope="module")
def server(chat_directory):
    with serving(chat_directory, "--threads", 1, "--max-model-len", 512, "--api-key", "one", "two", "onex") as running:
        yield running


def get_cached_tokens(server, route, headers, **fields):
    text = f"{route} {'The harbour was quiet. ' * 20}"
    key = {"/v1/completions": "prompt", "/v1/responses": "input"}.get(route)
    body = {key: text} if key else {"messages": [{"role": "user", "content": text}]}
    usage = httpx.post(server.url + route, json=body | fields | {"max_tokens": 1}, headers=headers, timeout=120)
    usage = usage.json()["usage"]
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    return details["cached_tokens"] if details else usage["cache_read_input_tokens"]


@pytest.mark.parametrize("route", ROUTES)
def test_prefix_cache_is_shared_only_with_equal_key_and_salt(server, route):
    identities = [("one", None), ("two", None), ("one", "x"), ("onex", None), ("two", "x"), ("two", "one")]
    for key, salt in identities:
        assert get_cached_tokens(server, route, {"x-api-key": key}, cache_salt=salt) == 0
    for key, salt in identities:
        assert get_cached_tokens(server, route, {"Authorization": f"Bearer {key}"}, cache_salt=salt) > 0


def test_python_prompts_share_cache_only_with_equal_salt(llm):
    params = SamplingParams(max_tokens=1)
    text = "She wrote numbers. " * 15
    results = [llm.generate({"prompt": text, "cache_salt": salt}, params)[0] for salt in ("a", "b", None, "a")]
    assert [result.num_cached_tokens > 0 for result in results] == [False, False, False, True]
    results = [llm.chat([{"role": "user", "content": text}], params, cache_salt=salt)[0] for salt in "aba"]
    assert [result.num_cached_tokens > 0 for result in results] == [False, False, True]


def run_serve(capsys, *flags):
    """The model does not exist, so the command fails even if it accepts the key."""
    try:
        status = main(["serve", "/no/such/model", "--port", "0", *map(str, flags)])
    except SystemExit as error:
        status = error.code
    assert status != 0
    return capsys.readouterr().err


@pytest.mark.parametrize("value", ["", "#9fK2", "null", "~", "[]", '""', '" "', "[a, null]", "01234567", "no", "{}"])
def test_serve_refuses_blank_or_non_string_key_in_config(capsys, tmp_path, monkeypatch, value):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    (config := tmp_path / "serve.yaml").write_text(f"api-key: {value}\n")
    assert "is empty or not" in run_serve(capsys, "--config", config)


@pytest.mark.parametrize("value", ["", " "])
def test_serve_refuses_blank_key_in_flag_or_environment(capsys, monkeypatch, value):
    assert "--api-key is empty" in run_serve(capsys, "--api-key", value)
    monkeypatch.setenv("VLLM_API_KEY", value)
    assert "VLLM_API_KEY is empty" in run_serve(capsys)
