"""From a graph to a program: a recorder for each fused operation, which holds that operation's packed weights."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from lowbit.backends.cpu import elementwise
from lowbit.backends.cpu.attention import CacheLayout, LatentAttentionLayer, prepare_attention, prepare_cache_write
from lowbit.backends.cpu.collectives import record_collective
from lowbit.backends.cpu.convolution import ConvolutionLayer
from lowbit.backends.cpu.equalization import compute_column_factors, estimate_output_magnitudes, multiply_columns
from lowbit.backends.cpu.fusion import FUSION_RULES, NORM_OPTIONS, ResidualNorm, SelectResult
from lowbit.backends.cpu.kernel_selection import is_quantized_on_load
from lowbit.backends.cpu.kernels.linear import ACTIVATE
from lowbit.backends.cpu.linear import (
    GatedProjection,
    make_dense_work,
    pack_linear,
    pack_projections,
    record_linear,
    record_matmul,
)
from lowbit.backends.cpu.moe import ExpertsLayer
from lowbit.backends.cpu.packed_weights import Packer
from lowbit.backends.cpu.step import DecoderStep, Step
from lowbit.backends.cpu.tensor import Tensor
from lowbit.core.errors import LowbitError
from lowbit.core.quantization import round_to_nearest
from lowbit.core.weight import Weight, WeightRef, WeightRole
from lowbit.graph import ops
from lowbit.graph.backend import Communicator
from lowbit.graph.fusion import (
    ActivatedLinear,
    GatedLinear,
    MergedLinear,
    ScaledExperts,
    ScaledLinear,
    SelectOutput,
    fuse_graph,
)
from lowbit.graph.model_graph import ModelGraph, list_weights
from lowbit.graph.ops import Value

type Recorder = Callable[..., Any]
"""Takes the step and an operation's inputs by field name, adds kernel calls to the step, and returns the result.

It must not refer to its operation, which would keep the checkpoint open.
"""

_HEAD_GROUP_SIZE = 64
_ROPE_OPTIONS = ("amplitude", "interleaved", "axes")
_ROUTING_OPTIONS = ("scoring", "num_groups", "top_k_groups", "group_score_terms", "normalize", "scale")

# The operations that are implemented, each with the optional fields that are.
_COMMON_OPS: Mapping[type[Value], Collection[str]] = {
    **dict.fromkeys([ops.Input, ops.Linear, ops.Add, ops.Multiply, ops.Scale, ops.Activate, ops.SliceColumns], ()),
    **dict.fromkeys([ops.AllReduce, ops.AllGather], ()),
    ops.Embedding: ("scale",),
    ops.Norm: NORM_OPTIONS,
    ops.Experts: ("activation", "score_bias", "local_experts", *_ROUTING_OPTIONS),
}
_ENCODER_OPS = {**_COMMON_OPS, ops.EncoderAttention: (), ops.ConcatRows: ()}
_DECODER_OPS = {
    **_COMMON_OPS,
    ops.MergeRows: (),
    ops.GatherRows: (),
    ops.WriteKVCache: ("cache_group", "sliding_window", *_ROPE_OPTIONS),
    ops.Attention: ("sliding_window", *_ROPE_OPTIONS),
    ops.LatentAttention: ("cache_group", *_ROPE_OPTIONS),
    ops.CausalConv: ("bias",),
}


@dataclass(frozen=True)
class _Instruction:
    recorder: Recorder
    input_indices: Mapping[str, int]
    layer_index: int


class Program:
    """A graph's operations in order. `cache_layout` is None for an encoder."""

    def __init__(
        self, graph: ModelGraph, packer: Packer, cache_layout: CacheLayout | None, communicator: Communicator | None
    ) -> None:
        _require_implemented(graph, is_encoder=cache_layout is None)
        graph = fuse_graph(graph, FUSION_RULES)
        loader = _OpLoader(graph, packer, cache_layout, communicator)
        recorders = {op: loader.load_op(op) for op in sorted(graph.ops, key=_get_load_order)}
        indices = {op: index for index, op in enumerate(graph.ops)}
        self._instructions = [
            _Instruction(recorders[op], {name: indices[x] for name, x in op.get_inputs().items()}, op.layer_index)
            for op in graph.ops
        ]
        self._output_indices = {name: indices[value] for name, value in graph.outputs.items()}

    def record(self, step: Step) -> tuple[dict[str, Tensor], list[int]]:
        """Record all kernel calls. Return the outputs by name, and the count of calls at the end of each layer."""
        results: list[Any] = []
        layer_ends: dict[int, int] = {}
        for instruction in self._instructions:
            inputs = {name: results[index] for name, index in instruction.input_indices.items()}
            results.append(instruction.recorder(step, **inputs))
            layer_ends[instruction.layer_index] = step.commands.num_calls
        outputs = {name: results[index] for name, index in self._output_indices.items()}
        for output in outputs.values():
            step.commands.retain_output(output.data)
        return outputs, list(layer_ends.values())


def _require_implemented(graph: ModelGraph, *, is_encoder: bool) -> None:
    implemented_ops = _ENCODER_OPS if is_encoder else _DECODER_OPS
    for op in graph.ops:
        if type(op) not in implemented_ops:
            graph_kind = "an encoder" if is_encoder else "a decoder"
            raise LowbitError(f"The CPU back end does not implement the operation {type(op).__name__} in {graph_kind}.")
        ops.require_supported(op, "CPU", implemented_ops[type(op)])


def _get_load_order(op: Value) -> tuple[bool, bool]:
    """Order the head and the embedding first: they are the largest, and memory is still free for working copies."""
    roles = {weight.role for weight in list_weights(op) if isinstance(weight, WeightRef)}
    return WeightRole.HEAD not in roles, WeightRole.EMBEDDING not in roles


def _without_step(function: Callable[..., Any], **settings: Any) -> Recorder:
    return lambda _, **inputs: function(**inputs, **settings)


class _OpLoader:
    def __init__(
        self, graph: ModelGraph, packer: Packer, cache_layout: CacheLayout | None, communicator: Communicator | None
    ) -> None:
        self._graph = graph
        self._packer = packer
        self._cache_layout = cache_layout
        self._communicator = communicator
        self._tied_tables: dict[WeightRef, Weight] = {}

    def load_op(self, op: Value) -> Recorder:
        """Read and pack the weights of the fused operation `op`, and return its recorder."""
        packer = self._packer
        layout = self._cache_layout
        communicator = self._communicator
        match op:
            case ops.Input(name=name, num_columns=size):
                return lambda step: step.get_input(name, size)
            case ops.Embedding():
                return self._load_embedding(op)
            case ops.MergeRows():
                is_exclusive = isinstance(op.x, ops.Embedding | ops.AllGather) and self._graph.has_one_use(op.x)
                return partial(_record_merge, name=op.name, overwrites_input=is_exclusive)
            case ops.Linear():
                return self._load_linear(op.weight, 1.0)
            case ScaledLinear():
                return self._load_linear(op.weight, op.scale)
            case ActivatedLinear():
                return self._load_activated_linear(op)
            case GatedLinear():
                gated = GatedProjection(packer, [op.gate.load_weight()], [op.up.load_weight()], op.activation)
                return lambda _, x: gated.record(make_dense_work(x.count), x)
            case MergedLinear():
                return _without_step(pack_projections(packer, [weight.load_weight() for weight in op.weights]))
            case SelectOutput(index=index):
                return lambda _, merged: merged[index]
            case ops.Norm():
                return _without_step(elementwise.record_norm, norm=elementwise.load_norm(packer, op))
            case ResidualNorm():
                norms = [elementwise.load_norm(packer, norm) for norm in op.norms]
                return lambda _, residual, x: elementwise.record_residual_norm(residual, x, *norms)
            case SelectResult(index=index):
                return lambda _, results: results[index]
            case ops.Add():
                return _without_step(elementwise.record_sum)
            case ops.Multiply():
                return _without_step(elementwise.record_product)
            case ops.Scale():
                return _without_step(elementwise.record_scale, factor=op.factor)
            case ops.Activate():
                activation_id = elementwise.get_activation_id(op.activation)
                return _without_step(elementwise.record_activation, activation_id=activation_id)
            case ops.SliceColumns(columns=columns):
                return lambda _, x: x.slice_columns(columns.start, len(columns))
            case ops.GatherRows():
                return lambda step, x: elementwise.record_gather(x, step.logit_count, step.logits_indices)
            case ops.ConcatRows():
                return _without_step(elementwise.record_row_concatenation, num_rows=op.count)
            case ops.WriteKVCache() if layout:
                return prepare_cache_write(layout, op)
            case ops.Attention():
                return prepare_attention(op)
            case ops.LatentAttention() if layout:
                return LatentAttentionLayer(layout, packer, op)
            case ops.EncoderAttention(segments=name, num_heads=num_heads, scale=scale):
                return lambda step, query, key, value: step.record_attention(name, num_heads, scale, query, key, value)
            case ops.CausalConv():
                return ConvolutionLayer(packer, op)
            case ScaledExperts():
                return _without_step(ExpertsLayer(packer, op), scale=op.scale)
            case ops.Experts():
                return _without_step(ExpertsLayer(packer, op))
            case ops.AllReduce() if communicator:
                return _without_step(record_collective, num_columns=op.size, collective=communicator.all_reduce)
            case ops.AllGather() if communicator:
                all_gather = partial(communicator.all_gather, op.spans)
                return _without_step(record_collective, num_columns=op.size, collective=all_gather)
            case _:
                raise LowbitError(f"The CPU back end cannot run the operation {type(op).__name__} in this graph.")

    def _load_embedding(self, op: ops.Embedding) -> Recorder:
        table = self._tied_tables.pop(op.table, None) or op.table.load_weight()
        values = table.codes if table.scheme.kind == "float" else table.dequantize()
        stored = self._packer.allocate(values.size, values.dtype).reshape(values.shape)
        stored[:] = values
        scale = op.scale

        def record_embedding(step: Step) -> Tensor:
            input_ids = step.get_input_ids(vocab_size=len(stored))
            rows = Tensor.from_array(step.commands, stored)
            return elementwise.record_gather(rows, step.token_count, input_ids, scale)

        return record_embedding

    def _load_linear(self, reference: WeightRef, scale: float) -> Recorder:
        packer = self._packer
        weight = reference.load_weight()
        column_factors = None
        if reference.role == WeightRole.HEAD:
            self._tied_tables = dict.fromkeys(self._find_tied_tables(reference), weight)
        if is_quantized_on_load(reference, packer.precision):
            packer.has_int8_head = True
            num_threads = packer.pool.num_threads
            column_factors = compute_column_factors(weight, num_threads)
            weight = round_to_nearest(weight, 8, _HEAD_GROUP_SIZE, num_threads, column_divisors=column_factors)
        # Rounding a router's inputs could change the choice of experts.
        packed = pack_linear(packer, [[weight]], exact=reference.role == WeightRole.ROUTER)
        magnitudes = estimate_output_magnitudes(weight)

        def record_layer(_: Step, x: Tensor, residual: Tensor | None = None) -> Tensor:
            out = record_linear(packed, multiply_columns(x, column_factors), residual, scale)
            return replace(out, magnitudes=None if residual else magnitudes)

        return record_layer

    def _find_tied_tables(self, head: WeightRef) -> Iterator[WeightRef]:
        """Yield the embedding tables that are the same matrix as `head`, and so need not be read again."""
        for op in self._graph.ops:
            if isinstance(op, ops.Embedding) and op.table.load_slice == head.load_slice:
                yield op.table

    def _load_activated_linear(self, op: ActivatedLinear) -> Recorder:
        activation_id = elementwise.get_activation_id(op.activation)
        packed = pack_linear(self._packer, [[op.weight.load_weight()]])
        size = op.size
        return lambda _, x: record_matmul(
            packed, make_dense_work(x.count), x, x.allocate_like(size), ACTIVATE, activation_id=activation_id
        )


def _record_merge(step: DecoderStep, x: Tensor, name: str, overwrites_input: bool) -> Tensor:
    values, row_indices = step.get_sparse_input(name, x.num_columns)
    return elementwise.record_scatter(values, row_indices, x if overwrites_input else elementwise.record_scale(x, 1.0))
