"""The division of a step into micro-batches, which keep all pipeline stages busy."""

from dataclasses import replace

import numpy as np

from lowbit.core.arrays import Array
from lowbit.core.batch import Batch, InputRows
from lowbit.graph.partition import partition_range

_MIN_TOKENS = 64  # amortizes reading a stage's weights once more
_MAX_PER_STAGE = 4


def split_batch(batch: Batch, num_stages: int) -> list[Batch]:
    """Return consecutive ranges of the batch's rows as batches. A prompt may be divided at any token."""
    num_rows = len(batch.input_ids)
    num_batches = max(num_stages, min(num_rows // _MIN_TOKENS, _MAX_PER_STAGE * num_stages))
    return [_slice_batch(batch, rows.start, rows.stop) for rows in partition_range(num_rows, num_batches) if rows]


def _slice_batch(batch: Batch, start: int, stop: int) -> Batch:
    def find_indices(row_indices: Array) -> slice:
        return slice(*np.searchsorted(row_indices, [start, stop]))

    first, last = np.searchsorted(batch.query_start_loc, [start, stop - 1], "right") - 1
    inputs = {}
    for name, (row_indices, values) in batch.inputs.items():
        selected = find_indices(row_indices)
        if selected.start < selected.stop:
            inputs[name] = InputRows(row_indices[selected] - start, values[selected])
    return replace(
        batch,
        input_ids=batch.input_ids[start:stop],
        positions=batch.positions[start:stop],
        query_start_loc=batch.query_start_loc[first : last + 2].clip(start, stop) - start,
        sequence_slots=batch.sequence_slots[first : last + 1],
        block_tables=np.ascontiguousarray(batch.block_tables[:, first : last + 1]),
        logits_indices=batch.logits_indices[find_indices(batch.logits_indices)] - start,
        rope_positions=None if batch.rope_positions is None else batch.rope_positions[:, start:stop].copy(),
        inputs=inputs,
    )
