"""Recurrent layers."""

import torch

from lowbit.backends.cuda.kernels import recurrent as kernels
from lowbit.backends.cuda.step import KernelStep
from lowbit.backends.cuda.sums import Rows, compute_rows
from lowbit.core.arrays import ceil_div

_BLOCK_ROWS, _BLOCK = 16, 128


def convolve_rows(
    weight: torch.Tensor, bias: torch.Tensor | None, address: torch.Tensor, step: KernelStep, x: Rows
) -> torch.Tensor:
    """Return the causal convolution of `x` by `weight` [size, 1, taps], and update the state at `address`."""
    x = compute_rows(x)
    out = step.target.empty(*x.shape)
    step.target.launch(
        kernels.convolve, (step.shape.num_sequences, ceil_div(len(weight), _BLOCK)), x, weight, bias, address,
        step.query_start_loc, step.positions, step.sequence_slots, out, x.stride(0), SIZE=len(weight),
        TAPS=weight.shape[-1], BLOCK_ROWS=_BLOCK_ROWS, BLOCK=_BLOCK,
    )  # fmt: skip
    return out
