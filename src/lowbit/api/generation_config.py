"""Default sampling parameters from generation_config.json."""

import logging
from pathlib import Path
from typing import Any

from lowbit.api.settings import PathLike
from lowbit.core.config import Config
from lowbit.core.errors import LowbitError
from lowbit.engine.sampling_params import MAX_BIAS, TRANSFORMERS_FIELDS, SamplingParams

logger = logging.getLogger("lowbit")

_FILE_NAME = "generation_config.json"
_NUMERIC_KEYS = {
    "temperature": float,
    "top_p": float,
    "top_k": int,
    "min_p": float,
    "repetition_penalty": float,
    "presence_penalty": float,
    "frequency_penalty": float,
}
# Keys that change transformers' output and have no equivalent here, each with the value that has no effect.
_UNSUPPORTED_KEYS: dict[str, object] = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "encoder_no_repeat_ngram_size"), 0),
    "force_words_ids": [],
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty")),
    **dict.fromkeys(("top_h", "dola_layers", "watermarking_config")),
    "token_healing": False,
}


def read_generation_config(model_directory: Path, source: PathLike) -> Config:
    """Read the file that the `generation_config` setting selects. `source` is "auto", "vllm" or a directory."""
    if source == "vllm":
        return Config(_FILE_NAME, {})
    if source == "auto":
        return Config.read_if_present(model_directory / _FILE_NAME)
    return Config.read(Path(source) / _FILE_NAME)


def read_sampling_defaults(config: Config) -> SamplingParams:
    """Return the sampling defaults. Log a warning for each key that would change results and is not supported."""
    values: dict[str, Any] = {key: config.get(key, kind) for key, kind in _NUMERIC_KEYS.items() if key in config}
    if not config.get("do_sample", bool, True):
        values["temperature"] = 0.0
    values["max_tokens"] = config.size("max_new_tokens") if "max_new_tokens" in config else None
    values["min_tokens"] = config.get("min_new_tokens", int, 0)
    values["stop"] = config.values.get("stop_strings")
    values |= {key: config.values[key] for key in TRANSFORMERS_FIELDS if key in config}
    if "min_new_tokens" in config:  # transformers gives it precedence
        values.pop("min_length", None)
    if suppressed_ids := config.get("suppress_tokens", list, []):
        if any(type(token_id) is not int for token_id in suppressed_ids):
            raise config.error("suppress_tokens", "must be a list of token ids")
        values["logit_bias"] = dict.fromkeys(suppressed_ids, -MAX_BIAS)
    for key, neutral_value in _UNSUPPORTED_KEYS.items():
        if key in config and config.values[key] != neutral_value:
            logger.warning("%s: %s=%.60r is not supported, and is not applied.", config.origin, key, config.values[key])
    try:
        return SamplingParams(**values)
    except LowbitError as error:
        raise LowbitError(f"{config.origin}: {error} Correct it, or set generation_config to 'vllm'.") from error
