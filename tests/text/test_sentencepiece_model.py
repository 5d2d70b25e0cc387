import io
import json

import pytest
import sentencepiece
from hypothesis import example, given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from lowbit.text.grammar import GrammarCompiler
from lowbit.text.tokenizer import Tokenizer, make_missing_tokenizer_error
from tests.support.chat_model import CORPUS

LLAMA = {
    "model_type": "bpe",
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "allow_whitespace_only_pieces": True,
    "split_digits": True,
}
TRAINER_OPTIONS = {
    "llama": LLAMA,
    "no prefix": LLAMA | {"add_dummy_prefix": False},
    "user-defined pieces": LLAMA | {"user_defined_symbols": ["[REF]", "\n"]},
    "no byte fallback": LLAMA | {"byte_fallback": False},
    "normalized": {"model_type": "bpe", "byte_fallback": True},
    "unigram": LLAMA | {"model_type": "unigram"},
}
WORDS = ["the", " harbour", " ", "  ", "\n", "\t", " 12", "é", "🙂", "[REF]", "ﬁ", "今日", "ferry", "▁"]
texts = st.lists(st.sampled_from(WORDS) | st.text("abehnorst.,", max_size=5), max_size=12).map("".join)


def write_model(directory, options, **settings):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*CORPUS.splitlines(), "the    ferry     waited"]),
        model_writer=model,
        vocab_size=450,
        hard_vocab_limit=False,
        num_threads=1,
        minloglevel=2,
        **options,
    )
    (directory / "tokenizer.model").write_bytes(model.getvalue())
    if settings:
        (directory / "tokenizer_config.json").write_text(json.dumps(settings))
    return directory


@pytest.fixture(scope="module", params=TRAINER_OPTIONS)
def pair(request, tmp_path_factory):
    directory = write_model(tmp_path_factory.mktemp("model"), TRAINER_OPTIONS[request.param])
    reference = sentencepiece.SentencePieceProcessor(str(directory / "tokenizer.model"))
    return Tokenizer.load(directory), reference, request.param == "unigram"


@given(text=texts)
@example(text="  the     ferry  ")
def test_encode_and_decode_equal_sentencepiece(pair, text):
    actual, expected, is_unigram = pair
    token_ids = actual.encode(text)
    expected_ids = expected.encode(text, add_bos=True)
    if is_unigram:  # two orders of the same pieces have equal scores, and rounding decides between them
        assert sorted(token_ids) == sorted(expected_ids)
    else:
        assert token_ids == expected_ids
    assert actual.eos_token_id == expected.eos_id()
    if expected.unk_id() not in token_ids and "▁" not in text:
        assert actual.decode(token_ids, skip_special_tokens=True) == expected.decode(token_ids)


@pytest.mark.parametrize("settings", [{"legacy": True}, {"legacy": False}, {"add_prefix_space": False}])
def test_special_tokens_equal_transformers(tmp_path, settings):
    write_model(tmp_path, LLAMA, tokenizer_class="LlamaTokenizer", additional_special_tokens=["<|end|>"], **settings)
    actual, expected = Tokenizer.load(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    text = "the ferry</s><s>hello 🙂<|end|>world"
    assert actual.encode(text, add_special_tokens=False) == expected.encode(text, add_special_tokens=False)


def test_added_tokens_decoder_renames_reserved_piece(tmp_path):
    added_tokens = {"3": {"content": "<|end|>", "special": True}}
    options = LLAMA | {"control_symbols": ["<reserved>"]}
    write_model(tmp_path, options, added_tokens_decoder=added_tokens, add_bos_token=False)
    assert Tokenizer.load(tmp_path).encode("<|end|>") == [3]


def test_grammar_accepts_converted_tokenizer(tmp_path):
    tokenizer = Tokenizer.load(write_model(tmp_path, LLAMA))
    grammar = GrammarCompiler(tokenizer, tokenizer.num_token_ids, [2]).compile("choice", ["the ferry 🙂"])
    generated = b""
    while not grammar.is_exhausted:
        token_id = int(grammar.get_allowed_mask(tokenizer.num_token_ids).argmax())
        assert grammar.accept_token(token_id)
        generated += tokenizer.token_bytes(token_id)
    assert generated.decode() == "the ferry 🙂"


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda content: b"", "truncated"),
        (lambda content: content[:16], "truncated"),  # exactly the first piece
        (lambda content: content[:21], "not a SentencePiece model"),
        (lambda content: b"IQ== 0\nIg== 1\n", "not a SentencePiece model"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
)
def test_invalid_file_is_reported(tmp_path, corrupt, message):
    path = write_model(tmp_path, LLAMA) / "tokenizer.model"
    path.write_bytes(corrupt(path.read_bytes()))
    assert Tokenizer.load(tmp_path) is None
    assert message in str(make_missing_tokenizer_error(tmp_path))


@pytest.mark.parametrize("option", [{"model_type": "word"}, {"treat_whitespace_as_suffix": True}])
def test_unsupported_option_is_named(tmp_path, option):
    write_model(tmp_path, LLAMA | option)
    assert Tokenizer.load(tmp_path) is None
    assert next(iter(option)) in str(make_missing_tokenizer_error(tmp_path))
