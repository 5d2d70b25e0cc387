"""Each fusion rule: what it makes, what it leaves alone, and that results do not change."""

from dataclasses import fields
from typing import override

import numpy as np
import pytest
from hypothesis import given, settings

from lowbit.backends.torch.backend import TorchBackend
from lowbit.backends.torch.compiler import GraphCompiler
from lowbit.backends.torch.functions import ACTIVATIONS
from lowbit.core.weight import WeightRole
from lowbit.graph.fusion import (
    STANDARD_RULES,
    ActivatedLinear,
    GatedLinear,
    MergedLinear,
    ScaledExperts,
    ScaledLinear,
    SelectOutput,
    fuse_activated_linear,
    fuse_gated_linear,
    fuse_graph,
    fuse_residual,
    hoist_gather,
    is_plain,
    merge_linears,
)
from lowbit.graph.ops import (
    Activate,
    Add,
    CausalConv,
    Embedding,
    Experts,
    GatherRows,
    Linear,
    Multiply,
    Norm,
    Scale,
    Value,
)
from lowbit.graph.specs import Activation
from tests.graph.graphs import SIZE, RandomOps, compute_outputs, each_device, list_op_types, make_graph, random_graphs
from tests.support.steps import make_torch_backend, relative_error


class FusedCompiler(GraphCompiler):
    """Computes each fused operation as its docstring defines it."""

    @override
    def compile_op(self, op):
        match op:
            case GatedLinear():
                gate, up = self.load_linear(op.gate), self.load_linear(op.up)
                return lambda step, x: ACTIVATIONS[op.activation](gate(x)) * up(x)
            case ActivatedLinear():
                return lambda step, x: ACTIVATIONS[op.activation](self.load_linear(op.weight)(x))
            case MergedLinear():
                return lambda step, x: [self.load_linear(weight)(x) for weight in op.weights]
            case SelectOutput():
                return lambda step, merged: merged[op.index]
            case ScaledLinear():
                return lambda step, x, residual=0: residual + op.scale * self.load_linear(op.weight)(x)
            case ScaledExperts():
                arguments = {field.name: getattr(op, field.name) for field in fields(Experts) if field.init}
                run_experts = self.compile_op(Experts(**arguments))
                return lambda step, residual=0, **inputs: residual + op.scale * run_experts(step, **inputs)
        return super().compile_op(op)


class FusedBackend(TorchBackend):
    @override
    def create_compiler(self, communicator):
        return FusedCompiler(self.precision, self.device, communicator)


def fuse_and_compare(graph, *rules):
    """Return the fused graph, after asserting that it has the outputs of `graph`."""
    fused = fuse_graph(graph, rules)
    expected = compute_outputs(make_torch_backend, graph)
    actual = compute_outputs(lambda precision: FusedBackend(precision, threads=1), fused)
    assert actual.keys() == expected.keys()
    for name in expected:
        assert relative_error(actual[name], expected[name]) < 1e-5
    return fused


@pytest.fixture
def ops():
    return RandomOps()


def build_gated_linear(ops):
    x = ops.embed_tokens()
    gate, up = ops.apply_linear(x, bias=True), ops.apply_linear(x)
    activated = Activate(gate, Activation.GELU_TANH)
    return activated * up, [gate, activated, up]


def build_activated_linear(ops):
    linear = ops.apply_linear(ops.embed_tokens())
    return Activate(linear, Activation.GELU), [linear]


def build_linear_residual(ops):
    x = ops.embed_tokens()
    linear = ops.apply_linear(x, bias=True)
    return x + linear, [linear]


def build_scaled_linear(ops):
    linear = ops.apply_linear(ops.embed_tokens(), bias=True)
    return linear * 0.25, [linear]


def build_experts_residual(ops):
    x = ops.embed_tokens()
    experts = ops.apply_experts(x, activation=Activation.GELU)
    return x + experts, [experts]


each_pattern = pytest.mark.parametrize(
    ("build", "rule", "fused_type"),
    [
        (build_gated_linear, fuse_gated_linear, GatedLinear),
        (build_activated_linear, fuse_activated_linear, ActivatedLinear),
        (build_linear_residual, fuse_residual, ScaledLinear),
        (build_scaled_linear, fuse_residual, ScaledLinear),
        (build_experts_residual, fuse_residual, ScaledExperts),
    ],
)


@each_pattern
def test_rule_replaces_pattern_with_one_operation(ops, build, rule, fused_type):
    output, intermediates = build(ops)
    graph = make_graph(output)
    fused = fuse_and_compare(graph, rule)
    assert list_op_types(fused)[-2:] == [fused_type, GatherRows]
    assert len(fused.ops) == len(graph.ops) - len(intermediates)


@each_pattern
@pytest.mark.parametrize("second_use", ["output", "input"])
def test_rule_skips_value_with_second_use(ops, build, rule, fused_type, second_use):
    output, intermediates = build(ops)
    for value in intermediates:
        graph = make_graph(output, other=value if second_use == "output" else ops.apply_norm(value))
        assert rule(graph).ops == graph.ops


def test_is_plain_requires_exact_type_and_listed_options(ops):
    norm = ops.apply_norm(ops.embed_tokens(), offset=1.0, layer_index=3)
    assert is_plain(norm, Norm, ["offset"])
    assert not is_plain(norm, Norm, ["bias"])
    assert not is_plain(norm, Value, ["offset"])


def test_fuse_gated_linear_skips_projections_of_different_inputs(ops):
    x = ops.embed_tokens()
    graph = make_graph(Activate(ops.apply_linear(x), Activation.SILU) * ops.apply_linear(ops.apply_norm(x)))
    assert fuse_gated_linear(graph).ops == graph.ops


def test_fuse_residual_combines_scales_with_addition(ops):
    x = ops.embed_tokens()
    fused = fuse_and_compare(make_graph(x + ops.apply_linear(x) * 0.5 * 3), fuse_residual)
    assert list_op_types(fused) == [Embedding, ScaledLinear, GatherRows]


def test_fuse_residual_keeps_operations_after_residual(ops):
    x = ops.embed_tokens()
    scaled = fuse_and_compare(make_graph((x + ops.apply_linear(x)) * 0.5), fuse_residual)
    assert list_op_types(scaled) == [Embedding, ScaledLinear, Scale, GatherRows]
    added = fuse_and_compare(make_graph(x + (x + ops.apply_linear(x))), fuse_residual)
    assert list_op_types(added) == [Embedding, ScaledLinear, Add, GatherRows]


def test_fuse_residual_skips_term_added_to_itself(ops):
    linear = ops.apply_linear(ops.embed_tokens())
    graph = make_graph(linear + linear)
    assert fuse_residual(graph).ops == graph.ops


def test_merge_linears_merges_all_but_routers_and_heads(ops):
    x = ops.embed_tokens()
    outputs = {role.value: ops.apply_linear(x, role=role) for role in (WeightRole.ROUTER, WeightRole.HEAD)}
    outputs |= {f"size_{size}": ops.apply_linear(x, size) for size in (8, 16, 24)}
    fused = fuse_and_compare(make_graph(x, **outputs), merge_linears)
    assert list_op_types(fused).count(MergedLinear) == 1
    assert [type(fused.outputs[name]) for name in outputs] == [Linear, Linear, *3 * [SelectOutput]]
    assert [fused.outputs[name].size for name in outputs] == [SIZE, SIZE, 8, 16, 24]


def test_merge_linears_skips_single_linear(ops):
    graph = make_graph(ops.apply_linear(ops.apply_linear(ops.embed_tokens())))
    assert merge_linears(graph).ops == graph.ops


def test_hoist_gather_stops_at_operation_across_rows(ops):
    x = CausalConv(ops.apply_linear(ops.embed_tokens()), ops.make_tensor(SIZE, 1, 3))
    fused = fuse_and_compare(make_graph(x * ops.apply_norm(x)), hoist_gather)
    assert list_op_types(fused) == [Embedding, Linear, CausalConv, GatherRows, Norm, Multiply]


def test_hoist_gather_keeps_all_rows_of_other_output(ops):
    hidden = ops.apply_linear(ops.embed_tokens())
    fused = fuse_and_compare(make_graph(ops.apply_norm(hidden), hidden=hidden), hoist_gather)
    assert list_op_types(fused) == [Embedding, Linear, GatherRows, Norm]


@settings(max_examples=100)
@given(random_graphs())
def test_standard_rules_preserve_outputs_and_weights(graph):
    for rule in STANDARD_RULES:
        fuse_and_compare(graph, rule)
    fused = fuse_and_compare(graph, *STANDARD_RULES)
    assert set(fused.list_weights()) == set(graph.list_weights())


@each_device
@settings(max_examples=20)
@given(random_graphs(max_ops=5))
def test_backend_matches_unfused_reference(make_backend, reference, bound, graph):
    expected = compute_outputs(make_torch_backend, graph)
    actual = compute_outputs(make_backend, graph, reference=reference)
    for name in expected:
        assert actual[name].dtype == np.float32
        assert relative_error(actual[name], expected[name]) < bound
