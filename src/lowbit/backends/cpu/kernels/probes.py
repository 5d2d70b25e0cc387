"""Kernels that only read memory or only multiply, to measure this machine's limits."""

from lowbit.backends.cpu.compiler.dots import dot, float_dot
from lowbit.backends.cpu.compiler.language import Constant, Pointer, compiled
from lowbit.backends.cpu.compiler.memory import broadcast_rows, load, store
from lowbit.backends.cpu.compiler.pointers import prefetch, view
from lowbit.backends.cpu.compiler.tiles import LANES, fill_tile
from lowbit.backends.cpu.kernels.packing import PANEL_SIZE

STEPS = 64
"""The steps of one multiplication task. Its operands fit in the first-level cache."""


@compiled
def read_memory(first: int, last: int, scratch: Pointer, words: Pointer, task_words: int) -> None:
    total = fill_tile(0, 1, 4)
    for i in range(first * task_words, last * task_words, 4 * LANES):
        for line in range(4):
            prefetch(words + (i + 1024 + line * LANES))
        total = total + load(words + i, 4)
    store(view(scratch, words), total)


@compiled
def multiply_integers(
    first: int, last: int, scratch: Pointer, words: Pointer, rows: Constant, columns: Constant, bits: Constant
) -> None:
    sums = fill_tile(0, rows, columns)
    for step in range(first * STEPS, last * STEPS):
        address = words + (step & STEPS - 1) * PANEL_SIZE
        sums = dot(sums, load(address, columns), view(address + PANEL_SIZE, "int8"), 8, bits)
    store(view(scratch, words), sums, PANEL_SIZE)


@compiled
def multiply_floats(first: int, last: int, scratch: Pointer, x: Pointer, rows: Constant, columns: Constant) -> None:
    sums = fill_tile(0.0, rows, columns)
    for step in range(first * STEPS, last * STEPS):
        address = x + (step & STEPS - 1) * PANEL_SIZE
        sums = float_dot(sums, load(address, columns), broadcast_rows(address + PANEL_SIZE, rows, 1))
    store(view(scratch, "float32"), sums, PANEL_SIZE)
