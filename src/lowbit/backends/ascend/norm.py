"""RMS norms on `torch_npu`'s operators, fused with the residual addition before them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeGuard

import torch
import torch_npu

from lowbit.backends.torch.attention import split_heads
from lowbit.graph.fusion import is_plain
from lowbit.graph.model_graph import ModelGraph
from lowbit.graph.ops import Add, Norm, Value


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class AddNorm(Norm):
    """The pair `(norm(x + y), x + y)`, for an RMS norm over whole rows. Only `SelectResult` reads it."""

    y: Value


@dataclass(frozen=True, eq=False, repr=False)
class SelectResult(Value):
    results: AddNorm
    index: int


def fuse_add_norm(graph: ModelGraph) -> ModelGraph:
    normalized: dict[Value, Value] = {}

    def can_fuse(op: Value) -> TypeGuard[Norm]:
        return is_plain(op, Norm, ("bias", "offset")) and op.kind == "rms" and op.weight.shape == (op.size,)

    def replace_op(op: Value, new: Mapping[Value, Value]) -> Value | None:
        if not is_plain(op, Add) or (norm := next(filter(can_fuse, graph.consumers[op]), None)) is None:
            return normalized.get(op)
        fused = AddNorm(
            new[op.x], "rms", norm.weight, norm.eps, norm.bias, norm.offset, y=new[op.y], layer_index=op.layer_index
        )
        normalized[norm] = SelectResult(fused, 0, layer_index=norm.layer_index)
        return SelectResult(fused, 1)

    return graph.rewrite(replace_op)


def apply_rms_norm(
    gain: torch.Tensor, bias: torch.Tensor | None, eps: float, step: object, x: torch.Tensor
) -> torch.Tensor:
    y: torch.Tensor = torch_npu.npu_rms_norm(split_heads(x, len(gain)), gain, eps)[0]
    return (y if bias is None else y.add_(bias)).flatten(1)


def apply_add_norm(
    gain: torch.Tensor, bias: torch.Tensor | None, eps: float, step: object, x: torch.Tensor, y: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    normalized, _, total = torch_npu.npu_add_rms_norm(x, y, gain, eps)
    return normalized if bias is None else normalized.add_(bias), total
