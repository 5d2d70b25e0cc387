"""The linear layer. A task multiplies one job's rows by one panel of its matrix."""

from collections.abc import Callable
from typing import NamedTuple

from lowbit.backends.cpu.compiler.language import Constant, Pointer, compiled
from lowbit.backends.cpu.compiler.memory import load, store_first
from lowbit.backends.cpu.compiler.pointers import prefetch, view
from lowbit.backends.cpu.compiler.tiles import LANES, fma
from lowbit.backends.cpu.kernels.activations import activate
from lowbit.backends.cpu.kernels.microkernels import (
    LARGE_TILE_COLUMNS,
    LARGE_TILE_ROWS,
    Panels,
    Strip,
    add_outliers,
    compute_float_tile,
    compute_integer_tile,
    compute_reference_tile,
    compute_winograd_tile,
    sum_output_terms,
)
from lowbit.backends.cpu.kernels.outliers import OutlierTable
from lowbit.backends.cpu.kernels.packing import PANEL_SIZE
from lowbit.backends.cpu.kernels.rows import Rows

JOB_WORDS = 3
"""A job is three int32: a matrix, a first row, and a count of rows."""

# The epilogues of a product y, with the activation f: `y`; `other + scale * y`; `f(y's first half) * its second half`;
# `f(other) * y`; `f(y)`.
STORE, ADD, GATE, GATE_BY_OTHER, ACTIVATE = range(5)

_PREFETCH_BYTES = 4096


class Jobs(NamedTuple):
    table: Pointer
    row_count: Pointer
    """Rows from this index on are skipped."""
    targets: Pointer
    """The index of each row in the output."""
    input_shift: int
    output_shift: int
    """Matrix m reads and writes at m times these column offsets."""


class Epilogue(NamedTuple):
    kind: int
    activation: int
    other: Rows
    scale: float
    out: Rows


@compiled
def _prefetch_outputs(epilogue: Epilogue, row: int, panel: int, shift: int) -> None:
    """Prefetch what `_apply_epilogue` will touch. The rows' stride defeats the hardware prefetcher."""
    run_length = PANEL_SIZE // 2 if epilogue.kind == GATE else PANEL_SIZE
    for i in range(0, PANEL_SIZE, LANES):
        column = shift + panel * run_length + (i & run_length - 1)
        prefetch(epilogue.out.data + (row * epilogue.out.stride + column))
        prefetch(epilogue.other.data + (row * epilogue.other.stride + column))


@compiled
def _apply_epilogue(epilogue: Epilogue, totals: Pointer, bias: Pointer, row: int, panel: int, shift: int) -> None:
    run_length = PANEL_SIZE // 2 if epilogue.kind == GATE else PANEL_SIZE
    column = shift + panel * run_length
    count = min(run_length, epilogue.out.num_columns - panel * run_length)
    out = epilogue.out.data + (row * epilogue.out.stride + column)
    other = epilogue.other.data + (row * epilogue.other.stride + column)
    for i in range(0, count, LANES):
        y = load(totals + i) + load(bias + i)
        if epilogue.kind == ADD:
            y = fma(y, epilogue.scale, load(other + i))
        elif epilogue.kind != STORE:
            activated = activate(load(other + i) if epilogue.kind == GATE_BY_OTHER else y, epilogue.activation)
            if epilogue.kind == GATE:
                y = activated * (load(totals + (run_length + i)) + load(bias + (run_length + i)))
            else:
                y = activated * y if epilogue.kind == GATE_BY_OTHER else activated
        store_first(out + i, y, count - i)


@compiled
def _slice_strip(strip: Strip, panel_bytes: int, lane: int) -> Strip:
    """Return the strip that starts at output `lane` of `strip`."""
    codes = strip.codes + lane
    scales = strip.scales + lane
    zeros = strip.zeros + lane
    prefetch_address = strip.prefetch_address
    prefetch_address += panel_bytes * strip.prefetch_stride * lane >> 12
    return Strip(
        strip.x, strip.terms, codes, scales, zeros, prefetch_address, strip.prefetch_stride, strip.totals + lane
    )


def _make_linear_kernel(
    name: str, compute_tile: Callable[..., None], *, uses_winograd: bool = False
) -> Callable[..., None]:
    """Return a kernel. Numba removes the branches that these arguments exclude."""
    has_outliers = compute_tile is compute_integer_tile
    # With Winograd's method, one tile would not amortize the outputs' terms.
    min_large_tile_rows = 2 * LARGE_TILE_ROWS - 1 if uses_winograd else LARGE_TILE_ROWS - 1

    def kernel(
        first: int,
        last: int,
        scratch: Pointer,
        w: Panels,
        x: Rows,
        terms: Rows,
        outliers: OutlierTable,
        jobs: Jobs,
        epilogue: Epilogue,
        tile_rows: Constant,
        tile_columns: Constant,
    ) -> None:
        totals = view(scratch, "float32")
        for task in range(first, last):
            job = jobs.table + task // w.panels_per_matrix * JOB_WORDS
            panel = task % w.panels_per_matrix
            matrix = job[0]
            row = job[1]
            stop = min(job[1] + job[2], jobs.row_count[0])
            index = matrix * w.panels_per_matrix + panel
            codes = view(view(w.codes, "uint8") + index * w.panel_bytes, w.codes)
            scales = w.scales + index * w.scale_count * PANEL_SIZE
            zeros = w.zeros + index * w.scale_count * PANEL_SIZE
            bias = w.bias.data + index * w.bias.stride
            shift = matrix * jobs.output_shift

            fits_large_tile = tile_rows * tile_columns >= LARGE_TILE_ROWS * LARGE_TILE_COLUMNS
            num_large_tiles = (
                (stop - row + 1) // LARGE_TILE_ROWS if fits_large_tile and stop - row >= min_large_tile_rows else 0
            )
            if uses_winograd and num_large_tiles:
                sum_output_terms(w, codes, totals)

            # A single pass over a panel prefetches ahead of itself. Several passes each prefetch some of the next.
            num_tiles = num_large_tiles + (stop - row - num_large_tiles * LARGE_TILE_ROWS + tile_rows - 1) // tile_rows
            prefetch_stride = max(1, 64 // num_tiles)
            is_single_pass = stop - row == 1 or (num_tiles * 4 == tile_columns and not num_large_tiles)
            prefetch_address = view(codes, "uint8") + (_PREFETCH_BYTES if is_single_pass else w.panel_bytes)
            for line in range(w.scale_count * PANEL_SIZE, 2 * w.scale_count * PANEL_SIZE, 32):
                prefetch(scales + line)
                if w.has_zeros:
                    prefetch(zeros + line)

            for tile_index in range(num_tiles):
                rows = min(LARGE_TILE_ROWS if tile_index < num_large_tiles else tile_rows, stop - row)
                tile_x = Rows(x.data + (row * x.stride + matrix * jobs.input_shift), x.stride, x.num_columns)
                tile_terms = Rows(terms.data + row * terms.stride, terms.stride, terms.num_columns)
                for i in range(rows):
                    _prefetch_outputs(epilogue, jobs.targets[row + i], panel, shift)
                strip = Strip(tile_x, tile_terms, codes, scales, zeros, prefetch_address, prefetch_stride, totals)
                if fits_large_tile and tile_index < num_large_tiles:
                    for lane in range(0, PANEL_SIZE, LARGE_TILE_COLUMNS * LANES):
                        if uses_winograd:
                            compute_winograd_tile(w, _slice_strip(strip, w.panel_bytes, lane))
                        else:
                            compute_tile(
                                w, _slice_strip(strip, w.panel_bytes, lane), LARGE_TILE_ROWS, LARGE_TILE_COLUMNS
                            )
                elif rows == 1:
                    compute_tile(w, strip, 1, 4)
                else:
                    for lane in range(0, PANEL_SIZE, tile_columns * LANES):
                        compute_tile(w, _slice_strip(strip, w.panel_bytes, lane), tile_rows, tile_columns)
                for i in range(rows):
                    if has_outliers:
                        add_outliers(w, strip, outliers, row + i, totals + i * PANEL_SIZE)
                    _apply_epilogue(epilogue, totals + i * PANEL_SIZE, bias, jobs.targets[row + i], panel, shift)
                row += rows
                prefetch_address += w.panel_bytes * prefetch_stride >> 6

    kernel.__qualname__ = kernel.__name__ = name
    return compiled(kernel)


integer_linear = _make_linear_kernel("integer_linear", compute_integer_tile)
winograd_linear = _make_linear_kernel("winograd_linear", compute_integer_tile, uses_winograd=True)
reference_linear = _make_linear_kernel("reference_linear", compute_reference_tile)
float_linear = _make_linear_kernel("float_linear", compute_float_tile)
