import errno
import json
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open

from lowbit.core.arrays import BFLOAT16, pack_fields
from lowbit.core.errors import LowbitError
from lowbit.core.scheme import ActivationQuantization, Scheme
from lowbit.core.weight import Weight, WeightRef, WeightRole
from lowbit.formats.source import Checkpoint
from lowbit.formats.writer import FORMATS, CheckpointWriter, check_format_support
from tests.formats.layers import MODULE, SingleLayerCheckpoint, load_weight
from tests.support.writers import WRITERS

SOURCE = Checkpoint(Path(__file__).parents[1] / "fixtures" / "qwen2_5_vl_float")
STATIC = ActivationQuantization("int", static=True)
# The names contradict the roles, which the writers must not infer from them.
HEAD, EMBEDDING = "model.embed_out", "model.table"
LINEAR_NAMES = [MODULE, "a", "first", "layer0", "layer3", *(f"model.layers.{i}.mlp.up_proj" for i in (1, 2, 11))]
ROLES = dict.fromkeys(LINEAR_NAMES, WeightRole.LINEAR) | {HEAD: WeightRole.HEAD, EMBEDDING: WeightRole.EMBEDDING}


def make_random_weight(
    bits=4, group=32, shape=(16, 64), *, name=MODULE, zeros=False, scattered=False, seed=0, **changes
):
    rng, (rows, columns) = np.random.default_rng(seed), shape
    groups = -(-columns // (group or columns))
    weight = Weight(
        name,
        Scheme("int", bits, group, changes.pop("inputs", None)),
        columns,
        pack_fields(rng.integers(2**bits, size=shape, dtype=np.uint8), bits),
        (rng.uniform(0.01, 1, (rows, groups)) * rng.choice([-1, 1], (rows, groups))).astype(BFLOAT16),
        rng.choice([0, 1, 2**bits - 1], (rows, groups)).astype(np.uint8) if zeros else None,
    )
    index = rng.permutation(weight.get_input_groups()) if scattered else None
    return replace(weight, group_index=index, **changes)


def make_ref(name, shape):
    return WeightRef.from_weight(make_random_weight(shape=shape, name=name))


def write_and_load(directory, format, *weights):
    """Return the weights as they load from a complete directory."""
    writer = CheckpointWriter(directory, format, SOURCE, ROLES)
    writer.write_shard("a", weights, {})
    writer.write_metadata("card")
    checkpoint = Checkpoint(directory)
    assert checkpoint.format == format
    loaded = [
        load_weight(checkpoint, w.name, (w.rows, w.columns), ROLES[w.name], bias=w.bias is not None) for w in weights
    ]
    checkpoint.check_unused_tensors()
    return loaded


@settings(max_examples=60)
@given(st.data(), st.sampled_from(["compressed-tensors", "awq", "gptq"]), st.booleans(), st.integers(0, 99))
def test_writer_preserves_integer_layer(tmp_path_factory, data, format, zeros, seed):
    bits = data.draw(st.sampled_from([4] if format == "awq" else [4, 8]))
    rows = data.draw(st.integers(1, 5)) * (3 if format == "compressed-tensors" else 8)
    columns, group = 32 * data.draw(st.integers(1, 3)), data.draw(st.sampled_from([None, 8, 32]))
    scattered = format != "awq" and bool(group) and data.draw(st.booleans())
    weight = make_random_weight(bits, group, (rows, columns), zeros=zeros, scattered=scattered, seed=seed)
    [loaded] = write_and_load(tmp_path_factory.mktemp("out"), format, weight)
    np.testing.assert_array_equal(loaded.dequantize(), weight.dequantize())


@pytest.mark.parametrize(
    "scheme", [name for name, writer in WRITERS.items() if writer.settings or writer.modelslim_type]
)
def test_compressed_tensors_preserves_every_scheme(tmp_path, scheme):
    layer = SingleLayerCheckpoint(tmp_path / "in", scheme, (48, 256), bias=True)
    weight = layer.save_and_load()
    [loaded] = write_and_load(tmp_path / "out", "compressed-tensors", weight)
    np.testing.assert_array_equal(loaded.dequantize(), weight.dequantize())
    np.testing.assert_array_equal(loaded.bias, weight.bias)
    assert (loaded.input_scale, loaded.input_zero) == (weight.input_scale, weight.input_zero)
    assert str(loaded.scheme) == str(weight.scheme)


def test_gptq_zero_point_of_zero_decodes_with_per_field_increment(tmp_path):
    weight = make_random_weight(zeros=True)
    write_and_load(tmp_path, "gptq", weight)
    with safe_open(tmp_path / "model-a.safetensors", "np") as file:
        qweight, qzeros, scales = (file.get_tensor(f"{MODULE}.{suffix}") for suffix in ("qweight", "qzeros", "scales"))
    shifts = np.arange(0, 32, 4)
    codes = (qweight[:, None] >> shifts[:, None] & 15).reshape(64, 16)
    zeros = (qzeros[..., None] >> shifts & 15).reshape(2, 16) + 1
    assert (weight.zeros == 0).any()
    np.testing.assert_array_equal((codes - zeros.repeat(32, 0)) * scales.repeat(32, 0), weight.dequantize().T)


def test_static_modelslim_preserves_scales_and_rounds_bias(tmp_path):
    rng = np.random.default_rng(0)
    scales, bias = rng.uniform(0.01, 0.1, (64, 1)).astype(np.float32), rng.normal(size=64).astype(np.float32)
    weight = make_random_weight(8, None, (64, 64), inputs=STATIC, scales=scales, bias=bias, input_zero=-7)
    weight = replace(weight, input_scale=float(np.float32(0.037)))
    [loaded] = write_and_load(tmp_path, "modelslim", weight)
    np.testing.assert_array_equal(loaded.dequantize(), weight.dequantize())
    assert (loaded.input_scale, loaded.input_zero) == (weight.input_scale, -7)
    assert (abs(loaded.bias - bias) <= 0.501 * 0.037 * scales[:, 0]).all()


@pytest.mark.parametrize("format", ["compressed-tensors", "gptq"])
def test_writer_preserves_mixed_schemes(tmp_path, format):
    weights = [
        make_random_weight(name="model.layers.1.mlp.up_proj"),
        make_random_weight(name="model.layers.2.mlp.up_proj", scattered=True),
        make_random_weight(8, None, name="model.layers.11.mlp.up_proj", zeros=True),
        make_random_weight(4, 16, name=HEAD),
    ]
    for weight, loaded in zip(weights, write_and_load(tmp_path, format, *weights), strict=True):
        np.testing.assert_array_equal(loaded.dequantize(), weight.dequantize())


@pytest.mark.parametrize(
    ("format", "weights", "reason"),
    [
        ("awq", [make_random_weight(8)], "only 4-bit"),
        ("awq", [make_random_weight(scattered=True)], "act-order"),
        ("awq", [make_random_weight(shape=(12, 64))], "12 outputs"),
        ("awq", [make_random_weight(name="a"), make_random_weight(group=16)], "one group size"),
        ("awq", [make_random_weight(scales=np.full((16, 2), 1e5, BFLOAT16))], "would change in float16"),
        ("gptq", [make_random_weight(scales=np.full((16, 2), 1e-7, BFLOAT16))], "would change in float16"),
        ("gptq", [make_random_weight(scales=np.full((16, 2), 0.1, np.float32))], "would change in float16"),
        ("gptq", [make_random_weight(group=None, shape=(16, 60))], "60 inputs"),
        ("gptq", [make_random_weight(8, None, inputs=STATIC)], "float inputs"),
        ("compressed-tensors", [make_random_weight(shape=(16, 40))], "whole groups of 32"),
        ("modelslim", [make_random_weight(8, None)], "int8 inputs"),
        ("modelslim", [make_random_weight(8, None, inputs=STATIC, zeros=True)], "zero points"),
        (
            "modelslim",
            [make_random_weight(8, None, inputs=STATIC, bias=np.full(16, 1e12, np.float32))],
            "quant_bias",
        ),
    ],
)
def test_writer_refuses_unsupported_layer(tmp_path, format, weights, reason):
    with pytest.raises(LowbitError, match=f"{format} cannot hold {MODULE}: .*{reason}"):
        write_and_load(tmp_path, format, *weights)
    assert not list(tmp_path.iterdir())


def test_check_format_support_refuses_before_writing():
    check_format_support("awq", Scheme("int", 4, 64), symmetric=False, layers=[make_ref("up", (8, 128))])
    with pytest.raises(LowbitError, match="awq cannot hold up: it has 108 outputs"):
        check_format_support("awq", Scheme("int", 4, 64), layers=[make_ref("up", (108, 128))])
    with pytest.raises(LowbitError, match="gptq cannot hold this scheme"):
        check_format_support("gptq", Scheme("fp8", 8))
    with pytest.raises(LowbitError, match=r"Unknown format 'gguf'.*awq"):
        check_format_support("gguf", Scheme("int", 4, 64))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_writer_refuses_non_finite_values(tmp_path, format, value):
    weight = make_random_weight(8, None, inputs=STATIC) if format == "modelslim" else make_random_weight()
    writer = CheckpointWriter(tmp_path, format, SOURCE, ROLES)
    with pytest.raises(LowbitError, match="NaN or infinity"):
        writer.write_shard("a", [replace(weight, scales=np.full_like(weight.scales, value))], {})
    with pytest.raises(LowbitError, match="'norm' would hold NaN"):
        writer.write_shard("a", [weight], {"norm": np.array([1, value], BFLOAT16)})
    assert not list(tmp_path.iterdir())


def test_writer_reports_full_disk_and_leaves_no_file(tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(LowbitError, match=r"model-a\.safetensors: No space left on device"):
        write_and_load(tmp_path, "awq", make_random_weight())
    assert not list(tmp_path.iterdir())


def test_resumed_writer_gives_same_bytes_and_loads_only_when_complete(tmp_path):
    first = make_random_weight(name="first", bias=np.ones(16, np.float32))
    shards = {"a": ([first], {"norm": np.ones(3, np.float16)}), "b": ([make_random_weight(8)], {})}
    uninterrupted, resumed = tmp_path / "uninterrupted", tmp_path / "re[sum]ed"
    writer = CheckpointWriter(uninterrupted, "gptq", SOURCE, ROLES)
    for key, shard in shards.items():
        writer.write_shard(key, *shard)
    writer.write_metadata("card")

    CheckpointWriter(resumed, "gptq", SOURCE, ROLES).write_shard("a", *shards["a"])
    with pytest.raises(LowbitError, match=r"config\.json"):
        Checkpoint(resumed)
    writer = CheckpointWriter(resumed, "gptq", SOURCE, ROLES)
    assert (writer.has_shard("a"), writer.has_shard("b")) == (True, False)
    writer.write_shard("b", *shards["b"])
    writer.write_metadata("card")
    assert {p.name: p.read_bytes() for p in resumed.iterdir()} == {
        p.name: p.read_bytes() for p in uninterrupted.iterdir()
    }
    assert (
        json.loads((uninterrupted / "model.safetensors.index.json").read_text())["weight_map"]["norm"]
        == "model-a.safetensors"
    )


def test_static_layers_share_group_regardless_of_zero_point(tmp_path):
    weights = [make_random_weight(8, None, name=f"layer{zero}", inputs=STATIC, input_zero=zero) for zero in (0, 3)]
    writer = CheckpointWriter(tmp_path, "compressed-tensors", SOURCE, ROLES)
    writer.write_shard("a", weights, {})
    writer.write_metadata("card")
    checkpoint = Checkpoint(tmp_path)
    (group,) = checkpoint.config.values["quantization_config"]["config_groups"].values()
    assert group["input_activations"]["symmetric"] is False
    assert {"layer0.input_zero_point", "layer3.input_zero_point"} <= set(checkpoint.entries)


@pytest.mark.parametrize(
    ("format", "name"), [("awq", HEAD), ("awq", EMBEDDING), ("gptq", EMBEDDING), ("modelslim", EMBEDDING)]
)
def test_writer_refuses_quantized_vocabulary_matrix_by_role(tmp_path, format, name):
    weight = make_random_weight(8, None, inputs=STATIC) if format == "modelslim" else make_random_weight()
    with pytest.raises(LowbitError, match=f"cannot hold {name}: .*in float"):
        write_and_load(tmp_path, format, replace(weight, name=name))


def test_writer_lists_float_layers_by_role(tmp_path):
    writer = CheckpointWriter(tmp_path, "awq", SOURCE, ROLES)
    matrices = {f"{name}.weight": np.ones((8, 8), np.float16) for name in (HEAD, EMBEDDING, "skipped")}
    writer.write_shard("a", [make_random_weight()], matrices)
    writer.write_metadata("card")
    settings = Checkpoint(tmp_path).config.values["quantization_config"]
    assert settings["modules_to_not_convert"] == ["lm_head", "embed_out", "skipped"]
