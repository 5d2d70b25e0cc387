"""The reference's own arithmetic and runner, and what a subclass can override."""

from typing import ClassVar, override

import numpy as np
import pytest
import torch

from lowbit.backends.torch.backend import TorchBackend
from lowbit.backends.torch.compiler import GraphCompiler, OptionTable
from lowbit.backends.torch.functions import apply_rope
from lowbit.core.batch import SamplingMetadata
from lowbit.graph.backend import Precision
from lowbit.graph.model_graph import LOGITS, ModelGraph
from lowbit.graph.ops import AllGather, AllReduce, Embedding, GatherRows, Linear, Norm
from lowbit.graph.specs import Rope
from tests.graph.graphs import RandomOps, compute_outputs, make_graph
from tests.support.steps import LIMITS, LoadedGraph, embed_rows, make_prompt_batch, make_torch_backend


class PartialCompiler(GraphCompiler):
    """Has a kernel, which negates the result, for a `Norm` without options and for a `Linear` of 8 outputs."""

    kernel_options: ClassVar[OptionTable] = {Embedding: (), GatherRows: (), Linear: (), Norm: ()}

    @override
    def compile_kernel(self, op):
        if isinstance(op, Linear) and op.size != 8:
            return None
        kernel = self.compile_reference(op)
        return (lambda step, x: -kernel(step, x)) if isinstance(op, Linear | Norm) else kernel


class PartialBackend(TorchBackend):
    @override
    def create_compiler(self, communicator):
        return PartialCompiler(self.precision, self.device, communicator)


def test_subclass_falls_back_to_reference_and_names_operations():
    ops = RandomOps()
    x = ops.embed_tokens()
    supported = {"norm": ops.apply_norm(x), "small": ops.apply_linear(x, 8)}
    graph = make_graph(x + x, offset=ops.apply_norm(x, offset=1.0), large=ops.apply_linear(x), **supported)
    backend = PartialBackend(Precision(reference=True), threads=1)
    actual = compute_outputs(lambda precision: backend, graph)
    for name, expected in compute_outputs(make_torch_backend, graph).items():
        assert np.array_equal(actual[name], -expected if name in supported else expected)
    assert backend.describe().endswith("; eager PyTorch for Add, Linear, Norm with offset")


@pytest.mark.parametrize("interleaved", [False, True])
def test_apply_rope_rotates_pairs_and_keeps_remaining_columns(interleaved):
    rope = Rope(np.array([1, 0.1, 0.01], np.float32), amplitude=1.5)
    x = RandomOps().make_array(4, 2, 10)
    rotation = torch.from_numpy(rope.compute_rotation(np.arange(4)))
    actual = apply_rope(torch.from_numpy(x), rotation, interleaved=interleaved)

    real, imaginary = ([0, 2, 4], [1, 3, 5]) if interleaved else ([0, 1, 2], [3, 4, 5])
    angles = np.arange(4)[:, None, None] * rope.frequencies
    rotated = (x[..., real] + 1j * x[..., imaginary]) * 1.5 * np.exp(1j * angles)
    expected = x.copy()
    expected[..., real], expected[..., imaginary] = rotated.real, rotated.imag
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_submit_sampling_returns_argmax_and_marks_invalid_rows():
    logits = np.array([[1, 3, 3], [5, np.nan, 0], [0, -np.inf, 1], [2, 1, 0]], np.float32)
    model = LoadedGraph(make_graph(embed_rows(logits)), make_torch_backend(Precision(reference=True)))
    model(make_prompt_batch(range(4)))
    output = model.runner.submit_sampling(SamplingMetadata())()
    assert output.token_ids == [1, -1, -1, 0]
    np.testing.assert_array_equal(output.logits, logits)


class MirrorCommunicator:
    """The first of two ranks that have the same values."""

    def __init__(self):
        self.num_calls = 0

    def all_reduce(self, x, out):
        self.num_calls += 1
        out.copy_(2 * x)

    def all_gather(self, spans, x, out):
        self.num_calls += 1
        for span in spans:
            out[:, span.start : span.stop] = x


@pytest.mark.parametrize(("logits_indices", "expected_calls"), [([0, 2], 2), ([], 0)])
def test_collectives_call_communicator_only_with_rows(logits_indices, expected_calls):
    x = RandomOps().make_array(3, 4)
    output = AllGather(AllReduce(GatherRows(embed_rows(x))), [range(4), range(4, 8)])
    communicator = MirrorCommunicator()
    runner = make_torch_backend(Precision(reference=True)).load_graph(ModelGraph({LOGITS: output}), communicator)
    runner.allocate_cache(LIMITS)
    runner.submit_forward(make_prompt_batch(range(3), logits_indices=logits_indices))
    assert np.array_equal(runner.get_output(LOGITS), np.tile(2 * x[logits_indices], 2))
    assert communicator.num_calls == expected_calls
