"""Everything that is decided and validated before any weight is quantized."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from lowbit.analysis.checkpoint_graphs import CheckpointGraphs, build_graphs, get_stored_module
from lowbit.core.errors import LowbitError
from lowbit.core.machine import count_usable_cores
from lowbit.core.quantization import QuantizationGrid
from lowbit.core.scheme import Scheme
from lowbit.core.weight import WeightRef, WeightRole
from lowbit.formats.experts import list_expert_notes
from lowbit.formats.layouts.writer import HEAD_MODULE, LayerLayout
from lowbit.formats.source import Checkpoint
from lowbit.formats.writer import check_format_support, get_scale_dtype
from lowbit.models import Architecture
from lowbit.quantizer.blocks import Block, list_blocks
from lowbit.quantizer.options import PER_CHANNEL, Options
from lowbit.quantizer.recipe import SCHEMES, Recipe
from lowbit.quantizer.selection import (
    Shapes,
    choose_group_size,
    find_split_fusion,
    list_indivisible_layers,
    match_ignored_layers,
    require_divisible,
)

DEFAULT_SAMPLES = 64
DEFAULT_SEQUENCE_LENGTH = 512

_QUANTIZED_ROLES = (WeightRole.LINEAR, WeightRole.EXPERT, WeightRole.ABSORBED, WeightRole.VISION)


@dataclass(frozen=True)
class Plan:
    options: Options
    graphs: CheckpointGraphs
    recipe: Recipe
    blocks: list[Block]
    selected_layers: Shapes
    """The layers that are quantized."""
    copied_tensors: list[str]
    """The tensors that belong to none of `blocks`."""
    notes: list[str]

    @property
    def checkpoint(self) -> Checkpoint:
        return self.graphs.checkpoint

    @property
    def architecture(self) -> Architecture:
        return self.graphs.architecture

    @property
    def num_threads(self) -> int:
        return self.options.threads or count_usable_cores()

    @property
    def num_samples(self) -> int:
        return self.options.samples or DEFAULT_SAMPLES

    @property
    def sequence_length(self) -> int:
        return self.options.sequence_length or min(DEFAULT_SEQUENCE_LENGTH, self.architecture.max_context)


def make_plan(model: str, directory: Path, options: Options) -> Plan:
    graphs = _open_float_model(model, directory, options)
    checkpoint = graphs.checkpoint
    blocks = list_blocks(graphs, include_vision=options.quantize_vision)
    layers = {layer.name: layer for block in blocks for layer in block.layers}
    # Layers that stay float anyway may be named too, as recipes for other tools do.
    modules = map(get_stored_module, checkpoint.opened_weights.values())
    ignored_layers = match_ignored_layers(options.ignore, dict.fromkeys([*layers, *modules, HEAD_MODULE]))
    decoder_layers = _select_layers((block for block in blocks if not block.is_vision), ignored_layers)
    vision_layers = _select_layers((block for block in blocks if block.is_vision), ignored_layers)
    if not decoder_layers and not vision_layers:
        raise LowbitError("--ignore leaves no layer to quantize. Narrow its patterns.")

    notes = _list_option_notes(options)
    scheme = SCHEMES[options.scheme]
    if options.group_size is None and not scheme.activations:
        scheme = replace(scheme, group_size=choose_group_size(decoder_layers or vision_layers))
        if scheme.group_size is None:
            notes.append("No group size divides every layer, so each output has one scale, which is less accurate.")
        if indivisible := set(list_indivisible_layers(vision_layers, scheme.group_size)):
            notes.append(
                f"Groups of {scheme.group_size} do not fit {len(indivisible)} of the tower's layers, which stay float."
            )
            vision_layers = {name: shape for name, shape in vision_layers.items() if name not in indivisible}
    elif options.group_size != PER_CHANNEL:
        scheme = replace(scheme, group_size=options.group_size)
    selected_layers = vision_layers | decoder_layers
    require_divisible(selected_layers, scheme.group_size)
    check_format_support(
        options.format, scheme, symmetric=options.symmetric, layers=[layers[name] for name in selected_layers]
    )
    if vision_layers and scheme.bits == 4:
        notes.append("At 4 bits a vision tower loses much accuracy. Use 8 bits, or leave out --quantize-vision.")
    notes += _list_compatibility_notes(options, checkpoint, scheme, layers, selected_layers)
    recipe = Recipe(
        QuantizationGrid(scheme, options.symmetric, get_scale_dtype(options.format, checkpoint)), options.method
    )
    return Plan(options, graphs, recipe, blocks, selected_layers, _list_copied_tensors(checkpoint, blocks), notes)


def _open_float_model(model: str, directory: Path, options: Options) -> CheckpointGraphs:
    checkpoint = Checkpoint(directory)
    if checkpoint.format != "float":
        raise LowbitError(
            f"{model} is already quantized ({checkpoint.format}). "
            "Pass the float model that it was made from, or change its format with lowbit convert."
        )
    graphs = build_graphs(checkpoint)
    if options.quantize_vision and graphs.encoder is None:
        raise LowbitError(f"{model} has no vision tower that lowbit runs. Omit --quantize-vision.")
    max_context = graphs.architecture.max_context
    if options.needs_calibration and (options.sequence_length or 0) > max_context:
        raise LowbitError(
            f"--sequence-length is {options.sequence_length}, but the model's context is {max_context} tokens. "
            "Lower it."
        )
    return graphs


def _select_layers(blocks: Iterable[Block], ignored_layers: Collection[str]) -> dict[str, tuple[int, int]]:
    return {
        layer.name: (layer.rows, layer.columns)
        for block in blocks
        for layer in block.layers
        if layer.role in _QUANTIZED_ROLES and layer.name not in ignored_layers
    }


def _list_copied_tensors(checkpoint: Checkpoint, blocks: Sequence[Block]) -> list[str]:
    block_tensors: set[str] = set()
    for weight in (weight for block in blocks for weight in block.stored_graph.list_weights()):
        if isinstance(weight, WeightRef):
            module = get_stored_module(weight)
            block_tensors |= {module, f"{module}.weight", f"{module}.bias"}
        else:
            block_tensors.add(weight.name)
    return sorted(checkpoint.entries.keys() - block_tensors)


def _list_option_notes(options: Options) -> list[str]:
    notes = []
    if not options.needs_calibration and any((options.calibration, options.samples, options.sequence_length)):
        notes.append("rtn looks at no data, so the calibration settings have no effect.")
    if not options.needs_calibration and options.scheme == "w8a8":
        notes.append("rtn cannot smooth outlying inputs, which can cost w8a8 much of its accuracy. Other methods do.")
    return notes


def _list_compatibility_notes(
    options: Options, checkpoint: Checkpoint, scheme: Scheme, layers: Mapping[str, WeightRef], selected_layers: Shapes
) -> list[str]:
    """Return the reasons why vLLM or transformers will not load the output."""
    experts = [name for name, layer in layers.items() if layer.role == WeightRole.EXPERT]
    notes = list_expert_notes(
        options.format,
        checkpoint.config.get("model_type", str, ""),
        {name: LayerLayout(scheme, options.symmetric) for name in experts if name in selected_layers},
        [name for name in experts if name not in selected_layers],
        unpacked=options.unpacked_experts,
    )
    if split_fusion := find_split_fusion(layers, selected_layers):
        float_name, quantized_name = split_fusion
        note = f"{float_name} stays float and {quantized_name} does not. vLLM fuses the two, and will not load that."
        if notes and float_name in experts:  # one cause, so one note for both engines
            note += f" {notes.pop(0)}"
        notes.insert(0, note)
    return notes
