"""One declaration of a setting serves Python keywords, command-line flags and HTTP fields."""

import argparse
import copy
from dataclasses import dataclass, fields, replace
from typing import Annotated

import numpy as np
import pytest

from lowbit import LowbitError, SamplingParams
from lowbit.api.settings import Settings
from lowbit.cli.flags import add_declared_flags, read_declared_flags
from lowbit.core.validation import Flag, require_integer, validate_fields
from lowbit.engine.sampling_params import TRANSFORMERS_FIELDS
from lowbit.server.apis.schemas import GenerationBody


def test_declaration_provides_flag_and_validation():
    @dataclass
    class Options:
        num_workers: Annotated[int | None, require_integer(1, 8), Flag("help", short_name="-w")] = None

    parser = argparse.ArgumentParser()
    add_declared_flags(parser.add_argument_group(), Options)
    assert read_declared_flags(parser.parse_args(["--num-workers", "3"]), Options) == {"num_workers": 3}
    validate_fields(Options())
    with pytest.raises(LowbitError, match=r"^num_workers must be an integer from 1 to 8, not 9\.$"):
        validate_fields(Options(**read_declared_flags(parser.parse_args(["-w", "9"]), Options)))


def test_http_fields_are_sampling_params():
    missing_names = {field.name for field in fields(SamplingParams)} - set(GenerationBody.model_fields)
    route_specific_names = {"n", "logprobs", "prompt_logprobs", "grammar_after", "keep_special_tokens"}
    assert missing_names == route_specific_names.union(TRANSFORMERS_FIELDS)


def test_numpy_values_become_python_values():
    params = SamplingParams(
        n=np.int8(2),
        temperature=np.float32(0.5),
        ignore_eos=np.True_,
        stop_token_ids=np.arange(2),
        logit_bias={np.int64(1): np.float32("inf")},
    )
    expected = SamplingParams(n=2, temperature=0.5, ignore_eos=True, stop_token_ids=[0, 1], logit_bias={1: 100})
    assert repr(params) == repr(expected)
    assert repr(Settings(threads=np.int32(2), max_model_len=np.int64(64))) == repr(
        Settings(threads=2, max_model_len=64)
    )


@pytest.mark.parametrize(
    ("settings_class", "name", "value", "reported_value"),
    [
        (SamplingParams, "temperature", True, "True"),
        (SamplingParams, "temperature", "0.5", "'0.5'"),
        (SamplingParams, "n", None, "None"),
        (SamplingParams, "stop", ["a", 3], "3"),
        (SamplingParams, "logit_bias", {1: float("nan")}, "nan"),
        (Settings, "max_num_seqs", "2x", "'2x'"),
        (Settings, "enforce_eager", "false", "'false'"),
        (Settings, "allowed_media_domains", "example.com", "'example.com'"),
    ],
)
def test_error_names_parameter_and_value(settings_class, name, value, reported_value):
    with pytest.raises(LowbitError, match=rf"^{name} must be .* {reported_value}\.$"):
        settings_class(**{name: value})


def test_copies_are_equal_and_revalidated():
    params = SamplingParams(stop="a", structured_outputs={"choice": ("b", "c")})
    assert params == copy.deepcopy(params) == params.clone()
    assert params.clone().stop is not params.stop
    with pytest.raises(LowbitError, match="top_p"):
        replace(params, top_p=0)
