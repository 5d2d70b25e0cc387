"""Layers that keep a state for each sequence slot."""

import triton
import triton.language as tl

from lowbit.backends.cuda.kernels.chaining import wait_for_predecessor
from lowbit.backends.cuda.kernels.rope import locate_cache


@triton.jit
def _load_history(
    x: tl.tensor, state: tl.tensor, offsets: tl.tensor, mask: tl.tensor, position: tl.tensor, x_stride: tl.tensor,
    SIZE: tl.constexpr, TAPS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return a sequence's rows at `offsets` from its first new one, at `position`. Negative ones are in its state."""
    new = tl.load(x + offsets.to(tl.int64) * x_stride, mask=mask & (offsets >= 0), other=0)
    is_stored = (offsets < 0) & (offsets >= -position)
    return new + tl.load(state + (offsets + TAPS - 1) * SIZE, mask=mask & is_stored, other=0)


@triton.jit
def convolve(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, address: tl.tensor, query_start_loc: tl.tensor,
    positions: tl.tensor, sequence_slots: tl.tensor, out: tl.tensor, x_stride: tl.tensor,
    SIZE: tl.constexpr, TAPS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: (sequences, column tiles). The state at `address` is float32 [slots, TAPS - 1, SIZE]."""
    wait_for_predecessor(CHAINED)
    sequence, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    start = tl.load(query_start_loc + sequence)
    row_count = tl.load(query_start_loc + sequence + 1) - start
    if row_count > 0:
        in_range, position = columns < SIZE, tl.load(positions + start)
        slot = tl.load(sequence_slots + sequence).to(tl.int64)
        state = locate_cache(weight, address) + slot * ((TAPS - 1) * SIZE) + columns
        rows = x + start.to(tl.int64) * x_stride + columns
        for first in range(0, row_count, BLOCK_ROWS):
            offsets = first + tl.arange(0, BLOCK_ROWS)[:, None]
            mask = (offsets < row_count) & in_range
            total = tl.zeros((BLOCK_ROWS, BLOCK), tl.float32)
            if bias is not None:
                total += tl.load(bias + columns, mask=in_range)
            for tap in tl.static_range(TAPS):
                values = _load_history(rows, state, offsets + (tap + 1 - TAPS), mask, position, x_stride, SIZE, TAPS)
                total += values * tl.load(weight + columns * TAPS + tap, mask=in_range)
            tl.store(out + (start + offsets).to(tl.int64) * SIZE + columns, total, mask=mask)
        state_rows = tl.arange(0, triton.next_power_of_2(TAPS))[:, None]
        in_state = (state_rows < TAPS - 1) & in_range
        last_offsets = row_count + state_rows + (1 - TAPS)
        history = _load_history(rows, state, last_offsets, in_state, position, x_stride, SIZE, TAPS)
        tl.debug_barrier()  # other threads may still be reading the old state
        tl.store(state + state_rows * SIZE, history, mask=in_state)
