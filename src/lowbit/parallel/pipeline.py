"""A pipeline stage: it receives the previous stage's outputs, and sends its own to the next."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from lowbit.core.arrays import Array
from lowbit.core.batch import Batch, BatchLimits, InputRows, SamplingMetadata, StepOutput
from lowbit.graph.backend import MemoryRequest, ModelRunner, PendingStep
from lowbit.graph.model_graph import LOGITS, ModelGraph
from lowbit.graph.ops import Input
from lowbit.parallel.config import ParallelConfig
from lowbit.parallel.micro_batches import split_batch
from lowbit.parallel.watchdog import Watchdog

if TYPE_CHECKING:
    from lowbit.parallel.communicator import ProcessGroups


class PipelineStage:
    """A `ModelRunner` for a rank's slice of the layers. On rank 0 it has the results of the last stage."""

    supports_overlap = False
    samples_on_device = False

    def __init__(
        self,
        runner: ModelRunner,
        graph: ModelGraph,
        vocab_size: int,
        config: ParallelConfig,
        groups: ProcessGroups,
        watchdog: Watchdog,
    ) -> None:
        self.block_bytes = runner.block_bytes
        self.state_bytes = runner.state_bytes
        self._runner = runner
        self._vocab_size = vocab_size
        self._config = config
        self._groups = groups
        self._watchdog = watchdog
        self._input_sizes = sorted((op.name, op.size) for op in graph.ops if isinstance(op, Input))
        self._output_names = sorted(graph.outputs)
        self._logits_rank = config.num_ranks - config.tensor_parallel_size  # the first rank of the last stage
        self._output: StepOutput | None = None

    def measure_cache_budget(self, request: MemoryRequest) -> int | None:
        return self._runner.measure_cache_budget(request)

    def allocate_cache(self, limits: BatchLimits) -> None:
        self._runner.allocate_cache(limits)

    def submit_forward(self, batch: Batch) -> None:
        """Run the micro-batches. Sends are asynchronous, so later stages work on one while this stage runs the next."""
        micro_batches = split_batch(batch, self._config.pipeline_parallel_size)
        for micro_batch in micro_batches:
            self._runner.submit_forward(self._receive_inputs(micro_batch))
            self._send_outputs(micro_batch)
        if self._groups.rank == 0:
            self._output = self._receive_logits(micro_batches)

    def submit_sampling(self, metadata: SamplingMetadata) -> PendingStep:
        output = self._output
        assert output, "Only rank 0 has the logits, after submit_forward."
        return lambda: output

    def get_output(self, name: str) -> Array:
        return {LOGITS: self.submit_sampling(SamplingMetadata())().logits}[name]

    def _receive_inputs(self, batch: Batch) -> Batch:
        previous_rank = self._groups.rank - self._config.tensor_parallel_size
        if previous_rank < 0:
            return batch
        row_indices = np.arange(len(batch.input_ids), dtype=np.int32)
        inputs = dict(batch.inputs)
        for name, size in self._input_sizes:
            values = np.empty((len(row_indices), size), np.float32)
            self._groups.receive_array(values, previous_rank)
            inputs[name] = InputRows(row_indices, values)
        return replace(batch, inputs=inputs)

    def _send_outputs(self, batch: Batch) -> None:
        rank = self._groups.rank
        num_logit_rows = len(batch.logits_indices)
        if rank < self._logits_rank:
            arrays = [self._runner.get_output(name) for name in self._output_names]
            self._send_arrays(arrays, rank + self._config.tensor_parallel_size)
        elif rank == self._logits_rank and num_logit_rows:
            output = self._runner.submit_sampling(SamplingMetadata(host_rows=list(range(num_logit_rows))))()
            self._send_arrays([np.array(output.token_ids, np.int32), output.logits], 0)

    def _send_arrays(self, arrays: list[Array], rank: int) -> None:
        self._watchdog.raise_if_stopped()  # A failed collective leaves wrong values, which must not reach rank 0.
        for array in arrays:
            self._groups.send_array(array.copy(), rank)

    def _receive_logits(self, micro_batches: list[Batch]) -> StepOutput:
        row_counts = [len(batch.logits_indices) for batch in micro_batches]
        token_ids = np.empty(sum(row_counts), np.int32)
        logits = np.empty((len(token_ids), self._vocab_size), np.float32)
        start = 0
        for row_count in row_counts:
            for array in (token_ids, logits):
                self._groups.receive_array(array[start : start + row_count], self._logits_rank)
            start += row_count
        return StepOutput(token_ids.tolist(), logits)
