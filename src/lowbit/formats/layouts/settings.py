"""Parsers for the kinds of value that several formats' settings share."""

import re
from collections.abc import Collection

from lowbit.core.config import Config
from lowbit.core.errors import LowbitError


def make_unsupported_error(settings: Config, key: str, supported: str) -> LowbitError:
    value = settings.values.get(key)
    return settings.error(key, f"is {value!r:.80}, which lowbit cannot run. Use a checkpoint with {supported}")


def read_choice[T: (str, int, bool)](settings: Config, key: str, allowed: Collection[T], default: T | None = None) -> T:
    """Return the value of `key`, which must be one of `allowed`. Strings are converted to lower case."""
    value = settings.get(key, type(next(iter(allowed))), default)
    if isinstance(value, str):
        value = value.lower()
    if value not in allowed:
        raise make_unsupported_error(settings, key, " or ".join(map(repr, allowed)))
    return value


def require_unset(settings: Config, *keys: str) -> None:
    for key in keys:
        if settings.values.get(key):
            raise make_unsupported_error(settings, key, "none")


def read_group_size(settings: Config, key: str, default: int | None = None) -> int | None:
    """Return None for -1, which means the whole row."""
    return None if settings.get(key, int, default) == -1 else settings.size(key, default)


def read_block_shape(settings: Config, key: str) -> tuple[int, int]:
    """Return the outputs and inputs of a block, written as [128, 128] or as "128x128"."""
    match settings.values.get(key):
        case [int(rows), int(columns)] if min(rows, columns) > 0:
            return int(rows), int(columns)
        case str(text) if sizes := re.fullmatch(r"([1-9]\d{0,8})x([1-9]\d{0,8})", text):
            return int(sizes[1]), int(sizes[2])
    raise settings.error(key, "must be two positive sizes, such as [128, 128]")


def compile_pattern(settings: Config, key: str, regex: str) -> re.Pattern[str]:
    try:
        return re.compile(regex)
    except (re.error, RecursionError, OverflowError) as error:
        raise settings.error(key, f"holds {regex!r:.80}, which is not a regular expression: {error}") from error
