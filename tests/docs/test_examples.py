"""The scripts in examples/, on tiny models."""

import json
import runpy
import sys
from pathlib import Path

import pytest

from lowbit import LLM, SamplingParams

EXAMPLES = Path(__file__).parents[2] / "examples"

pytestmark = pytest.mark.usefixtures("in_named_directory")


@pytest.fixture
def run_example(monkeypatch, capsys, caplog):
    caplog.set_level("INFO", "lowbit")  # the scripts set this level too, and caplog restores it

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        monkeypatch.setattr("logging.basicConfig", lambda **_: None)
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def read_quantization_config(directory):
    return json.loads(Path(directory, "config.json").read_text())["quantization_config"]


def generate_reply(model, content):
    with LLM(model, threads=1) as llm:
        [result] = llm.chat([{"role": "user", "content": content}], SamplingParams(temperature=0, max_tokens=64))
    return result.outputs[0].text + "\n"


@pytest.mark.parametrize(
    ("arguments", "directory"), [(["llama-awq"], "llama-awq"), (["--samples", "1"], "smollm2-awq")]
)
def test_awq_on_cpu(run_example, arguments, directory):
    assert run_example("awq_on_cpu.py", *arguments) == generate_reply(directory, "Why is the sky blue?")
    assert read_quantization_config(directory)["quant_method"] == "awq"


def test_moe_on_two_ranks(run_example):
    assert run_example(
        "moe_on_two_ranks.py", "ibm-granite/granite-3.1-1b-a400m-instruct", "--data", "notes.txt"
    ).strip()
    assert read_quantization_config("moe-w4a16")["config_groups"]["group_0"]["weights"]["num_bits"] == 4


def test_w8a8_vision(run_example):
    assert run_example("w8a8_vision.py", "--samples", "1").strip()
    assert read_quantization_config("vision-w8a8")["config_groups"]["group_0"]["input_activations"]["num_bits"] == 8
