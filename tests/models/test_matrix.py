"""Every family in every format. `python -m tests.models.test_matrix` runs each pair, and writes the manual's table."""

import json
import re
import tempfile
from functools import cache
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from lowbit.core.errors import LowbitError
from lowbit.formats.source import Checkpoint
from tests.support.steps import BACKENDS, logits_of, relative_error
from tests.support.tiny import FAMILIES, VISION_FAMILIES, tiny_prompt, transformers_logits, write_tiny
from tests.support.writers import WRITERS, is_projection, write_checkpoint

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
FIXTURES = Path(__file__).parents[1] / "fixtures"
TABLE = re.compile(r"(?<=<!-- python -m tests.models.test_matrix -->\n\n).*?(?=\n\n)", re.DOTALL)

MODELS = [*FAMILIES, *VISION_FAMILIES]
FORMATS = {
    "float": "bf16",
    "awq": "awq",
    "gptq": "gptq-act-order",
    "compressed-tensors": "ct-w4a16",
    "fp8": "fp8",
    "modelslim": "modelslim-dynamic",
}
"""Each format's name, and its writer."""
BACKEND_FACTORIES = [*BACKENDS[0].values, *BACKENDS[-1].values]
"""torch, and the CPU's best instruction set."""
PROMPT = tiny_prompt(12) % 100
TOLERANCE = 1e-4
FAILED = "✗"


def unstack_experts(tensors):
    """Return `tensors` with Granite's stacked experts separated, as quantizers write them."""
    stacks = {name: values for name, values in tensors.items() if name.endswith("put_linear.weight")}
    return {name: values for name, values in tensors.items() if name not in stacks} | {
        name.replace(".weight", f".experts.{index}.weight"): expert
        for name, values in stacks.items()
        for index, expert in enumerate(values)
    }


def is_language_projection(module):
    if re.search("visual|vision_model|connector", module):
        return False
    return is_projection(module)


def measure_error(directory, expected):
    return max(relative_error(logits_of(directory, factory, PROMPT), expected) for factory in BACKEND_FACTORIES)


@cache
def make_float_model(model_type):
    """Return a config and tensors. Their logits are transformers', so float weights can be the oracle for formats."""
    settings = {"q_lora_rank": 32} if "deepseek" in model_type else {}
    with tempfile.TemporaryDirectory() as name:
        directory = write_tiny(Path(name), model_type, **settings)
        assert measure_error(directory, transformers_logits(directory, PROMPT)) < TOLERANCE
        tensors = unstack_experts(load_file(directory / "model.safetensors"))
        return json.loads((directory / "config.json").read_text()), tensors


def measure_format_error(model_type, format_name):
    """Return the error of a model in a format, against the logits of its dequantized weights."""
    config, tensors = make_float_model(model_type)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name) / "quantized"
        float_directory = Path(name) / "float"
        writer = WRITERS[FORMATS[format_name]]
        dequantized = write_checkpoint(directory, config, tensors, writer, is_language_projection)
        write_checkpoint(float_directory, config, dequantized, WRITERS["f32"])
        assert Checkpoint(directory).format == format_name
        return measure_error(directory, logits_of(float_directory, BACKEND_FACTORIES[0], PROMPT))


@cache
def list_fixture_pairs():
    checkpoints = [Checkpoint(path.parent) for path in FIXTURES.glob("*/config.json")]
    return {(checkpoint.config.values["model_type"], checkpoint.format) for checkpoint in checkpoints}


def compute_cell(model_type, format_name):
    """Run a pair, and return its entry in the table."""
    try:
        is_correct = measure_format_error(model_type, format_name) < TOLERANCE
    except LowbitError as error:
        return f"{FAILED} {error}"
    if not is_correct:
        return FAILED
    return "✓✓" if (model_type, format_name) in list_fixture_pairs() else "✓"


def read_table():
    """Return the manual's cells, by model type and then by format."""
    lines = TABLE.search(PAGE.read_text("utf-8"))[0].splitlines()
    header, _, *rows = ([cell.strip(" `") for cell in line.strip("|").split("|")] for line in lines)
    return {row[0]: dict(zip(header[1:], row[1:], strict=True)) for row in rows}


def write_table():
    header = ["`model_type`", *FORMATS]
    rows = [[f"`{model_type}`", *(compute_cell(model_type, name) for name in FORMATS)] for model_type in MODELS]
    table = "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
    PAGE.write_text(TABLE.sub(lambda _: table, PAGE.read_text("utf-8")), "utf-8")


@pytest.mark.parametrize("format_name", FORMATS)
@pytest.mark.parametrize("model_type", MODELS)
def test_family_runs_in_format_as_documented(model_type, format_name):
    cell = compute_cell(model_type, format_name)
    assert FAILED not in cell
    assert read_table()[model_type][format_name] == cell, "Run: python -m tests.models.test_matrix"


def test_table_lists_only_tested_pairs():
    table = read_table()
    assert list(table) == MODELS
    assert all(list(cells) == list(FORMATS) for cells in table.values())


def test_cell_reports_wrong_logits(monkeypatch):
    def write_wrong_weights(directory, config, tensors, *arguments):
        write_checkpoint_unchanged(directory, config, tensors, *arguments)
        return tensors  # not the dequantized weights

    write_checkpoint_unchanged = write_checkpoint
    monkeypatch.setitem(globals(), "write_checkpoint", write_wrong_weights)
    assert compute_cell("llama", "awq") == FAILED


if __name__ == "__main__":
    write_table()
