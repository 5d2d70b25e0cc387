import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from lowbit.text.detokenizer import IncrementalDetokenizer
from lowbit.text.tokenizer import Tokenizer
from tests.support.chat_model import VOCAB_SIZE, byte_level_tokenizer, sentencepiece_tokenizer, write_tokenizer

ALPHABET = "th e\n🙂é"


@pytest.fixture(scope="module", params=[byte_level_tokenizer, sentencepiece_tokenizer])
def directory(request, tmp_path_factory):
    return write_tokenizer(tmp_path_factory.mktemp("tokenizer"), request.param())


@pytest.fixture(scope="module")
def tokenizer(directory):
    return Tokenizer.load(directory)


@pytest.fixture(scope="module")
def reference(directory):
    return tokenizers.Tokenizer.from_file(str(directory / "tokenizer.json"))


def stream_tokens(stream, ids):
    return "".join(map(stream.push, ids)) + stream.flush()


@given(ids=st.lists(st.integers(0, VOCAB_SIZE + 3), max_size=30), skip=st.booleans())
def test_stream_matches_decode(tokenizer, ids, skip):
    assert stream_tokens(IncrementalDetokenizer(tokenizer, [], skip_special_tokens=skip), ids) == tokenizer.decode(
        ids, skip
    )


@given(prompt=st.text(ALPHABET, max_size=3), words=st.lists(st.text(max_size=5)), skip=st.booleans())
def test_stream_continues_prompt_like_reference_decoder(tokenizer, reference, prompt, words, skip):
    prompt_ids = tokenizer.encode(prompt)
    ids = [token for word in words for token in tokenizer.encode(word)]
    streamed = stream_tokens(IncrementalDetokenizer(tokenizer, prompt_ids, skip_special_tokens=skip), ids)
    assert reference.decode(prompt_ids, skip) + streamed == reference.decode(prompt_ids + ids, skip)


@given(
    words=st.lists(st.text(ALPHABET, max_size=6), max_size=8),
    stops=st.lists(st.text(ALPHABET, min_size=1, max_size=3), min_size=1, max_size=3),
    include=st.booleans(),
)
def test_stream_ends_at_first_complete_stop_string(tokenizer, reference, words, stops, include):
    ids = [token for word in words for token in tokenizer.encode(word, False)]
    full_text = reference.decode(ids)
    expected = full_text
    reason = None
    for end in range(len(full_text) + 1):
        if reason := max(filter(full_text[:end].endswith, stops), key=len, default=None):
            expected = full_text[: end if include else end - len(reason)]
            break
    stream = IncrementalDetokenizer(tokenizer, [], stop=stops, include_stop=include)
    assert (stream_tokens(stream, ids), stream.matched_stop) == (expected, reason)


def test_stream_buffers_only_stop_prefix(tokenizer):
    stream = IncrementalDetokenizer(tokenizer, [], stop=["ferry boat"])
    assert "".join(map(stream.push, tokenizer.encode("the ferry"))) == "the "
    assert stream.flush() == "ferry"


def test_stream_ignores_stop_string_without_may_stop(tokenizer):
    stream = IncrementalDetokenizer(tokenizer, [], stop=["b", "abc"])
    early = "".join(stream.push(token, may_stop=False) for token in tokenizer.encode("ab"))
    assert (early + stream_tokens(stream, tokenizer.encode("ab.b")[-2:]), stream.matched_stop) == ("ab.", "b")
