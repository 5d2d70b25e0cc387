"""A `Batch` on the device, sent in one copy that the host does not wait for."""

from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple, override

import numpy as np
import torch
from triton import next_power_of_2

from lowbit.backends.cuda.attention_plan import ITEM_SIZE, AttentionTiling, Runs
from lowbit.backends.cuda.kernels import rope as kernels
from lowbit.backends.cuda.target import Target
from lowbit.backends.torch.step import DecoderStep
from lowbit.core.arrays import Array, ceil_div, round_up
from lowbit.core.batch import BLOCK_TOKENS, Batch
from lowbit.graph.specs import Rope

_ALIGNMENT = 4  # Triton compiles a kernel anew for a pointer that is not a multiple of 16 bytes
_ROTATION_ROWS = 4
_NUM_AXES = 3


class StepShape(NamedTuple):
    """Upper bounds of a step. They alone decide its launches, so one graph serves every batch within them."""

    num_tokens: int
    num_sequences: int
    num_logit_rows: int
    has_prompts: bool
    """Whether a sequence may have more than one token."""

    @classmethod
    def from_batch(cls, batch: Batch) -> "StepShape":
        num_tokens, num_sequences = len(batch.input_ids), len(batch.sequence_slots)
        return cls(num_tokens, num_sequences, len(batch.logits_indices), num_tokens > num_sequences)


class TilingPair(NamedTuple):
    """A layer's tiles for sequences of one new token, and for longer ones."""

    decode: AttentionTiling
    prompt: AttentionTiling


class WorkLists(NamedTuple):
    """The result of `AttentionTiling.plan` on the device, with capacity for the largest step of its shape."""

    items: torch.Tensor
    merges: torch.Tensor


@dataclass
class StepInputs:
    """What the layers of a graph need in each step. It grows as they are compiled."""

    target: Target
    sampled_tokens: torch.Tensor
    """The previous step's choices, which negative input ids refer to."""
    num_cache_groups: int = 1
    ropes: dict[Rope, tuple[torch.Tensor, torch.Tensor | None]] = field(default_factory=dict)
    """With the frequencies and axes of each."""
    tilings: list[TilingPair] = field(default_factory=list)

    @property
    def num_axes(self) -> int:
        return _NUM_AXES if any(rope.axes is not None for rope in self.ropes) else 0

    def add_attention(self, tilings: TilingPair, rope: Rope | None) -> None:
        if tilings not in self.tilings:
            self.tilings.append(tilings)
        if rope is not None and rope not in self.ropes:
            axes = None if rope.axes is None else self.target.send(rope.axes.astype(np.int32))
            self.ropes[rope] = self.target.send(rope.frequencies.astype(np.float32)), axes

    def get_section_sizes(self, shape: StepShape) -> list[int]:
        """Return the size of each array before the block tables, in the order of `KernelStep`."""
        num_tokens, num_sequences = shape.num_tokens, shape.num_sequences
        sizes = [shape.num_logit_rows, num_tokens, num_tokens, self.num_axes * num_tokens, num_sequences + 1]
        sizes += [num_sequences, *[num_tokens] * self.num_cache_groups]
        for decode, prompt in self.tilings:
            decode_items = num_sequences * ceil_div(decode.group, decode.block_m) + decode.parallel_items
            sizes += [ITEM_SIZE * (decode_items + 1), ITEM_SIZE * (decode.parallel_items + 1)]
            if shape.has_prompts:
                prompt_items = prompt.get_max_items(num_tokens, min(num_sequences, num_tokens // 2))
                sizes += [ITEM_SIZE * (prompt_items + 1), ITEM_SIZE * (prompt.parallel_items + 1)]
        return sizes

    def allocate_buffer(self, shape: StepShape, table_size: int) -> torch.Tensor:
        size = sum(round_up(size, _ALIGNMENT) for size in self.get_section_sizes(shape))
        return self.target.empty(size + table_size, dtype=torch.int32)


class KernelStep(DecoderStep):
    """Views of an int32 `buffer`, which `fill` writes. Only a step that runs eagerly may read its `batch`."""

    def __init__(self, inputs: StepInputs, shape: StepShape, buffer: torch.Tensor, batch: Batch) -> None:
        super().__init__(batch, inputs.target.device)
        self.target, self.shape, self.num_cache_groups = inputs.target, shape, inputs.num_cache_groups
        self._inputs, self._buffer = inputs, buffer
        sizes = inputs.get_section_sizes(shape)
        self._offsets = [0, *accumulate(round_up(size, _ALIGNMENT) for size in sizes)]
        views = (buffer[offset : offset + size] for offset, size in zip(self._offsets, sizes, strict=False))
        self.logits_indices, self.input_ids, self.positions = next(views), next(views), next(views)
        self._axis_positions, self.query_start_loc, self.sequence_slots = next(views), next(views), next(views)
        self.cache_slots = [next(views) for _ in range(inputs.num_cache_groups)]
        self.work = {
            pair: {tiling: WorkLists(next(views), next(views)) for tiling in pair[: 1 + shape.has_prompts]}
            for pair in inputs.tilings
        }
        self.interleaved_tables = buffer[self._offsets[-1] :]
        """[sequences, blocks, cache groups]"""

    def fill(self, batch: Batch) -> None:
        """Send `batch` to the device. Rows beyond its own are padding, and write no cache."""
        size, positions, starts = self.shape.num_tokens, batch.positions, batch.query_start_loc
        row_counts, context_lengths = np.diff(starts), positions[starts[1:] - 1] + 1
        tables = batch.block_tables[..., : ceil_div(int(context_lengths.max()), BLOCK_TOKENS)]
        sequences = np.arange(len(row_counts))
        blocks = tables[:, np.repeat(sequences, row_counts), positions // BLOCK_TOKENS]
        slots = np.full((len(tables), size), -1, np.int32)
        slots[:, : len(positions)] = blocks * BLOCK_TOKENS + positions % BLOCK_TOKENS
        axis_positions = np.zeros((self._inputs.num_axes, size), np.int32)
        if len(axis_positions):
            axis_positions[:, : len(positions)] = positions if batch.rope_positions is None else batch.rope_positions
        arrays: list[Array] = [batch.logits_indices, batch.input_ids, positions, axis_positions, starts]
        arrays += [batch.sequence_slots, *slots]
        runs = Runs(starts[:-1], row_counts, context_lengths, sequences * tables.shape[2])
        for decode, prompt in self._inputs.tilings:
            if self.shape.has_prompts:
                arrays += [*decode.plan(runs.select(row_counts == 1)), *prompt.plan(runs.select(row_counts > 1))]
            else:
                arrays += decode.plan(runs)
        host = np.zeros(self._offsets[-1] + tables.size, np.int32)
        for offset, array in zip(self._offsets, [*arrays, tables.transpose(1, 2, 0)], strict=True):
            host[offset : offset + array.size] = array.ravel()
        self._buffer[: len(host)].copy_(self.target.stage(host), non_blocking=True)

    def release_results(self) -> None:
        """Free what the layers shared, which a captured step would otherwise hold for good."""
        self._memoized.clear()

    @override
    def get_rotation(self, rope: Rope) -> torch.Tensor:
        if rope not in self._inputs.ropes:  # of an operation that runs on the reference
            return super().get_rotation(rope)
        return self.memoize(KernelStep._launch_rotation, rope)

    def _launch_rotation(self, rope: Rope) -> torch.Tensor:
        frequencies, axes = self._inputs.ropes[rope]
        row_count = self.shape.num_tokens
        rotation = self.target.empty(row_count, 2 * len(frequencies), dtype=torch.float32)
        self.target.launch(
            kernels.compute_rotations, (ceil_div(row_count, _ROTATION_ROWS),),
            self.positions if axes is None else self._axis_positions, axes, frequencies, rotation, row_count,
            float(rope.amplitude), HALF=len(frequencies), BLOCK_ROWS=_ROTATION_ROWS,
            BLOCK=next_power_of_2(len(frequencies)), num_warps=8,
        )  # fmt: skip
        return rotation
