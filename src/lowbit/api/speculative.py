"""The `speculative_config` setting, with vLLM's keys."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lowbit.api.settings import Settings
from lowbit.core.errors import LowbitError
from lowbit.core.validation import refuse_keywords, validate_integer
from lowbit.engine.speculative.proposer import MAX_DRAFT

_COMMON_KEYS = ("method", "model", "num_speculative_tokens")
_NGRAM_KEYS = ("prompt_lookup_min", "prompt_lookup_max")
_DRAFT_SETTINGS = ("quantization", "revision", "max_model_len")
_NGRAM_ALIASES = ("ngram", "[ngram]")
_MAX_NGRAM_LENGTH = 64
_DEFAULT_DRAFT_TOKENS = 7


@dataclass(frozen=True)
class NgramConfig:
    num_tokens: int = 15
    min_length: int = 1
    max_length: int = 4


@dataclass(frozen=True)
class DraftConfig:
    num_tokens: int
    model: str
    settings: Mapping[str, Any]
    """The fields of `Settings` that the draft model does not share with the main model."""


def choose_speculation(settings: Settings) -> NgramConfig | DraftConfig | None:
    """Return the configured method, or else the default for the back end."""
    if settings.speculative_config:
        return read_speculation(settings.speculative_config)
    if settings.device != "cpu" or settings.backend not in (None, "cpu"):
        return None  # Only the CPU kernels give the same logits for any number of rows.
    value = os.environ.get("LOWBIT_SPECULATE", "").strip()
    if value not in ("", "0", "1"):
        raise LowbitError(f"LOWBIT_SPECULATE must be 0 or 1, not {value!r:.60}.")
    return None if value == "0" else NgramConfig()


def read_speculation(config: Mapping[str, Any]) -> NgramConfig | DraftConfig:
    values = {key: value for key, value in config.items() if value is not None}
    model = values.get("model")
    method = values.get("method", "ngram" if model in _NGRAM_ALIASES else "draft_model")

    def read_integer(key: str, default: int, minimum: int = 1, maximum: int | None = None) -> int:
        return validate_integer(f"speculative_config's {key}", values.get(key, default), minimum, maximum)

    if method in _NGRAM_ALIASES and model in (None, *_NGRAM_ALIASES):
        refuse_keywords("speculative_config", values, _COMMON_KEYS + _NGRAM_KEYS)
        min_length = read_integer("prompt_lookup_min", NgramConfig.min_length, 1, _MAX_NGRAM_LENGTH)
        default_length = max(min_length, NgramConfig.max_length)
        max_length = read_integer("prompt_lookup_max", default_length, min_length, _MAX_NGRAM_LENGTH)
        num_tokens = read_integer("num_speculative_tokens", NgramConfig.num_tokens)
        return NgramConfig(min(num_tokens, MAX_DRAFT), min_length, max_length)
    if method == "draft_model" and isinstance(model, str | os.PathLike):
        refuse_keywords("speculative_config", values, (*_COMMON_KEYS, *_DRAFT_SETTINGS, "draft_tensor_parallel_size"))
        read_integer("draft_tensor_parallel_size", default=1, maximum=1)
        num_tokens = read_integer("num_speculative_tokens", _DEFAULT_DRAFT_TOKENS)
        settings = {key: values.get(key) for key in _DRAFT_SETTINGS}
        return DraftConfig(min(num_tokens, MAX_DRAFT), os.fspath(model), settings)
    raise LowbitError(
        f"speculative_config with the method {method!r:.40} and the model {model!r:.80} is not supported. "
        'Use {"method": "ngram"}, or {"model": NAME} with a smaller model that has the same tokenizer.'
    )
