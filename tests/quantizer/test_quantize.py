import base64
import contextlib
import io
import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file
from tokenizers import Tokenizer, models

from lowbit import LLM, LowbitError, quantize
from lowbit.analysis.checkpoint_graphs import build_graphs
from lowbit.analysis.dataset import Sample
from lowbit.cli import main
from lowbit.core.batch import InputRows
from lowbit.formats.source import Checkpoint
from lowbit.graph.backend import Precision
from lowbit.graph.ops import Input
from lowbit.quantizer import costs, pipeline
from lowbit.quantizer.algorithms import solver
from lowbit.quantizer.blocks import slice_layer
from lowbit.quantizer.calibration import interpreter
from lowbit.quantizer.calibration import runner as calibration
from lowbit.quantizer.calibration.samples import add_synthetic_images, read_samples
from lowbit.quantizer.options import Options
from lowbit.quantizer.plan import make_plan
from tests.support.chat_model import CORPUS, write_tokenizer
from tests.support.steps import (
    BACKENDS,
    LoadedGraph,
    logits_of,
    make_prompt_batch,
    relative_error,
    running,
)
from tests.support.tiny import FAMILIES, edit_config, edit_tensors, tiny_prompt, transformers_logits, write_tiny

FIXTURES = Path(__file__).parents[1] / "fixtures"
VISION = FIXTURES / "qwen2_5_vl_float"
TORCH = BACKENDS[0].values[0]
QUICK_SETTINGS = {"samples": 16, "sequence_length": 64, "threads": 1, "no_eval": True}
PROMPT = tiny_prompt()


def add_tokenizer(directory, *arguments, **settings):
    config = (directory / "config.json").read_text()
    write_tokenizer(directory, *arguments, **settings)
    (directory / "config.json").write_text(config)
    return directory


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return add_tokenizer(write_tiny(tmp_path_factory.mktemp("qwen"), "qwen2", vocab_size=512))


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "text.txt"
    path.write_text(" ".join(np.random.default_rng(0).choice(CORPUS.split(), 3000)), "utf-8")
    return path


def compute_error(original, quantized):
    return relative_error(logits_of(quantized, TORCH, PROMPT, reference=False), logits_of(original, TORCH, PROMPT))


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def read_tensors(directory):
    return {name: values for path in directory.glob("*.safetensors") for name, values in load_file(path).items()}


def run_calibration(directory, samples, **settings):
    """Return the original and the quantized stream after each block."""
    plan = make_plan("model", directory, Options(device="cpu", threads=1, **settings))
    runner = calibration.CalibrationRunner(plan, samples)
    return {block.key: runner.quantize_block(block) and runner.export_streams() for block in plan.blocks}


def apply_head(directory, hidden_states):
    graph = build_graphs(Checkpoint(directory)).decoder
    head = slice_layer(graph, len(graph.layer_names))
    [name] = (op.name for op in head.ops if isinstance(op, Input))
    rows = np.arange(len(hidden_states), dtype=np.int32)
    batch = replace(make_prompt_batch(rows), inputs={name: InputRows(rows, hidden_states)})
    with contextlib.closing(TORCH(Precision(True))) as backend:
        return LoadedGraph(head, backend)(batch)


@pytest.mark.parametrize(
    ("family", "scheme"),
    [*((family, "w4a16") for family in FAMILIES), *((family, "w8a8") for family in ("deepseek_v2", "gemma3_text"))],
)
def test_calibration_streams_match_original_and_written_model(tmp_path, monkeypatch, family, scheme):
    """This covers each operation of the interpreter, and every folded scale."""
    monkeypatch.setattr(calibration, "choose_compute_dtype", lambda device: torch.float32)
    samples = [Sample(tiny_prompt(seed=seed)) for seed in range(4)]
    monkeypatch.setattr(pipeline, "_generate_samples", lambda *_: samples)
    directory = write_tiny(tmp_path / "in", family)
    quantize(directory, tmp_path / "out", scheme=scheme, **QUICK_SETTINGS)
    original, quantized = (
        apply_head(directory, x[:70]) for x in run_calibration(directory, samples, scheme=scheme)["block-001"]
    )
    assert relative_error(original, transformers_logits(directory, PROMPT)) < 1e-4
    served = logits_of(tmp_path / "out", TORCH, PROMPT, reference=scheme == "w4a16")
    assert np.median(relative_error(served, quantized, axis=-1)) < (1e-4 if scheme == "w4a16" else 0.08)


@pytest.mark.parametrize("family", ["gemma3_text", "lfm2", "smollm3", "olmo2"])
def test_calibration_in_bfloat16_beats_rtn(tmp_path, monkeypatch, family):
    monkeypatch.setattr(calibration, "choose_compute_dtype", lambda device: torch.bfloat16)
    samples = [Sample(tiny_prompt(seed=seed)) for seed in range(1, 17)]
    monkeypatch.setattr(pipeline, "_generate_samples", lambda *_: samples)
    directory = write_tiny(tmp_path / "in", family, dtype=torch.bfloat16)
    for method in ("rtn", "auto"):
        quantize(directory, tmp_path / method, method=method, **QUICK_SETTINGS)
    assert compute_error(directory, tmp_path / "auto") < compute_error(directory, tmp_path / "rtn")


def test_calibrated_methods_reduce_error(model, tmp_path):
    kl = {}
    for method in ("rtn", "awq", "gptq", "auto"):
        quantize(model, tmp_path / method, method=method, **QUICK_SETTINGS | {"samples": 64})
        kl[method] = compute_error(model, tmp_path / method)
    assert kl["auto"] < min(kl["gptq"], kl["awq"])
    assert max(kl["gptq"], kl["awq"]) < kl["rtn"]


@pytest.mark.parametrize(
    ("scheme", "method", "bound"),
    [
        ("w4a16", "auto", 0.4),
        ("w4a16-asym", "gptq", 0.4),
        ("w4a16-asym", "rtn", 0.4),
        ("w8a16", "awq", 0.04),
        ("w8a8", "auto", 0.08),
        ("w8a8-static", "rtn", 0.15),
        ("fp8", "auto", 0.25),
        ("fp8", "rtn", 0.25),
    ],
)
def test_transformers_loads_each_scheme(model, tmp_path, scheme, method, bound):
    quantize(model, tmp_path, scheme=scheme, method=method, **QUICK_SETTINGS)
    assert compute_error(model, tmp_path) < bound
    other = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    with torch.no_grad():
        expected = other(torch.tensor(PROMPT)[None]).logits[0].numpy()
    # Where inputs are rounded, a last bit can flip a code, so only the first token is sure to agree closely.
    rows = slice(None) if "a16" in scheme else slice(1)
    actual = logits_of(tmp_path, TORCH, PROMPT, reference="a16" in scheme)
    assert relative_error(actual[rows], expected[rows]) < (1e-4 if "a16" in scheme else bound / 2)


@pytest.mark.parametrize(
    ("format", "scheme"),
    [("awq", "w4a16-asym"), ("gptq", "w4a16"), ("modelslim", "w8a8"), ("modelslim", "w8a8-static")],
)
def test_other_formats_match_default_accuracy_and_generate(model, tmp_path, format, scheme):
    for name in (format, "compressed-tensors"):
        quantize(model, tmp_path / name, scheme=scheme, format=name, **QUICK_SETTINGS)
    assert Checkpoint(tmp_path / format).format == format
    assert compute_error(model, tmp_path / format) < 1.2 * compute_error(model, tmp_path / "compressed-tensors")
    with LLM(tmp_path / format, threads=1) as llm:
        assert len(llm.generate("hello", use_tqdm=False)[0].outputs[0].token_ids) > 0


@pytest.mark.parametrize("family", ["llama", "deepseek_v2"])
def test_smoothing_reduces_error_with_activation_outliers(tmp_path, family):
    def add_outlier(name, values):
        if name.endswith(("input_layernorm.weight", "post_attention_layernorm.weight")):
            values[5] *= 64
        elif values.shape[-1] == 64 and values.ndim == 2 and ".layers." in name and "o_proj" not in name:
            values[:, 5] /= 64
        return values

    directory = write_tiny(tmp_path / "in", family)
    edit_tensors(directory, lambda stored: {name: add_outlier(name, values) for name, values in stored.items()})
    for method in ("rtn", "gptq"):
        quantize(directory, tmp_path / method, scheme="w8a8", method=method, **QUICK_SETTINGS)
    assert compute_error(directory, tmp_path / "gptq") < compute_error(directory, tmp_path / "rtn") / 3


@pytest.mark.parametrize("method", ["rtn", "auto"])
@pytest.mark.parametrize("family", ["granitemoe", "deepseek_v3"])
def test_routers_and_ignored_layers_keep_their_values(tmp_path, family, method):
    directory = write_tiny(tmp_path / "in", family, dtype=torch.bfloat16)
    outcome = quantize(
        directory, tmp_path / "out", method=method, ignore=["lm_head", "re:.*0.self_attn.o_"], **QUICK_SETTINGS
    )
    before, after = read_tensors(directory), read_tensors(tmp_path / "out")
    float_names = [name for name, values in after.items() if name.endswith(".weight") and values.ndim == 2]
    assert len(float_names) == {"granitemoe": 5, "deepseek_v3": 4}[family]
    assert all(torch.equal(after[name], before[name]) for name in float_names)
    assert outcome.quantized_layers == sum(name.endswith("weight_packed") for name in after)


def test_expert_without_routed_tokens_is_calibrated(tmp_path, monkeypatch):
    def disable_expert(stored):
        stored["model.layers.1.mlp.gate.e_score_correction_bias"][3] = -100
        return stored

    directory, token_counts, solve = write_tiny(tmp_path / "in", "deepseek_v3"), {}, solver.Solver.quantize_layers

    def record_token_count(self, refs, x, context):
        token_counts[refs[0].name] = len(x.quantized)
        return solve(self, refs, x, context)

    edit_tensors(directory, disable_expert)
    monkeypatch.setattr(solver.Solver, "quantize_layers", record_token_count)
    assert quantize(directory, tmp_path / "out", **QUICK_SETTINGS).notes == []
    assert token_counts["model.layers.1.mlp.experts.3.down_proj"] == interpreter.MIN_EXPERT_TOKENS


def test_zero_hessian_falls_back_to_rtn_with_note(tmp_path):
    directory, name = write_tiny(tmp_path / "in"), "model.layers.1.mlp.up_proj.weight"
    edit_tensors(directory, lambda stored: stored | {"model.layers.1.mlp.gate_proj.weight": 0 * stored[name]})
    outcome = quantize(directory, tmp_path / "out", method="gptq", **QUICK_SETTINGS)
    assert outcome.notes == [
        "The Hessian of model.layers.1.mlp.down_proj would not factor, so its layers were rounded to nearest."
    ]
    assert outcome.notes[0] in (tmp_path / "out" / "README.md").read_text()
    assert compute_error(directory, tmp_path / "out") < 0.4


@pytest.mark.parametrize("method", ["rtn", "auto"])
def test_quantize_resumes_to_same_bytes_after_interrupt_at_each_file(model, tmp_path, monkeypatch, method):
    monkeypatch.setattr(pipeline, "SAVE_INTERVAL_SECONDS", 0)
    path_replace, left = Path.replace, [0]

    def interrupt_replace(partial, path):
        left[0] -= 1
        if left[0] == 0:
            shutil.copytree(path.parent, tmp_path / "killed")  # as a kill leaves it, with no clean-up
            raise KeyboardInterrupt
        return path_replace(partial, path)

    monkeypatch.setattr(Path, "replace", interrupt_replace)
    expected = quantize(model, tmp_path / "expected", method=method, **QUICK_SETTINGS)
    for count in range(1, 1 - left[0]):
        left[0] = count
        with pytest.raises(KeyboardInterrupt):
            quantize(model, tmp_path / str(count), method=method, **QUICK_SETTINGS)
        with pytest.raises(LowbitError, match="half-written" if count > 1 else "no .safetensors"):
            Checkpoint(tmp_path / "killed")
        assert (
            quantize(model, tmp_path / "killed", method=method, **QUICK_SETTINGS).block_errors == expected.block_errors
        )
        assert read_files(tmp_path / "killed") == read_files(tmp_path / "expected")
        shutil.rmtree(tmp_path / "killed")
    assert count >= 9
    quantize(model, tmp_path / "expected", method=method, **QUICK_SETTINGS)
    with pytest.raises(LowbitError, match="differs in its group_size"):
        quantize(model, tmp_path / "expected", method=method, group_size=16, **QUICK_SETTINGS)


def test_quantize_recreates_missing_shard(model, text, tmp_path):
    quantize(model, tmp_path, calibration=text, **QUICK_SETTINGS)
    expected = read_files(tmp_path)
    for name in ("config.json", "model-block-000.safetensors"):
        (tmp_path / name).unlink()
    quantize(model, tmp_path, calibration=text, **QUICK_SETTINGS)
    assert read_files(tmp_path) == expected


@pytest.mark.parametrize(
    ("family", "config", "settings", "note"),
    [
        ("llama", {"intermediate_size": 75}, {}, "No group size"),
        ("llama", {}, {"ignore": "k_proj"}, "k_proj stays float"),
        ("llama", {}, {"ignore": ["o_proj", "gate_proj", "up_proj"]}, None),
        ("deepseek_v3", {}, {"ignore": "experts.2"}, "experts.2.gate_proj stays float"),
        ("deepseek_v3", {}, {"ignore": "shared_experts"}, None),
        ("idefics3", {}, {"quantize_vision": True, "group_size": 8}, "At 4 bits"),
        ("idefics3", {}, {"quantize_vision": True, "group_size": 8, "scheme": "w8a16"}, None),
    ],
)
def test_plan_notes_harmful_settings(tmp_path, family, config, settings, note):
    notes = make_plan("model", write_tiny(tmp_path, family, **config), Options(**settings)).notes
    assert [note in actual for actual in notes] == ([True] if note else [])


def test_generation_memory_estimate_includes_cache(model):
    few, many = (
        costs.estimate_generation_bytes(make_plan("model", model, Options(samples=count))) for count in (1, 11)
    )
    config = json.loads((model / "config.json").read_text())
    head = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    cache = 10 * 256 * config["num_hidden_layers"] * 2 * config["num_key_value_heads"] * head * 2
    assert cache <= many - few <= 1.2 * cache


def test_torch_is_imported_without_its_device_plugins(monkeypatch):
    monkeypatch.delenv("TORCH_DEVICE_BACKEND_AUTOLOAD", raising=False)
    Options()
    assert os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] == "0"


def test_quantize_writes_vision_model_as_modelslim(tmp_path):
    settings = {"scheme": "w8a8-static", "format": "modelslim", **QUICK_SETTINGS, "samples": 4}
    quantize(VISION, tmp_path / "all", quantize_vision=True, **settings)
    quantize(VISION, tmp_path / "language", **settings)
    for name, dtype in (("all", torch.int8), ("language", read_tensors(VISION)["visual.merger.mlp.0.weight"].dtype)):
        assert read_tensors(tmp_path / name)["visual.merger.mlp.0.weight"].dtype == dtype
    image = Image.effect_mandelbrot((80, 64), (-2, -1, 1, 1), 50).convert("RGB")
    token = json.loads((VISION / "config.json").read_text())["image_token_id"]
    prompt = {"prompt_token_ids": [5, 6, *[token] * 80, 7, 8], "multi_modal_data": {"image": image}}
    with LLM(VISION, threads=1) as original, LLM(tmp_path / "all", threads=1) as quantized:
        assert relative_error(quantized.logits(prompt), original.logits(prompt)) < 0.15


def test_calibration_streams_match_vision_encoder_and_decoder(monkeypatch):
    monkeypatch.setattr(calibration, "choose_compute_dtype", lambda device: torch.float32)
    samples = add_synthetic_images(
        make_plan("model", VISION, Options()), [Sample(tiny_prompt(9, seed)) for seed in (0, 1)]
    )
    streams = run_calibration(VISION, samples, quantize_vision=True)
    last = samples[-1]
    with running(VISION, TORCH) as served:
        expected, logits = served.encode_items(last.mm_items), served.compute_logits(last.tokens, last.mm_items)
        order = served.vision.make_batch(last.mm_items[0])[1]
    assert relative_error(streams["merger"][0][-len(expected) :][order], expected) < 1e-4
    assert relative_error(apply_head(VISION, [*streams.values()][-1][0][-len(logits) :]), logits) < 1e-4


def test_read_samples_loads_images_from_chat_file(tmp_path):
    token, png = json.loads((VISION / "config.json").read_text())["image_token_id"], io.BytesIO()
    words = {"<unk>": 0, "<s>": 1, "</s>": 2, "hello": 3, "<|image_pad|>": token}
    tokenizer = Tokenizer(models.WordLevel(words, "<unk>"))
    tokenizer.add_special_tokens(["<|image_pad|>"])
    template = "{% for m in messages %}{% for p in m.content %}{{ p.text or '<|image_pad|>' }}{% endfor %}{% endfor %}"
    directory = shutil.copytree(VISION, tmp_path / "in", copy_function=shutil.copyfile)
    plan = make_plan("model", add_tokenizer(directory, tokenizer, chat_template=template), Options(samples=2))
    Image.new("RGB", (80, 64), "red").save(png, "png")
    (tmp_path / "red.png").write_bytes(png.getvalue())
    url = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
    image_items = [{"type": "image", "image": "red.png"}, {"type": "image_url", "image_url": {"url": url}}]
    rows = [
        {"messages": [{"role": "user", "content": [item, {"type": "text", "text": "hello"}]}]} for item in image_items
    ]
    (tmp_path / "chat.jsonl").write_text("\n".join(map(json.dumps, rows)))
    first, second = read_samples(plan, tmp_path / "chat.jsonl")
    assert first.tokens.tolist() == [token] * 80 + [3]
    assert first.mm_items[0].key == second.mm_items[0].key
    quantize(
        directory, tmp_path / "out", calibration=tmp_path / "chat.jsonl", samples=2, quantize_vision=True, no_eval=True
    )
    assert "visual.merger.mlp.0.weight_packed" in read_tensors(tmp_path / "out")
    (tmp_path / "red.png").unlink()
    with pytest.raises(LowbitError, match=r"line 1: .*red\.png"):
        read_samples(plan, tmp_path / "chat.jsonl")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ignore": ["down_proj", "dwn_proj"]}, "'dwn_proj' matches no layer.*mlp.down_proj"),
        ({"ignore": ["re:("]}, "not a valid regular expression"),
        ({"ignore": ["layers"]}, "leaves no layer"),
        ({"group_size": 64}, "96 inputs of model.layers.0.mlp.down_proj. Use --group-size 32"),
        ({"group_size": 0}, "--group-size must be"),
        ({"group_size": 32, "scheme": "fp8"}, "Omit --group-size"),
        ({"scheme": "w8a8", "format": "awq"}, "awq cannot hold"),
        ({"format": "gguf"}, "Unknown format"),
        ({"scheme": "w3"}, "Unknown --scheme"),
        ({"device": "cuda:77"}, "GPUs"),
        ({"samples": 5000}, "too little calibration data"),
        ({"sequence_length": 257}, "context is 256"),
        ({"calibration": "nowhere.txt"}, "no calibration file"),
        ({"quantize_vision": True}, "no vision tower"),
        ({"sheme": "fp8"}, "sheme"),
    ],
)
def test_quantize_refuses_invalid_settings_before_writing(model, text, tmp_path, settings, message):
    with pytest.raises(LowbitError, match=message):
        quantize(model, tmp_path / "out", **QUICK_SETTINGS | {"calibration": text} | settings)
    assert not (tmp_path / "out").exists()


def test_quantize_refuses_invalid_directories(model, tmp_path, monkeypatch):
    (tmp_path / "notes.txt").write_text("user data")
    for source, out, message in (
        (model, model / ".." / model.name, "the model itself"),
        (model, tmp_path, "is not empty: it contains 'notes.txt'"),
        (model, tmp_path / "notes.txt", "Cannot write"),
        (FIXTURES / "llama_awq_w4g128", tmp_path / "out", r"already quantized \(awq\)"),
    ):
        with pytest.raises(LowbitError, match=message):
            quantize(source, out, method="rtn")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(LowbitError, match="of disk space"):
        quantize(model, tmp_path / "out", method="rtn")
    assert read_files(tmp_path) == {"notes.txt": b"user data"}


def test_quantize_refuses_mismatched_config(tmp_path):
    edit_config(write_tiny(tmp_path / "in"), num_hidden_layers=1)
    with pytest.raises(LowbitError, match="left over"):
        quantize(tmp_path / "in", tmp_path / "out", method="rtn")


def test_quantize_command_prints_report(model, text, tmp_path, capsys):
    command = ["quantize", str(model), str(tmp_path / "out"), "--calibration", str(text), "--threads", "1"]
    assert main([*command, "--dry-run"]) == 0
    assert "Every check passed" in capsys.readouterr().out
    assert not (tmp_path / "out").exists()
    assert main([*command, "--json"]) == 0
    outcome = json.loads(capsys.readouterr().out)
    assert (outcome["group_size"], outcome["quantized_layers"], len(outcome["block_errors"])) == (32, 14, 2)
    assert main(command) == 0
    report = capsys.readouterr().out
    assert f"KL divergence    {outcome['evaluation']['kl']:.4g}" in report
    assert "█" * 40 in report
    assert {"tokenizer.json", "README.md", "config.json"} <= set(read_files(tmp_path / "out"))


def test_quantize_supports_only_rtn_without_torch(model, tmp_path):
    script = "import sys; sys.modules['torch'] = None; from lowbit.cli import main; "
    script += "print(main(['quantize', 'some/model', sys.argv[2]]), main(['quantize', *sys.argv[1:], '--method=rtn']))"
    run = subprocess.run([sys.executable, "-c", script, model, tmp_path], capture_output=True, text=True, check=True)
    assert run.stdout.endswith("1 0\n")
    assert "pip install torch" in run.stderr
