"""Rotary positions (Su et al. 2021, "RoFormer") and their scaling, from every config format of transformers."""

import math
from dataclasses import dataclass, replace

import numpy as np

from lowbit.core.arrays import Array
from lowbit.core.config import Config
from lowbit.graph.specs import Rope
from lowbit.models.config import MAX_CONTEXT, find_key, read_choice, read_positive, read_size

FULL_ATTENTION = "full_attention"
SLIDING_ATTENTION = "sliding_attention"
ATTENTION_TYPES = (FULL_ATTENTION, SLIDING_ATTENTION)
"""Entries of `layer_types`. They are also the keys of `rope_parameters`, where rope differs by layer type."""

_ORIGINAL_CONTEXT = "original_max_position_embeddings"
_MROPE_SECTION = "mrope_section"
_SUPPORTED_KEYS = {
    *("rope_type", "type", "rope_theta", "factor", "partial_rotary_factor", _ORIGINAL_CONTEXT),
    *("low_freq_factor", "high_freq_factor"),
    *("beta_fast", "beta_slow", "truncate", "extrapolation_factor", "finetuned"),
    *("attention_factor", "attn_factor", "mscale", "mscale_all_dim"),
}


@dataclass(frozen=True)
class RopeConfig:
    rope: Rope
    max_context: int
    softmax_mscale: float = 1.0
    """Multiplies the softmax scale of latent attention, whose rope covers only some values of a head."""


def find_scaling(config: Config) -> Config:
    """Return the section that has the rope type and its settings."""
    return config.section("rope_scaling" if config.get("rope_scaling", dict, {}) else "rope_parameters")


def find_theta_source(config: Config) -> Config:
    """Return the section whose `rope_theta` has precedence."""
    candidates = (find_scaling(config), config)
    return next((section for section in candidates if "rope_theta" in section), config.section("rope_parameters"))


def read_rope(config: Config, dim: int, *, default_theta: float = 1e4, interleaved: bool = False) -> RopeConfig:
    """Return the rope over `dim` values of a head."""
    scaling = find_scaling(config)
    rope_type = _read_rope_type(config, scaling)
    theta = _read_theta(find_theta_source(config), "rope_theta", default_theta)
    max_context = read_size(config, "max_position_embeddings", MAX_CONTEXT)
    frequencies = theta ** -(np.arange(0, dim, 2) / dim)
    if rope_type == "default":
        return RopeConfig(Rope(frequencies.astype(np.float32), interleaved=interleaved), max_context)

    context_source = config if _ORIGINAL_CONTEXT in config else scaling
    original_context = read_size(context_source, _ORIGINAL_CONTEXT, MAX_CONTEXT, max_context)
    factor = read_positive(scaling, "factor", max_context / original_context if rope_type == "yarn" else None)
    amplitude = 1.0
    # `interpolation` is the fraction of each frequency that is divided by `factor`. The context follows vLLM.
    if rope_type == "linear":
        interpolation = np.ones_like(frequencies)
        max_context = int(max_context * factor)
    elif rope_type == "llama3":
        interpolation = _compute_llama3_interpolation(scaling, frequencies * original_context / math.tau)
    else:
        interpolation = _compute_yarn_interpolation(scaling, dim, theta, original_context)
        max_context = int(original_context * factor)
        amplitude = _compute_yarn_amplitude(scaling, factor)
    if not 1 <= max_context <= MAX_CONTEXT:
        raise scaling.error(
            "factor", f"gives a context of {max_context} tokens, which is not between 1 and {MAX_CONTEXT}"
        )
    frequencies *= 1 - interpolation + interpolation / factor
    softmax_mscale = _compute_mscale(factor, _read_nonzero(scaling, "mscale_all_dim", 0.0)) ** 2
    return RopeConfig(Rope(frequencies.astype(np.float32), amplitude, interleaved), max_context, softmax_mscale)


def read_layer_ropes(config: Config, dim: int, *, full_theta: float, sliding_theta: float) -> tuple[Rope, Rope]:
    """Return the ropes of full and of sliding attention. `rope_theta` and `rope_scaling` apply only to the first."""
    by_type = config.section("rope_parameters")
    _refuse_keys(by_type, by_type.values.keys() - set(ATTENTION_TYPES))
    full = by_type.section(FULL_ATTENTION)
    full_values = {"rope_parameters": full.values} | ({"rope_theta": None} if "rope_theta" in full else {})
    sliding = by_type.section(SLIDING_ATTENTION)
    sliding_values = {"rope_parameters": sliding.values, "rope_scaling": None, "rope_theta": None}
    if "rope_theta" not in sliding:
        sliding_theta = _read_theta(config, "rope_local_base_freq", sliding_theta)
    full_config = Config(config.origin, {**config.values, **full_values})
    sliding_config = Config(config.origin, {**config.values, **sliding_values})
    return (
        read_rope(full_config, dim, default_theta=full_theta).rope,
        read_rope(sliding_config, dim, default_theta=sliding_theta).rope,
    )


def read_multimodal_rope(config: Config, dim: int, *, default_theta: float) -> RopeConfig:
    """Return M-RoPE (Wang et al. 2024, "Qwen2-VL"), in which runs of the frequencies follow time, row and column."""
    sections = {key: config.section(key) for key in ("rope_scaling", "rope_parameters")}
    source = next((section for section in sections.values() if _MROPE_SECTION in section), sections["rope_scaling"])
    counts = source.get(_MROPE_SECTION, list, [16, 24, 24])
    if len(counts) != 3 or any(type(count) is not int or count < 0 for count in counts) or 2 * sum(counts) != dim:
        raise source.error(_MROPE_SECTION, f"is {counts!r:.60}, but must be three counts that add up to {dim // 2}")
    text_values = {key: _remove_mrope(section) for key, section in sections.items()}
    result = read_rope(Config(config.origin, {**config.values, **text_values}), dim, default_theta=default_theta)
    return replace(result, rope=replace(result.rope, axes=np.repeat(np.arange(3), counts)))


def _remove_mrope(section: Config) -> dict[str, object]:
    values = {key: value for key, value in section.values.items() if key != _MROPE_SECTION}
    return {key: "default" if value == "mrope" else value for key, value in values.items()}


def _read_theta(section: Config, key: str, default: float) -> float:
    theta = read_positive(section, key, default)
    if theta <= 1:
        raise section.error(key, f"must be above 1, not {theta}")
    return theta


def _read_rope_type(config: Config, scaling: Config) -> str:
    key = find_key(scaling, "rope_type", "type")
    default = None if "factor" in scaling else "default"
    rope_type = read_choice(scaling, key, ("default", "linear", "llama3", "yarn"), default)
    _refuse_keys(scaling, scaling.values.keys() - _SUPPORTED_KEYS)
    _refuse_keys(config.section("rope_parameters"), set(ATTENTION_TYPES))
    for section in (config, scaling):
        if section.get("partial_rotary_factor", float, 1.0) != 1:
            raise section.error("partial_rotary_factor", "must be 1: this architecture rotates all values of a head")
    return rope_type


def _refuse_keys(section: Config, keys: set[str]) -> None:
    for key in section.values:
        if key in keys and key in section:
            raise section.error(ascii(key)[1:-1][:60], "is not a rope setting that lowbit supports")


def _compute_llama3_interpolation(scaling: Config, num_rotations: Array) -> Array:
    """`num_rotations` is the count of each pair's full rotations within the original context."""
    low = read_positive(scaling, "low_freq_factor")
    high = read_positive(scaling, "high_freq_factor")
    if high < low:
        raise scaling.error("high_freq_factor", f"must be at least 'low_freq_factor', {low}, not {high}")
    return np.asarray(np.interp(num_rotations, [low, high], [1.0, 0.0]))


def _compute_yarn_interpolation(scaling: Config, dim: int, theta: float, original_context: int) -> Array:
    """Return the ramp of Peng et al. 2023, "YaRN", between the pairs with `beta_fast` and `beta_slow` rotations."""

    def find_pair_index(num_rotations: float) -> float:
        return dim * math.log(original_context / (math.tau * num_rotations), theta) / 2

    low = find_pair_index(_read_nonzero(scaling, "beta_fast", 32.0))
    high = find_pair_index(_read_nonzero(scaling, "beta_slow", 1.0))
    if scaling.get("truncate", bool, "truncate" not in scaling.values):  # null is false
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, dim - 1)
    ramp = np.clip((np.arange(dim // 2) - low) / (high - low or 0.001), 0, 1)
    extrapolation = scaling.get("extrapolation_factor", float, 1.0)
    if not 0 <= extrapolation <= 1:
        raise scaling.error("extrapolation_factor", f"must be between 0 and 1, not {extrapolation}")
    return np.asarray(1 - (1 - ramp) * extrapolation)


def _compute_yarn_amplitude(scaling: Config, factor: float) -> float:
    if "attention_factor" in scaling:
        return read_positive(scaling, "attention_factor")
    mscale = _read_nonzero(scaling, "mscale", 0.0)
    mscale_all_dim = _read_nonzero(scaling, "mscale_all_dim", 0.0)
    if mscale and mscale_all_dim:
        amplitude = _compute_mscale(factor, mscale) / _compute_mscale(factor, mscale_all_dim)
    else:
        amplitude = _compute_mscale(factor, 1.0)
    return amplitude * read_positive(scaling, "attn_factor", 1.0)


def _compute_mscale(factor: float, coefficient: float) -> float:
    return 1 + 0.1 * coefficient * math.log(max(factor, 1))


def _read_nonzero(scaling: Config, key: str, default: float) -> float:
    """Return a positive number, or `default` if the value is 0 or absent."""
    return read_positive(scaling, key) if scaling.get(key, float, 0.0) else default
