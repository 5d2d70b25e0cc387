"""One step on all ranks: rank 0 broadcasts each call, and every rank makes it on its own shard."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, assert_never

from lowbit.core.arrays import Array
from lowbit.core.batch import Batch, BatchLimits, EncoderBatch, SamplingMetadata
from lowbit.graph.backend import EncoderRunner, MemoryRequest, ModelRunner, PendingStep
from lowbit.parallel.config import ParallelConfig
from lowbit.parallel.messages import (
    Forward,
    Message,
    ResumeEncoder,
    Sample,
    StartEncoder,
    Stop,
    decode_message,
    encode_message,
)
from lowbit.parallel.watchdog import DisconnectedError, Watchdog

if TYPE_CHECKING:
    from lowbit.parallel.communicator import ProcessGroups


class DistributedRunner:
    """A `ModelRunner` over all ranks.

    Every rank calls `measure_cache_budget` and `allocate_cache`, on the watchdog's task thread. After that, rank 0 may
    call the other methods from any thread, while the other ranks are in `serve_messages`.
    """

    def __init__(
        self,
        runner: ModelRunner,
        encoder: EncoderRunner | None,
        config: ParallelConfig,
        groups: ProcessGroups,
        watchdog: Watchdog,
    ) -> None:
        self.supports_overlap = runner.supports_overlap
        self.samples_on_device = runner.samples_on_device
        self.block_bytes = runner.block_bytes
        self.state_bytes = runner.state_bytes
        self.is_ready = False
        """Whether every rank has allocated its cache."""
        self.is_stopped = False
        """Whether rank 0 has sent, or this rank has received, `Stop`."""
        self._runner = runner
        self._encoder = encoder
        self._groups = groups
        self._watchdog = watchdog
        self._worker_ranks = range(1, config.num_ranks)
        self._encoder_ranks = range(1, config.tensor_parallel_size)
        self._encoding: Generator[None, None, Array] | None = None
        self._pending_step: PendingStep | None = None

    def measure_cache_budget(self, request: MemoryRequest) -> int | None:
        self._groups.wait_for_ranks("loaded")  # Loading must not count against a collective's timeout.
        return self._runner.measure_cache_budget(replace(request, reduce_min=self._groups.reduce_min))

    def allocate_cache(self, limits: BatchLimits) -> None:
        self._runner.allocate_cache(limits)
        self._groups.wait_for_ranks("ready")
        self.is_ready = True

    def submit_forward(self, batch: Batch) -> None:
        self._call(partial(self._runner.submit_forward, batch), Forward(batch), self._worker_ranks)

    def submit_sampling(self, metadata: SamplingMetadata) -> PendingStep:
        submit = partial(self._runner.submit_sampling, metadata)
        if not self.supports_overlap:
            output = self._call(lambda: submit()())
            return lambda: output
        # Every rank has the same logits, and samples the same tokens for the next batch's `PENDING_TOKEN`.
        pending_step = self._call(submit, Sample(metadata._replace(host_rows=())), self._worker_ranks)
        return partial(self._call, pending_step)

    def get_output(self, name: str) -> Array:
        return self._call(partial(self._runner.get_output, name))

    def run_encoder(self, batch: EncoderBatch) -> Generator[None, None, Array]:
        """Run the encoder on the first stage's ranks. This method is an `EncoderRunner`."""
        self._call(partial(self._start_encoder, batch), StartEncoder(batch), self._encoder_ranks)
        while (output := self._call(self._resume_encoder, ResumeEncoder(), self._encoder_ranks)) is None:
            yield
        return output

    def stop_workers(self) -> None:
        def send_stop() -> None:
            for rank in self._worker_ranks:
                with contextlib.suppress(DisconnectedError):  # The rank has already exited.
                    self._groups.send_message(encode_message(Stop()), [rank])
                    self._groups.wait_for_sends()

        self._watchdog.run_task(send_stop)
        self.is_stopped = True

    def serve_messages(self) -> None:
        """Repeat rank 0's calls until it sends `Stop`. This must run on the watchdog's task thread."""
        while not self.is_stopped:
            message = decode_message(self._groups.receive_message())
            self._run_step(partial(self._handle_message, message))

    def _handle_message(self, message: Message) -> None:
        match message:
            case Forward(batch):
                self._runner.submit_forward(batch)
            case Sample(metadata):
                if self._pending_step:  # Rank 0 has waited for it, and the runner may now reuse its buffers.
                    self._pending_step()
                self._pending_step = self._runner.submit_sampling(metadata)
            case StartEncoder(batch):
                self._start_encoder(batch)
            case ResumeEncoder():
                self._resume_encoder()
            case Stop():
                self.is_stopped = True
            case _:
                assert_never(message)

    def _call[T](self, function: Callable[[], T], message: Message | None = None, ranks: range = range(0)) -> T:
        """Send `message` to `ranks`, and call `function` on the watchdog's task thread, which owns the device."""

        def send_and_call() -> T:
            if message and ranks:
                self._groups.send_message(encode_message(message), ranks)
            return self._run_step(function)

        return self._watchdog.run_task(send_and_call)

    def _run_step[T](self, function: Callable[[], T]) -> T:
        self._watchdog.is_stepping = True
        result = function()
        self._groups.wait_for_sends()
        self._watchdog.is_stepping = False
        return result

    def _start_encoder(self, batch: EncoderBatch) -> None:
        assert self._encoder
        if self._encoding:  # The previous image may have been canceled.
            self._encoding.close()
        self._encoding = self._encoder(batch)

    def _resume_encoder(self) -> Array | None:
        assert self._encoding
        try:
            next(self._encoding)
        except StopIteration as end:
            output: Array = end.value
            return output
        return None
