"""Programmatic dependent launch (sm_90 and later): a kernel starts while its predecessor still runs.

Before `wait_for_predecessor`, a kernel may read only weights and the step's host inputs, and may write nothing. Every
program must call it, so that a kernel never ends before its predecessor.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def wait_for_predecessor(CHAINED: tl.constexpr) -> None:
    """Let the next kernel start, and block until the previous kernel's writes are visible."""
    if CHAINED:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def prefetch(pointers: tl.tensor, byte_count: tl.tensor) -> None:
    """Start loading `byte_count` bytes, a multiple of 16, from each of `pointers` into the L2 cache."""
    tl.inline_asm_elementwise(
        """{ .reg .pred first; .reg .b32 thread; mov.u32 thread, %tid.x; setp.eq.u32 first, thread, 0;
        @first cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0; }""",
        "=r,l,r", [pointers, byte_count], tl.int32, False, 1,
    )  # fmt: skip
