"""Write random weights of a real model's shape, in a real format, with one shard per layer.

The directory has no tokenizer and is only for measuring speed and memory. Its config has the keys that vLLM requires.
"""

import argparse
import json
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

_LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "hidden_act": "silu", "rms_norm_eps": 1e-5}
_DEEPSEEK = {
    "architectures": ["DeepseekV2ForCausalLM"],
    "model_type": "deepseek_v2",
    "vocab_size": 102400,
    "max_position_embeddings": 163840,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 1,
    "moe_layer_freq": 1,
    "n_shared_experts": 2,
    "num_experts_per_tok": 6,
    "norm_topk_prob": False,
    "scoring_func": "softmax",
    "rope_theta": 1e4,
    "rope_scaling": {
        "type": "yarn",
        "factor": 40.0,
        "original_max_position_embeddings": 4096,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "mscale": 0.707,
        "mscale_all_dim": 0.707,
    },
}
_GEMMA3 = {
    "architectures": ["Gemma3ForCausalLM"],
    "model_type": "gemma3_text",
    "vocab_size": 262144,
    "max_position_embeddings": 32768,
    "hidden_activation": "gelu_pytorch_tanh",
    "rms_norm_eps": 1e-6,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 512,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "tie_word_embeddings": True,
}
_QWEN_VL = {
    "architectures": ["Qwen2_5_VLForConditionalGeneration"],
    "model_type": "qwen2_5_vl",
    "max_position_embeddings": 128000,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
    "vision_start_token_id": 151652,
    "vision_end_token_id": 151653,
    "image_token_id": 151655,
    "video_token_id": 151656,
}
_QWEN_TOWER = {
    "depth": 32,
    "hidden_size": 1280,
    "intermediate_size": 3420,
    "num_heads": 16,
    "patch_size": 14,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "window_size": 112,
    "fullatt_block_indexes": [7, 15, 23, 31],
    "tokens_per_second": 2,
}


def _make_sizes(num_layers, hidden_size, intermediate_size, num_heads, num_kv_heads):
    return {
        "num_hidden_layers": num_layers,
        "hidden_size": hidden_size,
        "intermediate_size": intermediate_size,
        "num_attention_heads": num_heads,
        "num_key_value_heads": num_kv_heads,
    }


SHAPES = {
    "smollm2-1.7b": _LLAMA
    | _make_sizes(24, 2048, 8192, 32, 32)
    | {"vocab_size": 49152, "max_position_embeddings": 8192},
    "llama-3-8b": _LLAMA
    | _make_sizes(32, 4096, 14336, 32, 8)
    | {"vocab_size": 128256, "max_position_embeddings": 8192},
    "gemma-3-1b": _GEMMA3 | _make_sizes(26, 1152, 6912, 4, 1),
    "deepseek-v2-lite": _DEEPSEEK
    | _make_sizes(27, 2048, 11008, 16, 16)  # the one dense MLP has 10944, but vLLM needs a multiple of GROUP_SIZE
    | {"q_lora_rank": None, "n_routed_experts": 64, "moe_intermediate_size": 1408}
    | {"topk_method": "greedy", "n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.0},
    "deepseek-v2.5": _DEEPSEEK
    | _make_sizes(60, 5120, 12288, 128, 128)
    | {"q_lora_rank": 1536, "n_routed_experts": 160, "moe_intermediate_size": 1536}
    | {"topk_method": "group_limited_greedy", "n_group": 8, "topk_group": 3, "routed_scaling_factor": 16.0},
    "qwen2.5-vl-3b": _QWEN_VL
    | _make_sizes(36, 2048, 11008, 16, 2)
    | {"vocab_size": 151936, "tie_word_embeddings": True, "vision_config": _QWEN_TOWER | {"out_hidden_size": 2048}},
    "qwen2.5-vl-7b": _QWEN_VL
    | _make_sizes(28, 3584, 18944, 28, 4)
    | {"vocab_size": 152064, "vision_config": _QWEN_TOWER | {"out_hidden_size": 3584}},
}
GROUP_SIZE = 128
_rng = np.random.default_rng(0)


def _make_floats(rows, columns, deviation=None, dtype=ml_dtypes.bfloat16):
    values = _rng.random((rows, columns), np.float32) - np.float32(0.5)
    return (values * np.float32(12**0.5 * (deviation or columns**-0.5))).astype(dtype)


def _make_words(*shape):
    """Return random nonzero fields, so that their mean is the zero point and the layer's outputs do not drift."""
    words = _rng.integers(0, 2**32, shape, np.uint32)
    is_zero_field = ~(words | words >> 1 | words >> 2 | words >> 3) & np.uint32(0x11111111)
    return (words | is_zero_field << 3).view(np.int32)


def _make_scales(shape, columns, bits, dtype=ml_dtypes.bfloat16):
    return (_rng.uniform(0.8, 1.2, shape) * 12**0.5 / 2**bits / columns**0.5).astype(dtype)


def _make_packed_layer(rows, columns, bits):
    return {
        "weight_packed": _make_words(rows, -(-columns * bits // 32)),
        "weight_scale": _make_scales((rows, -(-columns // GROUP_SIZE)), columns, bits),
        "weight_shape": np.array([rows, columns]),
    }


def _make_qweight_layer(rows, columns, qweight_shape, zero_words):
    num_groups = -(-columns // GROUP_SIZE)
    return {
        "qzeros": _rng.choice(np.uint32(zero_words), (num_groups, rows // 8)).view(np.int32),
        "qweight": _make_words(*qweight_shape),
        "scales": _make_scales((num_groups, rows), columns, 4, np.float16),
    }


def _make_awq_layer(rows, columns):
    return _make_qweight_layer(rows, columns, (columns, rows // 8), [0x78978979, 0x98798797])


def _make_gptq_layer(rows, columns):
    tensors = _make_qweight_layer(rows, columns, (columns // 8, rows), [0x77777777])
    return tensors | {"g_idx": _rng.permutation(columns).astype(np.int32) // GROUP_SIZE}


def _make_bf16_layer(rows, columns):
    return {"weight": _make_floats(rows, columns)}


def _make_int8_layer(rows, columns):
    codes = _rng.integers(-127, 128, (rows, columns), np.int8)
    return {"weight": codes, "weight_scale": _make_scales((rows, 1), columns, 8)}


def _make_fp8_layer(rows, columns):
    codes = _make_floats(rows, columns, 74, ml_dtypes.float8_e4m3fn)
    return {"weight": codes, "weight_scale": _make_scales((rows, 1), columns, 8)}


def _make_compressed_config(storage, bits, kind="int"):
    weights = {"num_bits": bits, "type": kind, "symmetric": True}
    if storage == "pack-quantized":
        group = {"weights": weights | {"strategy": "group", "group_size": GROUP_SIZE}}
    else:
        inputs = weights | {"strategy": "token", "dynamic": True}
        group = {"weights": weights | {"strategy": "channel"}, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "format": storage,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group | {"targets": ["Linear"]}},
        "ignore": ["lm_head"],
    }


# Each format's `quantization_config`, and the function that makes a layer's tensors from its shape.
FORMATS = {
    "w4a16": (_make_compressed_config("pack-quantized", 4), partial(_make_packed_layer, bits=4)),
    "w8a16": (_make_compressed_config("pack-quantized", 8), partial(_make_packed_layer, bits=8)),
    "w8a8": (_make_compressed_config("int-quantized", 8), _make_int8_layer),
    "fp8": (_make_compressed_config("float-quantized", 8, "float"), _make_fp8_layer),
    "awq": (
        {"quant_method": "awq", "version": "gemm", "bits": 4, "group_size": GROUP_SIZE, "zero_point": True},
        _make_awq_layer,
    ),
    "gptq-act-order": (
        {"quant_method": "gptq", "bits": 4, "group_size": GROUP_SIZE, "sym": True, "desc_act": True},
        _make_gptq_layer,
    ),
    "bf16": (None, _make_bf16_layer),
}
# AWQ and GPTQ cannot pack the tower's intermediate size of 3420, and leave the tower in float.
_TOWER_FORMATS = ("w4a16", "w8a16", "w8a8", "fp8")


def _is_gemma(config):
    return config["model_type"] == _GEMMA3["model_type"]


def _get_mlp_shapes(name, hidden_size, intermediate_size):
    return {
        f"{name}.gate_proj": (intermediate_size, hidden_size),
        f"{name}.up_proj": (intermediate_size, hidden_size),
        f"{name}.down_proj": (hidden_size, intermediate_size),
    }


def _get_attention_shapes(config):
    """Return the shape of each module: two sizes for a linear layer, and one for a norm."""
    hidden_size = config["hidden_size"]
    head_dim = config.get("head_dim", hidden_size // config["num_attention_heads"])
    query_size = config["num_attention_heads"] * head_dim
    kv_size = config["num_key_value_heads"] * head_dim
    norms = {"q_norm": (head_dim,), "k_norm": (head_dim,)} if _is_gemma(config) else {}
    return norms | {
        "q_proj": (query_size, hidden_size),
        "k_proj": (kv_size, hidden_size),
        "v_proj": (kv_size, hidden_size),
        "o_proj": (hidden_size, query_size),
    }


def _get_latent_attention_shapes(config):
    hidden_size = config["hidden_size"]
    num_heads = config["num_attention_heads"]
    query_size = num_heads * (config["qk_nope_head_dim"] + config["qk_rope_head_dim"])
    query_rank = config["q_lora_rank"]
    kv_rank = config["kv_lora_rank"]
    shapes = {"q_proj": (query_size, hidden_size)}
    if query_rank:
        shapes = {
            "q_a_proj": (query_rank, hidden_size),
            "q_a_layernorm": (query_rank,),
            "q_b_proj": (query_size, query_rank),
        }
    return shapes | {
        "kv_a_proj_with_mqa": (kv_rank + config["qk_rope_head_dim"], hidden_size),
        "kv_a_layernorm": (kv_rank,),
        "kv_b_proj": (num_heads * (config["qk_nope_head_dim"] + config["v_head_dim"]), kv_rank),
        "o_proj": (hidden_size, num_heads * config["v_head_dim"]),
    }


def _make_norm(config, size):
    """Return weights for a gain of about 1. Gemma's gain is `1 + weight`."""
    return _make_floats(1, size, 0.02)[0] if _is_gemma(config) else np.ones(size, ml_dtypes.bfloat16)


def _make_tensors(config, prefix, shapes, make_linear, biased_modules=()):
    tensors = {}
    for module, shape in shapes.items():
        is_linear = len(shape) == 2
        module_tensors = make_linear(*shape) if is_linear else {"weight": _make_norm(config, *shape)}
        if is_linear and module in biased_modules:
            module_tensors["bias"] = _make_floats(1, shape[0], 0.02)[0]
        tensors |= {f"{prefix}.{module}.{suffix}": tensor for suffix, tensor in module_tensors.items()}
    return tensors


def _make_decoder_layer(config, layer_index, make_linear):
    prefix = f"model.layers.{layer_index}"
    hidden_size = config["hidden_size"]
    attention = _get_latent_attention_shapes(config) if "kv_lora_rank" in config else _get_attention_shapes(config)
    shapes = {f"self_attn.{name}": shape for name, shape in attention.items()}
    norms = ["input", "post_attention", *(["pre_feedforward", "post_feedforward"] if _is_gemma(config) else [])]
    shapes |= {f"{name}_layernorm": (hidden_size,) for name in norms}
    router = {}
    if "n_routed_experts" in config and layer_index >= config["first_k_dense_replace"]:
        expert_size = config["moe_intermediate_size"]
        router = {f"{prefix}.mlp.gate.weight": _make_floats(config["n_routed_experts"], hidden_size)}
        shapes |= _get_mlp_shapes("mlp.shared_experts", hidden_size, expert_size * config["n_shared_experts"])
        for expert_index in range(config["n_routed_experts"]):
            shapes |= _get_mlp_shapes(f"mlp.experts.{expert_index}", hidden_size, expert_size)
    else:
        shapes |= _get_mlp_shapes("mlp", hidden_size, config["intermediate_size"])
    biased_modules = [f"self_attn.{name}_proj" for name in "qkv"] if "vision_config" in config else []
    return router | _make_tensors(config, prefix, shapes, make_linear, biased_modules)


def _generate_tower_shards(config, make_linear):
    tower = config["vision_config"]
    size = tower["hidden_size"]
    layer_shapes = {"norm1": (size,), "attn.qkv": (3 * size, size), "attn.proj": (size, size), "norm2": (size,)}
    layer_shapes |= _get_mlp_shapes("mlp", size, tower["intermediate_size"])
    for index in range(tower["depth"]):
        yield _make_tensors(config, f"visual.blocks.{index}", layer_shapes, make_linear, layer_shapes)
    patch_shape = (3, tower["temporal_patch_size"], tower["patch_size"], tower["patch_size"])
    stem = {"visual.patch_embed.proj.weight": _make_floats(size, np.prod(patch_shape)).reshape(size, *patch_shape)}
    merged_size = size * tower["spatial_merge_size"] ** 2
    shapes = {"ln_q": (size,), "mlp.0": (merged_size, merged_size), "mlp.2": (tower["out_hidden_size"], merged_size)}
    yield stem | _make_tensors(config, "visual.merger", shapes, make_linear, shapes)


def _generate_shards(config, format_name):
    _, make_linear = FORMATS[format_name]
    vocabulary_shape = (config["vocab_size"], config["hidden_size"])
    embedding_scale = config["hidden_size"] ** 0.5 if _is_gemma(config) else 1
    yield {"model.embed_tokens.weight": _make_floats(*vocabulary_shape, 4 / embedding_scale)}
    for index in range(config["num_hidden_layers"]):
        yield _make_decoder_layer(config, index, make_linear)
    head = {} if config.get("tie_word_embeddings") else {"lm_head.weight": _make_floats(*vocabulary_shape)}
    yield {"model.norm.weight": _make_norm(config, config["hidden_size"])} | head
    if "vision_config" in config:
        yield from _generate_tower_shards(config, make_linear if format_name in _TOWER_FORMATS else _make_bf16_layer)


def write_checkpoint(output_directory, config, format_name):
    output_directory.mkdir(parents=True)
    num_shards = config["num_hidden_layers"] + 2
    if "vision_config" in config:
        num_shards += config["vision_config"]["depth"] + 1
    weight_map = {}
    for number, tensors in enumerate(_generate_shards(config, format_name), 1):
        name = f"model-{number:05}-of-{num_shards:05}.safetensors"
        save_file(tensors, output_directory / name, {"format": "pt"})
        weight_map |= dict.fromkeys(tensors, name)
    index = {"metadata": {}, "weight_map": weight_map}
    (output_directory / "model.safetensors.index.json").write_text(json.dumps(index))

    config = config | {"dtype": "bfloat16"}
    quantization, _ = FORMATS[format_name]
    if format_name == "awq" and "vision_config" in config:
        quantization = quantization | {"modules_to_not_convert": ["visual"]}
    if quantization:
        config["quantization_config"] = quantization
    (output_directory / "config.json").write_text(json.dumps(config, indent=2))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("format", choices=FORMATS)
    parser.add_argument("output_directory", type=Path, help="a directory that does not exist yet")
    parser.add_argument("--layers", type=int, help="fewer than the real model has")
    args = parser.parse_args()
    overrides = {"num_hidden_layers": args.layers} if args.layers else {}
    write_checkpoint(args.output_directory, SHAPES[args.shape] | overrides, args.format)
