"""The inputs of one run of a graph. Each is copied to the device on first use, and then shared by all layers."""

from collections.abc import Callable, Hashable
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from lowbit.backends.torch.linear import to_device
from lowbit.core.arrays import Array
from lowbit.core.batch import BLOCK_TOKENS, Batch, EncoderBatch
from lowbit.graph.specs import Rope


class SequenceSpan(NamedTuple):
    """One sequence of a step."""

    sequence_index: int
    rows: slice
    length: int
    """Its count of tokens, the new ones included."""


class Step:
    """What the steps of decoders and encoders have in common."""

    def __init__(self, input_ids: Array | None, device: torch.device) -> None:
        self.device = device
        self._input_ids = input_ids
        self._memoized: dict[tuple[Hashable, ...], Any] = {}

    @cached_property
    def input_ids(self) -> torch.Tensor:
        assert self._input_ids is not None
        return to_device(self._input_ids, self.device)

    def memoize[T](self, compute: Callable[..., T], *arguments: Hashable) -> T:
        """Return `compute(self, *arguments)`, which is called once in this step."""
        key = (compute, *arguments)
        if key not in self._memoized:
            self._memoized[key] = compute(self, *arguments)
        result: T = self._memoized[key]
        return result


class DecoderStep(Step):
    def __init__(self, batch: Batch, device: torch.device) -> None:
        super().__init__(batch.input_ids, device)
        self.batch = batch

    @cached_property
    def spans(self) -> list[SequenceSpan]:
        starts = self.batch.query_start_loc
        lengths = (self.batch.positions[starts[1:] - 1] + 1).tolist()
        return [
            SequenceSpan(index, slice(start, stop), lengths[index])
            for index, (start, stop) in enumerate(pairwise(starts.tolist()))
        ]

    @cached_property
    def sequence_indices(self) -> Array:
        """The index of each row's sequence, [T]."""
        row_counts = np.diff(self.batch.query_start_loc)
        return np.repeat(np.arange(len(row_counts)), row_counts)

    @cached_property
    def logits_indices(self) -> torch.Tensor:
        return to_device(self.batch.logits_indices, self.device)

    @cached_property
    def block_tables(self) -> torch.Tensor:
        return to_device(self.batch.block_tables, self.device)

    @cached_property
    def slot_mapping(self) -> torch.Tensor:
        """The cache slot of each new token in each cache group, int64 [G, T]."""
        block_indices, offsets = np.divmod(self.batch.positions, BLOCK_TOKENS)
        blocks = self.batch.block_tables[:, self.sequence_indices, block_indices]
        return to_device(blocks.astype(np.int64) * BLOCK_TOKENS + offsets, self.device)

    def upload_input(self, name: str) -> torch.Tensor:
        return to_device(self.batch.inputs[name].values, self.device)

    def get_rotation(self, rope: Rope) -> torch.Tensor:
        """Return the cosines and sines of the rows' positions, [T, d]."""
        return self.memoize(DecoderStep._compute_rotation, rope)

    def get_visible_slots(self, span: SequenceSpan, group: int, sliding_window: int | None) -> torch.Tensor:
        """Return the cache slots of the tokens that any new token of `span` attends to. None is in a freed block."""
        return self.memoize(DecoderStep._compute_visible_slots, span.sequence_index, group, sliding_window)

    def _compute_rotation(self, rope: Rope) -> torch.Tensor:
        positions = self.batch.positions
        if rope.axes is not None and self.batch.rope_positions is not None:
            positions = self.batch.rope_positions
        return to_device(rope.compute_rotation(positions), self.device)

    def _compute_visible_slots(self, sequence_index: int, group: int, sliding_window: int | None) -> torch.Tensor:
        _, rows, length = self.spans[sequence_index]
        first_new_position = length - (rows.stop - rows.start)
        start = 0 if sliding_window is None else max(first_new_position - sliding_window + 1, 0)
        positions = torch.arange(start, length, device=self.device)
        blocks = self.block_tables[group, sequence_index].index_select(0, positions // BLOCK_TOKENS)
        return blocks.long() * BLOCK_TOKENS + positions % BLOCK_TOKENS


class EncoderStep(Step):
    def __init__(self, batch: EncoderBatch, device: torch.device) -> None:
        super().__init__(batch.input_ids, device)
        self.batch = batch

    def upload_input(self, name: str) -> torch.Tensor:
        return to_device(self.batch.inputs[name], self.device)

    def get_rotation(self, segments: str) -> torch.Tensor | None:
        """Return the cosines and sines of the segments called `segments`, or None if they have no rope."""
        return self.memoize(EncoderStep._upload_rotation, segments)

    def _upload_rotation(self, segments: str) -> torch.Tensor | None:
        rotation = self.batch.segments[segments].rotation
        return None if rotation is None else to_device(rotation, self.device)
