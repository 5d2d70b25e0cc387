"""`hf_overrides`: each key is applied wherever a config stores that setting, or is refused by name."""

import difflib
from collections.abc import Mapping
from typing import Any

from lowbit.core.config import Config
from lowbit.core.errors import LowbitError
from lowbit.models.registry import read_architecture
from lowbit.models.rope import ATTENTION_TYPES, FULL_ATTENTION, SLIDING_ATTENTION, find_scaling, find_theta_source

_ROPE_SECTIONS = ("rope_scaling", "rope_parameters")
_ROPE_BASE_KEYS = ("mrope_section", "partial_rotary_factor")  # stored with the scaling, but independent of it
_ORIGINAL_CONTEXT = "original_max_position_embeddings"
_ROPE_KEYS_ALWAYS_ACCEPTED = {"rope_type", "type", "rope_theta", "finetuned", _ORIGINAL_CONTEXT}
# Lists that transformers derives from other keys, and then saves.
_DERIVED_KEYS = {
    "layer_types": (
        "use_sliding_window",
        "max_window_layers",
        "sliding_window_pattern",
        "full_attn_idxs",
        "no_rope_layers",
        "no_rope_layer_interval",
    ),
    "no_rope_layers": ("no_rope_layer_interval",),
}
_INVALID = object()  # no config key accepts it
_OUTER_KEYS = ("architectures", "model_type")
_REFUSED_KEYS = ("quantization_config", "compression_config", "eos_token_id")
_KEYS_WITHOUT_EFFECT = (
    *("bos_token_id", "pad_token_id", "dtype", "torch_dtype", "use_cache", "transformers_version"),
    *("attention_dropout", "initializer_range", "attn_implementation", "_attn_implementation"),
    "max_model_len",  # vLLM's recipes for YaRN pass it, and the context follows from the rope settings
)


def apply_overrides(config: Config, overrides: Mapping[str, Any]) -> Config:
    """Return `config` with `overrides`. A language model's keys may be at the top level or under `text_config`."""
    if not overrides:
        return config
    language_overrides, vision_overrides = _split_overrides(Config("hf_overrides", overrides))
    origin = f"{config.origin} with hf_overrides"
    result = Config(origin, _override_language(config, language_overrides))
    if vision_overrides:
        if "vision_config" not in config:
            raise LowbitError("hf_overrides sets 'vision_config', but this model has no vision tower. Leave it out.")
        result = Config(origin, {**result.values, "vision_config": _override_vision(config, vision_overrides)})
    read_architecture(result)  # an invalid value raises here, and not in a probe below
    known_keys = {*config.values, *config.section("text_config").values}
    for key in _find_new_keys(language_overrides, known_keys):
        _require_read(key, _set_language_values(result, {key: _INVALID}), known_keys)
    full_overrides, sliding_overrides = _split_layer_ropes(Config("hf_overrides", language_overrides))
    for section in _ROPE_SECTIONS:
        for key in _find_new_keys(_get_mapping(full_overrides, section), _ROPE_KEYS_ALWAYS_ACCEPTED):
            scaling = {**result.section("rope_scaling").values, key: _INVALID}
            _require_read(f"{section}.{key}", _set_language_values(result, {"rope_scaling": scaling}), set())
    for key in _find_new_keys(sliding_overrides, _ROPE_KEYS_ALWAYS_ACCEPTED):
        parameters = {SLIDING_ATTENTION: {**sliding_overrides, key: _INVALID}}
        probe_values = _set_language_values(result, {"rope_parameters": parameters})
        _require_read(f"rope_parameters.{SLIDING_ATTENTION}.{key}", probe_values, set())
    known_keys = set(config.section("vision_config").values)
    for key in _find_new_keys(vision_overrides, known_keys):
        vision_values = {**result.section("vision_config").values, key: _INVALID}
        _require_read(f"vision_config.{key}", {**result.values, "vision_config": vision_values}, known_keys)
    return result


def _split_overrides(overrides: Config) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the overrides of the language model and those of the vision tower."""
    text_overrides, vision_overrides = (_get_mapping(overrides, key) for key in ("text_config", "vision_config"))
    outer = {key: value for key, value in overrides.values.items() if key not in ("text_config", "vision_config")}
    for key in outer.keys() & text_overrides.keys() - set(_OUTER_KEYS):
        if outer[key] != text_overrides[key]:
            raise overrides.error(key, "has another value under 'text_config'. Set only one of them")
    language_overrides = {key: value for key, value in text_overrides.items() if key not in _OUTER_KEYS} | outer
    for key in _REFUSED_KEYS:
        if key in language_overrides or key in vision_overrides:
            raise LowbitError(f"hf_overrides cannot set '{key}'. Change it in a copy of config.json.")
    return language_overrides, vision_overrides


def _override_language(config: Config, overrides: Mapping[str, Any]) -> dict[str, Any]:
    text_values = {key: value for key, value in config.section("text_config").values.items() if value is not None}
    stored = Config(config.origin, {**config.values, **text_values})
    changes = dict(overrides)
    if overrides.keys() & {"rope_theta", *_ROPE_SECTIONS}:
        changes |= _override_layer_ropes(stored, Config("hf_overrides", overrides))
    for key in _find_stale_keys(stored, overrides):
        changes.setdefault(key, None)
    return _set_language_values(config, changes)


def _set_language_values(config: Config, changes: Mapping[str, Any]) -> dict[str, Any]:
    """Write `changes` at the top level and under `text_config`, so that neither has a stale value."""
    values = {**config.values, **changes}
    if "text_config" in config:
        text_changes = {key: value for key, value in changes.items() if key not in _OUTER_KEYS}
        values["text_config"] = {**config.section("text_config").values, **text_changes}
    return values


def _find_stale_keys(stored: Config, overrides: Mapping[str, Any]) -> set[str]:
    """Return the `_DERIVED_KEYS` whose sources `overrides` change."""
    updated = Config(stored.origin, {**stored.values, **overrides})
    changed_keys = {key for key, value in overrides.items() if value != stored.values.get(key)}
    stale_keys = {key for key, sources in _DERIVED_KEYS.items() if changed_keys.intersection(sources)}
    if ("sliding_window" in stored) != ("sliding_window" in updated):
        stale_keys.add("layer_types")
    return stale_keys


def _split_layer_ropes(config: Config) -> tuple[Config, dict[str, Any]]:
    """Return `config` with only the `rope_parameters` of full attention, and those of sliding attention."""
    parameters = Config(config.origin, _get_mapping(config, "rope_parameters"))
    if not parameters.values or not parameters.values.keys() <= set(ATTENTION_TYPES):
        return config, {}
    values = {key: value for key, value in config.values.items() if key != "rope_parameters"}
    if FULL_ATTENTION in parameters.values:
        values["rope_parameters"] = _get_mapping(parameters, FULL_ATTENTION)
    return Config(config.origin, values), _get_mapping(parameters, SLIDING_ATTENTION)


def _override_layer_ropes(stored: Config, overrides: Config) -> dict[str, Any]:
    """Return the rope keys of the result. An override that names no layer type applies to full attention."""
    stored_full, stored_sliding = _split_layer_ropes(stored)
    full_overrides, sliding_overrides = _split_layer_ropes(overrides)
    changes = _override_rope(stored_full, full_overrides)
    if stored_sliding or sliding_overrides:
        changes["rope_parameters"] = {SLIDING_ATTENTION: stored_sliding | sliding_overrides}
    return changes


def _override_rope(stored: Config, overrides: Config) -> dict[str, Any]:
    """Return the keys of one rope. Overriding the scaling keeps `rope_theta`, and the reverse."""
    scaling = _override_scaling(stored, overrides)
    sections = [_get_mapping(overrides, key) for key in _ROPE_SECTIONS]
    thetas = [values["rope_theta"] for values in (overrides.values, *sections) if values.get("rope_theta") is not None]
    if any(theta != thetas[0] for theta in thetas):
        raise overrides.error("rope_theta", f"has the conflicting values {thetas!r:.60}. Set it once")
    theta = thetas[0] if thetas else find_theta_source(stored).values.get("rope_theta")
    scaling.pop("rope_theta", None)
    changes = {"rope_scaling": scaling, "rope_parameters": None, "rope_theta": theta}
    if any(_ORIGINAL_CONTEXT in section for section in sections) and _ORIGINAL_CONTEXT not in overrides:
        changes[_ORIGINAL_CONTEXT] = None  # the top-level key has precedence
    return changes


def _override_scaling(stored: Config, overrides: Config) -> dict[str, Any]:
    """Return the scaling. An override that names a rope type, or is empty, replaces it. Any other updates its keys."""
    stored_scaling = dict(find_scaling(stored).values)
    sections = [_get_mapping(overrides, key) for key in _ROPE_SECTIONS if key in overrides.values]
    if sections:
        override = sections[0] or sections[-1]
        if sections[-1] and sections[-1] != override:
            raise overrides.error("rope_scaling", "differs from 'rope_parameters'. Set only one of them")
        replaces = not override or "rope_type" in override or "type" in override
        stored_scaling = override if replaces else stored_scaling | override
    stored_values = {**stored.section("rope_parameters").values, **stored.section("rope_scaling").values}
    return {key: stored_values[key] for key in _ROPE_BASE_KEYS if key in stored_values} | stored_scaling


def _override_vision(config: Config, overrides: Mapping[str, Any]) -> dict[str, Any]:
    stored = config.section("vision_config")
    values = {**stored.values, **overrides}
    if "rope_parameters" in values:
        rope_values = dict(stored.section("rope_parameters").values)
        if "rope_theta" in overrides:
            rope_values.pop("rope_theta", None)  # it has precedence
        values["rope_parameters"] = rope_values | _get_mapping(Config("hf_overrides", overrides), "rope_parameters")
    return values


def _find_new_keys(overrides: Mapping[str, Any], known_keys: set[str]) -> list[str]:
    """Return the keys that `overrides` add to the config and that may be meant to change results."""
    exempt_keys = {*known_keys, *_KEYS_WITHOUT_EFFECT, *_OUTER_KEYS}
    return [key for key, value in overrides.items() if key not in exempt_keys and value is not None]


def _require_read(key: str, probe_values: Mapping[str, Any], known_keys: set[str]) -> None:
    """Raise unless the architecture reads `key`. `probe_values` has an invalid value for it, which a read rejects."""
    try:
        read_architecture(Config("probe", probe_values))
    except LowbitError:
        return
    nearest = difflib.get_close_matches(str(key).rpartition(".")[2][:60], known_keys, n=1, cutoff=0.75)
    hint = f"Did you mean '{nearest[0]}'?" if nearest else "Leave it out."
    raise LowbitError(f"hf_overrides sets {key!r:.60}, which this model's configuration does not use. {hint}")


def _get_mapping(config: Config, key: str) -> dict[str, Any]:
    """Return a nested object as `Config.section` does, but accept any mapping, since overrides come from Python."""
    value = config.values.get(key)
    if not isinstance(value, Mapping | None):
        raise config.error(key, f"must be a mapping, not {value!r:.60}")
    return dict(value or {})
