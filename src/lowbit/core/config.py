"""A model directory's JSON files, read with errors that name the file and the key."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lowbit.core.errors import LowbitError

_TYPE_DESCRIPTIONS = {bool: "true or false", int: "an integer", float: "a number", str: "text", list: "a list"}


@dataclass(frozen=True)
class Config:
    """A JSON object. A key that is null counts as absent."""

    origin: str
    values: Mapping[str, Any]

    @classmethod
    def read(cls, path: Path) -> Config:
        try:
            content = path.read_bytes()
            if content.startswith(b"version https://git-lfs"):
                raise LowbitError(
                    f"{path} is a Git LFS pointer, not the file itself. Run 'git lfs pull' in its directory."
                )
            values = json.loads(content)
        except OSError as error:
            raise LowbitError(f"Cannot read {path}: {error.strerror}. Copy or download the model again.") from error
        except (ValueError, RecursionError) as error:
            raise LowbitError(f"{path} is not valid JSON: {error}. Fix it, or download it again.") from error
        if not isinstance(values, dict):
            raise LowbitError(f"{path} must hold a JSON object. Fix it, or download it again.")
        return cls(str(path), values)

    @classmethod
    def read_if_present(cls, path: Path) -> Config:
        return cls.read(path) if path.exists() else cls(str(path), {})

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def get[T](self, key: str, value_type: type[T], default: T | None = None) -> T:
        """Return the value of `key`, which is required unless there is a `default`."""
        value: Any = self.values.get(key)
        if value is None:
            if default is None:
                raise self.error(key, "is missing")
            return default
        if type(value) is int and value_type is float and abs(value) < 2**63:
            value = float(value)
        elif type(value) is float and value_type is int and value.is_integer():
            value = int(value)
        if type(value) is not value_type or (isinstance(value, float) and not math.isfinite(value)):
            raise self.error(key, f"must be {_TYPE_DESCRIPTIONS.get(value_type, 'an object')}, not {value!r:.60}")
        result: T = value
        return result

    def size(self, key: str, default: int | None = None) -> int:
        """Return the value of `key`, which must be an integer of at least 1."""
        value = self.get(key, int, default)
        if value < 1:
            raise self.error(key, f"must be at least 1, not {value}")
        return value

    def section(self, key: str) -> Config:
        """Return the nested object under `key`, which is empty if the key is absent."""
        return Config(f"{self.origin}, {key}", self.get(key, dict, {}))

    def error(self, key: str, problem: str) -> LowbitError:
        return LowbitError(f"{self.origin}: '{key}' {problem}.")
