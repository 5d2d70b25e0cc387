"""A checkpoint that cannot be read faithfully stops the load, with the cause named."""

import contextlib
import copy
import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest

from lowbit.core.errors import LowbitError
from lowbit.core.weight import WeightRole
from lowbit.formats.source import Checkpoint
from tests.formats.layers import MODULE, SingleLayerCheckpoint, load_weight, make_random_matrix
from tests.support import writers
from tests.support.writers import WRITERS, write_checkpoint, write_json

FIXTURES = Path(__file__).parents[1] / "fixtures"
INVALID_VALUES = [
    None,
    True,
    -1,
    0,
    3,
    2**40,
    10**30,
    1.5,
    float("nan"),
    "",
    "re:(",
    "group",
    [],
    [0, 1],
    [[]],
    {},
    {"a": 1},
]


def iterate_tensors(directory, name):
    for suffix in SingleLayerCheckpoint(directory, name, bias=True).tensors:
        yield SingleLayerCheckpoint(directory, name, bias=True), suffix


def is_optional(name, suffix):
    if name.startswith("modelslim"):
        return suffix == "weight_offset" or ("static" in name and suffix in ("weight_scale", "bias"))
    return suffix == "weight_shape" or (suffix == "g_idx" and not WRITERS[name].settings["desc_act"])


@pytest.mark.parametrize("name", WRITERS)
def test_error_names_missing_tensor(tmp_path, name):
    for layer, suffix in iterate_tensors(tmp_path, name):
        del layer.tensors[suffix]
        if is_optional(name, suffix):
            layer.assert_exact()
        else:
            with pytest.raises(LowbitError, match=rf"{MODULE}\.{suffix}' is missing"):
                layer.save_and_load()


@pytest.mark.parametrize("name", WRITERS)
def test_error_names_tensor_of_wrong_shape(tmp_path, name):
    for layer, suffix in iterate_tensors(tmp_path, name):
        layer.tensors[suffix] = np.concatenate([np.atleast_1d(layer.tensors[suffix])] * 2)
        with pytest.raises(LowbitError, match=rf"{MODULE}\.{suffix}' has the shape"):
            layer.save_and_load()


@pytest.mark.parametrize("name", WRITERS)
def test_error_names_tensor_of_wrong_dtype(tmp_path, name):
    for layer, suffix in iterate_tensors(tmp_path, name):
        layer.tensors[suffix] = np.ones(layer.tensors[suffix].shape, np.uint16)
        with pytest.raises(LowbitError, match=rf"{MODULE}\.{suffix}'"):
            layer.save_and_load()


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf, -np.inf])
def test_error_names_non_finite_tensor(tmp_path, name, value):
    for layer, suffix in iterate_tensors(tmp_path, name):
        if suffix == "deq_scale" and layer.tensors[suffix].dtype == np.int64:
            layer.tensors[suffix][-1] = np.float32(value).view(np.uint32)
        elif layer.tensors[suffix].dtype.kind != "i":
            layer.tensors[suffix].flat[-1] = value
        else:
            continue
        with pytest.raises(LowbitError, match=rf"{MODULE}\.{suffix}' .*non-finite"):
            layer.save_and_load()


@pytest.mark.parametrize(
    ("name", "suffix", "value", "message"),
    [
        ("bf16", "lora_A", np.ones(4, np.float32), "left over"),
        ("bf16", "weight_scale", np.ones(1, np.float32), "left over"),
        ("gptq", "bias", np.ones(48, np.float16), "left over"),
        ("gptq", "weight", np.ones((48, 128), np.float16), "left over"),
        ("ct-w8a8", "input_scale", np.ones(1, np.float32), "left over"),
        ("gptq", "g_idx", np.arange(128, dtype=np.int32) // 32 + 1, "each group from 0 to 3"),
        ("gptq", "g_idx", np.arange(128, dtype=np.int32) // 32 - 1, "each group from 0 to 3"),
        ("gptq", "g_idx", np.zeros(128, np.int32), "each group from 0 to 3"),
        ("gptq", "qzeros", np.full((4, 6), 0x12345677, np.int32), "contradicts 'sym'"),
        ("ct-w4a16", "weight_shape", np.array([48, 127]), r"says \[48, 127\]"),
        ("ct-w4a16", "weight_zero_point", np.ones((48, 4), np.int8), "symmetric"),
        ("ct-w8a8-static", "input_zero_point", np.ones(1, np.int8), "symmetric"),
        ("ct-w8a8-static", "input_scale", np.zeros(1, np.float32), "above zero"),
        ("ct-w8a8", "weight", np.ones((48, 128), np.float16), "save_compressed"),
        ("ct-w4a8", "weight", np.full((48, 128), 8, np.int8), "do not fit in 4 bits"),
        ("modelslim-dynamic", "weight_offset", np.ones((48, 1), np.float16), "not zero"),
        ("modelslim-static", "input_offset", np.full(1, 0.5, np.float16), "an integer"),
    ],
)
def test_error_names_tensor_contradicting_config(tmp_path, name, suffix, value, message):
    layer = SingleLayerCheckpoint(tmp_path, name)
    layer.tensors[suffix] = value
    with pytest.raises(LowbitError, match=rf"{MODULE}\.{suffix}' .*{message}"):
        layer.save_and_load()


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(("bits", "symmetric"), [(2, True), (3, True), (4, True), (8, True), (3, False), (4, False)])
def test_gptq_refuses_wrong_version(tmp_path, version, bits, symmetric):
    layer = SingleLayerCheckpoint(tmp_path, writers.make_gptq_writer(bits, version=version, symmetric=symmetric))
    layer.settings["checkpoint_format"] = "gptq_v2" if version == 1 else "gptq"
    with pytest.raises(LowbitError, match=r"qzeros.*contradict the declared GPTQ version"):
        layer.save_and_load()


@pytest.mark.parametrize("version", [1, 2])
def test_gptq_refuses_wrong_version_with_asymmetric_8_bits(tmp_path, version):
    layer = SingleLayerCheckpoint(
        tmp_path, writers.make_gptq_writer(8, 128, version=version, symmetric=False), (128, 8192)
    )
    layer.assert_exact()
    layer.settings["checkpoint_format"] = "gptq_v2" if version == 1 else "gptq"
    with pytest.raises(LowbitError, match=r"qzeros.*contradict the declared GPTQ version"):
        layer.save_and_load()


def test_gptq_refuses_wrong_version_of_fixture(tmp_path):
    directory = shutil.copytree(FIXTURES / "llama_gptq_v2_w4g32", tmp_path / "model")
    config = json.loads((directory / "config.json").read_text())
    config["quantization_config"]["checkpoint_format"] = "gptq"
    write_json(directory / "config.json", config)
    with pytest.raises(LowbitError, match=r"checkpoint_format.*contradicts.*quantize_config\.json"):
        Checkpoint(directory)
    (directory / "quantize_config.json").unlink()
    with pytest.raises(LowbitError, match="Set 'checkpoint_format' to 'gptq_v2'"):
        load_weight(Checkpoint(directory), "model.layers.0.self_attn.k_proj", (128, 128))


def test_gptq_accepts_random_codes(tmp_path):
    layer, rng = SingleLayerCheckpoint(tmp_path, writers.make_gptq_writer(symmetric=False)), np.random.default_rng(0)
    layer.tensors["qweight"] = writers.pack_bits(rng.integers(0, 16, (48, 128)), 4).T
    layer.tensors["qzeros"] = writers.pack_bits(rng.integers(7, 9, (4, 48)), 4)
    assert set(layer.save_and_load().zeros.flat) == {8, 9}


@pytest.mark.parametrize(
    ("name", "path", "value"),
    [
        ("awq", "version", "gemv"),
        ("awq", "format", "marlin"),
        ("awq", "bits", 8),
        ("awq", "zero_point", False),
        ("awq", "group_size", 0),
        ("awq", "quant_method", "bitsandbytes"),
        ("awq", "quant_method", None),
        ("gptq", "checkpoint_format", "marlin"),
        ("gptq", "is_marlin_format", True),
        ("gptq", "pack_dtype", "int16"),
        ("gptq", "bits", 5),
        ("gptq", "dynamic", {"(": {}}),
        ("fp8", "activation_scheme", "none"),
        ("fp8", "fmt", "e5m2"),
        ("fp8", "scale_fmt", "ue8m0"),
        ("fp8", "weight_block_size", [128]),
        ("ct-w8a8", "format", "nvfp4-pack-quantized"),
        ("ct-w8a8", "kv_cache_scheme", {"num_bits": 8}),
        ("ct-w8a8", "transform_config", {"config_groups": {"u": {}}}),
        ("ct-w8a8", "sparsity_config", {"format": "sparse-24-bitmask"}),
        ("ct-w8a8", "config_groups/group_0/format", "marlin-24"),
        ("ct-w8a8", "config_groups/group_0/output_activations", {"num_bits": 8}),
        ("ct-w8a8", "config_groups/group_0/weights", None),
        ("ct-w8a8", "config_groups/group_0/weights/strategy", "tensor_group"),
        ("ct-w8a8", "config_groups/group_0/input_activations/symmetric", False),
        ("ct-w8a8", "config_groups/group_0/input_activations/strategy", "tensor"),
        ("ct-w8a8", "config_groups/group_0/input_activations/num_bits", 4),
        ("ct-w4a8", "config_groups/group_0/input_activations/type", "float"),
        ("ct-fp8", "config_groups/group_0/weights/num_bits", 4),
        ("modelslim-static", f"{MODULE}.weight", "W4A8_DYNAMIC"),
        ("modelslim-static", "kv_cache_type", "C8"),
    ],
)
def test_checkpoint_names_unsupported_setting(tmp_path, name, path, value):
    layer = SingleLayerCheckpoint(tmp_path, name)
    *parents, key = path.split("/")
    section = layer.settings
    for parent in parents:
        section = section[parent]
    section[key] = value
    with pytest.raises(LowbitError, match=key):
        Checkpoint(layer.save_files().directory)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quantization": {"bits": 4}, "quantization_config": {"bits": 4, "group_size": 64}}, "MLX"),
        ({"quantization_config": {"load_in_8bit": True}}, "bitsandbytes"),
        ({}, "qweight.*declares no quantization"),
        ({"quantization_config": WRITERS["fp8"].settings}, "weight"),
    ],
)
def test_checkpoint_refuses_config_of_other_format(tmp_path, config, message):
    layer = SingleLayerCheckpoint(tmp_path, "gptq")
    layer.files["config.json"] = config
    with pytest.raises(LowbitError, match=message):
        layer.save_and_load()


def test_unused_check_ignores_derived_and_skipped_tensors(tmp_path):
    names = ["layers.1.rotary_emb.inv_freq", "layers.1.weight", "layers.10.weight", "lm_head.weight"]
    write_checkpoint(tmp_path, {}, dict.fromkeys(names, make_random_matrix(4)), WRITERS["f32"])
    checkpoint = Checkpoint(tmp_path)
    assert [checkpoint.has_tensor(name) for name in ("layers", "layers.10", "lm_head.weight", "lm")] == [1, 1, 1, 0]
    for name in ("lm_head", "layers.1.weight", "absent"):
        checkpoint.skip_tensors(name)
    with pytest.raises(LowbitError, match=r"'layers\.10\.weight' is left over:"):
        checkpoint.check_unused_tensors()
    checkpoint.skip_tensors("layers.10")
    checkpoint.check_unused_tensors()


def test_open_stacked_refuses_wrong_expert_count(tmp_path):
    write_checkpoint(tmp_path, {}, {"experts.down_proj": make_random_matrix(3, 8, 16)}, WRITERS["f32"])
    with pytest.raises(LowbitError, match=r"experts\.down_proj.*\[3, 8, 16\].*\[4, 8, 16\]"):
        Checkpoint(tmp_path).open_stacked("experts.down_proj", 4, (8, 16), WeightRole.EXPERT)


def mutate_json(value, rng):
    """Return a copy of a JSON value with one nested value replaced."""
    value = copy.copy(value)
    if not (isinstance(value, dict | list) and value) or rng.random() < 0.05:
        return rng.choice(INVALID_VALUES)
    key = rng.choice(list(value)) if isinstance(value, dict) else rng.randrange(len(value))
    value[key] = mutate_json(value[key], rng)
    return value


@pytest.mark.parametrize("name", [name for name in WRITERS if WRITERS[name].settings or "modelslim" in name])
def test_mutated_configs_load_or_are_refused(tmp_path, name):
    layer, rng, num_refusals = SingleLayerCheckpoint(tmp_path, name, (8, 64)).save_files(), random.Random(name), 0
    file = list(layer.files)[-1]
    for _ in range(50):
        write_json(tmp_path / file, mutate_json(layer.files[file], rng))
        try:
            assert np.isfinite(layer.load_weight().dequantize()).all()
        except LowbitError:
            num_refusals += 1
    assert num_refusals


@pytest.mark.parametrize("name", ["bf16", "gptq", "ct-w4a16-act-order", "modelslim-static-old"])
def test_mutated_headers_load_unchanged_or_are_refused(tmp_path, name):
    layer, rng, path = (
        SingleLayerCheckpoint(tmp_path, name, (8, 64)).save_files(),
        random.Random(name),
        tmp_path / "model.safetensors",
    )
    original = path.read_bytes()
    end = 8 + int.from_bytes(original[:8], "little")
    for _ in range(100):
        text, offset = json.dumps(mutate_json(json.loads(original[8:end]), rng)).encode(), rng.randrange(end)
        rewritten = len(text).to_bytes(8, "little") + text + original[end:]
        for damaged in (rewritten, original[:offset] + rng.randbytes(1) + original[offset + 1 :]):
            path.write_bytes(damaged)
            with contextlib.suppress(LowbitError):
                np.testing.assert_array_equal(layer.load_weight().dequantize(), layer.expected.weight)
