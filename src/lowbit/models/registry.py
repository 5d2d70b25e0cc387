"""Finds the family of a config, and reads the config as that family."""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from lowbit.core.config import Config
from lowbit.core.source import ModelSource
from lowbit.graph.builder import GraphBuilder
from lowbit.graph.model_graph import ModelGraph, assign_cache_groups
from lowbit.models.config import read_choice
from lowbit.models.decoder import DecoderConfig, ModelFamily
from lowbit.models.vision import VisionEncoder


@dataclass(frozen=True)
class Architecture:
    """A validated config, from which graphs can be built."""

    name: str
    config: DecoderConfig
    build_model: Callable[[GraphBuilder, Any], ModelGraph]

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size

    @property
    def max_context(self) -> int:
        return self.config.max_context

    @property
    def hidden_size(self) -> int:
        return self.config.hidden_size

    @property
    def num_layers(self) -> int:
        return self.config.num_layers

    @property
    def vision(self) -> VisionEncoder | None:
        return self.config.vision

    def build_graph(self, source: ModelSource) -> ModelGraph:
        """Return the language model's graph, with its cache groups assigned. No weight is read."""
        return assign_cache_groups(self.build_model(GraphBuilder(source), self.config))


def read_architecture(config: Config) -> Architecture:
    """Validate `config`, and raise `LowbitError` for any setting that would not be computed as stated."""
    family = _find_family(config)
    text = _merge_text_config(config, family.inherits_top_level) if family.has_text_config else config
    # A null is kept: `sliding_window` and `q_lora_rank` are off when null, but have a default when absent.
    decoder_config = family.config_class(Config(text.origin, {**family.defaults, **text.values}))
    if family.read_vision:
        decoder_config.vision = family.read_vision(config, decoder_config)
    return Architecture(family.architecture, decoder_config, family.build_model)


@cache
def list_families() -> dict[str, ModelFamily[Any]]:
    """Return the `FAMILIES` of all modules of this package, by model type."""
    names = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)])]
    modules = [importlib.import_module(f"lowbit.models.{name}") for name in names]
    return {family.model_type: family for module in modules for family in getattr(module, "FAMILIES", ())}


def _merge_text_config(config: Config, inherits_top_level: bool) -> Config:
    """Return the language model's settings, which may be at the top level, under `text_config`, or in both."""
    if "text_config" not in config:
        return config
    text = config.section("text_config")
    inherited_keys = config.values.keys() if inherits_top_level else config.values.keys() & {"tie_word_embeddings"}
    values = {**text.values, **{key: config.values[key] for key in inherited_keys if key not in text}}
    if config.get("tie_word_embeddings", bool, False):
        values["tie_word_embeddings"] = True
    return Config(text.origin, values)


def _find_family(config: Config) -> ModelFamily[Any]:
    families = list_families()
    class_names = config.get("architectures", list, [])
    if not class_names:
        return families[read_choice(config, "model_type", list(families))]
    lowercase_names = {str(name).lower() for name in class_names}  # early Llama configs have "LLaMAForCausalLM"
    for family in families.values():
        if family.architecture.lower() in lowercase_names:
            model_type = config.get("model_type", str, family.model_type)
            if model_type != family.model_type:
                raise config.error(
                    "model_type",
                    f"is {model_type!r:.60}, but {family.architecture} needs {family.model_type!r}. "
                    "Correct one of them",
                )
            return family
    supported = ", ".join(sorted(family.architecture for family in families.values()))
    raise config.error(
        "architectures",
        f"is {class_names!r:.100} (model_type {config.values.get('model_type')!r:.60}), "
        f"which lowbit does not support. It supports {supported}",
    )
