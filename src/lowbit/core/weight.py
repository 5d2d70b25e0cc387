"""A linear layer's in-memory representation, between all formats and all back ends, and lazy references to it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import StrEnum

import numpy as np

from lowbit.core.arrays import Array, ceil_div, unpack_fields
from lowbit.core.scheme import Scheme


@dataclass(frozen=True, eq=False)
class Weight:
    """`y = x @ W.T + bias`, with `W[n, k] = (code[n, k] - zeros[n, g]) * scales[n, g]` and `g` the group of input k.

    Arrays may be read-only views of a mapped file, with any strides. A back end copies what it keeps.
    """

    name: str
    scheme: Scheme
    columns: int
    codes: Array
    """Integers: uint32 [N, ceil(K * bits / 32)] of unsigned fields, as `pack_fields` makes. Otherwise [N, K]."""
    scales: Array | None = None
    """[N, groups] in float16, bfloat16 or float32, as stored. None for floats."""
    zeros: Array | None = None
    """uint8 [N, groups]. None is symmetric: 2 ** (bits - 1) for integers."""
    group_index: Array | None = None
    """int32 [K], the group of each input where groups are scattered (act-order)."""
    bias: Array | None = None
    """float32 [N]."""
    input_scale: float = 1.0
    input_zero: int = 0

    @classmethod
    def from_floats(cls, name: str, values: Array, bias: Array | None = None) -> Weight:
        return cls(name, Scheme("float", 8 * values.itemsize), values.shape[1], values, bias=bias)

    @property
    def rows(self) -> int:
        return len(self.codes)

    @property
    def codes_per_word(self) -> int:
        return 32 // self.scheme.bits if self.scheme.kind == "int" else 1

    def slice_rows(self, start: int, stop: int) -> Weight:
        """Return the layer that computes outputs `start` to `stop`. Nothing is copied."""
        per_output = (self.scales, self.zeros, self.bias)
        scales, zeros, bias = (None if array is None else array[start:stop] for array in per_output)
        return replace(self, codes=self.codes[start:stop], scales=scales, zeros=zeros, bias=bias)

    def slice_columns(self, start: int, stop: int) -> Weight:
        """Return the term for inputs `start` (aligned to a group and a word) to `stop`. Only the first has the bias."""
        groups = self.scheme.get_group_slice(start, stop)
        scales, zeros = (None if array is None else array[:, groups] for array in (self.scales, self.zeros))
        codes = self.codes[:, start // self.codes_per_word : ceil_div(stop, self.codes_per_word)]
        bias = None if start else self.bias
        return replace(self, columns=stop - start, codes=codes, scales=scales, zeros=zeros, bias=bias)

    def get_input_groups(self) -> Array:
        """Return the group of each input, [K]."""
        if self.group_index is not None:
            return self.group_index
        return np.arange(self.columns, dtype=np.int32) // (self.scheme.group_size or self.columns)

    def has_same_input_format(self, other: Weight) -> bool:
        """Return whether both layers group and quantize their inputs identically, so that they can be fused."""
        return (
            (self.scheme, self.columns) == (other.scheme, other.columns)
            and (self.input_scale, self.input_zero) == (other.input_scale, other.input_zero)
            and (
                self.group_index is other.group_index
                or np.array_equal(self.get_input_groups(), other.get_input_groups())
            )
        )

    def dequantize(self) -> Array:
        """Return `W` as float32 [N, K]."""
        if self.scales is None:
            return self.codes.astype(np.float32)
        groups = self.get_input_groups()
        if self.scheme.kind == "int":
            values = unpack_fields(self.codes, self.scheme.bits, self.columns).astype(np.float32)
            values -= 2 ** (self.scheme.bits - 1) if self.zeros is None else self.zeros[:, groups]
        else:
            values = self.codes.astype(np.float32)
        values *= self.scales.astype(np.float32)[:, groups]
        return values


class WeightRole(StrEnum):
    """What a model uses a matrix for. The model declares it, and nothing infers it from a name."""

    LINEAR = "linear"
    """A projection in a layer of the language model."""
    EXPERT = "expert"
    ROUTER = "router"
    EMBEDDING = "embedding"
    HEAD = "head"
    """The output projection. Where it is tied, it has the embedding's `name`."""
    ABSORBED = "absorbed"
    """MLA's `kv_b_proj`, which every back end holds as floats."""
    VISION = "vision"
    """A projection in a vision encoder or its merger."""
    VISION_EMBEDDING = "vision_embedding"
    """A vision encoder's patch convolution or position table, which is always float."""


@dataclass(frozen=True, eq=False)
class TensorRef:
    """An unread float tensor that is not a linear layer, such as a norm's weight."""

    name: str
    shape: tuple[int, ...]
    num_bytes: int
    load_tensor: Callable[[], Array]
    """Returns it in its stored type."""


@dataclass(frozen=True, eq=False)
class WeightRef:
    """An unread linear layer, or a slice of one. Making or slicing it reads no weights."""

    name: str
    role: WeightRole
    scheme: Scheme
    rows: int
    columns: int
    num_bytes: int
    """In memory, once loaded."""
    load_slice: Callable[[range, range], Weight]
    """Reads these outputs and inputs. Only a slice that starts at input 0 has the bias."""
    has_scattered_groups: Callable[[], bool] = lambda: False
    """Whether it is act-order, so that its inputs cannot be sliced. It may read the small group index."""
    declares_bias: bool = False
    """Whether the model's definition of the layer has a bias. A format can add one where it has none."""

    @classmethod
    def from_weight(cls, weight: Weight, role: WeightRole = WeightRole.LINEAR) -> WeightRef:
        def load_slice(rows: range, columns: range) -> Weight:
            sliced = weight.slice_rows(rows.start, rows.stop)
            return sliced if len(columns) == weight.columns else sliced.slice_columns(columns.start, columns.stop)

        num_bytes = sum(array.nbytes for array in (weight.codes, weight.scales, weight.zeros) if array is not None)
        is_scattered = weight.group_index is not None
        return cls(
            weight.name, role, weight.scheme, weight.rows, weight.columns, num_bytes, load_slice, lambda: is_scattered
        )

    def load_weight(self) -> Weight:
        return self.load_slice(range(self.rows), range(self.columns))

    def slice_weight(self, rows: range | None = None, columns: range | None = None) -> WeightRef:
        """`columns` must start a group and a word. None keeps all."""
        row_range = range(self.rows) if rows is None else rows
        column_range = range(self.columns) if columns is None else columns

        def load_slice(inner_rows: range, inner_columns: range) -> Weight:
            return self.load_slice(
                row_range[inner_rows.start : inner_rows.stop], column_range[inner_columns.start : inner_columns.stop]
            )

        num_bytes = self.num_bytes * len(row_range) * len(column_range) // (self.rows * self.columns)
        return replace(self, rows=len(row_range), columns=len(column_range), num_bytes=num_bytes, load_slice=load_slice)
