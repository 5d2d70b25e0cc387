"""Typed pointers, and the atomic operations that synchronize threads."""

import operator

from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from lowbit.backends.cpu.compiler.language import (
    F32,
    I8,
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
from lowbit.backends.cpu.isa import ARM, X86, Isa

# By NumPy's names. Narrow floats are raw bits until a tile widens them.
_ELEMENTS = {
    **dict.fromkeys(("int8", "uint8", "float8_e4m3fn"), I8),
    **dict.fromkeys(("int16", "uint16", "float16", "bfloat16"), I16),
    **dict.fromkeys(("int32", "uint32"), I32),
    "int64": I64,
    "float32": F32,
}


class PointerType(types.Type):  # type: ignore[misc]
    """It includes the instruction set, so that a kernel's signature determines its machine code."""

    def __init__(self, kind: str, isa: Isa) -> None:
        self.kind = kind
        self.isa = isa
        self.element = _ELEMENTS[kind]
        super().__init__(f"{kind}*{isa.name}")

    def at(self, builder: Ir, base: Ir, index: Ir, view: Ir = None) -> Ir:
        """Return the address of an element, as a pointer to `view`."""
        offset = I64(index) if isinstance(index, int) else convert(builder, index, I64)
        address = builder.gep(builder.bitcast(base, self.element.as_pointer()), [offset], source_etype=self.element)
        return builder.bitcast(address, (view or self.element).as_pointer())

    def read(self, builder: Ir, base: Ir, index: Ir, view: Ir = None) -> Ir:
        return builder.load(self.at(builder, base, index, view), align=1, typ=view or self.element)

    def write(self, builder: Ir, base: Ir, index: Ir, value: Ir) -> None:
        builder.store(value, self.at(builder, base, index, value.type), align=1)


register_model(PointerType)(lambda manager, pointer: models.PrimitiveModel(manager, pointer, I8.as_pointer()))


def _advance(pointer: Ir, _: Ir) -> Lowering:
    return pointer, lambda b, base, count: pointer.at(b, base, count, I8)


def _get(pointer: Ir, _: Ir) -> Lowering:
    if pointer.kind == "float32":
        return types.float32, pointer.read
    return types.int64, lambda b, base, index: convert(b, pointer.read(b, base, index), I64)


def _set(pointer: Ir, _: Ir, __: Ir) -> Lowering:
    return types.void, lambda b, base, index, value: pointer.write(b, base, index, convert(b, value, pointer.element))


define_operator(operator.add, _advance, PointerType, types.Integer)
define_operator(operator.iadd, _advance, PointerType, types.Integer)
define_operator(operator.getitem, _get, PointerType, types.Integer)
define_operator(operator.setitem, _set, PointerType, types.Integer, types.Number)


@primitive
def view(pointer: Ir, like: Ir) -> Lowering:
    """Cast `pointer` to the element type of `like`, which is a pointer or a type's name."""
    kind = like.kind if isinstance(like, PointerType) else like.literal_value
    return PointerType(kind, pointer.isa), lambda b, base, _: base


@primitive
def prefetch(_: Ir) -> Lowering:
    """Prefetch a cache line. Any address is safe."""
    return types.void, lambda b, base: call(b, "llvm.prefetch.p0", ir.VoidType(), base, I32(0), I32(3), I32(1))


@primitive
def acquire(pointer: Ir) -> Lowering:
    return types.int64, lambda b, base: b.load_atomic(pointer.at(b, base, 0), "acquire", 8, typ=I64)


@primitive
def release(pointer: Ir, _: Ir) -> Lowering:
    return types.void, lambda b, base, value: b.store_atomic(value, pointer.at(b, base, 0), "release", 8)


@primitive
def fetch_add(pointer: Ir, _: Ir) -> Lowering:
    return types.int64, lambda b, base, amount: b.atomic_rmw("add", pointer.at(b, base, 0), amount, "acq_rel")


@primitive
def compare_and_swap(pointer: Ir, _: Ir, __: Ir) -> Lowering:
    def emit(b: Ir, base: Ir, old: Ir, new: Ir) -> Ir:
        return b.extract_value(b.cmpxchg(pointer.at(b, base, 0), old, new, "acq_rel", "acquire"), 1)

    return types.boolean, emit


@primitive
def pause() -> Lowering:
    """Emit the spin-wait hint."""
    if X86:
        return types.void, lambda b: call(b, "llvm.x86.sse2.pause", ir.VoidType())
    return types.void, lambda b: call(b, "llvm.aarch64.isb", ir.VoidType(), I32(15)) if ARM else None


@primitive
def cast_to_pointer(_: Ir, like: Ir) -> Lowering:
    """Cast an integer address to the type of the pointer `like`."""
    return like, lambda b, address, _: b.inttoptr(address, I8.as_pointer())


@primitive
def call_address(*_: Ir) -> Lowering:
    """Call the C function at an address, with integer and pointer arguments."""

    def emit(b: Ir, address: Ir, *values: Ir) -> None:
        signature = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        b.call(b.inttoptr(address, signature.as_pointer()), values)

    return types.void, emit
