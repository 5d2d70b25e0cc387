"""The fast path stays within a mean KL divergence of 0.01 of `dtype="float32"`, on a real model."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from lowbit import LLM
from lowbit.formats.hub import resolve_model_directory
from tests.cpu.outliers import SITES, Outliers, inject_outliers
from tests.support.writers import save_tensors

pytestmark = pytest.mark.hub

KL_BUDGET = 0.01
TEXT = """The lighthouse on the northern cape was built in 1874, after two ships were lost on the reef in one winter.
Its keeper climbed the stairs every four hours to wind the clockwork, and wrote the weather in a book.

def mean(values):
    return sum(values) / len(values)

Plants take in carbon dioxide through their leaves, and use the energy of sunlight to turn it into sugar. If a train
covers 120 kilometres in 90 minutes, how fast is it going? The council postponed the vote until the spring."""

# The quantization, the outliers, where they are injected, and whether linear layers must still run on int8 inputs.
CASES = {
    "unmodified-4": ("w4a16", Outliers(0, (1, 1)), (), True),
    "unmodified-8": ("w8a16", Outliers(0, (1, 1)), (), True),
    "10-channels-32x-4": ("w4a16", Outliers(10 / 576, (32, 32)), ("norms",), True),
    "29-channels-1000x-4": ("w4a16", Outliers(29 / 576, (1000, 1000)), ("norms",), False),
    "64-channels-32x-8": ("w8a16", Outliers(64 / 576, (32, 32)), ("norms",), True),
    "half-5x-8": ("w8a16", Outliers(0.5, (5, 5)), SITES, True),
    "half-32x-8": ("w8a16", Outliers(0.5, (32, 32)), SITES, True),
    "clustered-20x-8": ("w8a16", Outliers(0.1, (20, 20), is_clustered=True), SITES, True),
    "keys-1000x-4": ("w4a16", Outliers(0.5, (1000, 1000)), ("keys",), True),
    "head-1000x-4": ("w4a16", Outliers(0.1, (5, 1000)), ("head",), True),
    "erased-weights-4": ("w4a16", Outliers(0.5, (5, 1000)), SITES, False),
}


@pytest.fixture
def model_directory(tmp_path):
    """A copy of the real model. It is removed after the test, because it holds 330 MB."""
    source = resolve_model_directory("HuggingFaceTB/SmolLM2-135M-Instruct")
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"):
        shutil.copyfile(source / name, tmp_path / name)
    yield tmp_path
    shutil.rmtree(tmp_path)


def compute_log_probabilities(model_directory, quantization, dtype):
    with LLM(model_directory, device="cpu", quantization=quantization, dtype=dtype, max_model_len=256) as llm:
        logits = llm.logits(llm.get_tokenizer().encode(TEXT)).astype(np.float64)
    logits -= logits.max(axis=1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


@pytest.mark.parametrize(("quantization", "outliers", "sites", "has_int8_inputs"), CASES.values(), ids=CASES)
def test_fast_path_meets_kl_budget(model_directory, caplog, quantization, outliers, sites, has_int8_inputs):
    if sites:
        config = json.loads((model_directory / "config.json").read_text())
        path = model_directory / "model.safetensors"
        save_tensors(path, inject_outliers(config, load_file(path), outliers, sites))

    expected = compute_log_probabilities(model_directory, quantization, "float32")
    with caplog.at_level("INFO", logger="lowbit"):
        actual = compute_log_probabilities(model_directory, quantization, "auto")

    assert 0 < (np.exp(expected) * (expected - actual)).sum(axis=1).mean() < KL_BUDGET
    assert ("int8 inputs in groups" in caplog.text) == has_int8_inputs
