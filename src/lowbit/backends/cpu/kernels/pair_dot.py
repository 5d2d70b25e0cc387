"""Attention's arithmetic. A lane multiplies two adjacent elements at once: int16, or the reference's floats."""

import functools

from llvmlite import ir
from numba import types

from lowbit.backends.cpu.compiler.dots import SHORTS, dot_shorts
from lowbit.backends.cpu.compiler.language import I1, I32, I64, Ir, Lowering, call, primitive
from lowbit.backends.cpu.compiler.memory import narrow_vector
from lowbit.backends.cpu.compiler.pointers import PointerType
from lowbit.backends.cpu.compiler.tiles import FLOATS, INTS, LANES, TileType, multiply_add, shuffle, splat

PAIRS = 2 * LANES
"""Elements that one vector of sums takes at a time."""


@primitive
def view_as_operands(pointer: Ir, cache: Ir) -> Lowering:
    """Cast `pointer` to the element type of the queries and weights that multiply `cache`."""
    return PointerType("float32" if cache.kind == "float32" else "int16", pointer.isa), lambda b, base, _: base


@primitive
def make_zero_sums(cache: Ir, rows: Ir) -> Lowering:
    tile = TileType(FLOATS if cache.kind == "float32" else INTS, rows.literal_value, 2)
    return tile, lambda *_: tile.llvm(None)


@primitive
def dot_pairs(sums: Ir, cache: Ir, rows: Ir, _: Ir) -> Lowering:
    """`dot_pairs(sums, cache, rows, stride)` adds, in each lane, its pair from `cache` times a row's first pair."""

    def emit(b: Ir, total: Ir, stored: Ir, base: Ir, stride: Ir) -> Ir:
        @functools.cache
        def read_pairs(column: int) -> Ir:
            return cache.read(b, stored, column * PAIRS, ir.VectorType(cache.element, PAIRS))

        def add(row: int, column: int) -> Ir:
            result = sums.get_vector(b, total, row, column)
            offset = b.mul(stride, I64(row))
            if sums.vector == INTS:
                wide = read_pairs(column) if read_pairs(column).type == SHORTS else b.sext(read_pairs(column), SHORTS)
                return dot_shorts(
                    b, cache.isa, result, wide, b.bitcast(splat(b, rows.read(b, base, offset, I32)), SHORTS)
                )
            for odd in (0, 1):
                half = shuffle(b, read_pairs(column), read_pairs(column), range(odd, PAIRS, 2))
                result = multiply_add(b, half, splat(b, rows.read(b, base, b.add(offset, I64(odd)))), result)
            return result

        return sums.build(b, add)

    return sums, emit


@primitive
def store_alternate(pointer: Ir, tile: Ir) -> Lowering:
    """Write a vector to every other element, without touching those between, which another thread may write."""

    def emit(b: Ir, base: Ir, value: Ir) -> None:
        vector = narrow_vector(b, pointer, tile.get_vector(b, value, 0, 0))
        doubled = shuffle(b, vector, vector, [i // 2 for i in range(PAIRS)])
        mask = ir.VectorType(I1, PAIRS)([1, 0] * LANES)
        name = f"llvm.masked.store.v{PAIRS}{pointer.element.intrinsic_name}.p0"
        call(b, name, ir.VoidType(), doubled, base, I32(1), mask)

    return types.void, emit


@primitive
def transpose_pairs(target: Ir, _: Ir, source: Ir, __: Ir) -> Lowering:
    """`transpose_pairs(target, stride, source, stride)`: from [8, 16, 2], a row for each two i, to one for each two j.

    `target[j // 2, i, j % 2] = source[i // 2, j, i % 2]`
    """

    def emit(b: Ir, out: Ir, out_stride: Ir, base: Ir, stride: Ir) -> None:
        vector = ir.VectorType(source.element, PAIRS)
        rows = [source.read(b, base, b.mul(stride, I64(row)), vector) for row in range(8)]
        zips = [[start + lane // 2 + lane % 2 * PAIRS for lane in range(PAIRS)] for start in (0, LANES)]
        for _ in range(3):  # three perfect shuffles bring j // 2 to the row, and leave lanes as (j % 2, i % 2, i // 2)
            rows = [shuffle(b, rows[row], rows[row + 4], order) for row in range(4) for order in zips]
        order = [odd * LANES + i % 2 * 8 + i // 2 for i in range(LANES) for odd in (0, 1)]
        for row, values in enumerate(rows):
            target.write(b, out, b.mul(out_stride, I64(row)), shuffle(b, values, values, order))

    return types.void, emit
