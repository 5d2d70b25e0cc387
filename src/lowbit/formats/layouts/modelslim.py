"""msModelSlim's W8A8 and W8A8_DYNAMIC, for Ascend."""

from typing import Any

import numpy as np

from lowbit.core.arrays import BFLOAT16, Array
from lowbit.core.config import Config
from lowbit.core.errors import LowbitError
from lowbit.core.scheme import ActivationQuantization, Scheme
from lowbit.core.weight import Weight, WeightRole
from lowbit.formats.layouts.packing import pack_signed, unpack_signed
from lowbit.formats.layouts.reader import LayerTensors, StoredLayer, StoredTensor
from lowbit.formats.layouts.settings import make_unsupported_error, require_unset
from lowbit.formats.layouts.writer import (
    HEAD_MODULE,
    LayerLayout,
    LayerSpec,
    Manifest,
    cast_losslessly,
    get_scales,
    make_unsupported_layer_error,
)
from lowbit.formats.safetensors.store import FLOAT_DTYPES

_TYPES = ("FLOAT", "W8A8", "W8A8_DYNAMIC")


class ModelSlimReader:
    name = "modelslim"
    weight_only = False

    def __init__(self, description: Config) -> None:
        require_unset(description, "kv_cache_type", "kv_quant_type", "fa_quant_type")
        for key, value in description.values.items():
            if "." in key and value not in _TYPES:
                raise make_unsupported_error(description, key, " or ".join(_TYPES))
        self._description = description

    def open_layer(self, tensors: LayerTensors) -> StoredLayer | None:
        if tensors.get_dtype("weight") in FLOAT_DTYPES:
            return None
        quantization_type = self._description.get(tensors.get_tensor_name("weight"), str)
        if quantization_type == "FLOAT":
            raise tensors.make_error("weight", f"is not float, though {self._description.origin} says so")
        values = tensors.open_tensor("weight", ["I8"], tensors.rows, tensors.columns)
        offsets = tensors.open_optional("weight_offset", ("I8", "I32", *FLOAT_DTYPES), tensors.rows)

        def read_codes(rows: range, columns: range) -> Array:
            if offsets and offsets.read_all().any():
                hint = "Quantize the weights symmetrically"
                raise tensors.make_error("weight_offset", "is not zero, as W8A8 needs", hint)
            return pack_signed(values.read_slice(rows, columns), 8)

        scheme = Scheme("int", 8, None, ActivationQuantization("int", static=quantization_type == "W8A8"))
        if quantization_type != "W8A8":
            return StoredLayer(scheme, read_codes, tensors.open_scales("weight_scale", 1, None))
        static = _StaticParameters(tensors, values)
        return StoredLayer(
            scheme, read_codes, static.read_scales, read_input_scale=static.read_input_scale, read_bias=static.read_bias
        )


class _StaticParameters:
    """Decodes `y = (xq @ weight.T + quant_bias) * deq_scale`, where `quant_bias` includes the input's zero point."""

    def __init__(self, tensors: LayerTensors, values: StoredTensor) -> None:
        self._tensors = tensors
        self._values = values
        self.read_input_scale = tensors.open_input_scale("input_scale", "input_offset")
        self._deq_scale = tensors.open_tensor("deq_scale", ("I64", *FLOAT_DTYPES), tensors.rows)
        self._quant_bias = tensors.open_tensor("quant_bias", ["I32"], tensors.rows)
        self._weight_scale = tensors.open_optional("weight_scale", FLOAT_DTYPES, tensors.rows)
        self._float_bias = tensors.open_optional("bias", FLOAT_DTYPES, tensors.rows)

    def read_scales(self) -> Array:
        input_scale, _ = self.read_input_scale()
        deq_scale = self._read_deq_scale()
        with np.errstate(all="ignore"):
            scales = (deq_scale / input_scale).astype(np.float32)
        self._require_finite(scales)
        if self._weight_scale:  # where `deq_scale` is its product, it avoids the division's rounding error
            stored = self._weight_scale.read_all().astype(np.float32)
            scales = np.where(_compute_deq_scale(stored, input_scale) == deq_scale, stored, scales)
        return scales[:, None]

    def read_bias(self, rows: range) -> Array | None:
        _, input_zero = self.read_input_scale()
        row_sums = self._values.read_slice(rows, range(self._tensors.columns)).sum(axis=1, dtype=np.int32)
        quant_bias = self._quant_bias.read_all()[rows.start : rows.stop]
        steps = quant_bias.astype(np.int64) + input_zero * row_sums.astype(np.int64)
        with np.errstate(all="ignore"):
            bias = (steps * self._read_deq_scale()[rows.start : rows.stop]).astype(np.float32)
        self._require_finite(bias)
        if self._float_bias:
            self._float_bias.read_all()  # only validated: `quant_bias` already includes it
        return bias if bias.any() else None

    def _read_deq_scale(self) -> Array:
        """Return float64 [N]. In int64 it is stored as the bits of a float32."""
        deq_scale = self._deq_scale.read_all()
        if deq_scale.dtype == np.int64:
            deq_scale = deq_scale.astype(np.uint32).view(np.float32)
        with np.errstate(invalid="ignore"):
            return deq_scale.astype(np.float64)

    def _require_finite(self, values: Array) -> None:
        if not np.isfinite(values).all():
            problem = "gives non-finite values (NaN or infinity)"
            raise self._tensors.make_error("deq_scale", problem, "Quantize the model again")


class ModelSlimWriter:
    name = "modelslim"
    file_stem = "quant_model_weights"

    def find_unsupported_reason(self, layer: LayerSpec, first_layout: LayerLayout) -> str | None:
        scheme = layer.layout.scheme
        inputs = scheme.activations
        if (scheme.kind, scheme.bits, scheme.group_size) != ("int", 8, None) or not inputs or inputs.group_size:
            return f"it is {scheme}, and msModelSlim has only int8 per channel with int8 inputs, static or per token"
        if not layer.layout.symmetric:
            return "its weights have zero points, which msModelSlim's W8A8 leaves out"
        if layer.role == WeightRole.EMBEDDING:
            return "it is quantized, and msModelSlim keeps the embedding in float"
        return None

    def encode_weight(self, weight: Weight, role: WeightRole, dtype: np.dtype[Any]) -> dict[str, Array]:
        values = unpack_signed(weight.codes, weight.columns)
        scales = cast_losslessly(get_scales(weight), dtype)
        tensors = {"weight": values, "weight_scale": scales, "weight_offset": np.zeros_like(scales)}
        if _get_quantization_type(weight.scheme) != "W8A8":
            return tensors
        deq_scale = _compute_deq_scale(scales[:, 0], weight.input_scale)
        steps = -weight.input_zero * values.sum(axis=1, dtype=np.float64)
        with np.errstate(all="ignore"):
            if weight.bias is not None:
                steps += np.rint(np.where(weight.bias == 0, 0, weight.bias / deq_scale.astype(np.float64)))
            if np.isfinite(deq_scale).all() and not (np.abs(steps) < 2**31).all():
                reason = "its bias divided by deq_scale overflows the int32 quant_bias"
                raise make_unsupported_layer_error(self.name, weight.name, reason)
        return tensors | {
            "input_scale": cast_losslessly(np.array([weight.input_scale]), dtype),
            "input_offset": np.array([weight.input_zero], dtype),
            "deq_scale": deq_scale if dtype == BFLOAT16 else _encode_as_int64(weight.name, deq_scale),
            "quant_bias": np.nan_to_num(steps).astype(np.int32),
        }

    def build_json_files(self, manifest: Manifest) -> dict[str, dict[str, Any]]:
        types = {name: _get_quantization_type(layout.scheme) for name, layout in manifest.layouts.items()}
        description = {"version": "1.0.0", "model_quant_type": min(types.values())}
        # vllm-ascend looks up every layer, including a tied head.
        for name in sorted({*manifest.tensor_names, f"{HEAD_MODULE}.weight"}):
            module, _, suffix = name.rpartition(".")
            description[name] = "FLOAT" if suffix == "bias" else types.get(module, "FLOAT")
        return {"config.json": {}, "quant_model_description.json": description}


def _get_quantization_type(scheme: Scheme) -> str:
    return "W8A8" if scheme.activations and scheme.activations.static else "W8A8_DYNAMIC"


def _compute_deq_scale(weight_scale: Array, input_scale: float) -> Array:
    with np.errstate(over="ignore"):
        return weight_scale.astype(np.float32) * np.float32(input_scale)


def _encode_as_int64(name: str, deq_scale: Array) -> Array:
    if not np.isfinite(deq_scale).all():  # as integers they would pass the check that every float tensor gets
        raise LowbitError(f"The scales of {name} would hold NaN or infinity. Check the weights and calibration data.")
    return deq_scale.view(np.uint32).astype(np.int64)
