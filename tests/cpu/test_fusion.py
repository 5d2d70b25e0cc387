"""The CPU's fusion rules, and the count of kernel calls that they leave in a layer."""

from unittest import mock

import numpy as np
import pytest

from lowbit.backends.cpu import program
from lowbit.backends.cpu.fusion import FUSION_RULES, ResidualNorm
from lowbit.backends.cpu.isa import list_supported_isas
from lowbit.graph.fusion import STANDARD_RULES, fuse_graph
from lowbit.graph.ops import Norm
from tests.graph.graphs import SIZE, RandomOps, compute_outputs, list_op_types, make_graph
from tests.support.steps import CPU_BACKENDS, cpu_backend, running
from tests.support.tiny import FAMILIES, write_tiny

# Llama's are two norms, four matmuls, attention, and two helpers of attention that most decode steps skip.
LLAMA_CALLS = 9
QK_NORM_CALLS = 2
# The router, the choice, the sort, the gather and the sum, in addition to the two matmuls of a dense MLP.
ROUTING_CALLS = 5
# The query's norm and expansion, the latent's norm, the two absorbed matmuls, and the shared experts' two.
DEEPSEEK_CALLS = LLAMA_CALLS + 5 + ROUTING_CALLS + 2
CALLS_PER_LAYER = {
    **dict.fromkeys(["llama", "mistral", "qwen2", "granite", "smollm3"], LLAMA_CALLS),
    **dict.fromkeys(["qwen3", "gemma3_text", "olmo2"], LLAMA_CALLS + QK_NORM_CALLS),
    **dict.fromkeys(["mixtral", "granitemoe"], LLAMA_CALLS + ROUTING_CALLS),
    **dict.fromkeys(["deepseek_v2", "deepseek_v3"], DEEPSEEK_CALLS),
    "qwen3_moe": LLAMA_CALLS + QK_NORM_CALLS + ROUTING_CALLS,
    "lfm2": LLAMA_CALLS - 3 + 4,  # two gates, the convolution and its state replace attention
}


@pytest.mark.parametrize("family", FAMILIES)
def test_layer_has_expected_count_of_kernel_calls(tmp_path, monkeypatch, family):
    layer_types = {"layer_types": ["conv", "conv", "full_attention"]} if family == "lfm2" else {}
    write_tiny(tmp_path, family, num_hidden_layers=3, **layer_types)
    record_program = program.Program.record
    layer_ends = []

    def record_and_save(self, step):
        outputs, layer_ends[:] = record_program(self, step)
        return outputs, layer_ends

    monkeypatch.setattr(program.Program, "record", record_and_save)
    with running(tmp_path, cpu_backend(list_supported_isas()[-1])):
        _, _, middle_layer_calls, _, _ = np.diff([0, *layer_ends])
    assert middle_layer_calls == CALLS_PER_LAYER[family]


@pytest.mark.parametrize("make_backend", CPU_BACKENDS)
@pytest.mark.parametrize("num_next_norms", [0, 1, 2])
def test_fuse_residual_norm_preserves_bits(make_backend, num_next_norms):
    ops = RandomOps()
    x = ops.embed_tokens()
    total = x + ops.apply_norm(ops.apply_linear(x), offset=1.0)
    next_norms = [Norm(total, "layer", ops.make_tensor(8), 0.1, ops.make_tensor(8)), ops.apply_norm(total, SIZE)]
    graph = make_graph(x, total=total, **{f"norm_{i}": norm for i, norm in enumerate(next_norms[:num_next_norms])})
    fused_types = list_op_types(fuse_graph(graph, FUSION_RULES))
    assert fused_types.count(ResidualNorm) == 1
    assert fused_types.count(Norm) == max(num_next_norms - 1, 0)

    actual = compute_outputs(make_backend, graph)
    with mock.patch.object(program, "FUSION_RULES", STANDARD_RULES):
        expected = compute_outputs(make_backend, graph)
    np.testing.assert_equal(actual, expected)


def test_fuse_residual_norm_skips_norm_with_second_use():
    ops = RandomOps()
    x = ops.embed_tokens()
    normalized = ops.apply_norm(x)
    graph = make_graph(x + normalized, normalized=normalized)
    assert ResidualNorm not in list_op_types(fuse_graph(graph, FUSION_RULES))
