"""`Backend` on an NVIDIA GPU."""

from collections.abc import Generator
from typing import override

from lowbit.backends.cuda.compiler import CudaCompiler
from lowbit.backends.cuda.cuda_graphs import Recorder
from lowbit.backends.cuda.runner import CudaRunner
from lowbit.backends.cuda.target import Target
from lowbit.backends.torch.backend import TorchBackend
from lowbit.backends.torch.memory_plan import Allocator
from lowbit.core.arrays import Array
from lowbit.core.batch import EncoderBatch
from lowbit.graph.backend import Communicator, EncoderRunner, ModelRunner, Precision
from lowbit.graph.model_graph import ModelGraph


class CudaBackend(TorchBackend):
    """Activations and the cache have 16 bits, and logits 32. Without `record`, there are no CUDA graphs."""

    allocator: Allocator

    def __init__(
        self, precision: Precision, threads: int, target: Target, allocator: Allocator, record: Recorder | None
    ) -> None:
        super().__init__(precision, threads, str(target.device), allocator)
        self._target, self._record = target, record
        self._runners: list[CudaRunner] = []

    @override
    def create_compiler(self, communicator: Communicator | None) -> CudaCompiler:
        return CudaCompiler(self.precision, self._target, communicator, self._num_threads)

    @override
    def load_graph(self, graph: ModelGraph, communicator: Communicator | None = None) -> ModelRunner:
        compiler = self.create_compiler(communicator)
        self._runners.append(CudaRunner(compiler.compile_graph(graph), compiler, self.allocator, self._record))
        self._fallbacks |= compiler.fallbacks
        return self._runners[-1]

    @override
    def load_encoder(self, graph: ModelGraph, communicator: Communicator | None = None) -> EncoderRunner:
        run_encoder = super().load_encoder(graph, communicator)

        def encode(batch: EncoderBatch) -> Generator[None, None, Array]:
            advance = self._target.bind(run_encoder(batch).__next__)
            while True:
                try:
                    advance()
                except StopIteration as stop:
                    output: Array = stop.value
                    return output
                yield

        return encode

    @override
    def describe_kernels(self) -> str:
        graph_count = sum(runner.graphs.count_graphs() for runner in self._runners if runner.graphs)
        dtype = str(self._target.dtype).removeprefix("torch.")
        head = ", int8 head" if self.precision.weight_only else ""
        return f"cuda ({self._target.name}), Triton kernels, {graph_count} graphs, {dtype}{head}"

    @override
    def close(self) -> None:
        """Release the CUDA graphs. NCCL's teardown waits for every graph that holds one of its collectives."""
        while self._runners:
            if graphs := self._runners.pop().graphs:
                graphs.capture([])
