"""Preprocessing settings, from a model directory's files and the user's `mm_processor_kwargs`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lowbit.core.config import Config
from lowbit.core.errors import LowbitError


def read_processor_config(directory: Path, section_name: str, *legacy_files: str) -> Config:
    """Read the settings of one processor: from processor_config.json (transformers 5), or else from its own file."""
    nested = Config.read_if_present(directory / "processor_config.json")
    if section_name in nested:
        return nested.section(section_name)
    existing_files = [name for name in legacy_files if (directory / name).exists()]
    return Config.read_if_present(directory / (existing_files or legacy_files)[0])


def read_kwargs(kwargs: Mapping[str, Any] | None, supported_keys: Sequence[str]) -> Config:
    if not isinstance(kwargs, Mapping | None):
        raise LowbitError(f"mm_processor_kwargs must be an object with some of the keys {', '.join(supported_keys)}.")
    values = {key: value.item() if isinstance(value, np.generic) else value for key, value in (kwargs or {}).items()}
    config = Config("mm_processor_kwargs", values)
    check_keys(config, supported_keys)
    return config


def check_keys(config: Config, supported_keys: Sequence[str]) -> None:
    for key in config.values:
        if key not in supported_keys and key in config:
            raise LowbitError(
                f"{config.origin}: this model has no setting {key!r:.60}. It takes {', '.join(supported_keys)}."
            )
