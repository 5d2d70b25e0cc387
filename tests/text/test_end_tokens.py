import json

import pytest

from lowbit.text.end_tokens import read_end_token_ids
from lowbit.text.tokenizer import AssistantTurn, Tokenizer
from tests.support.chat_model import byte_level_tokenizer, write_tokenizer

TURN_ID, ORDINARY_ID = 3, 40


def write_configs(directory, model_eos, generation_config):
    (directory / "config.json").write_text(json.dumps({"eos_token_id": model_eos}))
    (directory / "generation_config.json").write_text(json.dumps(generation_config))


@pytest.mark.parametrize(
    ("model_eos", "generation_config", "expected", "expected_without_tokenizer"),
    [
        (2, {"eos_token_id": [7, 9]}, {2, TURN_ID, 7, 9}, {7, 9}),
        ([2, ORDINARY_ID], {"eos_token_id": 7}, {2, TURN_ID, 7}, {7}),
        (ORDINARY_ID, {}, {TURN_ID}, {ORDINARY_ID}),
        (2, {"eos_token_id": [2, ORDINARY_ID], "_from_model_config": True}, {2, TURN_ID}, {2, ORDINARY_ID}),
        (600, {}, {600, TURN_ID}, {600}),
        (-1, {}, {TURN_ID}, set()),
    ],
)
def test_end_ids_combine_sources(tmp_path, model_eos, generation_config, expected, expected_without_tokenizer):
    write_configs(write_tokenizer(tmp_path, eos_token="<|turn|>"), model_eos, generation_config)
    assert read_end_token_ids(tmp_path, Tokenizer.load(tmp_path)) == expected
    assert read_end_token_ids(tmp_path, None) == expected_without_tokenizer


@pytest.mark.parametrize(
    ("generation_config", "expected"),
    [
        ({}, {TURN_ID}),
        ({"eos_token_id": TURN_ID}, {TURN_ID}),
        ({"eos_token_id": 2, "_from_model_config": True}, {TURN_ID}),
        ({"eos_token_id": 2}, {2, TURN_ID}),
    ],
)
def test_default_eos_id_is_dropped_if_ordinary_token(tmp_path, generation_config, expected):
    write_configs(write_tokenizer(tmp_path, eos_token="<|turn|>"), 2, generation_config)
    definition = json.loads((tmp_path / "tokenizer.json").read_text())
    del definition["added_tokens"][2]
    (tmp_path / "tokenizer.json").write_text(json.dumps(definition))
    assert read_end_token_ids(tmp_path, Tokenizer.load(tmp_path)) == expected


def test_inherited_added_token_is_kept_only_if_tag(tmp_path):
    pipeline = byte_level_tokenizer()
    pipeline.add_tokens(["<|end|>", "\n\n"])
    tag_id, text_id = pipeline.token_to_id("<|end|>"), pipeline.token_to_id("\n\n")
    write_configs(write_tokenizer(tmp_path, pipeline, eos_token="<|turn|>"), [tag_id, text_id], {})
    assert read_end_token_ids(tmp_path, Tokenizer.load(tmp_path)) == {tag_id, TURN_ID}


@pytest.mark.parametrize(
    ("message_template", "expected"),
    [
        ("<|turn|>{{ m.content }}<|end|>\n", "<|end|>"),
        ("{{ m.content }} <|end|>{% if loop.last %}</s>{% endif %}", "<|end|>"),
        ("{{ m.content }}{{ '<|end|>' if m.role == 'assistant' else '<|turn|>' }}", "<|end|>"),
        ("{{ m.content }}{{ '</s>' if loop.last else '<|end|>' }}", "</s>"),
        ("{% for text in [m.reasoning_content, m.content] if text %}{{ text }}<|end|>{% endfor %}</s>", "</s>"),
        ("{{ m.content }}<|end|>{% for call in m.tool_calls %}{{ call.function.name }}{% endfor %}</s>", "</s>"),
        ("{{ m.content }}</answer><|end|>", "<|end|>"),
        ("{{ m.content }}</answer>\n\n", "</answer>"),
        ("<|turn|>{{ m.role }}: {{ m.content }}\n", "<|turn|>"),
        ("{{ m.role }}: {{ m.content }}\n\n", None),
        ("{{ raise_exception('no') if m.role == 'assistant' }}{{ m.content }}<|end|>", None),
    ],
)
def test_turn_ends_at_token_after_assistant_message(tmp_path, message_template, expected):
    pipeline = byte_level_tokenizer()
    pipeline.add_special_tokens(["<|end|>"])
    pipeline.add_tokens(["</answer>", "\n\n"])
    source = "{% for m in messages %}" + message_template + "{% endfor %}"
    tokenizer = Tokenizer.load(write_tokenizer(tmp_path, pipeline, chat_template=source))
    expected_ids = (pipeline.token_to_id(expected),) if expected else ()
    assert tokenizer.describe_turn(None, has_tools=False, is_continuation=False) == AssistantTurn(expected_ids, True)
    assert tokenizer.infer_turn([ORDINARY_ID, *expected_ids]) == AssistantTurn(expected_ids, False)
    assert tokenizer.infer_turn([ORDINARY_ID]) == AssistantTurn()
