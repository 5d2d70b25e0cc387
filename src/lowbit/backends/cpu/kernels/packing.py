"""Packing weights for the linear kernels.

A panel is 64 outputs, stored as [inputs' words or floats, 64]. So a kernel reads it sequentially, with one output in
each lane. Scales and zero points have the same layout.
"""

from typing import NamedTuple

from lowbit.backends.cpu.compiler.language import Pointer, compiled
from lowbit.backends.cpu.compiler.memory import load, store
from lowbit.backends.cpu.compiler.pointers import view
from lowbit.backends.cpu.compiler.tiles import LANES, fill_tile, transpose_tile

PANEL_SIZE = 64


class Strided(NamedTuple):
    """A matrix that may end where mapped memory does, so nothing is read past it."""

    data: Pointer
    rows: int
    columns: int
    row_stride: int
    column_stride: int


@compiled
def pack_panels(
    first: int, last: int, _: Pointer, source: Strided, run_length: int, panels: Pointer, size: int
) -> None:
    """Copy `run_length` rows of `source` into the lanes of one panel of `size` elements, in each task."""
    for panel in range(first, last):
        stop = min((panel + 1) * run_length, source.rows)
        for column in range(0, source.columns, LANES):
            columns = min(LANES, source.columns - column)
            for row in range(panel * run_length, stop, LANES):
                rows = min(LANES, stop - row)
                corner = source.data + (row * source.row_stride + column * source.column_stride)
                target = panels + (panel * size + column * PANEL_SIZE + row - panel * run_length)
                if rows == LANES and source.row_stride == 1:
                    for j in range(columns):
                        store(target + j * PANEL_SIZE, load(corner + j * source.column_stride))
                elif rows == LANES and columns == LANES and source.column_stride == 1:
                    store(target, transpose_tile(load(corner, 1, LANES, source.row_stride)), PANEL_SIZE)
                else:
                    for j in range(columns):
                        for i in range(rows):
                            target[j * PANEL_SIZE + i] = corner[i * source.row_stride + j * source.column_stride]


@compiled
def reorder_panels(
    first: int, last: int, scratch: Pointer, panels: Pointer, steps: int, order: Pointer, fields: int, bits: int
) -> None:
    """Set field k of every output to field `order[k]`, or to 0 where that is negative. An element has `fields`."""
    original = view(scratch, panels)
    for index in range(first, last):
        panel = panels + index * steps * PANEL_SIZE
        for step in range(steps):
            store(original + step * PANEL_SIZE, load(panel + step * PANEL_SIZE, 4))
        for step in range(steps):
            words = fill_tile(0, 1, 4)
            for field in range(fields):
                k = order[step * fields + field]
                if k >= 0:
                    code = (load(original + k // fields * PANEL_SIZE, 4) >> k % fields * bits) & (1 << bits) - 1
                    words = words | code << field * bits
            store(panel + step * PANEL_SIZE, words)
