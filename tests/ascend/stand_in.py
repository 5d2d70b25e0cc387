"""`torch_npu` on the CPU: each operator as Huawei documents it for Atlas A2, refusing what the documents rule out.

Parameters have the real schemas' names, order and defaults. Those that lowbit never passes are left out, or refused.
"""

import sys
from collections import Counter
from contextlib import contextmanager
from functools import wraps
from itertools import pairwise
from types import SimpleNamespace

import torch
from torch import bfloat16, float16, float32, int8, int32, int64

HALF_DTYPES = (float16, bfloat16)
INT32_MAX = 2**31 - 1
calls = Counter()

npu = SimpleNamespace(
    is_available=lambda: True,
    is_bf16_supported=lambda: True,
    get_device_name=lambda: "Ascend stand-in",
    mem_get_info=lambda: (2 << 30, 2 << 30),
    memory_reserved=lambda: 0,
    max_memory_reserved=lambda: 0,
    reset_peak_memory_stats=lambda: None,
    empty_cache=lambda: None,
)


def install():
    sys.modules["torch_npu"] = sys.modules[__name__]
    torch.Tensor.npu = lambda tensor: tensor


@contextmanager
def installed():
    """Install the stand-in for a block only, since other libraries look for an NPU too."""
    if "torch_npu" in sys.modules:
        yield
        return
    install()
    try:
        yield
    finally:
        del sys.modules["torch_npu"], torch.Tensor.npu


def require(condition, constraint):
    if not condition:
        raise RuntimeError(f"torch_npu refuses this: {constraint}")


def matches(tensor, dtypes, *shapes):
    return tensor.dtype in dtypes and tuple(tensor.shape) in shapes


def operator(function):
    @wraps(function)
    def counted(*arguments, **keywords):
        calls[function.__name__] += 1
        with torch._C.DisableTorchFunction():  # an operator is one launch, whatever it calls here
            return function(*arguments, **keywords)

    return counted


@operator
def npu_quantize(self, scales, zero_points, dtype, axis=1, div_mode=True):
    require(div_mode and dtype == torch.qint8 and axis == self.ndim - 1, "only division to qint8 is modeled")
    require(self.dtype in (float32, *HALF_DTYPES), "input type")
    require(matches(scales, (float32, bfloat16), self.shape[-1:]), "scales")
    require(matches(zero_points, (int8, torch.uint8, int32, bfloat16), scales.shape), "zero_points")
    return (self.float() / scales + zero_points).round().clamp(-128, 127).to(int8)


@operator
def npu_dynamic_quant(input):
    require(input.dtype in HALF_DTYPES and input.ndim > 1, "16-bit input with two axes or more")
    scale = input.float().abs().amax(dim=-1) / 127
    return (input / scale[..., None]).nan_to_num(0).round().to(int8), scale


def _check_matmul(x, weight):
    require(x.ndim == weight.ndim == 2 and x.shape[1] == len(weight), "[M, K] times [K, N]")
    require(x.numel() and 0 < max(weight.shape) <= 65535, "no empty tensor, and K and N up to 65535")
    return *x.shape, weight.shape[1]


@operator
def npu_quant_matmul(x1, x2, scale, *, pertoken_scale=None, bias=None, output_dtype=None):
    m, _, n = _check_matmul(x1, x2)
    require(x1.dtype == x2.dtype == int8, "int8 operands")
    require(output_dtype == bfloat16, "only bfloat16 output is modeled; the default is int8")
    require(matches(scale, (float32, bfloat16), (1,), (n,)), "scale")
    require(pertoken_scale is None or matches(pertoken_scale, [float32], (m,)), "pertoken_scale")
    require(bias is None or matches(bias, (int32, bfloat16, float32), (n,), (1, n)), "bias")
    before, after = (0, 0) if bias is None else (bias, 0) if bias.dtype == int32 else (0, bias)
    y = (x1.double() @ x2.double() + before) * scale
    return ((y if pertoken_scale is None else y * pertoken_scale[:, None]) + after).to(output_dtype)


@operator
def npu_convert_weight_to_int4pack(weight, inner_k_tiles=0):
    require(weight.dtype == int32 and weight.ndim == 2 and weight.is_contiguous(), "a contiguous int32 matrix")
    require(weight.shape[1] % 8 == 0 and weight.min() >= -8 and weight.max() <= 7, "int4 values, in eights")
    return ((weight.unflatten(1, (-1, 8)).long() & 15) << torch.arange(0, 32, 4)).sum(dim=-1).to(int32)


def _unpack_codes(weight):
    require(weight.dtype in (int8, int32), "int8, or int4 in int32")
    return weight if weight.dtype == int8 else (weight[..., None] << torch.arange(28, -1, -4).int() >> 28).flatten(-2)


def _multiply_dequantized(x, codes, scale, offset, group):
    """The weight is dequantized to the type of `x`, and the offset is added."""
    _, k, n = _check_matmul(x, codes)
    require(x.dtype in HALF_DTYPES, "16-bit x")
    require(matches(scale, [x.dtype], *([(-(-k // group), n)] if group else [(n,), (1, n)])), "antiquant_scale")
    require(offset is None or matches(offset, [x.dtype], scale.shape), "antiquant_offset")
    rows = torch.arange(k) // (group or k)
    weight = (codes + (0 if offset is None else offset.view(-1, n)[rows])) * scale.view(-1, n)[rows]
    return (x.float() @ weight.float()).to(x.dtype)


@operator
def npu_weight_quant_batchmatmul(x, weight, antiquant_scale, antiquant_offset=None, *, antiquant_group_size=0):
    require(antiquant_group_size % 32 == 0 and antiquant_group_size < len(weight), "groups of 32s, below K")
    require(all(t.is_contiguous() or t.T.is_contiguous() for t in (x, weight)), "plain or transposed operands")
    return _multiply_dequantized(x, _unpack_codes(weight), antiquant_scale, antiquant_offset, antiquant_group_size)


@operator
def npu_grouped_matmul(
    x,
    weight,
    *,
    scale=None,
    antiquant_scale=None,
    antiquant_offset=None,
    per_token_scale=None,
    group_list=None,
    split_item=0,
    group_type=None,
    output_dtype=None,
):
    [x], [weight] = x, weight
    require(split_item in (2, 3) and group_type == 0, "one x and one weight are grouped along M into one y")
    require(
        x.ndim == 2 and x.is_contiguous() and weight.ndim == 3 and len(weight) <= 1024, "x [M, K], weight [E, K, N]"
    )
    require(matches(group_list, [int64], weight.shape[:1]), "group_list")
    spans = list(pairwise([0, *group_list.tolist()]))
    require(all(start <= stop for start, stop in spans) and spans[-1][1] == len(x), "running totals that end at M")

    def multiply_expert(e, rows):
        if x.dtype == int8:
            require(weight.dtype == int8, "int8 weights for int8 x")
            require((scale[0].dtype, output_dtype) in [(bfloat16, bfloat16), (float32, float16)], "scale and output")
            require(
                scale[0].shape == weight.shape[::2] and matches(per_token_scale[0], [float32], x.shape[:1]), "scales"
            )
            return (x[rows].double() @ weight[e].double() * scale[0][e] * per_token_scale[0][rows, None]).to(
                output_dtype
            )
        require(output_dtype in (None, x.dtype) and scale is None and per_token_scale is None, "y has the type of x")
        if weight.is_floating_point():
            require(weight.dtype == x.dtype and antiquant_scale is None, "floats of one type")
            return (x[rows].float() @ weight[e].float()).to(x.dtype)
        scales, group = antiquant_scale[0][e], 0
        if scales.ndim == 2:
            require(weight.dtype == int32 and x.shape[1] % len(scales) == 0, "only int4 has groups, and they divide K")
            group = x.shape[1] // len(scales)
        return _multiply_dequantized(x[rows], _unpack_codes(weight[e]), scales, antiquant_offset[0][e], group)

    return [
        torch.cat([multiply_expert(e, slice(start, stop)) for e, (start, stop) in enumerate(spans) if start < stop])
    ]


@operator
def npu_rms_norm(self, gamma, epsilon=1e-6):
    require(self.dtype in (float32, *HALF_DTYPES) and 2 <= self.ndim <= 8, "a float input with 2 to 8 axes")
    require(matches(gamma, (self.dtype, float32), self.shape[-1:]), "gamma in the input's type or float32")
    rstd = (self.float().square().mean(dim=-1, keepdim=True) + epsilon).rsqrt()
    return (self * rstd * gamma).to(self.dtype), rstd


@operator
def npu_add_rms_norm(x1, x2, gamma, epsilon=1e-6):
    require(matches(x2, [x1.dtype], x1.shape) and gamma.dtype == x1.dtype, "x2 like x1, and gamma in their type")
    total = x1 + x2
    return *npu_rms_norm.__wrapped__(total, gamma, epsilon), total


@operator
def npu_swiglu(self, dim=-1):
    require(self.dtype in (float32, *HALF_DTYPES) and self.shape[dim] % 2 == 0, "a float input with an even length")
    require(self.is_contiguous() and self.numel(), "a contiguous input that is not empty")
    gate, up = self.float().chunk(2, dim)
    return (gate * gate.sigmoid() * up).to(self.dtype)


@operator
def npu_rotary_mul(self, r1, r2, rotary_mode="half"):
    require(rotary_mode == "half" and self.ndim == 4, "only the half mode in BSND is modeled")
    batch_size, length, num_heads, head_dim = self.shape
    require(head_dim < 896 and head_dim % 2 == 0 and max(batch_size, num_heads) < 1000, "D even and below 896")
    require(
        all(matches(r, [self.dtype], (1, length, 1, head_dim)) and r.abs().max() <= 1 for r in (r1, r2)), "1S1D factors"
    )
    first, second = self.float().chunk(2, dim=-1)
    return (self.float() * r1 + torch.cat([-second, first], dim=-1) * r2).to(self.dtype)


@operator
def npu_scatter_pa_kv_cache(key, value, key_cache, value_cache, slot_mapping, *, cache_mode="PA_NZ"):
    require(cache_mode == "Norm", "only the ND layout is modeled")
    require(key.ndim == 3 and key.shape[:2] == value.shape[:2], "key and value as [T, heads, size]")
    require(
        matches(slot_mapping, (int32, int64), key.shape[:1]) and slot_mapping.is_contiguous(), "a slot for each token"
    )
    for new, cached in (key, key_cache), (value, value_cache):
        require(new.is_contiguous() and cached.is_contiguous(), "contiguous tensors")
        require(new.dtype == cached.dtype == key.dtype, "one type")
        require(cached.ndim == 4 and cached.shape[2:] == new.shape[1:], "a cache [blocks, block_size, heads, size]")
        cached.flatten(0, 1).index_copy_(0, slot_mapping.long(), new)


def _compute_attention(q, k, v, scale, mask=None):
    """Return the attention of [S, N, D] tensors, without the keys where `mask` is true."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1).double() for x in (k, v))
    scores = torch.einsum("qnd,knd->nqk", q.double(), k) * scale
    if mask is not None:
        scores = scores.masked_fill(mask, -torch.inf)
    return torch.einsum("nqk,knd->qnd", scores.softmax(dim=-1), v).to(q.dtype)


@operator
def npu_fused_infer_attention_score(
    query,
    key,
    value,
    *,
    atten_mask=None,
    actual_seq_lengths_kv=None,
    block_table=None,
    num_heads=1,
    scale=1.0,
    pre_tokens=INT32_MAX,
    next_tokens=INT32_MAX,
    input_layout="BSH",
    num_key_value_heads=0,
    sparse_mode=0,
    block_size=0,
):
    require(input_layout == "BSH" and query.ndim == key.ndim == 3, "only BSH is modeled")
    require(query.dtype in HALF_DTYPES and query.dtype == key.dtype == value.dtype, "16-bit tensors of one type")
    require(all(x.is_contiguous() for x in (query, key, value)) and key.shape == value.shape, "contiguous, K like V")
    batch, count, query_size = query.shape
    kv_heads = num_key_value_heads or num_heads
    dim = query_size // num_heads
    require(num_heads % kv_heads == 0 and num_heads <= min(256, 64 * kv_heads), "counts of heads")
    require(dim <= 512 and key.shape[2] == kv_heads * dim, "head size")
    require(
        count == 1 or (dim % 16 == 0 and query_size < 65535), "with several queries, D in sixteens and N * D < 65535"
    )
    if block_table is not None:
        require(key.shape[1] == block_size and 0 < block_size <= 512, "a cache [blocks, block_size, H]")
        require(block_size % (16 if count == 1 else 128) == 0, "blocks in 16s for one query, and in 128s for several")
        require(type(actual_seq_lengths_kv) is list and len(actual_seq_lengths_kv) == batch, "a list of lengths")
        blocks = [-(-length // block_size) for length in actual_seq_lengths_kv]
        require(
            block_table.dtype == int32 and len(block_table) == batch and block_table.shape[1] >= max(blocks), "table"
        )
        require(sum(blocks) <= len(key), "no more blocks in use than the cache has")
        key, value = (
            [x[row.long()].flatten(0, 1)[:n] for row, n in zip(block_table, actual_seq_lengths_kv, strict=True)]
            for x in (key, value)
        )
    has_decode_mask = count == 1 and atten_mask is not None and sparse_mode == 0
    if has_decode_mask:
        require(block_table is not None, "for one query, only a paged call's mask is modeled")
        require(
            matches(atten_mask, [torch.bool], (batch, block_table.shape[1] * block_size)), "a mask over whole tables"
        )
        require(atten_mask.is_contiguous(), "a contiguous mask")
    outputs = []
    for index, (q, k, v) in enumerate(zip(query, key, value, strict=True)):
        mask = atten_mask[index, : len(k)] if has_decode_mask else None
        if count > 1 and (sparse_mode or atten_mask is not None):  # `sparse_mode` has no effect on one query
            require(sparse_mode in (3, 4) and matches(atten_mask, [torch.bool], (2048, 2048)), "the 2048 by 2048 mask")
            require(atten_mask[:2, :2].tolist() == [[False, True], [False, False]], "the mask keeps the lower triangle")
            distance = torch.arange(len(k) - count, len(k))[:, None] - torch.arange(len(k))
            mask = distance < 0 if sparse_mode == 3 else (distance > pre_tokens) | (-distance > next_tokens)
        outputs.append(_compute_attention(*(x.unflatten(1, (-1, dim)) for x in (q, k, v)), scale, mask).flatten(1))
    return torch.stack(outputs), torch.zeros(1)


@operator
def npu_fusion_attention(
    query, key, value, head_num, input_layout, *, scale=1.0, actual_seq_qlen=None, actual_seq_kvlen=None
):
    require(input_layout == "TND" and query.shape[1] == head_num <= 256 and query.shape[2] <= 768, "[T, N, D]")
    require(query.dtype in (float32, *HALF_DTYPES) and query.dtype == key.dtype == value.dtype, "one type")
    require(key.shape == value.shape and key.shape[2] == query.shape[2], "shapes")
    for ends, x in (actual_seq_qlen, query), (actual_seq_kvlen, key):
        require(type(ends) is list and 0 < len(ends) <= 1024 and ends[-1] == len(x), "up to 1024 running totals")
    calls[f"heads of {query.shape[2]}"] += 1
    spans = zip(pairwise([0, *actual_seq_qlen]), pairwise([0, *actual_seq_kvlen]), strict=True)
    output = torch.cat([_compute_attention(query[a:b], key[c:d], value[c:d], scale) for (a, b), (c, d) in spans])
    return output, None, None, None, 0, 0, 0
