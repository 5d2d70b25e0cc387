"""Images in prompts: running the vision encoder in time slices, caching its outputs, and adding them to batches."""

from __future__ import annotations

import logging
import time
from collections import OrderedDict
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from lowbit.core.arrays import Array
from lowbit.core.batch import IMAGE_EMBEDDINGS, Batch, InputRows
from lowbit.core.errors import LowbitError
from lowbit.core.multimodal import MultimodalItem
from lowbit.engine.messages import EngineRequest, PlaceholderRange

logger = logging.getLogger("lowbit")

type EncodeItem = Callable[[MultimodalItem], Generator[None, None, Array]]
"""Returns an item's embeddings, and yields often in between."""

CACHE_BYTES = 256 << 20


class MultimodalState:
    """One sequence's images. It holds the embeddings that its next chunk needs, so that none is evicted meanwhile."""

    def __init__(self, request: EngineRequest, cache: EncoderCache) -> None:
        self.request, self._cache = request, cache
        self._placeholders = [  # The cache is keyed by `MultimodalItem.key`.
            PlaceholderRange(start, stop, replace(mm_item, key=mm_item.key + request.cache_salt))
            for start, stop, mm_item in request.mm_items
        ]
        self.missing: list[MultimodalItem] = []
        self._embeddings: dict[bytes, Array] = {}
        positions = request.rope_positions
        self._rope_shift = 0 if positions is None else int(positions.max()) + 1 - positions.shape[1]

    def acquire_embeddings(self, start: int, stop: int) -> bool:
        """Hold the embeddings for these positions, and return whether all are ready. The others become `missing`."""
        mm_items = {mm_item.key: mm_item for _, _, mm_item in self._find_placeholders(start, stop)}
        previous, self._embeddings, self.missing = self._embeddings, {}, []
        for key, mm_item in mm_items.items():
            embeddings = previous[key] if key in previous else self._cache.find_embeddings(key)
            if embeddings is None:
                self.missing.append(mm_item)
            else:
                self._embeddings[key] = embeddings
        return not self.missing

    def add_embeddings(self, key: bytes, embeddings: Array) -> None:
        self._embeddings[key] = embeddings
        self.missing = [mm_item for mm_item in self.missing if mm_item.key != key]

    def has_item(self, key: bytes) -> bool:
        return any(mm_item.key == key for _, _, mm_item in self._placeholders)

    def is_missing(self, key: bytes) -> bool:
        return any(mm_item.key == key for mm_item in self.missing)

    def iter_embeddings(self, start: int, stop: int) -> Iterator[tuple[Array, Array]]:
        """Yield each item's positions within these, and their embeddings."""
        for item_start, item_stop, mm_item in self._find_placeholders(start, stop):
            low, high = max(item_start, start), min(item_stop, stop)
            embeddings = self._embeddings[mm_item.key][low - item_start : high - item_start]
            yield np.arange(low, high, dtype=np.int32), embeddings

    def apply_rope_positions(self, start: int, positions: Array) -> None:
        """Replace `positions` [3, T], the indices of the tokens from `start` on, by their M-RoPE positions."""
        if self.request.rope_positions is not None:
            prompt_positions = self.request.rope_positions[:, start : start + positions.shape[1]]
            positions += self._rope_shift
            positions[:, : prompt_positions.shape[1]] = prompt_positions

    def _find_placeholders(self, start: int, stop: int) -> list[PlaceholderRange]:
        return [
            placeholder for placeholder in self._placeholders if placeholder.start < stop and start < placeholder.stop
        ]


def add_multimodal_inputs(batch: Batch, mm_states: Sequence[MultimodalState | None]) -> Batch:
    """Return `batch` with image embeddings and M-RoPE positions. `mm_states` has an entry for each sequence."""
    if not any(mm_states):
        return batch
    rope_positions = np.tile(batch.positions, (3, 1))
    has_rope_positions = False
    row_indices, values = [], []
    for mm_state, (first_row, end_row) in zip(mm_states, pairwise(batch.query_start_loc.tolist()), strict=True):
        if mm_state is None:
            continue
        start = int(batch.positions[first_row])
        mm_state.apply_rope_positions(start, rope_positions[:, first_row:end_row])
        has_rope_positions |= mm_state.request.rope_positions is not None
        for positions, embeddings in mm_state.iter_embeddings(start, start + end_row - first_row):
            row_indices.append(positions + (first_row - start))
            values.append(embeddings)
    inputs = {IMAGE_EMBEDDINGS: InputRows(np.concatenate(row_indices), np.concatenate(values))} if values else {}
    return replace(batch, rope_positions=rope_positions if has_rope_positions else None, inputs=inputs)


class _Job(NamedTuple):
    mm_item: MultimodalItem
    generator: Generator[None, None, Array]


class EncoderCache:
    """Encodes one item at a time, and keeps the most recently used embeddings."""

    def __init__(self, encode_item: EncodeItem, capacity_bytes: int = CACHE_BYTES) -> None:
        self._encode_item: EncodeItem | None = encode_item
        self._free_bytes = capacity_bytes
        self._embeddings: OrderedDict[bytes, Array] = OrderedDict()
        self._client_ids: list[str] = []  # in round-robin order
        self._job: _Job | None = None

    def close(self) -> None:
        """Release the references to the encoder's memory and to the embeddings."""
        self._encode_item = self._job = None
        self._embeddings.clear()

    def find_embeddings(self, key: bytes) -> Array | None:
        if key in self._embeddings:
            self._embeddings.move_to_end(key)
        return self._embeddings.get(key)

    def cancel_unless_needed(self, mm_states: Sequence[MultimodalState]) -> None:
        if self._job and not any(mm_state.has_item(self._job.mm_item.key) for mm_state in mm_states):
            self._job.generator.close()
            self._job = None

    def encode_missing(self, mm_states: Sequence[MultimodalState], seconds: float) -> dict[str, str]:
        """Encode the `missing` items for about `seconds`. Return an error message for each request id that failed."""
        deadline = time.perf_counter() + seconds
        self.cancel_unless_needed(mm_states)
        while any(mm_state.missing for mm_state in mm_states):
            mm_item = self._job.mm_item if self._job else self._select_item(mm_states)
            consumers = [mm_state for mm_state in mm_states if mm_state.is_missing(mm_item.key)]
            try:
                embeddings = self._resume_job(mm_item, deadline)
            except Exception as error:
                self._job = None
                return dict.fromkeys((mm_state.request.request_id for mm_state in consumers), _describe_error(error))
            if embeddings is None:
                break
            self._store_embeddings(mm_item.key, embeddings)
            for mm_state in consumers:
                mm_state.add_embeddings(mm_item.key, embeddings)
            if time.perf_counter() >= deadline:
                break
        return {}

    def _select_item(self, mm_states: Sequence[MultimodalState]) -> MultimodalItem:
        """Select in round robin between clients. A new client goes ahead of the one that was served last."""
        mm_items: dict[str, MultimodalItem] = {}
        for mm_state in mm_states:
            if mm_state.missing:
                mm_items.setdefault(mm_state.request.client_id, mm_state.missing[0])
        new_ids = [client_id for client_id in mm_items if client_id not in self._client_ids]
        order = [*self._client_ids[:-1], *new_ids, *self._client_ids[-1:]]
        selected_id, *other_ids = (client_id for client_id in order if client_id in mm_items)
        self._client_ids = [*other_ids, selected_id]
        return mm_items[selected_id]

    def _resume_job(self, mm_item: MultimodalItem, deadline: float) -> Array | None:
        """Return the embeddings of `mm_item`, or None if they are not complete at `deadline`."""
        assert self._encode_item is not None
        self._job = self._job or _Job(mm_item, self._encode_item(mm_item))
        try:
            next(self._job.generator)
            while time.perf_counter() < deadline:
                next(self._job.generator)
        except StopIteration as end:
            self._job = None
            embeddings = np.array(end.value, np.float32)  # a copy, so that it keeps no larger buffer alive
            if not np.isfinite(embeddings).all():
                raise LowbitError("The vision encoder's outputs are not finite. Check the image.") from None
            return embeddings
        return None

    def _store_embeddings(self, key: bytes, embeddings: Array) -> None:
        if key not in self._embeddings:
            self._embeddings[key] = embeddings
            self._free_bytes -= embeddings.nbytes
        while self._free_bytes < 0:
            _, evicted = self._embeddings.popitem(last=False)
            self._free_bytes += evicted.nbytes


def _describe_error(error: Exception) -> str:
    if isinstance(error, LowbitError):
        return str(error)
    logger.error("The vision encoder failed.", exc_info=error)
    return f"An image could not be encoded ({type(error).__name__}). Try a smaller one; the log has the cause."
