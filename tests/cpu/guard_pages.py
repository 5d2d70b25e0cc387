"""Gives every buffer that a kernel is passed separate memory, between two pages that cannot be accessed."""

import ctypes
import mmap
from dataclasses import dataclass, field

import numpy as np

from lowbit.backends.cpu import command_buffer, packed_weights, thread_pool
from lowbit.backends.cpu.command_buffer import BufferRef, CommandBuffer
from lowbit.core.arrays import round_up

POISON = 0xFF  # a NaN in every float type


@dataclass
class GuardedAllocator:
    """Each buffer's `aligned_edge`, "start" or "end", touches a guard page. Poison fills the gap at the other edge."""

    aligned_edge: str
    kernel_names: set = field(default_factory=set)
    poisoned_regions: list = field(default_factory=list)
    _copies: dict = field(default_factory=dict)  # by id, each array that owns memory, and its guarded copy

    def install(self, patch):
        add_kernel = CommandBuffer.add_kernel
        encode_argument = command_buffer.encode_argument
        get_view = CommandBuffer.get_view
        run_commands = thread_pool.ThreadPool.run

        def add_and_save_name(commands, kernel, *arguments):
            self.kernel_names.add(kernel.__name__)
            add_kernel(commands, kernel, *arguments)

        def encode_guarded(value):
            return self._get_copy_address(value) if isinstance(value, np.ndarray) else encode_argument(value)

        def run_on_copies(pool, commands):
            for original, copy in self._copies.values():
                copy[:] = original
            run_commands(pool, commands)
            for original, copy in self._copies.values():
                if not np.array_equal(original, copy):  # some are read-only
                    original[:] = copy

        def get_guarded_view(commands, data, shape):
            if isinstance(data, np.ndarray):
                return get_view(commands, data, shape)
            return np.ndarray(shape, data.dtype, commands.memories[data.buffer], data.offset)

        patch.setattr(CommandBuffer, "add_kernel", add_and_save_name)
        patch.setattr(CommandBuffer, "_assign_addresses", lambda commands: self._assign_addresses(commands))
        patch.setattr(CommandBuffer, "get_view", get_guarded_view)
        patch.setattr(command_buffer, "encode_argument", encode_guarded)
        patch.setattr(thread_pool.ThreadPool, "run", run_on_copies)
        patch.setattr(thread_pool, "reserve_memory", lambda size, **_: self._allocate(size))
        patch.setattr(packed_weights, "_ARENA_BYTES", 0)

    @property
    def is_poison_intact(self):
        return all((region == POISON).all() for region in self.poisoned_regions)

    def _allocate(self, size, alignment=64):
        page = mmap.PAGESIZE
        length = round_up(size + alignment, page)
        memory = np.frombuffer(mmap.mmap(-1, length + 2 * page), np.uint8)
        for offset in (0, page + length):
            assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + offset), page, 0) == 0
        start = page if self.aligned_edge == "start" else page + length - round_up(size, alignment)
        for gap in (memory[page:start], memory[start + size : page + length]):
            gap[:] = POISON
            self.poisoned_regions.append(gap)
        return memory[start : start + size]

    def _assign_addresses(self, commands):
        commands.memories = {}
        for buffer in {value.buffer for call in commands._calls for value in call if isinstance(value, BufferRef)}:
            memory = commands.memories[buffer] = self._allocate(buffer.size)
            memory[:] = POISON
            buffer.address = memory.ctypes.data
            self.poisoned_regions.append(memory[-buffer.padding :])

    def _get_copy_address(self, array):
        """Python holds views of these arrays, so they cannot move. Each run copies them in and out."""
        owner = array
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        if id(owner) not in self._copies:
            alignment = owner.itemsize if owner.flags.owndata else 64
            self._copies[id(owner)] = owner.ravel("K").view(np.uint8), self._allocate(owner.nbytes, alignment)
        _, copy = self._copies[id(owner)]
        return copy.ctypes.data + array.ctypes.data - owner.ctypes.data
