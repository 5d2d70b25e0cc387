"""Plain FP8 (`quant_method: "fp8"`), as DeepSeek, Qwen, AutoFP8 and transformers write it."""

from dataclasses import replace

from lowbit.core.config import Config
from lowbit.core.scheme import FP8_MAX, ActivationQuantization, Scheme
from lowbit.formats.layouts.reader import LayerTensors, StoredLayer
from lowbit.formats.layouts.settings import read_block_shape, read_choice, require_unset
from lowbit.formats.safetensors.store import FLOAT_DTYPES


class Fp8Reader:
    name = "fp8"
    weight_only = False

    def __init__(self, settings: Config) -> None:
        read_choice(settings, "fmt", ["e4m3"], "e4m3")
        read_choice(settings, "scale_fmt", ["float"], "float")
        require_unset(settings, "kv_cache_scheme")
        self._is_static = read_choice(settings, "activation_scheme", ["dynamic", "static"], "dynamic") == "static"
        self._block_shape = read_block_shape(settings, "weight_block_size") if "weight_block_size" in settings else None

    def open_layer(self, tensors: LayerTensors) -> StoredLayer | None:
        if tensors.get_dtype("weight") in FLOAT_DTYPES:
            return None
        codes = tensors.open_tensor("weight", ["F8_E4M3"], tensors.rows, tensors.columns)
        scale_suffix = self._find_scale_suffix(tensors)
        is_per_tensor = tensors.count_values(scale_suffix) == 1
        block_rows, group_size = self._block_shape or (None if is_per_tensor else 1, None)
        activations = ActivationQuantization("fp8", self._is_static, None if self._is_static else group_size, FP8_MAX)
        layer = StoredLayer(
            Scheme("fp8", 8, group_size, activations),
            codes.read_slice,
            tensors.open_scales(scale_suffix, block_rows, group_size),
        )
        if not self._is_static:
            return layer
        input_suffix = "activation_scale" if tensors.has_tensor("activation_scale") else "input_scale"
        return replace(layer, read_input_scale=tensors.open_input_scale(input_suffix))

    def _find_scale_suffix(self, tensors: LayerTensors) -> str:
        """Despite its name, `weight_scale_inv` is a multiplier too."""
        if self._block_shape:
            return "weight_scale" if tensors.has_tensor("weight_scale") else "weight_scale_inv"
        return "weight_scale_inv" if tensors.has_tensor("weight_scale_inv") else "weight_scale"
