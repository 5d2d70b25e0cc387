"""Moving tiles to and from memory. Floats widen to float32 and integers to int32; strides count elements."""

from llvmlite import ir
from numba import types

from lowbit.backends.cpu.compiler.language import F16, I16, I32, I64, Ir, Lowering, call, primitive
from lowbit.backends.cpu.compiler.tiles import FLOATS, INTS, LANES, TileType, lanes_below, round_vector, splat

FP8_GAIN = 256.0
"""An fp8 code loads as its value divided by this, which is its bits as a float16. Scales compensate."""

_SHORTS = ir.VectorType(I16, LANES)
_HALVES = ir.VectorType(F16, LANES)
_HALF_BIAS = 2.0**112  # between the exponents of float16 and float32


def _from_half(b: Ir, pointer: Ir, bits: Ir) -> Ir:
    if pointer.isa.converts_float16:
        return b.fpext(b.bitcast(bits, _HALVES), FLOATS)
    moved = b.and_(b.shl(b.sext(bits, INTS), INTS(13)), INTS(~0x70000000))
    special = b.icmp_signed("==", b.and_(moved, INTS(0x0F800000)), INTS(0x0F800000))
    moved = b.select(special, b.or_(moved, INTS(0x70000000)), moved)
    return b.fmul(b.bitcast(moved, FLOATS), FLOATS(_HALF_BIAS))


def _read_vector(b: Ir, pointer: Ir, base: Ir, index: Ir) -> Ir:
    stored = pointer.read(b, base, index, ir.VectorType(pointer.element, LANES))
    if pointer.kind == "float16":
        return _from_half(b, pointer, stored)
    if pointer.kind == "bfloat16":
        return b.bitcast(b.shl(b.zext(stored, INTS), INTS(16)), FLOATS)
    if pointer.kind == "float8_e4m3fn":
        return _from_half(b, pointer, b.and_(b.shl(b.sext(stored, _SHORTS), _SHORTS(7)), _SHORTS(~0x4000)))
    return stored if stored.type in (INTS, FLOATS) else b.zext(stored, INTS)


def narrow_vector(b: Ir, pointer: Ir, vector: Ir) -> Ir:
    """Convert `vector` to the pointer's element type. Floats round to integers, and must be in their range."""
    stored = ir.VectorType(pointer.element, LANES)
    if pointer.kind == "bfloat16":  # half to even
        bits = b.bitcast(vector, INTS)
        raised = b.add(b.add(bits, INTS(0x7FFF)), b.and_(b.lshr(bits, INTS(16)), INTS(1)))
        vector = b.lshr(b.select(b.fcmp_unordered("uno", vector, vector), INTS(-1), raised), INTS(16))
    elif vector.type == FLOATS != stored:
        vector = round_vector(b, vector)
    return vector if vector.type == stored else b.trunc(vector, stored)


def _vector_type(pointer: Ir) -> Ir:
    return FLOATS if "float" in pointer.kind else INTS


def _compute_offset(b: Ir, stride: Ir, row: int, column: int) -> Ir:
    return b.add(b.mul(stride, I64(row)), I64(column * LANES))


@primitive
def load(pointer: Ir, columns: Ir = None, rows: Ir = None, _: Ir = None) -> Lowering:
    """`load(p)` is a vector, `load(p, columns)` a row of them, and `load(p, columns, rows, stride)` a whole tile."""
    tile = TileType(_vector_type(pointer), *(1 if size is None else size.literal_value for size in (rows, columns)))

    def emit(b: Ir, base: Ir, *shape: Ir) -> Ir:
        stride = shape[2] if rows else I64(0)
        return tile.build(b, lambda *index: _read_vector(b, pointer, base, _compute_offset(b, stride, *index)))

    return tile, emit


@primitive
def broadcast_rows(pointer: Ir, rows: Ir, _: Ir) -> Lowering:
    """`broadcast_rows(p, rows, stride)` is a column whose row r has the 32-bit `p[r * stride]` in every lane."""
    tile = TileType(_vector_type(pointer), rows.literal_value, 1)

    def emit(b: Ir, base: Ir, _: Ir, stride: Ir) -> Ir:
        return tile.build(b, lambda *index: splat(b, pointer.read(b, base, _compute_offset(b, stride, *index))))

    return tile, emit


@primitive
def store(pointer: Ir, tile: Ir, _: Ir = None) -> Lowering:
    """`store(p, row)` or `store(p, tile, stride)`."""

    def emit(b: Ir, base: Ir, value: Ir, stride: Ir = None) -> None:
        for row in range(tile.rows):
            for column in range(tile.columns):
                vector = narrow_vector(b, pointer, tile.get_vector(b, value, row, column))
                pointer.write(b, base, _compute_offset(b, stride or I64(0), row, column), vector)

    return types.void, emit


@primitive
def store_first(pointer: Ir, tile: Ir, _: Ir) -> Lowering:
    """`store_first(p, vector, count)` writes no more than `count` float32 lanes."""

    def emit(b: Ir, base: Ir, value: Ir, count: Ir) -> None:
        vector = tile.get_vector(b, value, 0, 0)
        with b.if_else(b.icmp_signed(">=", count, I64(LANES)), likely=True) as (full_store, masked_store):
            with full_store:
                pointer.write(b, base, 0, vector)
            with masked_store:
                call(b, "llvm.masked.store.v16f32.p0", ir.VoidType(), vector, base, I32(1), lanes_below(b, count))

    return types.void, emit
