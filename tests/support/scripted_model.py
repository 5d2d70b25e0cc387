"""A one-block Llama that answers any prompt with a fixed sequence of tokens."""

import json

import numpy as np
from safetensors.numpy import save_file

VOCAB_SIZE, HIDDEN_SIZE = 640, 64


def write_scripted_weights(directory, token_ids, decoy_id=None):
    """Write config.json and weights that generate the distinct `token_ids`, and then start again.

    `decoy_id` gets a larger logit than the scripted token at every position.
    """
    rng = np.random.default_rng(0)

    def make_noise(*shape):
        return rng.normal(0, 1e-3, shape).astype(np.float32)

    embedding, head = make_noise(VOCAB_SIZE, HIDDEN_SIZE), make_noise(VOCAB_SIZE, HIDDEN_SIZE)
    embedding[:, 0] = 1
    for index, token_id in enumerate(token_ids):
        head[token_id, index] = 5
        embedding[token_id, 0] = 0
        embedding[token_id, (index + 1) % len(token_ids)] = 1
    if decoy_id is not None:
        head[decoy_id, : len(token_ids)] = 8
    block = "model.layers.0"
    projections = [f"self_attn.{name}_proj" for name in "qkvo"] + [
        f"mlp.{name}_proj" for name in ("gate", "up", "down")
    ]
    norms = ["model.norm", f"{block}.input_layernorm", f"{block}.post_attention_layernorm"]
    tensors = {"model.embed_tokens.weight": embedding, "lm_head.weight": head}
    tensors |= {f"{block}.{name}.weight": make_noise(HIDDEN_SIZE, HIDDEN_SIZE) for name in projections}
    tensors |= {f"{name}.weight": np.ones(HIDDEN_SIZE, np.float32) for name in norms}
    save_file(tensors, directory / "model.safetensors")
    sizes = {"vocab_size": VOCAB_SIZE, "hidden_size": HIDDEN_SIZE, "intermediate_size": HIDDEN_SIZE}
    config = {"model_type": "llama", "num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 256}
    (directory / "config.json").write_text(json.dumps(config | sizes))
    return directory
