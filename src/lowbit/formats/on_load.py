"""The `quantization` option: quantizing a float checkpoint as it loads, or asserting a checkpoint's format."""

from dataclasses import dataclass, replace

from lowbit.core.errors import LowbitError
from lowbit.core.quantization import round_to_nearest
from lowbit.core.scheme import Scheme
from lowbit.core.source import ModelSource
from lowbit.core.weight import TensorRef, Weight, WeightRef, WeightRole
from lowbit.formats.source import Checkpoint

GROUP_SIZE = 64

_BITS = {"w4a16": 4, "w8a16": 8}
_VISION_BITS = 8  # an encoder is small, decoding never reads it, and 4 bits change its output by a quarter
_ASSERTED_FORMATS = {
    **dict.fromkeys(("awq", "awq_marlin", "auto_awq"), ("awq",)),
    **dict.fromkeys(("gptq", "gptq_marlin", "auto_gptq"), ("gptq",)),
    "moe_wna16": ("awq", "gptq"),
    "compressed-tensors": ("compressed-tensors",),
    "fp8": ("fp8",),
    **dict.fromkeys(("ascend", "modelslim"), ("modelslim",)),
}


@dataclass(frozen=True)
class AppliedQuantization:
    source: ModelSource
    weight_only: bool
    label: str


def apply_quantization(checkpoint: Checkpoint, quantization: str | None, num_threads: int) -> AppliedQuantization:
    requested = str(quantization).lower()
    actual = checkpoint.format
    if requested in _BITS:
        if actual != "float":
            raise LowbitError(
                f"Quantization '{requested}' rounds a float checkpoint, but this one is already quantized ({actual}). "
                "Leave the option out, or use the float model."
            )
        source = _QuantizingSource(checkpoint, _BITS[requested], num_threads)
        return AppliedQuantization(source, weight_only=True, label=f"{requested}, rounded on load")
    if requested != "none" and requested not in _ASSERTED_FORMATS:
        raise LowbitError(
            f"Unknown quantization {quantization!r}. Use w4a16 or w8a16 to round a float checkpoint, or leave it out: "
            f"the format is detected. These only assert it: {', '.join(_ASSERTED_FORMATS)}."
        )
    if requested != "none" and actual not in _ASSERTED_FORMATS[requested]:
        hint = "Use w4a16 or w8a16 to round it as it loads" if actual == "float" else "Leave the option out"
        raise LowbitError(f"Quantization '{requested}' was requested, but the checkpoint's format is {actual}. {hint}.")
    return AppliedQuantization(checkpoint, checkpoint.weight_only, actual)


@dataclass(frozen=True)
class _QuantizingSource:
    """A `ModelSource` that quantizes the projections of a float one, a slice at a time, as they are loaded."""

    source: ModelSource
    bits: int
    num_threads: int

    def has_tensor(self, name: str) -> bool:
        return self.source.has_tensor(name)

    def open_tensor(self, name: str, shape: tuple[int, ...]) -> TensorRef:
        return self.source.open_tensor(name, shape)

    def open_weight(self, module: str, shape: tuple[int, ...], role: WeightRole, *, bias: bool = False) -> WeightRef:
        return self._quantize_ref(self.source.open_weight(module, shape, role, bias=bias))

    def open_stacked(self, module: str, count: int, shape: tuple[int, int], role: WeightRole) -> list[WeightRef]:
        return [self._quantize_ref(ref) for ref in self.source.open_stacked(module, count, shape, role)]

    def skip_tensors(self, name: str) -> None:
        self.source.skip_tensors(name)

    def _quantize_ref(self, ref: WeightRef) -> WeightRef:
        match ref.role:
            case WeightRole.LINEAR | WeightRole.EXPERT:
                bits = self.bits
            case WeightRole.VISION:
                bits = _VISION_BITS
            case _:
                return ref

        def load_slice(rows: range, columns: range) -> Weight:
            return round_to_nearest(ref.load_slice(rows, columns), bits, GROUP_SIZE, self.num_threads)

        scheme = Scheme("int", bits, GROUP_SIZE)
        return replace(
            ref, scheme=scheme, num_bytes=scheme.estimate_bytes(ref.rows, ref.columns), load_slice=load_slice
        )
