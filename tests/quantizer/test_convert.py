import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from lowbit import LLM, LowbitError, cli, quantize
from lowbit.analysis.checkpoint_graphs import build_graphs
from lowbit.core.quantization import round_to_nearest
from lowbit.core.weight import WeightRole
from lowbit.formats.source import Checkpoint
from lowbit.formats.writer import FORMATS, CheckpointWriter
from lowbit.quantizer import convert as convert_module
from lowbit.quantizer.convert import convert
from tests.support.chat_model import write_chat_model
from tests.support.steps import relative_error
from tests.support.tiny import edit_tensors, tiny_prompt, write_tiny

FIXTURES = Path(__file__).parents[1] / "fixtures"
CT, AWQ, GPTQ, SLIM = FORMATS
SUPPORTED_FORMATS = {
    "deepseek_v2_ct_w4a16": {CT, AWQ, GPTQ},
    "deepseek_v2_lite_modelslim_w8a8": {CT, SLIM},
    "llama_awq_w4g128": {CT, AWQ, GPTQ},
    "llama_ct_fp8_dynamic": {CT},
    "llama_ct_w4a16_asym_actorder": {CT, GPTQ},
    "llama_ct_w8a8_static": {CT, SLIM},
    "llama_gptq_v2_w4g32": {CT, AWQ, GPTQ},
    "llama_gptq_w4g64_actorder": {CT, GPTQ},
    "llama_gptq_w8g128": {CT, GPTQ},
    "qwen2_5_vl_ct_w8a8": {CT, SLIM},
    "qwen2_5_vl_modelslim_w8a8": {CT, SLIM},
    "qwen2_awq_w4g64_tied": {CT, AWQ, GPTQ},
    "qwen3_ct_fp8_block": {CT},
}


def open_checkpoint(directory):
    """Return the checkpoint, all of its layers, and its other tensors by name."""
    checkpoint = build_graphs(Checkpoint(directory)).checkpoint
    weights = [layer.load_weight() for layer in checkpoint.opened_weights.values()]
    return checkpoint, weights, {name: tensor.load_tensor() for name, tensor in checkpoint.opened_tensors.items()}


def read_values(directory, wrap_bias=list):
    _, weights, tensors = open_checkpoint(directory)
    values = {name: tensor.tobytes() for name, tensor in tensors.items()}
    for weight in weights:
        bias = None if weight.bias is None else wrap_bias(weight.bias.tolist())
        values[weight.name] = (weight.dequantize() + 0).tobytes(), bias, weight.input_scale, weight.input_zero
    return values


def read_stored_tensors(directory):
    entries = Checkpoint(directory).entries
    files = {path: path.read_bytes() for path in {entry.path for entry in entries.values()}}
    return {name: (e.dtype, e.shape, files[e.path][e.start : e.start + e.nbytes]) for name, e in entries.items()}


def list_differences(a, b):
    return sorted(name for name in a.keys() | b.keys() if a.get(name) != b.get(name))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("fixture", SUPPORTED_FORMATS)
def test_convert_round_trips_or_refuses_fixture(tmp_path, fixture, format):
    source, converted, restored = FIXTURES / fixture, tmp_path / "converted", tmp_path / "restored"
    if format not in SUPPORTED_FORMATS[fixture]:
        with pytest.raises(LowbitError, match=f"{format} cannot hold .*layers"):
            convert(source, converted, format)
        assert not converted.exists()
        return
    source_format = convert(source, converted, format).source_format
    assert Checkpoint(converted).format == format
    if source_format == format:
        assert not list_differences(read_stored_tensors(converted), read_stored_tensors(source))
        assert not (converted / "expected.safetensors").exists()
    else:
        convert(converted, restored, source_format)
        assert not list_differences(read_values(converted), read_values(source))
        # msModelSlim's bias is a multiple of `deq_scale`, which is restored as a product of two rounded scales.
        wrap_bias = (lambda bias: pytest.approx(bias, rel=3e-7)) if source_format == SLIM else list
        assert not list_differences(read_values(restored), read_values(source, wrap_bias))


@pytest.mark.parametrize(
    ("fixture", "intermediate_format"),
    [
        ("qwen2_awq_w4g64_tied", CT),
        ("llama_gptq_w8g128", CT),
        ("deepseek_v2_lite_modelslim_w8a8", CT),
        ("qwen2_5_vl_ct_w8a8", SLIM),
    ],
)
def test_convert_reproduces_tensors_of_original_tools(tmp_path, fixture, intermediate_format):
    source = FIXTURES / fixture
    convert(
        tmp_path / "converted",
        tmp_path / "restored",
        convert(source, tmp_path / "converted", intermediate_format).source_format,
    )
    actual, expected = read_stored_tensors(tmp_path / "restored"), read_stored_tensors(source)
    assert actual.keys() == expected.keys()
    for name in list_differences(actual, expected):
        module, _, suffix = name.rpartition(".")
        if suffix == "deq_scale":  # the bits of a float32, from a product of the scales
            assert abs(np.frombuffer(actual[name][2], "i8") - np.frombuffer(expected[name][2], "i8")).max() == 1
        else:  # a static msModelSlim layer does not compute with these
            assert (suffix, f"{module}.deq_scale" in actual) in (("weight_scale", True), ("weight_offset", True))


def compute_transformers_logits(directory, tokens, kind=transformers.AutoModelForCausalLM):
    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    model, report = kind.from_pretrained(directory, **options)
    assert not any(report.values()), report
    with torch.no_grad():
        return model(torch.tensor(tokens)[None], use_cache=False).logits[0].numpy()


def compute_lowbit_logits(directory, tokens, dtype="float32", backend=None):
    with LLM(directory, dtype=dtype, backend=backend, threads=1, max_model_len=128) as llm:
        return llm.logits({"prompt_token_ids": tokens.tolist()})


def rewrite_layers(source, output_directory, change):
    """Write compressed-tensors, with each projection passed intermediate_format `change`."""
    checkpoint, weights, tensors = open_checkpoint(source)
    roles = checkpoint.roles
    float_roles = (WeightRole.HEAD, WeightRole.EMBEDDING, WeightRole.ROUTER, WeightRole.VISION_EMBEDDING)
    writer = CheckpointWriter(output_directory, CT, checkpoint, roles)
    writer.write_shard("all", (w if roles[w.name] in float_roles else change(w) for w in weights), tensors)
    writer.write_metadata("")
    return output_directory


def quantize_layer(weight):
    weight = round_to_nearest(weight, 8 if "o_proj" in weight.name else 4, 16)
    return replace(weight, scales=weight.scales.astype(np.float32))


@pytest.mark.parametrize(
    ("family", "original_names"),
    [("qwen2", True), ("mixtral", True), ("qwen3_moe", False), ("deepseek_v2", True)],
)
def test_written_checkpoint_matches_transformers(tmp_path, family, original_names):
    out = rewrite_layers(
        write_tiny(tmp_path / "in", family, original_names=original_names), tmp_path / "out", quantize_layer
    )
    assert all(len(entry.shape) < 3 for entry in Checkpoint(out).entries.values())
    assert (
        relative_error(compute_lowbit_logits(out, tiny_prompt()), compute_transformers_logits(out, tiny_prompt()))
        < 1e-4
    )


def test_granite_experts_use_llm_compressor_names(tmp_path):
    source = write_tiny(tmp_path / "in", "granitemoe", intermediate_size=64)
    out = rewrite_layers(source, tmp_path / "out", lambda weight: round_to_nearest(weight, 4, 64))
    assert "model.layers.1.block_sparse_moe.experts.5.up_proj.weight_packed" in Checkpoint(out).entries
    with LLM(source, quantization="w4a16", dtype="float32", threads=1, max_model_len=128) as llm:
        expected = llm.logits({"prompt_token_ids": tiny_prompt().tolist()})
    np.testing.assert_array_equal(compute_lowbit_logits(out, tiny_prompt()), expected)


def test_converted_model_matches_transformers_with_zero_points(tmp_path):
    convert(FIXTURES / "qwen2_awq_w4g64_tied", tmp_path, CT)
    assert (
        relative_error(
            compute_lowbit_logits(tmp_path, tiny_prompt()), compute_transformers_logits(tmp_path, tiny_prompt())
        )
        < 1e-4
    )


@pytest.mark.parametrize("fixture", ["llama_ct_w8a8_static", "qwen3_ct_fp8_block"])
def test_rewritten_checkpoint_preserves_input_quantization_in_transformers(tmp_path, fixture):
    out = rewrite_layers(FIXTURES / fixture, tmp_path, lambda weight: weight)
    actual, expected = (
        compute_transformers_logits(directory, tiny_prompt(20)) for directory in (out, FIXTURES / fixture)
    )
    assert relative_error(actual, expected) < 1e-5


def test_transformers_excludes_float_tower_under_renamed_modules(tmp_path):
    def change(weight):
        return weight if weight.name.startswith("visual") or "layers.1.mlp" in weight.name else quantize_layer(weight)

    out = rewrite_layers(FIXTURES / "qwen2_5_vl_float", tmp_path, change)
    expected = compute_transformers_logits(out, tiny_prompt(20), transformers.AutoModelForImageTextToText)
    assert relative_error(compute_lowbit_logits(out, tiny_prompt(20), backend="torch"), expected) < 1e-4


def test_convert_command_writes_complete_sharded_directory(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(cli, "set_up_streams", lambda: None)
    monkeypatch.setattr(convert_module, "SHARD_BYTES", 600_000)
    source, out = write_chat_model(tmp_path / "a model"), tmp_path / "new" / "out"
    out.mkdir(parents=True)
    (out / ".DS_Store").touch()
    assert cli.main(["convert", str(source), str(out), "--format", "gptq", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["quantized_layers"] == 21
    assert len(list(out.glob("*.safetensors"))) > 1
    assert (out / "tokenizer.json").read_bytes() == (source / "tokenizer.json").read_bytes()
    np.testing.assert_array_equal(
        compute_lowbit_logits(out, tiny_prompt(), "auto"), compute_lowbit_logits(source, tiny_prompt(), "auto")
    )


def test_convert_refuses_invalid_source_or_output_without_writing(tmp_path):
    source = write_chat_model(tmp_path / "model")
    before = sorted(tmp_path.rglob("*"))
    for model, out, format, message in [
        (source, source, GPTQ, "is the model itself"),
        (source, tmp_path, GPTQ, "contains the model"),
        (source, source / "config.json", GPTQ, "Cannot write"),
        (source, source / "config.json" / "out", GPTQ, "Cannot write"),
        (source, tmp_path / "out", "gguf", "Unknown format"),
        (FIXTURES / "qwen2_5_vl_float", tmp_path / "out", GPTQ, "lowbit quantize"),
    ]:
        with pytest.raises(LowbitError, match=message):
            convert(model, out, format)
    assert sorted(tmp_path.rglob("*")) == before


def test_convert_refuses_rms_norm_with_bias(tmp_path):
    source = write_chat_model(tmp_path / "model")
    bias = "model.layers.0.input_layernorm.bias"
    edit_tensors(source, lambda tensors: tensors | {bias: tensors["model.norm.weight"]})
    with pytest.raises(LowbitError, match=f"cannot hold {bias}"):
        convert(source, tmp_path / "out", CT)


def test_quantize_and_convert_copy_vision_encoder_that_lowbit_skips(tmp_path):
    tower = {"vision_tower.encoder.layers.0.mlp.fc1.weight": torch.randn(16, 8, generator=torch.manual_seed(0))}
    source = write_tiny(tmp_path / "source", "gemma3_text")
    edit_tensors(source, lambda tensors: tensors | tower)
    quantize(source, tmp_path / "gptq", format="gptq", method="rtn", no_eval=True, threads=1)
    convert(tmp_path / "gptq", tmp_path / "out", CT)
    [name] = tower
    assert read_stored_tensors(tmp_path / "out")[name] == read_stored_tensors(source)[name]
    assert not list_differences(read_values(tmp_path / "out"), read_values(tmp_path / "gptq"))
