"""A format's writer: how it encodes one layer as tensors, and describes all layers in the JSON files."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from lowbit.core.arrays import Array
from lowbit.core.errors import LowbitError
from lowbit.core.scheme import ActivationQuantization, Scheme
from lowbit.core.weight import Weight, WeightRole

HEAD_MODULE = "lm_head"
"""The head's name in transformers' memory. A config must list it even if it is tied, and so is not stored."""
BLOCK_ROWS = 128
ANY_PARENT = r"(.*\.)?"
"""A regular expression for the components, if any, before a name."""

# A multimodal wrapper's language model: `language_model.model` on disk and in vLLM, and
# `model.language_model` in transformers' memory.
_WRAPPED_PREFIX = "language_model.model."


@dataclass(frozen=True)
class LayerLayout:
    """What a config states about a quantized layer. The field names are stored in each shard's metadata."""

    scheme: Scheme
    symmetric: bool = True
    act_order: bool = False
    symmetric_inputs: bool = True
    blocks: bool = False
    """Each `BLOCK_ROWS` outputs share their scales."""

    @classmethod
    def from_weight(cls, weight: Weight) -> "LayerLayout":
        scheme = weight.scheme
        scales = get_scales(weight)
        has_blocks = bool(scheme.kind == "fp8" and scheme.group_size) and np.array_equal(
            scales, scales[::BLOCK_ROWS].repeat(BLOCK_ROWS, axis=0)[: weight.rows]
        )
        # Layers whose input zero point happens to be 0 get no separate group: many versions of vLLM give a fused layer
        # the group of "Linear" regardless of the targets, and would then use a zero point that was never loaded.
        has_input_zero = bool(scheme.activations and scheme.activations.static and scheme.activations.kind == "int")
        return cls(scheme, weight.zeros is None, weight.group_index is not None, not has_input_zero, has_blocks)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "LayerLayout":
        activation_fields = fields["scheme"]["activations"]
        activations = ActivationQuantization(**activation_fields) if activation_fields else None
        return replace(cls(**fields), scheme=replace(Scheme(**fields["scheme"]), activations=activations))


class LayerSpec(NamedTuple):
    """What decides whether a format can store a quantized layer."""

    role: WeightRole
    layout: LayerLayout
    rows: int
    columns: int


class Manifest(NamedTuple):
    """The contents of a written checkpoint, for its JSON files."""

    layouts: Mapping[str, LayerLayout]
    """The quantized layers."""
    float_layers: list[str]
    """The linear layers that stay float."""
    roles: Mapping[str, WeightRole]
    """The layers that the model uses. A float layer that it skips has no role."""
    tensor_names: list[str]

    def get_default_layout(self) -> LayerLayout:
        """Return the most frequent layout."""
        return Counter(self.layouts.values()).most_common(1)[0][0]


class Writer(Protocol):
    name: str
    file_stem: str
    """The prefix of the safetensors files' names."""

    def find_unsupported_reason(self, layer: LayerSpec, first_layout: LayerLayout) -> str | None:
        """Return why the format cannot store `layer` in a checkpoint that also has a layer of `first_layout`."""

    def encode_weight(self, weight: Weight, role: WeightRole, dtype: np.dtype[Any]) -> dict[str, Array]:
        """Return the layer's tensors, except the bias, by the suffixes of their names. `dtype` is the model's."""

    def build_json_files(self, manifest: Manifest) -> dict[str, dict[str, Any]]:
        """Return JSON files by name. Under "config.json" are the keys to add to it."""


def make_unsupported_layer_error(format: str, name: str, reason: str) -> LowbitError:
    hint = "Keep the format that it has" if format == "compressed-tensors" else "Use the format compressed-tensors"
    return LowbitError(f"The format {format} cannot hold {name}: {reason}. {hint}.")


def get_scales(weight: Weight) -> Array:
    assert weight.scales is not None
    return weight.scales


def get_zeros(weight: Weight) -> Array:
    if weight.zeros is None:
        return np.full(get_scales(weight).shape, 2 ** (weight.scheme.bits - 1), np.uint8)
    return weight.zeros


def cast_losslessly(values: Array, dtype: np.dtype[Any]) -> Array:
    """Return `values` in `dtype` if that changes none of them, and otherwise in float32."""
    exact = values.astype(np.float32)
    with np.errstate(over="ignore"):
        converted = exact.astype(dtype)
    return converted if np.array_equal(converted.astype(np.float32), exact, equal_nan=True) else exact


def get_float16_scales(format: str, weight: Weight) -> Array:
    scales = get_scales(weight)
    converted = cast_losslessly(scales, np.dtype(np.float16))
    if converted.dtype != np.float16:
        with np.errstate(over="ignore"):
            example = converted[converted.astype(np.float16) != converted][0]
        reason = f"{scales.dtype} scales such as {example:.4g} would change in float16, the only type it has"
        raise make_unsupported_layer_error(format, weight.name, reason)
    return converted


def describe_partial_group(layer: LayerSpec) -> str | None:
    """Return the reason to refuse a layer whose last group is short, or None if it is not."""
    group_size = layer.layout.scheme.group_size
    if group_size and layer.columns % group_size:
        return f"its {layer.columns} inputs are not whole groups of {group_size}"
    return None


def get_name_suffix(name: str) -> str:
    """Return the end of a layer's name that is the same on disk and in each engine's memory."""
    return name.removeprefix(_WRAPPED_PREFIX).removeprefix("model.")


def make_name_pattern(name: str) -> str:
    """Return a regular expression for a layer, under its name on disk or in any engine's memory."""
    parent = rf"{ANY_PARENT}language_model\.(model\.)?" if name.startswith(_WRAPPED_PREFIX) else ANY_PARENT
    return f"{parent}{re.escape(get_name_suffix(name))}$"
