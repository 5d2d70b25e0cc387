"""The language of kernels: Numba, extended with pointer and tile types.

A kernel is a function `(first, last, scratch, *arguments)` that runs tasks `first` to `last` of a command, with
`scratch` as its thread's private memory. It allocates nothing and checks nothing.
"""

from collections.abc import Callable
from typing import Any, cast

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, type_callable

from lowbit.backends.cpu.compiler.translation import translate

Pointer = Any
"""The address of typed elements: `p + n`, `p[n]` and `p[n] = value`, as in C."""
Tile = Any
"""Rows and columns of 16-lane vectors, held in registers."""
Float32 = Any
"""A scalar. Python's own floats would widen the arithmetic to 64 bits."""
Constant = int
"""A number for which the kernel is specialized."""
Ir = Any
"""A value, type or builder of llvmlite's, or a type of Numba's."""
Lowering = tuple[Ir, Callable[..., Ir]]
"""An operation's result type, and `emit(builder, *values)`."""

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F16 = ir.HalfType()
F32 = ir.FloatType()


def compiled[Function: Callable[..., Any]](function: Function) -> Function:
    """Mark a kernel, or a function that is inlined into kernels. Python cannot call the result."""

    def lower(*arguments: Ir) -> Lowering:
        result = translate(function, arguments)

        def emit(context: Ir, builder: Ir, *values: Ir) -> Ir:
            context.add_linking_libs([result.library])
            return context.call_internal_no_propagate(builder, result.fndesc, result.signature, values)[1]

        return result.signature.return_type, emit

    wrapper = _intrinsic(function.__name__, lower)
    wrapper.function = function
    return cast(Function, wrapper)


def primitive(lower: Callable[..., Lowering]) -> Callable[..., Any]:
    """Return an operation, given a function from its arguments' types to its `Lowering`."""

    def with_context(*arguments: Ir) -> Lowering:
        result, emit = lower(*arguments)
        return result, lambda _, *operands: emit(*operands)

    return cast(Callable[..., Any], _intrinsic(lower.__name__, with_context))


def _intrinsic(name: str, lower: Callable[..., Lowering]) -> Any:
    def typer(_: Ir, *arguments: Ir) -> Ir:
        result, emit = lower(*arguments)

        def generate(context: Ir, builder: Ir, _: Ir, values: Ir) -> Ir:
            value = emit(context, builder, *cgutils.unpack_tuple(builder, values[0], len(arguments)))
            return context.get_dummy_value() if result is types.void else value

        return result(types.StarArgTuple.from_types(arguments)), generate

    typer.__name__ = name
    return intrinsic(prefer_literal=True)(typer)


def define_operator(operator: Callable[..., Any], lower: Callable[..., Lowering], *classes: Ir) -> None:
    """Overload `operator` for two or three operands of the Numba types `classes`."""

    def result(*operands: Ir) -> Ir:
        return lower(*operands)[0] if all(map(isinstance, operands, classes)) else None

    def generate(context: Ir, builder: Ir, signature: Ir, values: Ir) -> Ir:
        value = lower(*signature.args)[1](builder, *values)
        return context.get_dummy_value() if signature.return_type is types.void else value

    # Numba reads the typer's parameter list.
    typer = (lambda a, b: result(a, b)) if len(classes) == 2 else (lambda a, b, c: result(a, b, c))
    type_callable(operator)(lambda _: typer)
    lower_builtin(operator, *classes)(generate)


def call(builder: Ir, name: str, result: Ir, *values: Ir) -> Ir:
    """Emit a call of an LLVM intrinsic."""
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


def convert(builder: Ir, value: Ir, to: Ir) -> Ir:
    """Convert a scalar to the signed integer or float type `to`."""
    if value.type == to:
        return value
    if isinstance(to, ir.IntType):
        return builder.sext(value, to) if value.type.width < to.width else builder.trunc(value, to)
    return builder.sitofp(value, to) if isinstance(value.type, ir.IntType) else builder.fptrunc(value, to)
