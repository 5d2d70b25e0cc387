"""An override gives the architecture of a config that has the value from the start, whatever the config's layout."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lowbit import LLM
from lowbit.core.config import Config
from lowbit.core.errors import LowbitError
from lowbit.models import read_architecture
from lowbit.models.overrides import apply_overrides
from tests.support.tiny import (
    describe_config,
    edit_config,
    resave_config,
    tiny_config,
    tiny_prompt,
    transformers_logits,
    write_tiny,
)

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LINEAR = {"rope_type": "linear", "factor": 2.0}


def describe_architecture(values, overrides=None):
    config = apply_overrides(Config("config.json", values), overrides or {})
    return describe_config(config.values)


def make_config(family, theta, scaling, *, rope_key="rope_scaling", layout="nested", **settings):
    """Return a config. `layout` is where a vision model's language settings are: "flat", "nested" or "both"."""
    values = {key: value for key, value in tiny_config(family).items() if not key.startswith("rope_")}
    scaling = scaling | ({"mrope_section": [2, 3, 3]} if family == "qwen2_5_vl" else {})
    if rope_key == "rope_scaling":
        settings |= {"rope_theta": theta, "rope_scaling": scaling or None}
    else:
        settings |= {"rope_parameters": {"rope_type": "default", "rope_theta": theta} | scaling}
    if "vision_config" not in values or layout == "flat":
        return values | values.pop("text_config", {}) | settings | {"model_type": family}
    values["text_config"] = values.get("text_config", {}) | settings
    return values | (settings if layout == "both" else {})


rope_keys = st.sampled_from(["rope_scaling", "rope_parameters"])
scalings = st.sampled_from([{}, YARN, LINEAR])


@given(
    family=st.sampled_from(["llama", "deepseek_v2", "qwen2_5_vl", "idefics3"]),
    stored_key=rope_keys,
    override_key=rope_keys,
    stored_scaling=scalings,
    new_scaling=st.none() | scalings,
    theta_location=st.sampled_from([None, "top", "section"]),
    layout=st.sampled_from(["flat", "nested", "both"]),
    under_text_config=st.booleans(),
)
def test_overrides_equal_edited_config(
    family, stored_key, override_key, stored_scaling, new_scaling, theta_location, layout, under_text_config
):
    stored_settings = {"max_position_embeddings": 256, "tie_word_embeddings": True}
    new_settings = {"max_position_embeddings": 96, "tie_word_embeddings": False}
    stored = make_config(family, 500.0, stored_scaling, rope_key=stored_key, layout=layout, **stored_settings)
    overrides = dict(new_settings)
    if new_scaling is not None:
        overrides[override_key] = new_scaling or {"rope_type": "default"}
    if theta_location == "top":
        overrides["rope_theta"] = 70.0
    elif theta_location == "section":
        overrides[override_key] = overrides.get(override_key, {}) | {"rope_theta": 70.0}
    expected_scaling = stored_scaling if new_scaling is None else new_scaling
    expected = make_config(family, 70.0 if theta_location else 500.0, expected_scaling, **new_settings)
    actual = describe_architecture(stored, {"text_config": overrides} if under_text_config else overrides)
    assert actual == describe_architecture(expected)
    assert actual != describe_architecture(stored)


@pytest.mark.parametrize("rope_key", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize(
    ("overrides", "expected_scaling"),
    [({"rope_scaling": None}, {}), ({"rope_scaling": {"factor": 8}}, YARN | {"factor": 8})],
)
def test_override_removes_or_updates_scaling(rope_key, overrides, expected_scaling):
    actual = describe_architecture(make_config("llama", 500.0, YARN, rope_key=rope_key), overrides)
    assert actual == describe_architecture(make_config("llama", 500.0, expected_scaling))


def test_original_context_override_replaces_top_level_key():
    stored = make_config("llama", 500.0, {}, original_max_position_embeddings=32)
    actual = describe_architecture(stored, {"rope_scaling": YARN, "max_model_len": 256})
    assert actual == describe_architecture(make_config("llama", 500.0, YARN))


def test_window_override_replaces_derived_layer_types():
    window = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}
    stored = resave_config(tiny_config("qwen2"))
    expected = resave_config(tiny_config("qwen2", **window))
    assert stored["layer_types"] != expected["layer_types"]
    assert describe_architecture(stored, window) == describe_architecture(expected)


@pytest.mark.parametrize("is_resaved", [False, True])
@pytest.mark.parametrize(
    ("family", "overrides", "settings"),
    [
        ("gemma3_text", {"rope_theta": 70.0}, None),
        ("gemma3_text", {"rope_scaling": LINEAR}, None),
        ("gemma3_text", {"sliding_window_pattern": 1}, None),
        ("gemma3_text", {"rope_parameters": LINEAR}, {"rope_scaling": LINEAR}),
        ("gemma3_text", {"rope_parameters": {"full_attention": LINEAR}}, {"rope_scaling": LINEAR}),
        ("gemma3_text", {"rope_parameters": {"sliding_attention": {"rope_theta": 7}}}, {"rope_local_base_freq": 7}),
        ("smollm3", {"no_rope_layer_interval": 1}, None),
        ("smollm3", {"use_sliding_window": True, "sliding_window": 8}, None),
        ("lfm2", {"full_attn_idxs": [0]}, {"layer_types": ["full_attention", "conv"]}),
    ],
)
def test_per_layer_override_equals_edited_config(family, overrides, settings, is_resaved):
    stored = resave_config(tiny_config(family)) if is_resaved else tiny_config(family)
    actual = describe_architecture(stored, overrides)
    assert actual == describe_architecture(tiny_config(family, **settings or overrides))
    assert actual != describe_architecture(stored)


def test_vision_theta_override_replaces_nested_value():
    stored = tiny_config("qwen2_5_vl", vision_config={"rope_parameters": {"rope_theta": 50.0}})
    config = apply_overrides(Config("config.json", stored), {"vision_config": {"rope_theta": 70.0}})
    assert read_architecture(config).vision.rope_theta == 70


@pytest.mark.parametrize(
    ("family", "overrides", "message"),
    [
        ("llama", {"max_position_embedding": 64}, "Did you mean 'max_position_embeddings'"),
        ("llama", {"sliding_window": 8}, "sliding_window"),
        ("llama", {"vision_config": {"depth": 1}}, "no vision tower"),
        ("llama", {"rope_scaling": {"rope_type": "default", "factor": 2}}, "rope_scaling.factor"),
        ("llama", {"rope_parameters": LINEAR | {"beta_fast": 8}}, "rope_parameters.beta_fast"),
        ("llama", {"rope_scaling": YARN, "rope_parameters": LINEAR}, "differs from 'rope_parameters'"),
        ("llama", {"rope_theta": 70, "rope_scaling": YARN | {"rope_theta": 80}}, "rope_theta"),
        ("llama", {"rope_scaling": "yarn"}, "must be a mapping"),
        ("llama", {"rope_scaling": YARN, "rope_parameters": {"sliding_attention": LINEAR}}, "sliding_attention"),
        ("gemma3_text", {"rope_parameters": {"sliding_attention": {"factor": 2, "type": "default"}}}, "factor"),
        ("idefics3", {"text_config": {"eos_token_id": 5}}, "eos_token_id"),
        ("idefics3", {"rms_norm_eps": 0.1, "text_config": {"rms_norm_eps": 0.2}}, "rms_norm_eps"),
        ("idefics3", {"final_logit_softcapping": 30}, "cannot run this model"),
        ("qwen2_5_vl", {"tokens_per_second": 4}, "tokens_per_second"),
        ("qwen2_5_vl", {"vision_config": {"rope_scaling": LINEAR}}, "vision_config.rope_scaling"),
    ],
)
def test_inapplicable_override_is_refused_by_name(family, overrides, message):
    with pytest.raises(LowbitError, match=message):
        describe_architecture(tiny_config(family), overrides)


def test_yarn_override_equals_transformers(tmp_path):
    write_tiny(tmp_path, rope_parameters=YARN | {"rope_theta": 500.0})
    token_ids = tiny_prompt().tolist()
    expected = transformers_logits(tmp_path, token_ids)
    edit_config(tmp_path, rope_parameters={"rope_type": "default", "rope_theta": 500.0})
    with LLM(tmp_path, threads=1, dtype="float32", hf_overrides={"rope_parameters": YARN}) as llm:
        np.testing.assert_allclose(llm.logits(token_ids), expected, atol=1e-4)
