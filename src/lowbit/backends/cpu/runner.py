"""Running a decoder: its pass is recorded once, and each step is one call that replays the command buffer."""

import math

import numpy as np

from lowbit.backends.cpu.attention import CacheLayout
from lowbit.backends.cpu.command_buffer import CommandBuffer
from lowbit.backends.cpu.kernels.rows import find_argmax
from lowbit.backends.cpu.packed_weights import GROUPED_INT8_INPUTS, Packer
from lowbit.backends.cpu.program import Program
from lowbit.backends.cpu.roofline import Roofline
from lowbit.backends.cpu.sensitivity import needs_float_inputs
from lowbit.backends.cpu.step import DecoderStep
from lowbit.core.arrays import Array
from lowbit.core.batch import BLOCK_TOKENS, Batch, BatchLimits, SamplingMetadata, StepOutput
from lowbit.core.machine import reserve_memory
from lowbit.graph.backend import Communicator, MemoryRequest, PendingStep
from lowbit.graph.model_graph import LOGITS, ModelGraph
from lowbit.graph.ops import CausalConv


class CpuRunner:
    """A `ModelRunner`."""

    supports_overlap = False
    samples_on_device = False
    roofline: Roofline
    """It is set by `allocate_cache`."""

    def __init__(
        self, graph: ModelGraph, packer: Packer, cache_layout: CacheLayout, communicator: Communicator | None
    ) -> None:
        self._packer = packer
        self._pool = packer.pool
        self._cache_dtype = cache_layout.dtype
        self._num_groups = len(graph.cache_windows)
        self._program = Program(graph, packer, cache_layout, communicator)
        self.block_bytes = cache_layout.block_bytes
        self.state_bytes = sum(4 * math.prod(op.cache_spec.shape) for op in graph.ops if isinstance(op, CausalConv))

    def measure_cache_budget(self, request: MemoryRequest) -> None:
        return None

    def allocate_cache(self, limits: BatchLimits) -> None:
        cache = reserve_memory(limits.num_blocks * self.block_bytes).view(self._cache_dtype)
        step = self._create_step(limits, cache, float_inputs=False)
        outputs, _ = self._program.record(step)
        if needs_float_inputs(step.commands.lost_fractions):
            step = self._create_step(limits, cache, float_inputs=True)
            outputs, _ = self._program.record(step)
            self._packer.input_kinds.discard(GROUPED_INT8_INPUTS)
            self._packer.input_kinds.add("float inputs (weight quantization erased outlier channels)")
        if logits := outputs.get(LOGITS):
            self._greedy_token_ids = np.zeros(logits.count.maximum, np.int32)
            step.commands.add_kernel(find_argmax, logits.row_tasks, logits.rows, self._greedy_token_ids)
        self._step = step
        self._command_table = step.commands.finish()
        self._outputs = {name: (output.get_view(), output.count.cell) for name, output in outputs.items()}
        self.roofline = Roofline(self._pool, step, self._num_groups * self.block_bytes / BLOCK_TOKENS)

    def _create_step(self, limits: BatchLimits, cache: Array, *, float_inputs: bool) -> DecoderStep:
        commands = CommandBuffer(self._pool.isa, float_inputs=float_inputs)
        return DecoderStep(commands, limits, cache, self._num_groups, self._pool.num_threads)

    def submit_forward(self, batch: Batch) -> None:
        self._step.load_batch(batch)
        self._pool.run(self._command_table)

    def submit_sampling(self, metadata: SamplingMetadata) -> PendingStep:
        logits = self.get_output(LOGITS)
        output = StepOutput(self._greedy_token_ids[: len(logits)].tolist(), logits)
        return lambda: output

    def get_output(self, name: str) -> Array:
        values, num_rows = self._outputs[name]
        return values[: num_rows[0]]
