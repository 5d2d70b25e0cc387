"""Small writers of every checkpoint format. They share no code with lowbit's readers.

A `Writer` turns a float matrix into a layer's tensors and the float32 matrix that those represent. `write_checkpoint`
does that for a whole model, and `WRITERS` has one writer for each scheme.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import ml_dtypes
import numpy as np

BF16, FP8 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
MAX_STATIC_INPUT = 8.0
"""Static schemes are calibrated for inputs of about this size at most."""


class EncodedLayer(NamedTuple):
    tensors: dict
    """By the suffixes of their names."""
    weight: np.ndarray
    bias: np.ndarray | None = None


@dataclass(frozen=True)
class Writer:
    encode: Callable
    """(float32 [N, K], bias or None, random generator) -> EncodedLayer"""
    settings: dict = field(default_factory=dict)
    """config.json's `quantization_config`."""
    modelslim_type: str | None = None


def pack_bits(fields, bits):
    """Pack unsigned [..., K] densely from the lowest bit, as int32 [..., ceil(K * bits / 32)]."""
    stream = np.unpackbits(fields.astype(np.uint8)[..., None], axis=-1, count=bits, bitorder="little")
    stream = stream.reshape(*fields.shape[:-1], -1)
    stream = np.pad(stream, [(0, 0)] * (fields.ndim - 1) + [(0, -stream.shape[-1] % 32)])
    return np.ascontiguousarray(np.packbits(stream, axis=-1, bitorder="little")).view(np.int32)


class _ScaleBlocks:
    """The scale of each weight: blocks of `rows` by `columns` (None is all), perhaps of scattered inputs."""

    def __init__(self, shape, rows, columns, shuffle=None):
        self.row_blocks = np.arange(shape[0]) // (rows or shape[0])
        self.group_index = (np.arange(shape[1]) // (columns or shape[1])).astype(np.int32)
        if shuffle:
            self.group_index = shuffle.permutation(self.group_index)

    def reduce_max(self, values):
        result = np.full((self.row_blocks.max() + 1, self.group_index.max() + 1), 1e-4, np.float32)
        np.maximum.at(result, (self.row_blocks[:, None], self.group_index), values)
        return result

    def expand_blocks(self, blocks):
        return blocks.astype(np.float32)[self.row_blocks[:, None], self.group_index]


def _round_to_int(values, scale_blocks, bits, symmetric, dtype):
    """Return unsigned codes, scales, zero points, and the dequantized values."""
    max_code = 2**bits - 1
    high, low = (
        (scale_blocks.reduce_max(abs(values)),) * 2
        if symmetric
        else (scale_blocks.reduce_max(values), scale_blocks.reduce_max(-values))
    )
    scales = ((high + low) / max_code).astype(dtype)
    zeros = np.full(scales.shape, 2 ** (bits - 1)) if symmetric else np.rint(low / scales).clip(0, max_code).astype(int)
    codes = np.rint(values / scale_blocks.expand_blocks(scales) + scale_blocks.expand_blocks(zeros)).clip(0, max_code)
    return (
        codes.astype(int),
        scales,
        zeros,
        (codes - scale_blocks.expand_blocks(zeros)) * scale_blocks.expand_blocks(scales),
    )


def _round_to_fp8(values, scale_blocks, dtype):
    scales = (scale_blocks.reduce_max(abs(values)) / 448).astype(dtype)
    codes = (values / scale_blocks.expand_blocks(scales)).clip(-448, 448).astype(FP8)
    return codes, scales, codes.astype(np.float32) * scale_blocks.expand_blocks(scales)


def _make_layer(tensors, weight, bias, dtype):
    if bias is None:
        return EncodedLayer(tensors, weight)
    return EncodedLayer(tensors | {"bias": bias.astype(dtype)}, weight, bias.astype(dtype).astype(np.float32))


def make_float_writer(dtype):
    def encode(values, bias, rng):
        return _make_layer({"weight": values.astype(dtype)}, values.astype(dtype).astype(np.float32), bias, dtype)

    return Writer(encode)


def make_awq_writer(group_size=32):
    def pack_interleaved(fields):
        return pack_bits(fields.reshape(len(fields), -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]].reshape(fields.shape), 4)

    def encode(values, bias, rng):
        codes, scales, zeros, dequantized = _round_to_int(
            values, _ScaleBlocks(values.shape, 1, group_size), 4, False, np.float16
        )
        tensors = {"qweight": pack_interleaved(codes.T), "qzeros": pack_interleaved(zeros.T), "scales": scales.T}
        return _make_layer(tensors, dequantized, bias, np.float16)

    settings = {"quant_method": "awq", "bits": 4, "group_size": group_size or -1, "version": "GEMM", "zero_point": True}
    return Writer(encode, settings)


def make_gptq_writer(bits=4, group_size=32, *, version=1, symmetric=True, act_order=False):
    def pack_zeros(zeros):
        if version == 2:
            return pack_bits(zeros, bits)
        if bits == 3:
            return pack_bits((zeros - 1) % 8, bits)
        return pack_bits(zeros, bits) - pack_bits(np.ones_like(zeros), bits)

    def encode(values, bias, rng):
        scale_blocks = _ScaleBlocks(values.shape, 1, group_size, rng if act_order else None)
        codes, scales, zeros, dequantized = _round_to_int(values, scale_blocks, bits, symmetric, np.float16)
        tensors = {"qweight": pack_bits(codes, bits).T, "qzeros": pack_zeros(zeros.T), "scales": scales.T}
        return _make_layer(tensors | {"g_idx": scale_blocks.group_index}, dequantized, bias, np.float16)

    settings = {"quant_method": "gptq", "bits": bits, "group_size": group_size or -1, "sym": symmetric}
    return Writer(
        encode, settings | {"desc_act": act_order, "checkpoint_format": "gptq" if version == 1 else "gptq_v2"}
    )


def make_compressed_tensors_writer(
    bits=4, granularity=32, *, fp8=False, symmetric=True, act_order=False, inputs=None, packed=None
):
    """`granularity` is "tensor", "channel", a group size or a block's shape. `inputs` is None, "token", a group size,
    "static" or "static-asymmetric". Integers are packed unless `inputs` are quantized."""
    packed = not (fp8 or inputs) if packed is None else packed
    kind = "float" if fp8 else "int"
    midpoint = 2 ** (bits - 1)
    if isinstance(granularity, str):
        block, strategy = (1 if granularity == "channel" else None, None), {"strategy": granularity}
    elif isinstance(granularity, int):
        block, strategy = (1, granularity), {"strategy": "group", "group_size": granularity}
    else:
        block, strategy = granularity, {"strategy": "block", "block_structure": list(granularity)}

    def encode(values, bias, rng):
        scale_blocks = _ScaleBlocks(values.shape, *block, rng if act_order else None)
        if fp8:
            codes, scales, dequantized = _round_to_fp8(values, scale_blocks, BF16)
            tensors = {"weight": codes}
        else:
            codes, scales, zeros, dequantized = _round_to_int(values, scale_blocks, bits, symmetric, BF16)
            if packed:
                tensors = {"weight_packed": pack_bits(codes, bits), "weight_shape": np.array(values.shape)}
            else:
                tensors = {"weight": (codes - midpoint).astype(np.int8)}
            if not symmetric:
                tensors["weight_zero_point"] = (
                    pack_bits(zeros.T, bits).T if packed else (zeros - midpoint).astype(np.int8)
                )
        tensors["weight_scale"] = scales.reshape(1) if granularity == "tensor" else scales
        if act_order:
            tensors["weight_g_idx"] = scale_blocks.group_index
        if inputs in ("static", "static-asymmetric"):
            tensors["input_scale"] = np.array([MAX_STATIC_INPUT / (448 if fp8 else 127)], BF16)
        if inputs == "static-asymmetric":
            tensors["input_zero_point"] = np.array([-7], np.int8)
        return _make_layer(tensors, dequantized, bias, BF16)

    weights = {"num_bits": bits, "type": kind, "symmetric": symmetric, **strategy}
    group = {"targets": ["Linear"], "weights": weights | ({"actorder": "group"} if act_order else {})}
    if inputs:
        static = str(inputs).startswith("static")
        group["input_activations"] = {
            "num_bits": 8,
            "type": kind,
            "symmetric": inputs != "static-asymmetric",
            "dynamic": not static,
            "strategy": "tensor" if static else "token" if inputs == "token" else "group",
            "group_size": inputs if isinstance(inputs, int) else None,
        }
    layout = "pack-quantized" if packed else f"{kind}-quantized" if inputs else "naive-quantized"
    return Writer(encode, {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"group_0": group}})


def make_plain_fp8_writer(block=None, *, static=False):
    def encode(values, bias, rng):
        codes, scales, dequantized = _round_to_fp8(
            values, _ScaleBlocks(values.shape, *(block or (None, None))), np.float32
        )
        tensors = {"weight": codes} | ({"weight_scale_inv": scales} if block else {"weight_scale": scales.reshape(())})
        if static:
            tensors["input_scale"] = np.array(MAX_STATIC_INPUT / 448, np.float32)
        return _make_layer(tensors, dequantized, bias, BF16)

    activations = "static" if static else "dynamic"
    return Writer(encode, {"quant_method": "fp8", "activation_scheme": activations, "weight_block_size": block})


def make_modelslim_writer(*, static, old=False):
    """The old writer keeps a static layer's unused tensors, and stores `deq_scale` as bits in an int64."""

    def encode(values, bias, rng):
        codes, scales, _, dequantized = _round_to_int(values, _ScaleBlocks(values.shape, 1, None), 8, True, np.float16)
        tensors = {"weight": (codes - 128).astype(np.int8)}
        if old or not static:
            tensors |= {"weight_scale": scales, "weight_offset": np.zeros_like(scales)}
        layer = _make_layer(tensors, dequantized, bias, np.float16)
        if not static:
            return layer
        input_scale, offset = np.float32(MAX_STATIC_INPUT / 128), 5  # a power of two keeps `deq_scale` exact
        deq_scale = input_scale * scales[:, 0].astype(np.float32)
        steps = np.zeros(len(values)) if bias is None else np.rint(bias.astype(np.float64) / deq_scale)
        tensors = layer.tensors | {
            "input_scale": np.array([input_scale], np.float16),
            "input_offset": np.array([offset], np.float16),
            "deq_scale": deq_scale.view(np.uint32).astype(np.int64) if old else deq_scale,
            "quant_bias": (steps - offset * (codes - 128).sum(axis=1)).astype(np.int32),
        }
        return EncodedLayer(tensors, dequantized, None if bias is None else (steps * deq_scale).astype(np.float32))

    return Writer(encode, modelslim_type="W8A8" if static else "W8A8_DYNAMIC")


WRITERS = {
    "bf16": make_float_writer(BF16),
    "f16": make_float_writer(np.float16),
    "f32": make_float_writer(np.float32),
    "awq": make_awq_writer(),
    "awq-channel": make_awq_writer(None),
    "gptq": make_gptq_writer(),
    "gptq-channel": make_gptq_writer(4, None),
    "gptq-act-order": make_gptq_writer(symmetric=False, act_order=True),
    "gptq-v2": make_gptq_writer(version=2, symmetric=False),
    "gptq-w2": make_gptq_writer(2, 16, symmetric=False),
    "gptq-w3": make_gptq_writer(3),
    "gptq-w3-v2": make_gptq_writer(3, version=2, symmetric=False, act_order=True),
    "gptq-w8": make_gptq_writer(8, 64, symmetric=False, act_order=True),
    "ct-w4a16": make_compressed_tensors_writer(),
    "ct-w4a16-act-order": make_compressed_tensors_writer(symmetric=False, act_order=True),
    "ct-w3a16": make_compressed_tensors_writer(3),
    "ct-w8a16": make_compressed_tensors_writer(8, "channel"),
    "ct-w8a16-naive": make_compressed_tensors_writer(8, 64, symmetric=False, packed=False),
    "ct-w4a8": make_compressed_tensors_writer(inputs="token"),
    "ct-w4a8-packed": make_compressed_tensors_writer(4, "channel", inputs="token", packed=True),
    "ct-w8a8": make_compressed_tensors_writer(8, "channel", inputs="token"),
    "ct-w8a8-static": make_compressed_tensors_writer(8, "tensor", inputs="static"),
    "ct-w8a8-static-asymmetric": make_compressed_tensors_writer(8, "channel", inputs="static-asymmetric"),
    "ct-fp8": make_compressed_tensors_writer(8, "channel", fp8=True, inputs="token"),
    "ct-fp8-static": make_compressed_tensors_writer(8, "tensor", fp8=True, inputs="static"),
    "ct-fp8-block": make_compressed_tensors_writer(8, (32, 32), fp8=True, inputs=32),
    "ct-fp8-weights": make_compressed_tensors_writer(8, "channel", fp8=True),
    "fp8": make_plain_fp8_writer(),
    "fp8-static": make_plain_fp8_writer(static=True),
    "fp8-block": make_plain_fp8_writer([128, 128]),
    "modelslim-dynamic": make_modelslim_writer(static=False),
    "modelslim-static": make_modelslim_writer(static=True),
    "modelslim-static-old": make_modelslim_writer(static=True, old=True),
}


def is_projection(module):
    """Return whether quantizers select `module` by default: all but embeddings, routers and the head."""
    return not ("embed" in module or module.endswith(("lm_head", ".gate", "router.layer")))


def write_checkpoint(directory, config, tensors, writer, quantize=is_projection):
    """Write a float model with its matrices encoded, and return the float32 tensors that the files represent."""
    rng = np.random.default_rng(0)
    stored, types = dict(tensors), {}
    dequantized = {name: values.astype(np.float32) for name, values in tensors.items()}
    for name, values in tensors.items():
        module = name.removesuffix(".weight")
        if module != name and values.ndim == 2 and quantize(module):
            del stored[name]
            layer = writer.encode(dequantized[name], dequantized.get(f"{module}.bias"), rng)
            stored |= {f"{module}.{suffix}": array for suffix, array in layer.tensors.items()}
            types |= {f"{module}.{suffix}": writer.modelslim_type for suffix in layer.tensors}
            dequantized |= {name: layer.weight} | ({} if layer.bias is None else {f"{module}.bias": layer.bias})
    directory.mkdir(parents=True, exist_ok=True)
    write_json(
        directory / "config.json", config | ({"quantization_config": writer.settings} if writer.settings else {})
    )
    if writer.modelslim_type:
        description = {"model_quant_type": writer.modelslim_type} | dict.fromkeys(stored, "FLOAT") | types
        write_json(directory / "quant_model_description.json", description)
    save_tensors(
        directory / ("quant_model_weights.safetensors" if writer.modelslim_type else "model.safetensors"), stored
    )
    return dequantized


def write_json(path, value):
    path.write_text(json.dumps(value))


def save_tensors(path, tensors, misalign=0):
    """Write a safetensors file of any types, whose data starts `misalign` bytes past a multiple of 8."""
    header, offset = {}, 0
    for name, array in tensors.items():
        special = {"bfloat16": "BF16", "float8_e4m3fn": "F8_E4M3"}.get(array.dtype.name)
        dtype = special or f"{array.dtype.kind.upper()}{8 * array.itemsize}"
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": [offset, offset + array.nbytes]}
        offset += array.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8 + misalign)
    path.write_bytes(len(text).to_bytes(8, "little") + text + b"".join(array.tobytes() for array in tensors.values()))
