"""The functions of `Activation`, on float32."""

import triton
import triton.language as tl


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        gate = tl.sigmoid(x)
    elif ACTIVATION == "gelu":
        gate = 0.5 + 0.5 * tl.erf(x * 0.5**0.5)
    else:
        tl.static_assert(ACTIVATION == "gelu_tanh")
        gate = tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))  # (1 + tanh(u)) / 2 is sigmoid(2u)
    return x * gate
