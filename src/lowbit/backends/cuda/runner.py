"""Running steps: eagerly or from a CUDA graph, and without waiting for the device until the tokens are needed."""

from dataclasses import replace

import numpy as np
import torch

from lowbit.backends.cuda.compiler import CudaCompiler
from lowbit.backends.cuda.cuda_graphs import Recorder, StepGraphs, list_shapes, list_sizes
from lowbit.backends.cuda.sampling import choose_tokens
from lowbit.backends.cuda.step import KernelStep, StepShape
from lowbit.backends.cuda.target import compiling_in_parallel
from lowbit.backends.torch.memory_plan import Allocator, make_largest_batch, plan_cache
from lowbit.backends.torch.program import Program
from lowbit.core.arrays import Array
from lowbit.core.batch import PENDING_TOKEN, Batch, BatchLimits, RowSampling, SamplingMetadata, StepOutput
from lowbit.graph.backend import MemoryRequest, PendingStep
from lowbit.graph.model_graph import LOGITS
from lowbit.graph.ops import Input


class CudaRunner:
    """A `ModelRunner`."""

    supports_overlap = True
    samples_on_device = True

    def __init__(self, program: Program, compiler: CudaCompiler, allocator: Allocator, record: Recorder | None) -> None:
        self._program, self._compiler, self._allocator = program, compiler, allocator
        self._inputs, self._target = compiler.inputs, compiler.inputs.target
        graph = program.graph
        reads_host = compiler.fallbacks or any(isinstance(op, Input) for op in graph.ops)
        self._record = None if reads_host or list(graph.outputs) != [LOGITS] else record
        self.graphs: StepGraphs | None = None
        self.block_bytes = compiler.cache_pool.block_bytes
        self.state_bytes = compiler.cache_pool.state_bytes
        self._outputs: dict[str, torch.Tensor] = {}
        self._batch: Batch | None = None
        self._sampled_rows = np.zeros(0, np.int32)
        """For each sequence slot, its last row among the previous step's logits."""

    def measure_cache_budget(self, request: MemoryRequest) -> int:
        limits = request.limits
        self.allocate_cache(limits)
        if self._record:
            self.graphs = StepGraphs(self._program, self._inputs, limits, self._record)
        workloads = [lambda: self._warm_up(limits), request.encode_largest]
        return plan_cache(
            self._allocator, request.utilization, request.min_cache_bytes, workloads, self.graphs, request.reduce_min
        )

    def allocate_cache(self, limits: BatchLimits) -> None:
        """Graphs that were captured for the same or larger limits stay valid."""
        self._compiler.cache_pool.allocate_storage(limits)
        for cache, address in self._compiler.addresses.items():
            address.fill_(cache.storage.data_ptr())
        for head in self._compiler.heads:
            head.reserve_rows(limits.num_logit_rows)
        if limits.num_logit_rows > len(self._inputs.sampled_tokens):
            self._inputs.sampled_tokens = self._inputs.sampled_tokens.new_zeros(limits.num_logit_rows)
        self._sampled_rows = np.zeros(limits.num_sequences, np.int32)

    def submit_forward(self, batch: Batch) -> None:
        first_rows = batch.query_start_loc[:-1]
        if (is_pending := batch.input_ids[first_rows] == PENDING_TOKEN).any():
            input_ids = batch.input_ids.copy()
            input_ids[first_rows[is_pending]] = ~self._sampled_rows[batch.sequence_slots[is_pending]]
            batch = replace(batch, input_ids=input_ids)
        self._batch = batch
        self._outputs = {}  # free the previous step's before this one's peak
        self._outputs = self._target.bind(self._run_batch)(batch)

    @torch.inference_mode()
    def submit_sampling(self, metadata: SamplingMetadata) -> PendingStep:
        assert self._batch is not None
        batch, logits, target = self._batch, self._outputs[LOGITS].float().contiguous(), self._target
        self._sampled_rows[batch.sequence_slots] = batch.logits_indices.searchsorted(batch.query_start_loc[1:]) - 1
        target.bind(choose_tokens)(target, logits, metadata, self._inputs.sampled_tokens)
        tokens = self._inputs.sampled_tokens[: len(logits)].to("cpu", non_blocking=True, copy=True)
        host_rows, shape = list(metadata.host_rows), logits.shape
        fetched = logits[target.send(np.array(host_rows))].to("cpu", non_blocking=True) if host_rows else None
        wait_for_device = target.mark_progress()

        def wait_for_output() -> StepOutput:
            wait_for_device()
            host_logits = np.zeros(shape, np.float32)  # its pages cost nothing until they are written
            if fetched is not None:
                host_logits[host_rows] = fetched.numpy()
            return StepOutput(tokens.tolist(), host_logits)

        return wait_for_output

    def get_output(self, name: str) -> Array:
        return self._outputs[name].float().contiguous().cpu().numpy()

    def _run_batch(self, batch: Batch) -> dict[str, torch.Tensor]:
        logits = self.graphs.replay(batch) if self.graphs else None
        return self._run_eagerly(batch, StepShape.from_batch(batch)) if logits is None else {LOGITS: logits}

    @torch.inference_mode()
    def _run_eagerly(self, batch: Batch, shape: StepShape) -> dict[str, torch.Tensor]:
        step = KernelStep(self._inputs, shape, self._inputs.allocate_buffer(shape, batch.block_tables.size), batch)
        step.fill(batch)
        return self._program.run_step(step)

    @torch.inference_mode()
    def _warm_up(self, limits: BatchLimits) -> None:
        """Compile and load each kernel that a step can need, and run the largest step."""
        graph = self._program.graph
        powers = (1 << exponent for exponent in range(limits.num_tokens.bit_length()))  # where tilings change
        shapes = list_shapes(limits, sorted({*list_sizes(limits), *powers, limits.num_tokens}))

        def run_shapes() -> None:
            for shape in reversed(shapes):
                context_length = min(shape.num_tokens, limits.context_length)
                batch = make_largest_batch(BatchLimits(*shape[:3], context_length, num_blocks=1), graph)
                outputs = self._run_eagerly(batch, shape)
            if LOGITS in outputs:
                for metadata in SamplingMetadata(), SamplingMetadata([RowSampling(temperature=1.0)]):
                    choose_tokens(self._target, outputs[LOGITS][:1].float(), metadata, self._inputs.sampled_tokens)

        with compiling_in_parallel():
            run_shapes()
        run_shapes()
        self._run_batch(make_largest_batch(limits, graph))
