"""What the families declare in their graphs: roles, layers and caches."""

from collections import defaultdict
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from lowbit.core.batch import InputRows
from lowbit.core.weight import WeightRef, WeightRole
from lowbit.formats.source import Checkpoint
from lowbit.graph.backend import Precision
from lowbit.graph.model_graph import LOGITS, list_weights
from lowbit.graph.ops import MergeRows
from lowbit.graph.sharding import slice_layers
from lowbit.models import read_architecture
from tests.support.steps import LIMITS, make_prompt_batch, relative_error, torch_and_best_cpu
from tests.support.tiny import FAMILIES, VISION_FAMILIES, tiny_prompt, transformers_logits, write_tiny


def build_graph(directory):
    checkpoint = Checkpoint(directory)
    return read_architecture(checkpoint.config).build_graph(checkpoint)


def test_weights_have_declared_roles(tmp_path):
    names = defaultdict(list)
    for weight in build_graph(write_tiny(tmp_path, "deepseek_v3")).list_weights():
        if isinstance(weight, WeightRef):
            names[weight.role].append(weight.name)
    assert names[WeightRole.HEAD] == ["lm_head"]
    assert names[WeightRole.EMBEDDING] == ["model.embed_tokens"]
    assert names[WeightRole.ROUTER] == ["model.layers.1.mlp.gate"]
    assert names[WeightRole.ABSORBED] == [f"model.layers.{index}.self_attn.kv_b_proj" for index in range(2)]
    assert len(names[WeightRole.EXPERT]) == 3 * 12
    assert len(names[WeightRole.LINEAR]) == 2 * (4 + 3)


@pytest.mark.parametrize("family", [*FAMILIES, *VISION_FAMILIES])
def test_operations_belong_to_layer_of_their_weights(tmp_path, family):
    graph = build_graph(write_tiny(tmp_path, family))
    for op in graph.ops:
        for weight in list_weights(op):
            indices = [index for index, name in enumerate(graph.layer_names) if weight.name.startswith(f"{name}.")]
            assert op.layer_index in (indices or [-1, 2]), weight.name
    assert graph.has_state == (family == "lfm2")
    assert any(isinstance(op, MergeRows) for op in graph.ops) == (family in VISION_FAMILIES)


@torch_and_best_cpu
@pytest.mark.parametrize("family", ["deepseek_v3", "lfm2", *VISION_FAMILIES])
def test_layer_slices_match_transformers(make_backend, tmp_path, family):
    graph = build_graph(write_tiny(tmp_path, family))
    prompt = tiny_prompt(40) % 100
    outputs = {}
    for index in range(-1, 3):
        layer = slice_layers(graph, range(index, index + 1))
        inputs = {name: InputRows(np.arange(len(prompt), dtype=np.int32), rows) for name, rows in outputs.items()}
        with closing(make_backend(Precision(reference=True))) as backend:
            runner = backend.load_graph(layer)
            runner.allocate_cache(LIMITS)
            runner.submit_forward(replace(make_prompt_batch(prompt), inputs=inputs))
            outputs = {name: runner.get_output(name).copy() for name in layer.outputs}
    assert relative_error(outputs[LOGITS], transformers_logits(tmp_path, prompt)) < 1e-4
