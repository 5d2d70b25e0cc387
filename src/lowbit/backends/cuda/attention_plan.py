"""The division of a step's attention into work items of about equal length, made on the host in integers."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lowbit.backends.cuda.kernels import attention as kernels
from lowbit.core.arrays import Array, ceil_div

ITEM_SIZE: int = kernels.ITEM_SIZE.value
_MAX_SPLITS: int = kernels.MAX_SPLITS.value


class Runs(NamedTuple):
    """Consecutive rows that attend together: the new tokens of sequences, or a tower's segments. One entry each."""

    first_rows: Array
    row_counts: Array
    context_lengths: Array
    """With the run's own rows, which are the last."""
    table_starts: Array
    """The offset of its block table, or of its first entry where nothing is paged."""

    def select(self, mask: Array) -> "Runs":
        return Runs(*(array[mask] for array in self))


@dataclass(frozen=True)
class AttentionTiling:
    group: int
    """Query heads for each KV head."""
    block_m: int
    block_n: int
    warps: int
    stages: int
    parallel_items: int
    """The count of items that fills the device. Contexts are split until there are about as many."""
    min_split_length: int
    window: int | None = None
    causal: bool = True

    def get_max_items(self, row_count: int, run_count: int) -> int:
        """Return a bound for at most `run_count` runs of `row_count` rows in all."""
        return row_count * self.group // self.block_m + run_count + self.parallel_items

    @property
    def max_partials(self) -> int:
        return 2 * self.parallel_items

    def plan(self, runs: Runs) -> tuple[Array, Array]:
        """Return the int32 lists of the kernels `attend` and `merge_splits`."""
        query_counts = runs.row_counts * self.group
        run, tile = _enumerate(-(-query_counts // self.block_m))
        first_query, query_count = tile * self.block_m, query_counts[run]
        first_position = (runs.context_lengths - runs.row_counts)[run]
        begin, end = np.zeros_like(run), runs.context_lengths[run]
        if self.causal:
            end = np.minimum(end, first_position + (first_query + self.block_m - 1) // self.group + 1)
        if self.window:
            begin = np.maximum(first_position + first_query // self.group - self.window + 1, 0)
        no_partial = np.full_like(run, -1)
        columns = runs.first_rows[run], first_query, query_count, no_partial, first_position, begin, end
        items = np.stack([*columns, runs.table_starts[run]], axis=1)
        merges = items[:0]
        lengths = end - begin
        longest = int(lengths.max(initial=0))
        limit = max(ceil_div(int(lengths.sum()), self.parallel_items), ceil_div(longest, _MAX_SPLITS))
        if longest > (limit := max(limit, self.min_split_length)):
            items, merges = self._split(items, lengths, limit)
        longest_first = np.argsort(items[:, 5] - items[:, 6], kind="stable")
        return _add_header(items[longest_first]), _add_header(merges)

    def _split(self, tiles: Array, lengths: Array, limit: int) -> tuple[Array, Array]:
        shares = -(-lengths // -(-lengths // limit))
        shares += -shares % self.block_n
        split_counts = -(-lengths // shares)
        tile, split = _enumerate(split_counts)
        items = tiles[tile]
        items[:, 5] += split * shares[tile]
        items[:, 6] = np.minimum(items[:, 6], items[:, 5] + shares[tile])
        is_partial = split_counts[tile] > 1
        items[is_partial, 3] = np.arange(np.count_nonzero(is_partial))
        merges = items[is_partial & (split == 0)]
        merges[:, 4] = split_counts[split_counts > 1]
        return items, merges


def _enumerate(counts: Array) -> tuple[Array, Array]:
    """Return (i, j) for every `j` in `range(counts[i])`."""
    outer = np.repeat(np.arange(len(counts)), counts)
    return outer, np.arange(len(outer)) - (counts.cumsum() - counts)[outer]


def _add_header(items: Array) -> Array:
    return np.concatenate([np.full(ITEM_SIZE, len(items)), items.ravel()], dtype=np.int32)
