"""Dot products, which are exact for integers. This is the only module that names vector instructions."""

import functools
from collections.abc import Callable

from llvmlite import ir

from lowbit.backends.cpu.compiler.language import I8, I16, I32, I64, Ir, Lowering, call, primitive
from lowbit.backends.cpu.compiler.tiles import FLOATS, INTS, LANES, make_lanewise_function, multiply_add, shuffle, splat
from lowbit.backends.cpu.isa import X86, Isa

BYTES = ir.VectorType(I8, 4 * LANES)
SHORTS = ir.VectorType(I16, 2 * LANES)


@primitive
def dot(sums: Ir, words: Ir, inputs: Ir, _: Ir, bits: Ir) -> Lowering:
    """`dot(sums, words, inputs, stride, bits)` adds, in each lane, a word's unsigned fields times a row's int8 inputs.

    With 4 bits, a row holds the four inputs of the word's low half-bytes and then the four of its high ones.
    """
    add = functools.partial(add_dots, inputs.isa)
    return sums, emit_over_tile(sums, words, inputs, bits.literal_value, add)


def emit_over_tile(sums: Ir, words: Ir, inputs: Ir, bits: int, add: Callable[..., Ir]) -> Callable[..., Ir]:
    """Emit `add(builder, total, codes, values)` for each vector of sums, with operands for each field of a byte."""

    def emit(b: Ir, total: Ir, packed: Ir, base: Ir, stride: Ir, *_: Ir) -> Ir:
        @functools.cache
        def codes(column: int) -> list[Ir]:
            word = b.bitcast(words.get_vector(b, packed, 0, column), BYTES)
            return [word] if bits == 8 else [b.and_(word, BYTES(15)), b.lshr(word, BYTES(4))]

        @functools.cache
        def values(row: int) -> list[Ir]:
            offsets = (b.add(b.mul(stride, I64(row)), I64(4 * field)) for field in range(8 // bits))
            return [b.bitcast(splat(b, inputs.read(b, base, offset, I32)), BYTES) for offset in offsets]

        return sums.build(b, lambda r, c: add(b, sums.get_vector(b, total, r, c), codes(c), values(r)))

    return emit


def add_dots(isa: Isa, b: Ir, total: Ir, codes: list[Ir], values: list[Ir]) -> Ir:
    """Add dots of four unsigned bytes of `codes` and four signed ones of `values`. Two pairs are 4-bit codes."""
    pairs = list(zip(codes, values, strict=True))
    if "vnni" in isa.name:
        return functools.reduce(lambda total, pair: _vnni(b, isa, "vpdpbusd", total, *pair), pairs, total)
    if isa.name == "neon":
        for code, value in pairs:
            total = _dot_neon(b, total, code, value, wide=len(pairs) == 1)
        return total
    if len(pairs) == 2:  # eight products of 4 by 8 bits fit in 16
        return dot_shorts(b, isa, total, b.add(*(_multiply_bytes(b, isa, *pair) for pair in pairs)), SHORTS(1))
    for code, value in _split_odd_and_even(b, *pairs[0]):
        total = dot_shorts(b, isa, total, code, value)
    return total


def dot_shorts(b: Ir, isa: Isa, total: Ir, x: Ir, y: Ir) -> Ir:
    """Add to each lane of `total` the dot product of two int16 of `x` and of `y`."""
    if "vnni" in isa.name:
        return _vnni(b, isa, "vpdpwssd", total, x, y)
    if X86:
        name, width = ("avx2", 256) if isa.name == "avx2" else ("sse2", 128)
        return b.add(total, _call_in_slices(b, f"llvm.x86.{name}.pmadd.wd", width, I32, (x, I16), (y, I16)))
    return b.add(total, b.add(*(b.mul(_widen(b, x, odd), _widen(b, y, odd)) for odd in (0, 1))))


@make_lanewise_function
def float_dot(b: Ir, total: Ir, weights: Ir, inputs: Ir) -> Ir:
    """Add to `total` the product of each lane's float32, or the dot product of its two bfloat16."""
    if weights.type == FLOATS:
        return multiply_add(b, inputs, weights, total)
    return call(b, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, total, weights, inputs)


def _vnni(b: Ir, isa: Isa, name: str, *vectors: Ir) -> Ir:
    width = 512 if "avx512f" in isa.features else 256
    return _call_in_slices(b, f"llvm.x86.avx512.{name}.{width}", width, I32, *((vector, I32) for vector in vectors))


def _dot_neon(b: Ir, total: Ir, codes: Ir, values: Ir, wide: bool) -> Ir:
    def sdot(sums: Ir, x: Ir) -> Ir:
        return _call_in_slices(b, "llvm.aarch64.neon.sdot.v4i32.v16i8", 128, I32, (sums, I32), (x, I8), (values, I8))

    if not wide:
        return sdot(total, codes)
    top_bits = BYTES(-128)  # sdot takes signed bytes: c * x = (c - 128) * x - (-128) * x
    return b.sub(sdot(total, b.xor(codes, top_bits)), sdot(INTS(0), top_bits))


def _widen(b: Ir, shorts: Ir, odd: int) -> Ir:
    return b.sext(shuffle(b, shorts, shorts, range(odd, 2 * LANES, 2)), INTS)


def _split_odd_and_even(b: Ir, codes: Ir, values: Ir) -> list[tuple[Ir, Ir]]:
    """Return the odd bytes of both operands as 16-bit lanes, and then the even ones."""
    codes = b.bitcast(codes, SHORTS)
    values = b.bitcast(values, SHORTS)
    byte = SHORTS(8)
    odd = b.lshr(codes, byte), b.ashr(values, byte)
    return [odd, (b.and_(codes, SHORTS(0xFF)), b.ashr(b.shl(values, byte), byte))]


def _multiply_bytes(b: Ir, isa: Isa, codes: Ir, values: Ir) -> Ir:
    """Return the sums of adjacent products, in 16 bits."""
    if isa.name == "avx2":
        return _call_in_slices(b, "llvm.x86.avx2.pmadd.ub.sw", 256, I16, (codes, I8), (values, I8))
    return b.add(*(b.mul(*pair) for pair in _split_odd_and_even(b, codes, values)))


def _call_in_slices(b: Ir, name: str, width: int, result: Ir, *operands: tuple[Ir, Ir]) -> Ir:
    """Apply an instruction of `width` bits to each slice of the 512-bit `operands`, each with its element type."""

    def get_slice(index: int, vector: Ir, element: Ir) -> Ir:
        vector = b.bitcast(vector, ir.VectorType(element, 512 // element.width))
        count = width // element.width
        return shuffle(b, vector, vector, range(index * count, (index + 1) * count))

    kind = ir.VectorType(result, width // result.width)
    results = [
        call(b, name, kind, *(get_slice(index, *operand) for operand in operands)) for index in range(512 // width)
    ]
    while len(results) > 1:
        results = [
            shuffle(b, results[i], results[i + 1], range(2 * results[i].type.count)) for i in range(0, len(results), 2)
        ]
    return results[0]
