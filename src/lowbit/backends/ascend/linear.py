"""Linear layers on `torch_npu`'s matmuls, which take weights as [K, N] and return bfloat16."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch_npu
from torch.nn import functional

from lowbit.backends.torch.linear import round_inputs, to_device
from lowbit.core.arrays import BFLOAT16, Array, unpack_fields
from lowbit.core.scheme import Scheme
from lowbit.core.weight import Weight

ACTIVATION_DTYPE = torch.bfloat16
"""Float16 would overflow in models that were trained in bfloat16."""
MAX_AXIS_LENGTH = 65535


class PackedWeight(NamedTuple):
    """`W.T = (codes + offsets) * scales`"""

    codes: torch.Tensor
    """int8 [K, N], or 4-bit fields in int32 [K, N / 8]."""
    scales: torch.Tensor
    """[N], or [groups, N]."""
    offsets: torch.Tensor


def get_group_size(weight: Weight) -> int:
    """Return 0 if each row has one scale."""
    size = weight.scheme.group_size or 0
    return size if size < weight.columns else 0


def supports_int8_matmul(weight: Weight) -> bool:
    input_quantization = weight.scheme.activations
    return (
        supports_weight_only_matmul(weight)
        and weight.scheme.bits == 8
        and not get_group_size(weight)
        and (weight.zeros is None or bool((weight.zeros == 128).all()))
        and input_quantization is not None
        and input_quantization.group_size is None
    )


def supports_weight_only_matmul(weight: Weight) -> bool:
    size = get_group_size(weight)
    return (
        weight.scheme.kind == "int"
        and max(weight.rows, weight.columns) <= MAX_AXIS_LENGTH
        and (weight.scheme.bits == 8 or weight.rows % 8 == 0)
        and size % 32 == 0
        and np.array_equal(np.sort(weight.get_input_groups()), np.arange(weight.columns) // (size or weight.columns))
    )


def dequantize_fp8(weight: Weight) -> Weight:
    """Return an FP8 `weight` as bfloat16, with its input quantization, and any other unchanged."""
    if weight.scheme.kind != "fp8":
        return weight
    scheme = Scheme("float", 16, activations=weight.scheme.activations)
    return replace(weight, scheme=scheme, codes=weight.dequantize().astype(BFLOAT16), scales=None)


def join_weights(weights: Sequence[Weight]) -> Weight | None:
    """Return one layer with the outputs of all `weights`, or None if they cannot share a matmul."""
    first = weights[0]

    def get_layout(weight: Weight) -> object:
        return weight.codes.dtype, weight.zeros is None, weight.bias is None

    if not all(weight.has_same_input_format(first) and get_layout(weight) == get_layout(first) for weight in weights):
        return None
    if first.scheme.kind == "int" and sum(weight.rows for weight in weights) > MAX_AXIS_LENGTH:
        return None
    return replace(
        first,
        codes=np.concatenate([weight.codes for weight in weights]),
        scales=_concatenate_optional([weight.scales for weight in weights], np.float32),
        zeros=_concatenate_optional([weight.zeros for weight in weights], np.uint8),
        bias=_concatenate_optional([weight.bias for weight in weights], np.float32),
    )


def _concatenate_optional(arrays: Sequence[Array | None], dtype: type) -> Array | None:
    present: list[Array] = [array.astype(dtype) for array in arrays if array is not None]
    return np.concatenate(present) if present else None


def pack_weight(weight: Weight, device: torch.device, input_order: Array | slice = slice(None)) -> PackedWeight:
    """Return an integer `weight` with signed codes, and with its inputs in `input_order`."""
    assert weight.scales is not None
    bits = weight.scheme.bits
    symmetric_zero = 2 ** (bits - 1)
    fields = unpack_fields(weight.codes, bits, weight.columns)[:, input_order]
    codes = to_device((fields - np.uint8(symmetric_zero)).view(np.int8), device).T.contiguous()
    if bits == 4:
        codes = torch_npu.npu_convert_weight_to_int4pack(codes.int())
    scales = weight.scales.astype(np.float32)
    offsets = np.zeros_like(scales) if weight.zeros is None else symmetric_zero - weight.zeros.astype(np.float32)
    scales, offsets = (array.T if get_group_size(weight) else array[:, 0] for array in (scales, offsets))
    return PackedWeight(codes, to_device(scales, device), to_device(offsets, device))


class InputRounding:
    """The input quantization that a weight declares, in eager PyTorch, for a matmul that takes floats."""

    def __init__(self, weight: Weight) -> None:
        self._quantization = weight.scheme.activations
        self._scale = weight.input_scale
        self._zero = weight.input_zero

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if self._quantization is None or len(x) == 0:
            return x
        return round_inputs(x.float(), self._quantization, self._scale, self._zero)


def _upload_bias(weight: Weight, device: torch.device) -> torch.Tensor | None:
    return None if weight.bias is None else to_device(weight.bias, device)


def _add_bias(y: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return y if bias is None else y.add_(bias)


class Int8Linear:
    """Int8 inputs times int8 weights, for a weight for which `supports_int8_matmul` holds."""

    def __init__(self, weight: Weight, device: torch.device) -> None:
        self._codes, self._scales, _ = pack_weight(weight, device)
        self._bias = _upload_bias(weight, device)
        self._static_input_grid: tuple[torch.Tensor, torch.Tensor] | None = None
        self._zero_correction: torch.Tensor | None = None
        if weight.scheme.activations and weight.scheme.activations.static:
            input_scales = torch.full([weight.columns], weight.input_scale, device=device)
            input_zeros = torch.full_like(input_scales, weight.input_zero, dtype=torch.int32)
            self._static_input_grid = input_scales, input_zeros
            self._scales *= weight.input_scale
            # An int32 bias is added before scaling, where it cancels the inputs' zero point exactly.
            self._zero_correction = self._codes.int().sum(dim=0, dtype=torch.int32) * -weight.input_zero

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if len(x) == 0:
            return x.new_empty(0, len(self._scales))
        if self._static_input_grid:
            codes, token_scales = torch_npu.npu_quantize(x, *self._static_input_grid, torch.qint8, 1), None
        else:
            codes, token_scales = torch_npu.npu_dynamic_quant(x)
        y = torch_npu.npu_quant_matmul(
            codes,
            self._codes,
            self._scales,
            pertoken_scale=token_scales,
            bias=self._zero_correction,
            output_dtype=ACTIVATION_DTYPE,
        )
        return _add_bias(y, self._bias)


class WeightOnlyLinear:
    """Bfloat16 inputs times integer weights, for a weight for which `supports_weight_only_matmul` holds."""

    def __init__(self, weight: Weight, device: torch.device) -> None:
        order = None if weight.group_index is None else np.argsort(weight.group_index, kind="stable")
        self._input_order = None if order is None else to_device(order, device)
        self._codes, scales, offsets = pack_weight(weight, device, slice(None) if order is None else order)
        self._scales = scales.to(ACTIVATION_DTYPE)
        self._offsets = None if weight.zeros is None else offsets.to(ACTIVATION_DTYPE)
        self._bias = _upload_bias(weight, device)
        self._group_size = get_group_size(weight)
        self._round_inputs = InputRounding(weight)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if len(x) == 0:
            return x.new_empty(0, self._scales.shape[-1])
        x = self._round_inputs(x).to(ACTIVATION_DTYPE)
        if self._input_order is not None:
            x = x.index_select(1, self._input_order)
        y = torch_npu.npu_weight_quant_batchmatmul(
            x.contiguous(), self._codes, self._scales, self._offsets, antiquant_group_size=self._group_size
        )
        return _add_bias(y, self._bias)


class FloatLinear:
    """PyTorch's matmul, in the weight's stored type. `codes` is `weight.codes`, if that is on the device already."""

    def __init__(self, weight: Weight, device: torch.device, codes: torch.Tensor | None = None) -> None:
        self._codes = to_device(weight.codes, device) if codes is None else codes
        self._bias = _upload_bias(weight, device)
        self._round_inputs = InputRounding(weight)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        x = self._round_inputs(x).to(self._codes.dtype)
        return _add_bias(functional.linear(x, self._codes), self._bias)
