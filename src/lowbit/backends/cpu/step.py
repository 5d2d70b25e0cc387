"""The inputs of a recorded pass: arrays at fixed addresses, into which each batch is copied and then validated."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Protocol

import numpy as np

from lowbit.backends.cpu.command_buffer import ONE_TASK, CommandBuffer, Count, Tasks
from lowbit.backends.cpu.kernels.cache import Sequences, commit_blocks
from lowbit.backends.cpu.kernels.convolution import ConvolutionState
from lowbit.backends.cpu.kernels.rows import Rows
from lowbit.backends.cpu.kernels.work_items import CHUNK_TOKENS, ITEM_QUERIES, ITEM_WORDS, NUM_COUNTS, plan_items
from lowbit.backends.cpu.tensor import Tensor, allocate_padded_rows
from lowbit.core.arrays import Array, ceil_div
from lowbit.core.batch import BLOCK_TOKENS, Batch, BatchLimits
from lowbit.core.machine import HUGE_PAGE
from lowbit.graph.specs import Rope

_MAX_SPLIT_VALUES = 1 << 23  # of partial results; past this, contexts are not split among threads


class Step(Protocol):
    """What the operations that decoders and encoders share need of a step."""

    commands: CommandBuffer
    token_count: Count

    def get_input(self, name: str, size: int) -> Tensor: ...
    def get_input_ids(self, vocab_size: int) -> Array: ...


@dataclass(frozen=True)
class AttentionPlan:
    """The work items of attention."""

    sequences: Sequences
    item_ranges: list[tuple[int, Count]]
    """The first item and the count of items of each `attend` call."""
    items_to_write: Count
    split_tokens: Count
    split_capacity: int = 0
    """The count of partial results, of one token and one chunk, that fit."""


class DecoderStep:
    def __init__(
        self, commands: CommandBuffer, limits: BatchLimits, cache: Array, num_groups: int, num_threads: int
    ) -> None:
        self.commands = commands
        self.cache = cache
        self.token_count = Count(limits.num_tokens)
        self.logit_count = Count(limits.num_logit_rows)
        self.sequence_count = Count(limits.num_sequences)
        self.positions = np.zeros(limits.num_tokens, np.int32)
        self.logits_indices = np.zeros(limits.num_logit_rows, np.int32)
        self._limits = limits
        self._num_threads = num_threads
        self._vocab_size: int | None = None
        self._input_ids = np.zeros(limits.num_tokens, np.int32)
        self._query_start_loc = np.zeros(limits.num_sequences + 1, np.int32)
        self._sequence_slots = np.zeros(limits.num_sequences, np.int32)
        max_blocks = ceil_div(limits.context_length, BLOCK_TOKENS)
        self._block_tables = np.zeros((num_groups, limits.num_sequences, max_blocks), np.int32)
        self._inputs: dict[str, Array] = {}
        self._sparse_inputs: dict[str, tuple[Count, Array, Array]] = {}
        self._rotations: dict[Rope, Array] = {}
        self._plans: dict[tuple[int, int], AttentionPlan] = {}
        if cache.size:
            self._record_page_commits()

    def _record_page_commits(self) -> None:
        blocks = Rows.from_array(self.cache.view(np.int64).reshape(self._limits.num_blocks, -1))
        num_pages = ceil_div(8 * blocks.num_columns, HUGE_PAGE)
        tasks = Tasks(self.token_count, num_pages, max_claim=BLOCK_TOKENS)
        for table in self._block_tables:
            arguments = blocks, Rows.from_array(table), self._query_start_loc, self.positions, num_pages
            self.commands.add_kernel(commit_blocks, tasks, *arguments)

    def get_input_ids(self, vocab_size: int) -> Array:
        self._vocab_size = min(vocab_size, self._vocab_size or vocab_size)
        return self._input_ids

    def get_input(self, name: str, size: int) -> Tensor:
        """Return the input `name`, which has a row for every token."""
        values = self._inputs.setdefault(name, allocate_padded_rows(self._limits.num_tokens, size))
        return replace(Tensor.from_array(self.commands, values), count=self.token_count)

    def get_sparse_input(self, name: str, size: int) -> tuple[Tensor, Array]:
        """Return the input `name`, which a batch may omit, and the index of the token of each of its rows."""
        max_rows = self._limits.num_tokens
        buffers = Count(max_rows), np.zeros(max_rows, np.int32), allocate_padded_rows(max_rows, size)
        count, row_indices, values = self._sparse_inputs.setdefault(name, buffers)
        return replace(Tensor.from_array(self.commands, values), count=count), row_indices

    def allocate_state(self, length: int, size: int) -> ConvolutionState:
        """Allocate `length` rows of `size` values for each sequence slot."""
        data = allocate_padded_rows(self._limits.num_sequences * length, size)
        return ConvolutionState(data, length, self._sequence_slots, self._query_start_loc)

    def plan_attention(
        self, rope: Rope | None, cache_group: int, num_heads: int, num_kv_heads: int, value_dim: int
    ) -> AttentionPlan:
        """Return a layer's plan. Layers with the same counts of heads share their work items."""
        if (num_heads, num_kv_heads) not in self._plans:
            self._plans[num_heads, num_kv_heads] = self._record_plan(num_heads, num_kv_heads, value_dim)
        plan = self._plans[num_heads, num_kv_heads]
        sequences = plan.sequences._replace(block_tables=Rows.from_array(self._block_tables[cache_group]))
        if rope:
            if rope not in self._rotations:
                self._rotations[rope] = allocate_padded_rows(self._limits.num_tokens, 2 * len(rope.frequencies))
            sequences = sequences._replace(
                rotations=Rows.from_array(self._rotations[rope]), is_interleaved=rope.interleaved
            )
        return replace(plan, sequences=sequences)

    def _record_plan(self, num_heads: int, num_kv_heads: int, value_dim: int) -> AttentionPlan:
        group_size = num_heads // num_kv_heads
        min_items = ceil_div(self._num_threads, num_kv_heads)
        max_chunks = ceil_div(self._limits.context_length, CHUNK_TOKENS)
        split_capacity = min(_MAX_SPLIT_VALUES // (num_heads * value_dim), min_items * ITEM_QUERIES * max_chunks)
        max_items = (self._limits.num_tokens + split_capacity) * group_size
        items = np.zeros((max_items, ITEM_WORDS), np.int32)
        counts = np.zeros(NUM_COUNTS, np.int64)
        batch = self._query_start_loc, self.positions, self.sequence_count.cell
        self.commands.add_kernel(plan_items, ONE_TASK, *batch, group_size, min_items, split_capacity, items, counts)
        item_count, items_to_write, split_tokens = (Count(max_items, cell) for cell in counts.reshape(-1, 1))
        tables = Rows.from_array(self._block_tables[0])
        sequences = Sequences(
            self.positions, self.positions, tables, Rows.from_array(allocate_padded_rows(0, 0)), 0, items, group_size
        )
        return AttentionPlan(sequences, [(0, item_count)], items_to_write, split_tokens, split_capacity)

    def load_batch(self, batch: Batch) -> None:
        """Copy `batch` to the fixed addresses. Kernels check nothing, so an index out of range is refused here."""
        num_tokens = len(batch.input_ids)
        num_logit_rows = len(batch.logits_indices)
        num_groups, num_sequences, num_blocks = batch.block_tables.shape
        self._input_ids[:num_tokens] = batch.input_ids
        self.positions[:num_tokens] = batch.positions
        self.logits_indices[:num_logit_rows] = batch.logits_indices
        self._query_start_loc[: num_sequences + 1] = batch.query_start_loc
        self._sequence_slots[:num_sequences] = batch.sequence_slots
        self._block_tables[:, :num_sequences, :num_blocks] = batch.block_tables

        starts = batch.query_start_loc.tolist()
        positions = self.positions[:num_tokens].tolist()
        is_valid = (
            (self._vocab_size is None or are_all_below(self._input_ids[:num_tokens], self._vocab_size))
            and are_all_below(self._block_tables[:, :num_sequences, :num_blocks], self._limits.num_blocks)
            and are_all_below(self.logits_indices[:num_logit_rows], num_tokens)
            and are_all_below(self._sequence_slots[:num_sequences], self._limits.num_sequences)
            and (starts[0], starts[-1], len(starts)) == (0, num_tokens, num_sequences + 1)
            and num_groups == len(self._block_tables)
            and all(_are_consecutive(positions[i:j], num_blocks * BLOCK_TOKENS) for i, j in pairwise(starts))
        )
        if not is_valid:
            raise ValueError("The batch has a token, position, block, slot or row that is out of range.")
        self._load_inputs(batch)
        self.token_count.cell[0] = num_tokens
        self.logit_count.cell[0] = num_logit_rows
        self.sequence_count.cell[0] = num_sequences
        for rope, rotations in self._rotations.items():
            axis_positions = None if rope.axes is None else batch.rope_positions
            rotations[:num_tokens] = rope.compute_rotation(
                batch.positions if axis_positions is None else axis_positions
            )

    def _load_inputs(self, batch: Batch) -> None:
        num_tokens = len(batch.input_ids)
        for name, values in self._inputs.items():
            values[:num_tokens] = batch.inputs[name].values
        for name, (count, row_indices, values) in self._sparse_inputs.items():
            rows = batch.inputs.get(name)
            count.cell[0] = num_rows = len(rows.row_indices) if rows else 0
            if rows:
                row_indices[:num_rows] = rows.row_indices
                values[:num_rows] = rows.values
                if not are_all_below(row_indices[:num_rows], num_tokens):
                    raise ValueError(f"The batch's input {name!r} has a row index that is out of range.")


def are_all_below(values: Array, limit: int) -> bool:
    """Return whether all of the int32 `values` are in `range(limit)`."""
    return bool(np.maximum.reduce(values.view(np.uint32), None, initial=0) < limit)


def _are_consecutive(positions: list[int], limit: int) -> bool:
    if not positions or positions[0] < 0:
        return False
    return positions == list(range(positions[0], min(positions[-1] + 1, limit)))
