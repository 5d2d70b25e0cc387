"""Rewrites a Llama checkpoint's tensors so that it computes the same function with activation outlier channels."""

from typing import NamedTuple

import numpy as np

SITES = ("norms", "mlp", "values", "keys", "head")


class Outliers(NamedTuple):
    fraction: float
    """Of the channels. At least one is chosen."""
    gains: tuple[float, float]
    """Each chosen channel is multiplied by a log-uniform value in this range."""
    is_clustered: bool = False

    def sample_gains(self, rng, num_channels):
        count = max(1, round(self.fraction * num_channels))
        if self.is_clustered:
            channels = rng.integers(num_channels - count + 1) + np.arange(count)
        else:
            channels = rng.choice(num_channels, count, replace=False)
        gains = np.ones(num_channels, np.float32)
        gains[channels] = np.exp(rng.uniform(*np.log(self.gains), count))
        return gains


def inject_outliers(config, tensors, outliers, sites=SITES):
    """Return new tensors, with an untied head. Producers' outputs are multiplied and consumers' weights divided."""
    rng = np.random.default_rng(0)
    tensors = {"lm_head.weight": tensors["model.embed_tokens.weight"]} | tensors
    num_kv_heads = config["num_key_value_heads"]
    queries_per_kv_head = config["num_attention_heads"] // num_kv_heads
    head_dim = config["hidden_size"] // config["num_attention_heads"]

    def multiply(module, factors):
        tensor = tensors[f"{module}.weight"]
        tensors[f"{module}.weight"] = (tensor.astype(np.float32) * factors).astype(tensor.dtype)

    def rescale_norm(norm, *consumers):
        gains = outliers.sample_gains(rng, config["hidden_size"])
        multiply(norm, gains)
        for consumer in consumers:
            multiply(consumer, 1 / gains)

    def repeat_for_query_heads(gains):
        return np.repeat(gains.reshape(num_kv_heads, head_dim), queries_per_kv_head, axis=0).reshape(-1)

    if "head" in sites:
        rescale_norm("model.norm", "lm_head")
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        q, k, v, o = (f"{layer}.self_attn.{name}_proj" for name in "qkvo")
        gate, up, down = (f"{layer}.mlp.{name}_proj" for name in ("gate", "up", "down"))
        if "norms" in sites:
            rescale_norm(f"{layer}.input_layernorm", q, k, v)
            rescale_norm(f"{layer}.post_attention_layernorm", gate, up)
        if "mlp" in sites:
            gains = outliers.sample_gains(rng, config["intermediate_size"])
            multiply(up, gains[:, None])
            multiply(down, 1 / gains)
        if "values" in sites:
            gains = outliers.sample_gains(rng, num_kv_heads * head_dim)
            multiply(v, gains[:, None])
            multiply(o, 1 / repeat_for_query_heads(gains))
        if "keys" in sites:  # the two channels that rope mixes need one gain; odd layers enlarge the queries instead
            pair_gains = outliers.sample_gains(rng, num_kv_heads * head_dim // 2) ** (-1) ** index
            gains = np.tile(pair_gains.reshape(num_kv_heads, -1), 2).reshape(-1)
            multiply(k, gains[:, None])
            multiply(q, 1 / repeat_for_query_heads(gains)[:, None])
    return tensors
