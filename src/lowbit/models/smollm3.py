"""SmolLM3 (Bakouch et al. 2025): Llama, with no rope in every fourth layer (Kazemnejad et al. 2023, "NoPE")."""

from collections.abc import Collection
from dataclasses import replace
from typing import override

from lowbit.core.config import Config
from lowbit.models import llama
from lowbit.models.config import read_integers
from lowbit.models.decoder import ModelFamily
from lowbit.models.layers import uses_sliding_window


class SmolLm3Config(llama.LlamaConfig):
    default_theta = 2e6

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        for index in self._read_nope_layers(config):
            self.attention_specs[index] = replace(self.attention_specs[index], rope=None)

    @override
    def read_sliding_layers(self, config: Config) -> Collection[int] | None:
        return self._read_nope_layers(config) if uses_sliding_window(config) else None

    def _read_nope_layers(self, config: Config) -> set[int]:
        """Return the indices of the layers without rope. In `no_rope_layers`, those are the entries that are 0."""
        interval = config.size("no_rope_layer_interval", 4)
        default = [int((index + 1) % interval != 0) for index in range(self.num_layers)]
        has_rope = read_integers(config, "no_rope_layers", default)
        if len(has_rope) != self.num_layers or not set(has_rope) <= {0, 1}:
            raise config.error("no_rope_layers", f"must have a 0 or a 1 for each of the {self.num_layers} layers")
        return {index for index in range(self.num_layers) if not has_rope[index]}


_DEFAULTS = llama.DEFAULTS | {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": True,
}

FAMILIES = (ModelFamily("SmolLM3ForCausalLM", "smollm3", SmolLm3Config, llama.build_model, _DEFAULTS),)
