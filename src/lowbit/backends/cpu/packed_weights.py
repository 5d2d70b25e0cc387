"""Weights in the layout that the linear kernels read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from lowbit.backends.cpu.command_buffer import CommandBuffer, Count, Specialized, Tasks
from lowbit.backends.cpu.compiler.memory import FP8_GAIN
from lowbit.backends.cpu.compiler.tiles import LANES
from lowbit.backends.cpu.kernels.microkernels import Panels, sum_column_energy
from lowbit.backends.cpu.kernels.packing import PANEL_SIZE, Strided, pack_panels, reorder_panels
from lowbit.backends.cpu.kernels.rows import Rows
from lowbit.backends.cpu.thread_pool import SCRATCH_BYTES, ThreadPool
from lowbit.core.arrays import BFLOAT16, Array, ceil_div, round_up
from lowbit.core.errors import LowbitError
from lowbit.core.machine import reserve_memory
from lowbit.core.scheme import ActivationQuantization, Scheme
from lowbit.core.weight import Weight
from lowbit.graph.backend import Precision

GROUPED_INT8_INPUTS = "int8 inputs in groups"

_ARENA_BYTES = 256 << 20
_INPUT_GROUP_SIZE = 128  # where the fast path quantizes inputs that the checkpoint leaves as floats
_MAX_INPUTS = 131_000  # an int32 holds the sum of this many products of bytes
assert 4 * _MAX_INPUTS * PANEL_SIZE < SCRATCH_BYTES


@dataclass(frozen=True)
class Layout:
    """The properties that weights must share to be read by one kernel call."""

    scheme: Scheme
    columns: int
    codes: np.dtype[Any]
    scales: np.dtype[Any]
    has_zeros: bool
    scale_size: int
    """Inputs for each scale, padded. 0 if a row has one scale."""
    scale_count: int
    is_reordered: bool

    @classmethod
    def from_weight(cls, weight: Weight) -> "Layout":
        scales = np.ones((1, 1), np.float32) if weight.scales is None else weight.scales
        count = scales.shape[1]
        size = (weight.scheme.group_size or 0) if count > 1 else 0
        is_reordered = count > 1 and (weight.group_index is not None or size % LANES != 0)
        if is_reordered:  # groups become contiguous, and all as large as the largest
            size = round_up(int(np.bincount(weight.get_input_groups()).max()), LANES)
        has_zeros = weight.zeros is not None
        return cls(
            weight.scheme, weight.columns, weight.codes.dtype, scales.dtype, has_zeros, size, count, is_reordered
        )


@dataclass(frozen=True)
class PackedMatrices:
    """One or more matrices of one shape. Each is one or more layers, which start on panel boundaries."""

    panels: Panels
    scheme: Scheme
    activations: ActivationQuantization | None
    """The quantization of the inputs: as the checkpoint declares it, or as the fast path chose it."""
    uses_winograd: bool
    """Whether each quantized row has a shifted copy, for `kernels/winograd.py`."""
    is_bfloat16: bool
    """Whether inputs are rounded to bfloat16, and read two to a word, like the weights."""
    num_columns: int
    """The count of inputs, with padding."""
    group_size: int
    """Inputs that are summed before a scale is applied."""
    orders: Rows
    static_quantization: Array
    """float32 [matrices, 2], the static scale and zero point."""
    outputs: list[tuple[int, int]]
    """The first column and the count of columns of each layer."""
    bias: Array
    """float32 [matrices, 64 * panels], which `panels` reads unless no layer needs it."""
    column_energy: Array
    """float32 [matrices, num_columns], for `kernels/outliers.py`. Empty unless the fast path chose `activations`."""

    @property
    def stored_bytes(self) -> int:
        return int(self.panels.codes.nbytes + self.panels.scales.nbytes + self.panels.zeros.nbytes)


def can_fuse(a: Weight, b: Weight) -> bool:
    return a.has_same_input_format(b) and Layout.from_weight(a) == Layout.from_weight(b)


class Packer:
    def __init__(self, pool: ThreadPool, precision: Precision) -> None:
        self.pool = pool
        self.precision = precision
        permits_bfloat16 = not precision.reference and (precision.weight_only or precision.bfloat16)
        self._allows_bfloat16 = permits_bfloat16 and pool.isa.has_fast_bfloat16
        self.input_kinds: set[str] = set()
        """Descriptions of the input types of the layers that have been packed."""
        self.has_int8_head = False
        self._free = np.empty(0, np.uint8)
        self._no_bias = Rows(self.allocate(PANEL_SIZE, np.float32), 0, PANEL_SIZE)

    def allocate(self, count: int, dtype: DTypeLike) -> Array:
        """Return zeros on huge pages, with padding so that a kernel may read one vector past the end."""
        size = count * np.dtype(dtype).itemsize
        padded_size = round_up(size + 64, 64)
        if padded_size > len(self._free):
            self._free = reserve_memory(max(padded_size, _ARENA_BYTES))
        array = self._free[:size].view(dtype)
        self._free = self._free[padded_size:]
        return array

    def pack(
        self, matrices: Sequence[Sequence[Weight]], *, interleave: bool = False, exact: bool = False
    ) -> PackedMatrices:
        """Pack `matrices`, each of which is layers that satisfy `can_fuse`.

        With `interleave`, each is two layers, and a panel has 32 outputs of both. With `exact`, the inputs of float
        weights are never rounded to bfloat16.
        """
        first_layer = matrices[0][0]
        layout = Layout.from_weight(first_layer)
        scheme = layout.scheme
        activations, group_size, num_columns = self._plan_inputs(first_layer, layout)
        has_grouped_inputs = activations is not None and not scheme.activations
        needs_float32 = exact or activations or num_columns % 2
        is_bfloat16 = self._allows_bfloat16 and layout.codes == BFLOAT16 and not needs_float32
        float_description = "float inputs rounded to bfloat16" if is_bfloat16 else "float inputs"
        self.input_kinds.add(GROUPED_INT8_INPUTS if has_grouped_inputs else str(activations or float_description))
        fields_per_word = 32 // scheme.bits if scheme.kind == "int" or is_bfloat16 else 1
        num_steps = num_columns // fields_per_word
        run_length = PANEL_SIZE // 2 if interleave else PANEL_SIZE
        starts, num_panels = _assign_outputs(matrices[0], interleave)

        def allocate_panels(depth: int, dtype: DTypeLike) -> Array:
            shape = len(matrices), num_panels, depth * PANEL_SIZE
            return self.allocate(math.prod(shape), dtype).reshape(shape)

        codes = allocate_panels(num_steps, np.uint32 if is_bfloat16 else layout.codes)
        scales = allocate_panels(layout.scale_count, layout.scales)
        zeros = allocate_panels(layout.scale_count * layout.has_zeros, np.uint8)
        bias = allocate_panels(1, np.float32)
        orders = np.full((len(matrices), num_columns if layout.is_reordered else 1), -1, np.int32)
        commands = CommandBuffer(self.pool.isa)
        for index, layers in enumerate(matrices):
            for layer, start in zip(layers, starts, strict=True):
                panel, lane = divmod(start, PANEL_SIZE)
                for source, target in zip(_list_arrays(layer, is_bfloat16), (codes, scales, zeros, bias), strict=True):
                    if source is not None:
                        _record_copy(commands, source, run_length, target[index, panel:, lane:])
            if layout.is_reordered:
                _sort_groups(layers[0].get_input_groups(), layout.scale_size, orders[index])
                arguments = _view_bits(codes[index]), num_steps, orders[index], fields_per_word, scheme.bits
                commands.add_kernel(reorder_panels, Tasks(Count.from_value(num_panels)), *arguments)

        has_bias = any(layer.bias is not None or layer.input_zero for layers in matrices for layer in layers)
        panels = Panels(
            codes=codes,
            scales=scales,
            zeros=zeros,
            bias=Rows(bias, PANEL_SIZE, PANEL_SIZE) if has_bias else self._no_bias,
            panels_per_matrix=num_panels,
            panel_bytes=codes[0, 0].nbytes,
            num_groups=num_columns // group_size,
            steps_per_group=group_size // fields_per_word,
            scale_count=layout.scale_count,
            groups_per_scale=(layout.scale_size or num_columns) // group_size,
            gain=FP8_GAIN if scheme.kind == "fp8" else 1.0,
            bits=Specialized(32 if is_bfloat16 else scheme.bits),
            has_zeros=Specialized(layout.has_zeros),
        )
        num_energies = len(matrices) * num_columns if has_grouped_inputs else 0
        column_energy = self.allocate(num_energies, np.float32).reshape(len(matrices), -1)
        if has_grouped_inputs:
            tasks = Tasks(Count.from_value(len(matrices)))
            commands.add_kernel(sum_column_energy, tasks, panels, Rows.from_array(column_energy))
        self.pool.run(commands.finish())
        static_quantization = [(layers[0].input_scale, layers[0].input_zero) for layers in matrices]
        return PackedMatrices(
            panels=panels,
            scheme=scheme,
            activations=activations,
            uses_winograd=has_grouped_inputs and self.pool.isa.prefers_winograd and scheme.bits == 4,
            is_bfloat16=is_bfloat16,
            num_columns=num_columns,
            group_size=group_size,
            orders=Rows(orders, orders.shape[1], num_columns if layout.is_reordered else 0),
            static_quantization=np.array(static_quantization, np.float32),
            outputs=[(start, layer.rows) for start, layer in zip(starts, matrices[0], strict=True)],
            bias=bias.reshape(len(matrices), -1),
            column_energy=column_energy,
        )

    def _plan_inputs(self, weight: Weight, layout: Layout) -> tuple[ActivationQuantization | None, int, int]:
        """Return the inputs' quantization, the size of a group that is summed at once, and their padded count."""
        scheme = layout.scheme
        activations = None if self.precision.reference else scheme.activations
        inputs_per_scale = (activations.group_size or 0) if activations else 0
        if inputs_per_scale % LANES or (inputs_per_scale and layout.is_reordered):
            raise LowbitError(f"{weight.name}: {scheme} cannot run as declared. Use dtype='float32'.")
        if scheme.kind == "int" and not self.precision.reference and not activations:
            inputs_per_scale = math.gcd(_INPUT_GROUP_SIZE, layout.scale_size)
            activations = ActivationQuantization("int", group_size=inputs_per_scale)
        num_inputs = layout.scale_size * layout.scale_count if layout.is_reordered else layout.columns
        if num_inputs > _MAX_INPUTS:
            raise LowbitError(f"{weight.name} has {num_inputs} inputs with padding, and the limit is {_MAX_INPUTS}.")
        row_size = num_inputs if scheme.kind == "float" else round_up(num_inputs, LANES)
        group_size = math.gcd(layout.scale_size, inputs_per_scale) or row_size
        return activations, group_size, round_up(num_inputs, group_size)


def _assign_outputs(layers: Sequence[Weight], interleave: bool) -> tuple[list[int], int]:
    """Return the first output column of each layer, and the count of panels."""
    if interleave:
        return [0, PANEL_SIZE // 2], ceil_div(layers[0].rows, PANEL_SIZE // 2)
    *starts, stop = accumulate((round_up(layer.rows, PANEL_SIZE) for layer in layers), initial=0)
    return starts, stop // PANEL_SIZE


def _list_arrays(layer: Weight, is_bfloat16: bool) -> list[Array | None]:
    """Return the codes, scales, zero points and bias of `layer`, each with one row for each output."""
    codes = np.ascontiguousarray(layer.codes).view(np.uint32) if is_bfloat16 else layer.codes
    scales = np.ones((layer.rows, 1), np.float32) if layer.scales is None else layer.scales
    return [codes, scales, layer.zeros, None if layer.bias is None else layer.bias[:, None]]


def _view_bits(array: Array) -> Array:
    return array.view(f"uint{8 * array.itemsize}")


def _record_copy(commands: CommandBuffer, source: Array, run_length: int, panels: Array) -> None:
    strided = Strided(_view_bits(source), *source.shape, *(stride // source.itemsize for stride in source.strides))
    tasks = Tasks(Count.from_value(ceil_div(len(source), run_length)))
    panel_stride = panels.strides[0] // panels.itemsize
    commands.add_kernel(pack_panels, tasks, strided, run_length, _view_bits(panels), panel_stride)


def _sort_groups(groups: Array, size: int, order: Array) -> None:
    """Write the indices of the inputs of each group g to `order`, starting at `order[g * size]`."""
    inputs = np.argsort(groups, kind="stable")
    ordered = groups[inputs]
    order[ordered * size + np.arange(len(inputs)) - np.searchsorted(ordered, ordered)] = inputs
