"""Written MoE checkpoints load in transformers with their experts, or come with a note that they do not."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from lowbit import quantize
from lowbit.core.quantization import round_to_nearest
from lowbit.formats.source import Checkpoint
from lowbit.quantizer import convert as convert_module
from lowbit.quantizer.convert import convert
from tests.quantizer.test_convert import rewrite_layers
from tests.support.steps import BACKENDS, logits_of, relative_error
from tests.support.tiny import edit_config, edit_tensors, tiny_prompt, write_tiny

TORCH = BACKENDS[0].values[0]
PROMPT = tiny_prompt(20)
NOTE = "does not load the experts"
QUICK = {"method": "rtn", "samples": 4, "sequence_length": 32, "no_eval": True, "threads": 1}


def compute_transformers_error(directory):
    """Return the median relative error against lowbit's weight-only logits, or infinity if loading fails."""
    options = {"dtype": torch.float32, "experts_implementation": "eager", "output_loading_info": True}
    try:
        model, report = transformers.AutoModelForCausalLM.from_pretrained(directory, **options)
    except RuntimeError:
        return np.inf
    if report["missing_keys"] or report["mismatched_keys"]:
        return np.inf
    with torch.no_grad():
        model(torch.tensor(PROMPT)[None], use_cache=False)  # the first pass decompresses the dense layers
        for module in model.modules():
            module.quantization_enabled = False  # input quantization
        actual = model(torch.tensor(PROMPT)[None], use_cache=False).logits[0].numpy()
    return np.median(relative_error(actual, logits_of(directory, TORCH, PROMPT), axis=-1))


def has_note(directory, notes):
    is_reported = any(NOTE in note for note in notes)
    assert (NOTE in (directory / "README.md").read_text()) == is_reported
    return is_reported


@pytest.mark.parametrize(
    ("family", "original_names", "options", "is_loadable"),
    [
        ("mixtral", True, {}, True),
        ("mixtral", False, {}, True),
        ("mixtral", False, {"scheme": "fp8"}, True),
        ("mixtral", False, {"ignore": "layers.0", "method": "gptq"}, True),
        ("mixtral", True, {"scheme": "w8a8", "ignore": "layers.1"}, True),
        ("qwen3_moe", True, {"ignore": "experts"}, True),
        ("qwen3_moe", False, {"scheme": "w8a8-static"}, True),
        ("deepseek_v3", True, {"scheme": "w8a8"}, True),
        ("granitemoe", True, {"ignore": "experts"}, True),
        ("granitemoe", False, {"ignore": "experts"}, True),
        ("granitemoe", True, {}, False),
        ("mixtral", True, {"scheme": "w4a16-asym"}, False),
        ("qwen3_moe", True, {"ignore": "experts.2"}, False),
        ("qwen3_moe", True, {"scheme": "w8a8", "unpacked_experts": True}, False),
    ],
)
def test_quantize_output_loads_in_transformers_or_has_note(tmp_path, family, original_names, options, is_loadable):
    source = write_tiny(tmp_path / "source", family, original_names=original_names)
    outcome = quantize(source, tmp_path / "out", **QUICK | options)
    assert (compute_transformers_error(tmp_path / "out") < 1e-4) == is_loadable
    assert has_note(tmp_path / "out", outcome.notes) != is_loadable


@pytest.mark.parametrize("family", ["granitemoe", "mixtral"])
def test_float_experts_keep_their_values_and_exclusions(tmp_path, monkeypatch, family):
    monkeypatch.setattr(convert_module, "SHARD_BYTES", 1)
    source = write_tiny(tmp_path / "source", family)
    stacked = Checkpoint(write_tiny(tmp_path / "stacked", family, original_names=False))
    quantize(source, tmp_path / "gptq", format="gptq", ignore="experts", **QUICK)
    assert not convert(tmp_path / "gptq", tmp_path / "out", "compressed-tensors").notes
    output = Checkpoint(tmp_path / "out")
    actual, expected = (
        sorted(
            checkpoint.open_tensor(name, entry.shape).load_tensor().tobytes()
            for name, entry in checkpoint.entries.items()
            if len(entry.shape) == 3
        )
        for checkpoint in (output, stacked)
    )
    assert (len(actual), actual) == (4, expected)
    assert sum("experts" in pattern for pattern in output.config.values["quantization_config"]["ignore"]) == 2 * 6 * 3


def test_routed_and_shared_experts_keep_different_schemes(tmp_path):
    def round_layer(weight):
        weight = round_to_nearest(weight, 8 if "shared_experts" in weight.name else 4, 16)
        return replace(weight, scales=weight.scales.astype(np.float32))

    source = write_tiny(tmp_path / "source", "deepseek_v2", n_shared_experts=1)
    assert compute_transformers_error(rewrite_layers(source, tmp_path / "out", round_layer)) < 1e-4


def test_convert_replaces_note_on_experts(tmp_path):
    quantize(write_tiny(tmp_path / "source", "mixtral"), tmp_path / "gptq", format="gptq", **QUICK)
    assert has_note(tmp_path / "awq", convert(tmp_path / "gptq", tmp_path / "awq", "awq").notes)
    assert not has_note(tmp_path / "out", convert(tmp_path / "awq", tmp_path / "out", "compressed-tensors").notes)
    assert compute_transformers_error(tmp_path / "out") < 1e-4


def test_convert_notes_scales_that_model_dtype_cannot_hold(tmp_path):
    source = write_tiny(tmp_path / "source", "mixtral")
    quantize(source, tmp_path / "gptq", format="gptq", **QUICK)
    edit_config(tmp_path / "gptq", dtype="bfloat16")
    [note] = convert(tmp_path / "gptq", tmp_path / "out", "compressed-tensors").notes
    assert 'pass dtype="float16"' in note
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype="float16")
    with torch.no_grad():
        actual = model(torch.tensor(PROMPT)[None]).logits[0].float().numpy()
    assert np.median(relative_error(actual, logits_of(tmp_path / "out", TORCH, PROMPT), axis=-1)) < 0.02


def test_convert_unpacks_int8_experts(tmp_path):
    source = write_tiny(tmp_path / "source", "qwen3_moe")
    assert "--unpacked-experts" in quantize(source, tmp_path / "packed", scheme="w8a8", **QUICK).notes[-1]
    convert(tmp_path / "packed", tmp_path / "out", "compressed-tensors", unpacked_experts=True)
    assert Checkpoint(tmp_path / "out").entries["model.layers.0.mlp.experts.0.up_proj.weight"].dtype == "I8"
    actual, expected = (logits_of(tmp_path / name, TORCH, PROMPT) for name in ("out", "packed"))
    np.testing.assert_array_equal(actual, expected)


def write_model_with_prediction_block(directory):
    def add_tensors(tensors):
        generator = torch.Generator().manual_seed(1)
        shapes = {"eh_proj": (64, 128), "enorm": (64,), "shared_head.head": (131, 64), "shared_head.norm": (64,)}
        return tensors | {f"model.layers.2.{n}.weight": torch.randn(s, generator=generator) for n, s in shapes.items()}

    edit_tensors(write_tiny(directory, "deepseek_v3", num_hidden_layers=3, first_k_dense_replace=2), add_tensors)
    edit_config(directory, num_hidden_layers=2, num_nextn_predict_layers=1)
    return directory


def read_prediction_tensors(directory):
    entries = Checkpoint(directory).entries
    return {
        name: (entry.shape, entry.path.read_bytes()[entry.start : entry.start + entry.nbytes])
        for name, entry in entries.items()
        if name.startswith("model.layers.2.")
    }


def test_convert_keeps_float_prediction_block(tmp_path):
    source = write_model_with_prediction_block(tmp_path / "source")
    quantize(source, tmp_path / "gptq", format="gptq", **QUICK)
    convert(tmp_path / "gptq", tmp_path / "out", "compressed-tensors")
    assert read_prediction_tensors(tmp_path / "out") == read_prediction_tensors(source)


def test_convert_keeps_quantized_prediction_block(tmp_path):
    source = write_model_with_prediction_block(tmp_path / "source")
    extra_tensors = {}

    def remove_extra_tensors(tensors):
        extra_names = [name for name in tensors if name.split(".")[3:4] in (["eh_proj"], ["enorm"], ["shared_head"])]
        extra_tensors.update({name: tensors.pop(name).clone() for name in extra_names})
        return tensors

    edit_tensors(source, remove_extra_tensors)
    edit_config(source, num_hidden_layers=3)
    quantize(source, tmp_path / "gptq", format="gptq", **QUICK)
    convert(tmp_path / "gptq", tmp_path / "ordinary", "compressed-tensors")
    convert(tmp_path / "ordinary", tmp_path / "merged", "gptq")
    [shard] = (tmp_path / "merged").glob("*.safetensors")
    shard.rename(shard.with_name("model.safetensors"))
    edit_tensors(tmp_path / "merged", lambda tensors: tensors | extra_tensors)
    edit_config(tmp_path / "merged", num_hidden_layers=2)

    convert(tmp_path / "merged", tmp_path / "out", "compressed-tensors")
    extras = {name: (tuple(tensor.shape), tensor.numpy().tobytes()) for name, tensor in extra_tensors.items()}
    actual = read_prediction_tensors(tmp_path / "out")
    assert actual == read_prediction_tensors(tmp_path / "ordinary") | extras
    assert "model.layers.2.mlp.experts.11.down_proj.weight_packed" in actual
    assert json.loads((tmp_path / "out" / "config.json").read_text())["num_nextn_predict_layers"] == 1
