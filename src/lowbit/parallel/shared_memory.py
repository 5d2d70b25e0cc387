"""Shared memory through which the tensor ranks of one machine exchange their rows."""

import os
import platform
import sys
import time
from collections.abc import Callable
from multiprocessing import resource_tracker
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import numpy as np

from lowbit.core.arrays import Array
from lowbit.core.errors import LowbitError

SLOT_VALUES = 1 << 19
"""4 MiB for each rank, so that 15 ranks fit in a Docker container's default /dev/shm."""
IS_SUPPORTED = sys.platform == "linux" and platform.machine() == "x86_64"
"""Whether stores become visible in program order, so that a plain counter can publish them."""

_SHARED_MEMORY_DIRECTORY = Path("/dev/shm")
_CACHE_LINE_BYTES = 128
_SPINS_BEFORE_SLEEP = 2000


def create_shared_memory(num_ranks: int) -> SharedMemory:
    """Return memory for a `SharedBuffer`. The caller unlinks it once every rank has attached, so none can leak."""
    size = num_ranks * (_CACHE_LINE_BYTES + 2 * 4 * SLOT_VALUES)
    try:
        memory = _open_shared_memory(None, size)
        _commit_pages(memory)
    except OSError as error:
        raise LowbitError(
            f"Cannot allocate {size / 1e6:.0f} MB of shared memory in {_SHARED_MEMORY_DIRECTORY} for {num_ranks} "
            f"tensor-parallel ranks: {error.strerror}. Free or enlarge it (in Docker, with --shm-size)."
        ) from error
    return memory


def attach_shared_memory(name: str) -> SharedMemory:
    memory = _open_shared_memory(name)
    if sys.version_info < (3, 13):  # or this process's resource tracker would warn of a leak at exit
        resource_tracker.unregister(f"/{name}", "shared_memory")
    return memory


def _open_shared_memory(name: str | None, size: int = 0) -> SharedMemory:
    """Open a segment, or create one if `name` is None. Start no resource tracker process, where Python allows."""
    if sys.version_info < (3, 13):
        return SharedMemory(name, create=name is None, size=size)
    return SharedMemory(name, create=name is None, size=size, track=False)


def _commit_pages(memory: SharedMemory) -> None:
    """Allocate the pages of a sparse segment now, so that a full file system cannot raise SIGBUS during a step."""
    try:
        with (_SHARED_MEMORY_DIRECTORY / memory.name).open("r+b") as file:
            os.posix_fallocate(file.fileno(), 0, memory.size)
    except OSError:
        memory.unlink()
        raise


class SharedBuffer:
    """Each rank alternates between two slots, since no rank can be more than one round ahead of the slowest reader."""

    def __init__(self, memory: SharedMemory, rank: int, num_ranks: int, raise_if_stopped: Callable[[], None]) -> None:
        self._memory = memory  # unmaps the arrays below when it is collected
        stride = _CACHE_LINE_BYTES // 8
        self._round_counters = np.ndarray(num_ranks * stride, np.int64, memory.buf).data[::stride]
        slots_offset = num_ranks * _CACHE_LINE_BYTES
        self._slots = np.ndarray((2, num_ranks, SLOT_VALUES), np.float32, memory.buf, offset=slots_offset)
        self._rank = rank
        self._raise_if_stopped = raise_if_stopped
        self._round = 0

    def gather_rows(self, x: Array, num_columns: int) -> Array:
        """Return every rank's `x` as [num_ranks, len(x), num_columns], which is valid until the next call."""
        self._round += 1
        slots = self._slots[self._round % 2, :, : len(x) * num_columns].reshape(-1, len(x), num_columns)
        slots[self._rank, :, : x.shape[1]] = x
        self._round_counters[self._rank] = self._round
        num_spins = 0
        while min(self._round_counters) < self._round:
            num_spins += 1
            if num_spins < _SPINS_BEFORE_SLEEP:
                os.sched_yield()
            else:
                self._raise_if_stopped()
                time.sleep(5e-5)
        return slots
