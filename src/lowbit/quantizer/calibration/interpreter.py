"""Runs one block of a graph on all calibration samples, and quantizes each linear layer when it is reached.

Each layer is therefore quantized on inputs that have passed through all earlier quantized layers.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lowbit.backends.torch.compiler import ROPE_OPTIONS, ROUTING_OPTIONS, GraphCompiler, OptionTable
from lowbit.backends.torch.functions import ACTIVATIONS
from lowbit.backends.torch.moe import route_tokens
from lowbit.core.errors import LowbitError
from lowbit.core.weight import WeightRef, WeightRole
from lowbit.graph import fusion, ops
from lowbit.graph.model_graph import list_weights
from lowbit.graph.specs import Activation
from lowbit.quantizer.algorithms.solver import DenseLayer, OutputContext, SolvedLayer, Solver, compute_inverse_weights
from lowbit.quantizer.blocks import Block
from lowbit.quantizer.calibration.activations import Activations, map_rows, map_streams
from lowbit.quantizer.calibration.folding import can_fold_into_norm, fold_into_norm, fold_through_attention
from lowbit.quantizer.calibration.sequences import SampleBatch

MIN_EXPERT_TOKENS = 512
_NUM_SAMPLED_EXPERTS = 4

# The solver needs to know which layers share an input, and which residual stream a layer is added to.
_FUSION_RULES = (fusion.fuse_gated_linear, fusion.fuse_residual, fusion.merge_linears)

_OPTIONS: OptionTable = {
    ops.Input: (),
    ops.Linear: (),
    ops.Norm: ("bias", "offset"),
    ops.Add: (),
    ops.Multiply: (),
    ops.Scale: (),
    ops.Activate: (),
    ops.SliceColumns: (),
    ops.ConcatRows: (),
    ops.WriteKVCache: ("cache_group", "sliding_window", *ROPE_OPTIONS),
    ops.Attention: ("sliding_window", *ROPE_OPTIONS),
    ops.LatentAttention: ("cache_group", *ROPE_OPTIONS),
    ops.EncoderAttention: (),
    ops.CausalConv: ("bias",),
    ops.Experts: ("activation", "score_bias", *ROUTING_OPTIONS),
}


def require_calibration_support(block: Block) -> None:
    """Refuse an operation or an optional field that the interpreter does not implement."""
    for op in block.graph.ops:
        if type(op) not in _OPTIONS:
            raise LowbitError(f"Calibration does not implement the operation {type(op).__name__}. Use --method rtn.")
        ops.require_supported(op, "calibration", _OPTIONS[type(op)])


class Interpreter:
    """Residual streams and router logits are float32, and other activations have the type `solver.dtype`."""

    def __init__(self, block: Block, solver: Solver, compiler: GraphCompiler, batch: SampleBatch) -> None:
        self._graph = fusion.fuse_graph(block.graph, _FUSION_RULES)
        self._solver = solver
        self._compiler = compiler
        self._batch = batch
        self._dtype = solver.dtype
        self._values: dict[ops.Value, Any] = {}
        self.tensors = block.load_tensors()
        """The block's tensors other than linear layers, as they are to be written."""

    def run_block(self, inputs: Mapping[str, Activations]) -> dict[str, Activations]:
        """Return the block's outputs by name. The quantized layers are then in the solver's `results`."""
        graph = self._graph
        for op in graph.ops:
            self._values[op] = inputs[op.name] if isinstance(op, ops.Input) else self._run_op(op)
            for value in set(op.get_inputs().values()):
                if graph.consumers[value][-1] is op and value not in graph.outputs.values():
                    del self._values[value]
        return {name: self._values[value] for name, value in graph.outputs.items()}

    def _run_op(self, op: ops.Value) -> Any:
        """Return `Activations`, or a list of them for a `MergedLinear` and a `WriteKVCache`."""
        inputs = {name: self._values[value] for name, value in op.get_inputs().items()}
        match op:
            case ops.Norm():
                return self._run_norm(op, **inputs)
            case ops.Linear() if op.weight.role == WeightRole.ROUTER:
                return self._run_router(op.weight, **inputs)
            case ops.Linear():
                return self._run_linear(op.weight, inputs["x"], OutputContext(is_normalized=self._is_post_normed(op)))
            case fusion.ScaledLinear():
                context = OutputContext(residual=inputs.get("residual"), scale=op.scale)
                return self._run_linear(op.weight, inputs["x"], context)
            case fusion.MergedLinear():
                solved = self._solver.quantize_layers(op.weights, inputs["x"], OutputContext())
                return [self._apply_layer(layer, inputs["x"]) for layer in solved]
            case fusion.SelectOutput():
                return self._limit_folding(op, inputs["merged"][op.index])
            case fusion.GatedLinear():
                token_weights = _compute_stream_weights(self._find_residual(op))
                output = self._run_gated_linear(op.gate, op.up, op.activation, inputs["x"], token_weights)
                return self._limit_folding(op, output)
            case ops.Experts():
                return self._run_experts(op, **inputs)
            case ops.WriteKVCache():
                return [inputs["key"], inputs["value"]]
            case ops.Attention():
                return self._run_attention(op, inputs["query"], *inputs["cache"])
            case ops.LatentAttention():
                return self._run_latent_attention(op, **inputs)
            case ops.EncoderAttention():
                output = map_streams(partial(self._batch.compute_encoder_attention, op), *inputs.values())
                return self._limit_folding(op, replace(output, fold_scales=inputs["value"].fold_scales))
            case ops.CausalConv():
                weight, bias = self._compiler.load_tensor(op.weight), self._compiler.load_optional(op.bias)
                return map_streams(partial(self._batch.compute_convolution, weight, bias), inputs["x"])
            case ops.SliceColumns() | ops.ConcatRows():  # the reference returns a view
                return map_streams(partial(self._compiler.compile_op(op), None), inputs["x"])
            case _:
                return self._run_row_wise(op, *inputs.values())

    def _run_row_wise(self, op: ops.Value, *inputs: Activations) -> Activations:
        kernel = self._compiler.compile_op(op)
        dtype = torch.float32 if isinstance(op, ops.Add) else self._dtype

        def run_kernel(*chunks: Tensor) -> Tensor:
            output: Tensor = kernel(None, *(chunk.float() for chunk in chunks))
            return output

        return map_streams(partial(map_rows, run_kernel, dtype), *inputs)

    def _limit_folding(self, op: ops.Value, output: Activations) -> Activations:
        """Forbid folding a scale into `op` if a second consumer would see it."""
        return output if self._graph.has_one_use(op) else replace(output, fold_scales=None)

    def _find_residual(self, op: fusion.GatedLinear) -> Activations | None:
        """Return the stream that the MLP of `op` is directly added to, if there is one."""
        match self._graph.consumers[op]:
            case [fusion.ScaledLinear(residual=ops.Value() as residual)]:
                return self._values.get(residual)
        return None

    def _is_post_normed(self, op: ops.Linear) -> bool:
        """Return whether `op` is normalized as a whole, and then added to the residual stream."""
        match self._graph.consumers[op]:
            case [ops.Norm() as norm] if norm.weight.shape[0] == op.size:
                return any(isinstance(consumer, ops.Add) for consumer in self._graph.consumers[norm])
        return False

    def _run_norm(self, op: ops.Norm, x: Activations) -> Activations:
        output = self._run_row_wise(op, x)
        if can_fold_into_norm(self._graph, op):
            output.fold_scales = partial(fold_into_norm, op, self.tensors)
            consumers = self._graph.consumers[op]
            if len(consumers) > 1:
                self._solver.smooth_shared_input(_sample_input_layers(consumers), output)
        return output

    def _run_router(self, weight: WeightRef, x: Activations) -> Activations:
        [solved] = self._solver.quantize_layers([weight], x, OutputContext())
        bias = solved.original.bias
        router = DenseLayer(solved.original.matrix.float(), None if bias is None else bias.float())
        return map_streams(partial(map_rows, router, torch.float32), x)

    def _run_linear(self, weight: WeightRef, x: Activations, context: OutputContext) -> Activations:
        [solved] = self._solver.quantize_layers([weight], x, context)
        if context.residual is None:
            output = self._apply_layer(solved, x)
            return map_streams(lambda y: y.mul_(context.scale), output)

        def add_output(layer: DenseLayer, inputs: Tensor, residual: Tensor) -> Tensor:
            return residual.add(layer(inputs), alpha=context.scale)

        return Activations(
            map_rows(partial(add_output, solved.original), torch.float32, x.original, context.residual.original),
            map_rows(partial(add_output, solved.quantized), torch.float32, x.quantized, context.residual.quantized),
        )

    def _apply_layer(self, layer: SolvedLayer, x: Activations) -> Activations:
        original = map_rows(layer.original, self._dtype, x.original)
        quantized = map_rows(layer.quantized, self._dtype, x.quantized)
        return Activations(original, quantized, layer.fold_scales)

    def _run_gated_linear(
        self, gate_ref: WeightRef, up_ref: WeightRef, activation: Activation, x: Activations, weights: Tensor | None
    ) -> Activations:
        activate = ACTIVATIONS[activation]

        def apply_gate(gate: DenseLayer, up: DenseLayer, inputs: Tensor) -> Tensor:
            return map_rows(lambda rows: activate(gate(rows)).mul_(up(rows)), self._dtype, inputs)

        gate, up = self._solver.quantize_layers([gate_ref, up_ref], x, OutputContext(weights))
        original = apply_gate(gate.original, up.original, x.original)
        quantized = apply_gate(gate.quantized, up.quantized, x.quantized)
        return Activations(original, quantized, up.fold_scales)

    def _run_experts(
        self, op: ops.Experts, x: Activations, router_logits: Activations, residual: Activations | None = None
    ) -> Activations:
        score_bias = self._compiler.load_optional(op.score_bias)
        scale = op.scale if isinstance(op, fusion.ScaledExperts) else 1.0

        def compute_routing_weights(logits: Tensor) -> Tensor:
            return torch.zeros_like(logits).scatter_(1, *route_tokens(logits, op.routing, score_bias))

        routing_weights = map_streams(partial(map_rows, compute_routing_weights, torch.float32), router_logits)
        stream_weights = _compute_stream_weights(residual)
        if residual is None:
            output = map_streams(lambda inputs: inputs.new_zeros(len(inputs), op.size, dtype=torch.float32), x)
        else:
            output = map_streams(lambda stream: stream.to(torch.float32, copy=True), residual)
        for index, expert in enumerate(op.experts):
            expert_weights = Activations(routing_weights.original[:, index], routing_weights.quantized[:, index])
            tokens, token_weights = _select_expert_tokens(expert_weights, router_logits.quantized[:, index])
            if stream_weights is not None:
                token_weights *= stream_weights[tokens]
            rows = [tokens[tokens < len(stream)] for stream in x]
            inputs = Activations(x.original[rows[0]], x.quantized[rows[1]], divisors=x.divisors)
            hidden = self._run_gated_linear(expert.gate, expert.up, op.activation, inputs, token_weights)
            results = self._run_linear(expert.down, hidden, OutputContext(token_weights))
            for total, indices, values, weights in zip(output, rows, results, expert_weights, strict=True):
                total.index_add_(0, indices, values * (weights[indices, None] * scale))
        return output

    def _run_attention(
        self, op: ops.Attention, query: Activations, key: Activations, value: Activations
    ) -> Activations:
        output = map_streams(partial(self._batch.compute_attention, op), query, key, value)
        if value.fold_scales and self._graph.has_one_use(op.cache):
            output.fold_scales = partial(fold_through_attention, value.fold_scales, op.spec)
        return self._limit_folding(op, output)

    def _run_latent_attention(
        self, op: ops.LatentAttention, query: Activations, latent: Activations, rope_key: Activations
    ) -> Activations:
        [kv_b] = self._solver.quantize_layers([op.kv_b], latent, OutputContext())
        attend = partial(self._batch.compute_latent_attention, op.spec)
        return Activations(
            attend(kv_b.original, query.original, latent.original, rope_key.original),
            attend(kv_b.quantized, query.quantized, latent.quantized, rope_key.quantized),
        )


def _sample_input_layers(consumers: Sequence[ops.Value]) -> list[WeightRef]:
    """Return layers that represent all `consumers` of an input: the dense ones, or else those of a few experts."""
    dense_layers = [
        weight
        for op in consumers
        for weight in list_weights(op)
        if isinstance(weight, WeightRef) and weight.role not in (WeightRole.ROUTER, WeightRole.EXPERT)
    ]
    experts = [expert for op in consumers if isinstance(op, ops.Experts) for expert in op.experts]
    return dense_layers or [layer for expert in experts[:_NUM_SAMPLED_EXPERTS] for layer in (expert.gate, expert.up)]


def _compute_stream_weights(residual: Activations | None) -> Tensor | None:
    """Return token weights that are inversely proportional to the norm of the residual stream."""
    return None if residual is None else compute_inverse_weights(torch.linalg.vector_norm(residual.quantized, dim=1))


def _select_expert_tokens(routing_weights: Activations, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return the tokens that either model routes to an expert, and their weights in the Hessian.

    An expert with fewer than `MIN_EXPERT_TOKENS` also gets the tokens with its highest logits.
    """
    is_routed = routing_weights.quantized != 0
    is_selected = is_routed.clone()
    is_selected[: len(routing_weights.original)] |= routing_weights.original != 0
    if is_routed.sum() < MIN_EXPERT_TOKENS:
        is_selected[logits.argsort(descending=True, stable=True)[:MIN_EXPERT_TOKENS]] = True
    tokens = is_selected.nonzero()[:, 0]
    relative_weights = routing_weights.quantized[tokens] / routing_weights.quantized[is_routed].mean()
    return tokens, relative_weights.nan_to_num(0).clamp(min=0.5)
