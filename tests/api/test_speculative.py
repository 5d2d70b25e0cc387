import pytest

from lowbit import LLM, LowbitError, SamplingParams
from tests.support.chat_model import sentencepiece_tokenizer, write_chat_model
from tests.support.tiny import tiny_prompt, write_tiny

CASES = [
    {"temperature": 0, "logprobs": 2},
    {"temperature": 0.7, "top_k": 2, "seed": 1, "n": 2, "frequency_penalty": 0.01, "logprobs": 0},
    {"temperature": 0, "structured_outputs": {"regex": "(the ferry ){9}waited"}},
    {"temperature": 0, "structured_outputs": {"regex": "(qz7)*"}, "stop": "7qz7q", "min_tokens": 30},
]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("model"))


def generate_cases(directory, **settings):
    with LLM(directory, threads=1, max_model_len=128, **settings) as llm:
        outputs = [llm.generate("hello " * 9, SamplingParams(max_tokens=90, **case))[0].outputs for case in CASES]
        return outputs, llm.client.get_stats().num_accepted_tokens


def test_outputs_are_identical_with_any_speculation(directory, monkeypatch):
    monkeypatch.delenv("LOWBIT_SPECULATE", raising=False)
    default = generate_cases(directory)
    monkeypatch.setenv("LOWBIT_SPECULATE", "0")
    expected, accepted = generate_cases(directory)
    assert accepted == 0
    lookup = {"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_max": 3, "prompt_lookup_min": 2}
    for outputs, accepted in [
        default,
        *(generate_cases(directory, speculative_config=config) for config in (lookup, {"model": directory})),
    ]:
        assert outputs == expected
        assert accepted > 0


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"method": "eagle", "model": "a/b"}, "eagle"),
        ({"num_speculative_tokens": 3}, "ngram"),
        ({"method": "ngram", "num_speculative_tokens": 0}, "num_speculative_tokens"),
        ({"method": "ngram", "prompt_lookup_min": 3, "prompt_lookup_max": 2}, "prompt_lookup_max"),
        ({"method": "ngram", "acceptance_method": "typical"}, "acceptance_method"),
    ],
)
def test_unsupported_speculative_config_is_refused_by_name(directory, config, cause):
    with pytest.raises(LowbitError, match=cause):
        LLM(directory, speculative_config=config)


def test_draft_model_is_refused_with_different_tokenizer(directory, tmp_path):
    with pytest.raises(LowbitError, match="another tokenizer"):
        LLM(directory, speculative_config={"model": write_chat_model(tmp_path, sentencepiece_tokenizer())})


def test_recurrent_draft_model_is_refused(tmp_path):
    draft = write_tiny(tmp_path / "draft", "lfm2")
    with pytest.raises(LowbitError, match="recurrent layers"):
        LLM(write_tiny(tmp_path / "target"), speculative_config={"model": draft})


def test_recurrent_model_disables_speculation_and_prefix_caching(tmp_path, caplog):
    prompt = {"prompt_token_ids": tiny_prompt(10).tolist() * 7}
    params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
    with LLM(write_tiny(tmp_path, "lfm2"), threads=1, speculative_config={"method": "ngram"}) as llm:
        first, second = (llm.generate(prompt, params)[0] for _ in range(2))
        assert llm.engine.speculator is None
    assert "prefix caching and speculative decoding are disabled" in caplog.text
    assert second.num_cached_tokens == 0
    assert first.outputs[0].token_ids == second.outputs[0].token_ids
