"""Which operations run on `torch_npu`'s operators, and which on the reference."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, override

import torch
import torch_npu

from lowbit.backends.ascend import attention
from lowbit.backends.ascend.linear import (
    ACTIVATION_DTYPE,
    FloatLinear,
    Int8Linear,
    WeightOnlyLinear,
    dequantize_fp8,
    join_weights,
    supports_int8_matmul,
    supports_weight_only_matmul,
)
from lowbit.backends.ascend.moe import GroupedExperts, can_group_experts
from lowbit.backends.ascend.norm import AddNorm, SelectResult, apply_add_norm, apply_rms_norm, fuse_add_norm
from lowbit.backends.torch.compiler import ROPE_OPTIONS, ROUTING_OPTIONS, GraphCompiler, OptionTable
from lowbit.backends.torch.functions import Function
from lowbit.backends.torch.linear import LinearLayer, to_device
from lowbit.backends.torch.moe import Mixture, create_gated_mlp, mix_experts
from lowbit.backends.torch.program import Kernel
from lowbit.core.arrays import BFLOAT16
from lowbit.core.weight import Weight, WeightRef, WeightRole
from lowbit.graph import fusion, ops
from lowbit.graph.specs import Activation, AttentionSpec, GatedMlp

_KERNEL_OPTIONS: OptionTable = {
    ops.Input: (),
    ops.Embedding: ("scale",),
    ops.MergeRows: (),
    ops.Linear: (),
    ops.Norm: ("bias", "offset"),
    ops.Add: (),
    ops.Multiply: (),
    ops.Scale: (),
    ops.Activate: (),
    ops.SliceColumns: (),
    ops.GatherRows: (),
    ops.ConcatRows: (),
    ops.WriteKVCache: ("cache_group", "sliding_window", *ROPE_OPTIONS),
    ops.Attention: ("sliding_window", *ROPE_OPTIONS),
    ops.EncoderAttention: (),
    ops.Experts: ("activation", "score_bias", "local_experts", *ROUTING_OPTIONS),
    ops.AllReduce: (),
    ops.AllGather: (),
    fusion.GatedLinear: (),
    fusion.MergedLinear: (),
    fusion.SelectOutput: (),
    AddNorm: ("bias", "offset"),
    SelectResult: (),
}


class EagerCompiler(GraphCompiler):
    """The reference, on a device that has no FP8 type."""

    backend_name = "ascend"

    @override
    def create_layer(self, weight: Weight, codes: torch.Tensor | None = None) -> LinearLayer:
        if weight.scheme.kind == "fp8":
            weight = replace(weight, codes=weight.codes.astype(BFLOAT16))  # exact
        return super().create_layer(weight, codes)


class OperatorCompiler(EagerCompiler):
    """Values are bfloat16, except the float32 logits of routers and heads."""

    fusion_rules = (fusion.hoist_gather, fusion.fuse_gated_linear, fusion.merge_linears, fuse_add_norm)
    kernel_options = _KERNEL_OPTIONS

    @override
    def compile_kernel(self, op: ops.Value) -> Kernel | None:
        match op:
            case ops.Input() | ops.Embedding():
                load_rows = self.compile_reference(op)
                return lambda step: load_rows(step).to(ACTIVATION_DTYPE)
            case ops.Linear():
                return self._compile_linear(op.weight)
            case fusion.MergedLinear():
                project = self._create_projections([self._load_weight(weight) for weight in op.weights])
                return lambda step, x: project(x)
            case fusion.SelectOutput(index=index):
                return lambda step, merged: merged[index]
            case fusion.GatedLinear():
                return self._compile_gated_linear(op)
            case AddNorm():
                gain = to_device(op.load_gain(), self.device).to(ACTIVATION_DTYPE)
                return partial(apply_add_norm, gain, self.load_optional(op.bias), op.eps)
            case SelectResult(index=index):
                return lambda step, results: results[index]
            case ops.Norm(kind="rms"):
                gain = to_device(op.load_gain(), self.device)
                return partial(apply_rms_norm, gain, self.load_optional(op.bias), op.eps)
            case ops.WriteKVCache():
                if not self._check_attention(op.spec):
                    return None
                cache = self.cache_pool.add_paged_cache(attention.OperatorCache(op.cache_spec, self.device))
                return partial(attention.write_kv_cache, op.spec, cache)
            case ops.Attention():
                if not (self._has_operator_cache(op.cache) and self._check_attention(op.spec)):
                    return None
                return partial(attention.compute_attention, op.spec)
            case ops.EncoderAttention():
                return partial(attention.compute_encoder_attention, op)
            case ops.Experts():
                return self.compile_experts(op, self._create_mixture(op))
            case ops.Norm() | ops.AllReduce() | ops.AllGather():
                return self.compile_fallback(op)
            case _:  # PyTorch's own operator, which takes any float type
                return self.compile_reference(op)

    @override
    def compile_fallback(self, op: ops.Value) -> Kernel:
        kernel = self.compile_reference(op)

        def run_in_float32(step: object, **inputs: Any) -> Any:
            tensors = {name: x for name, x in inputs.items() if isinstance(x, torch.Tensor)}
            result = kernel(step, **inputs | {name: x.float() for name, x in tensors.items()})
            dtype = next((x.dtype for x in tensors.values()), ACTIVATION_DTYPE)
            return result.to(dtype) if isinstance(result, torch.Tensor) else result

        return run_in_float32

    def _has_operator_cache(self, op: ops.WriteKVCache) -> bool:
        unsupported = ops.list_unsupported_options(op, _KERNEL_OPTIONS[ops.WriteKVCache])
        return not unsupported and attention.supports_attention(op.spec)

    def _check_attention(self, spec: AttentionSpec) -> bool:
        """Return whether the attention operator supports `spec`, and record a rope that runs eagerly before it."""
        if spec.rope is not None and not attention.supports_rope(spec.rope, spec.head_dim):
            self.fallbacks.add("rope")
        return attention.supports_attention(spec)

    def _load_weight(self, weight_ref: WeightRef) -> Weight:
        return dequantize_fp8(weight_ref.load_weight())

    def _compile_linear(self, weight_ref: WeightRef) -> Kernel:
        if weight_ref.role == WeightRole.ROUTER:
            route = self.load_linear(weight_ref)
            return lambda step, x: route(x.float())
        dtype = torch.float32 if weight_ref.role == WeightRole.HEAD else ACTIVATION_DTYPE
        layer = self._create_linear(self._load_weight(weight_ref), dtype, self.find_tied_table(weight_ref))
        return lambda step, x: layer(x)

    def _create_linear(
        self, weight: Weight, dtype: torch.dtype = ACTIVATION_DTYPE, codes: torch.Tensor | None = None
    ) -> Function:
        """Return `x @ W.T + bias` as `dtype`, on the first matmul that supports `weight`."""
        input_dtype = ACTIVATION_DTYPE
        layer: Function
        if weight.scheme.kind == "float":
            layer = FloatLinear(weight, self.device, codes)
        elif supports_int8_matmul(weight):
            layer = Int8Linear(weight, self.device)
        elif supports_weight_only_matmul(weight):
            layer = WeightOnlyLinear(weight, self.device)
        else:
            self.fallbacks.add(f"layers of {weight.scheme}")
            layer = self.create_layer(weight)
            input_dtype = torch.float32
        return lambda x: layer(x.to(input_dtype)).to(dtype)

    def _create_projections(self, weights: Sequence[Weight]) -> Callable[[torch.Tensor], Sequence[torch.Tensor]]:
        """Return a function with the result of each of `weights`, from one matmul if they can share it."""
        if joined := join_weights(weights):
            layer = self._create_linear(joined)
            sizes = [weight.rows for weight in weights]
            return lambda x: layer(x).split_with_sizes(sizes, dim=1)
        layers = [self._create_linear(weight) for weight in weights]
        return lambda x: [layer(x) for layer in layers]

    def _compile_gated_linear(self, op: fusion.GatedLinear) -> Kernel:
        activate = self.get_activation(op, op.activation)
        weights = [self._load_weight(op.gate), self._load_weight(op.up)]
        size = op.size
        if op.activation == Activation.SILU and (joined := join_weights(weights)):
            layer = self._create_linear(joined)
            return lambda step, x: torch_npu.npu_swiglu(layer(x)) if len(x) else x.new_empty(0, size)
        project = self._create_projections(weights)

        def run_gated_linear(step: object, x: torch.Tensor) -> torch.Tensor:
            gate, up = project(x)
            return activate(gate) * up

        return run_gated_linear

    def _create_mixture(self, op: ops.Experts) -> Mixture:
        activate = self.get_activation(op, op.activation)
        experts = [GatedMlp(*map(self._load_weight, expert)) for expert in op.experts]
        if can_group_experts(experts):
            return GroupedExperts(experts, activate, self.device)
        self.fallbacks.add("the loop over experts")
        mlps = [create_gated_mlp(activate, *map(self._create_linear, expert)) for expert in experts]
        return partial(mix_experts, mlps, op.size)
