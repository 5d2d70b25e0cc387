"""Sums that the kernel which reads them computes, so that splits, residuals and experts cost no launch of their own."""

from dataclasses import dataclass, replace

import torch
from triton import next_power_of_2

from lowbit.backends.cuda.kernels import rows as kernels
from lowbit.backends.cuda.target import Target
from lowbit.core.arrays import ceil_div

_SUM_BLOCK = 1024


@dataclass(frozen=True)
class RmsNorm:
    gain: torch.Tensor
    shift: torch.Tensor | None
    eps: float


@dataclass(eq=False)
class PendingSum:
    """`residual + scale * sum(weights * terms)`, with `terms` [rows, count, width] and `weights` [rows, count]."""

    target: Target
    terms: torch.Tensor
    weights: torch.Tensor | None = None
    residual: torch.Tensor | None = None
    scale: float = 1.0

    @property
    def is_plain(self) -> bool:
        """Whether it is just the sum of its terms."""
        return self.weights is None and self.residual is None and self.scale == 1

    def compute(self) -> torch.Tensor:
        if not self._is_computed:
            self._launch(None, None)
        return self.terms[:, 0]

    def normalize(self, norm: RmsNorm) -> torch.Tensor:
        """Return the norm of the sum. The same launch computes the sum, which a later residual will need."""
        normed = self.target.empty(len(self.terms), self.terms.shape[2])
        self._launch(norm, normed)
        return normed

    @property
    def _is_computed(self) -> bool:
        return self.is_plain and self.terms.shape[1] == 1

    def _launch(self, norm: RmsNorm | None, normed: torch.Tensor | None) -> None:
        row_count, term_count, width = self.terms.shape
        total = None if self._is_computed else self.target.empty(row_count, width)
        run = len(norm.gain) if norm else _SUM_BLOCK
        block = next_power_of_2(run)
        block_runs = ceil_div(_SUM_BLOCK, block)
        self.target.launch(
            kernels.add_and_norm, (ceil_div(row_count * ceil_div(width, run), block_runs),),
            self.terms, self.weights, self.residual, norm and norm.gain, norm and norm.shift, total, normed, row_count,
            *self.terms.stride()[:2], 0 if self.residual is None else self.residual.stride(0), float(self.scale),
            norm.eps if norm else 0.0, WIDTH=width, RUN=run, TERMS=term_count, BLOCK_RUNS=block_runs, BLOCK=block,
            num_warps=min(block * block_runs // 256, 16),
        )  # fmt: skip
        if total is not None:
            self.terms, self.weights, self.residual, self.scale = total[:, None], None, None, 1.0


Rows = torch.Tensor | PendingSum
"""The result of an operation."""


def to_sum(target: Target, x: Rows) -> PendingSum:
    return x if isinstance(x, PendingSum) else PendingSum(target, x[:, None])


def add_rows(target: Target, residual: Rows, x: Rows) -> PendingSum:
    if isinstance(x, PendingSum) and x.residual is not None:
        x = x.compute()
    return replace(to_sum(target, x), residual=compute_rows(residual))


def scale_rows(x: Rows, factor: float) -> Rows:
    if isinstance(x, PendingSum) and x.residual is None:
        return replace(x, scale=x.scale * factor)
    return compute_rows(x) * factor


def compute_rows(x: Rows) -> torch.Tensor:
    return x.compute() if isinstance(x, PendingSum) else x


def get_terms(x: Rows) -> torch.Tensor:
    """Return [rows, count, width], whose sum over the middle axis is `x`."""
    return x.terms if isinstance(x, PendingSum) and x.is_plain else compute_rows(x)[:, None]
