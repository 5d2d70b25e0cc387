"""A checkpoint of one layer, which a test may modify before it is loaded."""

import copy

import numpy as np

from lowbit.core.weight import WeightRole
from lowbit.formats.source import Checkpoint
from tests.support.writers import WRITERS, save_tensors, write_json

MODULE = "model.layers.0.mlp.up_proj"


def make_random_matrix(*shape, seed=0):
    return np.random.default_rng(seed).normal(0, 0.05, shape).astype(np.float32)


def load_weight(source, module, shape, role=WeightRole.LINEAR, *, bias=False):
    return source.open_weight(module, shape, role, bias=bias).load_weight()


class SingleLayerCheckpoint:
    def __init__(self, directory, writer, shape=(48, 128), *, bias=False, values=None):
        writer = WRITERS[writer] if isinstance(writer, str) else writer
        values = make_random_matrix(*shape) if values is None else values
        self.directory = directory
        self.shape = values.shape
        self.has_bias = bias
        bias_values = make_random_matrix(len(values)) if bias else None
        self.expected = writer.encode(values, bias_values, np.random.default_rng(1))
        self.tensors = {suffix: array.copy() for suffix, array in self.expected.tensors.items()}
        self.settings = copy.deepcopy(writer.settings)
        self.files = {"config.json": {"quantization_config": self.settings}}
        if writer.modelslim_type:
            self.settings = {f"{MODULE}.{suffix}": writer.modelslim_type for suffix in self.tensors}
            self.files = {"config.json": {}, "quant_model_description.json": self.settings}

    def save_files(self):
        self.directory.mkdir(exist_ok=True)
        for name, content in self.files.items():
            write_json(self.directory / name, content)
        tensors = {f"{MODULE}.{suffix}": array for suffix, array in self.tensors.items()}
        save_tensors(self.directory / "model.safetensors", tensors)
        return self

    def load_weight(self):
        checkpoint = Checkpoint(self.directory)
        weight = load_weight(checkpoint, MODULE, self.shape, bias=self.has_bias)
        checkpoint.check_unused_tensors()
        return weight

    def save_and_load(self):
        return self.save_files().load_weight()

    def assert_exact(self):
        weight = self.save_and_load()
        np.testing.assert_array_equal(weight.dequantize(), self.expected.weight)
        np.testing.assert_array_equal(weight.bias, self.expected.bias)
        return weight
