"""Kernel calls that are recorded once, with variable counts of rows, and replayed at every step."""

from __future__ import annotations

import ctypes
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from lowbit.backends.cpu.compiler.object_cache import ArgumentType, flatten_arguments, load_entry_point
from lowbit.backends.cpu.isa import Isa
from lowbit.backends.cpu.kernels.replay import COMMAND_WORDS
from lowbit.core.arrays import Array, round_up
from lowbit.core.machine import reserve_memory

PADDING_ROWS = 8  # a tile may read this far past the last row
_FLOAT_TYPES = float, np.floating


class Specialized(int):
    """A compile-time constant: the kernel is compiled for each value of this argument."""


@dataclass(eq=False)
class _Buffer:
    size: int
    padding: int
    """Bytes at its end that kernels may read, but never write."""
    address: int = 0


@dataclass(frozen=True)
class BufferRef:
    """An address in a temporary buffer, which lives from the first call that uses it to the last."""

    buffer: _Buffer
    dtype: np.dtype[Any]
    offset: int = 0

    def __add__(self, elements: int) -> BufferRef:
        return BufferRef(self.buffer, self.dtype, self.offset + elements * self.dtype.itemsize)


@dataclass(frozen=True, eq=False)
class Count:
    """A number that is read from `cell` during the replay, and never exceeds `maximum`."""

    maximum: int
    cell: Array = field(default_factory=lambda: np.zeros(1, np.int64))

    @classmethod
    def from_value(cls, value: int) -> Count:
        return cls(value, np.array([value], np.int64))

    @cached_property
    def indices(self) -> Array:
        return np.arange(self.maximum, dtype=np.int32)


class Tasks(NamedTuple):
    """`ceil(units / divisor) * multiplier` tasks, of which a thread claims `min_claim` to `max_claim` at once."""

    units: Count
    multiplier: int = 1
    divisor: int = 1
    min_claim: int = 1
    max_claim: int = 32


ONE_TASK = Tasks(Count.from_value(1))


def allocate_temporary(num_rows: int, stride: int, dtype: DTypeLike = np.float32) -> BufferRef:
    row_bytes = stride * np.dtype(dtype).itemsize
    size = round_up((num_rows + PADDING_ROWS) * row_bytes + 256, 64)
    return BufferRef(_Buffer(size, size - num_rows * row_bytes), np.dtype(dtype))


def _get_argument_type(value: Any) -> ArgumentType:
    if isinstance(value, tuple):
        return type(value)(*map(_get_argument_type, value))
    if isinstance(value, np.ndarray | BufferRef):
        return value.dtype.name
    if isinstance(value, Specialized):
        return int(value)
    return float if isinstance(value, _FLOAT_TYPES) else int


def encode_argument(value: Any) -> int:
    """Return `value` as the int64 that a kernel's entry point reads."""
    if isinstance(value, np.ndarray):
        return int(value.ctypes.data)
    if isinstance(value, BufferRef):
        return value.buffer.address + value.offset
    if isinstance(value, _FLOAT_TYPES):
        return int(np.float32(value).view(np.int32))
    return int(value) if isinstance(value, np.bool_) else operator.index(value)  # `int` would truncate other numbers


class MatmulCost(NamedTuple):
    """The cost of one recorded matrix multiplication."""

    token_count: Count
    stored_bytes: int
    num_weights: int
    weight_fraction: float
    """The fraction of the weights that one token is multiplied by."""
    bits: int
    """The weights' bits for integer arithmetic, 16 for bfloat16 arithmetic, and 0 for float32."""


class CommandBuffer:
    def __init__(self, isa: Isa, *, float_inputs: bool = False) -> None:
        """With `float_inputs`, linear layers round their inputs to int8 only where the checkpoint declares it."""
        self.isa = isa
        self.float_inputs = float_inputs
        self.lost_fractions: list[float] = []  # for `sensitivity.py`
        self.matmul_costs: list[MatmulCost] = []
        self._calls: list[list[Any]] = []  # it also keeps their arrays alive
        self._callbacks: list[Any] = []
        self._outputs: list[BufferRef | Array] = []

    def add_kernel(self, kernel: Any, tasks: Tasks, *arguments: Any) -> None:
        """Append a call. `arguments` are arrays and `BufferRef`s (as pointers), numbers, and named tuples of them."""
        entry = load_entry_point(kernel, tuple(map(_get_argument_type, arguments)), self.isa)
        self._append_call(entry, tasks, *flatten_arguments(arguments))

    def add_callback(self, function: Callable[[], None], *operands: BufferRef | Array) -> None:
        """Append a call of `function`, which must not raise. One thread calls it while the others wait."""
        callback = ctypes.CFUNCTYPE(None)(function)
        self._callbacks.append(callback)
        self._append_call(ctypes.cast(callback, ctypes.c_void_p).value, ONE_TASK, *operands)

    def _append_call(self, address: int | None, tasks: Tasks, *arguments: Any) -> None:
        """Append a command, whose header is ordered as `KERNEL` to `MAX_CLAIM` in `kernels/replay.py`."""
        header = address, tasks.units.cell, tasks.divisor, tasks.multiplier, tasks.min_claim, tasks.max_claim
        self._calls.append([*header, *arguments])

    @property
    def num_calls(self) -> int:
        return len(self._calls)

    def retain_output(self, data: BufferRef | Array) -> None:
        """Keep `data` valid after the last call."""
        self._outputs.append(data)

    def finish(self) -> Array:
        """Return the table of commands that `replay` reads. It is valid while this object is alive."""
        self._assign_addresses()
        table = np.zeros((len(self._calls), COMMAND_WORDS), np.int64)
        for row, call in zip(table, self._calls, strict=True):
            row[: len(call)] = [encode_argument(value) for value in call]
        return table

    def get_view(self, data: BufferRef | Array, shape: tuple[int, int]) -> Array:
        """Return a view of a retained output, after `finish`."""
        if isinstance(data, np.ndarray):
            return np.lib.stride_tricks.as_strided(data, shape, (shape[1] * data.itemsize, data.itemsize))
        return np.ndarray(shape, data.dtype, self._memory, encode_argument(data) - encode_argument(self._memory))

    def _assign_addresses(self) -> None:
        """Assign each buffer the lowest address range that no buffer with an overlapping lifetime uses."""
        lifetimes: dict[_Buffer, list[int]] = {}
        for index, call in enumerate([*self._calls, self._outputs]):
            for value in call:
                if isinstance(value, BufferRef):
                    lifetimes.setdefault(value.buffer, [index, index])[1] = index
        if not lifetimes:
            return
        live_buffers: list[_Buffer] = []
        for buffer, (first_use, _) in lifetimes.items():
            live_buffers = sorted(
                (other for other in live_buffers if lifetimes[other][1] >= first_use), key=lambda other: other.address
            )
            for other in live_buffers:
                if buffer.address + buffer.size <= other.address:
                    break
                buffer.address = other.address + other.size
            live_buffers.append(buffer)
        self._memory = reserve_memory(max(buffer.address + buffer.size for buffer in lifetimes))
        for buffer in lifetimes:
            buffer.address += encode_argument(self._memory)
