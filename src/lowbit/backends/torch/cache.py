"""What layers keep between steps: paged keys and values, and recurrent state."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from math import prod
from typing import NamedTuple

import numpy as np
import torch

from lowbit.backends.torch.functions import apply_convolution
from lowbit.backends.torch.linear import to_device
from lowbit.backends.torch.step import DecoderStep
from lowbit.core.batch import BLOCK_TOKENS, BatchLimits
from lowbit.core.errors import LowbitError
from lowbit.graph.specs import PagedCacheSpec, StateCacheSpec


class PagedCache:
    """One layer's entries: for each token and KV head, its key and then its value.

    A subclass may choose another layout. The reference attention reads any through `read_entries`.
    """

    def __init__(self, spec: PagedCacheSpec, dtype: torch.dtype, device: torch.device) -> None:
        self.spec = spec
        self.storage = torch.empty(0, dtype=dtype, device=device)
        self._entry_shape = spec.num_kv_heads, spec.key_size + spec.value_size
        self.block_bytes = BLOCK_TOKENS * prod(self._entry_shape) * dtype.itemsize

    def create_storage(self, num_blocks: int) -> torch.Tensor:
        # Only slots that a sequence has written are read, so the others need no initial value.
        return self.storage.new_empty(num_blocks * BLOCK_TOKENS, *self._entry_shape)

    def write_entries(self, step: DecoderStep, keys: torch.Tensor, values: torch.Tensor) -> None:
        """Store the step's `keys` and `values`, both [T, KV heads, size]."""
        entries = torch.cat([keys, values], dim=-1).to(self.storage.dtype)
        # A weight of 0 does not cancel a NaN in a value, so it would spread to earlier tokens, whose blocks other
        # sequences may share. A NaN in the key reaches only the queries that attend to it.
        is_corrupt = ~entries.isfinite().all(dim=-1)
        entries.masked_fill_(is_corrupt[..., None], 0)
        entries[..., 0].masked_fill_(is_corrupt, torch.nan)
        self.storage.index_copy_(0, step.slot_mapping[self.spec.group], entries)

    def read_entries(self, slots: torch.Tensor) -> torch.Tensor:
        """Return float32 [len(slots), KV heads, key_size + value_size]."""
        return self.storage.index_select(0, slots).float()


class _ConvolutionIndices(NamedTuple):
    """Rows of a matrix in which each sequence has its history, and then its new tokens."""

    history_rows: torch.Tensor
    token_rows: torch.Tensor
    final_rows: torch.Tensor
    """Each sequence's last rows, which are its next history."""
    sequence_slots: torch.Tensor
    is_new: torch.Tensor
    """[S, 1, 1]: whether the sequence is at position 0."""


def _compute_convolution_indices(step: DecoderStep, history_length: int) -> _ConvolutionIndices:
    batch = step.batch
    starts, stops = batch.query_start_loc[:-1, None], batch.query_start_loc[1:, None]
    offsets = np.arange(len(starts) * history_length).reshape(len(starts), history_length)
    arrays = (
        (starts + offsets).flatten(),
        np.arange(len(batch.positions)) + (step.sequence_indices + 1) * history_length,
        stops + offsets,
        batch.sequence_slots.astype(np.int64),
        batch.positions[starts, None] == 0,
    )
    return _ConvolutionIndices(*(to_device(array, step.device) for array in arrays))


class StateCache:
    """One layer's recurrent state, for each sequence slot."""

    def __init__(self, spec: StateCacheSpec, device: torch.device) -> None:
        self.spec = spec
        self.storage = torch.empty(0, dtype=torch.float32, device=device)
        self.slot_bytes = prod(spec.shape) * self.storage.itemsize

    def convolve_rows(
        self, step: DecoderStep, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        """Return the causal convolution of `x`. The state is each sequence's last `taps - 1` rows of `x`."""
        history_length, size = self.spec.shape
        indices = step.memoize(_compute_convolution_indices, history_length)
        history = self.storage[indices.sequence_slots].masked_fill_(indices.is_new, 0)
        padded = x.new_empty(len(x) + len(indices.history_rows), size)
        padded.index_copy_(0, indices.history_rows, history.flatten(0, 1))
        padded.index_copy_(0, indices.token_rows, x)
        self.storage.index_copy_(0, indices.sequence_slots, padded[indices.final_rows])
        return apply_convolution(padded, weight, bias).index_select(0, indices.token_rows - history_length)


class CachePool:
    """All caches of a graph. A block belongs to one cache group at a time, so layers of different groups overlap."""

    def __init__(self) -> None:
        self._paged: dict[Hashable, list[PagedCache]] = defaultdict(list)
        """Each list shares one tensor: it has caches of one layout, and at most one from each group."""
        self._layer_counts: Counter[Hashable] = Counter()
        self._states: list[StateCache] = []

    @property
    def block_bytes(self) -> int:
        return sum(caches[0].block_bytes for caches in self._paged.values())

    @property
    def state_bytes(self) -> int:
        return sum(cache.slot_bytes for cache in self._states)

    def add_paged_cache[C: PagedCache](self, cache: C) -> C:
        spec = cache.spec
        layout: tuple[object, ...] = type(cache), cache.storage.dtype, spec.num_kv_heads, spec.key_size, spec.value_size
        self._layer_counts[layout, spec.group] += 1
        self._paged[layout, self._layer_counts[layout, spec.group]].append(cache)
        return cache

    def add_state_cache[C: StateCache](self, cache: C) -> C:
        self._states.append(cache)
        return cache

    def allocate_storage(self, limits: BatchLimits) -> None:
        """Replace each cache's storage by one of the size that `limits` gives."""
        try:
            for caches in self._paged.values():
                storage = caches[0].create_storage(limits.num_blocks)
                for cache in caches:
                    cache.storage = storage
            for state in self._states:
                state.storage = state.storage.new_zeros(limits.num_sequences, *state.spec.shape)
        except RuntimeError as error:
            num_bytes = limits.num_blocks * self.block_bytes + limits.num_sequences * self.state_bytes
            raise LowbitError(
                f"Cannot reserve {num_bytes / 1e9:.1f} GB for the cache. Free some memory, or lower max_model_len."
            ) from error
