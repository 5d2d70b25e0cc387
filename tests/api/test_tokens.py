"""Prompt ids, sampled ids, reply text and end tokens, through `LLM`, the command and HTTP."""

import json
import logging

import httpx
import pytest
from tokenizers import Tokenizer, models

from lowbit import LLM, LowbitError, SamplingParams
from lowbit.cli import main
from tests.server.process import serving
from tests.support.chat_model import byte_level_tokenizer, sentencepiece_tokenizer, write_tokenizer
from tests.support.scripted_model import VOCAB_SIZE, write_scripted_weights

EOS_ID, PADDING_ID = 2, VOCAB_SIZE - 1
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ '<|turn|>' if m.role == 'assistant' }}{% endfor %}"
MESSAGES = [{"role": "user", "content": "?"}]
GREEDY = SamplingParams(temperature=0)


def load_llm(directory, **settings):
    return LLM(directory, threads=1, max_num_seqs=4, max_model_len=128, **settings)


def write_model(directory, script, generation_config=None, decoy_id=None):
    """Write a SentencePiece model that generates the tokens of `script`."""
    pipeline = sentencepiece_tokenizer()
    write_tokenizer(directory, pipeline, chat_template=TEMPLATE)
    (directory / "generation_config.json").write_text(json.dumps(generation_config or {}))
    return write_scripted_weights(directory, [pipeline.get_vocab()[token] for token in script], decoy_id)


def get_text(results):
    return results[0].outputs[0].text


@pytest.fixture(scope="module")
def chat_directory(tmp_path_factory):
    script = ["▁the", "▁and", "<|turn|>", "▁a", "</s>"]
    return write_model(tmp_path_factory.mktemp("chat"), script, decoy_id=PADDING_ID)


@pytest.fixture(scope="module")
def llm(chat_directory):
    with load_llm(chat_directory) as model:
        yield model


def test_chat_reply_has_no_leading_space_and_ends_with_turn(llm):
    [output] = llm.chat(MESSAGES, GREEDY)[0].outputs
    assert (output.text, output.finish_reason, output.stop_reason) == ("the and", "stop", None)
    assert "".join(update.text for update in llm.stream(llm.chat_prompt(MESSAGES), GREEDY)) == "the and"


def test_continued_message_keeps_leading_space(llm):
    messages = [*MESSAGES, {"role": "assistant", "content": "!"}]
    assert get_text(llm.chat(messages, GREEDY, continue_final_message=True)) == " the and"


def test_grammar_keeps_required_leading_space(llm):
    params = SamplingParams(temperature=0, structured_outputs={"regex": " the( and)*"})
    assert get_text(llm.chat(MESSAGES, params)) == " the and"


def test_completion_ends_with_turn_only_after_rendered_conversation(llm):
    assert get_text(llm.generate("?", GREEDY)) == " the and a"
    assert get_text(llm.generate("?<|turn|></s>?", GREEDY)) == " the and"


def test_request_template_sets_end_of_turn(llm):
    assert get_text(llm.chat(MESSAGES, GREEDY, chat_template="{{ messages[-1].content }}")) == "the and a"


@pytest.mark.parametrize("options", [{"ignore_eos": True}, {"min_tokens": 4}])
def test_end_of_turn_obeys_eos_options(llm, options):
    [output] = llm.chat(MESSAGES, SamplingParams(temperature=0, max_tokens=4, **options))[0].outputs
    assert len(output.token_ids) == 4


def test_rendered_prompt_has_one_bos(llm):
    text = llm.get_tokenizer().apply_chat_template(MESSAGES, tokenize=False)
    assert llm.generate(text, GREEDY)[0].prompt_token_ids == llm.chat_prompt(MESSAGES)["prompt_token_ids"]


def test_bad_words_ban_token_without_space_marker(tmp_path):
    with load_llm(write_model(tmp_path, ["<0x22>", "he", "</s>"])) as llm:
        assert get_text(llm.generate("?", GREEDY)) == '"he'
        [output] = llm.generate("?", SamplingParams(temperature=0, max_tokens=2, bad_words=["he"]))[0].outputs
    assert output.text.startswith('"')
    assert output.text != '"he'


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 0, "repetition_penalty": 1.1},
        {"temperature": 0, "detokenize": False},
        {"temperature": 50, "n": 3},
        {"temperature": 1, "top_k": 1},
        {"temperature": 1, "top_p": 0.5, "min_p": 0.5},
        {"temperature": 50, "logit_bias": {PADDING_ID: 100}, "stop_token_ids": [PADDING_ID]},
        {"temperature": 50, "structured_outputs": {"regex": "[a-z ]+"}, "stop_token_ids": [PADDING_ID]},
        {"temperature": 50, "structured_outputs": {"regex": "a"}, "grammar_after": "never generated"},
    ],
)
def test_padding_ids_are_never_sampled(llm, options):
    token_count = sentencepiece_tokenizer().get_vocab_size()
    [result] = llm.generate("?", SamplingParams(max_tokens=40, ignore_eos=True, seed=0, **options))
    assert all(output.token_ids and max(output.token_ids) < token_count for output in result.outputs)


def test_logits_and_logprobs_keep_padding_columns(llm):
    assert llm.logits("?")[-1].argmax() == PADDING_ID
    [output] = llm.generate("?", SamplingParams(temperature=0, max_tokens=1, logprobs=1))[0].outputs
    assert output.logprobs[0][output.token_ids[0]].rank == 2
    with pytest.raises(LowbitError, match="no token to choose"):
        llm.generate("?", SamplingParams(allowed_token_ids=[PADDING_ID]))


@pytest.mark.parametrize("setting", ["backend", "speculative_config", "tensor_parallel_size"])
def test_padding_is_excluded_on_each_execution_path(chat_directory, setting):
    values = {"backend": "torch", "speculative_config": {"model": chat_directory}, "tensor_parallel_size": 2}
    with load_llm(chat_directory, **{setting: values[setting]}) as llm:
        assert get_text(llm.generate("?", GREEDY)) == " the and a"


def test_gap_in_vocabulary_is_never_sampled(tmp_path):
    vocabulary = {"<unk>": 0, "<s>": 1, "</s>": 2, "a": 3, "b": 9}
    write_tokenizer(tmp_path, Tokenizer(models.WordLevel(vocabulary, "<unk>")))
    with load_llm(write_scripted_weights(tmp_path, [9, EOS_ID], decoy_id=5)) as llm:
        assert llm.generate("a", GREEDY)[0].outputs[0].token_ids == [9, EOS_ID]


def test_stale_config_eos_does_not_end_generation(tmp_path):
    script = byte_level_tokenizer().encode("a#b</s>").ids
    write_scripted_weights(write_tokenizer(tmp_path), script)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"eos_token_id": script[1]}))
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": EOS_ID}))
    with load_llm(tmp_path) as llm:
        assert get_text(llm.generate("?", GREEDY)) == "a#b"


def test_generation_config_sets_defaults_and_names_unsupported_keys(tmp_path, caplog):
    config = {"presence_penalty": 1.5, "frequency_penalty": 0.5, "do_sample": False, "temperature": 0.7}
    config |= {"min_new_tokens": 20, "stop_strings": "END", "suppress_tokens": [7], "num_beams": 1, "typical_p": 0.5}
    with caplog.at_level(logging.WARNING, "lowbit"), load_llm(write_model(tmp_path, ["▁the", "</s>"], config)) as llm:
        expected = {"presence_penalty": 1.5, "frequency_penalty": 0.5, "temperature": 0, "max_tokens": None}
        expected |= {"min_tokens": 20, "stop": ["END"], "logit_bias": {7: -100}}
        assert llm.get_default_sampling_params() == SamplingParams(**expected)
        assert len(llm.generate("?")[0].outputs[0].token_ids) == SamplingParams.max_tokens
    assert "typical_p=0.5" in caplog.text
    assert "num_beams" not in caplog.text


@pytest.mark.parametrize(
    ("config", "expected"),
    [({"bad_words_ids": [[50]]}, [40, EOS_ID]), ({"begin_suppress_tokens": [50]}, [40, 50, 50])],
)
def test_generation_config_bans_tokens(tmp_path, config, expected):
    write_scripted_weights(write_tokenizer(tmp_path), [40, EOS_ID], decoy_id=50)
    (tmp_path / "generation_config.json").write_text(json.dumps(config | {"do_sample": False, "max_new_tokens": 3}))
    with load_llm(tmp_path) as llm:
        assert llm.generate("?", llm.get_default_sampling_params())[0].outputs[0].token_ids == expected


@pytest.fixture(scope="module")
def penalized_directory(tmp_path_factory):
    """The model repeats one token, with a logit of 40, until `frequency_penalty` outweighs it."""
    config = {"do_sample": False, "frequency_penalty": 2.0, "min_new_tokens": 30, "max_new_tokens": 30}
    return write_model(tmp_path_factory.mktemp("penalized"), ["▁the"], config)


def test_command_applies_generation_config_and_end_of_turn(chat_directory, penalized_directory, capsys):
    def generate_text(directory, *flags):
        main(["generate", str(directory), "?", "--threads=1", "--json", *flags])
        return json.loads(capsys.readouterr().out)["text"]

    assert generate_text(chat_directory, "--temperature=0") == "the and"
    assert generate_text(penalized_directory, "--frequency-penalty=0").split() == ["the"] * 30
    assert generate_text(penalized_directory).split().count("the") < 25
    assert generate_text(penalized_directory, "--max-tokens=2") == "the the"


def test_server_applies_generation_config(penalized_directory):
    with serving(penalized_directory, "--threads=1") as server, httpx.Client(base_url=server.url, timeout=120) as http:

        def complete_words(**fields):
            chat = http.post("/v1/chat/completions", json={"messages": MESSAGES, **fields}).json()
            completion = http.post("/v1/completions", json={"prompt": "?", "max_tokens": 30, **fields}).json()
            assert completion["choices"][0]["text"] == " " + chat["choices"][0]["message"]["content"]
            return completion["choices"][0]["text"].split()

        assert complete_words(frequency_penalty=0) == ["the"] * 30
        assert complete_words().count("the") < 25
        assert complete_words(max_tokens=2) == ["the"] * 2


def test_server_ends_reply_with_turn_in_each_api(chat_directory):
    with serving(chat_directory, "--threads=1") as server, httpx.Client(base_url=server.url, timeout=120) as http:
        body = {"messages": MESSAGES, "temperature": 0, "max_tokens": 9}
        assert http.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]["content"] == "the and"
        message = http.post("/v1/messages", json=body).json()
        assert (message["content"][0]["text"], message["stop_reason"]) == ("the and", "end_turn")
        response = http.post("/v1/responses", json={"input": "?", "temperature": 0}).json()
        assert response["output"][0]["content"][0]["text"] == "the and"
