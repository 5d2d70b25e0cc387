"""How routed experts are named and stored in an output checkpoint, so that transformers loads them.

These functions parse the names of layers whose role is `WeightRole.EXPERT`.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from lowbit.core.weight import Weight
from lowbit.formats.layouts.writer import LayerLayout
from lowbit.formats.safetensors.header import DTYPES, Entry
from lowbit.formats.safetensors.writer import StackSlot

type Projection = Literal["gate", "up", "down"]

PROJECTIONS: tuple[Projection, ...] = ("gate", "up", "down")
EXPERT_REGEX = r".*\.experts\.\d+(\.|$)"
"""A config's target for all routed experts."""
_TRANSFORMERS_NOTE = "transformers 5.27 does not load the experts of this checkpoint"
_PACKING_NOTE = "The int8 experts are packed in int32. For vLLM, write them with --unpacked-experts."
_DTYPE_NOTE = "transformers 5.27 runs the experts only in the type of their scales"
NOTE_PREFIXES = (_TRANSFORMERS_NOTE, _PACKING_NOTE, _DTYPE_NOTE)

_EXPERT = re.compile(r"(.+?)(?:\.(?:input|output)_linear)?\.experts\.\d+(\..+)?")
_PROJECTION = re.compile(r"(.+)\.experts\.(\d+)\.(gate_proj|up_proj|down_proj|w1|w2|w3)")
_STACKED_LAYER = re.compile(r"(.+)\.(experts\.gate_up_proj|experts\.down_proj|input_linear|output_linear)\[(\d+)\]")
_GATE_UP_STACK = re.compile(r"(.+)\.(?:experts\.gate_up_proj|input_linear\.weight)")
_MIXTRAL_NAMES = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


def get_moe_module(name: str) -> str | None:
    """Return the module that contains the expert's layer `name`, or None if the name has no expert index."""
    match = _EXPERT.fullmatch(name) or _STACKED_LAYER.fullmatch(name)
    return match[1] if match else None


def get_expert_layer_name(name: str, projection: Projection) -> str:
    """Return the name of an expert's projection as a separate layer. A `name` that is not in a stack is unchanged."""
    match = _STACKED_LAYER.fullmatch(name)
    return f"{match[1]}.experts.{match[3]}.{projection}_proj" if match else name


def split_stacked_weight(weight: Weight) -> list[Weight]:
    """Return one layer of `ModelSource.open_stacked` as an expert's separate layers. Any other weight is unchanged."""
    match = _STACKED_LAYER.fullmatch(weight.name)
    if not match:
        return [weight]
    if match[2] in ("experts.down_proj", "output_linear"):
        return [replace(weight, name=get_expert_layer_name(weight.name, "down"))]
    gate_rows = weight.rows // 2
    return [
        replace(weight.slice_rows(0, gate_rows), name=get_expert_layer_name(weight.name, "gate")),
        replace(weight.slice_rows(gate_rows, weight.rows), name=get_expert_layer_name(weight.name, "up")),
    ]


def get_output_name(name: str, model_type: str) -> str:
    """Return a layer's name on disk. transformers reads Mixtral's separate experts only as `w1` to `w3`."""
    if model_type != "mixtral":
        return name
    name = name.replace(".mlp.", ".block_sparse_moe.")
    module, _, projection = name.rpartition(".")
    return f"{module}.{_MIXTRAL_NAMES[projection]}" if projection in _MIXTRAL_NAMES else name


def stacks_float_experts(format: str, model_type: str) -> bool:
    """Return whether a module whose experts all stay float stores them stacked.

    transformers reads Granite's in no other way, and assumes that separate experts in compressed-tensors are quantized.
    """
    return format == "compressed-tensors" or (model_type == "granitemoe" and format != "modelslim")


def find_stack_slot(name: str, model_type: str) -> StackSlot | None:
    """Return the position in a stack of the expert's float layer `name`, or None if it is not a single projection."""
    match = _PROJECTION.fullmatch(name)
    if not match:
        return None
    is_down = match[3] in ("down_proj", "w2")
    if model_type == "granitemoe":
        stack = "output_linear.weight" if is_down else "input_linear.weight"
    else:
        stack = "experts.down_proj" if is_down else "experts.gate_up_proj"
    return StackSlot(f"{match[1]}.{stack}", int(match[2]), int(match[3] in ("up_proj", "w3")))


def list_stacked_layers(entries: Mapping[str, Entry], model_type: str) -> list[str]:
    """Return the layers in stacks of float experts, by the separate names under which vLLM looks for exclusions."""
    return [
        get_output_name(f"{match[1]}.experts.{index}.{projection}_proj", model_type)
        for name, entry in entries.items()
        if (match := _GATE_UP_STACK.fullmatch(name))
        for index in range(entry.shape[0])
        for projection in PROJECTIONS
    ]


def list_expert_notes(
    format: str,
    model_type: str,
    expert_layouts: Mapping[str, LayerLayout],
    float_experts: Collection[str],
    *,
    unpacked: bool,
) -> list[str]:
    """Return other engines' limitations in loading these quantized and float layers of experts."""
    layouts = set(expert_layouts.values())
    is_mixed = not set(map(get_moe_module, float_experts)).isdisjoint(map(get_moe_module, expert_layouts))
    notes = []
    if format == "modelslim" and (layouts or float_experts):
        notes.append(f"{_TRANSFORMERS_NOTE}: it does not read the format modelslim.")
    elif layouts and (reason := _find_unloadable_reason(format, model_type, layouts, is_mixed, unpacked)):
        notes.append(f"{_TRANSFORMERS_NOTE}: {reason}. It raises an error or initializes them randomly.")
    input_schemes = filter(None, (layout.scheme.activations for layout in layouts))
    is_dynamic_int8 = any(inputs.kind == "int" and not inputs.static for inputs in input_schemes)  # vLLM has no static
    if format == "compressed-tensors" and is_dynamic_int8 and packs_experts(model_type, unpacked=unpacked):
        notes.append(_PACKING_NOTE)
    return notes


def list_dtype_notes(entries: Mapping[str, Entry], experts: Collection[str], model_dtype: np.dtype[Any]) -> list[str]:
    """Return a note if any of `experts` is packed, with scales that `model_dtype` cannot represent."""
    packed_experts = (name for name in experts if f"{name}.weight_packed" in entries)
    dtypes = {DTYPES[entries[f"{name}.weight_scale"].dtype] for name in packed_experts}
    return [f'{_DTYPE_NOTE}: pass dtype="{name}".' for name in sorted(dtype.name for dtype in dtypes - {model_dtype})]


def packs_experts(model_type: str, *, unpacked: bool) -> bool:
    """Return whether int8 experts with quantized inputs are packed, which transformers needs and vLLM cannot read."""
    return not unpacked and model_type != "granitemoe"


def _find_unloadable_reason(
    format: str, model_type: str, layouts: set[LayerLayout], is_mixed: bool, unpacked: bool
) -> str | None:
    layout = next(iter(layouts))
    if model_type == "granitemoe":
        return "it reads Granite's experts only in float, as --ignore experts leaves them"
    if format != "compressed-tensors":
        return f"it has no code of its own for experts in the format {format}, as it has for compressed-tensors"
    if is_mixed:
        return "it needs the experts of a block to be all quantized or all float"
    if len(layouts) > 1:
        return "it applies one scheme to all experts"
    if not layout.symmetric:
        return "it does not read their zero points, which only a symmetric scheme such as w4a16 avoids"
    if layout.act_order:
        return "it does not read their group indices (act-order)"
    if layout.scheme.kind == "fp8":
        return "it reads FP8 experts only with a scale for each output" if layout.scheme.group_size else None
    return "it reads int8 experts only when packed" if unpacked and layout.scheme.activations else None
