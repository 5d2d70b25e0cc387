"""The layers that a quantization config declares as float. The tensors take precedence, so this only warns."""

import contextlib
import re
from collections.abc import Iterable, Iterator

from lowbit.core.config import Config
from lowbit.core.errors import LowbitError
from lowbit.formats.layouts.writer import ANY_PARENT
from lowbit.formats.patterns import LayerPatterns

_LIST_KEYS = ("ignore", "ignored_layers", "modules_to_not_convert")


def read_exclusions(settings: Config) -> LayerPatterns[str]:
    """Map each layer that `settings` excludes from quantization to the key that does so."""
    with contextlib.suppress(LowbitError):  # a malformed entry changes no result, so it must not stop loading
        return LayerPatterns(settings, "ignore", _list_rules(settings))
    return LayerPatterns(settings, "ignore", [])


def _list_rules(settings: Config) -> Iterator[tuple[str, str]]:
    for key in _LIST_KEYS:
        for entry in _select_strings(settings.get(key, list, [])):
            if entry.startswith("re:"):
                yield entry.removeprefix("re:"), key
            elif key == "ignore":  # compressed-tensors compares full names
                yield f"{re.escape(entry)}$", key
            else:  # the others also name a layer by its last components, or by a module that contains it
                yield f"{ANY_PARENT}{re.escape(entry)}$", key
                yield rf"{ANY_PARENT}{re.escape(entry)}\.", key
    for rule in settings.section("dynamic").values:
        if rule.startswith("-:"):
            yield rule.removeprefix("-:"), "dynamic"


def _select_strings(values: Iterable[object]) -> list[str]:
    return [value for value in values if isinstance(value, str)]
