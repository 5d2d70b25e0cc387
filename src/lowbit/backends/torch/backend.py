"""`Backend` in plain eager PyTorch."""

from functools import partial

import torch

from lowbit.backends.torch.cache import CachePool
from lowbit.backends.torch.compiler import GraphCompiler
from lowbit.backends.torch.memory_plan import Allocator
from lowbit.backends.torch.program import Program
from lowbit.backends.torch.runner import TorchRunner, run_encoder
from lowbit.core.errors import LowbitError
from lowbit.graph.backend import Communicator, EncoderRunner, ModelRunner, Precision
from lowbit.graph.model_graph import ModelGraph


class TorchBackend:
    """The fast path differs from the reference only in the declared input quantization and a float16 cache.

    On an accelerator, `allocator` sizes the cache from the device's memory.
    """

    def __init__(
        self, precision: Precision, threads: int, device: str = "cpu", allocator: Allocator | None = None
    ) -> None:
        if precision.int8_cache:
            raise LowbitError("Only the cpu back end has an 8-bit cache. Leave kv_cache_dtype at 'auto'.")
        torch.set_num_threads(threads)
        self.precision = precision
        self.device = torch.device(device)
        self.allocator = allocator
        self._num_threads = threads
        self._fallbacks: set[str] = set()

    def create_compiler(self, communicator: Communicator | None) -> GraphCompiler:
        """Return the compiler for one graph. A subclass with its own kernels returns its own."""
        return GraphCompiler(self.precision, self.device, communicator)

    def compile_graph(self, graph: ModelGraph, communicator: Communicator | None) -> tuple[Program, CachePool]:
        compiler = self.create_compiler(communicator)
        program = compiler.compile_graph(graph)
        self._fallbacks |= compiler.fallbacks
        return program, compiler.cache_pool

    def load_graph(self, graph: ModelGraph, communicator: Communicator | None = None) -> ModelRunner:
        program, cache_pool = self.compile_graph(graph, communicator)
        return TorchRunner(program, cache_pool, self.device, self.allocator)

    def load_encoder(self, graph: ModelGraph, communicator: Communicator | None = None) -> EncoderRunner:
        program, _ = self.compile_graph(graph, communicator)
        return partial(run_encoder, program, self.device)

    def describe(self) -> str:
        fallbacks = f"; eager PyTorch for {', '.join(sorted(self._fallbacks))}" if self._fallbacks else ""
        return self.describe_kernels() + fallbacks

    def describe_kernels(self) -> str:
        """Return the device, kernels and precision, to which `describe` appends the fallbacks."""
        reference = self.precision.reference
        precision = "float32 reference" if reference else "float32 with declared input rounding, float16 cache"
        return f"{self.device.type}, eager PyTorch on {self._num_threads} threads, {precision}"

    def close(self) -> None:
        """Do nothing: PyTorch owns its threads."""
