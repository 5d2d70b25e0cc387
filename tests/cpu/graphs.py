"""Graph operands from arrays."""

from contextlib import closing

import numpy as np

from lowbit.core.weight import TensorRef, Weight, WeightRef, WeightRole
from lowbit.graph.backend import Precision
from lowbit.graph.model_graph import LOGITS, ModelGraph
from lowbit.graph.ops import GatherRows, Linear
from tests.support.steps import LoadedGraph, apply_ops, embed_rows, make_prompt_batch


def make_weight(values):
    return Weight.from_floats("layer", values.astype(np.float32))


def make_weight_ref(values, role=WeightRole.LINEAR):
    return WeightRef.from_weight(make_weight(values), role)


def make_tensor_ref(values):
    return TensorRef("tensor", values.shape, values.nbytes, lambda: values.astype(np.float32))


def apply_linear(make_backend, weight, x, *, reference=False):
    return apply_ops(make_backend, lambda value: Linear(value, WeightRef.from_weight(weight)), x, reference=reference)


def run_weight_only(make_backend, build, x, *, reference=False):
    """Return the result of `build` for the rows `x` in a weight-only model, and the back end's description."""
    graph = ModelGraph({LOGITS: GatherRows(build(embed_rows(x)))})
    with closing(make_backend(Precision(reference, weight_only=True))) as backend:
        return LoadedGraph(graph, backend)(make_prompt_batch(np.arange(len(x)))), backend.describe()
