"""What a format's reader receives and returns: one layer's tensors, and the functions that decode them."""

import math
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from lowbit.core.arrays import Array, ceil_div
from lowbit.core.errors import LowbitError
from lowbit.core.scheme import Scheme
from lowbit.core.weight import Weight, WeightRef, WeightRole
from lowbit.formats.layouts.packing import get_field_bits
from lowbit.formats.safetensors.store import FLOAT_DTYPES, TensorStore

# The prefixes of the same module on disk in transformers 4, and in memory in transformers 5.
_RENAMED_PREFIXES = (
    ("visual.", "model.visual."),
    ("language_model.model.", "model.language_model."),
    ("model.", "model.language_model."),
)


@dataclass(frozen=True)
class StoredTensor:
    """A layer's tensor whose header has been validated. Its values are validated as they are read."""

    store: TensorStore
    name: str
    shape: tuple[int, ...]
    stack_index: int = 0

    def read_slice(self, rows: range, columns: range) -> Array:
        """Read a slice of the matrix that has all axes but the first flattened."""
        first_row = self.stack_index * self.shape[0]
        stack_rows = range(first_row + rows.start, first_row + rows.stop)
        return self.store.read_slice(self.name, math.prod(self.shape[1:]), stack_rows, columns)

    def read_all(self) -> Array:
        return self.read_slice(range(self.shape[0]), range(math.prod(self.shape[1:]))).reshape(self.shape)


@dataclass(frozen=True)
class LayerTensors:
    """The tensors of a layer of `rows` outputs and `columns` inputs, by the suffixes of their names.

    An `open_` method validates the header at once. What it returns reads and validates the values.
    """

    store: TensorStore
    name: str
    rows: int
    columns: int
    role: WeightRole = WeightRole.LINEAR
    stack_size: int | None = None
    """For a layer in a stack, the number of layers along the first axis of each tensor."""
    stack_index: int = 0

    @property
    def weight_name(self) -> str:
        return self.name if self.stack_size is None else f"{self.name}[{self.stack_index}]"

    @property
    def alias(self) -> str:
        """Another name that a config may use: the module's in the quantizer's memory, or in older or newer files."""
        layer, moe, suffix = self.name.partition(".block_sparse_moe.")
        # llm-compressor saves Mixtral's `mlp` under its old name, and leaves the targets as they were. Granite, which
        # has no `gate`, and older Mixtrals, whose experts are `w1` to `w3`, never had the name `mlp`.
        if moe and suffix.endswith("_proj") and self.store.has_prefix(f"{layer}{moe}gate"):
            return f"{layer}.mlp.{suffix}"
        if self.name.startswith("model.language_model."):
            return "model." + self.name.removeprefix("model.language_model.")
        for old_prefix, new_prefix in _RENAMED_PREFIXES:
            if self.name.startswith(new_prefix):
                return old_prefix + self.name.removeprefix(new_prefix)
            if self.name.startswith(old_prefix):
                return new_prefix + self.name.removeprefix(old_prefix)
        return self.name

    def matches_pattern(self, pattern: re.Pattern[str]) -> bool:
        # A pattern such as "model.*" names no submodule, and would match the vision encoder under its newer name.
        names_submodule = any(word in pattern.pattern for word in ("visual", "language_model", "layers"))
        may_use_alias = names_submodule or self.role == WeightRole.EXPERT
        return bool(pattern.match(self.name) or (may_use_alias and pattern.match(self.alias)))

    def get_tensor_name(self, suffix: str) -> str:
        if self.name not in self.store.entries:
            return f"{self.name}.{suffix}"
        # A stack that is itself a parameter has its scales beside it: `down_proj` and `down_proj_scale_inv`.
        return self.name + f"_{suffix}".removeprefix("_weight")

    def has_tensor(self, suffix: str) -> bool:
        return self.get_tensor_name(suffix) in self.store.entries

    def get_dtype(self, suffix: str) -> str:
        return self.store.get_entry(self.get_tensor_name(suffix)).dtype

    def count_values(self, suffix: str) -> int:
        """Return the number of this layer's values in the tensor. One value may apply to a whole stack."""
        shape = self.store.get_entry(self.get_tensor_name(suffix)).shape
        return ceil_div(math.prod(shape), self.stack_size or 1)

    def count_groups(self, group_size: int | None) -> int:
        return ceil_div(self.columns, group_size or self.columns)

    def make_error(self, suffix: str, problem: str, hint: str = "") -> LowbitError:
        return self.store.make_error(self.get_tensor_name(suffix), problem, hint)

    def open_tensor(self, suffix: str, dtypes: Collection[str], *shape: int) -> StoredTensor:
        name = self.get_tensor_name(suffix)
        if self.stack_size is None or math.prod(self.store.get_entry(name).shape) == 1:
            self.store.check_entry(name, dtypes, shape)
            return StoredTensor(self.store, name, shape)
        self.store.check_entry(name, dtypes, (self.stack_size, *shape))
        return StoredTensor(self.store, name, shape, self.stack_index)

    def open_optional(self, suffix: str, dtypes: Collection[str], *shape: int) -> StoredTensor | None:
        return self.open_tensor(suffix, dtypes, *shape) if self.has_tensor(suffix) else None

    def open_words(self, suffix: str, *shape: int) -> StoredTensor:
        return self.open_tensor(suffix, ("I32", "U32"), *shape)

    def open_scales(self, suffix: str, block_rows: int | None, group_size: int | None) -> Callable[[], Array]:
        """Return a reader of [N, groups], from one stored scale per group and `block_rows` outputs (None is all)."""
        block_rows = min(block_rows or self.rows, self.rows)
        num_groups = self.count_groups(group_size)
        scales = self.open_tensor(suffix, FLOAT_DTYPES, ceil_div(self.rows, block_rows), num_groups)
        if block_rows in (1, self.rows):
            return lambda: np.broadcast_to(scales.read_all(), (self.rows, num_groups))
        return lambda: scales.read_all().repeat(block_rows, axis=0)[: self.rows]

    def open_input_scale(self, scale_suffix: str, zero_suffix: str | None = None) -> Callable[[], tuple[float, int]]:
        """Return a reader of the static scale and zero point of the layer's inputs."""
        scales = self.open_tensor(scale_suffix, FLOAT_DTYPES, 1)
        zeros = self.open_tensor(zero_suffix, ("I8", "I32", "I64", *FLOAT_DTYPES), 1) if zero_suffix else None

        def read_input_scale() -> tuple[float, int]:
            scale = float(scales.read_all()[0])
            zero = float(zeros.read_all()[0]) if zeros else 0.0
            if scale <= 0:
                raise self.make_error(scale_suffix, f"is {scale}, but must be above zero", "Calibrate the model again")
            if zero_suffix and not (zero.is_integer() and -128 <= zero <= 127):
                problem = f"is {zero}, but must be an integer from -128 to 127"
                raise self.make_error(zero_suffix, problem, "Calibrate the model again")
            return scale, int(zero)

        return read_input_scale

    def open_group_index(
        self, suffix: str, group_size: int | None, unset_value: int | None = None
    ) -> Callable[[], Array | None]:
        """Return a reader of each input's group. It gives None if they are in order, or all are `unset_value`."""
        tensor = self.open_tensor(suffix, ("I32", "I64"), self.columns)

        def read_group_index() -> Array | None:
            group_index = tensor.read_all()
            in_order = np.arange(self.columns, dtype=np.int32) // min(group_size or self.columns, self.columns)
            is_unset = unset_value is not None and (group_index == unset_value).all()
            if is_unset or np.array_equal(group_index, in_order):
                return None
            if not np.array_equal(np.sort(group_index), in_order):
                problem = f"does not put {group_size or 'all'} inputs in each group from 0 to {in_order[-1]}"
                raise self.make_error(suffix, problem)
            return group_index.astype(np.int32)

        return read_group_index


@dataclass(frozen=True)
class StoredLayer:
    """The functions that read each field of a layer's `Weight`.

    Codes and biases are read for a slice. The scales and zero points are far smaller, and are read for the whole layer.
    """

    scheme: Scheme
    """With the bits that a code has on disk."""
    read_codes: Callable[[range, range], Array]
    """Returns `Weight.codes` for a range of outputs and a range of inputs."""
    read_scales: Callable[[], Array | None] = lambda: None
    read_zeros: Callable[[], Array | None] = lambda: None
    read_group_index: Callable[[], Array | None] = lambda: None
    read_input_scale: Callable[[], tuple[float, int]] = lambda: (1.0, 0)
    read_bias: Callable[[range], Array | None] | None = None
    """Set by a reader only if the format stores the bias in its own way."""

    def make_ref(self, tensors: LayerTensors) -> WeightRef:
        scheme = _normalize_scheme(self.scheme, tensors.columns)

        def load_slice(rows: range, columns: range) -> Weight:
            groups = scheme.get_group_slice(columns.start, columns.stop)
            scales = self.read_scales()
            zeros = None if scales is None else self._read_field_zeros(scales.shape)
            input_scale, input_zero = self.read_input_scale()
            return Weight(
                tensors.weight_name,
                scheme,
                len(columns),
                codes=self.read_codes(rows, columns),
                scales=None if scales is None else scales[rows.start : rows.stop, groups],
                zeros=None if zeros is None else zeros[rows.start : rows.stop, groups],
                group_index=self.read_group_index(),
                bias=self.read_bias(rows) if self.read_bias and columns.start == 0 else None,
                input_scale=input_scale,
                input_zero=input_zero,
            )

        return WeightRef(
            tensors.weight_name,
            tensors.role,
            scheme,
            tensors.rows,
            tensors.columns,
            scheme.estimate_bytes(tensors.rows, tensors.columns),
            load_slice,
            has_scattered_groups=lambda: self.read_group_index() is not None,
        )

    def _read_field_zeros(self, shape: tuple[int, ...]) -> Array | None:
        """Return the zero points, or None, for the faster kernels, if all are the midpoint of a 4- or 8-bit field."""
        zeros = self.read_zeros()
        if self.scheme.kind != "int":
            return None
        field_bits = get_field_bits(self.scheme.bits)
        if zeros is None:
            return None if self.scheme.bits == field_bits else np.full(shape, 2 ** (self.scheme.bits - 1), np.uint8)
        return None if (zeros == 2 ** (field_bits - 1)).all() else zeros


class Reader(Protocol):
    """One checkpoint format, with its settings parsed and validated."""

    name: str
    weight_only: bool

    def open_layer(self, tensors: LayerTensors) -> StoredLayer | None:
        """Validate the layer's headers. Return None if its tensors show that it is not quantized."""


def _normalize_scheme(scheme: Scheme, num_columns: int) -> Scheme:
    """Return the scheme in memory: codes have 4 or 8 bits, and a group larger than the layer is the whole row."""
    if scheme.kind == "int":
        scheme = replace(scheme, bits=get_field_bits(scheme.bits))
    if (scheme.group_size or 0) > num_columns:
        scheme = replace(scheme, group_size=None)
    if scheme.activations and (scheme.activations.group_size or 0) > num_columns:
        scheme = replace(scheme, activations=replace(scheme.activations, group_size=None))
    return scheme
