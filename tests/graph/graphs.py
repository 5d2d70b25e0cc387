"""Small graphs with random weights."""

from contextlib import closing

import numpy as np
import pytest
from hypothesis import strategies as st

from lowbit.core.weight import TensorRef, Weight, WeightRef, WeightRole
from lowbit.graph.backend import Precision
from lowbit.graph.model_graph import LOGITS, ModelGraph
from lowbit.graph.ops import Activate, Experts, GatherRows, Linear, Norm, SliceColumns
from lowbit.graph.specs import Activation, GatedMlp, Routing
from tests.support.steps import (
    CPU_BACKENDS,
    LoadedGraph,
    embed_rows,
    make_ascend_backend,
    make_cuda_backend,
    make_prompt_batch,
    make_torch_backend,
)

SIZE = 32
NUM_ROWS = 5

each_device = pytest.mark.parametrize(
    ("make_backend", "reference", "bound"),
    [
        pytest.param(make_torch_backend, True, 1e-5, id="torch"),
        pytest.param(*CPU_BACKENDS[-1].values, True, 1e-5, id="cpu"),
        pytest.param(make_cuda_backend, False, 5e-3, id="cuda"),
        pytest.param(make_ascend_backend, False, 3e-2, id="ascend"),
    ],
)
"""Each back end on its own kernels, with a bound for a few roundings in float32, float16 or bfloat16."""


class RandomOps:
    """Builds operations whose results have about the magnitude of their inputs."""

    def __init__(self, seed=0):
        self._rng = np.random.default_rng(seed)

    def make_array(self, *shape):
        return self._rng.standard_normal(shape, np.float32)

    def make_tensor(self, *shape):
        values = self.make_array(*shape)
        return TensorRef("tensor", shape, values.nbytes, lambda: values)

    def make_weight(self, rows=SIZE, columns=SIZE, role=WeightRole.LINEAR, *, bias=False):
        values = self.make_array(rows, columns) / np.float32(columns**0.5)
        weight = Weight.from_floats("layer", values, self.make_array(rows) if bias else None)
        return WeightRef.from_weight(weight, role)

    def embed_tokens(self):
        return embed_rows(self.make_array(NUM_ROWS, SIZE))

    def apply_linear(self, x, size=SIZE, role=WeightRole.LINEAR, *, bias=False, **fields):
        return Linear(x, self.make_weight(size, x.size, role, bias=bias), **fields)

    def apply_norm(self, x, size=SIZE, **fields):
        return Norm(x, "rms", self.make_tensor(size), 1e-5, **fields)

    def apply_experts(self, x, **fields):
        """Every token uses both experts, so that no rounding can change the routing."""
        experts = [GatedMlp(*(self.make_weight(role=WeightRole.EXPERT) for _ in range(3))) for _ in range(2)]
        return Experts(x, self.apply_linear(x, 2, WeightRole.ROUTER), Routing(2), experts, **fields)


def make_graph(output, **other_outputs):
    return ModelGraph({LOGITS: GatherRows(output), **other_outputs})


def list_op_types(graph):
    return [type(op) for op in graph.ops]


def compute_outputs(make_backend, graph, *, reference=True, logits_indices=(1, 4)):
    with closing(make_backend(Precision(reference))) as backend:
        loaded = LoadedGraph(graph, backend)
        loaded(make_prompt_batch(np.arange(NUM_ROWS), logits_indices=logits_indices))
        return {name: loaded.runner.get_output(name).copy() for name in graph.outputs}


@st.composite
def random_graphs(draw, max_ops=10):
    """Row-wise graphs in which any value, even one inside a fusable pattern, may have further uses."""
    ops = RandomOps(draw(st.integers(0, 9)))
    values = [ops.embed_tokens()]

    def record(value):
        values.append(value)
        return value

    def draw_value():
        return values[-1] if draw(st.booleans()) else draw(st.sampled_from(values))

    def activate(x):
        return record(Activate(x, draw(st.sampled_from(Activation))))

    def project(x):
        layer_index = x.layer_index + draw(st.integers(0, 1))
        return record(ops.apply_linear(x, bias=draw(st.booleans()), layer_index=layer_index))

    patterns = {
        "linear": project,
        "activated_linear": lambda x: activate(project(x)),
        "gated_linear": lambda x: activate(project(x)) * project(x),
        "residual": lambda x: draw_value() + project(x),
        "scaled_residual": lambda x: draw_value() + record(project(x) * 0.5),
        "experts": lambda x: draw_value() + record(record(ops.apply_experts(x)) * draw(st.sampled_from([1, 0.5]))),
        "add": lambda x: x + draw_value(),
        "multiply": lambda x: x * record(ops.apply_norm(draw_value())),
        "scale": lambda x: x * -1.5,
        "norm": lambda x: ops.apply_norm(x, draw(st.sampled_from([SIZE, SIZE // 2]))),
        "slice": lambda x: SliceColumns(ops.apply_linear(x, 2 * SIZE), range(SIZE // 2, SIZE // 2 + SIZE)),
    }
    for name in draw(st.lists(st.sampled_from(list(patterns)), min_size=2, max_size=max_ops)):
        record(patterns[name](draw_value()))
    other_outputs = draw(st.lists(st.sampled_from(values), max_size=2))
    return make_graph(values[-1], **{f"output_{index}": value for index, value in enumerate(other_outputs)})
