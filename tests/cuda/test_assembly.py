"""The inline PTX of the decoder, which Triton's interpreter cannot run, evaluated by the PTX manual's definitions."""

import re

import numpy as np
import pytest

from lowbit.backends.cuda.kernels.decoding import _get_assembly
from lowbit.core.arrays import BFLOAT16, FLOAT8


def apply_lookup_table(a, b, c, table):
    result = np.zeros_like(a & b & c)
    for bit in range(32):
        index = (a >> bit & 1) << 2 | (b >> bit & 1) << 1 | c >> bit & 1
        result |= (table >> index & 1) << bit
    return result


def multiply_add_pairs(*registers):
    a, b, c = (register.view(BFLOAT16).astype(np.float64) for register in registers)
    return (a * b + c).astype(BFLOAT16).view(np.uint32)


INSTRUCTIONS = {
    "mov.b32": lambda a: a,
    "and.b32": np.bitwise_and,
    "shl.b32": np.left_shift,
    "shr.b32": np.right_shift,
    "lop3.b32": apply_lookup_table,
    "fma.rn.bf16x2": multiply_add_pairs,
}


def run_assembly(text, items, offsets):
    registers = {"$1": items.view(np.uint32), "$2": offsets.view(np.uint32)}
    for statement in text.strip("{ }").split(";")[1:-1]:
        name, destination, *operands = re.findall(r"[$\w.]+", statement)
        values = (registers[x] if x in registers else np.full_like(registers["$1"], int(x, 0)) for x in operands)
        registers[destination] = INSTRUCTIONS[name](*values)
    return registers["$0"].view(BFLOAT16).astype(np.float32)


@pytest.mark.parametrize(
    ("kind", "field"), [*(("int4", i) for i in range(4)), ("int8", 0), ("int8", 1), ("fp8", 0), ("fp8", 1)]
)
def test_assembly_decodes_every_item(kind, field):
    rng = np.random.default_rng(0)
    items = rng.permutation(2**16).astype(np.uint16)
    bits = 4 if kind == "int4" else 8
    codes = (items >> bits * field & 2**bits - 1).astype(np.uint8)
    zeros = rng.integers(2**bits, size=len(items))
    offsets, expected = {
        "int4": (-128 - zeros, codes - zeros),
        "int8": (128 - zeros, (codes ^ 128) - zeros),
        "fp8": (zeros, codes.view(FLOAT8).astype(np.float32)),
    }[kind]
    actual = run_assembly(_get_assembly(kind, field), items, offsets.astype(BFLOAT16))
    is_number = ~np.isnan(expected)
    assert np.array_equal(actual[is_number], expected[is_number])
