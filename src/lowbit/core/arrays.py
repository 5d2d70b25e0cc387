"""Array types, and integers packed into 32-bit words."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT8 = np.dtype(ml_dtypes.float8_e4m3fn)


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def pack_fields(fields: Array, bits: int) -> Array:
    """Pack uint8 [..., K] into uint32 [..., ceil(K * bits / 32)], from the least significant bit. `bits` is 4 or 8."""
    if num_missing := -fields.shape[-1] % (32 // bits):
        fields = np.pad(fields, [(0, 0)] * (fields.ndim - 1) + [(0, num_missing)])
    fields = np.ascontiguousarray(fields, np.uint8)
    if bits == 4:
        pairs = fields.view(np.uint16)
        fields = (pairs | pairs >> 4).astype(np.uint8)
    return fields.view(np.uint32)


def unpack_fields(words: Array, bits: int, count: int) -> Array:
    """Return the first `count` fields along the last axis of 32-bit `words`, as uint8. `bits` is 2, 4 or 8."""
    octets = np.ascontiguousarray(words).view(np.uint8)
    fields = [(octets >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    return np.stack(fields, axis=-1).reshape(*words.shape[:-1], -1)[..., :count]
