"""The reference implementation of each primitive operation, and how a subclass replaces some of them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import torch

from lowbit.backends.torch import attention
from lowbit.backends.torch.cache import CachePool, PagedCache, StateCache
from lowbit.backends.torch.functions import ACTIVATIONS, Function, apply_norm
from lowbit.backends.torch.linear import LinearLayer, to_device
from lowbit.backends.torch.moe import Mixture, create_gated_mlp, mix_experts, route_tokens
from lowbit.backends.torch.program import Kernel, Program
from lowbit.backends.torch.step import DecoderStep
from lowbit.core.errors import LowbitError
from lowbit.core.weight import TensorRef, Weight, WeightRef, WeightRole
from lowbit.graph import ops
from lowbit.graph.backend import Communicator, Precision
from lowbit.graph.fusion import FusionRule, fuse_graph
from lowbit.graph.model_graph import ModelGraph
from lowbit.graph.specs import Activation, PagedCacheSpec

type OptionTable = Mapping[type[ops.Value], Collection[str]]
"""Operations, each with the optional fields of it and of its specs that are implemented."""

ROPE_OPTIONS = ("amplitude", "interleaved", "axes")
ROUTING_OPTIONS = ("scoring", "num_groups", "top_k_groups", "group_score_terms", "normalize", "scale")

REFERENCE_OPTIONS: OptionTable = {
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
    ops.LatentAttention: ("cache_group", *ROPE_OPTIONS),
    ops.EncoderAttention: (),
    ops.CausalConv: ("bias",),
    ops.Experts: ("activation", "score_bias", "local_experts", *ROUTING_OPTIONS),
    ops.AllReduce: (),
    ops.AllGather: (),
}


class GraphCompiler:
    """Compiles one graph to eager PyTorch. Values are float32 [rows, size], and a `WriteKVCache` is its cache.

    A subclass lists what it has kernels for in `kernel_options`, and builds them in `compile_kernel`. Everything else
    goes to `compile_fallback`, and is named in `fallbacks`.
    """

    backend_name: ClassVar[str] = "torch"
    fusion_rules: ClassVar[Sequence[FusionRule]] = ()
    kernel_options: ClassVar[OptionTable] = REFERENCE_OPTIONS

    def __init__(self, precision: Precision, device: torch.device, communicator: Communicator | None) -> None:
        self.precision = precision
        self.device = device
        self.communicator = communicator
        self.cache_pool = CachePool()
        self.fallbacks: set[str] = set()
        self._tables: dict[tuple[str, int, int], torch.Tensor] = {}

    def compile_graph(self, graph: ModelGraph) -> Program:
        return Program(fuse_graph(graph, self.fusion_rules), self.compile_op)

    def compile_op(self, op: ops.Value) -> Kernel:
        name = type(op).__name__
        options = self.kernel_options.get(type(op))
        if options is not None:
            if unsupported := ops.list_unsupported_options(op, options):
                name += f" with {' and '.join(unsupported)}"
            elif kernel := self.compile_kernel(op):
                return kernel
        self.fallbacks.add(name)
        return self.compile_fallback(op)

    def compile_kernel(self, op: ops.Value) -> Kernel | None:
        """Return the kernel of an operation that `kernel_options` covers, or None if its shape or scheme has none."""
        return self.compile_reference(op)

    def compile_fallback(self, op: ops.Value) -> Kernel:
        """Return the reference. A subclass whose values are not float32 tensors converts them here."""
        return self.compile_reference(op)

    def compile_reference(self, op: ops.Value) -> Kernel:
        self._require_reference(op)
        match op:
            case ops.Input(name=name):
                return lambda step: step.upload_input(name)
            case ops.Embedding(scale=scale):
                table = self.load_table(op.table)
                return lambda step: table.index_select(0, step.input_ids).float() * scale
            case ops.MergeRows():
                return partial(_merge_rows, op.name)
            case ops.Linear():
                return _ignore_step(self.load_linear(op.weight))
            case ops.Norm():
                self.require_choice(op, "kind", op.kind, ("rms", "layer"))
                gain, bias = to_device(op.load_gain(), self.device), self.load_optional(op.bias)
                return _ignore_step(partial(apply_norm, kind=op.kind, gain=gain, bias=bias, eps=op.eps))
            case ops.Add():
                return lambda step, x, y: x + y
            case ops.Multiply():
                return lambda step, x, y: x * y
            case ops.Scale(factor=factor):
                return lambda step, x: x * factor
            case ops.Activate():
                return _ignore_step(self.get_activation(op, op.activation))
            case ops.SliceColumns(columns=columns):
                return lambda step, x: x[:, columns.start : columns.stop : columns.step]
            case ops.GatherRows():
                return lambda step, x: x.index_select(0, step.logits_indices)
            case ops.ConcatRows(size=size):
                return lambda step, x: x.reshape(-1, size)
            case ops.WriteKVCache():
                return partial(attention.write_kv_cache, op.spec, self.add_paged_cache(op.cache_spec))
            case ops.Attention():
                return partial(attention.compute_attention, op.spec)
            case ops.LatentAttention():
                to_latent, to_values = map(self.create_layer, op.spec.absorb(op.kv_b.load_weight()))
                cache = self.add_paged_cache(op.cache_spec)
                return partial(attention.compute_latent_attention, op.spec, to_latent, to_values, cache)
            case ops.EncoderAttention():
                return partial(attention.compute_encoder_attention, op)
            case ops.CausalConv():
                state = self.cache_pool.add_state_cache(StateCache(op.cache_spec, self.device))
                return partial(
                    state.convolve_rows, weight=self.load_tensor(op.weight), bias=self.load_optional(op.bias)
                )
            case ops.Experts():
                return self.compile_experts(op, self._load_mixture(op))
            case ops.AllReduce():
                assert self.communicator is not None
                return partial(_run_collective, self.communicator.all_reduce, op.size)
            case ops.AllGather():
                assert self.communicator is not None
                return partial(_run_collective, partial(self.communicator.all_gather, op.spans), op.size)
            case _:
                raise AssertionError(f"REFERENCE_OPTIONS lists {type(op).__name__}, which has no case.")

    def compile_experts(self, op: ops.Experts, mixture: Mixture) -> Kernel:
        """Return a kernel that routes the tokens, and then calls `mixture`."""
        self.require_choice(op, "scoring", op.routing.scoring, ("softmax", "sigmoid"))
        score_bias = self.load_optional(op.score_bias)

        def run_experts(step: object, x: torch.Tensor, router_logits: torch.Tensor) -> torch.Tensor:
            return mixture(x, *route_tokens(router_logits.float(), op.routing, score_bias, op.local_experts))

        return run_experts

    def add_paged_cache(self, spec: PagedCacheSpec) -> PagedCache:
        dtype = torch.float32 if self.precision.reference else torch.float16
        return self.cache_pool.add_paged_cache(PagedCache(spec, dtype, self.device))

    def create_layer(self, weight: Weight, codes: torch.Tensor | None = None) -> LinearLayer:
        return LinearLayer(weight, self.device, self.precision.reference, codes)

    def load_linear(self, weight_ref: WeightRef) -> Function:
        """Return `x @ W.T + bias`, for a `Linear` or a projection of an expert."""
        return self.create_layer(weight_ref.load_weight(), self.find_tied_table(weight_ref))

    def load_table(self, table_ref: WeightRef) -> torch.Tensor:
        """Return an embedding table on the device: floats in their stored type, or dequantized."""
        weight = table_ref.load_weight()
        if weight.scheme.kind != "float":
            return to_device(weight.dequantize(), self.device)
        table = to_device(weight.codes, self.device)
        self._tables[table_ref.name, table_ref.rows, table_ref.columns] = table
        return table

    def find_tied_table(self, weight_ref: WeightRef) -> torch.Tensor | None:
        """Return the loaded embedding table if `weight_ref` is a float head that is tied to it, so it is held once."""
        if weight_ref.role != WeightRole.HEAD or weight_ref.scheme.kind != "float":
            return None
        return self._tables.get((weight_ref.name, weight_ref.rows, weight_ref.columns))

    def load_tensor(self, tensor_ref: TensorRef) -> torch.Tensor:
        return to_device(tensor_ref.load_tensor(), self.device).float()

    def load_optional(self, tensor_ref: TensorRef | None) -> torch.Tensor | None:
        return None if tensor_ref is None else self.load_tensor(tensor_ref)

    def get_activation(self, op: ops.Value, activation: Activation) -> Function:
        self.require_choice(op, "activation", activation, ACTIVATIONS)
        return ACTIVATIONS[activation]

    def require_choice(self, op: ops.Value, field_name: str, value: str, choices: Collection[str]) -> None:
        if value not in choices:
            raise LowbitError(
                f"The {self.backend_name} back end does not implement the {field_name} '{value}' "
                f"of the operation {type(op).__name__}."
            )

    def _require_reference(self, op: ops.Value) -> None:
        # The type must match exactly: a class pattern would take a subclass for its base, and ignore its other fields.
        if type(op) not in REFERENCE_OPTIONS:
            raise LowbitError(f"The {self.backend_name} back end does not implement the operation {type(op).__name__}.")
        ops.require_supported(op, self.backend_name, REFERENCE_OPTIONS[type(op)])

    def _load_mixture(self, op: ops.Experts) -> Mixture:
        activate = self.get_activation(op, op.activation)
        mlps = [create_gated_mlp(activate, *map(self.load_linear, expert)) for expert in op.experts]
        return partial(mix_experts, mlps, op.size)


def _ignore_step(function: Function) -> Kernel:
    return lambda step, x: function(x)


def _merge_rows(name: str, step: DecoderStep, x: torch.Tensor) -> torch.Tensor:
    if name not in step.batch.inputs:
        return x
    row_indices = to_device(step.batch.inputs[name].row_indices, x.device).long()
    return x.index_copy(0, row_indices, step.upload_input(name).to(x.dtype))


def _run_collective(collective: Callable[[Any, Any], None], size: int, step: object, x: torch.Tensor) -> torch.Tensor:
    output = x.new_empty(len(x), size)
    if len(x):
        collective(x.contiguous(), output)
    return output
