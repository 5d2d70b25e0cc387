"""Rewrites that divide a graph: by layers, and among tensor ranks (Shoeybi et al. 2019, "Megatron-LM")."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from lowbit.core.errors import LowbitError
from lowbit.core.weight import TensorRef
from lowbit.graph.model_graph import ModelGraph, replace_inputs
from lowbit.graph.ops import (
    Activate,
    Add,
    AllGather,
    AllReduce,
    Attention,
    CausalConv,
    Embedding,
    EncoderAttention,
    Experts,
    Input,
    LatentAttention,
    Linear,
    Multiply,
    Norm,
    Scale,
    SliceColumns,
    Value,
    WriteKVCache,
)
from lowbit.graph.partition import (
    Spans,
    are_aligned,
    can_slice_inputs,
    partition_heads,
    partition_inputs,
    partition_outputs,
    partition_range,
    scale_spans,
    shift_spans,
)
from lowbit.graph.specs import AttentionSpec, GatedMlp, Parallelism

_MAX_SLICE_IMBALANCE = 1.1
"""Experts are sliced unless the largest slice exceeds the largest share of whole experts by this factor."""


def slice_layers(graph: ModelGraph, layer_indices: range) -> ModelGraph:
    """Return the operations of consecutive layers, where -1 is the embedding and the count of layers is the head.

    A value that crosses a cut is an output of the slice before it, and an `Input` of the same name in the slice after
    it. One that skips a slice is passed through, so each slice needs only the outputs of the previous one.
    """
    inputs = {
        value: Input(name, value.size, layer_index=layer_indices.start)
        for name, value in _find_live_values(graph, layer_indices.start).items()
    }
    outputs = {name: value for name, value in graph.outputs.items() if value.layer_index in layer_indices}
    outputs |= _find_live_values(graph, layer_indices.stop)
    return replace(graph, outputs=outputs).rewrite(lambda op, _: inputs.get(op))


def _find_live_values(graph: ModelGraph, cut_index: int) -> Mapping[str, Value]:
    """Return, by name, the values that are computed before layer `cut_index` and read in it or after it."""
    live_values: dict[str, Value] = {}
    counts: Counter[int] = Counter()
    for op in graph.ops:
        if op.layer_index >= cut_index:
            break
        last_use = max((consumer.layer_index for consumer in graph.consumers[op]), default=op.layer_index)
        if last_use >= cut_index:
            if isinstance(op, WriteKVCache):
                raise LowbitError(
                    f"The model cannot be divided before layer {cut_index}, "
                    f"because layer {last_use} reads the KV cache of layer {op.layer_index}."
                )
            live_values[f"hidden_states.{op.layer_index}.{counts[op.layer_index]}"] = op
        counts[op.layer_index] += last_use > op.layer_index
    return live_values


def shard_graph(graph: ModelGraph, rank: int, num_ranks: int, *, expert_parallel: bool = False) -> ModelGraph:
    """Return one tensor rank's graph. Its inputs and outputs have all their columns.

    All ranks' graphs have the same operations in the same order, so their collectives match.
    """
    if num_ranks == 1:
        return graph
    sharder = _Sharder(graph, rank, num_ranks, expert_parallel)
    for op in graph.ops:  # Visiting the residuals in order bounds the depth of recursion.
        if not graph.has_one_use(op) and not isinstance(op, WriteKVCache):
            sharder.get_full(op)
    return replace(graph, outputs={name: sharder.get_full(value) for name, value in graph.outputs.items()})


class _Terms(NamedTuple):
    """A value as `replicated + AllReduce(partial_sum)`. At least one term is present."""

    replicated: Value | None
    partial_sum: Value | None


class _Sharder:
    """Rewrites each value on demand: in full, or as the columns that its consumer requests from each rank.

    A value with several consumers is always computed in full, so that no weight is loaded twice.
    """

    def __init__(self, graph: ModelGraph, rank: int, num_ranks: int, expert_parallel: bool) -> None:
        self._graph = graph
        self._rank = rank
        self._num_ranks = num_ranks
        self._expert_parallel = expert_parallel
        self._full_values: dict[Value, Value] = {}
        self._caches: dict[WriteKVCache, WriteKVCache] = {}

    def get_full(self, op: Value) -> Value:
        """Return all columns of `op`, with the same bits on every rank."""
        if op not in self._full_values:
            replicated, partial_sum = self._build_terms(op)
            total = _add_terms(op, replicated, partial_sum and AllReduce(partial_sum))
            assert total
            self._full_values[op] = total
        return self._full_values[op]

    def _get_terms(self, op: Value) -> _Terms:
        return self._build_terms(op) if self._graph.has_one_use(op) else _Terms(self.get_full(op), None)

    def _build_terms(self, op: Value) -> _Terms:
        """Keep partial sums through sums and scales, so that shared and routed experts need one `AllReduce`."""
        match op:
            case Linear() if spans := self._choose_input_spans(op):
                weight = op.weight.slice_weight(columns=spans[self._rank])
                return _Terms(None, replace(op, x=self._get_shard(op.x, spans), weight=weight))
            case Experts():
                return _Terms(None, self._shard_experts(op))
            case Add():
                x, y = self._get_terms(op.x), self._get_terms(op.y)
                return _Terms(_add_terms(op, x.replicated, y.replicated), _add_terms(op, x.partial_sum, y.partial_sum))
            case Scale():
                return _Terms(*(term and replace(op, x=term) for term in self._get_terms(op.x)))
        if (spans := self._choose_output_spans(op)) and (shard := self._build_shard(op, spans)):
            return _Terms(AllGather(shard, spans), None)
        return _Terms(replace_inputs(op, {value: self.get_full(value) for value in op.get_inputs().values()}), None)

    def _get_shard(self, op: Value, spans: Spans) -> Value:
        """Return the columns `spans[rank]` of `op`."""
        if self._graph.has_one_use(op) and (shard := self._build_shard(op, spans)):
            return shard
        if all(len(span) == op.size for span in spans):
            return self.get_full(op)
        return SliceColumns(self.get_full(op), spans[self._rank])

    def _build_shard(self, op: Value, spans: Spans) -> Value | None:
        """Return an operation that computes only the columns `spans[rank]` of `op`, or None if there is none."""
        span = spans[self._rank]
        match op:
            case Linear() if self._is_column_parallel(op):
                return replace(op, x=self.get_full(op.x), weight=op.weight.slice_weight(rows=span))
            case SliceColumns() if self._is_fused_projection(op.x):
                return self._build_shard(op.x, shift_spans(spans, op.columns.start))
            case Embedding() if can_slice_inputs(op.table, spans):
                return replace(op, table=op.table.slice_weight(columns=span))
            case Add() | Multiply() | Scale() | Activate():
                return replace_inputs(op, self._get_input_shards(op, spans))
            case Norm() if _is_head_aligned(spans, op.weight.shape[0]):
                return replace(op, x=self._get_shard(op.x, spans))
            case CausalConv():
                bias = op.bias and _slice_tensor(op.bias, span)
                return replace(op, x=self._get_shard(op.x, spans), weight=_slice_tensor(op.weight, span), bias=bias)
            case Attention() if spans == self._find_head_spans(op):
                query = self._get_shard(op.query, spans)
                return replace(op, query=query, cache=self._get_cache(op.cache), spec=self._shard_spec(op.spec))
            case LatentAttention() if spans == self._find_head_spans(op):
                return self._shard_latent_attention(op)
            case EncoderAttention() if spans == self._find_head_spans(op):
                num_heads = op.num_heads * len(span) // op.size
                return replace_inputs(op, self._get_input_shards(op, spans), num_heads=num_heads)
        return None

    def _get_input_shards(self, op: Value, spans: Spans) -> dict[Value, Value]:
        return {value: self._get_shard(value, spans) for value in op.get_inputs().values()}

    def _choose_input_spans(self, op: Linear) -> Spans | None:
        """Return each rank's inputs of a row-parallel layer, or None if it cannot be divided by inputs."""
        if op.parallelism != Parallelism.ROW:
            return None
        if spans := self._find_head_spans(op.x):
            return spans if can_slice_inputs(op.weight, spans) else None
        return partition_inputs(op.weight, self._num_ranks)

    def _choose_output_spans(self, op: Value) -> Spans | None:
        """Return the columns that each rank computes before `op` is gathered, or None if each computes all."""
        if spans := self._find_head_spans(op):
            return spans
        match op:
            case Embedding():
                return partition_inputs(op.table, self._num_ranks)
            case Linear():
                is_sharded = self._is_column_parallel(op)
            case SliceColumns():
                is_sharded = self._is_fused_projection(op.x)
            case _:
                is_sharded = any(map(self._choose_output_spans, self._list_elementwise_inputs(op)))
        return partition_outputs(op.size, self._num_ranks) if is_sharded and op.size >= self._num_ranks else None

    def _find_head_spans(self, op: Value) -> Spans | None:
        """Return each rank's columns of `op`, if it is attention or an elementwise function of attention."""
        match op:
            case Attention(spec=spec):
                return scale_spans(self._partition_heads(spec)[0], spec.head_dim)
            case LatentAttention(spec=spec):
                return scale_spans(partition_range(spec.num_heads, self._num_ranks), spec.value_dim)
            case EncoderAttention():
                return scale_spans(partition_range(op.num_heads, self._num_ranks), op.size // op.num_heads)
        return next(filter(None, map(self._find_head_spans, self._list_elementwise_inputs(op))), None)

    def _list_elementwise_inputs(self, op: Value) -> list[Value]:
        """Return the inputs that only `op` reads, if it is an activation or a gate."""
        if not isinstance(op, Multiply | Scale | Activate):
            return []
        return list(filter(self._graph.has_one_use, op.get_inputs().values()))

    def _is_column_parallel(self, op: Linear) -> bool:
        """Return whether ranks divide the outputs. They also do for a row-parallel layer with indivisible inputs."""
        return op.parallelism != Parallelism.REPLICATED and not self._choose_input_spans(op)

    def _is_fused_projection(self, op: Value) -> bool:
        """Return whether `op` is a column-parallel layer that is only read in slices, as a fused QKV projection is."""
        is_only_sliced = all(isinstance(consumer, SliceColumns) for consumer in self._graph.consumers[op])
        return isinstance(op, Linear) and is_only_sliced and self._is_column_parallel(op)

    def _partition_heads(self, spec: AttentionSpec) -> tuple[Spans, Spans]:
        return partition_heads(spec.num_heads, spec.num_kv_heads, self._num_ranks)

    def _shard_spec(self, spec: AttentionSpec) -> AttentionSpec:
        query_heads, kv_heads = self._partition_heads(spec)
        return replace(spec, num_heads=len(query_heads[self._rank]), num_kv_heads=len(kv_heads[self._rank]))

    def _get_cache(self, op: WriteKVCache) -> WriteKVCache:
        if op not in self._caches:
            spans = scale_spans(self._partition_heads(op.spec)[1], op.spec.head_dim)
            self._caches[op] = replace_inputs(op, self._get_input_shards(op, spans), spec=self._shard_spec(op.spec))
        return self._caches[op]

    def _shard_latent_attention(self, op: LatentAttention) -> Value:
        """Divide the heads. Every rank computes and caches the latents, which all heads share."""
        spec = op.spec
        heads = partition_range(spec.num_heads, self._num_ranks)
        kv_b_rows = scale_spans(heads, spec.nope_dim + spec.value_dim)[self._rank]
        return replace(
            op,
            query=self._get_shard(op.query, scale_spans(heads, spec.nope_dim + spec.rope_dim)),
            latent=self.get_full(op.latent),
            rope_key=self.get_full(op.rope_key),
            kv_b=op.kv_b.slice_weight(rows=kv_b_rows),
            spec=replace(spec, num_heads=len(heads[self._rank])),
        )

    def _shard_experts(self, op: Experts) -> Value:
        """Return this rank's partial sum. All ranks choose the same experts, since the router's logits are equal."""
        inputs = {value: self.get_full(value) for value in op.get_inputs().values()}
        expert_ids = partition_range(len(op.experts), self._num_ranks)
        if slices := self._choose_expert_slices(op, expert_ids):
            experts = [
                GatedMlp(gate.slice_weight(rows=span), up.slice_weight(rows=span), down.slice_weight(columns=span))
                for (gate, up, down), span in zip(op.experts, slices, strict=True)
            ]
            return replace_inputs(op, inputs, experts=experts)
        local_ids = expert_ids[self._rank]
        return replace_inputs(op, inputs, experts=[op.experts[index] for index in local_ids], local_experts=local_ids)

    def _choose_expert_slices(self, op: Experts, expert_ids: Spans) -> list[range] | None:
        """Return this rank's intermediate columns of each expert, or None if ranks should hold whole experts."""
        if self._expert_parallel:
            return None
        slices = []
        for expert in op.experts:
            spans = partition_inputs(expert.down, self._num_ranks)
            if not spans or _get_largest_share(spans) > _MAX_SLICE_IMBALANCE * _get_largest_share(expert_ids):
                return None
            slices.append(spans[self._rank])
        return slices


def _add_terms(op: Value, x: Value | None, y: Value | None) -> Value | None:
    return Add(x, y, layer_index=op.layer_index) if x and y else x or y


def _is_head_aligned(spans: Spans, head_size: int) -> bool:
    return are_aligned(spans, head_size) and all(len(span) % head_size == 0 for span in spans)


def _get_largest_share(spans: Spans) -> float:
    return max(map(len, spans)) / spans[-1].stop


def _slice_tensor(tensor: TensorRef, rows: range) -> TensorRef:
    return replace(
        tensor,
        shape=(len(rows), *tensor.shape[1:]),
        num_bytes=tensor.num_bytes * len(rows) // tensor.shape[0],
        load_tensor=lambda: tensor.load_tensor()[rows.start : rows.stop],
    )
