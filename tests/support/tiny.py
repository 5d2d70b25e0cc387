"""Tiny random models of every family, written by transformers, and the logits that transformers gives for them."""

import json

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from lowbit.core.config import Config
from lowbit.core.multimodal import MultimodalItem
from lowbit.models import read_architecture

_COMMON = {
    "vocab_size": 131,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.17,
    "logits_scaling": 0.7,
}
_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2}
_DEEPSEEK = {
    "num_key_value_heads": 4,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 24,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 32,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
}
_GEMMA3 = {
    "head_dim": 32,
    "query_pre_attn_scalar": 24,
    "sliding_window": 19,
    "sliding_window_pattern": 2,
    "rope_theta": 1000.0,
    "rope_local_base_freq": 100.0,
}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 19},
    "mixtral": _EXPERTS,
    "qwen2": {},
    "qwen3": {"head_dim": 32},
    "qwen3_moe": {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "granite": _GRANITE,
    "granitemoe": _GRANITE | _EXPERTS,
    "deepseek_v2": _DEEPSEEK | {"topk_method": "group_limited_greedy"},
    "deepseek_v3": _DEEPSEEK,
    "gemma3_text": _GEMMA3,
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False, "rope_theta": 1000.0},
    "smollm3": {"no_rope_layer_interval": 2, "rope_theta": 1000.0, "pad_token_id": 0},
    "olmo2": {},
}
IMAGE, VIDEO = 129, 130
_QWEN_TOWER = {
    "depth": 3,
    "hidden_size": 48,
    "intermediate_size": 40,
    "num_heads": 2,
    "out_hidden_size": 64,
    "patch_size": 4,
    "window_size": 16,
    "fullatt_block_indexes": [1],
    "tokens_per_second": 2,
}
_SIGLIP = {"hidden_size": 48, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION_FAMILIES = {
    "qwen2_5_vl": _COMMON
    | {"image_token_id": IMAGE, "video_token_id": VIDEO, "vision_start_token_id": 127, "vision_end_token_id": 128}
    | {"rope_theta": 20.0, "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}, "vision_config": _QWEN_TOWER},
    "idefics3": {"image_token_id": IMAGE, "scale_factor": 2, "text_config": _COMMON | {"model_type": "llama"}}
    | {"vision_config": _SIGLIP | {"image_size": 24, "patch_size": 4}},
}
_GEMMA3_MULTIMODAL = {
    "text_config": _COMMON | _GEMMA3 | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "vision_config": _SIGLIP | {"image_size": 16, "patch_size": 4, "vision_use_head": False},
    "mm_tokens_per_image": 4,
    "image_token_index": IMAGE,
}
"""The model type `gemma3`, whose vision encoder lowbit skips."""


def tiny_config(family="llama", **settings):
    """Return a family's config. For a vision family, `vision_config` changes only the keys that it has."""
    if family == "gemma3":
        return {"model_type": family} | _GEMMA3_MULTIMODAL | settings
    if family in VISION_FAMILIES:
        tower = VISION_FAMILIES[family]["vision_config"] | settings.get("vision_config", {})
        return {"model_type": family} | VISION_FAMILIES[family] | settings | {"vision_config": tower}
    return {"model_type": family} | _COMMON | FAMILIES[family] | settings


def resave_config(values):
    """Return the config as transformers saves it, with every default and in its current format."""
    return _make_transformers_config(values).to_dict()


def _make_transformers_config(values):
    return transformers.AutoConfig.for_model(**json.loads(json.dumps(values)))  # a copy, since it edits nested values


def describe_config(values):
    """Return every setting that lowbit reads from the config `values`, as text that can be compared."""
    architecture = read_architecture(Config("config.json", values))
    return [architecture.name, *repr(vars(architecture.config)).split(", ")]


def write_tiny(directory, family="llama", *, seed=0, dtype=torch.float32, original_names=True, **settings):
    """Write a model with no tokenizer, and return `directory`. `settings` go into its config unchanged.

    Without `original_names` the tensors are named as transformers 5 holds them in memory, with experts stacked.
    """
    values = tiny_config(family, **settings)
    model = _get_auto_class(family).from_config(_make_transformers_config(values))
    _randomize_weights(model, torch.Generator().manual_seed(seed))
    model.to(dtype).save_pretrained(directory, save_original_format=original_names)
    (directory / "config.json").write_text(json.dumps({"architectures": [type(model).__name__]} | values))
    return directory


def _get_auto_class(family):
    is_multimodal = family in (*VISION_FAMILIES, "gemma3")
    return transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM


def _randomize_weights(model, generator):
    """Set weights that preserve magnitudes, so that attention is sharp and an error anywhere reaches the logits."""
    for name, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        if tensor.ndim > 1:
            inputs = tensor[0].numel() if "patch_embed" in name else tensor.shape[-1]
            tensor.copy_(noise * (1.5 if "q_" in name else 1) / inputs**0.5)
        else:
            is_centered = name.endswith("bias") or model.config.model_type.startswith("gemma")  # gain is 1 + weight
            tensor.copy_(0.3 * noise + (0 if is_centered else 1))


def tiny_prompt(length=70, seed=0):
    return np.random.default_rng(seed).integers(3, _COMMON["vocab_size"], length)


def random_mm_item(vision, grid, seconds_per_step=None):
    patches = np.random.default_rng(grid).standard_normal((np.prod(grid), np.prod(vision.patch_shape)), np.float32)
    return MultimodalItem(patches, grid, repr((grid, seconds_per_step)).encode(), seconds_per_step)


def transformers_logits(directory, tokens, **inputs):
    """Return float32 [T, V]. `inputs` are a vision model's other arrays."""
    family = json.loads((directory / "config.json").read_text())["model_type"]
    model, report = _get_auto_class(family).from_pretrained(
        directory,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not any(report.values()), report
    with torch.no_grad():
        tensors = {name: torch.tensor(values) for name, values in inputs.items()}
        return model(torch.tensor(np.asarray(tokens))[None], use_cache=False, **tensors).logits[0].numpy()


def edit_config(directory, **settings):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def edit_tensors(directory, edit):
    """Replace the checkpoint's dict of torch tensors by the result of `edit` on it."""
    path = directory / "model.safetensors"
    tensors = edit(load_file(path))
    save_file({name: tensor.clone().contiguous() for name, tensor in tensors.items()}, path, {"format": "pt"})
