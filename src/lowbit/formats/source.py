"""A model directory as a `ModelSource`, in any format."""

import hashlib
import json
import logging
import math
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np

from lowbit.core.config import Config
from lowbit.core.scheme import Scheme
from lowbit.core.weight import TensorRef, WeightRef, WeightRole
from lowbit.formats.detect import choose_reader, read_settings
from lowbit.formats.exclusions import read_exclusions
from lowbit.formats.layouts.reader import LayerTensors, StoredLayer
from lowbit.formats.layouts.zero_runs import add_zero_run_checks
from lowbit.formats.safetensors.files import find_unused_index, find_weight_files, list_directory
from lowbit.formats.safetensors.header import DTYPES, ReadHeader, read_header
from lowbit.formats.safetensors.store import FLOAT_DTYPES, TensorStore

logger = logging.getLogger("lowbit")

# Tables that older versions of transformers saved, and that are derived from the config.
_DERIVED_SUFFIXES = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")
_PROBE_BYTES = 1 << 10


class Checkpoint:
    """A `ModelSource` over a directory. Opening it, or a weight in it, reads only JSON files and headers."""

    def __init__(
        self, directory: Path, names: Collection[str] | None = None, read_header: ReadHeader = read_header
    ) -> None:
        """`names` and `read_header` describe files that have not been downloaded."""

        def read_json(name: str) -> Config:
            return Config.read(directory / name)

        self.directory = directory
        self.names = list_directory(directory) if names is None else names
        self.files = find_weight_files(str(directory), self.names, read_json)
        self.config = read_json("config.json")
        self._reader = choose_reader(self.config, self.names, read_json)
        self._store = TensorStore(directory, self.files, read_header)
        self.entries = self._store.entries
        self.format = self._reader.name if self._reader else "float"
        self.weight_only = bool(self._reader and self._reader.weight_only)
        self.nbytes = sum(entry.nbytes for entry in self.entries.values())
        self.opened_tensors: dict[str, TensorRef] = {}
        self.opened_weights: dict[str, WeightRef] = {}
        self.stored_schemes: dict[str, Scheme] = {}
        """The scheme on disk of each opened weight, by `WeightRef.name`. In memory, 2 and 3 bits become 4."""
        self._exclusions = read_exclusions(
            Config("", {}) if self.format == "modelslim" else read_settings(self.config, self.names, read_json)[1]
        )
        self._misdeclared_layers: dict[str, str] = {}  # each quantized layer that a config key declares as float
        if index_name := find_unused_index(self.names, self.files, read_json):
            logger.warning(
                "%s holds both %s and the shards of %s. The shards are ignored, as in transformers.",
                directory,
                self.files[0],
                index_name,
            )

    @property
    def roles(self) -> dict[str, WeightRole]:
        """The role that the model declared for each opened weight."""
        return {name: weight.role for name, weight in self.opened_weights.items()}

    def compute_digest(self) -> str:
        """Hash the config and the start of every tensor, which quickly distinguishes a model from its fine-tunings."""
        digest = hashlib.sha256(json.dumps(self.config.values, sort_keys=True).encode())
        for name, entry in sorted(self.entries.items()):
            with entry.path.open("rb", buffering=0) as file:
                file.seek(entry.start)
                digest.update(name.encode() + file.read(min(entry.nbytes, _PROBE_BYTES)))
        return digest.hexdigest()[:16]

    def has_tensor(self, name: str) -> bool:
        return self._store.has_prefix(name)

    def open_tensor(self, name: str, shape: tuple[int, ...]) -> TensorRef:
        entry = self._store.check_entry(name, FLOAT_DTYPES, shape)
        tensor = TensorRef(name, shape, entry.nbytes, lambda: self._store.read_tensor(name, shape))
        self.opened_tensors[name] = tensor
        return tensor

    def open_weight(self, module: str, shape: tuple[int, ...], role: WeightRole, *, bias: bool = False) -> WeightRef:
        tensors = LayerTensors(self._store, module, shape[0], math.prod(shape[1:]), role)
        is_always_float = role == WeightRole.VISION_EMBEDDING or len(shape) > 2
        layer = _open_float_layer(tensors, shape) if is_always_float else self._open_layer(tensors)
        if bias and not layer.read_bias:
            values = tensors.open_tensor("bias", FLOAT_DTYPES, tensors.rows)
            layer = replace(layer, read_bias=lambda rows: values.read_slice(rows, range(1))[:, 0].astype(np.float32))
        return self._make_ref(layer, tensors, declares_bias=bias)

    def open_stacked(self, module: str, count: int, shape: tuple[int, int], role: WeightRole) -> list[WeightRef]:
        stack = (LayerTensors(self._store, module, *shape, role, count, index) for index in range(count))
        return [self._make_ref(self._open_layer(tensors), tensors) for tensors in stack]

    def skip_tensors(self, name: str) -> None:
        self._store.mark_skipped(name)

    def list_unopened_tensors(self) -> list[str]:
        """Return the tensors that are not in any opened weight or tensor, including the skipped ones."""
        return self._store.list_unopened()

    def check_unused_tensors(self) -> None:
        """Refuse tensors that were never opened, since the model that was built is then not the one in the files."""
        unused = [name for name in self._store.list_unused() if not self._is_ignorable(name)]
        if unused:
            others = f", as are {len(unused) - 1} more ({', '.join(map(repr, unused[1:4]))})" if unused[1:] else ""
            raise self._store.make_error(unused[0], f"is left over{others}: the model in config.json has no use for it")
        if self._misdeclared_layers:
            name, key = next(iter(self._misdeclared_layers.items()))
            logger.warning(
                "The quantization config of %s disagrees with the tensors: %r excludes %s, which is stored quantized "
                "(such layers: %d). lowbit ignores the exclusion and loads what is stored; other engines may not.",
                self.directory,
                key,
                name,
                len(self._misdeclared_layers),
            )

    def _make_ref(self, layer: StoredLayer, tensors: LayerTensors, *, declares_bias: bool = False) -> WeightRef:
        weight = replace(layer.make_ref(tensors), declares_bias=declares_bias)
        weight = add_zero_run_checks(weight, layer, tensors)
        self.opened_weights.setdefault(weight.name, weight)
        self.stored_schemes[weight.name] = layer.scheme
        return weight

    def _open_layer(self, tensors: LayerTensors) -> StoredLayer:
        suffix = _find_codes_suffix(tensors)
        layer = self._reader.open_layer(tensors) if self._reader else None
        if layer:
            if key := self._exclusions.find_value(tensors):
                self._misdeclared_layers[tensors.name] = key
            return layer
        dtype = tensors.get_dtype(suffix)
        if suffix != "weight" or dtype in ("I8", "F8_E4M3"):
            problem = f"has the type {dtype}, but the config declares no quantization of that kind"
            raise tensors.make_error(suffix, problem, "Restore the 'quantization_config' that the quantizer wrote")
        return _open_float_layer(tensors, (tensors.rows, tensors.columns))

    def _is_ignorable(self, name: str) -> bool:
        if not name.endswith(".bias"):
            return name.endswith(_DERIVED_SUFFIXES)
        # AutoGPTQ writes a bias of zeros for every layer. One that has not been downloaded is assumed to be that.
        return self._store.is_zero(name) if self.entries[name].path.exists() else self.format == "gptq"


def _find_codes_suffix(tensors: LayerTensors) -> str:
    for suffix in ("weight", "qweight", "weight_packed"):
        if tensors.has_tensor(suffix):
            return suffix
    if tensors.has_tensor("scales"):
        raise tensors.make_error("qweight", "is missing")
    raise tensors.make_error("weight_packed" if tensors.has_tensor("weight_shape") else "weight", "is missing")


def _open_float_layer(tensors: LayerTensors, shape: tuple[int, ...]) -> StoredLayer:
    values = tensors.open_tensor("weight", FLOAT_DTYPES, *shape)
    return StoredLayer(Scheme("float", 8 * DTYPES[tensors.get_dtype("weight")].itemsize), values.read_slice)
