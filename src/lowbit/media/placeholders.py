"""Expansion of each image's placeholder in a prompt to its tokens."""

from collections.abc import Sequence

from lowbit.core.errors import LowbitError


def expand_placeholders(text: str, placeholder: str, expansions: Sequence[str], kind: str) -> str:
    first, *rest = text.split(placeholder)
    if len(rest) != len(expansions):
        raise LowbitError(
            f"The prompt holds the placeholder {placeholder} {len(rest)} time(s), but comes with {len(expansions)} "
            f"{kind}(s). Give one for each {kind}; a chat template adds them itself, so do not type them in a message."
        )
    return first + "".join(expansion + after for expansion, after in zip(expansions, rest, strict=True))
