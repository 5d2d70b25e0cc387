"""Compiling kernels ahead of time, by recording graphs that never run. This CPU need not have their instructions."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from itertools import product

import numpy as np

from lowbit.backends.cpu.backend import CpuBackend
from lowbit.backends.cpu.compiler.object_cache import require_writable_cache
from lowbit.backends.cpu.isa import ARM, ISAS, X86, Isa, choose_isa
from lowbit.backends.cpu.thread_pool import ThreadPool
from lowbit.core.arrays import BFLOAT16, Array
from lowbit.core.batch import BatchLimits
from lowbit.core.errors import LowbitError
from lowbit.core.quantization import QuantizationGrid
from lowbit.core.scheme import FP8_MAX, ActivationQuantization, Scheme
from lowbit.core.weight import TensorRef, Weight, WeightRef, WeightRole
from lowbit.graph import ops
from lowbit.graph.backend import Precision
from lowbit.graph.model_graph import LOGITS, ModelGraph
from lowbit.graph.specs import Activation, AttentionSpec, GatedMlp, LatentAttentionSpec, Rope, Routing

LIMITS = BatchLimits(num_tokens=1, num_sequences=1, num_logit_rows=1, context_length=1, num_blocks=1)
"""No kernel is specialized for a limit, so the smallest limits suffice."""

_SIZE = 256  # two of the largest groups
_16_BIT_FLOATS = BFLOAT16, np.dtype(np.float16)
_FLOATS = *_16_BIT_FLOATS, np.dtype(np.float32)


class _CompileOnlyPool(ThreadPool):
    def run(self, commands: Array) -> None:
        require_writable_cache()


def create_compile_only_backend(isa: Isa, precision: Precision) -> CpuBackend:
    """Return a back end that compiles the kernels that it records, and runs none."""
    return CpuBackend(precision, 1, _CompileOnlyPool(1, isa))


def select_isas(names: list[str]) -> list[Isa]:
    """Return the instruction sets called `names`, or this CPU's if `names` is empty."""
    available = {isa.name: isa for isa in ISAS if not isa.features or (ARM if isa.name == "neon" else X86)}
    if unknown := [name for name in names if name not in (*available, "all")]:
        raise LowbitError(
            f"This architecture has no --isa {unknown[0]!r:.60}. Use all, or any of {', '.join(available)}."
        )
    return [isa for name, isa in available.items() if name in names or "all" in names] or [choose_isa()]


def precompile_common_kernels(isa: Isa, precision: Precision) -> None:
    """Record every operation, and a square linear layer in each common scheme."""
    with closing(create_compile_only_backend(isa, precision)) as backend:
        backend.load_graph(_build_common_graph()).allocate_cache(LIMITS)


def _build_common_graph() -> ModelGraph:
    matrix = WeightRef.from_weight(_make_float_weight(_SIZE, _SIZE))
    vector = TensorRef("placeholder", (_SIZE,), 4 * _SIZE, lambda: np.ones(_SIZE, np.float32))
    rope = Rope(np.ones(_SIZE // 2, np.float32))
    embeddings = [ops.Embedding(WeightRef.from_weight(_make_float_weight(1, _SIZE, dtype))) for dtype in _FLOATS]
    x: ops.Value = ops.Norm(sum(embeddings[1:], start=embeddings[0]), "rms", vector, 1.0)
    x = ops.Activate(x, Activation.SILU)
    x += ops.Norm(x, "rms", vector, 1.0)
    x = ops.CausalConv(x, replace(vector, shape=(_SIZE, 1, 1)))
    x = ops.Experts(x, ops.SliceColumns(x, range(1)), Routing(top_k=1), [GatedMlp(matrix, matrix, matrix)])
    for weight in _generate_common_weights():
        x = ops.Linear(x, WeightRef.from_weight(weight))
    spec = AttentionSpec(1, 1, _SIZE, 1.0, rope)
    x = ops.Attention(x, ops.WriteKVCache(x, x, spec), spec)
    latent_spec = LatentAttentionSpec(1, _SIZE, _SIZE, _SIZE, _SIZE, 1.0, rope)
    kv_b = WeightRef.from_weight(_make_float_weight(2 * _SIZE, _SIZE))
    x = ops.LatentAttention(ops.Linear(x, kv_b), x, x, kv_b, latent_spec)
    return ModelGraph({LOGITS: ops.Linear(ops.GatherRows(x), replace(matrix, role=WeightRole.HEAD))})


def _make_float_weight(num_rows: int, num_columns: int, dtype: np.dtype[np.generic] = BFLOAT16) -> Weight:
    return Weight.from_floats("placeholder", np.ones((num_rows, num_columns), dtype))


def _generate_common_weights() -> Iterator[Weight]:
    floats = _make_float_weight(_SIZE, _SIZE)
    yield from (_make_float_weight(_SIZE, _SIZE, dtype) for dtype in _FLOATS)
    for bits, group_size, symmetric, dtype in product((4, 8), (32, 64, 128), (True, False), _16_BIT_FLOATS):
        yield QuantizationGrid(Scheme("int", bits, group_size), symmetric, dtype).quantize_weight(floats)
    for inputs, dtype in product((ActivationQuantization("int"), ActivationQuantization("fp8", peak=FP8_MAX)), _FLOATS):
        yield QuantizationGrid(Scheme(inputs.kind, 8, None, inputs), scale_dtype=dtype).quantize_weight(floats)
    act_order = np.arange(_SIZE, dtype=np.int32) % 2
    yield replace(QuantizationGrid(Scheme("int", 4, 128)).quantize_weight(floats), group_index=act_order)
