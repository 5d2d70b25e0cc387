"""Written checkpoints of families with unusual tensors or names, loaded again by lowbit and by transformers."""

import numpy as np
import pytest

from lowbit.core.quantization import QuantizationGrid
from lowbit.core.scheme import ActivationQuantization, Scheme
from lowbit.core.weight import WeightRole
from lowbit.formats.source import Checkpoint
from lowbit.formats.writer import FORMATS, CheckpointWriter, get_scale_dtype
from lowbit.models import read_architecture
from tests.support.steps import logits_of, make_torch_backend, relative_error
from tests.support.tiny import tiny_prompt, transformers_logits, write_tiny

PROMPT = tiny_prompt(12) % 100
MODELS = {
    "lfm2": {"family": "lfm2", "conv_bias": True},
    "gemma3": {"family": "gemma3"},
    "gemma3-untied": {"family": "gemma3", "tie_word_embeddings": False},
    "gemma3-in-memory-names": {"family": "gemma3", "original_names": False},
    "idefics3": {"family": "idefics3"},
}


@pytest.fixture(scope="module", params=MODELS)
def float_directory(request, tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("float"), **MODELS[request.param])


def open_model(directory):
    checkpoint = Checkpoint(directory)
    architecture = read_architecture(checkpoint.config)
    architecture.build_graph(checkpoint)
    if architecture.vision:
        architecture.vision.build_graph(checkpoint)
    checkpoint.check_unused_tensors()
    return checkpoint


def write_quantized(source, output_directory, format):
    """Quantize the language model's projections, except the last, and return all weights as written."""
    scheme = Scheme("int", 8, None, ActivationQuantization("int")) if format == "modelslim" else Scheme("int", 4, 32)
    grid = QuantizationGrid(scheme, scale_dtype=get_scale_dtype(format, source))
    quantized_names = [name for name, role in source.roles.items() if role == WeightRole.LINEAR][:-1]
    weights = {name: ref.load_weight() for name, ref in source.opened_weights.items()}
    weights |= {name: grid.quantize_weight(weights[name]) for name in quantized_names}
    tensor_names = [*source.opened_tensors, *source.list_unopened_tensors()]
    tensors = {name: source.open_tensor(name, source.entries[name].shape).load_tensor() for name in tensor_names}
    writer = CheckpointWriter(output_directory, format, source, source.roles)
    writer.write_shard("all", weights.values(), tensors)
    writer.write_metadata("card")
    return weights


@pytest.mark.parametrize("format", FORMATS)
def test_written_checkpoint_preserves_all_tensors(tmp_path, caplog, float_directory, format):
    source = open_model(float_directory)
    expected_weights = write_quantized(source, tmp_path, format)
    written = open_model(tmp_path)

    for name, expected in expected_weights.items():
        actual = written.opened_weights[name].load_weight()
        np.testing.assert_array_equal(actual.dequantize(), expected.dequantize())
        np.testing.assert_array_equal(actual.bias, expected.bias)
    for name, entry in source.entries.items():
        weight = expected_weights.get(name.removesuffix(".weight"))
        if weight is None or weight.scheme.kind == "float":
            assert written.entries[name].shape == entry.shape
    assert "disagrees with the tensors" not in caplog.text


def test_compressed_tensors_output_matches_in_transformers(tmp_path, float_directory):
    write_quantized(open_model(float_directory), tmp_path, "compressed-tensors")
    actual = logits_of(tmp_path, make_torch_backend, PROMPT)
    assert relative_error(actual, transformers_logits(tmp_path, PROMPT)) < 1e-4
