"""Selection of a model's weight files. It uses only names, so it works on a directory and on a hub listing."""

import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import NamedTuple

from lowbit.core.config import Config
from lowbit.core.errors import LowbitError

_INDEX_SUFFIX = ".safetensors.index.json"
_SINGLE_FILE = "model.safetensors"
_ADAPTER_WEIGHTS = re.compile(r"adapter_model.*\.(safetensors|bin)")
_SHARD = re.compile(r"(.+)-(\d{1,6})-of-(0*\d{1,3})\.safetensors")
# In order of precedence. msModelSlim's output often shares a directory with files of the float model.
_STEM_PATTERNS = (r"quant_model_weight.*", r"model", r"(?!adapter_).*model.*", r"(?!adapter_).*")
_UNSUPPORTED_FILES = (
    (r".*\.gguf", "GGUF weights", "Use the safetensors model that they were made from, with -q w4a16 for 4 bits"),
    (r"adapter_model\.\w+", "a LoRA adapter", "Merge it into its base model first"),
    (r"weights.*\.npz", "MLX weights", "Use the model that they were made from"),
    (
        r"(?!training_args|optimizer|scheduler|rng_state).*\.(bin|pt|pth|ckpt|pkl)",
        "pickled weights, which can run code when loaded",
        "Convert them to safetensors, as transformers' save_pretrained does",
    ),
)


class _FileSet(NamedTuple):
    """The files of one checkpoint."""

    stem: str
    files: tuple[str, ...]

    def is_disjoint_from(self, other: "_FileSet") -> bool:
        return self.stem != other.stem and set(self.files).isdisjoint(other.files)


def list_directory(directory: Path) -> list[str]:
    try:
        return sorted(path.name for path in directory.iterdir())
    except OSError as error:
        raise LowbitError(f"Cannot read the model directory {directory}: {error.strerror}. Check its path.") from error


def find_weight_files(origin: str, names: Collection[str], read_json: Callable[[str], Config]) -> list[str]:
    """Return the safetensors files of the one checkpoint among `names`, including shards that are missing."""
    if "quantization.json" in names and "config.json" not in names:
        raise LowbitError(f"{origin} is half-written: it has no config.json. Repeat its lowbit quantize to finish it.")
    visible = sorted(name for name in names if "/" not in name and not name.startswith("."))
    file_sets = {_get_file_set(name) for name in visible if name.endswith(".safetensors")}
    stale = set()
    for name in visible:
        if name.endswith(_INDEX_SUFFIX):
            indexed = _FileSet(name.removesuffix(_INDEX_SUFFIX), _list_indexed_files(read_json(name)))
            if _is_superseded(indexed, names):
                file_sets = {
                    other for other in file_sets if other.files == (_SINGLE_FILE,) or other.is_disjoint_from(indexed)
                }
            elif any(file in names for file in indexed.files):
                file_sets = {indexed, *(other for other in file_sets if other.is_disjoint_from(indexed))}
            else:  # Quantizers copy the float model's index along with its other JSON files.
                stale.add(indexed)
    for candidates in (file_sets, stale):
        for pattern in _STEM_PATTERNS:
            found = sorted(list(files) for stem, files in candidates if re.fullmatch(pattern, stem))
            if len(found) > 1:
                first_files = ", ".join(files[0] for files in found)
                raise LowbitError(
                    f"{origin} holds several checkpoints: {first_files}. Put one in a directory of its own."
                )
            if found:
                _refuse_adapter(origin, names)
                return found[0]
        _refuse_unsupported_files(origin, names)
    raise LowbitError(f"{origin} has no .safetensors weights. Name the directory that holds them and config.json.")


def find_unused_index(names: Collection[str], files: Sequence[str], read_json: Callable[[str], Config]) -> str | None:
    """Return the name of an index whose shards are among `names`, though the chosen `files` are a single file."""
    index = f"model{_INDEX_SUFFIX}"
    if list(files) != [_SINGLE_FILE] or index not in names:
        return None
    return (
        index if any(file in names and file != _SINGLE_FILE for file in _list_indexed_files(read_json(index))) else None
    )


def _is_superseded(indexed: _FileSet, names: Collection[str]) -> bool:
    """transformers loads model.safetensors if there is one, and never looks at the index beside it."""
    return indexed.stem == "model" and _SINGLE_FILE in names and _SINGLE_FILE not in indexed.files


def _refuse_adapter(origin: str, names: Collection[str]) -> None:
    """transformers applies an adapter in the base weights' directory, so those alone are another model."""
    if "adapter_config.json" in names and (name := min(filter(_ADAPTER_WEIGHTS.fullmatch, names), default=None)):
        raise LowbitError(
            f"{origin} has a PEFT adapter (adapter_config.json, {name}) beside its weights, and lowbit cannot apply "
            "it. Merge it with PEFT's merge_and_unload, or use a copy without adapter_config.json to run the weights "
            "as they are."
        )


def _get_file_set(name: str) -> _FileSet:
    if (shard := _SHARD.fullmatch(name)) and 1 <= int(shard[2]) <= int(shard[3]):
        stem, number, count = shard.groups()
        files = (f"{stem}-{index:0{len(number)}}-of-{count}.safetensors" for index in range(1, int(count) + 1))
        return _FileSet(stem, tuple(files))
    return _FileSet(name.removesuffix(".safetensors"), (name,))


def _list_indexed_files(index: Config) -> tuple[str, ...]:
    files = index.get("weight_map", dict).values()
    if not files or not all(isinstance(file, str) for file in files):
        raise index.error("weight_map", "must map tensor names to file names. Download the model again")
    distinct = sorted(set(files))
    for file in distinct:
        path = PureWindowsPath(file)  # it parses both kinds of separator, and drives
        if path.anchor or ".." in path.parts or path.suffix != ".safetensors" or not file.isprintable():
            raise index.error(
                "weight_map", f"names {file!r}, which is no safetensors file inside the model's directory"
            )
    return tuple(sorted({str(PurePosixPath(file)) for file in distinct}))


def _refuse_unsupported_files(origin: str, names: Collection[str]) -> None:
    for pattern, kind, hint in _UNSUPPORTED_FILES:
        for name in sorted(names):
            if re.fullmatch(pattern, name):
                raise LowbitError(f"{origin} has only {kind} ({name}); lowbit reads safetensors models. {hint}.")
