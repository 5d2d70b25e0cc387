"""`Backend` for CPUs."""

import weakref
from functools import partial

import numpy as np

from lowbit.backends.cpu.attention import CacheLayout
from lowbit.backends.cpu.encoder import run_encoder
from lowbit.backends.cpu.isa import choose_isa
from lowbit.backends.cpu.packed_weights import Packer
from lowbit.backends.cpu.program import Program
from lowbit.backends.cpu.roofline import Roofline
from lowbit.backends.cpu.runner import CpuRunner
from lowbit.backends.cpu.thread_pool import ThreadPool
from lowbit.graph.backend import Communicator, EncoderRunner, Precision
from lowbit.graph.model_graph import ModelGraph


class CpuBackend:
    def __init__(self, precision: Precision, threads: int, pool: ThreadPool | None = None) -> None:
        self._pool = pool or ThreadPool(threads, choose_isa())
        self._close_pool = weakref.finalize(self, self._pool.close)
        self._packer = Packer(self._pool, precision)
        self._encoder_cache_dtype = np.dtype(np.float32 if precision.reference else np.int16)
        self._cache_dtype = np.dtype(np.int8) if precision.int8_cache else self._encoder_cache_dtype

    @property
    def roofline(self) -> Roofline:
        """The roofline of the last graph that was loaded, once its cache is allocated."""
        return self._last_runner.roofline

    def load_graph(self, graph: ModelGraph, communicator: Communicator | None = None) -> CpuRunner:
        self._last_runner = CpuRunner(graph, self._packer, CacheLayout(self._cache_dtype), communicator)
        return self._last_runner

    def load_encoder(self, graph: ModelGraph, communicator: Communicator | None = None) -> EncoderRunner:
        program = Program(graph, self._packer, None, communicator)
        return partial(run_encoder, program, self._pool, self._encoder_cache_dtype, is_sharded=communicator is not None)

    def describe(self) -> str:
        inputs = " and ".join(sorted(self._packer.input_kinds))
        head = ", int8 head" if self._packer.has_int8_head else ""
        pool = self._pool
        return f"cpu, {pool.num_threads} threads, {pool.isa.name} kernels, {inputs}{head}, {self._cache_dtype} cache"

    def close(self) -> None:
        self._close_pool()
