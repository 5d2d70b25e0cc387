"""The keys of generation_config.json that modify logits, compared with transformers' processors."""

import numpy as np
import pytest
import torch
import transformers

from lowbit.api.generation_config import read_sampling_defaults
from lowbit.core.config import Config
from lowbit.core.errors import LowbitError
from lowbit.engine.messages import EngineRequest
from lowbit.engine.sampling.logits_processors import SharedProcessors

VOCAB_SIZE, EOS_ID = 4, 3


def build_reference(key, value, prompt_length):
    return {
        "bad_words_ids": lambda: transformers.NoBadWordsLogitsProcessor(value, EOS_ID),
        "begin_suppress_tokens": lambda: transformers.SuppressTokensAtBeginLogitsProcessor(value, prompt_length),
        "sequence_bias": lambda: transformers.SequenceBiasLogitsProcessor({tuple(ids): bias for ids, bias in value}),
        "no_repeat_ngram_size": lambda: transformers.NoRepeatNGramLogitsProcessor(value),
        "min_length": lambda: transformers.MinLengthLogitsProcessor(value, EOS_ID),
    }[key]()


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("bad_words_ids", [[1], [EOS_ID], [0, EOS_ID], [2, 0, 2]]),
        ("begin_suppress_tokens", [0, EOS_ID, 999]),
        ("sequence_bias", [[[1], 2.0], [[0, 1], -0.5], [[2, 0, 1], 4.0], [[2, 2], -np.inf]]),
        *(("no_repeat_ngram_size", size) for size in (1, 2, 3)),
        ("min_length", 5),
    ],
)
def test_logits_match_transformers(key, value):
    params = read_sampling_defaults(Config("generation_config.json", {key: value}))
    rng = np.random.default_rng(0)
    for _ in range(300):
        prompt_ids = rng.integers(VOCAB_SIZE, size=rng.integers(1, 7)).tolist()
        output_ids = rng.integers(VOCAB_SIZE, size=rng.integers(6)).tolist()
        logits = rng.normal(size=VOCAB_SIZE).astype(np.float32)
        reference = build_reference(key, value, len(prompt_ids))
        [expected] = reference(torch.tensor([prompt_ids + output_ids]), torch.tensor(logits[None]))
        shared = SharedProcessors(EngineRequest("a", None, prompt_ids, params, 0, "a"), frozenset([EOS_ID]), None)
        for process_logits in shared.make_transformers_processors(prompt_ids):
            process_logits(logits, output_ids)
        np.testing.assert_allclose(logits, expected.numpy(), atol=1e-6)


@pytest.mark.parametrize(
    ("key", "value"),
    [("bad_words_ids", [1]), ("bad_words_ids", [[]]), ("sequence_bias", [[[1], np.nan]]), ("min_length", -1)],
)
def test_invalid_value_is_refused(key, value):
    with pytest.raises(LowbitError, match=f"generation_config.json: {key} must be"):
        read_sampling_defaults(Config("generation_config.json", {key: value}))


def test_min_new_tokens_overrides_min_length():
    params = read_sampling_defaults(Config("generation_config.json", {"min_length": 50, "min_new_tokens": 2}))
    assert (params.min_length, params.min_tokens) == (0, 2)
