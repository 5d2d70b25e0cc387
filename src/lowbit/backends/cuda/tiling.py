"""How a matmul is divided among programs. The sizes follow from register and instruction counts on sm_90."""

from typing import NamedTuple

from triton import next_power_of_2

from lowbit.backends.cuda.target import Target
from lowbit.core.arrays import ceil_div

_MAX_SPLITS = 8
_MIN_TILES_PER_SPLIT = 4


class Tiling(NamedTuple):
    block_m: int
    """Rows of the input."""
    block_n: int
    """Outputs."""
    warps: int
    stages: int
    programs_per_processor: float
    """The inputs are split until there are about this many."""
    scale_weights: bool = False
    """Apply a group's scale to its weights and not to its sums, which is cheaper for many rows."""
    prefetch_tiles: int = 0
    """Tiles that a program loads into the L2 cache while the previous kernel runs."""


# By the row count, rounded up to a power of two. The last entry also serves larger counts.
_DECODED = {
    8: Tiling(8, 64, 4, 4, 4, prefetch_tiles=16),
    16: Tiling(16, 64, 4, 4, 4, prefetch_tiles=16),
    32: Tiling(32, 64, 4, 4, 4, prefetch_tiles=16),
    64: Tiling(64, 128, 4, 3, 2, scale_weights=True, prefetch_tiles=16),
    128: Tiling(128, 128, 8, 3, 1, scale_weights=True),
}
_NATIVE = {
    16: Tiling(16, 64, 4, 4, 4, prefetch_tiles=8),
    64: Tiling(64, 64, 4, 4, 2, prefetch_tiles=8),
    128: Tiling(128, 128, 8, 4, 1),
}


def choose_tiling(target: Target, row_count: int, *, decodes: bool, row_bytes: int, output_bytes: int) -> Tiling:
    """A pipeline stage holds `row_bytes` for each row and `output_bytes` for each output, in shared memory."""
    table = _DECODED if decodes else _NATIVE
    tiling = table[min((rows for rows in table if rows >= row_count), default=max(table))]
    if target.capability[0] != 9 and decodes and tiling.block_m > 64:  # without wgmma, larger tiles spill registers
        tiling = table[64]
    stage_bytes = tiling.block_m * row_bytes + tiling.block_n * output_bytes
    return tiling._replace(stages=min(tiling.stages, target.shared_memory_bytes // stage_bytes))


def count_splits(target: Target, tiling: Tiling, row_count: int, output_count: int, tile_count: int) -> int:
    """Return how many programs share the `tile_count` tiles of each sum. None of them is left without a tile."""
    programs = ceil_div(next_power_of_2(row_count), tiling.block_m) * ceil_div(output_count, tiling.block_n)
    limit = int(tiling.programs_per_processor * target.processors) // programs
    splits = max(min(limit, _MAX_SPLITS, tile_count // _MIN_TILES_PER_SPLIT), 1)
    return ceil_div(tile_count, ceil_div(tile_count, splits))
