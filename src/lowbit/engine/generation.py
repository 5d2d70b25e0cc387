"""A request in progress: from rows of logits to tokens, text and the reason to stop."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, override

import numpy as np

from lowbit.core.arrays import Array
from lowbit.core.batch import BLOCK_TOKENS
from lowbit.engine.encoder_cache import EncoderCache, MultimodalState
from lowbit.engine.logprobs import Logprobs, PackedLogprobs
from lowbit.engine.messages import EngineRequest, Update
from lowbit.engine.sampling.host_sampler import compute_logprobs
from lowbit.engine.sampling.logits_processors import SharedProcessors
from lowbit.engine.sampling.sampler import Sampler
from lowbit.engine.sequence import Sequence
from lowbit.text.detokenizer import IncrementalDetokenizer
from lowbit.text.worker_queue import SLOW_CALL_SECONDS, ResultPending

if TYPE_CHECKING:
    from lowbit.text.grammar import Grammar
    from lowbit.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class ModelContext:
    """What a request needs from its model and runner."""

    tokenizer: Tokenizer | None
    encoder: EncoderCache | None
    context_length: int
    samples_on_device: bool
    has_state: bool


class RequestState:
    """What a request's `n` sequences share. The first computes the prompt, and the others fork at its end."""

    def __init__(
        self, request: EngineRequest, model: ModelContext, processors: SharedProcessors, grammar: Grammar | None
    ) -> None:
        params = request.params
        self.request, self.model, self.processors, self.grammar = request, model, processors, grammar
        free_tokens = model.context_length - len(request.prompt_token_ids)
        self.max_tokens = free_tokens if params.max_tokens is None else min(params.max_tokens, free_tokens)
        self.unfinished_indices = set(range(params.n))
        self.num_cached_tokens = 0
        self.is_prefilled = False
        self.needs_logits = params.logprobs is not None or params.prompt_logprobs is not None
        """Whether log probabilities are still to be computed from its rows."""
        self._prompt_logits: Array | None = None
        self._prompt_logprobs: list[Logprobs | None] | None = None
        if params.prompt_logprobs is not None and not request.returns_prompt_logits:
            self._prompt_logprobs = [None]

    def add_prompt_logits(self, position: int, logits: Array) -> None:
        """Process the logits of the prompt's tokens from `position` on."""
        request, stop = self.request, position + len(logits)
        if request.returns_prompt_logits:
            if self._prompt_logits is None:
                self._prompt_logits = np.empty((len(request.prompt_token_ids), logits.shape[1]), np.float32)
            self._prompt_logits[position:stop] = logits
        elif self._prompt_logprobs is not None:
            next_ids = request.prompt_token_ids[position + 1 : stop + 1]
            for row, token_id in zip(logits, next_ids, strict=False):  # No token follows the last row.
                entries = compute_logprobs(row, token_id, request.params.prompt_logprobs or 0)
                self._prompt_logprobs.append(PackedLogprobs(entries))

    def finish_prefill(self, num_cached_tokens: int) -> None:
        self.is_prefilled, self.num_cached_tokens = True, num_cached_tokens
        self.needs_logits = self.request.params.logprobs is not None

    def make_first_update(self, index: int) -> Update:
        return Update(
            self.request.request_id,
            index,
            num_cached_tokens=self.num_cached_tokens,
            prompt_logprobs=self._prompt_logprobs,
            prompt_logits=self._prompt_logits,
        )

    def make_error_updates(self, error: str, *, is_invalid_request: bool = False) -> list[Update]:
        request_id = self.request.request_id
        return [
            Update(request_id, index, finish_reason="error", error=error, is_invalid_request=is_invalid_request)
            for index in sorted(self.unfinished_indices)
        ]


class Completion(Sequence):
    """One of a request's `n` sequences."""

    def __init__(self, state: RequestState, index: int, cache_salt: bytes) -> None:
        request, params, model = state.request, state.request.params, state.model
        prompt = request.prompt_token_ids
        logits_start = len(prompt) - 1 if params.prompt_logprobs is None else 0
        super().__init__(prompt, logits_start, cache_salt, state.max_tokens)
        self.state, self.index, self._params = state, index, params
        self.output_ids: list[int] = []
        self.sampler = Sampler(
            request, index, state.processors, state.grammar, samples_on_device=model.samples_on_device
        )
        self.mm_state = MultimodalState(request, model.encoder) if model.encoder and request.mm_items else None
        self.may_block = bool(self.mm_state or state.grammar)
        self.has_host_work = bool(params.stop) or params.logprobs is not None or params.prompt_logprobs is not None
        """Whether a row can take long to process even if `sampler.uses_runner_token`."""
        # Deferring a row discards the step after it, which a recurrent state does not allow.
        self._allows_overlap = params.n == 1 and not (model.has_state and self.has_host_work)
        for start, _, mm_item in request.mm_items:
            block_index = start // BLOCK_TOKENS
            key = start.to_bytes(4, "little") + mm_item.key
            self.extra_block_keys[block_index] = self.extra_block_keys.get(block_index, b"") + key
        self._detokenizer = self._make_detokenizer(model.tokenizer) if model.tokenizer and params.detokenize else None

    @override
    def can_compute(self, stop: int) -> bool:
        grammar = self.sampler.grammar
        if grammar and stop == len(self.token_ids) and grammar.is_busy:
            return False
        return self.mm_state is None or self.mm_state.acquire_embeddings(self.num_scheduled_tokens, stop)

    @override
    def can_overlap(self) -> bool:
        return self._allows_overlap and self.sampler.uses_runner_token

    def fork(self, index: int) -> Completion:
        """Return another sequence at the end of the prompt, whose full blocks it will find in the prefix cache."""
        completion = Completion(self.state, index, self.cache_salt)
        completion.logits_start = len(completion.token_ids) - 1
        completion.is_resumed = True
        completion.digests = self.digests.copy()
        return completion

    def append_token(self, logits: Array, row: int, runner_token: int, is_late: bool = False) -> Update | None:
        """Append a token that is chosen from `logits[row]`, for which the runner chose `runner_token`.

        If the grammar's mask is not ready, change nothing and return None. With `is_late`, do not wait for the mask.
        """
        state, params, sampler, output_ids = self.state, self._params, self.sampler, self.output_ids
        if grammar := sampler.grammar:
            grammar.timeout = 0 if is_late else SLOW_CALL_SECONDS
            if grammar.is_busy:
                grammar.prefetch_mask()
                return None
        # While the output would not yet parse, stop tokens and stop strings are ordinary text.
        may_stop = len(output_ids) >= params.min_tokens and (grammar is None or grammar.is_satisfied)
        token_id: int | None = runner_token
        if not sampler.uses_runner_token or runner_token >= sampler.num_token_ids:
            try:
                token_id = sampler.choose_token(logits[row], runner_token, output_ids)
            except ResultPending:
                return None

        if output_ids:
            update = Update(state.request.request_id, self.index, "", [])
            update.num_cached_tokens = state.num_cached_tokens
        else:
            update = state.make_first_update(self.index)
        detokenizer = self._detokenizer
        if token_id is None:
            update.finish_reason = "stop"
            update.text = detokenizer.flush() if detokenizer else ""
            return update
        self.token_ids.append(token_id)
        output_ids.append(token_id)
        update.token_ids.append(token_id)
        if params.logprobs is not None:
            update.logprobs = [PackedLogprobs(compute_logprobs(logits[row], token_id, params.logprobs))]

        is_stop_token = may_stop and token_id in state.processors.stop_ids
        if is_stop_token:
            update.finish_reason = "stop"
            update.stop_reason = None if token_id in state.processors.end_ids else token_id
        elif grammar and grammar.is_exhausted:
            update.finish_reason = "stop"
        elif len(output_ids) == state.max_tokens:
            update.finish_reason = "length"
        if detokenizer:
            if not is_stop_token or params.include_stop_str_in_output:
                update.text = detokenizer.push(token_id, may_stop=may_stop)
            if detokenizer.matched_stop is not None:
                update.finish_reason, update.stop_reason = "stop", detokenizer.matched_stop
            elif update.finish_reason:
                update.text += detokenizer.flush()
        return update

    def _make_detokenizer(self, tokenizer: Tokenizer) -> IncrementalDetokenizer:
        request, params = self.state.request, self._params
        # A grammar that applies from the first token has matched any leading space, which must then stay in the text.
        is_constrained = request.grammar is not None and params.grammar_after is None
        starts_text = request.assistant_turn.starts_message and not is_constrained
        return IncrementalDetokenizer(
            tokenizer,
            () if starts_text else request.prompt_token_ids,
            stop=params.stop,
            include_stop=params.include_stop_str_in_output,
            skip_special_tokens=params.skip_special_tokens,
            keep=params.keep_special_tokens,
        )
