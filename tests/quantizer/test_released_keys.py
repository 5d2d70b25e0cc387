"""The keys and texts that users' programs and stored files depend on. tests/analysis/test_bench.py has bench's."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from lowbit import cli, quantize
from lowbit.quantizer import pipeline
from tests.support.chat_model import CORPUS, write_tokenizer
from tests.support.tiny import write_tiny

FIXTURES = Path(__file__).parents[1] / "fixtures"
EVAL_KEYS = """
    kl kl_median kl_p99 top1_agreement perplexity original_perplexity tokens samples sequence_length block_errors
"""
JOB_KEYS = (
    "scheme method format quantize_vision group_size ignore calibration samples sequence_length model lowbit_version"
)
PROGRESS_KEYS = "parts block_errors notes"


def assert_keys(actual, released, added=""):
    assert set(actual) == {*released.split(), *added.split()}


@pytest.fixture
def run_command(capsys, monkeypatch):
    def run_with_json(*arguments):
        capsys.readouterr()
        assert cli.main([*map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    monkeypatch.setattr(cli, "set_up_streams", lambda: None)
    return run_with_json


def test_quantize_keeps_released_keys(tmp_path, run_command):
    model = write_tiny(tmp_path / "model", vocab_size=512)
    config = (model / "config.json").read_text()
    write_tokenizer(model)
    (model / "config.json").write_text(config)
    (tmp_path / "text.txt").write_text(CORPUS, "utf-8")
    flags = ["--calibration", tmp_path / "text.txt", "--sequence-length", 16, "--threads", 1]
    report = run_command("quantize", model, tmp_path / "out", *flags)
    assert_keys(
        report,
        "out scheme method format group_size quantized_layers estimate original_bytes file_bytes seconds "
        "block_errors notes evaluation",
    )
    assert_keys(report["estimate"], "memory_bytes output_bytes disk_bytes seconds")
    assert_keys(report["evaluation"], EVAL_KEYS)
    record = json.loads((tmp_path / "out" / "quantization.json").read_text())
    assert_keys(record, "job outcome")
    assert_keys(record["job"], JOB_KEYS, added="source_files")
    assert_keys(record["outcome"], PROGRESS_KEYS)
    assert re.fullmatch("a file, with the digest [0-9a-f]{16}", record["job"]["calibration"])


def test_unfinished_run_keeps_released_names(tmp_path, monkeypatch):
    def interrupt_second_block(stage, completed, total):
        if (stage, completed) == ("Quantizing", 1):
            raise KeyboardInterrupt

    monkeypatch.setattr(pipeline, "SAVE_INTERVAL_SECONDS", 0)
    model = FIXTURES / "qwen2_5_vl_float"
    settings = {"samples": 2, "sequence_length": 16, "quantize_vision": True, "no_eval": True, "threads": 1}
    with pytest.raises(KeyboardInterrupt):
        quantize(model, tmp_path, progress=interrupt_second_block, **settings)
    with np.load(tmp_path / ".state.npz") as state:
        assert_keys(state.files, "arr_0 arr_1 progress")
        assert_keys(json.loads(state["progress"].item()), PROGRESS_KEYS)
    assert json.loads((tmp_path / "quantization.json").read_text())["job"]["calibration"] == "written by the model"
    quantize(model, tmp_path, **settings)
    shard_keys = {path.stem.removeprefix("model-") for path in tmp_path.glob("*.safetensors")}
    assert shard_keys >= {"block-000", "tower-000", "merger", "float-000"}


def test_convert_keeps_released_keys(tmp_path, run_command):
    report = run_command("convert", FIXTURES / "llama_awq_w4g128", tmp_path, "--format", "gptq")
    assert_keys(report, "out source_format format quantized_layers file_bytes", added="notes")


def test_eval_keeps_released_keys(run_command):
    flags = ["--samples", 1, "--sequence-length", 8, "--threads", 1]
    assert_keys(run_command("eval", FIXTURES / "llama_awq_w4g128", *flags), EVAL_KEYS)


def test_inspect_keeps_released_keys(run_command):
    report = run_command("inspect", FIXTURES / "llama_awq_w4g128", "-tp", 2)
    assert_keys(
        report,
        "model format architecture blocks vision max_context parameters file_bytes instruction_set layers memory fits "
        "problems ranks",
    )
    assert_keys(report["layers"][0], "name count parameters scheme kernel")
    assert_keys(
        report["memory"], "weights to_load cache_per_token context_tokens cache available cache_tokens_that_fit"
    )
    assert_keys(report["ranks"][0], "first_block last_block weights cache_per_token", added="cache")
