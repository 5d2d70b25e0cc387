"""`lowbit convert`: writing a checkpoint's quantized weights, unchanged, in another format."""

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from lowbit.analysis.checkpoint_graphs import CheckpointGraphs, build_graphs, get_stored_module
from lowbit.api.sizing import format_bytes
from lowbit.core.arrays import Array
from lowbit.core.errors import LowbitError
from lowbit.core.weight import Weight, WeightRef, WeightRole
from lowbit.formats.auxiliary_files import MODEL_CARD, SOURCE_PATTERNS
from lowbit.formats.experts import NOTE_PREFIXES
from lowbit.formats.hub import resolve_model_directory
from lowbit.formats.layouts.writer import make_unsupported_layer_error
from lowbit.formats.snapshot import Snapshot
from lowbit.formats.source import Checkpoint
from lowbit.formats.writer import CheckpointWriter, check_format_support, copy_checkpoint
from lowbit.graph.ops import Norm
from lowbit.quantizer.output import describe_output, lock_output, require_available, resolve_output, stage_files
from lowbit.quantizer.prediction import open_prediction_layers

SHARD_BYTES = 1 << 30


@dataclass(frozen=True)
class Conversion:
    """The field names are JSON keys."""

    out: str
    source_format: str
    format: str
    quantized_layers: int
    file_bytes: int
    notes: list[str]


def convert(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    format: str,
    *,
    unpacked_experts: bool = False,
    progress: Callable[[int, int], None] = lambda completed, total: None,
    **get_hub_options: Any,
) -> Conversion:
    """Write `model` with the same dequantized weights, or raise and leave no file. `progress` counts layers."""
    output_directory = resolve_output(out)
    require_available(output_directory, Path(model).expanduser(), resumable=False)
    source_directory = resolve_model_directory(os.fspath(model), extra_patterns=SOURCE_PATTERNS, **get_hub_options)
    snapshot = Snapshot(source_directory, SOURCE_PATTERNS)
    source = Checkpoint(source_directory)
    graphs = build_graphs(source)
    layers = list(source.opened_weights.values())
    tensors = list(source.opened_tensors)
    unopened_tensors = source.list_unopened_tensors()
    layers += open_prediction_layers(graphs)
    quantized_layers = [layer for layer in layers if layer.scheme.kind != "float"]
    if not quantized_layers:
        raise LowbitError(f"{model} is not quantized, so it has no integers to convert. Use lowbit quantize.")
    is_copy = format == source.format and not (unpacked_experts and format == "compressed-tensors")
    if not is_copy:
        _check_headers(format, graphs, quantized_layers)

    def load_weights(indices: range) -> Iterator[Weight]:
        for index in indices:
            weight = layers[index].load_weight()
            yield weight if format == source.format else _match_declared_bias(format, layers[index], weight)
            progress(index + 1, len(layers))

    with (
        snapshot.explain_errors(),
        lock_output(output_directory, source_directory, resumable=False),
        stage_files(output_directory) as staging,
    ):
        _require_disk_space(output_directory, source)
        notes = []
        if is_copy:  # loading validates the values
            for name in tensors:
                load_tensors(source, [name])
            for _ in load_weights(range(len(layers))):
                pass
            copy_checkpoint(source, staging)
            snapshot.require_unchanged()
        else:
            writer = CheckpointWriter(
                staging,
                format,
                source,
                source.roles,
                snapshot,
                quantized_layers=[layer.name for layer in quantized_layers],
                unpacked_experts=unpacked_experts,
            )
            shards = [(indices, [] if indices.start else tensors) for indices in _group_layers(layers)]
            copied_tensors = _list_copied_tensors(unopened_tensors, layers)
            shards += [(range(0), names) for names in _group_tensors(source, copied_tensors)]
            for number, (indices, names) in enumerate(shards, 1):
                key = f"{number:05}-of-{len(shards):05}"
                writer.write_shard(key, load_weights(indices), load_tensors(source, names))
            notes = writer.list_notes()
            writer.write_metadata(_update_model_card(source, format, notes))
    file_bytes = Checkpoint(output_directory).nbytes
    return Conversion(describe_output(out), source.format, format, len(quantized_layers), file_bytes, notes)


def _list_copied_tensors(unopened_tensors: Sequence[str], layers: Sequence[WeightRef]) -> list[str]:
    """Return the tensors of modules that lowbit does not run, such as Gemma's vision encoder."""
    modules = set(map(get_stored_module, layers))
    return [name for name in unopened_tensors if modules.isdisjoint(_list_owners(name))]


def _list_owners(tensor_name: str) -> tuple[str, str]:
    """Return the layers that a tensor may belong to. A stack can be a parameter, with `_scale` tensors beside it."""
    return tensor_name.rpartition(".")[0], tensor_name.partition("_scale")[0]


def load_tensors(checkpoint: Checkpoint, names: Sequence[str]) -> dict[str, Array]:
    """Return the float tensors `names` in their stored shapes."""
    return {name: checkpoint.open_tensor(name, checkpoint.entries[name].shape).load_tensor() for name in names}


def _check_headers(format: str, graphs: CheckpointGraphs, quantized_layers: Sequence[WeightRef]) -> None:
    for layer in quantized_layers:
        check_format_support(format, layer.scheme, layers=[layer])
    for op in (op for graph in graphs.list_graphs() for op in graph.ops):
        if isinstance(op, Norm) and op.kind == "rms" and (op.bias or op.weight.name.endswith(".module.weight")):
            raise LowbitError(
                f"The format {format} cannot hold {(op.bias or op.weight).name}: outlier smoothing changed that norm "
                "in a way that other engines load only from msModelSlim. Keep the checkpoint's format."
            )


def _match_declared_bias(format: str, layer: WeightRef, weight: Weight) -> Weight:
    """Return `weight` with a bias if the model declares one. In static msModelSlim, `quant_bias` decides that."""
    if layer.declares_bias and weight.bias is None:
        return replace(weight, bias=np.zeros(weight.rows, np.float32))
    if weight.bias is not None and not layer.declares_bias:
        raise make_unsupported_layer_error(
            format, weight.name, "its quant_bias amounts to a bias, which this architecture lacks"
        )
    return weight


def _group_layers(layers: Sequence[WeightRef]) -> list[range]:
    """Return the layer indices of shards of about `SHARD_BYTES`."""
    starts = [0]
    shard_bytes = 0
    for index, layer in enumerate(layers):
        may_join_stack = layer.scheme.kind == "float" and layer.role == WeightRole.EXPERT
        if shard_bytes >= SHARD_BYTES and not may_join_stack:
            starts.append(index)
            shard_bytes = 0
        shard_bytes += layer.num_bytes
    return [range(start, stop) for start, stop in pairwise([*starts, len(layers)])]


def _group_tensors(source: Checkpoint, names: Sequence[str]) -> list[list[str]]:
    """Return the tensor names of shards of about `SHARD_BYTES`."""
    groups: dict[int, list[str]] = {}
    offset = 0
    for name in names:
        groups.setdefault(offset // SHARD_BYTES, []).append(name)
        offset += source.entries[name].nbytes
    return list(groups.values())


def _require_disk_space(directory: Path, source: Checkpoint) -> None:
    required_bytes = source.nbytes + min(source.nbytes, SHARD_BYTES)
    free_bytes = shutil.disk_usage(directory).free
    if free_bytes < required_bytes:
        raise LowbitError(
            f"{directory} needs {format_bytes(required_bytes)} of disk space, and {format_bytes(free_bytes)} is free. "
            "Free some, or pass a directory on another disk."
        )


def _update_model_card(source: Checkpoint, format: str, notes: Sequence[str]) -> str:
    """Return the source's card, with `notes` in place of lowbit's notes on its former format."""
    path = source.directory / MODEL_CARD
    original = path.read_text("utf-8-sig", "replace").rstrip().split("\n\n") if path.is_file() else []
    paragraphs = [paragraph for paragraph in original if not paragraph.startswith(NOTE_PREFIXES)]
    paragraphs += ["## Format", f"lowbit converted this model from {source.format} to {format}. No weight changed."]
    return "\n\n".join([*paragraphs, *notes]) + "\n"
