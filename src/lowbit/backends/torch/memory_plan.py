"""The cache's share of an accelerator: measure the largest workloads, capture graphs, and size the cache last."""

import logging
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from lowbit.backends.out_of_memory import is_out_of_memory, refuse_out_of_memory
from lowbit.core.arrays import ceil_div
from lowbit.core.batch import BLOCK_TOKENS, Batch, BatchLimits, InputRows
from lowbit.graph.model_graph import ModelGraph
from lowbit.graph.ops import Input

logger = logging.getLogger("lowbit")

MARGIN = 512 << 20
"""Bytes for what no measurement shows: kernels that load later, and the allocator's fragmentation."""


class Allocator(Protocol):
    """The memory functions of the modules `torch.cuda` and `torch.npu`."""

    def mem_get_info(self) -> tuple[int, int]: ...
    def memory_reserved(self) -> int: ...
    def max_memory_reserved(self) -> int: ...
    def reset_peak_memory_stats(self) -> None: ...
    def empty_cache(self) -> None: ...


class Graphs(Protocol):
    sizes: Sequence[int]
    """The token counts to capture, ascending."""

    def capture(self, sizes: Sequence[int]) -> None:
        """Replace any graphs captured before."""


def plan_cache(
    allocator: Allocator,
    utilization: float,
    min_cache_bytes: int,
    workloads: Sequence[Callable[[], object]],
    graphs: Graphs | None = None,
    reduce_min: Callable[[int], int] = int,
) -> int:
    """Return the bytes left for the cache, with the weights loaded. Drop graphs until that is `min_cache_bytes`.

    `workloads` run the largest step and the largest image. Their peaks add up, since steps run while an image is
    half encoded. `reduce_min` returns the smallest of all ranks' values, since all must keep the same graphs.
    """
    working_bytes = MARGIN + sum(_measure_peak(allocator, workload) for workload in workloads)

    def measure_free_bytes() -> int:
        allocator.empty_cache()
        free_bytes, total_bytes = allocator.mem_get_info()
        allowed_bytes = int(utilization * total_bytes) - allocator.memory_reserved()
        return min(free_bytes, allowed_bytes) - working_bytes

    if graphs:
        sizes = graphs.sizes
        while not reduce_min(_try_capture(graphs, sizes) and measure_free_bytes() >= min_cache_bytes) and sizes:
            sizes = sizes[: len(sizes) // 2]
        if len(sizes) < len(graphs.sizes):
            logger.warning(
                "Memory is short, so %d of %d graph sizes are captured, and steps of more than %d tokens run slower. "
                "Raise gpu_memory_utilization, or lower max_model_len.",
                len(sizes),
                len(graphs.sizes),
                max(sizes, default=0),
            )
    return max(measure_free_bytes(), 0)


def make_largest_batch(limits: BatchLimits, graph: ModelGraph) -> Batch:
    """Return a batch at every limit, with the longest chunk at the end of the context. It uses only cache block 0."""
    context_length = limits.context_length
    num_sequences = min(limits.num_sequences, limits.num_tokens)
    # Each sequence has one token, and the first ones take the remaining tokens, up to a whole context each.
    extra_tokens = np.minimum(np.arange(num_sequences + 1) * (context_length - 1), limits.num_tokens - num_sequences)
    query_start_loc = (extra_tokens + np.arange(num_sequences + 1)).astype(np.int32)
    positions = [np.arange(context_length - count, context_length) for count in np.diff(query_start_loc)]
    rows = np.arange(query_start_loc[-1], dtype=np.int32)
    table_shape = len(graph.cache_windows), num_sequences, ceil_div(context_length, BLOCK_TOKENS)
    inputs = [op for op in graph.ops if isinstance(op, Input)]
    return Batch(
        input_ids=np.zeros_like(rows),
        positions=np.concatenate(positions, dtype=np.int32),
        query_start_loc=query_start_loc,
        sequence_slots=np.arange(num_sequences, dtype=np.int32),
        block_tables=np.zeros(table_shape, np.int32),
        logits_indices=rows[: limits.num_logit_rows],
        inputs={op.name: InputRows(rows, np.zeros((len(rows), op.size), np.float32)) for op in inputs},
    )


def _measure_peak(allocator: Allocator, workload: Callable[[], object]) -> int:
    allocator.empty_cache()
    allocator.reset_peak_memory_stats()
    initial_bytes = allocator.memory_reserved()
    with refuse_out_of_memory(
        "The weights leave too little device memory for the largest step or image. Lower max_num_batched_tokens, "
        "max_num_seqs, max_model_len or mm_processor_kwargs' max_pixels, or use a smaller model."
    ):
        workload()
    return allocator.max_memory_reserved() - initial_bytes


def _try_capture(graphs: Graphs, sizes: Sequence[int]) -> bool:
    """Return False if the device runs out of memory."""
    try:
        graphs.capture(sizes)
    except RuntimeError as error:
        if is_out_of_memory(error):
            return False
        raise
    return True
