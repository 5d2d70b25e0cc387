"""A tile of a linear layer: a few rows times a strip of one panel's outputs, for each kind of arithmetic.

Each output sums its groups in order, whatever the tile's shape, so a row's result never depends on its batch.
"""

from typing import NamedTuple

from lowbit.backends.cpu.compiler.dots import dot, float_dot
from lowbit.backends.cpu.compiler.language import Constant, Pointer, Tile, compiled
from lowbit.backends.cpu.compiler.memory import broadcast_rows, load, store
from lowbit.backends.cpu.compiler.pointers import prefetch, view
from lowbit.backends.cpu.compiler.tiles import LANES, fill_tile, fma, lane_sum, order_evens_first, to_float
from lowbit.backends.cpu.kernels.outliers import OutlierTable, get_outlier_count, get_outlier_entry
from lowbit.backends.cpu.kernels.packing import PANEL_SIZE
from lowbit.backends.cpu.kernels.rows import Rows
from lowbit.backends.cpu.kernels.winograd import shift_codes, winograd_dot

LARGE_TILE_ROWS = 8
LARGE_TILE_COLUMNS = 2
"""With 32 registers and enough rows, this shape reads and decodes each weight half as often."""
_SAMPLED_PANELS = 4
_HALF = LARGE_TILE_ROWS // 2
_OUTPUT_TERMS = LARGE_TILE_ROWS * PANEL_SIZE  # they follow a tile's totals


class Panels(NamedTuple):
    """Consecutive matrices of one shape, each of `panels_per_matrix` panels."""

    codes: Pointer
    scales: Pointer
    zeros: Pointer
    bias: Rows
    panels_per_matrix: int
    panel_bytes: int
    """Bytes of one panel's codes."""
    num_groups: int
    """Groups of inputs, which are summed separately."""
    steps_per_group: int
    """Words or floats of one output in a group."""
    scale_count: int
    groups_per_scale: int
    gain: float
    bits: Constant
    has_zeros: Constant


class Strip(NamedTuple):
    """The addresses of one tile's operands."""

    x: Rows
    terms: Rows
    codes: Pointer
    scales: Pointer
    zeros: Pointer
    prefetch_address: Pointer
    """It advances by `prefetch_stride` bytes for each vector of codes."""
    prefetch_stride: int
    totals: Pointer


@compiled
def _add_group(
    w: Panels, strip: Strip, totals: Tile, sums: Tile, terms: Pointer, scale: int, rows: Constant, columns: Constant
) -> Tile:
    exact = to_float(sums)
    if w.has_zeros:
        shifts = fma(to_float(load(strip.zeros + scale, columns)), 1 / (1 << (w.bits - 1)), -1.0)
        exact = fma(shifts, to_float(broadcast_rows(view(terms, "int32") + 1, rows, strip.terms.stride)), exact)
    return fma(exact, load(strip.scales + scale, columns) * broadcast_rows(terms, rows, strip.terms.stride), totals)


@compiled
def _advance_scale(w: Panels, scale: int, num_remaining: int) -> tuple[int, int]:
    """Return the offset of the next group's scales, and the count of groups that still share them."""
    return (scale, num_remaining - 1) if num_remaining > 1 else (scale + PANEL_SIZE, w.groups_per_scale)


@compiled
def compute_integer_tile(w: Panels, strip: Strip, rows: Constant, columns: Constant) -> None:
    x = strip.x.data
    terms = strip.terms.data
    codes = strip.codes
    prefetch_address = strip.prefetch_address
    scale = 0
    num_remaining = w.groups_per_scale
    totals = fill_tile(0.0, rows, columns)
    for _ in range(w.num_groups):
        sums = fill_tile(0, rows, columns) + broadcast_rows(view(terms, "int32") + 1, rows, strip.terms.stride)
        for _ in range(w.steps_per_group):
            for line in range(columns):
                prefetch(prefetch_address + line * strip.prefetch_stride)
            sums = dot(sums, load(codes, columns), x, strip.x.stride, w.bits)
            x += 32 // w.bits
            codes += PANEL_SIZE
            prefetch_address += columns * strip.prefetch_stride
        totals = _add_group(w, strip, totals, sums, terms, scale, rows, columns)
        terms += 2
        scale, num_remaining = _advance_scale(w, scale, num_remaining)
    store(strip.totals, totals, PANEL_SIZE)


@compiled
def sum_output_terms(w: Panels, codes: Pointer, totals: Pointer) -> None:
    """Compute what `compute_winograd_tile` subtracts in each group of a panel: its sums for a row of zeros."""
    zero_row = view(totals, "int8")
    store(zero_row, order_evens_first(shift_codes(fill_tile(0, 1, 1))))
    for group in range(w.num_groups):
        sums = fill_tile(0, 1, 4)
        for _ in range(w.steps_per_group):
            sums = winograd_dot(sums, load(codes, 4), zero_row, 0)
            codes += PANEL_SIZE
        store(view(totals, "int32") + (_OUTPUT_TERMS + group * PANEL_SIZE), sums)


@compiled
def compute_winograd_tile(w: Panels, strip: Strip) -> None:
    """Use Winograd's method for the lower half of the rows, so that multipliers and adders are both busy."""
    x = strip.x.data
    terms = strip.terms.data
    codes = strip.codes
    prefetch_address = strip.prefetch_address
    scale = 0
    num_remaining = w.groups_per_scale
    upper_totals = lower_totals = fill_tile(0.0, _HALF, LARGE_TILE_COLUMNS)
    for group in range(w.num_groups):
        lower_terms = terms + _HALF * strip.terms.stride
        upper = fill_tile(0, _HALF, LARGE_TILE_COLUMNS) + broadcast_rows(
            view(terms, "int32") + 1, _HALF, strip.terms.stride
        )
        lower = broadcast_rows(view(lower_terms, "int32") + (strip.terms.num_columns + 1), _HALF, strip.terms.stride)
        lower_sums = lower - load(
            view(strip.totals, "int32") + (_OUTPUT_TERMS + group * PANEL_SIZE), LARGE_TILE_COLUMNS
        )
        for _ in range(w.steps_per_group):
            for line in range(LARGE_TILE_COLUMNS):
                prefetch(prefetch_address + line * strip.prefetch_stride)
            words = load(codes, LARGE_TILE_COLUMNS)
            upper = dot(upper, words, x, strip.x.stride, 4)
            lower_sums = winograd_dot(
                lower_sums, words, x + (_HALF * strip.x.stride + strip.x.num_columns), strip.x.stride
            )
            x += 8
            codes += PANEL_SIZE
            prefetch_address += LARGE_TILE_COLUMNS * strip.prefetch_stride
        upper_totals = _add_group(w, strip, upper_totals, upper, terms, scale, _HALF, LARGE_TILE_COLUMNS)
        lower_totals = _add_group(w, strip, lower_totals, lower_sums, lower_terms, scale, _HALF, LARGE_TILE_COLUMNS)
        terms += 2
        scale, num_remaining = _advance_scale(w, scale, num_remaining)
    store(strip.totals, upper_totals, PANEL_SIZE)
    store(strip.totals + _HALF * PANEL_SIZE, lower_totals, PANEL_SIZE)


@compiled
def _decode_field(w: Panels, words: Tile, shift: int, zeros: Pointer, columns: Constant) -> Tile:
    """Return one field of each word, minus its zero point."""
    zero = load(zeros, columns) if w.has_zeros else fill_tile(1 << (w.bits - 1), 1, columns)
    return to_float(words >> shift & (1 << w.bits) - 1) - to_float(zero)


@compiled
def add_outliers(w: Panels, strip: Strip, outliers: OutlierTable, row: int, totals: Pointer) -> None:
    """Add the products of `row`'s outliers to `totals`, in float32."""
    sums = load(totals, 4)
    for index in range(get_outlier_count(outliers, row)):
        entry = get_outlier_entry(outliers, row, index)
        bit = entry[0] * w.bits
        scale = entry[1] * PANEL_SIZE
        weights = _decode_field(w, load(strip.codes + (bit >> 5) * PANEL_SIZE, 4), bit & 31, strip.zeros + scale, 4)
        sums = fma(weights * view(entry, totals)[2], load(strip.scales + scale, 4), sums)
    store(totals, sums)


@compiled
def sum_column_energy(first: int, last: int, _: Pointer, w: Panels, out: Rows) -> None:
    """Add each input's squared weights in evenly spaced panels to the zeroed `out`. A task is a matrix."""
    num_samples = min(w.panels_per_matrix, _SAMPLED_PANELS)
    scale_size = out.num_columns // w.num_groups * w.groups_per_scale
    for matrix in range(first, last):
        energy = out.data + matrix * out.stride
        for sample in range(num_samples):
            panel = matrix * w.panels_per_matrix + (2 * sample + 1) * w.panels_per_matrix // (2 * num_samples)
            codes = w.codes + panel * w.num_groups * w.steps_per_group * PANEL_SIZE
            for start in range(0, out.num_columns, scale_size):
                scale = (panel * w.scale_count + start // scale_size) * PANEL_SIZE
                for column in range(start, min(start + scale_size, out.num_columns)):
                    bit = column * w.bits
                    squares = fill_tile(0.0, 1, 1)
                    for lane in range(0, PANEL_SIZE, LANES):
                        words = load(codes + ((bit >> 5) * PANEL_SIZE + lane))
                        levels = _decode_field(w, words, bit & 31, w.zeros + (scale + lane), 1)
                        weights = levels * load(w.scales + (scale + lane))
                        squares = fma(weights, weights, squares)
                    energy[column] += lane_sum(squares)


@compiled
def compute_reference_tile(w: Panels, strip: Strip, rows: Constant, columns: Constant) -> None:
    """Multiply integer weights by float inputs."""
    x = strip.x.data
    codes = strip.codes
    totals = fill_tile(0.0, rows, columns)
    for group in range(w.num_groups):
        scale = group // w.groups_per_scale * PANEL_SIZE
        sums = fill_tile(0.0, rows, columns)
        for _ in range(w.steps_per_group):
            words = load(codes, columns)
            for shift in range(0, 32, w.bits):
                sums = fma(
                    broadcast_rows(x, rows, strip.x.stride),
                    _decode_field(w, words, shift, strip.zeros + scale, columns),
                    sums,
                )
                x += 1
            codes += PANEL_SIZE
        totals = fma(sums, load(strip.scales + scale, columns), totals)
    store(strip.totals, totals, PANEL_SIZE)


@compiled
def compute_float_tile(w: Panels, strip: Strip, rows: Constant, columns: Constant) -> None:
    x = strip.x.data
    codes = strip.codes
    prefetch_address = strip.prefetch_address
    lines = (columns * w.bits + 31) // 32
    totals = fill_tile(0.0, rows, columns)
    for group in range(w.num_groups):
        sums = fill_tile(0.0, rows, columns)
        for _ in range(w.steps_per_group):
            for line in range(lines):
                prefetch(prefetch_address + line * strip.prefetch_stride)
            sums = float_dot(sums, load(codes, columns), broadcast_rows(x, rows, strip.x.stride))
            x += 1
            codes += PANEL_SIZE
            prefetch_address += columns * strip.prefetch_stride * w.bits >> 5
        scales = load(strip.scales + group // w.groups_per_scale * PANEL_SIZE, columns) * w.gain
        totals = fma(sums, scales, totals)
    store(strip.totals, totals, PANEL_SIZE)
