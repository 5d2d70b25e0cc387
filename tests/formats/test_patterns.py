"""Configs that name layers: finding a layer's entry, and reporting an exclusion that the tensors contradict."""

import json
import re
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lowbit.analysis.inspect import inspect
from lowbit.core.config import Config
from lowbit.formats.layouts.reader import LayerTensors
from lowbit.formats.layouts.writer import make_name_pattern
from lowbit.formats.patterns import LayerPatterns
from lowbit.formats.safetensors.store import TensorStore

FIXTURES = Path(__file__).parents[1] / "fixtures"
LAYER = "model.layers.0.self_attn.q_proj"
REGEX_STYLES = [
    make_name_pattern,
    lambda name: f".*{re.escape(name)}.*",
    lambda name: name,
    lambda name: name.partition(".mlp")[0],
    lambda name: f"{re.escape(name)}|.*up_proj",
    lambda name: re.sub(r"layers\\\.\d+", "layers.*", re.escape(name)),
    lambda name: re.escape(name).replace("1", "1?"),
    lambda name: ".*" + name.partition("mlp.")[2],
]


def make_name(layer_index, expert, projection="down_proj"):
    return f"model.layers.{layer_index}.mlp.experts.{expert}.{projection}"


def find_index(patterns, name):
    return patterns.find_value(LayerTensors(TensorStore(Path(), []), name, 1, 1))


def index_regexes(regexes):
    return LayerPatterns(Config("config", {}), "targets", [(regex, index) for index, regex in enumerate(regexes)])


NUMBERS = st.sampled_from([1, 2, 11, 12])
NAMES = st.builds(make_name, NUMBERS, NUMBERS, st.sampled_from(["up_proj", "down_proj"]))


@settings(max_examples=200, derandomize=True)
@given(st.lists(st.tuples(st.sampled_from(REGEX_STYLES), NAMES), max_size=12), NAMES)
def test_lookup_equals_linear_scan(rules, name):
    regexes = [style(target) for style, target in rules]
    expected = next((index for index, regex in enumerate(regexes) if re.match(regex, name)), None)
    assert find_index(index_regexes(regexes), name) == expected


@pytest.mark.parametrize("style", REGEX_STYLES[:3])
def test_lookup_tries_one_regex_per_layer(monkeypatch, style):
    names = [make_name(layer_index, expert) for layer_index in range(12) for expert in range(layer_index + 1, 30)]
    patterns = index_regexes(map(style, names))
    attempts = []
    matches = LayerTensors.matches_pattern
    monkeypatch.setattr(
        LayerTensors, "matches_pattern", lambda layer, rule: attempts.append(rule) or matches(layer, rule)
    )
    assert [find_index(patterns, name) for name in names] == list(range(len(names)))
    assert len(attempts) == len(names)


@pytest.mark.parametrize(
    ("fixture", "key", "value", "is_reported"),
    [
        ("llama_ct_fp8_dynamic", "ignore", ["lm_head", LAYER], True),
        ("llama_ct_fp8_dynamic", "ignore", ["re:.*q_proj"], True),
        ("llama_ct_fp8_dynamic", "ignore", ["re:(", 3], False),
        ("llama_awq_w4g128", "modules_to_not_convert", ["q_proj"], True),
        ("llama_awq_w4g128", "modules_to_not_convert", ["model.layers.0.self_attn"], True),
        ("llama_awq_w4g128", "modules_to_not_convert", ["mlp.gate", "lm_head"], False),
        ("llama_gptq_w8g128", "dynamic", {f"-:{LAYER}": {}}, True),
    ],
)
def test_exclusion_of_quantized_layer_is_reported(tmp_path, caplog, fixture, key, value, is_reported):
    directory = shutil.copytree(FIXTURES / fixture, tmp_path / "model", copy_function=shutil.copyfile)
    config = json.loads((directory / "config.json").read_text())
    config["quantization_config"][key] = value
    (directory / "config.json").write_text(json.dumps(config))
    assert inspect(directory).layers == inspect(FIXTURES / fixture).layers
    assert [f"'{key}' excludes {LAYER}" in message for message in caplog.messages] == [True] * is_reported


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*/config.json")), ids=lambda path: path.parent.name)
def test_consistent_config_is_not_reported(caplog, path):
    assert not inspect(path.parent).problems
    assert not caplog.messages
