import pytest
import tokenizers
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import pre_tokenizers, processors
from transformers import AutoTokenizer

from lowbit.core.errors import LowbitError
from lowbit.text.tokenizer import Tokenizer, make_missing_tokenizer_error
from tests.support.chat_model import byte_level_tokenizer, sentencepiece_tokenizer, write_tokenizer

WORDS = ["the", " harbour", "  ", "\n", " 12", "é", "🙂", "<s>", "</s>", "<|turn|>", "<tool>", "<pad>", "<extra>"]
texts = st.lists(st.sampled_from(WORDS) | st.text(max_size=4), max_size=12).map("".join)


def make_truncating_tokenizer():
    tokenizer = byte_level_tokenizer()
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=40)
    return tokenizer


def make_digit_splitting_tokenizer():
    tokenizer = byte_level_tokenizer()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), tokenizer.pre_tokenizer])
    return tokenizer


ADDED = {"512": {"content": "<tool>", "special": False, "lstrip": True, "normalized": False}}
CASES = {
    "byte level": (byte_level_tokenizer, {}),
    "cut and padded": (make_truncating_tokenizer, {}),
    "add_bos_token off": (byte_level_tokenizer, {"add_bos_token": False, "add_eos_token": True}),
    "tokens only in the config": (
        byte_level_tokenizer,
        {
            "added_tokens_decoder": ADDED,
            "pad_token": {"__type": "AddedToken", "content": "<pad>", "rstrip": True},
            "additional_special_tokens": ["<extra>"],
        },
    ),
    "sentencepiece": (sentencepiece_tokenizer, {}),
    "llama class, byte level": (byte_level_tokenizer, {"tokenizer_class": "LlamaTokenizerFast"}),
}


@pytest.fixture(scope="module", params=CASES)
def tokenizer_pair(request, tmp_path_factory):
    make_pipeline, settings = CASES[request.param]
    directory = write_tokenizer(tmp_path_factory.mktemp("tokenizer"), make_pipeline(), **settings)
    return Tokenizer.load(directory), AutoTokenizer.from_pretrained(directory)


@given(text=texts, flag=st.booleans())
def test_encode_and_decode_equal_transformers(tokenizer_pair, text, flag):
    actual, expected = tokenizer_pair
    ids = actual.encode(text, add_special_tokens=flag)
    assert ids == expected.encode(text, add_special_tokens=flag)
    assert actual.decode(ids, skip_special_tokens=flag) == expected.decode(ids, skip_special_tokens=flag)
    assert (actual.bos_token_id, actual.eos_token_id) == (expected.bos_token_id, expected.eos_token_id)


CLASS_CASES = [
    (make_digit_splitting_tokenizer, {"tokenizer_class": "GPT2Tokenizer"}),
    (make_digit_splitting_tokenizer, {"tokenizer_class": "GPT2TokenizerFast", "add_prefix_space": True}),
    (sentencepiece_tokenizer, {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": False}),
    (sentencepiece_tokenizer, {"tokenizer_class": "LlamaTokenizerFast", "legacy": True}),
    (sentencepiece_tokenizer, {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}),
]


@pytest.fixture(scope="module", params=CLASS_CASES)
def class_pair(request, tmp_path_factory):
    make_pipeline, settings = request.param
    directory = write_tokenizer(tmp_path_factory.mktemp("tokenizer"), make_pipeline(), **settings)
    return Tokenizer.load(directory), tokenizers.Tokenizer.from_file(str(directory / "tokenizer.json"))


@given(text=texts, flag=st.booleans())
@example(text="Steps:\n\n1. Add 1234 <|endoftext|></s>the", flag=True)
def test_encode_equals_tokenizer_json_for_any_tokenizer_class(class_pair, text, flag):
    actual, expected = class_pair
    token_ids = actual.encode(text, add_special_tokens=flag)
    assert token_ids == expected.encode(text, add_special_tokens=flag).ids
    assert actual.decode(token_ids) == expected.decode(token_ids, skip_special_tokens=False)


@given(text=texts)
def test_encode_prompt_adds_bos_only_if_absent(class_pair, text):
    actual, expected = class_pair
    for prompt in (text, f"<s>{text}"):
        plain_ids = expected.encode(prompt, add_special_tokens=False).ids
        assert actual.encode_prompt(prompt) == (plain_ids if prompt.startswith("<s>") else [1, *plain_ids])
        assert actual.encode_prompt(prompt, add_special_tokens=False) == plain_ids


@given(word=st.text("abehoru", min_size=1, max_size=8), context=st.sampled_from(["", "the ", "(", '"', "the\n"]))
def test_word_variants_cover_each_context(class_pair, word, context):
    actual, expected = class_pair
    token_ids = tuple(expected.encode(context + word).ids)
    variants = actual.encode_word_variants(word)
    assert any(token_ids[-len(variant) :] == variant for variant in variants)
    assert {actual.decode(variant).strip() for variant in variants} == {word}


def test_word_variants_of_newline_exclude_space(tmp_path):
    tokenizer = Tokenizer.load(write_tokenizer(tmp_path))
    assert {tokenizer.decode(variant) for variant in tokenizer.encode_word_variants("\n")} == {"\n", " \n"}


@pytest.mark.parametrize(("add_bos_token", "expected_prefix"), [(True, [1]), (False, []), (None, [])])
def test_bos_token_from_config_is_added_once(tmp_path, add_bos_token, expected_prefix):
    plain, messages = byte_level_tokenizer(), [{"role": "user", "content": "hello"}]
    write_tokenizer(tmp_path, tokenizer_class="LlamaTokenizerFast", add_bos_token=add_bos_token)
    plain.post_processor = processors.ByteLevel()
    plain.save(str(tmp_path / "tokenizer.json"))
    tokenizer, ids = Tokenizer.load(tmp_path), plain.encode("the ferry").ids
    assert tokenizer.encode("the ferry") == expected_prefix + ids
    assert tokenizer.encode("the ferry", add_special_tokens=False) == ids
    assert tokenizer.apply_chat_template(messages).count(1) == 1


def test_legacy_files_add_tokens_like_transformers(tmp_path):
    write_tokenizer(tmp_path)
    (tmp_path / "added_tokens.json").write_text('{"<tool>": 512}')
    (tmp_path / "special_tokens_map.json").write_text('{"eos_token": {"content": "<|turn|>"}, "pad_token": "<pad>"}')
    actual, expected = Tokenizer.load(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    assert actual.encode("a<tool> <pad>") == expected.encode("a<tool> <pad>")
    assert actual.eos_token_id == expected.eos_token_id == 3


@pytest.mark.parametrize(("make_pipeline", "prefix"), [(byte_level_tokenizer, ""), (sentencepiece_tokenizer, " ")])
def test_token_bytes_concatenate_to_text(tmp_path, make_pipeline, prefix):
    tokenizer = Tokenizer.load(write_tokenizer(tmp_path, make_pipeline()))
    text = "the ferry 🚢 ñ\t\x00"
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode(text, False))) == (prefix + text).encode()
    assert tokenizer.token_bytes(10**6) == b""


def test_lone_surrogate_is_refused(tmp_path):
    with pytest.raises(LowbitError, match=r"U\+D83D, at character 2"):
        Tokenizer.load(write_tokenizer(tmp_path)).encode("ab\ud83d")


def test_byte_order_marks_are_ignored(tmp_path):
    expected = Tokenizer.load(write_tokenizer(tmp_path)).encode("the ferry")
    for path in tmp_path.iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert Tokenizer.load(tmp_path).encode("the ferry") == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.json", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("tokenizer.json", '{"model": ', "not a valid tokenizer"),
        ("tokenizer_config.json", '{"added_tokens_decoder": {"x": 1}}', "malformed"),
        ("tokenizer_config.json", '{"chat_template": 3}', "chat_template"),
    ],
)
def test_corrupt_file_error_names_file(tmp_path, name, content, message):
    (write_tokenizer(tmp_path) / name).write_text(content)
    with pytest.raises(LowbitError, match=message) as error_info:
        Tokenizer.load(tmp_path)
    assert name in str(error_info.value)


@pytest.mark.parametrize("name", ["tekken.json", "vocab.json"])
def test_unsupported_vocabulary_error_has_hint(tmp_path, name):
    (tmp_path / name).write_text("")
    assert Tokenizer.load(tmp_path) is None
    assert f"has {name} but no tokenizer.json" in str(make_missing_tokenizer_error(tmp_path))


@pytest.mark.hub
def test_real_tokenizer_equals_tokenizer_json():
    from lowbit.formats.hub import resolve_model_directory

    directory = resolve_model_directory("HuggingFaceTB/SmolLM2-135M-Instruct", weights=False)
    actual, reference = Tokenizer.load(directory), tokenizers.Tokenizer.from_file(str(directory / "tokenizer.json"))
    messages = [{"role": "user", "content": "Steps:\n\n1. Add  123 and\n\n 45 🙂, s'il vous plaît"}]
    # transformers 5 renders the template, but drops the pre-tokenizer's step that isolates digits.
    text = AutoTokenizer.from_pretrained(directory).apply_chat_template(messages, tokenize=False)
    assert actual.apply_chat_template(messages) == reference.encode(text).ids
    assert actual.decode(reference.encode(text).ids) == text
