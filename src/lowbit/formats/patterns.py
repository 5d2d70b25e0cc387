"""Lists of regular expressions over layer names, which may have an entry for every layer of a large model."""

import re
from collections.abc import Iterable
from itertools import combinations

from lowbit.core.config import Config
from lowbit.formats.layouts.reader import LayerTensors
from lowbit.formats.layouts.settings import compile_pattern
from lowbit.formats.layouts.writer import ANY_PARENT

_PLAIN_REGEX = re.compile(r"\^?(?:\w|\\\.|\.\*?)*\$?", re.ASCII)  # no alternatives, and nothing optional but `.*`
_NUMBER_IN_REGEX = re.compile(r"(?:\\\.|(?<=[a-z])\.)(\d+)(?=\\\.|\.[a-z])")
_NUMBER_IN_NAME = re.compile(r"\.(\d+)(?=\.)")


class LayerPatterns[T]:
    """Maps a layer to the value of the first regular expression that matches the start of its name.

    An expression that contains literal layer and expert indices is tried only on names with those indices, so the
    time to look up all layers is linear in their count.
    """

    def __init__(self, settings: Config, key: str, rules: Iterable[tuple[str, T]]) -> None:
        """`settings` and `key` identify the rules' origin, for the error if one is invalid."""
        self._rules = list(rules)
        self._compiled: dict[int, re.Pattern[str]] = {}
        self._indices_by_numbers: dict[tuple[str, ...], list[int]] = {}
        for index, (regex, _) in enumerate(self._rules):
            numbers = []
            if _PLAIN_REGEX.fullmatch(regex.removeprefix(ANY_PARENT)):  # it is valid, so compiling it can wait
                numbers = _NUMBER_IN_REGEX.findall(regex)
            else:
                self._compiled[index] = compile_pattern(settings, key, regex)
            self._indices_by_numbers.setdefault(tuple(numbers), []).append(index)

    def find_value(self, tensors: LayerTensors) -> T | None:
        numbers = _NUMBER_IN_NAME.findall(tensors.name)
        subsets = {subset for size in range(len(numbers) + 1) for subset in combinations(numbers, size)}
        for index in sorted(index for subset in subsets for index in self._indices_by_numbers.get(subset, ())):
            regex, value = self._rules[index]
            if index not in self._compiled:
                self._compiled[index] = re.compile(regex)
            if tensors.matches_pattern(self._compiled[index]):
                return value
        return None
