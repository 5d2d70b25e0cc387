"""The files that an output checkpoint is made from: their digest, and whether they changed during a run."""

import contextlib
import hashlib
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lowbit.core.config import Config
from lowbit.core.errors import LowbitError
from lowbit.formats.auxiliary_files import SETTINGS, list_files
from lowbit.formats.safetensors.files import find_weight_files, list_directory

Signature = tuple[int, int, int, int] | None
"""A file's inode, size, modification time and change time. None if it cannot be read."""


class Snapshot:
    """The state of a model's weights, settings and files matching `extra_patterns`. Take it before opening them."""

    def __init__(self, directory: Path, extra_patterns: Collection[str]) -> None:
        self._directory = directory
        self._patterns = (*SETTINGS, *extra_patterns)
        self._weight_files = find_weight_files(
            str(directory), list_directory(directory), lambda name: Config.read(directory / name)
        )
        self._signatures = self._read_signatures()

    def require_unchanged(self) -> None:
        if differences := self._signatures.items() ^ self._read_signatures().items():
            name = min(name for name, _ in differences)
            raise LowbitError(
                f"{self._directory / name} changed during the run, which would mix two versions of the model. "
                "Restore it and repeat the command, or start again with a new output directory."
            )

    @contextlib.contextmanager
    def explain_errors(self) -> Iterator[None]:
        """If the block fails after a file changed, report the change as the cause."""
        try:
            yield
        except Exception:
            self.require_unchanged()
            raise

    def compute_digest(self, num_threads: int) -> str:
        """Return a digest of the name and every byte of each file."""
        names = sorted(self._signatures)
        pool = ThreadPoolExecutor(num_threads)
        try:
            file_digests = list(pool.map(_hash_file, (self._directory / name for name in names)))
        finally:
            pool.shutdown(cancel_futures=True)  # Ctrl-C must not wait for the remaining files
        self.require_unchanged()
        return hashlib.sha256(ascii(list(zip(names, file_digests, strict=True))).encode()).hexdigest()[:16]

    def _read_signatures(self) -> dict[str, Signature]:
        names = (*self._weight_files, *list_files(self._directory, self._patterns))
        return {name: _get_signature(self._directory / name) for name in names}


def _get_signature(path: Path) -> Signature:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _hash_file(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise LowbitError(f"Cannot read {path}: {error.strerror}. Copy or download the model again.") from error
