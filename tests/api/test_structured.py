import re
from collections import Counter

import numpy as np
import pytest

from lowbit import LLM, LowbitError, SamplingParams, StructuredOutputsParams
from tests.support.chat_model import write_chat_model
from tests.text.test_grammar import SCHEMA, matches_schema


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    directory = write_chat_model(tmp_path_factory.mktemp("model"))
    (directory / "generation_config.json").write_text('{"eos_token_id": [2, 3]}')
    with LLM(directory, threads=1, max_model_len=384, kv_cache_memory_bytes=700_000, seed=0) as llm:
        yield llm


def generate_outputs(llm, structure, **options):
    return llm.generate("hello", SamplingParams(structured_outputs=structure, **{"max_tokens": None, **options}))[
        0
    ].outputs


def get_token_id(llm, text):
    (token_id,) = llm.get_tokenizer().encode(text, add_special_tokens=False)
    return token_id


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"top_p": 0.5, "top_k": 3},
        {"ignore_eos": True},
        {"logit_bias": {2: 100, 3: 100}},
        {"min_tokens": 200},
        {"stop": ['"', " "], "stop_token_ids": list(range(512)), "min_tokens": 2},
        {"repetition_penalty": 2, "logprobs": 1},
    ],
)
def test_json_parses_with_any_sampling_params(llm, options):
    for output in generate_outputs(llm, StructuredOutputsParams(json=SCHEMA), n=4, **options):
        assert matches_schema(output.text)
        assert output.finish_reason == "stop"


def test_preemption_preserves_grammar_state(llm):
    before = llm.client.get_stats().num_preemptions
    outputs = generate_outputs(llm, {"regex": "[0-9]{70}x"}, n=12)
    assert llm.client.get_stats().num_preemptions > before
    assert all(re.fullmatch("[0-9]{70}x", output.text) for output in outputs)


@pytest.mark.parametrize("end", [2, 3])
def test_end_token_ends_open_grammar_once_satisfied(llm, end):
    for min_tokens in (0, 5):
        (output,) = generate_outputs(llm, {"regex": "q{3,}"}, logit_bias={end: 100}, min_tokens=min_tokens)
        assert (output.text, output.token_ids[-1]) == ("q" * max(min_tokens, 3), end)


def test_stops_and_length_end_open_grammar(llm):
    def get_finish(regex="q+z*", **options):
        (output,) = generate_outputs(llm, {"regex": regex}, **{"logit_bias": {get_token_id(llm, "z"): 100}, **options})
        return output.text, output.finish_reason

    assert get_finish(stop="zz") == get_finish(stop_token_ids=[get_token_id(llm, "z")]) == ("q", "stop")
    assert get_finish(max_tokens=3) == ("qzz", "length")
    assert get_finish("", ignore_eos=True) == ("", "stop")
    with pytest.raises(LowbitError, match="no token"):
        get_finish(allowed_token_ids=[get_token_id(llm, "z")])


def test_grammar_after_applies_after_marker(llm):
    ids = [get_token_id(llm, letter) for letter in "qz7"]
    for output in generate_outputs(
        llm, {"regex": "77"}, grammar_after="zz", allowed_token_ids=[2, *ids], n=4, temperature=50
    ):
        assert output.text.partition("zz")[1:] == ("zz", "77")


@pytest.mark.parametrize("options", [{}, {"top_k": 100}])
def test_distribution_matches_model_among_allowed_tokens(llm, options):
    letters = "qz7"
    bias = {get_token_id(llm, "q"): 6, get_token_id(llm, "z"): 5, get_token_id(llm, "7"): 4, get_token_id(llm, "x"): 6}
    weights = np.exp(
        [llm.logits("hello")[-1, get_token_id(llm, letter)] + bias[get_token_id(llm, letter)] for letter in letters]
    )
    counts = Counter(
        output.text for output in generate_outputs(llm, {"choice": list(letters)}, n=3000, logit_bias=bias, **options)
    )
    assert [counts[letter] / 3000 for letter in letters] == pytest.approx(weights / weights.sum(), abs=0.03)


@pytest.mark.parametrize(
    "structure", [{"json": {"not": {}}}, {"regex": "a", "choice": ["a"]}, {"choice": "ab"}, {"x": 1}]
)
def test_invalid_structure_is_refused_before_request_runs(llm, structure):
    with pytest.raises(LowbitError, match="structured_outputs"):
        llm.make_request("hello", SamplingParams(structured_outputs=structure))


@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_p": 0.5}])
def test_forced_text_uses_other_tokenization_when_default_is_banned(llm, options):
    text = f"a{llm.get_tokenizer().decode([2])} the"
    (output,) = generate_outputs(llm, {"choice": [text]}, logit_bias={2: -100}, bad_words=[" the"], **options)
    assert output.text == text
