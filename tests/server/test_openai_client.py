from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from transformers import AutoTokenizer

from lowbit import SamplingParams

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's warning about /v1/completions

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Un café 🙂?"}]
WITH_IDS = {"return_token_ids": True}


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits.astype(np.float64), axis=1, keepdims=True)


def test_models_route_lists_served_names(client):
    assert [(model.id, model.max_model_len) for model in client.models.list()] == [("tiny", 256), ("org/other", 256)]
    assert client.models.retrieve("org/other").id == "org/other"
    with pytest.raises(openai.NotFoundError, match="tiny") as error_info:
        client.completions.create(model="huge", prompt="a")
    assert error_info.value.code == "model_not_found"


def test_chat_completes_templated_prompt(client, llm, chat_directory):
    ids = AutoTokenizer.from_pretrained(chat_directory).apply_chat_template(
        MESSAGES, add_generation_prompt=True, return_dict=False, speaker="guide"
    )
    [expected] = llm.generate({"prompt_token_ids": ids}, SamplingParams(temperature=0, max_tokens=9))[0].outputs
    extra = WITH_IDS | {"chat_template_kwargs": {"speaker": "guide"}}
    response = client.chat.completions.create(
        model="tiny", messages=MESSAGES, temperature=0, max_completion_tokens=9, extra_body=extra
    )
    ChatCompletion.model_validate(response.model_dump())
    [choice] = response.choices
    assert response.prompt_token_ids == ids
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", expected.text, "length")
    assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (len(ids), 9)


def test_chat_stops_at_end_token_or_context_length(client):
    def chat(bias):
        return client.chat.completions.create(model="tiny", messages=MESSAGES, logit_bias={"2": bias})

    ended, truncated = chat(100), chat(-100)
    assert (ended.choices[0].message.content, ended.choices[0].finish_reason) == ("", "stop")
    assert (truncated.usage.total_tokens, truncated.choices[0].finish_reason) == (256, "length")


@pytest.mark.parametrize(
    "fields",
    [
        {"top_k": 3, "temperature": 2},
        {"top_p": 0.3, "min_p": 0.2},
        {"presence_penalty": 2, "frequency_penalty": -1, "repetition_penalty": 3, "allowed_token_ids": [70, 71, 72]},
        {"logit_bias": {2: 100}, "min_tokens": 4},
        {"logit_bias": {2: 100}, "ignore_eos": True, "skip_special_tokens": False},
        {"allowed_token_ids": [70, 71, 72], "stop_token_ids": [71], "bad_words": ["c"]},
        {"allowed_token_ids": [70, 71], "stop": "dc", "include_stop_str_in_output": True},
        {"detokenize": False, "max_tokens": 3},
    ],
)
def test_sampling_fields_reach_engine(client, llm, fields):
    [expected] = llm.generate("the ferry", SamplingParams(seed=5, **fields))[0].outputs
    [actual] = client.completions.create(model="tiny", prompt="the ferry", seed=5, extra_body=fields | WITH_IDS).choices
    for name in ("text", "token_ids", "finish_reason", "stop_reason"):
        assert getattr(actual, name) == getattr(expected, name)


@settings(max_examples=12)
@given(seed=st.integers(0, 99), n=st.integers(1, 3), stop=st.lists(st.text("e th", min_size=1, max_size=2), max_size=2))
def test_streamed_chat_matches_non_streaming(client, seed, n, stop):
    request = {"model": "tiny", "messages": MESSAGES, "seed": seed, "n": n, "stop": stop, "max_tokens": 12}
    non_streaming = client.chat.completions.create(**request, logprobs=True)
    *chunks, last = client.chat.completions.create(
        **request, logprobs=True, stream=True, stream_options={"include_usage": True}
    )
    assert [choice.index for choice in non_streaming.choices] == list(range(n))
    for choice in non_streaming.choices:
        deltas = [
            delta_choice for chunk in chunks for delta_choice in chunk.choices if delta_choice.index == choice.index
        ]
        assert "".join(delta_choice.delta.content for delta_choice in deltas) == choice.message.content
        assert not any(text in choice.message.content for text in stop)
        assert [delta_choice.delta.role for delta_choice in deltas] == ["assistant"] + [None] * (len(deltas) - 1)
        assert [delta_choice.finish_reason for delta_choice in deltas] == [None] * (len(deltas) - 1) + [
            choice.finish_reason
        ]
        assert [e.bytes for delta_choice in deltas for e in delta_choice.logprobs.content] == [
            e.bytes for e in choice.logprobs.content
        ]
    ChatCompletionChunk.model_validate(chunks[0].model_dump())
    assert (last.choices, last.usage.total_tokens) == ([], non_streaming.usage.total_tokens)


def test_chat_logprobs_have_token_bytes(client, llm):
    extra = WITH_IDS | {"allowed_token_ids": llm.get_tokenizer().encode("ñ🚢", add_special_tokens=False)}
    response = client.chat.completions.create(
        model="tiny", messages=MESSAGES, max_tokens=8, seed=1, logprobs=True, top_logprobs=3, extra_body=extra
    )
    [choice] = response.choices
    entries = choice.logprobs.content
    generated_bytes = b"".join(bytes(entry.bytes) for entry in entries)
    assert set(generated_bytes) <= set("ñ🚢".encode())
    assert generated_bytes.decode(errors="replace") == choice.message.content
    rows = log_softmax(llm.logits({"prompt_token_ids": response.prompt_token_ids + choice.token_ids}))[-9:-1]
    for entry, token, row in zip(entries, choice.token_ids, rows, strict=True):
        assert entry.logprob == pytest.approx(row[token], abs=1e-2)
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(np.sort(row)[:-4:-1], abs=1e-2)


@pytest.mark.parametrize("stream", [False, True])
def test_batched_choices_are_indexed_by_prompt_then_sample(client, llm, stream):
    prompts = [[1, 40, 41], [1, 300]]
    results = llm.generate([{"prompt_token_ids": ids} for ids in prompts], SamplingParams(n=2, seed=3))
    response = client.completions.create(model="tiny", prompt=prompts, n=2, seed=3, stream=stream)
    texts = [""] * 4
    for chunk in response if stream else [response]:
        for choice in chunk.choices:
            texts[choice.index] += choice.text
    assert texts == [output.text for result in results for output in result.outputs]
    assert stream or response.usage.prompt_tokens == 5


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_returns_prompt_logprobs(client, llm, max_tokens):
    prompt = "the ferry</s> waited"
    extra = WITH_IDS | {"allowed_token_ids": [70, 71]}
    [choice] = client.completions.create(
        model="tiny", prompt=prompt, echo=True, logprobs=1, max_tokens=max_tokens, extra_body=extra
    ).choices
    ids, logprobs = choice.prompt_token_ids + choice.token_ids, choice.logprobs
    rows = log_softmax(llm.logits({"prompt_token_ids": ids}))[:-1]
    assert choice.text.startswith(prompt)
    assert len(choice.text) == len(prompt) + max_tokens
    assert (logprobs.tokens[0], logprobs.token_logprobs[0], logprobs.top_logprobs[0]) == ("<s>", None, None)
    assert logprobs.token_logprobs[1:] == pytest.approx(rows[range(len(rows)), ids[1:]], abs=1e-2)
    assert [max(top.values()) for top in logprobs.top_logprobs[1:]] == pytest.approx(rows.max(axis=1), abs=1e-2)
    ends = [*logprobs.text_offset[2:], None]
    assert [choice.text[a:b] for a, b in zip(logprobs.text_offset[1:], ends, strict=True)] == logprobs.tokens[1:]


def test_echo_without_logprobs(client, llm):
    ids = llm.get_tokenizer().encode("the ferry")
    [choice] = client.completions.create(model="tiny", prompt=ids, echo=True, max_tokens=0).choices
    assert (choice.text, choice.logprobs) == ("the ferry", None)


def test_prompt_logprobs_without_special_tokens(client, llm):
    ids = llm.get_tokenizer().encode("twelve cold storms", add_special_tokens=False)
    extra = {"prompt_logprobs": 0, "add_special_tokens": False}
    [choice] = client.completions.create(model="tiny", prompt="twelve cold storms", extra_body=extra).choices
    assert [entries and list(entries) for entries in choice.prompt_logprobs] == [None, *([str(t)] for t in ids[1:])]


def test_cached_tokens_are_counted(client):
    usages = [client.completions.create(model="tiny", prompt=list(range(300, 370))).usage for _ in range(2)]
    assert [usage.prompt_tokens_details.cached_tokens for usage in usages] == [0, 64]


def test_concurrent_clients_get_independent_outputs(client, llm):
    def stream_completion(token):
        chunks = client.completions.create(model="tiny", prompt=[1, token], seed=token, stream=True)
        return "".join(chunk.choices[0].text for chunk in chunks)

    tokens = range(50, 74)
    with ThreadPoolExecutor(len(tokens)) as pool:
        texts = list(pool.map(stream_completion, tokens))
    results = llm.generate([{"prompt_token_ids": [1, t]} for t in tokens], [SamplingParams(seed=t) for t in tokens])
    assert texts == [result.outputs[0].text for result in results]
