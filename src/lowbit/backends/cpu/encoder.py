"""Running an encoder. Its shapes differ from image to image, so each input is recorded in a new command buffer."""

from collections.abc import Generator
from dataclasses import replace
from itertools import pairwise

import numpy as np
from numpy.typing import DTypeLike

from lowbit.backends.cpu.attention import CacheEntries, CacheLayout, record_grouped_attention
from lowbit.backends.cpu.command_buffer import CommandBuffer, Count
from lowbit.backends.cpu.kernels.cache import Cache, Sequences
from lowbit.backends.cpu.kernels.rows import Rows
from lowbit.backends.cpu.kernels.work_items import ALL_CHUNKS, EXCLUSIVE, ITEM_QUERIES
from lowbit.backends.cpu.program import Program
from lowbit.backends.cpu.step import AttentionPlan, are_all_below
from lowbit.backends.cpu.tensor import Tensor, copy_with_padding
from lowbit.backends.cpu.thread_pool import ThreadPool
from lowbit.core.arrays import Array, ceil_div
from lowbit.core.batch import BLOCK_TOKENS, EncoderBatch, Segments
from lowbit.core.machine import reserve_memory

_PRODUCTS_PER_CALL = 1 << 32  # for each thread in one `attend` call, which then takes some tens of milliseconds


def run_encoder(
    program: Program, pool: ThreadPool, cache_dtype: DTypeLike, batch: EncoderBatch, *, is_sharded: bool
) -> Generator[None, None, Array]:
    """Yield after each kernel call, or after each layer if `is_sharded`, since ranks make different calls."""
    step = EncoderStep(pool, cache_dtype, batch)
    outputs, layer_ends = program.record(step)
    command_table = step.commands.finish()
    for start, stop in pairwise([0, *layer_ends] if is_sharded else range(len(command_table) + 1)):
        pool.run(command_table[start:stop])
        yield
    [output] = outputs.values()
    return output.get_view().copy()


class EncoderStep:
    def __init__(self, pool: ThreadPool, cache_dtype: DTypeLike, batch: EncoderBatch) -> None:
        self.commands = CommandBuffer(pool.isa)
        row_arrays = [array for array in (batch.input_ids, *batch.inputs.values()) if array is not None]
        self.token_count = Count.from_value(len(row_arrays[0]))
        if any(len(array) != self.token_count.maximum for array in row_arrays):
            raise ValueError("The encoder's inputs have different counts of rows.")
        self._num_threads = pool.num_threads
        self._cache_dtype = cache_dtype
        self._batch = batch
        self._plans: dict[tuple[str, int, int], tuple[AttentionPlan, Cache]] = {}

    def get_input(self, name: str, size: int) -> Tensor:
        values = self._batch.inputs[name].reshape(self.token_count.maximum, size)
        return replace(Tensor.from_array(self.commands, copy_with_padding(values)), count=self.token_count)

    def get_input_ids(self, vocab_size: int) -> Array:
        input_ids = np.array(self._batch.input_ids, np.int32)
        if not are_all_below(input_ids, vocab_size):
            raise ValueError(f"The encoder's input_ids are out of range for a table of {vocab_size} rows.")
        return input_ids

    def record_attention(
        self, segments_name: str, num_heads: int, scale: float, query: Tensor, key: Tensor, value: Tensor
    ) -> Tensor:
        """Treat each segment as a sequence whose tokens all attend to its end. All layers reuse one small cache."""
        segments = self._batch.segments[segments_name]
        head_dim = query.num_columns // num_heads
        _check_segments(segments, query.count.maximum, head_dim)
        plan_key = segments_name, num_heads, head_dim
        if plan_key not in self._plans:
            self._plans[plan_key] = self._plan_attention(segments, num_heads, head_dim)
        plan, cache = self._plans[plan_key]
        return record_grouped_attention(plan, CacheEntries(cache, key, value), query, scale)

    def _plan_attention(self, segments: Segments, num_heads: int, head_dim: int) -> tuple[AttentionPlan, Cache]:
        lengths = np.diff(segments.starts).astype(np.int32)
        max_length = int(lengths.max())
        positions = np.concatenate([np.arange(length, dtype=np.int32) for length in lengths])
        last_positions = np.repeat(lengths - 1, lengths)
        block_starts = np.cumsum([0, *(ceil_div(length, BLOCK_TOKENS) for length in lengths.tolist())])
        tables = np.add.outer(block_starts[:-1], np.arange(ceil_div(max_length, BLOCK_TOKENS)), dtype=np.int32)
        items = [
            (segment, query, min(ITEM_QUERIES, stop - query), EXCLUSIVE if stop - start <= ITEM_QUERIES else ALL_CHUNKS)
            for segment, (start, stop) in enumerate(pairwise(segments.starts.tolist()))
            for query in range(start, stop, ITEM_QUERIES)
        ]
        rotations = Rows.from_array(
            copy_with_padding(np.empty((0, 0)) if segments.rotation is None else segments.rotation)
        )
        sequences = Sequences(
            positions, last_positions, Rows.from_array(tables), rotations, 0, np.array(items, np.int32), 1
        )

        item_products = 2 * ITEM_QUERIES * max_length * num_heads * head_dim
        items_per_call = ceil_div(_PRODUCTS_PER_CALL * self._num_threads, item_products)
        item_ranges = [
            (first, Count.from_value(min(items_per_call, len(items) - first)))
            for first in range(0, len(items), items_per_call)
        ]

        layout = CacheLayout(self._cache_dtype)
        bind_cache = layout.add_layer(0, num_heads, head_dim)
        memory = reserve_memory(int(block_starts[-1]) * layout.block_bytes).view(layout.dtype)
        return AttentionPlan(sequences, item_ranges, Count.from_value(len(items)), Count.from_value(0)), bind_cache(
            memory
        )


def _check_segments(segments: Segments, num_rows: int, head_dim: int) -> None:
    starts = segments.starts
    covers_rows = (starts[0], starts[-1]) == (0, num_rows) and np.diff(starts).min() >= 1
    if not covers_rows or (segments.rotation is not None and segments.rotation.shape != (num_rows, head_dim)):
        raise ValueError(f"The segments do not fit {num_rows} rows with heads of {head_dim}.")
