"""Running compiled graphs one step at a time, with no overlap."""

from collections.abc import Generator
from typing import Any

import numpy as np
import torch

from lowbit.backends.torch.cache import CachePool
from lowbit.backends.torch.memory_plan import Allocator, make_largest_batch, plan_cache
from lowbit.backends.torch.program import Program
from lowbit.backends.torch.step import DecoderStep, EncoderStep
from lowbit.core.arrays import Array
from lowbit.core.batch import Batch, BatchLimits, EncoderBatch, SamplingMetadata, StepOutput
from lowbit.graph.backend import MemoryRequest, PendingStep
from lowbit.graph.model_graph import LOGITS
from lowbit.graph.ops import Value


class TorchRunner:
    """A `ModelRunner`. `allocator` is that of an accelerator, or None for host memory."""

    supports_overlap = False
    samples_on_device = False

    def __init__(
        self, program: Program, cache_pool: CachePool, device: torch.device, allocator: Allocator | None
    ) -> None:
        self._program = program
        self._cache_pool = cache_pool
        self._device = device
        self._allocator = allocator
        self._outputs: dict[str, torch.Tensor] = {}
        self.block_bytes = cache_pool.block_bytes
        self.state_bytes = cache_pool.state_bytes

    def measure_cache_budget(self, request: MemoryRequest) -> int | None:
        if self._allocator is None:
            return None
        self.allocate_cache(request.limits)

        def run_largest_step() -> None:
            batch = make_largest_batch(request.limits, self._program.graph)
            self._program.run_step(DecoderStep(batch, self._device))

        workloads = [run_largest_step, request.encode_largest]
        return plan_cache(
            self._allocator, request.utilization, request.min_cache_bytes, workloads, reduce_min=request.reduce_min
        )

    def allocate_cache(self, limits: BatchLimits) -> None:
        self._cache_pool.allocate_storage(limits)

    def submit_forward(self, batch: Batch) -> None:
        self._outputs = {}  # free the previous step's before this one's peak
        self._outputs = self._program.run_step(DecoderStep(batch, self._device))

    def submit_sampling(self, metadata: SamplingMetadata) -> PendingStep:
        logits = self.get_output(LOGITS)
        token_ids = np.where(np.isfinite(logits).all(axis=1), logits.argmax(axis=1), -1)
        output = StepOutput(token_ids.tolist(), logits)
        return lambda: output

    def get_output(self, name: str) -> Array:
        return _download_tensor(self._outputs[name])


def run_encoder(program: Program, device: torch.device, batch: EncoderBatch) -> Generator[None, None, Array]:
    """With its first two arguments bound, this is an `EncoderRunner`. It yields after each layer."""
    values: dict[Value, Any] = {}
    yield from program.run_layers(EncoderStep(batch, device), values)
    [output] = values.values()
    return _download_tensor(output)


def _download_tensor(x: torch.Tensor) -> Array:
    return x.float().contiguous().cpu().numpy()
