"""Fused operations that several back ends implement, and the rules that make them. No model names one."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeGuard

from lowbit.core.weight import WeightRef, WeightRole
from lowbit.graph.model_graph import ModelGraph, replace_inputs
from lowbit.graph.ops import (
    Activate,
    Add,
    AllGather,
    AllReduce,
    Experts,
    GatherRows,
    Linear,
    Multiply,
    Norm,
    Scale,
    SliceColumns,
    Value,
    list_unsupported_options,
)
from lowbit.graph.specs import Activation

type FusionRule = Callable[[ModelGraph], ModelGraph]
type _Replacements = Mapping[Value, Value]

_ROW_WISE = Linear | Norm | Add | Multiply | Scale | Activate | SliceColumns | Experts | AllReduce | AllGather


@dataclass(frozen=True, eq=False, repr=False)
class GatedLinear(Value):
    """`activation(gate(x)) * up(x)`"""

    x: Value
    gate: WeightRef
    up: WeightRef
    activation: Activation

    def _compute_size(self) -> int:
        return self.up.rows


@dataclass(frozen=True, eq=False, repr=False)
class ActivatedLinear(Value):
    x: Value
    weight: WeightRef
    activation: Activation

    def _compute_size(self) -> int:
        return self.weight.rows


@dataclass(frozen=True, eq=False, repr=False)
class MergedLinear(Value):
    """Linear layers of one input, in any mix of schemes. Only `SelectOutput` reads it."""

    x: Value
    weights: Sequence[WeightRef]

    def _compute_size(self) -> int:
        return sum(weight.rows for weight in self.weights)


@dataclass(frozen=True, eq=False, repr=False)
class SelectOutput(Value):
    """The result of `merged.weights[index]`."""

    merged: MergedLinear
    index: int

    def _compute_size(self) -> int:
        return self.merged.weights[self.index].rows


@dataclass(frozen=True, eq=False, repr=False)
class ScaledLinear(Value):
    """`residual + scale * linear(x)`"""

    residual: Value | None
    x: Value
    weight: WeightRef
    scale: float

    def _compute_size(self) -> int:
        return self.weight.rows


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ScaledExperts(Experts):
    """`residual + scale * experts(x)`"""

    residual: Value | None
    scale: float


def fuse_graph(graph: ModelGraph, rules: Sequence[FusionRule]) -> ModelGraph:
    for rule in rules:
        graph = rule(graph)
    return graph


def is_plain[V: Value](op: Value, op_type: type[V], options: Collection[str] = ()) -> TypeGuard[V]:
    """Whether `op` is exactly an `op_type` that sets no optional field but `options`, so fusing it loses nothing."""
    return type(op) is op_type and not list_unsupported_options(op, options)


def hoist_gather(graph: ModelGraph) -> ModelGraph:
    """Move `GatherRows` before the row-wise operations that only it needs, so the last layer skips unwanted rows."""
    hoisted: dict[Value, Value] = {}
    only_gathered: set[Value] = set()
    for op in reversed(graph.ops):
        is_gathered = all(isinstance(reader, GatherRows) or reader in only_gathered for reader in graph.consumers[op])
        if is_gathered and isinstance(op, _ROW_WISE) and op not in graph.outputs.values():
            only_gathered.add(op)

    def replace_op(op: Value, new: _Replacements) -> Value | None:
        if op not in only_gathered and not isinstance(op, GatherRows):
            return None
        for value in op.get_inputs().values():
            if value not in hoisted:
                hoisted[value] = (
                    new[value] if value in only_gathered else GatherRows(new[value], layer_index=op.layer_index)
                )
        return hoisted[op.x] if isinstance(op, GatherRows) else replace_inputs(op, hoisted)

    return graph.rewrite(replace_op)


def fuse_gated_linear(graph: ModelGraph) -> ModelGraph:
    def replace_op(op: Value, new: _Replacements) -> Value | None:
        match op:
            case Multiply(x=Activate(x=Linear() as gate) as activate, y=Linear() as up) if gate.x is up.x:
                types = {op: Multiply, activate: Activate, gate: Linear, up: Linear}
                if all(map(is_plain, types, types.values())) and all(map(graph.has_one_use, (gate, activate, up))):
                    return GatedLinear(
                        new[up.x], gate.weight, up.weight, activate.activation, layer_index=op.layer_index
                    )
        return None

    return graph.rewrite(replace_op)


def fuse_activated_linear(graph: ModelGraph) -> ModelGraph:
    def replace_op(op: Value, new: _Replacements) -> Value | None:
        match op:
            case Activate(x=Linear() as linear) if graph.has_one_use(linear):
                if is_plain(op, Activate) and is_plain(linear, Linear):
                    return ActivatedLinear(new[linear.x], linear.weight, op.activation, layer_index=op.layer_index)
        return None

    return graph.rewrite(replace_op)


def fuse_residual(graph: ModelGraph) -> ModelGraph:
    """Make a `Scale` of a linear layer or of experts, and then an `Add` of them to a residual, their epilogue."""

    def replace_op(op: Value, new: _Replacements) -> Value | None:
        match op:
            case Scale(x=term) if is_plain(op, Scale) and graph.has_one_use(term):
                return _add_epilogue(new[term], None, op.factor)
            case Add(x=residual, y=term) if is_plain(op, Add) and graph.has_one_use(term):
                return _add_epilogue(new[term], new[residual], 1.0)
        return None

    return graph.rewrite(replace_op)


def _add_epilogue(term: Value, residual: Value | None, scale: float) -> Value | None:
    match term:
        case ScaledLinear() | ScaledExperts():
            return replace(term, residual=residual, scale=term.scale * scale) if term.residual is None else None
        case Linear() if is_plain(term, Linear):
            return ScaledLinear(residual, term.x, term.weight, scale, layer_index=term.layer_index)
        case Experts() if type(term) is Experts:
            settings = {name: value for name, value in vars(term).items() if name != "size"}
            return ScaledExperts(**settings, residual=residual, scale=scale)
    return None


def merge_linears(graph: ModelGraph) -> ModelGraph:
    """Merge the linear layers of one input. Routers and heads stay apart, since their results are float32."""
    outputs: dict[Value, Value] = {}

    def can_merge(op: Value) -> bool:
        return is_plain(op, Linear) and op.weight.role not in (WeightRole.ROUTER, WeightRole.HEAD)

    def replace_op(op: Value, new: _Replacements) -> Value | None:
        if isinstance(op, Linear) and can_merge(op) and op not in outputs:
            siblings = [other for other in graph.consumers[op.x] if isinstance(other, Linear) and can_merge(other)]
            if len(siblings) > 1:
                merged = MergedLinear(new[op.x], [other.weight for other in siblings], layer_index=op.layer_index)
                outputs.update({other: SelectOutput(merged, index) for index, other in enumerate(siblings)})
        return outputs.get(op)

    return graph.rewrite(replace_op)


STANDARD_RULES: Sequence[FusionRule] = (
    hoist_gather,
    fuse_gated_linear,
    fuse_activated_linear,
    fuse_residual,
    merge_linears,
)
