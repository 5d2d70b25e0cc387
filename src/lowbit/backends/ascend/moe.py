"""All of a layer's experts in three grouped matmuls, with no count read back to the host."""

from collections.abc import Sequence

import torch
import torch_npu

from lowbit.backends.ascend.linear import (
    ACTIVATION_DTYPE,
    MAX_AXIS_LENGTH,
    InputRounding,
    get_group_size,
    pack_weight,
    supports_int8_matmul,
    supports_weight_only_matmul,
)
from lowbit.backends.torch.functions import Function
from lowbit.backends.torch.linear import to_device
from lowbit.core.weight import Weight
from lowbit.graph.specs import GatedMlp

_MAX_EXPERTS = 1024


def can_group_experts(experts: Sequence[GatedMlp[Weight]]) -> bool:
    return len(experts) <= _MAX_EXPERTS and all(
        _supports_grouped_matmul(weight)
        and weight.has_same_input_format(first)
        and (weight.rows, weight.codes.dtype) == (first.rows, first.codes.dtype)
        for expert in experts
        for weight, first in zip(expert, experts[0], strict=True)
    )


def _supports_grouped_matmul(weight: Weight) -> bool:
    scheme = weight.scheme
    if weight.bias is not None or weight.group_index is not None:
        return False
    if scheme.kind == "float":
        return max(weight.rows, weight.columns) <= MAX_AXIS_LENGTH
    if scheme.activations:
        return supports_int8_matmul(weight) and not scheme.activations.static
    size = get_group_size(weight)
    return supports_weight_only_matmul(weight) and (not size or (scheme.bits == 4 and weight.columns % size == 0))


class _GroupedLinear:
    """The same projection of every expert, as [E, K, N]."""

    def __init__(self, weights: Sequence[Weight], device: torch.device) -> None:
        scheme = weights[0].scheme
        self._has_int8_inputs = scheme.kind == "int" and scheme.activations is not None
        self._round_inputs = InputRounding(weights[0])
        self._scale_arguments: dict[str, list[torch.Tensor]] = {}
        if scheme.kind == "float":
            self._codes = torch.stack([to_device(weight.codes, device).T for weight in weights]).contiguous()
            self._dtype = self._codes.dtype
            return
        self._dtype = ACTIVATION_DTYPE
        packed = [pack_weight(weight, device) for weight in weights]
        self._codes, scales, offsets = map(torch.stack, zip(*packed, strict=True))
        scales, offsets = scales.to(self._dtype), offsets.to(self._dtype)
        if self._has_int8_inputs:
            self._scale_arguments = {"scale": [scales]}
        else:
            self._scale_arguments = {"antiquant_scale": [scales], "antiquant_offset": [offsets]}

    def __call__(self, x: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
        """Expert e takes the rows from `ends[e - 1]` to `ends[e]`."""
        arguments = self._scale_arguments
        if self._has_int8_inputs:
            x, token_scales = torch_npu.npu_dynamic_quant(x)
            arguments = arguments | {"per_token_scale": [token_scales]}
        else:
            x = self._round_inputs(x).to(self._dtype)
        outputs: list[torch.Tensor] = torch_npu.npu_grouped_matmul(
            [x], [self._codes], **arguments, group_list=ends, split_item=2, group_type=0, output_dtype=self._dtype
        )
        return outputs[0].to(ACTIVATION_DTYPE)


class GroupedExperts:
    """A `Mixture` of experts for which `can_group_experts` holds."""

    def __init__(self, experts: Sequence[GatedMlp[Weight]], activate: Function, device: torch.device) -> None:
        self._gate, self._up, self._down = (_GroupedLinear(weights, device) for weights in zip(*experts, strict=True))
        self._activate = activate
        self._expert_ids = torch.arange(len(experts), device=device)
        self._size = experts[0].down.rows

    def __call__(self, x: torch.Tensor, expert_indices: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        if len(x) == 0:
            return x.new_empty(0, self._size)
        choices = expert_indices.flatten()
        order = choices.float().argsort()  # integers would be sorted on the device's slow general-purpose cores
        ends = (choices <= self._expert_ids[:, None]).sum(dim=1)
        rows = x.index_select(0, order // expert_indices.shape[1])
        hidden = self._activate(self._gate(rows, ends)) * self._up(rows, ends)
        sorted_outputs = self._down(hidden, ends)
        outputs = torch.empty_like(sorted_outputs).index_copy_(0, order, sorted_outputs)
        return (outputs.view(*expert_indices.shape, -1) * weights[..., None]).sum(dim=1).to(ACTIVATION_DTYPE)
