"""The files other than weights that `quantize` and `convert` copy from a model directory."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from lowbit.formats.safetensors.files import list_directory

_TEMPLATE_DIRECTORY = "additional_chat_templates"

MODEL_CARD = "README.md"
AUXILIARY_PATTERNS = (
    "generation_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "*.tiktoken",
    "chat_template.*",
    f"{_TEMPLATE_DIRECTORY}/*.jinja",
    "*processor_config.json",
    "configuration_*.py",
    "modeling_*.py",
    "tokenization_*.py",
    "*processing_*.py",
    "licen[cs]e*",
    "licen[cs]e/*",
    "licen[cs]es/*",
    "licen[cs]es/*/*",
    "*[-_ ]licen[cs]e",
    "*[-_ ]licen[cs]e.md",
    "*[-_ ]licen[cs]e.txt",
    "copying*",
    "notice*",
    "use_policy*",
)
"""Patterns of the tokenizer, templates, processor and generation settings, modeling code and license terms."""
SOURCE_PATTERNS = (*AUXILIARY_PATTERNS, MODEL_CARD)
"""Patterns of those files and the model card, from which the output's card is made."""
SETTINGS = ("config.json", "quant*_config.json", "quant_model_description*.json", "*.safetensors.index.json")
"""Patterns of the files that describe the weights, and so hold only for an exact copy."""


def select_names(names: Iterable[str], patterns: Collection[str]) -> list[str]:
    """Return the `names` that match a pattern, in any case. A wildcard matches neither a `/` nor a hidden file."""
    return sorted(
        name
        for name in names
        if not name.startswith(".")
        and "/." not in name
        and any(name.count("/") == item.count("/") and fnmatchcase(name.lower(), item.lower()) for item in patterns)
    )


def list_files(directory: Path, patterns: Collection[str]) -> list[str]:
    """Return the relative paths of the files in `directory` that match a pattern."""
    nested_names = {
        path.relative_to(directory).as_posix()
        for pattern in patterns
        if "/" in pattern
        for path in directory.glob(pattern, case_sensitive=False)
    }
    names = select_names([*list_directory(directory), *nested_names], patterns)
    return [name for name in names if (directory / name).is_file()]
