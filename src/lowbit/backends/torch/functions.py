"""The arithmetic of single operations, as plain functions of float32 tensors with any leading axes."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Literal

import torch
from torch.nn import functional

from lowbit.graph.specs import Activation

type Function = Callable[[torch.Tensor], torch.Tensor]

ACTIVATIONS: Mapping[Activation, Function] = {
    Activation.SILU: functional.silu,
    Activation.GELU: functional.gelu,
    Activation.GELU_TANH: partial(functional.gelu, approximate="tanh"),
}


def apply_norm(
    x: torch.Tensor, kind: Literal["rms", "layer"], gain: torch.Tensor, bias: torch.Tensor | None, eps: float
) -> torch.Tensor:
    """Normalize each run of `len(gain)` values along the last axis of `x`."""
    runs = torch.unflatten(x, -1, (-1, len(gain)))
    normalize = functional.rms_norm if kind == "rms" else functional.layer_norm
    y = normalize(runs, [len(gain)], gain, eps=eps)
    return (y if bias is None else y + bias).flatten(-2)


def apply_rope(x: torch.Tensor, rotation: torch.Tensor, *, interleaved: bool = False) -> torch.Tensor:
    """Rotate the first d values of each head of `x` [..., T, heads, head_dim] by `Rope.compute_rotation`, [T, d]."""
    if rotation.shape[-1] < x.shape[-1]:
        rotary, rest = x.tensor_split([rotation.shape[-1]], dim=-1)
        return torch.cat([apply_rope(rotary, rotation, interleaved=interleaved), rest], dim=-1)
    cos, sin = rotation.unsqueeze(-2).chunk(2, dim=-1)
    real, imaginary = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, dim=-1)
    rotated = [real * cos - imaginary * sin, real * sin + imaginary * cos]
    return torch.stack(rotated, dim=-1).flatten(-2) if interleaved else torch.cat(rotated, dim=-1)


def apply_convolution(padded: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """Convolve `padded` [..., taps - 1 + T, size], which starts with the history, by `weight` [size, 1, taps]."""
    num_taps = weight.shape[-1]
    num_tokens = padded.shape[-2] - num_taps + 1
    y = padded[..., :num_tokens, :] * weight[:, 0, 0]
    for tap in range(1, num_taps):
        y.addcmul_(padded[..., tap : tap + num_tokens, :], weight[:, 0, tap])
    return y if bias is None else y.add_(bias)
