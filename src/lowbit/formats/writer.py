"""Writing a model directory, one shard at a time, in any format."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from lowbit.core.arrays import Array
from lowbit.core.errors import LowbitError
from lowbit.core.scheme import Scheme
from lowbit.core.weight import Weight, WeightRef, WeightRole
from lowbit.formats.auxiliary_files import AUXILIARY_PATTERNS, MODEL_CARD, SETTINGS, list_files
from lowbit.formats.experts import (
    PROJECTIONS,
    find_stack_slot,
    get_expert_layer_name,
    get_moe_module,
    get_output_name,
    list_dtype_notes,
    list_expert_notes,
    list_stacked_layers,
    packs_experts,
    split_stacked_weight,
    stacks_float_experts,
)
from lowbit.formats.layouts.awq import AwqWriter
from lowbit.formats.layouts.compressed_tensors import CompressedTensorsWriter
from lowbit.formats.layouts.gptq import GptqWriter
from lowbit.formats.layouts.modelslim import ModelSlimWriter
from lowbit.formats.layouts.writer import (
    HEAD_MODULE,
    LayerLayout,
    LayerSpec,
    Manifest,
    Writer,
    cast_losslessly,
    make_unsupported_layer_error,
)
from lowbit.formats.safetensors.header import DTYPES, Entry, read_header
from lowbit.formats.safetensors.store import FLOAT_DTYPES
from lowbit.formats.safetensors.writer import StackSlot, atomic_file, read_metadata, write_safetensors
from lowbit.formats.snapshot import Snapshot
from lowbit.formats.source import Checkpoint

_WRITERS: dict[str, Writer] = {
    writer.name: writer for writer in (CompressedTensorsWriter(), AwqWriter(), GptqWriter(), ModelSlimWriter())
}
FORMATS = tuple(_WRITERS)

_QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantize")
_EMBEDDING_ROLES = (WeightRole.EMBEDDING, WeightRole.VISION_EMBEDDING)


def check_format_support(
    format: str, scheme: Scheme, *, symmetric: bool = True, layers: Iterable[WeightRef] = ()
) -> None:
    """Raise unless `format` can store `scheme`, and each of `layers` in that scheme."""
    writer = _get_writer(format)
    layout = LayerLayout(scheme, symmetric)
    specs = {layer.name: LayerSpec(layer.role, layout, layer.rows, layer.columns) for layer in layers}
    for name, spec in (specs or {"this scheme": LayerSpec(WeightRole.LINEAR, layout, 0, 0)}).items():
        if reason := writer.find_unsupported_reason(spec, layout):
            raise make_unsupported_layer_error(format, name, reason)


def get_scale_dtype(format: str, source: Checkpoint) -> np.dtype[Any]:
    """Return the type to round new scales to, so that `format` and other engines keep them exactly."""
    return np.dtype(np.float16) if format in ("awq", "gptq") else _get_model_dtype(source)


class CheckpointWriter:
    """All of its state is in the output directory, so a new instance resumes where another was stopped."""

    def __init__(
        self,
        output_directory: Path,
        format: str,
        source: Checkpoint,
        roles: Mapping[str, WeightRole],
        snapshot: Snapshot | None = None,
        *,
        quantized_layers: Iterable[str] | None = None,
        unpacked_experts: bool = False,
    ) -> None:
        """`roles` has every weight of the model, including those that are copied as tensors.

        No file is completed once the source differs from `snapshot`, which by default is taken now. Given the names of
        all `quantized_layers`, the experts of a module that has none may be written as stacks, and must then all be in
        one shard.
        """
        self._output_directory = output_directory
        self._writer = _get_writer(format)
        self._source = source
        self.snapshot = snapshot or Snapshot(source.directory, AUXILIARY_PATTERNS)
        self._model_type = source.config.get("model_type", str, "")
        self._dtype = _get_model_dtype(source)
        self._unpacked_experts = unpacked_experts
        if format == CompressedTensorsWriter.name:
            pack_experts = packs_experts(self._model_type, unpacked=unpacked_experts)
            self._writer = CompressedTensorsWriter(pack_experts=pack_experts)
        self._roles = {  # by output name
            get_output_name(get_expert_layer_name(name, projection), self._model_type): role
            for name, role in roles.items()
            for projection in PROJECTIONS
        }
        self._stacks_experts = quantized_layers is not None and stacks_float_experts(format, self._model_type)
        self._quantized_modules = {
            get_moe_module(get_output_name(name, self._model_type)) for name in quantized_layers or ()
        }
        self._first_layout: LayerLayout | None = None

    def write_shard(self, key: str, weights: Iterable[Weight], tensors: Mapping[str, Array]) -> None:
        """Write one file of float or quantized `weights`, and other `tensors`. `key` is included in its name."""
        names_by_layout: dict[LayerLayout, list[str]] = {}

        def stream_tensors() -> Iterator[tuple[str | StackSlot, Array]]:
            for weight in self._rename_weights(weights):
                if weight.scheme.kind != "float":
                    names_by_layout.setdefault(self._check_layout(weight), []).append(weight.name)
                elif stack_slot := self._find_stack_slot(weight.name):
                    yield stack_slot, weight.codes
                    continue
                yield from (
                    (f"{weight.name}.{suffix}", values) for suffix, values in self._encode_weight(weight).items()
                )
            yield from tensors.items()
            self.snapshot.require_unchanged()

        def encode_layouts() -> str:
            return json.dumps([(asdict(layout), names) for layout, names in names_by_layout.items()])

        self.snapshot.require_unchanged()
        write_safetensors(self._get_shard_path(key), stream_tensors(), encode_layouts)

    def has_shard(self, key: str) -> bool:
        return self._get_shard_path(key).exists()

    def remove_shard(self, key: str) -> None:
        self._get_shard_path(key).unlink(missing_ok=True)

    def list_notes(self) -> list[str]:
        """Return other engines' limitations in loading the shards that have been written."""
        manifest, entries = self._read_manifest()
        experts = {name for name, role in self._roles.items() if role == WeightRole.EXPERT}
        layouts = {name: layout for name, layout in manifest.layouts.items() if name in experts}
        float_experts = experts.intersection(manifest.float_layers)
        notes = list_expert_notes(
            self._writer.name, self._model_type, layouts, float_experts, unpacked=self._unpacked_experts
        )
        return notes or list_dtype_notes(entries, layouts, self._dtype)

    def write_metadata(self, model_card: str) -> None:
        """Write the files that the directory lacks. config.json comes last, since nothing loads without it."""
        manifest, entries = self._read_manifest()
        if not manifest.layouts:
            raise LowbitError(
                f"No layer in {self._output_directory} is quantized, so it cannot be in the format {self._writer.name}."
            )
        json_files = self._writer.build_json_files(manifest)
        json_files[f"{self._writer.file_stem}.safetensors.index.json"] = {
            "metadata": {"total_size": sum(entry.nbytes for entry in entries.values())},
            "weight_map": {name: entries[name].path.name for name in sorted(entries)},
        }
        config = _remove_quantization_keys(self._source.config.values) | json_files.pop("config.json")
        if not any(self._source.directory.glob("modeling_*.py")):
            config.pop("auto_map", None)  # it would name code that is absent
        contents_by_name = _read_auxiliary_files(self._source.directory)
        contents_by_name |= {name: _encode_json(values) for name, values in json_files.items()}
        contents_by_name |= {MODEL_CARD: model_card.encode(), "config.json": _encode_json(config)}
        self.snapshot.require_unchanged()
        _add_files(self._output_directory, contents_by_name)

    def _get_shard_path(self, key: str) -> Path:
        return self._output_directory / f"{self._writer.file_stem}-{key}.safetensors"

    def _rename_weights(self, weights: Iterable[Weight]) -> Iterator[Weight]:
        for weight in weights:
            for layer in split_stacked_weight(weight):
                yield replace(layer, name=get_output_name(layer.name, self._model_type))

    def _check_layout(self, weight: Weight) -> LayerLayout:
        """Return the quantized layer's layout. Raise unless the format can store it together with earlier layers."""
        layout = LayerLayout.from_weight(weight)
        self._first_layout = self._first_layout or layout
        spec = LayerSpec(self._roles[weight.name], layout, weight.rows, weight.columns)
        if reason := self._writer.find_unsupported_reason(spec, self._first_layout):
            raise make_unsupported_layer_error(self._writer.name, weight.name, reason)
        return layout

    def _find_stack_slot(self, name: str) -> StackSlot | None:
        may_stack = self._stacks_experts and self._roles[name] == WeightRole.EXPERT
        if may_stack and get_moe_module(name) not in self._quantized_modules:
            return find_stack_slot(name, self._model_type)
        return None

    def _encode_weight(self, weight: Weight) -> dict[str, Array]:
        role = self._roles[weight.name]
        if weight.scheme.kind != "float":
            tensors = self._writer.encode_weight(weight, role, self._dtype)
        elif role == WeightRole.VISION_EMBEDDING:  # a patch convolution was flattened when it was opened
            tensors = {"weight": weight.codes.reshape(self._source.entries[f"{weight.name}.weight"].shape)}
        else:
            tensors = {"weight": weight.codes}
        if weight.bias is not None:
            tensors["bias"] = cast_losslessly(weight.bias, self._dtype)
        return tensors

    def _read_manifest(self) -> tuple[Manifest, dict[str, Entry]]:
        entries: dict[str, Entry] = {}
        layouts: dict[str, LayerLayout] = {}
        for path in sorted(self._output_directory.glob(self._get_shard_path("*").name)):
            entries |= read_header(path)
            for fields, names in json.loads(read_metadata(path)):
                layouts |= dict.fromkeys(names, LayerLayout.from_json(fields))
        # Other engines also load the matrices that the model skips, so those are listed as float too.
        matrices = set(list_stacked_layers(entries, self._model_type))
        for name, entry in entries.items():
            if name.endswith(".weight") and len(entry.shape) == 2:
                matrices.add(name.removesuffix(".weight"))
        if not any(self._roles[name] == WeightRole.HEAD for name in layouts):
            matrices.add(HEAD_MODULE)
        float_layers = sorted(name for name in matrices - set(layouts) if self._roles.get(name) not in _EMBEDDING_ROLES)
        return Manifest(dict(sorted(layouts.items())), float_layers, self._roles, sorted(entries)), entries


def copy_checkpoint(source: Checkpoint, output_directory: Path) -> None:
    """Copy the model's files unchanged, and no other file in its directory."""
    for name in (*source.files, *list_files(source.directory, (*AUXILIARY_PATTERNS, *SETTINGS, MODEL_CARD))):
        with atomic_file(output_directory / name) as file, (source.directory / name).open("rb") as original:
            shutil.copyfileobj(original, file)


def _read_auxiliary_files(directory: Path) -> dict[str, bytes]:
    try:
        return {name: (directory / name).read_bytes() for name in list_files(directory, AUXILIARY_PATTERNS)}
    except OSError as error:
        raise LowbitError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.") from error


def _encode_json(values: Mapping[str, Any]) -> bytes:
    return json.dumps(values, indent=2).encode() + b"\n"


def _add_files(directory: Path, contents_by_name: Mapping[str, bytes]) -> None:
    """Create missing files only. One that differs is an error, unless the directory was already complete."""
    existing_paths = [directory / name for name in contents_by_name if os.path.lexists(directory / name)]
    is_finished = (directory / "config.json").exists() and any(directory.glob("*.safetensors.index.json"))
    for path in () if is_finished else existing_paths:
        if not path.is_file() or path.read_bytes() != contents_by_name[path.relative_to(directory).as_posix()]:
            raise LowbitError(f"{path} was not written by this run and would be overwritten. Move it, and run again.")
    for name, content in contents_by_name.items():
        if directory / name not in existing_paths:
            with atomic_file(directory / name) as file:
                file.write(content)


def _get_writer(format: str) -> Writer:
    if format not in _WRITERS:
        raise LowbitError(f"Unknown format {format!r:.60}. Use one of {', '.join(FORMATS)}.")
    return _WRITERS[format]


def _get_model_dtype(source: Checkpoint) -> np.dtype[Any]:
    """Return the type that other engines will run it in: the config's, or else that of its largest float tensor."""
    sections = (source.config, source.config.section("text_config"))
    for declared in (section.values.get(key) for section in sections for key in ("dtype", "torch_dtype")):
        for name in FLOAT_DTYPES:
            if DTYPES[name].name == declared:
                return DTYPES[name]
    float_tensors = [(entry.nbytes, entry.dtype) for entry in source.entries.values() if entry.dtype in FLOAT_DTYPES]
    _, name = max(float_tensors, default=(0, "F32"))
    return DTYPES[name]


def _remove_quantization_keys(values: Mapping[str, Any]) -> dict[str, Any]:
    config = {key: value for key, value in values.items() if key not in _QUANTIZATION_KEYS}
    if isinstance(config.get("text_config"), dict):
        config["text_config"] = _remove_quantization_keys(config["text_config"])
    return config
