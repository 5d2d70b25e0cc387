"""Which layers are quantized, and with what group size."""

import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

from lowbit.core.errors import LowbitError

type Shapes = Mapping[str, tuple[int, int]]
"""The outputs and inputs of layers, by name."""

_GROUP_SIZES = (128, 64, 32, 16, 8)
_VLLM_FUSED_SUFFIX = re.compile(r"\.([qkv]_proj|gate_proj|up_proj|experts\.\d+\.\w+)$")


def match_ignored_layers(patterns: Sequence[str], names: Collection[str]) -> set[str]:
    """Return the `names` that match a pattern: `re:` and a regular expression, or components with wildcards."""
    ignored_names: set[str] = set()
    for pattern in patterns:
        try:
            matches = {name for name in names if _matches_pattern(name, pattern)}
        except (re.error, RecursionError, OverflowError) as error:
            raise LowbitError(f"--ignore {pattern!r:.100} is not a valid regular expression: {error}.") from error
        if not matches:
            kinds = dict.fromkeys(re.sub(r"\.\d+\.", ".*.", name) for name in names)
            raise LowbitError(f"--ignore {pattern!r:.100} matches no layer. This model has {', '.join(kinds)}.")
        ignored_names |= matches
    return ignored_names


def _matches_pattern(name: str, pattern: str) -> bool:
    if pattern.startswith("re:"):
        return re.match(pattern.removeprefix("re:"), name) is not None
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def find_split_fusion(names: Iterable[str], selected_names: Collection[str]) -> tuple[str, str] | None:
    """Return a float layer and a quantized one that vLLM fuses: q, k and v, or gate and up, or a block's experts."""
    quantized_by_module = {_VLLM_FUSED_SUFFIX.sub("", name): name for name in selected_names}
    for name in names:
        module = _VLLM_FUSED_SUFFIX.sub("", name)
        if name not in selected_names and module in quantized_by_module:
            return name, quantized_by_module[module]
    return None


def choose_group_size(shapes: Shapes) -> int | None:
    """Return the largest standard size that divides every layer's inputs, if there is one."""
    divisor = math.gcd(*(columns for _, columns in shapes.values()))
    return next((size for size in _GROUP_SIZES if divisor % size == 0), None)


def list_indivisible_layers(shapes: Shapes, group_size: int | None) -> list[str]:
    return [name for name, (_, columns) in shapes.items() if columns % (group_size or 1)]


def require_divisible(shapes: Shapes, group_size: int | None) -> None:
    if names := list_indivisible_layers(shapes, group_size):
        raise LowbitError(
            f"--group-size {group_size} does not divide the {shapes[names[0]][1]} inputs of {names[0]}. "
            f"Use --group-size {choose_group_size(shapes) or -1}, omit the flag, or --ignore such layers."
        )
