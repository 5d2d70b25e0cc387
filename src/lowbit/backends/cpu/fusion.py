"""The CPU's fusion rules. None depends on the batch, and so no result does."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lowbit.graph.fusion import STANDARD_RULES, FusionRule, is_plain
from lowbit.graph.model_graph import ModelGraph
from lowbit.graph.ops import Add, Norm, Value

NORM_OPTIONS = ("bias", "offset")


@dataclass(frozen=True, eq=False, repr=False)
class ResidualNorm(Value):
    """Result 0 is `residual + norms[0](x)`. If there is a second norm, result 1 is that norm of result 0."""

    residual: Value
    x: Value
    norms: Sequence[Norm]
    """Only their parameters are used, and not their inputs."""


@dataclass(frozen=True, eq=False, repr=False)
class SelectResult(Value):
    results: ResidualNorm
    index: int


def fuse_residual_norm(graph: ModelGraph) -> ModelGraph:
    """Fuse a sublayer's output norm with the `Add` to the residual, and with the next `Norm` of the sum, if any."""
    fused_norms: dict[Value, Value] = {}

    def replace_op(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if not (is_plain(op, Add) and is_plain(op.y, Norm, NORM_OPTIONS) and graph.has_one_use(op.y)):
            return fused_norms.get(op)
        next_norms = [reader for reader in graph.consumers[op] if is_plain(reader, Norm, NORM_OPTIONS)][:1]
        fused = ResidualNorm(new[op.x], new[op.y.x], [op.y, *next_norms], layer_index=op.layer_index)
        fused_norms.update(dict.fromkeys(next_norms, SelectResult(fused, 1)))
        return SelectResult(fused, 0)

    return graph.rewrite(replace_op)


FUSION_RULES: Sequence[FusionRule] = (*STANDARD_RULES, fuse_residual_norm)
