"""The output directory of `quantize` and `convert`. Neither overwrites or deletes a file that it did not write."""

import contextlib
import json
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from lowbit.core.config import Config
from lowbit.core.errors import LowbitError
from lowbit.formats.safetensors.writer import atomic_file, get_partial_path

RECORD_NAME = "quantization.json"

_LOCK = ".lowbit.lock"
_STAGING = ".lowbit-staging"
_MANIFEST = ".lowbit-manifest.json"
_IGNORED_NAMES = {get_partial_path(Path(RECORD_NAME)).name, _LOCK, ".DS_Store", "lost+found"}


def resolve_output(out: str | os.PathLike[str]) -> Path:
    """Return the absolute path without symlinks or `..`, so that the checks and the writes reach one directory."""
    try:
        return Path(out).expanduser().resolve()
    except (OSError, RuntimeError, ValueError) as error:
        raise _make_write_error(Path(out), error) from error


def describe_output(out: str | os.PathLike[str]) -> str:
    """Return the path to report: `out` itself, unless it has `..`, which cannot follow a missing component."""
    path = Path(out).expanduser()
    return str(path.resolve() if ".." in path.parts else path)


def require_available(directory: Path, source: Path, *, resumable: bool) -> None:
    """Raise unless the resolved `directory` is new, is empty or holds an interrupted run of the same command.

    With `resumable` that is a `quantize` run, whose record `Journal` checks. Otherwise it is a conversion.
    """
    try:
        if source.exists() and source.resolve().is_relative_to(directory):
            relation = "is the model itself" if source.resolve() == directory else f"contains the model {source}"
            raise LowbitError(f"Output directory {directory} {relation}. Pass a new or empty directory.")
        names: set[str] = set()
        with contextlib.suppress(FileNotFoundError):
            names = {path.name for path in directory.iterdir()} - _IGNORED_NAMES
        if resumable and RECORD_NAME in names:
            return
        if unknown_names := names - _list_staged_names(directory):
            raise LowbitError(
                f"Output directory {directory} is not empty: it contains {min(unknown_names)!r}. "
                "Pass a new or empty directory."
            )
        if names and resumable:
            raise LowbitError(f"Output directory {directory} holds an interrupted conversion. Pass another directory.")
    except (OSError, RuntimeError, ValueError) as error:
        raise _make_write_error(directory, error) from error


@contextlib.contextmanager
def lock_output(directory: Path, source: Path, *, resumable: bool) -> Iterator[None]:
    """Create `directory` and exclude other runs from it. Directories that this creates are removed if left empty."""
    with contextlib.ExitStack() as stack:
        try:
            for path in (*reversed(directory.parents), directory):
                if not path.exists():
                    stack.callback(_remove_if_possible, path.rmdir)
            stack.enter_context(filelock.FileLock(directory / _LOCK, blocking=False))
        except filelock.Timeout as error:
            raise LowbitError(
                f"Another lowbit is writing to {directory}. Wait for it, or pass another directory."
            ) from error
        except OSError as error:
            raise _make_write_error(directory, error) from error
        stack.callback(_remove_if_possible, (directory / _LOCK).unlink)
        require_available(directory, source, resumable=resumable)  # another run may have ended since the first check
        yield


@contextlib.contextmanager
def stage_files(directory: Path) -> Iterator[Path]:
    """Yield a staging directory inside the locked `directory`, and move its files up once all are written."""
    staging = directory / _STAGING
    try:
        _remove_staged_files(directory)  # those of a killed run
        staging.mkdir()
        (staging / _MANIFEST).write_text("{}")
        yield staging
        _publish_staged_files(directory)
    except OSError as error:
        raise _make_write_error(directory, error) from error
    finally:
        with contextlib.suppress(OSError):
            _remove_staged_files(directory)


def _publish_staged_files(directory: Path) -> None:
    """The manifest lists the files before they move, so that a later run can tell them from the user's."""
    staging = directory / _STAGING
    paths = [path for path in staging.iterdir() if path.name != _MANIFEST]
    for path in paths:
        if os.path.lexists(directory / path.name):
            raise LowbitError(
                f"{directory / path.name} appeared during the conversion and would be overwritten. "
                "Pass a new or empty directory."
            )
    with atomic_file(staging / _MANIFEST) as file:
        file.write(json.dumps({path.name: _get_signature(path) for path in paths}).encode())
    for path in sorted(paths, key=lambda path: path.name == "config.json"):  # nothing loads before config.json
        path.rename(directory / path.name)


def _list_staged_names(directory: Path) -> set[str]:
    """Return the entries of `directory` that a conversion wrote and has not completed."""
    staging = directory / _STAGING
    if staging.is_symlink() or not staging.is_dir():
        return set()
    manifest_path = staging / _MANIFEST
    if not manifest_path.exists():  # the run was killed before it wrote anything, or the directory is the user's
        return set() if any(staging.iterdir()) else {_STAGING}
    if not manifest_path.stat().st_size or (directory / "config.json").exists():
        return {_STAGING}
    manifest = Config.read(manifest_path).values
    return {_STAGING, *(path.name for path in directory.iterdir() if manifest.get(path.name) == _get_signature(path))}


def _remove_staged_files(directory: Path) -> None:
    staging = directory / _STAGING
    if not (names := _list_staged_names(directory)):
        return
    for name in names - {_STAGING}:
        (directory / name).rename(staging / name)
    for path in sorted(staging.iterdir(), key=lambda path: path.name == _MANIFEST):  # it proves ownership of the rest
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
    staging.rmdir()


def _get_signature(path: Path) -> list[int]:
    status = path.lstat()
    return [status.st_size, status.st_mtime_ns]


def _remove_if_possible(remove: Callable[[], None]) -> None:
    with contextlib.suppress(OSError):
        remove()


def _make_write_error(directory: Path, error: Exception) -> LowbitError:
    reason = getattr(error, "strerror", None) or error
    return LowbitError(f"Cannot write to {directory}: {reason}. Pass another directory.")
