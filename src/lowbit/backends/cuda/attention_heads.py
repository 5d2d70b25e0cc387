"""Launches of the rope and attention kernels for one shape of heads."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from triton import next_power_of_2

from lowbit.backends.cuda.attention_plan import ITEM_SIZE, AttentionTiling
from lowbit.backends.cuda.kernels import attention as kernels
from lowbit.backends.cuda.kernels import rope as rope_kernels
from lowbit.backends.cuda.step import TilingPair, WorkLists
from lowbit.backends.cuda.target import Target
from lowbit.core.arrays import ceil_div

_HEAD_TILE = 8
_MERGE_BLOCK = 128
_ROWS_PER_WAVE = 1024


class Entries(NamedTuple):
    """Where keys and values are: in `values`, or paged at `address`, where `values` gives only their type."""

    values: torch.Tensor
    address: torch.Tensor | None = None
    slots: torch.Tensor | None = None
    tables: torch.Tensor | None = None
    group: int = 0
    num_groups: int = 1


def choose_tilings(
    target: Target, num_heads: int, num_kv_heads: int, entry_size: int, window: int | None
) -> TilingPair:
    """`entry_size` counts the values of a key and a value, each padded to a power of two."""
    group, items = num_heads // num_kv_heads, ceil_div(target.processors, num_kv_heads)
    is_narrow, has_wgmma = entry_size <= 256, target.capability[0] == 9
    stages = 5 if is_narrow or has_wgmma else 3  # the lookup of a block takes half of them
    decode = AttentionTiling(group, 16, 64 if is_narrow else 32, 4, stages, 2 * items, 64, window)
    if has_wgmma and entry_size <= 320:
        prompt_sizes = 128, 64, 8, 3
    elif is_narrow:
        prompt_sizes = 64, 32, 4, 3
    else:
        prompt_sizes = 32, 32, 8, 2
    return TilingPair(decode, AttentionTiling(group, *prompt_sizes, items, 1024, window))


class Heads:
    """An entry has `key_size` rotated values of the key, `extra_size` plain ones, and `value_size` values."""

    def __init__(
        self,
        target: Target,
        num_heads: int,
        num_kv_heads: int,
        sizes: tuple[int, int, int],
        scale: float,
        window: int | None = None,
    ) -> None:
        self._target, self._scale = target, scale * math.log2(math.e)
        self._num_heads, self._num_kv_heads = num_heads, num_kv_heads
        self._key_size, self._extra_size, self._value_size = sizes
        self._shape = {"HEADS": num_heads, "KV_HEADS": num_kv_heads, "VALUE": self._value_size}
        entry_size = sum(next_power_of_2(size) for size in sizes if size)
        self.tilings = choose_tilings(target, num_heads, num_kv_heads, entry_size, window)

    def rotate_and_write(
        self,
        qkv: tuple[torch.Tensor, torch.Tensor, torch.Tensor],
        rotation: torch.Tensor | None,
        entries: Entries,
        *,
        interleaved: bool = False,
    ) -> torch.Tensor:
        """Store the keys and values in `entries`, and return the rotated queries [T, H, key_size].

        Each of `qkv` is [T, terms, size], and the queries' last axis is split in two: [H, key_size].
        """
        q, k, v = qkv
        rotated = self._target.empty(len(q), self._num_heads, self._key_size)
        programs = sum(ceil_div(len(q) * count, _HEAD_TILE) for count in (self._num_kv_heads, self._num_heads))
        self._target.launch(
            rope_kernels.rotate_and_cache, (programs,), q, k, v, rotation, entries.slots, rotated, entries.values,
            entries.address, len(q), q.stride(2), *q.stride()[:2], *k.stride()[:2], *v.stride()[:2],
            Q_TERMS=q.shape[1], K_TERMS=k.shape[1], V_TERMS=v.shape[1], KEY=self._key_size, INTERLEAVED=interleaved,
            BLOCK=_HEAD_TILE, **self._shape,
        )  # fmt: skip
        return rotated

    def attend(
        self,
        q: torch.Tensor,
        work: Mapping[AttentionTiling, WorkLists],
        entries: Entries,
        q_extra: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Return [T, H, value_size]. Only the rows of `work` are written."""
        target = self._target
        if out is None:
            out = target.empty(len(q), self._num_heads, self._value_size)
        extra_strides = (0, 0) if q_extra is None else q_extra.stride()[:2]
        for tiling, (items, merges) in work.items():
            partial_count = tiling.max_partials * self._num_kv_heads * tiling.block_m
            partials = target.empty(partial_count, self._value_size, dtype=torch.float32)
            log_sums = target.empty(partial_count, dtype=torch.float32)
            item_count = len(items) // ITEM_SIZE - 1
            if len(work) > 1:  # most of the capacity is unused, and a program that finds no item still costs time
                item_count = min(item_count, tiling.parallel_items * (len(q) // _ROWS_PER_WAVE + 1))
            target.launch(
                kernels.attend, (item_count * self._num_kv_heads,), q, q_extra, entries.values, entries.address, items,
                entries.tables, out, partials, log_sums, self._scale, entries.group, *extra_strides,
                KEY=self._key_size, EXTRA=self._extra_size, CACHE_GROUPS=entries.num_groups, CAUSAL=tiling.causal,
                WINDOW=tiling.window, BLOCK_M=tiling.block_m, BLOCK_N=tiling.block_n, **self._shape,
                num_warps=tiling.warps, num_stages=tiling.stages,
            )  # fmt: skip
            queries_per_item = min(tiling.group, tiling.block_m) if tiling == self.tilings.decode else tiling.block_m
            block = min(next_power_of_2(self._value_size), _MERGE_BLOCK)
            column_tiles = ceil_div(self._value_size, block)
            programs = min(len(q) * self._num_heads, ceil_div(4 * target.processors, column_tiles))
            target.launch(
                kernels.merge_splits, (programs, column_tiles), merges, partials, log_sums, out, queries_per_item,
                BLOCK_M=tiling.block_m, BLOCK=block, **self._shape,
            )  # fmt: skip
        return out
