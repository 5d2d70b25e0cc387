"""The schemes and methods of `quantize`."""

from dataclasses import dataclass

from lowbit.core.quantization import QuantizationGrid
from lowbit.core.scheme import FP8_MAX, ActivationQuantization, Scheme

SCHEMES = {
    "w4a16": Scheme("int", 4),
    "w4a16-asym": Scheme("int", 4),
    "w8a16": Scheme("int", 8),
    "w8a8": Scheme("int", 8, activations=ActivationQuantization("int")),
    "w8a8-static": Scheme("int", 8, activations=ActivationQuantization("int", static=True)),
    "fp8": Scheme("fp8", 8, activations=ActivationQuantization("fp8", peak=FP8_MAX)),
}
"""The weight-only schemes also take a group size."""

METHODS = ("auto", "gptq", "awq", "rtn")


@dataclass(frozen=True)
class Recipe:
    grid: QuantizationGrid
    method: str

    @property
    def smooths_inputs(self) -> bool:
        activations = self.grid.scheme.activations
        return activations is not None and activations.kind == "int"

    @property
    def has_static_inputs(self) -> bool:
        activations = self.grid.scheme.activations
        return activations is not None and activations.static

    @property
    def corrects_error(self) -> bool:
        """Whether each layer compensates for the earlier ones, which needs the original activations of all samples."""
        return self.method == "auto"
