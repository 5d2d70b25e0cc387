"""Reordering and quantization of a matmul's inputs."""

import triton
import triton.language as tl

from lowbit.backends.cuda.kernels.chaining import wait_for_predecessor


@triton.jit
def _encode_fp8(values: tl.tensor) -> tl.tensor:
    size = tl.minimum(tl.abs(values), 448.0)
    exponent = tl.maximum(size, 2.0**-6).to(tl.int32, bitcast=True) & 0x7F800000
    large = (exponent + (20 << 23)).to(tl.float32, bitcast=True)  # adding it leaves three bits, rounded half to even
    bits = (((size + large) - large) * 2.0**-8).to(tl.float16).to(tl.uint16, bitcast=True)
    return (bits >> 7 | tl.where(values < 0, 0x80, 0)).to(tl.uint8)


@triton.jit(do_not_specialize=["row_count"])
def prepare_inputs(
    x: tl.tensor, out: tl.tensor, out_scales: tl.tensor, order: tl.tensor, static: tl.tensor, chosen: tl.tensor,
    slots: tl.tensor, row_count: tl.tensor, x_stride: tl.tensor, qmax: tl.tensor,
    COLUMNS: tl.constexpr, GROUP: tl.constexpr, KIND: tl.constexpr, FAN_OUT: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    BLOCK: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """Gather rows in the weights' `order`, and quantize them if `KIND` is set. Grid: (tiles of rows of `out`, groups).

    With `chosen`, a row is a token for one expert, whose index in the bank is `slots[expert]`, or -1.
    """
    wait_for_predecessor(CHAINED)
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    slot = row * 0 if chosen is None else tl.load(slots + tl.load(chosen + row, mask=row < row_count, other=0))
    is_live = (row < row_count) & (slot >= 0)
    within = tl.arange(0, BLOCK)[None, :]
    k = tl.program_id(1) * GROUP + within
    mask = is_live & (within < GROUP) & (k < COLUMNS)
    source = k if order is None else tl.load(order + slot * COLUMNS + k, mask=mask, other=-1)
    values = tl.load(x + row // FAN_OUT * x_stride + source, mask=mask & (source >= 0), other=0)
    if KIND is not None:
        values = values.to(tl.float32)
        if static is not None:
            scale, zero = (
                tl.load(static + 2 * slot, mask=is_live, other=1),
                tl.load(static + 2 * slot + 1, mask=is_live),
            )
        else:
            scale, zero = tl.div_rn(tl.max(tl.abs(values), 1)[:, None], qmax), 0.0
            scale = tl.where(scale == 0, 1.0, scale)
        nan_marker = tl.sum(values * 0.0, 1)[:, None]  # codes cannot carry a NaN, so the scale does
        tl.store(out_scales + row * tl.num_programs(1) + tl.program_id(1), scale + nan_marker, mask=is_live)
        values = tl.div_rn(values, scale)
        if KIND == "fp8":
            values = _encode_fp8(values)
        else:
            values = tl.clamp(values + zero, -128.0, 127.0)
            values = (values + 12582912.0) - 12582912.0  # 1.5 * 2**23 leaves no fraction, half to even
            values = tl.where(source >= 0, values, 0.0)  # padding must not take the zero point
    tl.store(out + row * COLUMNS + k, values, mask=mask)
