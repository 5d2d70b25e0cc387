"""The Triton kernel for each operation. A value is a 16-bit tensor or a `PendingSum`, and logits are float32."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, override

import torch
from triton import next_power_of_2

from lowbit.backends.cuda.attention import GroupedAttention, LatentAttention, attend_segments
from lowbit.backends.cuda.kernels import rows as row_kernels
from lowbit.backends.cuda.linear import Head, Projections, build_gated_layer
from lowbit.backends.cuda.matmul import multiply
from lowbit.backends.cuda.moe import Experts
from lowbit.backends.cuda.packed_weights import PackedWeights
from lowbit.backends.cuda.recurrent import convolve_rows
from lowbit.backends.cuda.step import StepInputs
from lowbit.backends.cuda.sums import PendingSum, RmsNorm, Rows, add_rows, compute_rows, get_terms, scale_rows, to_sum
from lowbit.backends.cuda.target import Target
from lowbit.backends.torch.cache import PagedCache, StateCache
from lowbit.backends.torch.compiler import REFERENCE_OPTIONS, GraphCompiler
from lowbit.backends.torch.linear import to_device
from lowbit.backends.torch.program import Kernel, Program
from lowbit.backends.torch.step import Step
from lowbit.core.quantization import round_to_nearest
from lowbit.core.weight import WeightRef, WeightRole
from lowbit.graph import fusion, ops
from lowbit.graph.backend import Communicator, Precision
from lowbit.graph.model_graph import ModelGraph
from lowbit.graph.specs import AttentionSpec, PagedCacheSpec

_HEAD_GROUP_SIZE = 128
_ROPE_OPTIONS = "amplitude", "interleaved", "axes"
_ATTENTION_OPTIONS = "cache_group", "sliding_window", *_ROPE_OPTIONS
_ACTIVATIONS = "silu", "gelu", "gelu_tanh"
_PYTORCH_OPS = ops.Input, ops.MergeRows, ops.Multiply, ops.Activate, ops.GatherRows, ops.ConcatRows
_COLLECTIVES = ops.AllReduce, ops.AllGather


@dataclass(frozen=True, eq=False, repr=False)
class WriteAndAttend(ops.Value):
    """An `Attention` with the `WriteKVCache` that only it reads, so that one launch rotates queries and keys."""

    query: ops.Value
    key: ops.Value
    value: ops.Value
    spec: AttentionSpec
    cache_spec: PagedCacheSpec


def fuse_cache_write(graph: ModelGraph) -> ModelGraph:
    def replace_op(op: ops.Value, new: Mapping[ops.Value, ops.Value]) -> ops.Value | None:
        if type(op) is not ops.Attention or not graph.has_one_use(op.cache) or op.spec != op.cache.spec:
            return None
        spec, cache = op.spec, op.cache
        is_rope_partial = spec.rope is not None and 2 * len(spec.rope.frequencies) != spec.head_dim
        if is_rope_partial or any(ops.list_unsupported_options(each, _ATTENTION_OPTIONS) for each in (op, cache)):
            return None
        qkv = new[op.query], new[cache.key], new[cache.value]
        return WriteAndAttend(*qkv, spec, cache.cache_spec, layer_index=op.layer_index)

    return graph.rewrite(replace_op)


class CudaCompiler(GraphCompiler):
    backend_name = "cuda"
    fusion_rules = (fusion.hoist_gather, fusion.fuse_gated_linear, fusion.merge_linears, fuse_cache_write)
    kernel_options = {  # noqa: RUF012
        **{op_type: REFERENCE_OPTIONS[op_type] for op_type in (*_PYTORCH_OPS, *_COLLECTIVES)},
        **dict.fromkeys((ops.Linear, ops.Add, ops.Scale, ops.SliceColumns, ops.EncoderAttention), ()),
        **dict.fromkeys((fusion.GatedLinear, fusion.MergedLinear, fusion.SelectOutput), ()),
        WriteAndAttend: _ATTENTION_OPTIONS,
        ops.Embedding: ("scale",),
        ops.Norm: ("bias", "offset"),
        ops.LatentAttention: ("cache_group", *_ROPE_OPTIONS),
        ops.CausalConv: ("bias",),
        ops.Experts: (
            *("activation", "score_bias", "local_experts"),
            *("scoring", "num_groups", "top_k_groups", "group_score_terms", "normalize", "scale"),
        ),
    }

    def __init__(self, precision: Precision, target: Target, communicator: Communicator | None, threads: int) -> None:
        super().__init__(precision, target.device, communicator)
        self.inputs = StepInputs(target, target.empty(1, dtype=torch.int32))
        self.heads: list[Head] = []
        self.addresses: dict[PagedCache | StateCache, torch.Tensor] = {}
        """Kernels read a cache's address from the device, so a graph stays valid when the cache is allocated anew."""
        self._target, self._num_threads = target, threads

    @override
    def compile_graph(self, graph: ModelGraph) -> Program:
        graph = fusion.fuse_graph(graph, self.fusion_rules)
        self.inputs.num_cache_groups = len(graph.cache_windows)

        def compile_op(op: ops.Value) -> Kernel:
            kernel = self.compile_op(op)
            if op in graph.outputs.values():
                return lambda step, **inputs: compute_rows(kernel(step, **inputs))
            return kernel

        return Program(graph, compile_op)

    @override
    def compile_kernel(self, op: ops.Value) -> Kernel | None:
        target = self._target
        match op:
            case ops.Embedding():
                return partial(self._embed_tokens, self.load_table(op.table), op.scale)
            case ops.Linear():
                return self._compile_linear(op.weight)
            case fusion.MergedLinear():
                project = Projections([weight.load_weight() for weight in op.weights], target)
                return lambda step, x: project(x)
            case fusion.SelectOutput(index=index):
                return lambda step, merged: merged[index]
            case fusion.GatedLinear():
                self.require_choice(op, "activation", op.activation, _ACTIVATIONS)
                gated = build_gated_layer(op.gate.load_weight(), op.up.load_weight(), op.activation, target)
                return lambda step, x: gated(x)
            case ops.Norm(kind="rms"):
                norm = RmsNorm(to_device(op.load_gain(), self.device), self.load_optional(op.bias), float(op.eps))
                return lambda step, x: to_sum(target, x).normalize(norm)
            case ops.Norm():
                return self.compile_fallback(op)
            case ops.Add():
                return lambda step, x, y: add_rows(target, x, y)
            case ops.Scale(factor=factor):
                return lambda step, x: scale_rows(x, factor)
            case ops.SliceColumns(columns=columns) if columns.step == 1:
                return lambda step, x: PendingSum(target, get_terms(x)[..., columns.start : columns.stop])
            case WriteAndAttend():
                cache = self.add_paged_cache(op.cache_spec)
                return GroupedAttention(op.spec, cache, self._add_address(cache), self.inputs)
            case ops.LatentAttention():
                cache = self.add_paged_cache(op.cache_spec)
                return LatentAttention(op.spec, op.kv_b.load_weight(), cache, self._add_address(cache), self.inputs)
            case ops.EncoderAttention():
                return partial(attend_segments, op, target)
            case ops.CausalConv():
                address = self._add_address(self.cache_pool.add_state_cache(StateCache(op.cache_spec, self.device)))
                return partial(convolve_rows, self.load_tensor(op.weight), self.load_optional(op.bias), address)
            case ops.Experts() if op.activation in _ACTIVATIONS and op.routing.scoring in ("softmax", "sigmoid"):
                return Experts(op, self.load_optional(op.score_bias), target)
            case ops.Input():
                return self.compile_fallback(op)
            case _ if isinstance(op, (*_PYTORCH_OPS, *_COLLECTIVES)):
                kernel = self.compile_reference(op)
                return lambda step, **inputs: kernel(step, **{name: compute_rows(x) for name, x in inputs.items()})
        return None

    @override
    def compile_fallback(self, op: ops.Value) -> Kernel:
        kernel = self.compile_reference(op)

        def run_in_float32(step: Step, **inputs: Any) -> Any:
            widened = {name: compute_rows(x).float() if isinstance(x, Rows) else x for name, x in inputs.items()}
            result = kernel(step, **widened)
            return result.to(self._target.dtype).contiguous() if isinstance(result, torch.Tensor) else result

        return run_in_float32

    @override
    def add_paged_cache(self, spec: PagedCacheSpec) -> PagedCache:
        return self.cache_pool.add_paged_cache(PagedCache(spec, self._target.dtype, self.device))

    def _add_address(self, cache: PagedCache | StateCache) -> torch.Tensor:
        self.addresses[cache] = self._target.empty(1, dtype=torch.int64)
        return self.addresses[cache]

    def _compile_linear(self, weight_ref: WeightRef) -> Kernel:
        weight, target = weight_ref.load_weight(), self._target
        if weight_ref.role != WeightRole.HEAD:
            packed, float32 = PackedWeights([[weight]], target), weight_ref.role == WeightRole.ROUTER
            return lambda step, x: PendingSum(target, multiply(packed, compute_rows(x), float32=float32))
        codes = self.find_tied_table(weight_ref)
        if self.precision.weight_only and weight.scheme.kind == "float":
            weight, codes = round_to_nearest(weight, 8, _HEAD_GROUP_SIZE, self._num_threads), None
        self.heads.append(Head(PackedWeights([[weight]], target, codes=codes)))
        return self.heads[-1]

    def _embed_tokens(self, table: torch.Tensor, scale: float, step: Step) -> torch.Tensor:
        size = table.shape[1]
        out = self._target.empty(len(step.input_ids), size)
        self._target.launch(
            row_kernels.embed_tokens, (len(out),), step.input_ids, self.inputs.sampled_tokens, table, out, float(scale),
            WIDTH=size, BLOCK=next_power_of_2(size), num_warps=8,
        )  # fmt: skip
        return out
