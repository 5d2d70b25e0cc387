"""How a layer's weights are stored and its inputs quantized, independent of the file format."""

from dataclasses import dataclass
from typing import Literal

from lowbit.core.arrays import ceil_div

FP8_MAX = 448.0


@dataclass(frozen=True)
class ActivationQuantization:
    """The quantization of a layer's inputs to 8 bits: `clamp(round(x / scale + zero))`, half to even."""

    kind: Literal["int", "fp8"]
    static: bool = False
    """Static uses the weight's `input_scale` and `input_zero`. Dynamic uses `max|x| / peak`, and no zero point."""
    group_size: int | None = None
    """Consecutive inputs that share a dynamic scale. None is the whole token."""
    peak: float = 127.0
    """The code of `max|x|`: 127 or 127.5 for integers, depending on the format, or `FP8_MAX`. Shards store this key."""

    def __str__(self) -> str:
        granularity = "static" if self.static else f"per {self.group_size or 'token'}"
        return f"{'int8' if self.kind == 'int' else 'fp8'} inputs, {granularity}"


@dataclass(frozen=True)
class Scheme:
    kind: Literal["float", "int", "fp8"]
    bits: int
    """4 or 8 for integers, 8 for fp8, and 16 or 32 for floats."""
    group_size: int | None = None
    """Inputs that share a weight scale; the last group may be short. None is the whole row."""
    activations: ActivationQuantization | None = None
    """What the checkpoint declares, of the same kind as the weights. None is weight-only."""

    def get_group_slice(self, start: int, stop: int) -> slice:
        """Return the groups of inputs `start` to `stop`."""
        return slice(start // self.group_size, ceil_div(stop, self.group_size)) if self.group_size else slice(None)

    def estimate_bytes(self, rows: int, columns: int) -> int:
        """Return the size of a layer's codes and scales, assuming 16-bit scales."""
        num_groups = 0 if self.kind == "float" else ceil_div(columns, self.group_size or columns)
        return rows * (ceil_div(columns * self.bits, 8) + 2 * num_groups)

    def __str__(self) -> str:
        if self.kind == "float":
            return f"{self.bits}-bit float"
        weights = "fp8" if self.kind == "fp8" else f"int{self.bits}"
        granularity = f"in groups of {self.group_size}" if self.group_size else "per channel"
        return f"{weights} {granularity}" + (f" with {self.activations}" if self.activations else "")
