import random
from itertools import chain

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lowbit.text import windows
from lowbit.text.tokenizer import Tokenizer
from tests.support.chat_model import CORPUS, byte_level_tokenizer, sentencepiece_tokenizer, write_tokenizer

FRAGMENTS = [CORPUS, "a", " ", "\n", "1", "the", "ll", "-", "=", "<s>", "</s>", "今日は", "🙂", "e\u0301", "\r\n"]


@pytest.fixture(scope="module", params=[byte_level_tokenizer, sentencepiece_tokenizer])
def tokenizer(request, tmp_path_factory):
    return Tokenizer(write_tokenizer(tmp_path_factory.mktemp("tokenizer"), request.param()))


def encode_in_windows(encode, text, add_special_tokens):
    return list(chain.from_iterable(windows.iter_token_ids(encode, text, add_special_tokens)))


@settings(max_examples=60)
@given(runs=st.lists(st.tuples(st.sampled_from(FRAGMENTS), st.integers(1, 900)), max_size=8), special=st.booleans())
def test_windows_match_single_encoding(tokenizer, runs, special):
    text = "".join((fragment * count)[:2000] for fragment, count in runs)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(windows, "WINDOW_CHARACTERS", 700)
        patch.setattr(windows, "OVERLAP_CHARACTERS", 200)
        assert encode_in_windows(tokenizer.encode_prompt, text, special) == tokenizer.encode_prompt(text, special)


@pytest.mark.parametrize("fragment", [CORPUS, "l", " ", "今日は"])
def test_windows_bound_tokenizer_input(tokenizer, fragment):
    lengths = []

    def encode(text, add_special_tokens):
        lengths.append(len(text))
        return tokenizer.encode(text, add_special_tokens)

    text = fragment * (200_000 // len(fragment))
    assert encode_in_windows(encode, text, True) == tokenizer.encode(text)
    assert max(lengths) == windows.WINDOW_CHARACTERS
    assert sum(lengths) < 1.2 * len(text)


@pytest.mark.hub
def test_windows_match_single_encoding_with_real_tokenizer():
    import tokenizers
    from huggingface_hub import hf_hub_download

    pipeline = tokenizers.Tokenizer.from_file(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json"))
    rng = random.Random(0)
    text = "".join((rng.choice(FRAGMENTS) * rng.choice([1, 7, 999, 9999]))[:20_000] for _ in range(150))
    assert len(text) > 5 * windows.WINDOW_CHARACTERS

    def encode(window, add_special_tokens):
        return pipeline.encode(window, add_special_tokens=add_special_tokens).ids

    assert encode_in_windows(encode, text, True) == encode(text, True)
