"""The step loop: schedule, submit to the runner, await its output, and commit."""

from __future__ import annotations

import logging
import math
import secrets
import time
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lowbit.core.batch import BatchLimits, SamplingMetadata
from lowbit.core.errors import LowbitError
from lowbit.engine.encoder_cache import EncoderCache, MultimodalState, add_multimodal_inputs
from lowbit.engine.generation import Completion, ModelContext, RequestState
from lowbit.engine.kv_cache import KVCacheManager
from lowbit.engine.messages import EngineRequest, EngineStats, Update
from lowbit.engine.output_processor import OutputProcessor
from lowbit.engine.prefill_budget import SHARED, STREAMING, UNLIMITED, URGENT, StepTimeEstimator, Work
from lowbit.engine.sampling.logits_processors import SharedProcessors
from lowbit.engine.sampling.metadata import make_sampling_metadata
from lowbit.engine.scheduler import Chunk, Scheduler, make_batch

if TYPE_CHECKING:
    from lowbit.engine.grammar_cache import GrammarCache
    from lowbit.engine.speculative.proposer import Speculator
    from lowbit.graph.backend import ModelRunner, PendingStep
    from lowbit.text.tokenizer import Tokenizer

logger = logging.getLogger("lowbit")

CLOSED_MESSAGE = "This model has been closed. Load it again."

_MAX_URGENT_PROMPT_TOKENS, _MAX_URGENT_NEW_TOKENS = 64, 16
_NUM_URGENT_STEPS = 2
_ENCODING_SHARE = 0.4  # of a step's time, for the vision encoder
_HOST_SHARE = 0.5  # of a step's time, after which each client may process only one more sequence's logits
_POLL_SECONDS = 0.001
_MAX_OVERLAPPED_SECONDS = 0.1  # Under a time limit, no step is queued behind a longer one: a new request would wait.
_MIN_BLOCKED_SHARE = 0.1  # of a step's time. After a shorter wait, the step may have ended long before.
_ARGMAX = SamplingMetadata()


@dataclass(slots=True)
class _Step:
    """A submitted step. Times are by `time.perf_counter`."""

    index: int
    chunks: list[Chunk[Completion]]
    work: Work
    wait_for_output: PendingStep
    start_time: float
    """Of its submission, or the end of the step that it was queued behind."""
    submit_seconds: float
    max_seconds: float
    speculator: Speculator | None
    allows_overlap: bool = False
    """Whether the next step may be submitted before this one is committed."""


class EngineCore:
    """Continuous batching on a `ModelRunner`. It is for one thread at a time."""

    def __init__(
        self,
        runner: ModelRunner,
        limits: BatchLimits,
        tokenizer: Tokenizer | None,
        end_ids: frozenset[int],
        *,
        cache_windows: Iterable[int | None] = (None,),
        has_state: bool = False,
        prefix_caching: bool = True,
        encoder: EncoderCache | None = None,
        speculator: Speculator | None = None,
        grammars: GrammarCache | None = None,
    ) -> None:
        """`has_state` is that of `ModelGraph`. It disables prefix caching and speculation."""
        self.cache = KVCacheManager(limits, cache_windows, shares_blocks=not has_state)
        self.scheduler: Scheduler[Completion] = Scheduler(limits, self.cache)
        self.speculator = None if has_state else speculator
        self._runner: ModelRunner | None = runner
        self._model = ModelContext(tokenizer, encoder, limits.context_length, runner.samples_on_device, has_state)
        self._end_ids, self._prefix_caching, self._grammars = end_ids, prefix_caching, grammars
        self._supports_overlap = runner.supports_overlap and runner.samples_on_device
        self._requests: dict[str, list[Completion]] = {}
        self._streaming_ids: set[str] = set()
        self._output_processor = OutputProcessor(self.scheduler, self._requests)
        self._estimator = StepTimeEstimator()
        self._step_in_flight: _Step | None = None
        self._get_last_processors: Callable[[], SharedProcessors | None] = lambda: None
        self._expects_clients = False
        self._num_urgent_steps = 0

    @property
    def has_requests(self) -> bool:
        return bool(self._requests)

    def expect_clients(self) -> None:
        """Limit the duration of every step from now on. This also happens once two clients have overlapped."""
        self._expects_clients = True

    def add_request(self, request: EngineRequest, *, is_streaming: bool = True) -> None:
        """Queue `request`. With `is_streaming`, steps stay short while it generates."""
        assert request.request_id not in self._requests, "request_id must be unique among unfinished requests"
        assert self._grammars or not request.grammar, "a request with a grammar needs `grammars`"
        grammar = self._grammars.get_grammar(request.grammar) if self._grammars and request.grammar else None
        state = RequestState(request, self._model, self._get_processors(request), grammar)
        # Without prefix caching a request still shares blocks with itself: among its samples, and after preemption.
        cache_salt = request.cache_salt if self._prefix_caching else secrets.token_bytes(16)
        first = Completion(state, 0, cache_salt)
        if is_streaming:
            self._streaming_ids.add(request.request_id)
        self._requests[request.request_id] = [first]
        self.scheduler.add_sequence(first, request.client_id)
        if len(self.scheduler.clients) > 1:
            self.expect_clients()
            if len(first.token_ids) <= _MAX_URGENT_PROMPT_TOKENS and state.max_tokens <= _MAX_URGENT_NEW_TOKENS:
                self._num_urgent_steps = _NUM_URGENT_STEPS

    def abort_request(self, request_id: str) -> None:
        """Remove a request without a further update. An unknown `request_id` is ignored."""
        self._remove_request(request_id, keep_blocks=self._prefix_caching)

    def get_stats(self) -> EngineStats:
        """Return the current counters. Any thread may call this."""
        scheduler, pool = self.scheduler, self.cache.pool
        return EngineStats(
            num_running=len(scheduler.running),
            num_waiting=len(scheduler.waiting),
            cache_usage=1 - pool.num_free_blocks / pool.num_blocks,
            num_prefix_queries=scheduler.num_prefix_queries,
            num_prefix_hits=scheduler.num_prefix_hits,
            num_preemptions=scheduler.num_preemptions,
            num_draft_tokens=self._output_processor.num_draft_tokens,
            num_accepted_tokens=self._output_processor.num_accepted_tokens,
        )

    def close(self) -> None:
        """Release the references to the model's memory."""
        self._runner = self._step_in_flight = self.speculator = None
        if self._model.encoder:
            self._model.encoder.close()

    def run_step(self) -> list[Update]:
        """Submit at most one step, and commit at most one: with overlap, the one that the previous call submitted.

        Return an update for each new token. After an exception, every unfinished request must be aborted.
        """
        if self._runner is None:
            raise LowbitError(CLOSED_MESSAGE)
        previous, self._step_in_flight = self._step_in_flight, None
        if previous and not previous.allows_overlap:
            return self._finish_step(previous)
        start_time, max_seconds = time.perf_counter(), self._get_max_step_seconds()
        updates = self._run_encoder(self._model.encoder, max_seconds) if self._model.encoder else []
        step = self._submit_step(self._runner, max_seconds, time.perf_counter() - start_time)
        if step and not self._supports_overlap:
            return updates + self._finish_step(step)
        self._step_in_flight = step
        if previous:
            return updates + self._finish_step(previous)
        if step:
            return updates
        updates += self._output_processor.process_deferred_rows(start_time + max_seconds)
        self._remove_finished(updates)
        if self._requests and not updates and not any(mm_state.missing for mm_state in self._list_mm_states()):
            time.sleep(_POLL_SECONDS)  # A grammar's worker thread is busy.
        return updates

    def _get_processors(self, request: EngineRequest) -> SharedProcessors:
        """Reuse the previous request's if possible, since each of their tables can be as large as the vocabulary."""
        processors = self._get_last_processors()
        if processors is None or not processors.applies_to(request):
            processors = SharedProcessors(request, self._end_ids, self._model.tokenizer)
            self._get_last_processors = weakref.ref(processors)
        return processors

    def _get_max_step_seconds(self) -> float:
        if self._num_urgent_steps:
            return self._estimator.get_seconds(URGENT)
        if self._streaming_ids and any(
            completion.output_ids and completion.state.request.request_id in self._streaming_ids
            for completion in self.scheduler.running
        ):
            return self._estimator.get_seconds(STREAMING)
        return self._estimator.get_seconds(SHARED if self._expects_clients else UNLIMITED)

    def _run_encoder(self, encoder: EncoderCache, max_step_seconds: float) -> list[Update]:
        seconds = min(max_step_seconds, self._estimator.get_seconds(STREAMING)) * _ENCODING_SHARE
        errors = encoder.encode_missing(self._list_mm_states(), seconds)
        updates: list[Update] = []
        for request_id, error in errors.items():
            updates += self._requests[request_id][0].state.make_error_updates(error)
        self._remove_finished(updates)
        return updates

    def _list_mm_states(self) -> list[MultimodalState]:
        return [completion.mm_state for completion in self.scheduler.running if completion.mm_state]

    def _submit_step(self, runner: ModelRunner, max_seconds: float, elapsed_seconds: float) -> _Step | None:
        scheduler, is_urgent = self.scheduler, self._num_urgent_steps > 0
        self._num_urgent_steps -= is_urgent
        budget = self._estimator.make_budget(max_seconds - elapsed_seconds, is_urgent=is_urgent)
        chunks = scheduler.schedule_step(budget)
        if not chunks:
            return None
        speculator = self.speculator if scheduler.is_full_decode and not is_urgent else None
        if speculator:
            chunks = speculator.add_drafts(chunks, scheduler)

        start_time = time.perf_counter()
        batch = make_batch(chunks, self.cache)
        if self._model.encoder:
            batch = add_multimodal_inputs(batch, [completion.mm_state for completion, _, _, _ in chunks])
        runner.submit_forward(batch)
        pending = runner.submit_sampling(make_sampling_metadata(chunks) if runner.samples_on_device else _ARGMAX)
        seconds = time.perf_counter() - start_time
        step = _Step(
            scheduler.step_index, chunks, scheduler.work, pending, start_time, seconds, max_seconds, speculator
        )
        if self._supports_overlap and self.speculator is None:
            is_short = budget.estimate_seconds(*step.work) < _MAX_OVERLAPPED_SECONDS
            step.allows_overlap = is_short or max_seconds == math.inf
        return step

    def _finish_step(self, step: _Step) -> list[Update]:
        wait_time = time.perf_counter()
        try:
            output = step.wait_for_output()
        except BaseException:
            self._step_in_flight = None  # or its failure would end a later request
            raise
        end_time = time.perf_counter()
        seconds = end_time - step.start_time
        has_blocked = not self._supports_overlap or end_time - wait_time > _MIN_BLOCKED_SHARE * seconds
        if has_blocked and self._step_in_flight:
            self._step_in_flight.start_time = end_time
        if step.chunks:
            self._record_time(step, len(output.token_ids), seconds, is_exact=has_blocked)
        deadline = end_time + max(step.max_seconds * _HOST_SHARE, step.max_seconds - seconds)
        updates = self._output_processor.process_step(step.index, step.chunks, output, deadline)
        self._remove_finished(updates)
        return updates

    def _record_time(self, step: _Step, num_rows: int, seconds: float, *, is_exact: bool) -> None:
        """Update the estimates of step time. Unless `is_exact`, `seconds` is an upper bound."""
        if step.speculator:
            step.speculator.record_step(len(step.chunks), num_rows, seconds)
            if num_rows > len(step.chunks):  # `work` does not count draft tokens.
                return
        if is_exact:
            self._estimator.record_step(step.work, seconds)
        else:
            self._estimator.record_bounds(step.work, step.submit_seconds, seconds)

    def _remove_finished(self, updates: list[Update]) -> None:
        for update in updates:
            if not update.finish_reason or update.request_id not in self._requests:
                continue
            completions = self._requests[update.request_id]
            if update.error:
                logger.error("Request %s failed. %s", update.request_id, update.error)
                self._remove_request(update.request_id, keep_blocks=False)
            else:
                self._remove_completion(completions[update.index])
                if not completions[0].state.unfinished_indices:
                    self.abort_request(update.request_id)

    def _remove_request(self, request_id: str, *, keep_blocks: bool) -> None:
        completions = self._requests.pop(request_id, [])
        self._streaming_ids.discard(request_id)
        for completion in completions:
            self._remove_completion(completion)
            if not keep_blocks:
                self.cache.unpublish_blocks(completion)
        if self._model.encoder and completions and completions[0].mm_state:
            self._model.encoder.cancel_unless_needed(self._list_mm_states())
        if self._step_in_flight and not self._requests:
            self._step_in_flight.chunks = []  # It is awaited only when there is a request again.

    def _remove_completion(self, completion: Completion) -> None:
        self.scheduler.remove_sequence(completion)
        self._output_processor.discard_row(completion)
        if self.speculator:
            self.speculator.proposer.remove_sequence(completion)
