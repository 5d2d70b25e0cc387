import pickle
from dataclasses import fields

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lowbit import LowbitError, SamplingParams

NAMES = [field.name for field in fields(SamplingParams)]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n", 0),
        ("n", 10**6),
        ("temperature", -1),
        ("temperature", float("nan")),
        ("top_p", 0),
        ("top_k", 2.5),
        ("min_p", 1.5),
        ("max_tokens", 0),
        ("min_tokens", 17),
        ("seed", 2**64),
        ("stop", [""]),
        ("stop_token_ids", [-1]),
        ("presence_penalty", 3),
        ("repetition_penalty", 0),
        ("logprobs", -2),
        ("ignore_eos", "false"),
        ("logit_bias", {"word": 1}),
        ("allowed_token_ids", []),
        ("best_of", 2),
        ("guided_json", {}),
        ("structured_outputs", {}),
    ],
)
def test_invalid_value_is_refused_by_name(name, value):
    with pytest.raises(LowbitError, match=name):
        SamplingParams(**{name: value})


def test_misspelled_keyword_gets_suggestion():
    with pytest.raises(LowbitError, match="'temperature'"):
        SamplingParams(temprature=1)


def test_vllm_value_forms_are_normalized():
    params = SamplingParams(stop="x", seed=-1, logprobs=True, logit_bias={"3": 500}, top_k=np.int64(4), bad_words=None)
    assert params == SamplingParams(stop=["x"], logprobs=1, logit_bias={3: 100.0}, top_k=4)
    assert pickle.loads(pickle.dumps(params)) == params


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3)


@settings(max_examples=400)
@given(st.sampled_from(NAMES), scalars | st.lists(scalars, max_size=2) | st.dictionaries(scalars, scalars, max_size=2))
def test_any_json_value_is_accepted_or_refused(name, value):
    try:
        params = SamplingParams(**{name: value})
    except LowbitError as error:
        assert name in str(error)  # noqa: PT017
    else:
        assert params.clone() == params
