"""Folding per-channel divisors of some activations into the operation that produces them."""

from collections.abc import MutableMapping

import numpy as np
import torch
from torch import Tensor

from lowbit.core.arrays import Array
from lowbit.graph.fusion import GatedLinear, MergedLinear, ScaledLinear
from lowbit.graph.model_graph import ModelGraph
from lowbit.graph.ops import Experts, LatentAttention, Linear, Norm, Value
from lowbit.graph.specs import AttentionSpec
from lowbit.quantizer.calibration.activations import FoldFunction


def can_fold_into_norm(graph: ModelGraph, norm: Norm) -> bool:
    """Return whether `norm` has a gain for each channel, and is read only by weights that can undo a scale."""
    if norm.weight.shape[0] != norm.size or norm in graph.outputs.values():
        return False
    return all(
        name == _get_matmul_input(consumer)
        for consumer in graph.consumers[norm]
        for name, value in consumer.get_inputs().items()
        if value is norm
    )


def _get_matmul_input(op: Value) -> str | None:
    """Return the field of the input that `op` only multiplies by its weights."""
    if isinstance(op, Linear | MergedLinear | GatedLinear | ScaledLinear | Experts):
        return "x"
    return "latent" if isinstance(op, LatentAttention) else None


def fold_into_norm(norm: Norm, tensors: MutableMapping[str, Array], divisors: Tensor) -> Tensor:
    """Divide the gain and the bias of `norm` in `tensors`, and return the divisors that the stored type allows."""
    weight = tensors[norm.weight.name]
    offset = np.float32(norm.offset)
    gain = weight.astype(np.float32) + offset
    requested = divisors.cpu().numpy()
    new_weight = (gain / requested - offset).astype(weight.dtype)
    # A small gain can round to zero, most easily beside an offset. That would erase its channel.
    new_weight = np.where(new_weight.astype(np.float32) + offset == 0, weight, new_weight)
    new_gain = new_weight.astype(np.float32) + offset
    applied = np.divide(gain, new_gain, out=requested.copy(), where=new_gain != 0)
    tensors[norm.weight.name] = new_weight
    if norm.bias:
        bias = tensors[norm.bias.name]
        tensors[norm.bias.name] = (bias.astype(np.float32) / applied).astype(bias.dtype)
    return torch.from_numpy(applied).to(divisors)


def fold_through_attention(fold_into_values: FoldFunction, spec: AttentionSpec, divisors: Tensor) -> Tensor:
    """Fold the divisors of attention's output into its values. Heads that share values get their geometric mean."""
    by_head = divisors.reshape(spec.num_kv_heads, -1, spec.head_dim)
    applied = fold_into_values(by_head.log().mean(dim=1).exp().flatten())
    return applied.reshape(spec.num_kv_heads, 1, spec.head_dim).expand_as(by_head).flatten()
