"""From packed codes to 16-bit levels (codes less their zero point), which both 16-bit float types hold exactly.

Codes are packed in int16 items. Field `p` of item `j` is input `p * ITEMS + j` of its tile, so a 32-bit register holds
the two adjacent inputs that the tensor cores expect in it, and bfloat16 is decoded two values an instruction. Float16
takes the plain form of the same arithmetic, which Triton's interpreter can run.
"""

import triton
import triton.language as tl

PANEL = tl.constexpr(64)
"""Outputs whose codes and parameters are stored together."""


@triton.constexpr_function
def _get_assembly(kind: str, field: int) -> str:
    """PTX from two items ($1) and two offsets ($2) to two levels ($0). 0x4300 is 128, whose last bit is worth 1."""
    shift = field * (4 if kind == "int4" else 8)
    body = {
        "int4": "lop3.b32 a, a, 0x000f000f, 0x43004300, 0xea; fma.rn.bf16x2 $0, a, one, $2;",
        # Bfloat16 has room for seven bits, so the eighth selects between -128 and -256.
        "int8": """lop3.b32 b, a, 0x00800080, 0xc300c300, 0xea; lop3.b32 a, a, 0x007f007f, 0x43004300, 0xea;
            fma.rn.bf16x2 a, a, one, b; fma.rn.bf16x2 $0, a, one, $2;""",
        # The fields of E4M3 in bfloat16's positions read as 2**-120 of the value, subnormals included.
        "fp8": """shl.b32 b, a, 8; shl.b32 a, a, 4; and.b32 a, a, 0x07f007f0; lop3.b32 a, b, 0x80008000, a, 0xea;
            mov.b32 b, 0x7b807b80; mov.b32 one, 0x80008000; fma.rn.bf16x2 $0, a, b, one;""",
    }[kind]
    return f"{{ .reg .b32 a, b, one; mov.b32 one, 0x3f803f80; shr.b32 a, $1, {shift}; {body} }}"


@triton.jit
def decode_fp8(codes: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The fields of E4M3 in float16's positions read as 1/256 of the value, subnormals included."""
    bits = codes.to(tl.uint16)
    half = ((bits & 0x7F) << 7 | (bits & 0x80) << 8).to(tl.uint16).to(tl.float16, bitcast=True)
    return (half.to(tl.float32) * 256.0).to(dtype)


@triton.jit
def get_scale(parameters: tl.tensor) -> tl.tensor:
    """A parameter is a float32 scale whose last byte is replaced by the zero point."""
    return (parameters & -256).to(tl.float32, bitcast=True)


@triton.jit
def _decode_field(
    items: tl.tensor, parameters: tl.tensor, FIELD: tl.constexpr, KIND: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """Return the levels of one field of `items`. 8-bit integer codes are stored less 128, as signed bytes."""
    zero = parameters & 255
    if dtype == tl.bfloat16:
        if KIND == "int4":
            offset = (zero | 0xC300).to(tl.int16).to(dtype, bitcast=True)
        else:
            offset = (128 - zero).to(tl.float32).to(dtype)
        levels = tl.inline_asm_elementwise(_get_assembly(KIND, FIELD), "=r,r,r", [items, offset], tl.bfloat16, True, 2)
    elif KIND == "int4":
        levels = ((items >> 4 * FIELD & 15) - zero).to(dtype)
    elif KIND == "int8":
        levels = ((items >> 8 * FIELD).to(tl.int8) + (128 - zero)).to(dtype)
    else:
        levels = decode_fp8(items >> 8 * FIELD, dtype)
    return levels


@triton.jit
def decode_tile(
    items: tl.tensor, parameters: tl.tensor, parameter_pointers: tl.tensor, first_input: tl.tensor,
    ITEMS: tl.constexpr, FIELDS: tl.constexpr, KIND: tl.constexpr, dtype: tl.constexpr, GROUP: tl.constexpr,
    SCALE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return the levels [outputs, FIELDS * ITEMS] of a tile, times their scales if `SCALE`.

    `parameters` are those of `first_input`. Where a field can start another group, it loads that group's.
    """
    fields = ()  # type: tuple[tl.tensor, ...]
    for field in tl.static_range(FIELDS):
        if field > 0 and GROUP % (FIELDS * ITEMS) != 0 and field * ITEMS % (GROUP & -GROUP) == 0:
            parameters = tl.load(parameter_pointers + (first_input + field * ITEMS) // GROUP * PANEL)
        levels = _decode_field(items, parameters, field, KIND, dtype)
        fields += (levels * get_scale(parameters).to(dtype) if SCALE else levels,)
    if FIELDS == 2:
        joined = tl.permute(tl.join(fields[0], fields[1]), (0, 2, 1))
    else:
        joined = tl.permute(tl.join(tl.join(fields[0], fields[1]), tl.join(fields[2], fields[3])), (0, 3, 2, 1))
    return tl.reshape(joined, (items.shape[0], FIELDS * ITEMS))
