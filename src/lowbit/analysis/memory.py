"""The memory that a graph's weights and caches take, computed from the graph alone."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from lowbit.analysis.checkpoint_graphs import CheckpointGraphs
from lowbit.api.sizing import CacheLayout
from lowbit.backends.cpu.kernel_selection import is_quantized_on_load
from lowbit.core.batch import BLOCK_TOKENS
from lowbit.core.weight import TensorRef, WeightRef
from lowbit.graph.backend import Precision
from lowbit.graph.model_graph import ModelGraph
from lowbit.graph.ops import CausalConv, LatentAttention, WriteKVCache
from lowbit.parallel.config import ParallelConfig

_CACHE_VALUE_BYTES = 2
_FLOAT32_BYTES = 4


@dataclass(frozen=True)
class RankMemory:
    """In bytes, except for the layer indices. The field names are JSON keys."""

    first_block: int
    last_block: int
    weights: int
    """As stored, with 16-bit scales."""
    cache_per_token: int
    cache: int
    """For one sequence of the requested context length."""


def estimate_rank_memory(
    graphs: CheckpointGraphs, parallel_config: ParallelConfig, context_length: int, step_tokens: int
) -> list[RankMemory]:
    ranks = []
    for rank in range(parallel_config.num_ranks):
        layer_indices = parallel_config.get_layer_indices(graphs.architecture.num_layers, rank)
        decoder = parallel_config.get_rank_graph(graphs.decoder, rank)
        encoder = parallel_config.get_rank_encoder(graphs.encoder, rank)
        weights = decoder.list_weights() + (encoder.list_weights() if encoder else [])
        memory = RankMemory(
            first_block=layer_indices[0],
            last_block=layer_indices[-1],
            weights=sum(weight.num_bytes for weight in weights),
            cache_per_token=count_token_bytes(decoder),
            cache=estimate_cache_layout(decoder).count_sequence_bytes(context_length, step_tokens),
        )
        ranks.append(memory)
    return ranks


def estimate_loaded_bytes(weights: Iterable[WeightRef | TensorRef], precision: Precision) -> int:
    """Return the size of `weights` on the CPU back end, which holds biases as float32."""
    num_bytes = 0
    for weight in weights:
        if isinstance(weight, TensorRef):
            num_bytes += weight.num_bytes
        else:
            num_bytes += weight.rows * weight.columns if is_quantized_on_load(weight, precision) else weight.num_bytes
            num_bytes += weight.declares_bias * weight.rows * _FLOAT32_BYTES
    return num_bytes


def estimate_cache_layout(graph: ModelGraph) -> CacheLayout:
    """Return the layout of a 16-bit cache, without a back end's padding."""
    token_bytes = max(_count_group_bytes(graph).values(), default=0)
    num_state_values = sum(math.prod(op.cache_spec.shape) for op in graph.ops if isinstance(op, CausalConv))
    return CacheLayout(graph.cache_windows, token_bytes * BLOCK_TOKENS, num_state_values * _FLOAT32_BYTES)


def count_token_bytes(graph: ModelGraph) -> int:
    """Return the 16-bit cache bytes of a token that is within every layer's window."""
    return _count_group_bytes(graph).total()


def _count_group_bytes(graph: ModelGraph) -> Counter[int]:
    """Return the bytes of one token in each cache group."""
    group_bytes: Counter[int] = Counter()
    for op in graph.ops:
        if isinstance(op, WriteKVCache | LatentAttention):
            spec = op.cache_spec
            group_bytes[spec.group] += spec.num_kv_heads * (spec.key_size + spec.value_size) * _CACHE_VALUE_BYTES
    return group_bytes
