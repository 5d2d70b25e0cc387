"""Two products for one multiplication (Winograd 1968, "A new algorithm for inner product").

A byte of 4-bit codes, `low` and `high`, is multiplied by two inputs, `x` and `y`:

    (x + high) * (y + low) = x * low + y * high + x * y + low * high

The last two terms are summed once for a row and once for an output, and subtracted. That replaces a multiplication by
two additions, which is faster where half of the vector units cannot multiply. The sums stay exact.

The first factor must fit an unsigned byte and the second a signed one. So inputs are limited to `WINOGRAD_QMAX`, and
each row has a second copy, in which they are shifted.
"""

from lowbit.backends.cpu.compiler.dots import add_dots, emit_over_tile
from lowbit.backends.cpu.compiler.language import Ir, Lowering, primitive
from lowbit.backends.cpu.compiler.tiles import INTS, LANES, make_lanewise_function, shuffle

WINOGRAD_QMAX = 120
_SHIFTS = WINOGRAD_QMAX, -8

shift_codes = make_lanewise_function(lambda b, codes: b.add(codes, INTS(list(_SHIFTS) * (LANES // 2))))


def _emit_row_terms(b: Ir, shifted: Ir) -> Ir:
    """Return `2 * x * y`, minus its value for a row of zeros, which the outputs' terms include."""
    neighbors = shuffle(b, shifted, shifted, [lane ^ 1 for lane in range(LANES)])
    return b.sub(b.mul(shifted, neighbors), INTS(_SHIFTS[0] * _SHIFTS[1]))


compute_row_terms = make_lanewise_function(_emit_row_terms)


@primitive
def winograd_dot(sums: Ir, words: Ir, inputs: Ir, _: Ir) -> Lowering:
    """Compute `dot` for shifted inputs and 4-bit codes."""

    def add_products(b: Ir, total: Ir, codes: list[Ir], values: list[Ir]) -> Ir:
        pairs = zip(reversed(codes), values, strict=True)
        unsigned, signed = (b.add(code, value) for code, value in pairs)
        return add_dots(inputs.isa, b, total, [unsigned], [signed])

    return sums, emit_over_tile(sums, words, inputs, 4, add_products)
