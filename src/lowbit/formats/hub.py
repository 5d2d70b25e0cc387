"""Resolution of a model's name to a directory, with a download from the Hugging Face hub if needed."""

import contextlib
import errno
import logging
import re
import stat
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from lowbit.core.config import Config
from lowbit.core.errors import LowbitError
from lowbit.formats.auxiliary_files import select_names
from lowbit.formats.detect import choose_reader
from lowbit.formats.safetensors.files import find_weight_files
from lowbit.formats.safetensors.header import Entry, parse_entry, read_header
from lowbit.formats.source import Checkpoint

logger = logging.getLogger("lowbit")

_HUB_ID = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}")  # the hub allows 96 characters in a name
_NUM_HEADER_THREADS = 8
_DISK_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES)
_METADATA_PATTERNS = (
    "config.json",
    "generation_config.json",
    "quantize_config.json",
    "quant_config.json",
    "quant_model_description*.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "*processor_config.json",
)


def resolve_model_directory(
    model: str,
    *,
    revision: str | None = None,
    download_dir: str | Path | None = None,
    weights: bool = True,
    extra_patterns: Collection[str] = (),
) -> Path:
    """Return the directory of `model`, a path or a hub id. Without `weights`, fetch only its configs and tokenizer.

    Files that match a pattern in `extra_patterns` are fetched with the weights.
    """
    try:
        path = Path(model).expanduser()
        mode = _get_file_mode(path)
        if model and stat.S_ISDIR(mode):
            return path
        if stat.S_ISREG(mode):
            kind = "a GGUF file, which lowbit cannot run" if path.suffix == ".gguf" else "a file"
            raise LowbitError(f"{model} is {kind}. Name a directory that holds config.json and safetensors weights.")
    except (OSError, RuntimeError, ValueError) as error:
        raise LowbitError(f"Cannot open the model directory {model!r:.200}: {error}. Check its path.") from error
    if not _HUB_ID.fullmatch(model):
        raise LowbitError(
            f"There is no directory {model!r:.200}. Check the path, or give a Hugging Face id as owner/name."
        )
    repository = _Repository(model, download_dir)
    with _translate_hub_errors(model, revision):
        directory = repository.download_metadata(revision)
        repository.download_sentencepiece_model(directory)
        if weights:
            repository.download_weights(directory, extra_patterns)
    return directory


def open_headers(model: str, *, revision: str | None = None, download_dir: str | Path | None = None) -> Checkpoint:
    """Open the checkpoint of a path or a hub id without downloading weights. Only its headers can be read."""
    directory = resolve_model_directory(model, revision=revision, download_dir=download_dir, weights=False)
    if directory == Path(model).expanduser():
        return Checkpoint(directory)
    with _translate_hub_errors(model, revision):
        return _Repository(model, download_dir).open_headers(directory)


def _get_file_mode(path: Path) -> int:
    """Return 0 if nothing is at `path`. Unlike `Path.is_dir`, raise for a path that cannot be examined."""
    try:
        return path.stat().st_mode
    except (FileNotFoundError, NotADirectoryError):
        return 0


@contextlib.contextmanager
def _translate_hub_errors(model: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except LowbitError:
        raise
    except Exception as error:  # the library passes on the errors of its HTTP and Xet clients, with no common base
        raise LowbitError(_describe_hub_error(error, model, revision)) from error


@dataclass(frozen=True)
class _Repository:
    """A model in the hub's cache, which has each commit's file list, so a missing file is detected offline."""

    name: str
    cache_directory: str | Path | None

    def download_metadata(self, revision: str | None) -> Path:
        """Return the snapshot's directory, after downloading the configs and the tokenizer."""
        if self._list_cached_names(revision) is not None:
            with contextlib.suppress(errors.LocalEntryNotFoundError):
                return self._download_snapshot(revision, offline=True)
        return self._download_snapshot(revision)

    def download_sentencepiece_model(self, directory: Path) -> None:
        """Fetch tokenizer.model if it is the only tokenizer. Token ids and `--tokenizer` work without it."""
        if (directory / "tokenizer.json").exists() or "tokenizer.model" not in (
            self._list_cached_names(directory.name) or ()
        ):
            return
        try:
            self._download_missing(directory, ["tokenizer.model"])
        except errors.LocalEntryNotFoundError:
            logger.warning("tokenizer.model of %s is not in the cache, and the hub cannot be reached.", self.name)

    def download_weights(self, directory: Path, extra_patterns: Collection[str]) -> None:
        names, files = self._list_weight_files(directory)
        self._download_missing(directory, [*select_names(names, extra_patterns), *files])

    def open_headers(self, directory: Path) -> Checkpoint:
        def fetch_header(path: Path) -> dict[str, Entry]:
            if path.exists():
                return read_header(path)
            name = path.relative_to(directory).as_posix()
            tensors = api.parse_safetensors_file_metadata(self.name, name, revision=directory.name).tensors
            return {key: parse_entry(path, key, vars(tensor), 0) for key, tensor in tensors.items()}

        api = huggingface_hub.HfApi()  # the shared one keeps the endpoint that it was imported with
        names, files = self._list_weight_files(directory)
        paths = [directory / name for name in files]
        with ThreadPoolExecutor(_NUM_HEADER_THREADS) as pool:
            headers = dict(zip(paths, pool.map(fetch_header, paths), strict=True))
        return Checkpoint(directory, names, headers.__getitem__)

    def _list_weight_files(self, directory: Path) -> tuple[set[str], list[str]]:
        """Return the names of all of its files, and of those that hold the weights."""

        def read_json(name: str) -> Config:
            self._download_missing(directory, [name])
            return Config.read(directory / name)

        names = self._list_cached_names(directory.name)
        if names is None:  # another tool filled the cache, and the hub is unreachable
            names = {path.name for path in directory.iterdir()}
            if not any(name.endswith(".safetensors") for name in names):
                raise errors.LocalEntryNotFoundError("the cache holds none of its weights")
        files = find_weight_files(self.name, names, read_json)
        if missing := [name for name in ("config.json", *files) if name not in names]:
            raise LowbitError(f"{self.name} lacks {missing[0]}. Download it again, or try another revision.")
        choose_reader(read_json("config.json"), names, read_json)  # refuses what cannot run, before the large download
        return names, files

    def _download_missing(self, directory: Path, files: Sequence[str]) -> None:
        if missing := [name for name in files if not (directory / name).exists()]:
            description = missing[0] if len(missing) == 1 else f"{len(missing)} files"
            logger.info("Downloading %s of %s", description, self.name)
        for name in missing:  # on this thread, since Ctrl-C would wait for a snapshot's threads to finish their files
            huggingface_hub.hf_hub_download(self.name, name, revision=directory.name, cache_dir=self.cache_directory)

    def _download_snapshot(self, revision: str | None, *, offline: bool = False) -> Path:
        return Path(
            huggingface_hub.snapshot_download(
                self.name,
                revision=revision,
                cache_dir=self.cache_directory,
                allow_patterns=[*_METADATA_PATTERNS],
                local_files_only=offline,
            )
        )

    def _list_cached_names(self, revision: str | None) -> set[str] | None:
        try:
            files = huggingface_hub.get_cached_repo_tree(self.name, revision=revision, cache_dir=self.cache_directory)
        except errors.CachedRepoTreeNotFoundError:
            return None
        return {file.path for file in files}


def _describe_hub_error(error: Exception, model: str, revision: str | None) -> str:
    login_hint = "run 'hf auth login' or set HF_TOKEN"
    if isinstance(error, errors.GatedRepoError):
        return f"{model} is a gated repository. Ask for access on its Hugging Face page, then {login_hint}."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{model} has no revision {revision!r}. Name one of its branches, tags or commits."
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return (
            f"There is no directory {model!r}, and the Hugging Face hub has no model of that name. "
            f"Check the spelling; if it is private, {login_hint}."
        )
    if isinstance(error, OSError) and error.errno in _DISK_ERRNOS:
        return (
            f"Cannot store {model} in {error.filename or 'the download directory'}: {error.strerror}. Free some space, "
            "or name another directory with --download-dir or HF_HOME, then try again: finished files are kept."
        )
    cause = str(error.__cause__ or error).strip().partition("\n")[0]
    return (
        f"There is no directory {model!r}, and it could not be downloaded from the Hugging Face hub ({cause}). "
        "Check the name, the network and the free disk space, then try again: finished files are kept."
    )
