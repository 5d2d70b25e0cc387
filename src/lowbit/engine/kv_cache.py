"""Sequence slots and block tables: allocation, sliding windows and prefix caching, in integers."""

import sys
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

import numpy as np

from lowbit.core.arrays import Array, ceil_div
from lowbit.core.batch import BLOCK_TOKENS, BatchLimits
from lowbit.engine.block_pool import BlockPool
from lowbit.engine.sequence import Sequence

MAX_WINDOW_CHUNK_TOKENS = 2048
"""A sliding-window group holds blocks for a chunk of this size, even if steps may be larger."""


class _Group(NamedTuple):
    num_window_blocks: int
    """How many full blocks before the current one a token can attend to."""
    max_blocks: int
    """Of one sequence: its window and one chunk."""

    def get_window_start(self, block_index: int) -> int:
        """Return the index of the first block that a token in block `block_index` can attend to."""
        return max(block_index - self.num_window_blocks, 0)

    def get_span(self, start: int, num_tokens: int) -> range:
        """Return the block indices from `start` on that a sequence of `num_tokens` holds."""
        return range(start, min(ceil_div(num_tokens, BLOCK_TOKENS), start + self.max_blocks))


def _make_group(window: int | None, step_tokens: int) -> _Group:
    if window is None:
        return _Group(sys.maxsize, sys.maxsize)
    num_window_blocks = ceil_div(window - 1, BLOCK_TOKENS)
    chunk_tokens = min(step_tokens, MAX_WINDOW_CHUNK_TOKENS)
    num_chunk_blocks = ceil_div(BLOCK_TOKENS - 1 + chunk_tokens, BLOCK_TOKENS)  # it may start at a block's last token
    return _Group(num_window_blocks, num_window_blocks + num_chunk_blocks)


def count_sequence_blocks(cache_windows: Iterable[int | None], context_length: int, step_tokens: int) -> int:
    """Return the maximum number of blocks that one sequence can hold."""
    return sum(len(_make_group(window, step_tokens).get_span(0, context_length)) for window in cache_windows)


class KVCacheManager:
    """One block pool, and a block table for each cache group and sequence slot.

    In each group a sequence holds one span of consecutive block indices. With full attention it covers all tokens.
    With a sliding window it covers the window and the next chunk, and it advances as tokens are committed.
    """

    def __init__(
        self, limits: BatchLimits, cache_windows: Iterable[int | None] = (None,), *, shares_blocks: bool = True
    ) -> None:
        """Without `shares_blocks`, every sequence computes all its tokens, as recurrent layers require."""
        self.pool = BlockPool(limits.num_blocks)
        self.shares_blocks = shares_blocks
        self._groups = [_make_group(window, limits.num_tokens) for window in cache_windows]
        assert self.count_blocks(limits.context_length) <= limits.num_blocks, "one sequence of any length must fit"
        table_size = ceil_div(limits.context_length, BLOCK_TOKENS)
        # The block index is the outer axis, so that short sequences touch little memory and are quick to gather.
        self._storage = np.zeros((table_size, len(self._groups), limits.num_sequences), np.int32)
        self._tables = self._storage.transpose(1, 2, 0)  # [group, slot, block index]
        self._spans: dict[int, list[range]] = {}  # by slot, for each group
        self._free_slots = list(reversed(range(limits.num_sequences)))

    def count_blocks(self, num_tokens: int) -> int:
        """Return the maximum number of blocks that a sequence of `num_tokens` holds."""
        return sum(len(group.get_span(0, num_tokens)) for group in self._groups)

    def get_block_tables(self, slots: Array, num_tokens: int) -> Array:
        """Return a copy of the tables of `slots` for the positions below `num_tokens`, as `Batch.block_tables`."""
        entries: Array = self._storage[: ceil_div(num_tokens, BLOCK_TOKENS)].take(slots, 2)
        return np.ascontiguousarray(entries.transpose(1, 2, 0))

    def add_sequence(self, sequence: Sequence) -> bool:
        """Assign a slot and blocks, and skip the longest cached prefix. Return false if either is lacking."""
        if not self._free_slots:
            return False
        prefix_end = self._find_prefix_end(sequence, 0, sequence.logits_start // BLOCK_TOKENS)
        length = len(sequence.token_ids)
        spans = [group.get_span(group.get_window_start(prefix_end), length) for group in self._groups]
        cached = [self._find_blocks(sequence, group, range(span.start, prefix_end)) for group, span in enumerate(spans)]
        shared = [block for blocks in cached for block in blocks]
        new_blocks = self.pool.acquire_blocks(shared, sum(map(len, spans)) - len(shared))
        if new_blocks is None:
            return False
        sequence.slot = self._free_slots.pop()
        unassigned = iter(new_blocks)
        for table, span, blocks in zip(self._tables[:, sequence.slot], spans, cached, strict=True):
            table[span.start : span.stop] = [*blocks, *islice(unassigned, span.stop - prefix_end)]
        self._set_spans(sequence, spans)
        sequence.num_computed_tokens = sequence.num_scheduled_tokens = prefix_end * BLOCK_TOKENS
        return True

    def allocate_blocks(self, sequence: Sequence, num_tokens: int) -> bool:
        """Raise `sequence.capacity` to `num_tokens`, or as far as its windows allow.

        If too few blocks are free, change nothing and return false.
        """
        old_spans = self._spans[sequence.slot]
        num_tokens = max(num_tokens, max(span.stop for span in old_spans) * BLOCK_TOKENS)
        spans = [group.get_span(span.start, num_tokens) for group, span in zip(self._groups, old_spans, strict=True)]
        new_blocks = self.pool.acquire_blocks((), sum(map(len, spans)) - sequence.num_blocks)
        if new_blocks is None:
            return False
        unassigned = iter(new_blocks)
        for table, old_span, span in zip(self._tables[:, sequence.slot], old_spans, spans, strict=True):
            table[old_span.stop : span.stop] = list(islice(unassigned, span.stop - old_span.stop))
        self._set_spans(sequence, spans)
        return True

    def commit_tokens(self, sequence: Sequence, num_tokens: int) -> None:
        """Mark the first `num_tokens` as computed. Publish the blocks that they fill. Free those behind a window."""
        start, stop = sequence.num_computed_tokens // BLOCK_TOKENS, num_tokens // BLOCK_TOKENS
        sequence.num_computed_tokens = num_tokens
        if num_tokens > sequence.logits_start:
            sequence.logits_start = num_tokens
        if start == stop:
            return
        if self.shares_blocks:
            for group, blocks in enumerate(self._tables[:, sequence.slot, start:stop].tolist()):
                for index, block in enumerate(blocks, start):
                    self.pool.publish_block(block, (group, sequence.get_digest(index)))
        self._trim_windows(sequence)

    def adopt_blocks(self, sequence: Sequence) -> int:
        """Skip the next tokens within `capacity` whose blocks others have published, and return their number.

        `sequence` must have no uncommitted tokens.
        """
        start = sequence.num_computed_tokens // BLOCK_TOKENS
        stop = self._find_prefix_end(sequence, start, min(sequence.logits_start, sequence.capacity) // BLOCK_TOKENS)
        if stop == start:
            return 0
        for group, table in enumerate(self._tables[:, sequence.slot]):
            indices = range(max(start, self._groups[group].get_window_start(stop)), stop)
            shared = self._find_blocks(sequence, group, indices)
            self.pool.acquire_blocks(shared, 0)
            self.pool.release_blocks(table[indices.start : stop].tolist())
            table[indices.start : stop] = shared
        num_skipped = stop * BLOCK_TOKENS - sequence.num_computed_tokens
        sequence.num_computed_tokens = sequence.num_scheduled_tokens = stop * BLOCK_TOKENS
        self._trim_windows(sequence)
        return num_skipped

    def free_sequence(self, sequence: Sequence) -> None:
        """Release its slot and its blocks. Published blocks stay in the prefix cache."""
        self._release_spans(sequence.slot, self._spans.pop(sequence.slot))
        self._free_slots.append(sequence.slot)
        sequence.slot = -1
        sequence.num_blocks = sequence.capacity = 0
        sequence.num_computed_tokens = sequence.num_scheduled_tokens = 0

    def unpublish_blocks(self, sequence: Sequence) -> None:
        """Remove the blocks with the digests of `sequence` from the prefix cache."""
        groups = range(len(self._groups))
        self.pool.unpublish_blocks((group, digest) for digest in sequence.digests for group in groups)

    def _find_prefix_end(self, sequence: Sequence, start: int, stop: int) -> int:
        """Return the last block index up to `stop` whose windows are cached, given the blocks before `start`."""
        if not self.shares_blocks:
            return start
        prefix_end = min_end = start
        for index in range(start, stop):
            digest = sequence.get_digest(index)
            for group, (num_window_blocks, _) in enumerate(self._groups):
                if self.pool.find_block((group, digest)) is None:
                    min_end = max(min_end, index + 1 + num_window_blocks)
            if min_end > stop:
                break
            if min_end <= index + 1:
                prefix_end = index + 1
        return prefix_end

    def _find_blocks(self, sequence: Sequence, group: int, indices: range) -> list[int]:
        blocks = (self.pool.find_block((group, sequence.get_digest(index))) for index in indices)
        return [block for block in blocks if block is not None]

    def _trim_windows(self, sequence: Sequence) -> None:
        block_index = sequence.num_computed_tokens // BLOCK_TOKENS
        expired, spans = [], []
        for group, span in zip(self._groups, self._spans[sequence.slot], strict=True):
            start = group.get_window_start(block_index)
            expired.append(range(span.start, start))
            spans.append(range(start, span.stop))
        if any(expired):
            self._release_spans(sequence.slot, expired)
            self._set_spans(sequence, spans)

    def _release_spans(self, slot: int, spans: list[range]) -> None:
        """Release the blocks in order of their index over all groups, so that eviction shortens a prefix evenly."""
        entries: list[tuple[int, int]] = []
        for table, span in zip(self._tables[:, slot], spans, strict=True):
            entries += zip(span, table[span.start : span.stop].tolist(), strict=True)
            table[span.start : span.stop] = 0
        self.pool.release_blocks([block for _, block in sorted(entries)])

    def _set_spans(self, sequence: Sequence, spans: list[range]) -> None:
        self._spans[sequence.slot] = spans
        sequence.num_blocks = sum(map(len, spans))
        sequence.capacity = min(span.stop for span in spans) * BLOCK_TOKENS
