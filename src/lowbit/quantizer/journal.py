"""The state that a run keeps in its output directory, so that the same command can resume it."""

import hashlib
import json
import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from lowbit.analysis.dataset import Sample
from lowbit.api.sizing import format_bytes
from lowbit.core.arrays import Array
from lowbit.core.config import Config
from lowbit.core.errors import LowbitError
from lowbit.formats.safetensors.writer import atomic_file, get_partial_path
from lowbit.quantizer.output import RECORD_NAME

SOURCE_DIGEST = "source_files"
"""The key in a job of the digest of every file that the output is made from."""

_STATE_NAME = ".state.npz"
_WINDOWS_NAME = ".calibration.npy"


@dataclass
class Progress:
    """The field names are keys in stored files."""

    parts: int = 0
    """The count of blocks that are written."""
    block_errors: list[float] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class Journal:
    """`job` is all that the output depends on. It is recorded first, and a directory with another job is refused."""

    def __init__(self, directory: Path, job: Mapping[str, Any]) -> None:
        self._directory = directory
        self._job = dict(job)
        self._state_path = directory / _STATE_NAME
        self._windows_path = directory / _WINDOWS_NAME
        self._record = Config.read_if_present(directory / RECORD_NAME)
        self.must_restart = False
        """Whether the recorded run is unfinished and lacks `SOURCE_DIGEST`, so that its shards cannot be trusted."""
        if not (directory / RECORD_NAME).exists():
            return
        recorded_job = self._record.section("job").values
        changed_keys = [key for key in {**job, **recorded_job} if recorded_job.get(key) != job.get(key)]
        if changed_keys == [SOURCE_DIGEST] and SOURCE_DIGEST not in recorded_job:
            if (directory / "config.json").exists():
                raise LowbitError(
                    f"{directory} holds a finished run that recorded no '{SOURCE_DIGEST}' digest, so it may come from "
                    "other files than the model has now. Use it as it is, or pass a new or empty directory."
                )
            self.must_restart = True
        elif changed_keys:
            raise LowbitError(
                f"{directory} already holds a run that differs in its {', '.join(changed_keys)}. "
                "Repeat that command on the same files to resume it, or pass a new or empty directory."
            )

    def require_disk_space(self, total_bytes: int) -> None:
        directory = self._directory
        required_bytes = total_bytes - sum(path.stat().st_size for path in directory.glob("*.safetensors"))
        existing_path = next(filter(Path.exists, (directory, *directory.absolute().parents)))
        free_bytes = shutil.disk_usage(existing_path).free
        if "outcome" not in self._record and required_bytes > free_bytes:
            raise LowbitError(
                f"{directory} needs {format_bytes(required_bytes)} of disk space, and {format_bytes(free_bytes)} is "
                "free. Free some, or pass a directory on another disk."
            )

    def begin_run(self) -> None:
        if self.must_restart:
            self._remove_temporary_files()
            self._record = Config(self._record.origin, {})
        if not self._record.values:
            self._write_record({})

    def load_state(self) -> tuple[Progress, list[Array]]:
        """Return the progress of the recorded run, and its activations at that point."""
        if "outcome" in self._record:
            return Progress(**self._record.section("outcome").values), []
        if not self._state_path.exists():
            return Progress(), []
        with np.load(self._state_path) as state:
            streams = [state[name] for name in state.files if name != "progress"]
            return Progress(**json.loads(state["progress"].item())), streams

    def save_state(self, progress: Progress, streams: Sequence[Array]) -> None:
        with atomic_file(self._state_path) as file:
            np.savez(file, *streams, progress=json.dumps(asdict(progress)))

    def load_windows(self) -> Array | None:
        """Return the calibration tokens that the model generated, if they are saved."""
        return np.load(self._windows_path) if self._windows_path.exists() else None

    def save_windows(self, windows: Array) -> None:
        with atomic_file(self._windows_path) as file:
            np.save(file, windows)

    def finish_run(self, progress: Progress) -> None:
        """Record that every block is written, and remove the temporary files."""
        if "outcome" not in self._record:
            self._write_record({"outcome": asdict(progress)})
        self._remove_temporary_files()

    def _remove_temporary_files(self) -> None:
        for path in (self._state_path, self._windows_path):
            path.unlink(missing_ok=True)
            get_partial_path(path).unlink(missing_ok=True)

    def _write_record(self, sections: Mapping[str, Any]) -> None:
        with atomic_file(self._directory / RECORD_NAME) as file:
            file.write(json.dumps({"job": self._job, **sections}, indent=2).encode() + b"\n")


def compute_samples_digest(samples: Sequence[Sample]) -> str:
    return _compute_digest(
        sample.tokens.tobytes() + b"".join(item.key for item in sample.mm_items) for sample in samples
    )


def _compute_digest(chunks: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()[:16]
