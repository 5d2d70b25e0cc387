"""Each format decodes to the values that its writer encoded."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file

from lowbit.core.arrays import FLOAT8, pack_fields
from lowbit.core.scheme import ActivationQuantization, Scheme
from lowbit.core.weight import WeightRole
from lowbit.formats.layouts.packing import pack_signed, transpose_awq, widen_codes
from lowbit.formats.source import Checkpoint
from tests.formats.layers import MODULE, SingleLayerCheckpoint, load_weight, make_random_matrix
from tests.support import writers
from tests.support.writers import WRITERS, save_tensors, write_checkpoint, write_json

FIXTURES = Path(__file__).parents[1] / "fixtures"
QUANTIZED_FIXTURES = sorted(path.name for path in FIXTURES.iterdir() if path.is_dir() and "_float" not in path.name)


def quantize_inputs(x, weight):
    activations = weight.scheme.activations
    if activations is None:
        return x
    groups = x.reshape(len(x), -1, activations.group_size or x.shape[1])
    scale = (
        np.float32(weight.input_scale)
        if activations.static
        else abs(groups).max(axis=2, keepdims=True) / activations.peak
    )
    if activations.kind == "fp8":
        steps = (groups / scale).clip(-448, 448).astype(FLOAT8).astype(np.float32)
    else:
        steps = np.rint(groups / scale + weight.input_zero).clip(-128, 127) - weight.input_zero
    return (steps * scale).reshape(x.shape)


@pytest.mark.parametrize("fixture", QUANTIZED_FIXTURES)
def test_fixture_layers_reproduce_probe_outputs(fixture):
    checkpoint, expected = Checkpoint(FIXTURES / fixture), load_file(FIXTURES / fixture / "expected.safetensors")
    modules = [name.removeprefix("probe.").removesuffix(".input") for name in expected if name.endswith(".input")]
    assert modules
    for module in modules:
        x, y = expected[f"probe.{module}.input"].astype(np.float32), expected[f"probe.{module}.output"]
        weight = load_weight(checkpoint, module, (y.shape[1], x.shape[1]), bias=checkpoint.has_tensor(f"{module}.bias"))
        actual = quantize_inputs(x, weight) @ weight.dequantize().T + (0 if weight.bias is None else weight.bias)
        assert np.linalg.norm(actual - y) < 1e-5 * np.linalg.norm(y)
    assert checkpoint.weight_only == ("logits_weight_only" not in expected)


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize(("shape", "bias"), [((160, 256), False), ((40, 75), True), ((8, 5), False)])
def test_reader_decodes_scheme_exactly(tmp_path, name, shape, bias):
    SingleLayerCheckpoint(tmp_path, name, shape, bias=bias).assert_exact()


@pytest.mark.parametrize("name", ["bf16", "awq", "gptq-w3", "gptq-act-order", "ct-w4a8", "ct-w8a8", "fp8-block"])
def test_reader_decodes_large_layer_exactly(tmp_path, name):
    SingleLayerCheckpoint(tmp_path, name, (600, 1056)).assert_exact()


@pytest.mark.parametrize(
    ("name", "scheme", "has_zeros"),
    [
        ("awq", Scheme("int", 4, 32), True),
        ("gptq", Scheme("int", 4, 32), False),
        ("gptq-w3", Scheme("int", 4, 32), True),
        ("gptq-channel", Scheme("int", 4), False),
        ("ct-w4a8", Scheme("int", 4, 32, ActivationQuantization("int", peak=127.5)), False),
        ("ct-fp8-weights", Scheme("fp8", 8), False),
        ("fp8", Scheme("fp8", 8, None, ActivationQuantization("fp8", peak=448)), False),
        ("fp8-static", Scheme("fp8", 8, None, ActivationQuantization("fp8", static=True, peak=448)), False),
        ("fp8-block", Scheme("fp8", 8, 128, ActivationQuantization("fp8", group_size=128, peak=448)), False),
        ("modelslim-dynamic", Scheme("int", 8, None, ActivationQuantization("int", peak=127)), False),
    ],
)
def test_reader_reports_scheme(tmp_path, name, scheme, has_zeros):
    weight = SingleLayerCheckpoint(tmp_path, name).save_and_load()
    assert (weight.scheme, weight.zeros is not None, weight.group_index) == (scheme, has_zeros, None)


@pytest.mark.parametrize(
    ("name", "scale", "zero"),
    [("fp8-static", 8 / 448, 0), ("ct-w8a8-static-asymmetric", 8 / 127, -7), ("modelslim-static-old", 1 / 16, 5)],
)
def test_reader_loads_static_input_scale(tmp_path, name, scale, zero):
    weight = SingleLayerCheckpoint(tmp_path, name).save_and_load()
    assert (weight.input_scale, weight.input_zero) == (pytest.approx(scale, rel=2**-8), zero)


@settings(max_examples=40)
@given(st.integers(1, 5), st.integers(1, 70), st.sampled_from([2, 3, 4, 8]), st.integers(0, 99))
def test_repacking_preserves_codes(num_words, columns, bits, seed):
    codes = np.random.default_rng(seed).integers(0, 2**bits, (8 * num_words, columns), np.uint8)
    expected = pack_fields(codes, max(bits, 4))
    np.testing.assert_array_equal(widen_codes(writers.pack_bits(codes, bits).view(np.uint32), bits, columns), expected)
    np.testing.assert_array_equal(pack_signed((codes.astype(int) - 2 ** (bits - 1)).astype(np.int8), bits), expected)
    if bits == 4:
        words = np.zeros((columns, num_words), np.uint32)
        for output, row in enumerate(codes):
            words[:, output // 8] |= row.astype(np.uint32) << 4 * (0, 4, 1, 5, 2, 6, 3, 7)[output % 8]
        np.testing.assert_array_equal(transpose_awq(words), expected)


@pytest.mark.parametrize(
    "name", [name for name in WRITERS if name.startswith("ct-") and "act-order" not in name]
)  # the library no longer reads act-order, for which there is a fixture
def test_reader_matches_compressed_tensors_library(tmp_path, name):
    import torch
    from compressed_tensors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme
    from safetensors.torch import load_file as load_torch

    layer = SingleLayerCheckpoint(tmp_path, name, (64, 128))
    weight = layer.save_and_load()
    state = {key.rpartition(".")[2]: value for key, value in load_torch(tmp_path / "model.safetensors").items()}
    state["weight_scale"] = state["weight_scale"].to(torch.float32)
    scheme = QuantizationScheme(**layer.settings["config_groups"]["group_0"])
    expected = BaseCompressor.get_value_from_registry(layer.settings["format"]).decompress(state, scheme)["weight"]
    np.testing.assert_array_equal(weight.dequantize(), expected.numpy())


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_gptq_v1_decodes_zero_point_of_zero(tmp_path, bits):
    values = make_random_matrix(64, 64)
    values[::3] = abs(values[::3])
    weight = SingleLayerCheckpoint(
        tmp_path, writers.make_gptq_writer(bits, symmetric=False), values=values
    ).assert_exact()
    assert not weight.zeros[::3].any()


def test_gptq_loads_without_g_idx_and_with_zero_bias(tmp_path):
    layer = SingleLayerCheckpoint(tmp_path, "gptq")
    del layer.tensors["g_idx"]
    layer.tensors["bias"] = np.zeros(48, np.float16)
    layer.assert_exact()


def test_gptq_reads_separate_settings_file(tmp_path):
    layer = SingleLayerCheckpoint(tmp_path, "gptq-v2")
    del layer.settings["quant_method"]
    layer.settings["format"] = layer.settings.pop("checkpoint_format")
    layer.files = {"config.json": {}, "quantize_config.json": layer.settings}
    layer.assert_exact()
    layer.files["config.json"] = {"quantization_config": {"quant_method": "gptq", "bits": 4}}
    layer.assert_exact()


def test_awq_reads_separate_settings_file(tmp_path):
    layer = SingleLayerCheckpoint(tmp_path, "awq")
    layer.files = {"config.json": {}, "quant_config.json": {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}}
    layer.assert_exact()


def test_gptq_dynamic_uses_first_prefix_match(tmp_path):
    layer = SingleLayerCheckpoint(tmp_path, writers.make_gptq_writer(8, 64, symmetric=False))
    rules = {"up_proj": {"bits": 2}, "-:.*down": {}, r"+:.*\.0\.": {"bits": 8, "group_size": 64, "sym": False}}
    layer.settings |= WRITERS["gptq"].settings | {"dynamic": rules | {".*": {"bits": 3}}}
    layer.assert_exact()


@pytest.mark.parametrize("name", ["gptq", "awq", "ct-w4a16", "ct-w8a8", "fp8", "modelslim-static"])
def test_tensors_determine_quantized_layers(tmp_path, name):
    tensors = {f"{module}.weight": make_random_matrix(16, 64) for module in ("lm_head", MODULE)}
    expected = write_checkpoint(tmp_path, {}, tensors, WRITERS[name], quantize="lm_head".__eq__)
    checkpoint = Checkpoint(tmp_path)
    head, other = (load_weight(checkpoint, module, (16, 64)) for module in ("lm_head", MODULE))
    assert head.scheme.kind != "float" == other.scheme.kind
    np.testing.assert_array_equal(head.dequantize(), expected["lm_head.weight"])
    checkpoint.check_unused_tensors()


@pytest.mark.parametrize(
    ("target_with_precedence", "other_target"),
    [
        (MODULE, "re:.*"),
        ("re:.*up_proj$", "Linear"),
        ("re:.*mlp", "re:model"),
        ("Linear", "re:mlp"),
        ("Linear", "model.layers.0.mlp"),
    ],
)
def test_compressed_tensors_follows_target_precedence(tmp_path, target_with_precedence, other_target):
    layer = SingleLayerCheckpoint(tmp_path, "ct-w4a16")
    other = WRITERS["ct-fp8"].settings["config_groups"]["group_0"] | {"targets": [other_target]}
    expected_group = layer.settings["config_groups"]["group_0"] | {
        "targets": [target_with_precedence],
        "format": "pack-quantized",
    }
    for groups in ({"a": other, "b": expected_group}, {"a": expected_group, "b": other}):
        layer.settings |= {"format": "mixed-precision", "config_groups": groups}
        layer.assert_exact()
    assert not Checkpoint(tmp_path).weight_only


@pytest.mark.parametrize("target", ["re:.*mlp.experts.*proj", "model.layers.0.mlp.experts.0.up_proj"])
@pytest.mark.parametrize(("router", "matched"), [("gate", True), ("router.layer", False)], ids=["mixtral", "granite"])
def test_compressed_tensors_matches_in_memory_expert_names(tmp_path, target, router, matched):
    moe, writer = "model.layers.0.block_sparse_moe", WRITERS["ct-fp8"]
    group = writer.settings["config_groups"]["group_0"]
    groups = {"rest": group, "experts": group | {"targets": [target], "input_activations": None}}
    tensors = {f"{moe}.{name}.weight": make_random_matrix(8, 64) for name in (router, "experts.0.up_proj")}
    write_checkpoint(tmp_path, {}, tensors, writers.Writer(writer.encode, writer.settings | {"config_groups": groups}))
    scheme = load_weight(Checkpoint(tmp_path), f"{moe}.experts.0.up_proj", (8, 64), WeightRole.EXPERT).scheme
    assert (scheme.activations is None) == matched


def test_compressed_tensors_reads_legacy_keys(tmp_path):
    layer = SingleLayerCheckpoint(tmp_path, "ct-w4a16")
    del layer.settings["config_groups"]["group_0"]["weights"]["strategy"]
    layer.settings |= {"quant_method": "sparseml", "sparsity_config": {"format": "dense"}}
    layer.files = {"config.json": {"compression_config": layer.settings}}
    layer.tensors |= {"weight_zero_point": np.zeros((48, 4), np.int8), "weight_g_idx": np.full(128, -1, np.int32)}
    layer.assert_exact()


def test_compressed_tensors_reads_legacy_unpacked_zero_points(tmp_path):
    layer = SingleLayerCheckpoint(tmp_path, writers.make_compressed_tensors_writer(symmetric=False))
    unpacked = SingleLayerCheckpoint(tmp_path, writers.make_compressed_tensors_writer(symmetric=False, packed=False))
    layer.tensors["weight_zero_point"] = unpacked.tensors["weight_zero_point"]
    layer.assert_exact()


def test_compressed_tensors_matches_embedding_class_by_role(tmp_path):
    writer = WRITERS["ct-w4a16"]
    groups = WRITERS["ct-w8a8"].settings["config_groups"] | {
        "table": writer.settings["config_groups"]["group_0"] | {"targets": ["Embedding"]}
    }
    writer = writers.Writer(writer.encode, writer.settings | {"config_groups": groups})
    expected = write_checkpoint(tmp_path, {}, {"model.embed_tokens.weight": make_random_matrix(8, 64)}, writer, bool)
    table = load_weight(Checkpoint(tmp_path), "model.embed_tokens", (8, 64), WeightRole.EMBEDDING)
    np.testing.assert_array_equal(table.dequantize(), expected["model.embed_tokens.weight"])


def test_modelslim_finds_description_in_legacy_locations(tmp_path):
    layer = SingleLayerCheckpoint(tmp_path / "named", "modelslim-static-old", bias=True)
    layer.files = {"config.json": {}, "quant_model_description_w8a8.json": layer.settings}
    layer.assert_exact()
    layer.directory = tmp_path / "pasted"
    layer.files = {"config.json": {"quantization_config": layer.settings | {"model_quant_type": "W8A8"}}}
    layer.assert_exact()


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("is_parameter", [False, True])
@pytest.mark.parametrize("name", ["bf16", "fp8-block", "fp8-static", "ct-fp8", "ct-w4a16-act-order", "gptq", "awq"])
def test_open_stacked_decodes_each_expert(tmp_path, name, is_parameter, count):
    writer, rng = WRITERS[name], np.random.default_rng(0)
    experts = [writer.encode(make_random_matrix(136, 160, seed=seed), None, rng) for seed in range(count)]
    layer_tensors = {suffix: np.stack([expert.tensors[suffix] for expert in experts]) for suffix in experts[0].tensors}
    if "weight_shape" in layer_tensors:
        layer_tensors["weight_shape"] = np.array([count, 136, 160])
    tensors = {f"experts.down_proj.{suffix}": array for suffix, array in layer_tensors.items()}
    if is_parameter and "weight" in layer_tensors:
        tensors = {key.replace(".weight", "").replace(".input", "_activation"): a for key, a in tensors.items()}
    save_tensors(tmp_path / "model.safetensors", tensors)
    write_json(tmp_path / "config.json", {"quantization_config": writer.settings})
    checkpoint = Checkpoint(tmp_path)
    refs = checkpoint.open_stacked("experts.down_proj", count, (136, 160), WeightRole.EXPERT)
    for ref, expert in zip(refs, experts, strict=True):
        np.testing.assert_array_equal(ref.load_weight().dequantize(), expert.weight)
        np.testing.assert_array_equal(ref.slice_weight(range(67, 136)).load_weight().dequantize(), expert.weight[67:])
    checkpoint.check_unused_tensors()


def test_config_loads_with_byte_order_mark(tmp_path):
    layer = SingleLayerCheckpoint(tmp_path / "a model [1]", "awq").save_files()
    text = json.dumps(layer.files["config.json"], indent=1).replace("\n", "\r\n")
    (layer.directory / "config.json").write_bytes(text.encode("utf-8-sig"))
    np.testing.assert_array_equal(layer.load_weight().dequantize(), layer.expected.weight)
