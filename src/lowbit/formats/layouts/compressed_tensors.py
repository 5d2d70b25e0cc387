"""compressed-tensors, as llm-compressor writes it."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lowbit.core.arrays import Array, ceil_div, pack_fields
from lowbit.core.config import Config
from lowbit.core.scheme import FP8_MAX, ActivationQuantization, Scheme
from lowbit.core.weight import Weight, WeightRole
from lowbit.formats.experts import EXPERT_REGEX
from lowbit.formats.layouts.packing import (
    count_words,
    pack_signed,
    read_packed_columns,
    unpack_codes,
    unpack_signed,
)
from lowbit.formats.layouts.reader import LayerTensors, StoredLayer
from lowbit.formats.layouts.settings import (
    make_unsupported_error,
    read_block_shape,
    read_choice,
    require_unset,
)
from lowbit.formats.layouts.writer import (
    BLOCK_ROWS,
    HEAD_MODULE,
    LayerLayout,
    LayerSpec,
    Manifest,
    cast_losslessly,
    describe_partial_group,
    get_scales,
    make_name_pattern,
)
from lowbit.formats.patterns import LayerPatterns
from lowbit.formats.safetensors.store import FLOAT_DTYPES

_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision", "dense")


@dataclass(frozen=True)
class _ConfigGroup:
    """One entry of `config_groups`."""

    scheme: Scheme
    block_rows: int | None
    symmetric: bool
    act_order: bool
    symmetric_inputs: bool


def _parse_group(group: Config) -> _ConfigGroup:
    read_choice(group, "format", _FORMATS, "dense")
    require_unset(group, "output_activations")
    if "weights" not in group:
        raise make_unsupported_error(group, "weights", "quantized weights in every group")
    weights = group.section("weights")
    inputs = group.section("input_activations")
    kind = read_choice(weights, "type", ["int", "float"], "int")
    bits = read_choice(weights, "num_bits", [8] if kind == "float" else [2, 3, 4, 8], 8)
    read_choice(weights, "dynamic", [False], False)
    block_rows, group_size = _parse_granularity(weights, "tensor", "channel", "group", "block")
    symmetric = read_choice(weights, "symmetric", [True] if kind == "float" else [True, False], True)
    activations = _parse_activations(inputs, kind) if inputs.values else None
    return _ConfigGroup(
        scheme=Scheme("fp8" if kind == "float" else "int", bits, group_size, activations),
        block_rows=block_rows,
        symmetric=symmetric,
        act_order=str(weights.values.get("actorder")).lower() in ("group", "dynamic", "true"),
        symmetric_inputs=inputs.get("symmetric", bool, True),
    )


def _parse_granularity(arguments: Config, *strategies: str) -> tuple[int | None, int | None]:
    """Return the numbers of rows and of columns that share a scale. None is all of them."""
    group_size = arguments.get("group_size", int, 0)
    default_strategy = "group" if group_size > 0 else "channel" if group_size else "tensor"
    match read_choice(arguments, "strategy", strategies, default_strategy):
        case "group":
            return 1, arguments.size("group_size")
        case "block":
            return read_block_shape(arguments, "block_structure")
        case "tensor":
            return None, None
    return 1, None


def _parse_activations(inputs: Config, kind: str) -> ActivationQuantization:
    read_choice(inputs, "type", [kind], "int")
    read_choice(inputs, "num_bits", [8], 8)
    is_dynamic = inputs.get("dynamic", bool, False)
    if (is_dynamic or kind == "float") and not inputs.get("symmetric", bool, True):
        raise make_unsupported_error(inputs, "symmetric", "symmetric activations, or static int8 ones")
    strategies = ("token", "group") if is_dynamic else ("tensor",)
    _, group_size = _parse_granularity(inputs, *strategies)
    if kind == "float":
        return ActivationQuantization("fp8", not is_dynamic, group_size, FP8_MAX)
    if is_dynamic:
        return ActivationQuantization("int", False, group_size, 127.5)
    return ActivationQuantization("int", static=True)


class CompressedTensorsReader:
    name = "compressed-tensors"

    def __init__(self, settings: Config) -> None:
        read_choice(settings, "format", _FORMATS, "dense")
        sparsity = settings.section("sparsity_config")
        if sparsity.values:
            read_choice(sparsity, "format", ["dense"])  # its zeros are stored like any other value
        require_unset(settings, "kv_cache_scheme", "transform_config")
        # config.json counts only the experts that remain after pruning.
        read_choice(settings.section("moe_sparsity_config"), "method", ["prune"], "prune")
        self._groups_by_target: dict[str, _ConfigGroup] = {}
        sections = settings.section("config_groups")
        for section in map(sections.section, sections.values):
            targets = section.get("targets", list)
            if not all(isinstance(target, str) for target in targets):
                raise section.error("targets", "must be a list of names")
            self._groups_by_target.update(dict.fromkeys(targets, _parse_group(section)))
        # If several match, the library takes the first in alphabetical order.
        regex_targets = sorted(target for target in self._groups_by_target if target.startswith("re:"))
        rules = ((target.removeprefix("re:"), self._groups_by_target[target]) for target in regex_targets)
        self._patterns = LayerPatterns(sections, "targets", rules)
        self._groups = set(self._groups_by_target.values())
        self.weight_only = bool(self._groups) and not any(group.scheme.activations for group in self._groups)

    def open_layer(self, tensors: LayerTensors) -> StoredLayer | None:
        if not tensors.has_tensor("weight_packed") and tensors.get_dtype("weight") in FLOAT_DTYPES:
            if tensors.has_tensor("weight_scale"):
                hint = "Save the model with save_compressed=True"
                raise tensors.make_error("weight", "is float, yet has scales", hint)
            return None
        group = self._find_group(tensors)
        group_size = group.scheme.group_size
        layer = StoredLayer(
            group.scheme,
            read_scales=tensors.open_scales("weight_scale", group.block_rows, group_size),
            read_codes=_open_codes(tensors, group.scheme),
            read_zeros=_open_zeros(tensors, group),
            read_input_scale=_open_input_scale(tensors, group),
        )
        if not group.act_order and not tensors.has_tensor("weight_g_idx"):
            return layer
        # The library reads an index that was never initialized as consecutive groups.
        return replace(layer, read_group_index=tensors.open_group_index("weight_g_idx", group_size, unset_value=-1))

    def _find_group(self, tensors: LayerTensors) -> _ConfigGroup:
        """A name takes precedence over a pattern, and a pattern over the class. The tensors override `ignore`."""
        group = (
            self._groups_by_target.get(tensors.name)
            or self._groups_by_target.get(tensors.alias)
            or self._patterns.find_value(tensors)
            or self._groups_by_target.get("Embedding" if tensors.role == WeightRole.EMBEDDING else "Linear")
        )
        # Targets may name a custom class of the writer, or a module by its name in memory.
        candidates = {group} if group else self._groups
        if len(candidates) != 1:
            raise tensors.make_error("weight_scale", "belongs to a layer that no entry of 'config_groups' targets")
        return next(iter(candidates))


def _open_symmetric_zeros(tensors: LayerTensors, suffix: str) -> Callable[[], None]:
    """Return a check that the zero points are absent or zero. Older versions store them for symmetric schemes too."""
    name = tensors.get_tensor_name(suffix)
    tensors.store.mark_opened(name)

    def check_zeros() -> None:
        if tensors.has_tensor(suffix) and not tensors.store.is_zero(name):
            raise tensors.make_error(suffix, "is not zero, though the config says 'symmetric'")

    return check_zeros


def _open_input_scale(tensors: LayerTensors, group: _ConfigGroup) -> Callable[[], tuple[float, int]]:
    activations = group.scheme.activations
    is_static = activations is not None and activations.static
    if is_static and not group.symmetric_inputs:
        return tensors.open_input_scale("input_scale", "input_zero_point")
    check_zeros = _open_symmetric_zeros(tensors, "input_zero_point")
    read_static_scale = tensors.open_input_scale("input_scale") if is_static else None

    def read_input_scale() -> tuple[float, int]:
        check_zeros()
        return read_static_scale() if read_static_scale else (1.0, 0)

    return read_input_scale


def _open_codes(tensors: LayerTensors, scheme: Scheme) -> Callable[[range, range], Array]:
    if scheme.kind == "fp8":
        return tensors.open_tensor("weight", ["F8_E4M3"], tensors.rows, tensors.columns).read_slice
    if tensors.has_tensor("weight_packed"):
        return _open_packed_codes(tensors, scheme.bits)
    values = tensors.open_tensor("weight", ["I8"], tensors.rows, tensors.columns)

    def read_codes(rows: range, columns: range) -> Array:
        signed = values.read_slice(rows, columns)
        _check_signed_range(tensors, "weight", signed, scheme.bits)
        return pack_signed(signed, scheme.bits)

    return read_codes


def _open_packed_codes(tensors: LayerTensors, bits: int) -> Callable[[range, range], Array]:
    shape = [tensors.rows, tensors.columns]
    if tensors.stack_size is not None:
        shape.insert(0, tensors.stack_size)
    shape_tensor = replace(tensors, stack_size=None).open_optional("weight_shape", ("I64", "I32"), len(shape))
    packed = tensors.open_words("weight_packed", tensors.rows, count_words(tensors.columns, bits))

    def read_codes(rows: range, columns: range) -> Array:
        stored_shape = shape_tensor.read_all().tolist() if shape_tensor else shape
        if stored_shape != shape:
            raise tensors.make_error("weight_shape", f"says {stored_shape}, but the config calls for {shape}")
        return read_packed_columns(lambda words: packed.read_slice(rows, words), bits, columns)

    return read_codes


def _check_signed_range(tensors: LayerTensors, suffix: str, values: Array, bits: int) -> None:
    limit = 2 ** (bits - 1)
    if bits < 8 and (values.min() < -limit or values.max() >= limit):
        raise tensors.make_error(suffix, f"holds values that do not fit in {bits} bits")


def _open_zeros(tensors: LayerTensors, group: _ConfigGroup) -> Callable[[], Array | None]:
    """Return a reader of uint8 [N, groups]. Older versions, and those that do not pack the weights, store int8."""
    suffix = "weight_zero_point"
    if group.symmetric:
        return _open_symmetric_zeros(tensors, suffix)
    bits = group.scheme.bits
    num_groups = tensors.count_groups(group.scheme.group_size)
    if tensors.get_dtype(suffix) == "I32":
        words = tensors.open_words(suffix, count_words(tensors.rows, bits), num_groups)
        return lambda: unpack_codes(words.read_all().T, bits, tensors.rows).T
    block_rows = min(group.block_rows or tensors.rows, tensors.rows)
    zeros = tensors.open_tensor(suffix, ["I8"], ceil_div(tensors.rows, block_rows), num_groups)

    def read_zeros() -> Array:
        signed = zeros.read_all()
        _check_signed_range(tensors, suffix, signed, bits)
        unsigned = signed.view(np.uint8) + np.uint8(2 ** (bits - 1))
        return unsigned.repeat(block_rows, axis=0)[: tensors.rows]

    return read_zeros


class CompressedTensorsWriter:
    name = "compressed-tensors"
    file_stem = "model"

    def __init__(self, *, pack_experts: bool = False) -> None:
        """With `pack_experts`, int8 experts are packed in int32 even if their inputs are quantized."""
        self._pack_experts = pack_experts

    def find_unsupported_reason(self, layer: LayerSpec, first_layout: LayerLayout) -> str | None:
        return None if layer.layout.blocks else describe_partial_group(layer)

    def encode_weight(self, weight: Weight, role: WeightRole, dtype: np.dtype[Any]) -> dict[str, Array]:
        layout = LayerLayout.from_weight(weight)
        scheme = weight.scheme
        scales = get_scales(weight)[:: BLOCK_ROWS if layout.blocks else 1]
        if role == WeightRole.EXPERT:  # transformers gives experts the type of their scales, not the model's
            converted = cast_losslessly(scales, dtype)
            scales = converted if converted.dtype == dtype else scales
        tensors = {"weight_scale": scales}
        is_packed = self._choose_storage(role, scheme) == "pack-quantized"
        if is_packed:
            tensors["weight_packed"] = weight.codes.view(np.int32)
            tensors["weight_shape"] = np.array([weight.rows, weight.columns], np.int64)
        else:
            tensors["weight"] = weight.codes if scheme.kind == "fp8" else unpack_signed(weight.codes, weight.columns)
        if weight.zeros is not None and is_packed:
            tensors["weight_zero_point"] = pack_fields(weight.zeros.T, scheme.bits).view(np.int32).T
        elif weight.zeros is not None:
            tensors["weight_zero_point"] = (weight.zeros ^ np.uint8(128)).view(np.int8)
        if weight.group_index is not None:
            tensors["weight_g_idx"] = weight.group_index.astype(np.int32)
        if scheme.activations and scheme.activations.static:
            tensors["input_scale"] = cast_losslessly(np.array([weight.input_scale]), dtype)
            if not layout.symmetric_inputs:
                tensors["input_zero_point"] = np.array([weight.input_zero], np.int8)
        return tensors

    def build_json_files(self, manifest: Manifest) -> dict[str, dict[str, Any]]:
        groups = [_describe_group(*key, targets) for key, targets in self._list_groups(manifest)]
        storages = {group["format"] for group in groups}
        settings = {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": storages.pop() if len(storages) == 1 else "mixed-precision",
            "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
            "ignore": [_make_target(name) for name in manifest.float_layers],
        }
        return {"config.json": {"quantization_config": settings}}

    def _list_groups(self, manifest: Manifest) -> list[tuple[tuple[LayerLayout, str], list[str]]]:
        """Return the layout, storage format and targets of each config group."""
        roles = manifest.roles
        keys = {
            name: (layout, self._choose_storage(roles[name], layout.scheme))
            for name, layout in manifest.layouts.items()
        }
        groups = []
        expert_keys = {key for name, key in keys.items() if roles[name] == WeightRole.EXPERT}
        if len(expert_keys) == 1 and len(set(keys.values())) > 1:
            # transformers gives all experts the scheme of the first group that has "experts" in a pattern.
            groups.append((expert_keys.pop(), [f"re:{EXPERT_REGEX}"]))
            keys = {name: key for name, key in keys.items() if roles[name] != WeightRole.EXPERT}
        default_key = Counter(keys.values()).most_common(1)[0][0]
        targets = {default_key: ["Linear"]}
        for name, key in keys.items():
            if key != default_key or roles[name] == WeightRole.EMBEDDING:
                targets.setdefault(key, []).append(_make_target(name))
        return [*groups, *targets.items()]

    def _choose_storage(self, role: WeightRole, scheme: Scheme) -> str:
        if scheme.kind == "fp8":
            return "float-quantized" if scheme.activations else "naive-quantized"
        if self._pack_experts and role == WeightRole.EXPERT:
            return "pack-quantized"
        return "int-quantized" if scheme.activations and scheme.bits == 8 else "pack-quantized"


def _make_target(name: str) -> str:
    return name if name == HEAD_MODULE else f"re:{make_name_pattern(name)}"


def _describe_group(layout: LayerLayout, storage: str, targets: list[str]) -> dict[str, Any]:
    scheme = layout.scheme
    element_type = "float" if scheme.kind == "fp8" else "int"
    weights: dict[str, Any] = {
        "type": element_type,
        "num_bits": scheme.bits,
        "symmetric": layout.symmetric,
        "dynamic": False,
        "strategy": "group" if scheme.group_size else "channel",
        "group_size": scheme.group_size,
    }
    if layout.blocks:
        weights |= {"strategy": "block", "group_size": None, "block_structure": [BLOCK_ROWS, scheme.group_size]}
    weights["actorder"] = "group" if layout.act_order else None
    inputs = None
    if activations := scheme.activations:
        ungrouped_strategy = "tensor" if activations.static else "token"
        inputs = {
            "type": element_type,
            "num_bits": 8,
            "symmetric": layout.symmetric_inputs,
            "dynamic": not activations.static,
            "strategy": "group" if activations.group_size else ungrouped_strategy,
            "group_size": activations.group_size,
        }
    return {"targets": targets, "format": storage, "weights": weights, "input_activations": inputs}
