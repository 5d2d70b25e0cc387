"""Activations of all calibration tokens at once, in the original model and in the partly quantized one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

CHUNK_ROWS = 1024

type FoldFunction = Callable[[Tensor], Tensor]
"""Makes the producer of some activations divide each channel by a factor. Returns the factors as they are stored."""


@dataclass(eq=False)
class Activations:
    """Two streams of [T, size]. Iterating yields both."""

    original: Tensor
    """It may have only the first samples' rows, if it is needed only to measure the error."""
    quantized: Tensor
    """Computed through all layers that have been quantized so far."""
    fold_scales: FoldFunction | None = None
    divisors: Tensor | None = None
    """What the written model divides these activations by. The streams stay undivided."""

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.original, self.quantized))

    def compute_error(self) -> float:
        """Return the mean over tokens of the relative L2 distance between the streams."""

        def compute_token_errors(original: Tensor, quantized: Tensor) -> Tensor:
            squared_errors = (original - quantized).float().square().sum(dim=1)
            squared_norms = original.float().square().sum(dim=1)
            return (squared_errors / squared_norms.clamp(min=1e-30)).sqrt()

        quantized = self.quantized[: len(self.original)]
        return float(map_rows(compute_token_errors, torch.float32, self.original, quantized).mean())


def map_streams(function: Callable[..., Tensor], *inputs: Activations) -> Activations:
    """Apply `function` to the original streams of `inputs`, and to their quantized streams."""
    return Activations(function(*(x.original for x in inputs)), function(*(x.quantized for x in inputs)))


def split_rows(num_rows: int) -> Iterator[slice]:
    return (slice(start, start + CHUNK_ROWS) for start in range(0, max(num_rows, 1), CHUNK_ROWS))


def map_rows(function: Callable[..., Tensor], dtype: torch.dtype, *inputs: Tensor) -> Tensor:
    """Apply `function` to `CHUNK_ROWS` rows at a time, so that its intermediate values stay in the CPU's cache."""
    output = None
    for rows in split_rows(len(inputs[0])):
        values = function(*(x[rows] for x in inputs))
        if output is None:
            output = values.new_empty(len(inputs[0]), *values.shape[1:], dtype=dtype)
        output[rows] = values
    assert output is not None
    return output
