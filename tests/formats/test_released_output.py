"""Directories that lowbit 0.1.0 wrote still open, with every tensor, and give the logits that they gave then.

That version's `quantize` and `convert` wrote them, and it computed `logits.safetensors`. Do not regenerate them.
"""

import json
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from lowbit import LLM, quantize
from lowbit.formats.source import Checkpoint
from lowbit.quantizer.convert import convert
from tests.support.steps import relative_error

FIXTURES = Path(__file__).parents[1] / "fixtures"
RELEASED = Path(__file__).parent / "written_by_0_1_0"
EXPECTED_LOGITS = load_file(RELEASED / "logits.safetensors")


def compute_logits(directory):
    with LLM(directory, dtype="float32", threads=1, max_model_len=32) as llm:
        return llm.logits(list(range(3, 15)))


@pytest.mark.parametrize("name", EXPECTED_LOGITS)
def test_released_output_gives_same_logits(caplog, name):
    weight_map = json.loads((RELEASED / name / "model.safetensors.index.json").read_text())["weight_map"]
    assert Checkpoint(RELEASED / name).entries.keys() == weight_map.keys()
    assert relative_error(compute_logits(RELEASED / name), EXPECTED_LOGITS[name]) < 1e-5
    warnings = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert [message for message in warnings if not message.startswith("Compiling kernels")] == []


@pytest.mark.parametrize(
    ("name", "format"),
    [("granitemoe_w4a16", "gptq"), ("mixtral_w8a8", "modelslim"), ("llama_converted_to_gptq", "compressed-tensors")],
)
def test_released_output_converts(tmp_path, name, format):
    convert(RELEASED / name, tmp_path, format)
    assert relative_error(compute_logits(tmp_path), EXPECTED_LOGITS[name]) < 1e-5


def test_record_keeps_released_keys(tmp_path):
    quantize(FIXTURES / "qwen2_5_vl_float", tmp_path, method="rtn", no_eval=True, threads=1)
    actual, released = (
        json.loads((directory / "quantization.json").read_text()) for directory in (tmp_path, RELEASED / "mixtral_w8a8")
    )
    assert actual["job"].keys() == released["job"].keys() | {"source_files"}
    assert actual["outcome"].keys() == released["outcome"].keys()
