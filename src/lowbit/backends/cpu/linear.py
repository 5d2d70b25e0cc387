"""Recording linear layers. Dense layers, experts and MLA's heads differ only in their `MatmulWork`."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from lowbit.backends.cpu.command_buffer import (
    BufferRef,
    CommandBuffer,
    Count,
    MatmulCost,
    Specialized,
    Tasks,
    allocate_temporary,
)
from lowbit.backends.cpu.compiler.tiles import LANES
from lowbit.backends.cpu.elementwise import get_activation_id
from lowbit.backends.cpu.equalization import estimate_output_magnitudes
from lowbit.backends.cpu.kernels.activations import SILU
from lowbit.backends.cpu.kernels.linear import (
    ADD,
    GATE,
    GATE_BY_OTHER,
    STORE,
    Epilogue,
    Jobs,
    float_linear,
    integer_linear,
    reference_linear,
    winograd_linear,
)
from lowbit.backends.cpu.kernels.outliers import PAGE_ENTRIES, PAGE_WORDS, OutlierTable
from lowbit.backends.cpu.kernels.quantization import (
    InputQuantization,
    Inputs,
    copy_inputs,
    quantize_as_declared,
    quantize_in_groups,
    quantize_to_fp8,
)
from lowbit.backends.cpu.kernels.rows import Rows
from lowbit.backends.cpu.packed_weights import PackedMatrices, Packer, can_fuse
from lowbit.backends.cpu.sensitivity import measure_lost_channels
from lowbit.backends.cpu.tensor import Tensor
from lowbit.core.arrays import BFLOAT16, Array, ceil_div, round_up
from lowbit.core.weight import Weight
from lowbit.graph.specs import Activation

JOB_ROWS = 128
_NO_OUTLIERS = OutlierTable(np.zeros(1, np.int32), row_stride=0, page_stride=0, scale_size=1)


@dataclass(frozen=True)
class MatmulWork:
    """Which rows are multiplied by which matrix."""

    token_count: Count
    weight_fraction: float
    """The fraction of the matrices that one token is multiplied by."""
    row_count: Count
    jobs: BufferRef | Array
    job_count: Tasks
    matrices: BufferRef | Array
    sources: BufferRef | Array | None = None
    """The index of each row in the input. None is the identity."""
    targets: BufferRef | Array | None = None
    """The index of each row in the output. None is the identity."""


@functools.lru_cache(16)
def _make_dense_tables(max_rows: int, num_matrices: int) -> tuple[Array, Array]:
    jobs = [(matrix, start, JOB_ROWS) for start in range(0, max_rows, JOB_ROWS) for matrix in range(num_matrices)]
    return np.array(jobs, np.int32), np.zeros(max_rows, np.int32)


def make_dense_work(row_count: Count, num_matrices: int = 1) -> MatmulWork:
    """Return the work of multiplying every row by each of `num_matrices` matrices."""
    jobs, matrix_indices = _make_dense_tables(row_count.maximum, num_matrices)
    return MatmulWork(row_count, 1.0, row_count, jobs, Tasks(row_count, num_matrices, JOB_ROWS), matrix_indices)


def _get_row_indices(table: BufferRef | Array | None, work: MatmulWork) -> BufferRef | Array:
    return work.row_count.indices if table is None else table


class _Operands(NamedTuple):
    """The inputs as a linear kernel reads them. Only int8 values have `terms` and `outliers` of their own."""

    values: Rows
    terms: Rows
    outliers: OutlierTable = _NO_OUTLIERS


def _record_inputs(packed: PackedMatrices, work: MatmulWork, x: Tensor) -> _Operands:
    """Record whatever gathering, reordering, padding and quantization `x` needs for `packed`."""
    activations = packed.activations
    needs_copy = work.sources is not None or packed.orders.num_columns or packed.num_columns != x.num_columns
    if not (activations or packed.is_bfloat16 or needs_copy):
        return _Operands(x.rows, x.rows)
    inputs = Inputs(x.rows, _get_row_indices(work.sources, work), work.matrices, packed.orders)
    add_kernel = x.commands.add_kernel
    tasks = replace(x, count=work.row_count).row_tasks
    max_rows = work.row_count.maximum
    num_columns = round_up(packed.num_columns, LANES)
    num_copies = 2 if packed.uses_winograd else 1
    # The stride is never a power of two, at which a tile's rows would share cache sets.
    stride = round_up(num_columns, 128) * num_copies + 64
    dtype = np.int8 if activations and activations.kind == "int" else BFLOAT16 if packed.is_bfloat16 else np.float32
    out = Rows(allocate_temporary(max_rows, stride, dtype), stride, num_columns)
    if activations is None:
        add_kernel(copy_inputs, tasks, inputs, out)
        if packed.is_bfloat16:
            out = Rows(replace(out.data, dtype=np.dtype(np.uint32)), stride // 2, num_columns // 2)
        return _Operands(out, out)

    qmax = 0.0 if activations.static else float(activations.peak)
    quantization = InputQuantization(activations.group_size or num_columns, qmax, packed.static_quantization)
    if activations.kind == "fp8":
        add_kernel(quantize_to_fp8, tasks, inputs, out, quantization)
        return _Operands(out, out)
    num_terms = 2 * packed.panels.num_groups
    terms = Rows(allocate_temporary(max_rows, num_terms * num_copies), num_terms * num_copies, num_terms)
    bits = Specialized(packed.scheme.bits)
    if packed.scheme.activations:
        add_kernel(quantize_as_declared, tasks, inputs, out, quantization, packed.group_size, terms, bits)
        return _Operands(out, terms)

    outliers = OutlierTable(
        allocate_temporary(ceil_div(num_columns, PAGE_ENTRIES) * max_rows, PAGE_WORDS, np.int32),
        row_stride=PAGE_WORDS,
        page_stride=max_rows * PAGE_WORDS,
        scale_size=packed.group_size * packed.panels.groups_per_scale,
    )
    column_energy = Rows.from_array(packed.column_energy)
    constants = Specialized(packed.group_size), bits, Specialized(packed.uses_winograd)
    add_kernel(quantize_in_groups, tasks, inputs, out, terms, outliers, column_energy, *constants)
    return _Operands(out, terms, outliers)


def _select_kernel(packed: PackedMatrices) -> tuple[Callable[..., None], int]:
    """Return the linear kernel for `packed`, and its `MatmulCost.bits`."""
    if packed.scheme.kind != "int":
        return float_linear, 16 if packed.is_bfloat16 else 0
    if not packed.activations:
        return reference_linear, 0
    return winograd_linear if packed.uses_winograd else integer_linear, packed.scheme.bits


def record_matmul(
    packed: PackedMatrices,
    work: MatmulWork,
    x: Tensor,
    out: Tensor,
    epilogue_kind: int = STORE,
    other: Tensor | None = None,
    scale: float = 1.0,
    shifts: tuple[int, int] = (0, 0),
    activation_id: int = SILU,
) -> Tensor:
    """Record `out = epilogue(x @ packed.T + bias)`, and return `out`."""
    commands = x.commands
    if packed.activations and not packed.scheme.activations:
        if commands.float_inputs:
            packed = replace(packed, activations=None, uses_winograd=False)
        elif x.magnitudes is not None:
            commands.lost_fractions.append(measure_lost_channels(packed, x.magnitudes))
    kernel, bits = _select_kernel(packed)
    operands = _record_inputs(packed, work, x)
    jobs = Jobs(work.jobs, work.row_count.cell, _get_row_indices(work.targets, work), *shifts)
    epilogue = Epilogue(epilogue_kind, activation_id, (other or out).rows, float(scale), out.rows)
    tasks = work.job_count._replace(multiplier=work.job_count.multiplier * packed.panels.panels_per_matrix)
    tile_shape = map(Specialized, commands.isa.linear_tile)
    commands.add_kernel(kernel, tasks, packed.panels, *operands, jobs, epilogue, *tile_shape)

    num_weights = len(packed.bias) * packed.num_columns * sum(size for _, size in packed.outputs)
    cost = MatmulCost(work.token_count, packed.stored_bytes, num_weights, work.weight_fraction, bits)
    commands.matmul_costs.append(cost)
    return out


def record_linear(packed: PackedMatrices, x: Tensor, residual: Tensor | None = None, scale: float = 1.0) -> Tensor:
    """Record `residual + scale * layer(x)`."""
    out = x.allocate_like(packed.outputs[0][1])
    if residual is None and scale == 1:
        return record_matmul(packed, make_dense_work(x.count), x, out)
    return record_matmul(packed, make_dense_work(x.count), x, out, ADD, residual or make_zeros_like(out), scale)


def make_zeros_like(x: Tensor) -> Tensor:
    return replace(x, data=np.zeros(x.num_columns + LANES, np.float32), stride=0)


def pack_linear(
    packer: Packer, matrices: Sequence[Sequence[Weight]], *, interleave: bool = False, exact: bool = False
) -> PackedMatrices:
    packed = packer.pack(matrices, interleave=interleave, exact=exact)
    if packed.activations and packed.static_quantization[:, 1].any():
        _fold_input_zeros(packer, packed, input_size=matrices[0][0].columns)
    return packed


def _fold_input_zeros(packer: Packer, packed: PackedMatrices, input_size: int) -> None:
    """Subtract from the bias what the inputs' zero point adds, which is the kernel's product for a row of zeros."""
    num_matrices, num_outputs = packed.bias.shape
    count = Count.from_value(num_matrices)
    jobs = np.stack([count.indices, count.indices, np.ones_like(count.indices)], axis=1)
    work = MatmulWork(count, 1.0, count, jobs, Tasks(count), count.indices)
    offsets = np.zeros_like(packed.bias)
    out = Tensor(CommandBuffer(packer.pool.isa), count, num_outputs, offsets, num_outputs)
    record_matmul(packed, work, make_zeros_like(replace(out, num_columns=input_size)), out)
    packer.pool.run(out.commands.finish())
    packed.bias[:] -= offsets - packed.bias


def pack_projections(packer: Packer, weights: Sequence[Weight]) -> Callable[[Tensor], list[Tensor]]:
    """Return a function that records linear layers of one input, with one call for those that can be fused."""
    groups: list[list[int]] = []
    for index, weight in enumerate(weights):
        if members := next((members for members in groups if can_fuse(weights[members[0]], weight)), None):
            members.append(index)
        else:
            groups.append([index])
    packed_groups = [pack_linear(packer, [[weights[index] for index in members]]) for members in groups]
    magnitudes = [estimate_output_magnitudes(weight) for weight in weights]

    def record_projections(x: Tensor) -> list[Tensor]:
        results: dict[int, Tensor] = {}
        for members, packed in zip(groups, packed_groups, strict=True):
            out = x.allocate_like(round_up(sum(packed.outputs[-1]), LANES))
            record_matmul(packed, make_dense_work(x.count), x, out)
            for index, (start, size) in zip(members, packed.outputs, strict=True):
                results[index] = replace(out.slice_columns(start, size), magnitudes=magnitudes[index])
        return [results[index] for index in sorted(results)]

    return record_projections


class GatedProjection:
    """`activation(gate(x)) * up(x)` of one MLP, or of a bank of experts whose weights have the same layouts."""

    def __init__(self, packer: Packer, gates: Sequence[Weight], ups: Sequence[Weight], activation: Activation) -> None:
        self._size = ups[0].rows
        self._activation_id = get_activation_id(activation)
        self._magnitudes = estimate_output_magnitudes(ups[0])
        self._gate = None
        if can_fuse(gates[0], ups[0]):
            self._up = pack_linear(packer, list(zip(gates, ups, strict=True)), interleave=True)
        else:
            self._gate = pack_linear(packer, [[gate] for gate in gates])
            self._up = pack_linear(packer, [[up] for up in ups])

    def record(self, work: MatmulWork, x: Tensor) -> Tensor:
        out = replace(Tensor.allocate(x.commands, work.row_count, self._size), magnitudes=self._magnitudes)
        if self._gate is None:
            return record_matmul(self._up, work, x, out, GATE, activation_id=self._activation_id)
        gate = record_matmul(self._gate, work, x, out.allocate_like(out.num_columns))
        return record_matmul(self._up, work, x, out, GATE_BY_OTHER, gate, activation_id=self._activation_id)
