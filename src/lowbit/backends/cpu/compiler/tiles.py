"""Arithmetic on tiles: rows and columns of 16-lane vectors, unrolled at compile time.

Operands broadcast as in NumPy, scalars included. LLVM splits a vector where registers are narrower, so sums have
the same order on every instruction set. Nothing is reassociated, and only `fma` fuses.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from lowbit.backends.cpu.compiler.language import (
    F32,
    I1,
    I16,
    I32,
    I64,
    Ir,
    Lowering,
    call,
    convert,
    define_operator,
    primitive,
)

LANES = 16
INTS = ir.VectorType(I32, LANES)
FLOATS = ir.VectorType(F32, LANES)


class TileType(types.Type):  # type: ignore[misc]
    def __init__(self, vector: Ir, rows: int, columns: int) -> None:
        self.vector = vector
        self.rows = rows
        self.columns = columns
        self.llvm = ir.ArrayType(vector, rows * columns)
        super().__init__(f"Tile({vector.element},{rows},{columns})")

    def build(self, builder: Ir, vector_at: Callable[[int, int], Ir]) -> Ir:
        tile = self.llvm(ir.Undefined)
        for index in range(self.rows * self.columns):
            tile = builder.insert_value(tile, vector_at(*divmod(index, self.columns)), index)
        return tile

    def get_vector(self, builder: Ir, tile: Ir, row: int, column: int) -> Ir:
        return builder.extract_value(tile, row % self.rows * self.columns + column % self.columns)


register_model(TileType)(lambda manager, tile: models.PrimitiveModel(manager, tile, tile.llvm))


def shuffle(b: Ir, left: Ir, right: Ir, lanes: Sequence[int]) -> Ir:
    return b.shuffle_vector(left, right, ir.VectorType(I32, len(lanes))(list(lanes)))


def splat(b: Ir, scalar: Ir) -> Ir:
    first_lane = b.insert_element(ir.VectorType(scalar.type, LANES)(ir.Undefined), scalar, I32(0))
    return shuffle(b, first_lane, first_lane, [0] * LANES)


def lanes_below(b: Ir, count: Ir) -> Ir:
    return b.icmp_signed("<", INTS(list(range(LANES))), splat(b, convert(b, count, I32)))


def multiply_add(b: Ir, x: Ir, y: Ir, z: Ir) -> Ir:
    return call(b, "llvm.fmuladd.v16f32", FLOATS, x, y, z)


def _lanewise(emit: Callable[..., Ir], result: Ir = None) -> Callable[..., Lowering]:
    """Return the lowering that applies `emit(builder, *vectors)` to each vector of its operands."""

    def lower(*operands: Ir) -> Lowering:
        tiles = [operand for operand in operands if isinstance(operand, TileType)]
        vector = tiles[0].vector
        out = TileType(result or vector, max(tile.rows for tile in tiles), max(tile.columns for tile in tiles))

        def emit_tile(b: Ir, *values: Ir) -> Ir:
            def get_vector(kind: Ir, value: Ir, *index: int) -> Ir:
                if isinstance(kind, TileType):
                    return kind.get_vector(b, value, *index)
                return splat(b, convert(b, value, vector.element))

            pairs = list(zip(operands, values, strict=True))
            return out.build(b, lambda *index: emit(b, *(get_vector(*pair, *index) for pair in pairs)))

        return out, emit_tile

    return lower


def make_lanewise_function(emit: Callable[..., Ir], result: Ir = None) -> Callable[..., Any]:
    return primitive(_lanewise(emit, result))


def _add(b: Ir, x: Ir, y: Ir) -> Ir:
    return b.add(x, y) if x.type.element == I32 else b.fadd(x, y)


def _subtract(b: Ir, x: Ir, y: Ir) -> Ir:
    return b.sub(x, y) if x.type.element == I32 else b.fsub(x, y)


def _maximum(b: Ir, x: Ir, y: Ir) -> Ir:
    """Return the maximum, which propagates a NaN in `x`."""
    return b.select(b.icmp_signed(">", y, x) if x.type.element == I32 else b.fcmp_ordered(">", y, x), y, x)


def _clamp(b: Ir, x: Ir, low: Ir, high: Ir) -> Ir:
    return _maximum(b, b.select(b.fcmp_ordered("<", high, x), high, x), low)


_ROUNDER = 1.5 * 2**23  # adding it leaves an integer, rounded half to even, in the low bits


def _exp2(b: Ir, x: Ir, degree: int) -> Ir:
    """Return `2 ** x` for `x` up to 127. Below -115 it is 0, which avoids slow subnormal numbers."""
    shifted = b.fadd(x, FLOATS(_ROUNDER + 127))
    fraction = b.fsub(x, b.fsub(shifted, FLOATS(_ROUNDER + 127)))
    # Matching (2 ** r - 1) / r at Chebyshev's points is nearly the best fit that is exact at 0.
    points = np.cos((np.arange(degree) + 0.5) * math.pi / degree) / 2
    fit = np.polyfit(points, np.expm1(points * math.log(2)) / points, degree - 1)
    series, *terms = (FLOATS(float(term)) for term in (*fit, 1))
    for term in terms:
        series = multiply_add(b, series, fraction, term)
    power = b.fmul(series, b.bitcast(b.shl(b.bitcast(shifted, INTS), INTS(23)), FLOATS))
    return b.select(b.fcmp_ordered("<", x, FLOATS(-115.0)), FLOATS(0.0), power)


def _exp(b: Ir, x: Ir) -> Ir:
    """Return `e ** x`, saturated near the largest float."""
    x = b.fmul(x, FLOATS(1 / math.log(2)))
    return _exp2(b, b.select(b.fcmp_ordered(">", x, FLOATS(127.0)), FLOATS(127.0), x), 6)


def round_vector(b: Ir, x: Ir) -> Ir:
    return b.sub(b.bitcast(b.fadd(x, FLOATS(_ROUNDER)), INTS), b.bitcast(FLOATS(_ROUNDER), INTS))


def _round_to_fp8(b: Ir, x: Ir) -> Ir:
    """Round to three bits after the leading one, in steps of at least 2**-9."""
    leading = _maximum(b, b.bitcast(b.and_(b.bitcast(x, INTS), INTS(0x7F800000)), FLOATS), FLOATS(2.0**-6))
    rounder = b.fmul(leading, FLOATS(_ROUNDER / 8))
    return b.fsub(b.fadd(x, rounder), rounder)


_OPERATORS: dict[Callable[..., Any], Callable[..., Ir]] = {
    operator.add: _add,
    operator.sub: _subtract,
    operator.mul: ir.IRBuilder.fmul,
    operator.truediv: ir.IRBuilder.fdiv,
    operator.and_: ir.IRBuilder.and_,
    operator.or_: ir.IRBuilder.or_,
    operator.lshift: ir.IRBuilder.shl,
    operator.rshift: ir.IRBuilder.lshr,
}
for _operator, _emit in _OPERATORS.items():
    define_operator(_operator, _lanewise(_emit), TileType, TileType)
    define_operator(_operator, _lanewise(_emit), TileType, types.Number)

fma = make_lanewise_function(multiply_add)
maximum = make_lanewise_function(_maximum)
clamp = make_lanewise_function(_clamp)
exp = make_lanewise_function(_exp)
multiply_unless_zero = make_lanewise_function(
    lambda b, x, y: b.select(b.fcmp_ordered("==", x, FLOATS(0.0)), FLOATS(0.0), b.fmul(x, y))
)
round_to_int = make_lanewise_function(round_vector, INTS)
round_to_fp8 = make_lanewise_function(_round_to_fp8)
to_float = make_lanewise_function(lambda b, x: x if x.type == FLOATS else b.sitofp(x, FLOATS), FLOATS)
# Magnitudes order as their bits do, with NaN on top, so an integer maximum never loses a NaN.
magnitude_bits = make_lanewise_function(lambda b, x: b.and_(b.bitcast(x, INTS), INTS(0x7FFFFFFF)), INTS)


@primitive
def softmax_exp2(tile: Ir, weights: Ir) -> Lowering:
    """Return `2 ** tile` for values up to 0, to 1e-7 if `weights` points to float32, and otherwise to 1e-5."""
    result, emit = _lanewise(lambda b, x: _exp2(b, x, 6 if weights.kind == "float32" else 4))(tile)
    return result, lambda b, value, _: emit(b, value)


@primitive
def from_bits(_: Ir) -> Lowering:
    """Reinterpret an int32 as a float32."""
    return types.float32, lambda b, bits: b.bitcast(bits, F32)


@primitive
def to_bits(_: Ir) -> Lowering:
    """Reinterpret a float32 as an int32."""
    return types.int32, lambda b, value: b.bitcast(value, I32)


@primitive
def fill_tile(value: Ir, rows: Ir, columns: Ir) -> Lowering:
    """Return a tile filled with one integer or float."""
    tile = TileType(INTS if isinstance(value, types.Integer) else FLOATS, rows.literal_value, columns.literal_value)
    return tile, lambda b, scalar, *_: tile.build(b, lambda *_: splat(b, convert(b, scalar, tile.vector.element)))


@primitive
def mask_lanes(tile: Ir, *_: Ir) -> Lowering:
    """`mask_lanes(vector, start, stop, other)` has the scalar `other` outside lanes `start` to `stop`."""

    def emit(b: Ir, value: Ir, start: Ir, stop: Ir, other: Ir) -> Ir:
        mask = b.and_(b.not_(lanes_below(b, start)), lanes_below(b, stop))
        fill = splat(b, convert(b, other, tile.vector.element))
        return tile.build(b, lambda *index: b.select(mask, tile.get_vector(b, value, *index), fill))

    return tile, emit


def _reduction(combine: Callable[[Ir, Ir, Ir], Ir]) -> Callable[..., Any]:
    def lower(tile: Ir) -> Lowering:
        def emit(b: Ir, value: Ir) -> Ir:
            vector = tile.get_vector(b, value, 0, 0)
            for half in (8, 4, 2, 1):
                vector = combine(b, *(shuffle(b, vector, vector, range(at, at + half)) for at in (0, half)))
            return b.extract_element(vector, I32(0))

        return types.int32 if tile.vector == INTS else types.float32, emit

    return primitive(lower)


lane_sum = _reduction(_add)
lane_max = _reduction(_maximum)


@primitive
def lanes_above(tile: Ir, _: Ir) -> Lowering:
    """Return a bitmask of the lanes of an integer vector that exceed a scalar."""

    def emit(b: Ir, value: Ir, limit: Ir) -> Ir:
        above = b.icmp_signed(">", tile.get_vector(b, value, 0, 0), splat(b, convert(b, limit, I32)))
        return b.zext(b.bitcast(above, I16), I64)

    return types.int64, emit


@primitive
def trailing_zeros(_: Ir) -> Lowering:
    return types.int64, lambda b, bits: b.cttz(bits, I1(1))


@primitive
def order_evens_first(tile: Ir) -> Lowering:
    """Reorder each 8 lanes as 0, 2, 4, 6, 1, 3, 5, 7: the low and then the high nibbles of a word."""
    order = [run + lane for run in (0, 8) for lane in (0, 2, 4, 6, 1, 3, 5, 7)]
    return _lanewise(lambda b, x: shuffle(b, x, x, order))(tile)


@primitive
def transpose_tile(tile: Ir) -> Lowering:
    """Transpose 16 rows of one vector."""

    def emit(b: Ir, value: Ir) -> Ir:
        rows = [tile.get_vector(b, value, row, 0) for row in range(LANES)]
        zips = [[start + lane // 2 + lane % 2 * LANES for lane in range(LANES)] for start in (0, LANES // 2)]
        for _ in range(4):  # four perfect shuffles swap the four bits of row and lane
            rows = [shuffle(b, rows[row], rows[row + LANES // 2], order) for row in range(LANES // 2) for order in zips]
        return tile.build(b, lambda row, _: rows[row])

    return tile, emit
