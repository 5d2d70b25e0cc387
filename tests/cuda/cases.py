"""Random layers of every scheme, and small graphs of them."""

from itertools import accumulate

import numpy as np

from lowbit.core.arrays import FLOAT8, ceil_div, pack_fields
from lowbit.core.scheme import FP8_MAX, ActivationQuantization, Scheme
from lowbit.core.weight import TensorRef, Weight, WeightRef, WeightRole
from lowbit.graph.ops import Activate, Attention, Experts, LatentAttention, Linear, SliceColumns, WriteKVCache
from lowbit.graph.specs import Activation, GatedMlp, Rope

INT8, FP8 = ActivationQuantization("int"), ActivationQuantization("fp8", peak=FP8_MAX)
SCHEMES = {
    "float": (Scheme("float", 16), {}),
    "w4-g128": (Scheme("int", 4, 128), {}),
    "w4-g32-zeros": (Scheme("int", 4, 32), {"zeros": True}),
    "w4-g64-act-order": (Scheme("int", 4, 64), {"zeros": True, "scattered": True}),
    "w4-g24": (Scheme("int", 4, 24), {}),
    "w4-channel": (Scheme("int", 4), {"zeros": True}),
    "w4a8": (Scheme("int", 4, 64, INT8), {}),
    "w8-channel": (Scheme("int", 8), {}),
    "w8-g64-zeros": (Scheme("int", 8, 64), {"zeros": True}),
    "w8a8": (Scheme("int", 8, None, INT8), {}),
    "w8a8-zeros": (Scheme("int", 8, None, INT8), {"zeros": True}),
    "w8a8-static": (Scheme("int", 8, None, ActivationQuantization("int", static=True)), {"input_zero": -9}),
    "w8a8-static-g24": (Scheme("int", 8, 24, ActivationQuantization("int", static=True)), {"input_zero": 5}),
    "w8a8-groups": (Scheme("int", 8, 64, ActivationQuantization("int", group_size=32, peak=127.5)), {}),
    "w8a8-odd-groups": (Scheme("int", 8, None, ActivationQuantization("int", group_size=24)), {}),
    "fp8-weights": (Scheme("fp8", 8), {}),
    "fp8-dynamic": (Scheme("fp8", 8, None, FP8), {}),
    "fp8-static": (Scheme("fp8", 8, None, ActivationQuantization("fp8", static=True)), {}),
    "fp8-block": (Scheme("fp8", 8, 128, ActivationQuantization("fp8", group_size=128, peak=FP8_MAX)), {}),
}


def random_rows(*shape, seed=0):
    """float32, but exact in float16."""
    return np.random.default_rng(seed).normal(size=shape).astype(np.float16).astype(np.float32)


def random_weight(name, rows, columns, *, seed=0, bias=True):
    (scheme, options), rng = SCHEMES[name], np.random.default_rng(seed)
    bias = random_rows(rows, seed=seed) / 4 if bias else None
    if scheme.kind == "float":
        return Weight.from_floats(name, (rng.normal(size=(rows, columns)) / columns**0.5).astype(np.float16), bias)
    size = scheme.group_size or columns
    shape = rows, ceil_div(columns, size)
    if scheme.kind == "fp8":
        codes, spread = (rng.normal(size=(rows, columns)) * 64).astype(FLOAT8), 64
    else:
        codes, spread = pack_fields(rng.integers(2**scheme.bits, size=(rows, columns)), scheme.bits), 2**scheme.bits / 3
    scales = (rng.uniform(0.5, 1.5, shape) / spread / columns**0.5).astype(np.float32)
    zeros = rng.integers(2**scheme.bits, size=shape, dtype=np.uint8) if options.get("zeros") else None
    groups = rng.permutation(columns).astype(np.int32) // size if options.get("scattered") else None
    static = scheme.activations and scheme.activations.static
    input_scale = float(np.float32(rng.uniform(0.02, 0.03))) if static else 1.0
    return Weight(name, scheme, columns, codes, scales, zeros, groups, bias, input_scale, options.get("input_zero", 0))


def to_ref(weight, role=WeightRole.LINEAR):
    return WeightRef.from_weight(weight, role)


def to_tensor_ref(values):
    return TensorRef("tensor", values.shape, values.nbytes, lambda: values)


def split_columns(x, sizes):
    return [SliceColumns(x, range(stop - size, stop)) for stop, size in zip(accumulate(sizes), sizes, strict=True)]


def make_random_mlp(name, seed, hidden_size=72, intermediate_size=40):
    shapes = [(intermediate_size, hidden_size)] * 2 + [(hidden_size, intermediate_size)]
    return GatedMlp(*(to_ref(random_weight(name, *shape, seed=3 * seed + i)) for i, shape in enumerate(shapes)))


def apply_mlp(mlp, x, activation=Activation.SILU):
    return Linear(Activate(Linear(x, mlp.gate), activation) * Linear(x, mlp.up), mlp.down)


def apply_experts(experts, routing, x, num_experts=None, **options):
    router = to_ref(random_weight("float", num_experts or len(experts), x.size), WeightRole.ROUTER)
    return Experts(x, Linear(x, router), routing, experts, **options)


def make_rope(size, **options):
    return Rope((100.0 ** -np.linspace(0, 1, size // 2)).astype(np.float32), **options)


def apply_attention(spec, x):
    query, key, value = split_columns(x, [spec.query_size, spec.kv_size, spec.kv_size])
    return Attention(query, WriteKVCache(key, value, spec), spec)


def apply_latent_attention(spec, scheme_name, x):
    kv_b = to_ref(random_weight(scheme_name, spec.num_heads * (spec.nope_dim + spec.value_dim), spec.latent_dim))
    sizes = [spec.num_heads * (spec.nope_dim + spec.rope_dim), spec.latent_dim, spec.rope_dim]
    return LatentAttention(*split_columns(x, sizes), kv_b, spec)
