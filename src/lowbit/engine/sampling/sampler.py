"""The choice of one sequence's next token: by the runner, or on the host after logits processors and a grammar."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from lowbit.core.arrays import Array
from lowbit.core.batch import RowSampling
from lowbit.core.errors import LowbitError
from lowbit.engine.messages import EngineRequest
from lowbit.engine.sampling.host_sampler import get_uniform, iter_uniforms, sample_token
from lowbit.engine.sampling.logits_processors import LogitsProcessor, Penalties, SharedProcessors

if TYPE_CHECKING:
    from lowbit.text.grammar import Grammar

_MIN_TEMPERATURE = 1e-5  # A lower one is greedy.
_MAX_INT32 = 2**31 - 1
_ARGMAX = RowSampling()
_NO_TOKEN_MESSAGE = (
    "allowed_token_ids, bad_words, min_tokens and structured_outputs leave no token to choose "
    "among those that the tokenizer defines. Loosen one."
)


class Sampler:
    """For the sequence `index` among a request's `n`."""

    def __init__(
        self,
        request: EngineRequest,
        index: int,
        shared: SharedProcessors,
        grammar: Grammar | None = None,
        *,
        samples_on_device: bool = False,
    ) -> None:
        params = request.params
        self._request, self._index, self._shared = request, index, shared
        self._is_greedy = params.temperature < _MIN_TEMPERATURE
        self._has_filters = not self._is_greedy and (params.top_p < 1 or params.top_k > 0 or params.min_p > 0)
        self._can_use_device = samples_on_device and params.n == 1  # `n` sequences share their first row.
        self.num_token_ids = shared.num_token_ids
        self.grammar = grammar and grammar.copy()

    @cached_property
    def uses_runner_token(self) -> bool:
        """Whether the next token is the one in the runner's `StepOutput`."""
        return (self._is_greedy or self._can_use_device) and not self._processors and not self.grammar

    @cached_property
    def _processors(self) -> list[LogitsProcessor]:
        params, prompt_ids = self._request.params, self._request.prompt_token_ids
        processors = [*self._shared.make_transformers_processors(prompt_ids), *self._shared.processors]
        if params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty:
            processors.append(Penalties(params, prompt_ids))
        return processors

    def get_row_sampling(self, position: int) -> RowSampling:
        """Return how the runner chooses the token at `position`. Unless `uses_runner_token`, it takes the argmax."""
        if self._is_greedy or not self.uses_runner_token:
            return _ARGMAX
        params = self._request.params
        top_k = params.top_k if 0 < params.top_k < min(self.num_token_ids, _MAX_INT32) else 0
        uniform = get_uniform(self._request.seed, self._index, position)
        return RowSampling(params.temperature, params.min_p, top_k, params.top_p, uniform)

    def choose_token(self, logits: Array, argmax: int, output_ids: Sequence[int]) -> int | None:
        """Choose the token after `output_ids` on the host, without modifying `logits`.

        Return None if the grammar is complete.
        """
        if self._processors:
            logits = logits.copy()
            for process_logits in self._processors:
                process_logits(logits, output_ids)
        logits = logits[: self.num_token_ids]
        if self._processors or argmax >= len(logits):
            argmax = int(logits.argmax())
            if not math.isfinite(logits[argmax]):
                raise LowbitError(_NO_TOKEN_MESSAGE)
        uniforms = self._iter_uniforms(len(self._request.prompt_token_ids) + len(output_ids))
        if self.grammar is None:
            return self._sample_token(logits, argmax, uniforms)
        may_stop = self.grammar.is_satisfied and len(output_ids) >= self._request.params.min_tokens
        stop_ids = self._shared.stop_ids if may_stop else ()
        return self._sample_with_grammar(self.grammar, stop_ids, logits, argmax, uniforms)

    def choose_draft_token(self, logits: Array, position: int) -> int:
        """Sample from a draft model's logits with the same random numbers, which raises the acceptance rate."""
        logits = logits[: self.num_token_ids]
        argmax = int(logits.argmax())
        if not math.isfinite(logits[argmax]):
            return argmax
        return self._sample_token(logits, argmax, self._iter_uniforms(position))

    def _iter_uniforms(self, position: int) -> Iterator[float]:
        return iter_uniforms(self._request.seed, self._index, position)

    def _sample_token(self, logits: Array, argmax: int, uniforms: Iterator[float]) -> int:
        if self._is_greedy:
            return argmax
        return sample_token(logits, float(logits[argmax]), self._request.params, uniforms)

    def _sample_with_grammar(
        self, grammar: Grammar, stop_ids: Collection[int], logits: Array, argmax: int, uniforms: Iterator[float]
    ) -> int | None:
        """Compute the mask only if an unconstrained sample is rejected. Without filters, the distribution is equal."""
        if not self._has_filters:
            token_id = self._sample_token(logits, argmax, uniforms)
            if token_id in stop_ids or grammar.accept_token(token_id):
                return token_id
        mask = grammar.get_allowed_mask(len(logits))
        if grammar.is_satisfied and not mask.any():
            return None
        mask[[token_id for token_id in stop_ids if token_id < len(logits)]] = True
        for get_candidates in (lambda: np.flatnonzero(mask), grammar.find_alternative_tokens):
            candidates = get_candidates()
            candidate_logits = logits[candidates]
            while len(candidates) and math.isfinite(candidate_logits[argmax := int(candidate_logits.argmax())]):
                index = self._sample_token(candidate_logits, argmax, uniforms)
                token_id = int(candidates[index])
                if token_id in stop_ids or grammar.accept_token(token_id):
                    return token_id
                candidate_logits[index] = -np.inf
        raise LowbitError(_NO_TOKEN_MESSAGE)
