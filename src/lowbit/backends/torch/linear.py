"""Linear layers that keep their weights as stored, and dequantize a few rows at a time as they run."""

import numpy as np
import torch
from torch.nn import functional

from lowbit.core.arrays import BFLOAT16, FLOAT8, Array, ceil_div
from lowbit.core.scheme import FP8_MAX, ActivationQuantization
from lowbit.core.weight import Weight

_SLICE_VALUES = 1 << 20
_EXTENSION_DTYPES = {BFLOAT16: torch.bfloat16, FLOAT8: torch.float8_e4m3fn}


def to_device(array: Array, device: torch.device) -> torch.Tensor:
    """Return a contiguous copy of `array` with the same element type."""
    copy = np.array(array, order="C")
    if copy.dtype in _EXTENSION_DTYPES:
        return torch.from_numpy(copy.view(f"i{copy.itemsize}")).view(_EXTENSION_DTYPES[copy.dtype]).to(device)
    return torch.from_numpy(copy).to(device)


class LinearLayer:
    """`x @ W.T + bias` in float32. Inputs are quantized as the weight declares, unless `reference` is set.

    `codes` is `weight.codes`, if that is on the device already.
    """

    def __init__(
        self, weight: Weight, device: torch.device, reference: bool, codes: torch.Tensor | None = None
    ) -> None:
        self._scheme, self._columns = weight.scheme, weight.columns
        self._input_quantization = None if reference else weight.scheme.activations
        self._input_scale, self._input_zero = weight.input_scale, weight.input_zero
        self.codes = to_device(weight.codes, device) if codes is None else codes
        self._scales, self._zeros, self.bias = (
            None if array is None else to_device(array, device) for array in (weight.scales, weight.zeros, weight.bias)
        )
        self._groups = None if weight.scales is None else to_device(weight.get_input_groups(), device)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        y = x.new_empty(len(x), len(self.codes))
        if len(x) == 0:
            return y
        if self._input_quantization:
            x = round_inputs(x, self._input_quantization, self._input_scale, self._input_zero)
        slice_rows = ceil_div(_SLICE_VALUES, self._columns)
        for start in range(0, len(self.codes), slice_rows):
            rows = slice(start, start + slice_rows)
            y[:, rows] = functional.linear(x, self.dequantize(rows))
        return y if self.bias is None else y.add_(self.bias)

    def dequantize(self, rows: slice = slice(None)) -> torch.Tensor:
        codes = self.codes[rows]
        if self._scales is None or self._groups is None:
            return codes.float()
        if self._scheme.kind == "int":
            fields = codes.view(torch.uint8)
            if self._scheme.bits == 4:
                fields = torch.stack([fields & 15, fields >> 4], dim=-1).flatten(1)
            values = fields[:, : self._columns].float()
            symmetric_zero = 2 ** (self._scheme.bits - 1)
            values -= symmetric_zero if self._zeros is None else self._zeros[rows].float().index_select(1, self._groups)
        else:
            values = codes.float()
        return values.mul_(self._scales[rows].float().index_select(1, self._groups))


def round_inputs(x: torch.Tensor, quantization: ActivationQuantization, static_scale: float, zero: int) -> torch.Tensor:
    """Return `x` [T, K] quantized to 8 bits and dequantized again. Rows do not affect each other."""
    columns = x.shape[1]
    group_size = min(quantization.group_size or columns, columns)
    groups = torch.unflatten(functional.pad(x, (0, -columns % group_size)), 1, (-1, group_size))
    if quantization.static:
        scale = x.new_tensor(static_scale)
    else:
        scale, zero = groups.abs().amax(dim=-1, keepdim=True) / quantization.peak, 0
        scale = scale.masked_fill(scale == 0, 1)
    if quantization.kind == "int":
        codes = (groups / scale + zero).round().clamp(-128, 127) - zero
    else:
        codes = _round_to_fp8((groups / scale).clamp(-FP8_MAX, FP8_MAX))
    return (codes * scale).flatten(1)[:, :columns]


def _round_to_fp8(x: torch.Tensor) -> torch.Tensor:
    """Round without the FP8 type, which some devices lack: eight steps for each power of two, from 2 ** -6 up."""
    power = (x.view(torch.int32) & 0x7F800000).view(torch.float32)
    step = power.clamp(min=2**-6) / 8
    return (x / step).round() * step
