"""Depthwise causal convolution over tokens. A sequence slot's state is the sequence's last `taps - 1` input rows.

State rows that precede position 0 are never read, so a slot needs no clearing between sequences.
"""

from typing import NamedTuple

from lowbit.backends.cpu.compiler.language import Pointer, compiled
from lowbit.backends.cpu.compiler.memory import load, store_first
from lowbit.backends.cpu.compiler.tiles import LANES, fma
from lowbit.backends.cpu.kernels.rows import Rows


class ConvolutionState(NamedTuple):
    data: Pointer
    """float32 [slots, length, columns], with the oldest row first."""
    length: int
    sequence_slots: Pointer
    query_start_loc: Pointer


@compiled
def _get_input_row(x: Rows, state: ConvolutionState, sequence: int, row: int) -> Pointer:
    """Return `row` of `x`, or the row of the state that it stands for if it precedes the sequence's new tokens."""
    offset = row - state.query_start_loc[sequence]
    if offset >= 0:
        return x.data + row * x.stride
    return state.data + ((state.sequence_slots[sequence] + 1) * state.length + offset) * x.num_columns


@compiled
def convolve_rows(
    first: int, last: int, _: Pointer, x: Rows, parameters: Rows, state: ConvolutionState, positions: Pointer, out: Rows
) -> None:
    """Convolve one token in each task. The rows of `parameters` are the taps from newest to oldest, then the bias."""
    sequence = 0
    for token in range(first, last):
        while state.query_start_loc[sequence + 1] <= token:
            sequence += 1
        target = out.data + token * out.stride
        addend = parameters.data + (state.length + 1) * parameters.stride
        for lag in range(min(state.length, positions[token]) + 1):
            source = _get_input_row(x, state, sequence, token - lag)
            tap = parameters.data + lag * parameters.stride
            for i in range(0, out.num_columns, LANES):
                store_first(target + i, fma(load(source + i), load(tap + i), load(addend + i)), out.num_columns - i)
            addend = target


@compiled
def update_state(first: int, last: int, _: Pointer, x: Rows, state: ConvolutionState) -> None:
    """Store the last input rows of one sequence in each task."""
    for sequence in range(first, last):
        first_row = state.query_start_loc[sequence + 1] - state.length
        for index in range(state.length):
            source = _get_input_row(x, state, sequence, first_row + index)
            target = state.data + (state.sequence_slots[sequence] * state.length + index) * x.num_columns
            for i in range(0, x.num_columns, LANES):
                store_first(target + i, load(source + i), x.num_columns - i)
