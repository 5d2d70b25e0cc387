"""The threads that replay command buffers. The caller is one of them, and none holds the GIL while it works."""

import ctypes
import os
import threading

import numpy as np

from lowbit.backends.cpu.command_buffer import encode_argument
from lowbit.backends.cpu.compiler.object_cache import load_entry_point
from lowbit.backends.cpu.isa import Isa
from lowbit.backends.cpu.kernels.replay import (
    COMMANDS,
    LENGTH,
    PARTITION_CURSORS,
    SLEEP,
    SLEEP_ARGUMENT,
    THREADS,
    YIELD,
    replay,
)
from lowbit.core.arrays import Array
from lowbit.core.machine import get_wait_functions, reserve_memory

SCRATCH_BYTES = 64 << 20
"""For each thread. Only the pages that a kernel touches take memory."""

_Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)


class ThreadPool:
    def __init__(self, num_threads: int, isa: Isa) -> None:
        self.num_threads = num_threads
        self.isa = isa
        self._replay = _Entry(load_entry_point(replay, ("int64",), isa))
        self._state = reserve_memory(8 * (PARTITION_CURSORS + num_threads), huge_pages=False).view(np.int64)
        self._state[[THREADS, YIELD, SLEEP, SLEEP_ARGUMENT]] = num_threads, *get_wait_functions()
        self._arguments = np.array([encode_argument(self._state)], np.int64)
        self._scratch = [reserve_memory(SCRATCH_BYTES, huge_pages=False) for _ in range(num_threads)]
        self._calls = [
            (encode_argument(self._arguments), index, 0, encode_argument(scratch))
            for index, scratch in enumerate(self._scratch)
        ]
        self._wake = threading.Condition()
        self._num_runs = 0
        self._closed = False
        self._pid = os.getpid()
        self._workers = [
            threading.Thread(target=self._run_worker, args=[call], name="lowbit-cpu", daemon=True)
            for call in self._calls[1:]
        ]
        for worker in self._workers:
            worker.start()

    def run(self, commands: Array) -> None:
        self._state[COMMANDS] = commands.ctypes.data
        self._state[LENGTH] = len(commands)
        with self._wake:
            self._num_runs += 1
            self._wake.notify_all()
        self._replay(*self._calls[0])

    def close(self) -> None:
        if os.getpid() != self._pid:  # a forked child has no workers, and may inherit `_wake` locked
            return
        with self._wake:
            self._closed = True
            self._wake.notify_all()
        # The garbage collector may call from a worker, even one that holds the lock which the others need to exit.
        if threading.current_thread() not in self._workers:
            for worker in self._workers:
                worker.join()

    def _run_worker(self, call: tuple[int, ...]) -> None:
        last_run = 0
        while True:
            with self._wake:
                while self._num_runs == last_run and not self._closed:
                    self._wake.wait()
                if self._closed:
                    return
                last_run = self._num_runs
            self._replay(*call)
