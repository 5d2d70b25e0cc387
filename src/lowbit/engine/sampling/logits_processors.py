"""Bans, biases and penalties, which modify a row of logits before sampling."""

import sys
from array import array
from collections.abc import Callable, Collection, Sequence
from functools import cached_property

import numpy as np

from lowbit.core.arrays import Array
from lowbit.engine.messages import EngineRequest
from lowbit.engine.sampling.thinking import ThinkingLimit
from lowbit.engine.sampling_params import SamplingParams
from lowbit.text.tokenizer import Tokenizer

type LogitsProcessor = Callable[[Array, Sequence[int]], None]
"""Modifies a row of logits in place, given the token ids generated so far."""

type _BiasesByPrefix = dict[tuple[int, ...], dict[int, float]]


class SharedProcessors:
    """The stateless logits processors and the stop tokens for equal parameters. It refers to no prompt."""

    def __init__(self, request: EngineRequest, end_ids: frozenset[int], tokenizer: Tokenizer | None) -> None:
        self._params, self._bad_sequences = request.params, request.bad_sequences
        self._thinking_budget, self._assistant_turn = request.thinking_budget, request.assistant_turn
        self._has_grammar, self._tokenizer = request.grammar is not None, tokenizer
        self._all_end_ids = end_ids.union(request.assistant_turn.end_token_ids)
        self.end_ids = frozenset() if request.params.ignore_eos else self._all_end_ids
        self.stop_ids = self.end_ids.union(request.params.stop_token_ids)
        self.num_token_ids = sys.maxsize
        """Logits from this index on belong to the padding of the head, and are never sampled."""
        if tokenizer:
            self.num_token_ids = max(tokenizer.num_token_ids, max(self._all_end_ids, default=0) + 1)

    def applies_to(self, request: EngineRequest) -> bool:
        return (
            request.params is self._params
            and request.bad_sequences is self._bad_sequences
            and request.thinking_budget == self._thinking_budget
            and request.assistant_turn == self._assistant_turn
            and (request.grammar is not None) == self._has_grammar
        )

    @cached_property
    def processors(self) -> list[LogitsProcessor]:
        """In vLLM's order. They are built on first use, so that a queued request holds no copy of its parameters."""
        params, processors = self._params, []
        if params.allowed_token_ids:
            processors.append(_allow_tokens(params.allowed_token_ids))
        if undefined_ids := self._find_undefined_ids():
            processors.append(_ban_tokens(undefined_ids, sys.maxsize))
        if self._bad_sequences:
            processors.append(_ban_sequences(self._bad_sequences))
        if params.min_tokens:
            # A grammar may need a stop token as text.
            stop_token_ids = () if self._has_grammar else params.stop_token_ids
            processors.append(_ban_tokens([*self._all_end_ids, *stop_token_ids], params.min_tokens))
        if params.logit_bias:
            processors.append(_add_biases(params.logit_bias.keys(), params.logit_bias.values()))
        if self._thinking_budget and self._tokenizer:
            processors.append(ThinkingLimit(self._tokenizer, self._thinking_budget))
        return processors

    def make_transformers_processors(self, prompt_ids: Sequence[int]) -> list[LogitsProcessor]:
        """Return the processors of `TRANSFORMERS_FIELDS`. They treat the prompt as part of the sequence."""
        params, processors = self._params, []
        if self._biases_by_prefix:
            processors.append(_bias_sequences(self._biases_by_prefix, prompt_ids))
        if params.no_repeat_ngram_size:
            processors.append(_ban_repeated_ngrams(params.no_repeat_ngram_size, prompt_ids))
        if params.begin_suppress_tokens:
            processors.append(_ban_tokens(params.begin_suppress_tokens, 1))
        if params.min_length > len(prompt_ids):
            processors.append(_ban_tokens(list(self._all_end_ids), params.min_length - len(prompt_ids)))
        return processors

    @cached_property
    def _biases_by_prefix(self) -> _BiasesByPrefix:
        """`sequence_bias` and `bad_words_ids`. As in transformers, an end token alone is not a bad word."""
        biases: _BiasesByPrefix = {}
        for (*prefix, last_id), bias in self._params.sequence_bias:
            biases.setdefault(tuple(prefix), {})[last_id] = bias
        for *prefix, last_id in self._params.bad_words_ids:
            if prefix or last_id not in self._all_end_ids:
                biases.setdefault(tuple(prefix), {})[last_id] = -np.inf
        return biases

    def _find_undefined_ids(self) -> list[int]:
        """Return the ids below `num_token_ids` that are neither tokens nor end ids. Few vocabularies have any."""
        if self._tokenizer is None:
            return []
        candidates = (*self._tokenizer.undefined_ids, *range(self._tokenizer.num_token_ids, self.num_token_ids))
        return [token_id for token_id in candidates if token_id not in self._all_end_ids]


def _allow_tokens(token_ids: Sequence[int]) -> LogitsProcessor:
    indices = np.array(token_ids, np.intp)

    def process_logits(logits: Array, output_ids: Sequence[int]) -> None:
        allowed_logits = logits[indices]
        logits.fill(-np.inf)
        logits[indices] = allowed_logits

    return process_logits


def _ban_sequences(sequences: Sequence[tuple[int, ...]]) -> LogitsProcessor:
    last_ids_by_prefix: dict[tuple[int, ...], list[int]] = {}
    for sequence in sequences:
        last_ids_by_prefix.setdefault(sequence[:-1], []).append(sequence[-1])
    prefix_lengths = {len(prefix) for prefix in last_ids_by_prefix}

    def process_logits(logits: Array, output_ids: Sequence[int]) -> None:
        for length in prefix_lengths:
            start = len(output_ids) - length
            if start >= 0 and (banned_ids := last_ids_by_prefix.get(tuple(output_ids[start:]))):
                logits[banned_ids] = -np.inf

    return process_logits


def _bias_sequences(biases_by_prefix: _BiasesByPrefix, prompt_ids: Sequence[int]) -> LogitsProcessor:
    prefix_lengths = {len(prefix) for prefix in biases_by_prefix}
    tail_length = max(prefix_lengths) + 1

    def process_logits(logits: Array, output_ids: Sequence[int]) -> None:
        tail = (*prompt_ids[-tail_length:], *output_ids[-tail_length:])
        for suffix in {tail[-length:] if length else () for length in prefix_lengths}:
            for token_id, bias in biases_by_prefix.get(suffix, {}).items():
                if token_id < len(logits):
                    logits[token_id] += bias

    return process_logits


def _ban_repeated_ngrams(ngram_size: int, prompt_ids: Sequence[int]) -> LogitsProcessor:
    prompt_array = np.array(prompt_ids, np.intp)

    def process_logits(logits: Array, output_ids: Sequence[int]) -> None:
        token_ids = np.concatenate([prompt_array, np.array(output_ids, np.intp)])
        positions = np.arange(ngram_size - 1, len(token_ids))  # of the last token of each n-gram
        for distance in range(1, min(ngram_size, len(token_ids))):
            positions = positions[token_ids[positions - distance] == token_ids[-distance]]
        logits[token_ids[positions]] = -np.inf

    return process_logits


def _ban_tokens(token_ids: Sequence[int], num_positions: int) -> LogitsProcessor:
    indices = np.array(token_ids, np.intp)

    def process_logits(logits: Array, output_ids: Sequence[int]) -> None:
        if len(output_ids) < num_positions:
            logits[indices[indices < len(logits)]] = -np.inf  # A tokenizer may have more ids than the head has rows.

    return process_logits


def _add_biases(token_ids: Collection[int], biases: Collection[float]) -> LogitsProcessor:
    indices, values = np.fromiter(token_ids, np.intp), np.fromiter(biases, np.float32)

    def process_logits(logits: Array, output_ids: Sequence[int]) -> None:
        logits[indices] += values

    return process_logits


class Penalties:
    """One sequence's logits processor. The repetition penalty covers the prompt too, and the other two do not."""

    def __init__(self, params: SamplingParams, prompt_token_ids: Sequence[int]) -> None:
        self._params = params
        self._prompt_ids = array("q", set(prompt_token_ids) if params.repetition_penalty != 1 else ())
        self._indices: dict[int, int] = {}  # of each distinct generated token in the next two arrays
        self._token_ids, self._penalties = array("q"), array("d")
        self._num_counted = 0

    def __call__(self, logits: Array, output_ids: Sequence[int]) -> None:
        self._count_tokens(output_ids)
        if (penalty := self._params.repetition_penalty) != 1:
            seen_ids = np.frombuffer(self._prompt_ids + self._token_ids, np.int64)
            values = logits[seen_ids]
            logits[seen_ids] = np.where(values > 0, values / penalty, values * penalty)
        logits[np.frombuffer(self._token_ids, np.int64)] -= np.frombuffer(self._penalties)

    def _count_tokens(self, output_ids: Sequence[int]) -> None:
        for token_id in output_ids[self._num_counted :]:
            index = self._indices.setdefault(token_id, len(self._token_ids))
            if index == len(self._token_ids):
                self._token_ids.append(token_id)
                self._penalties.append(self._params.presence_penalty)
            self._penalties[index] += self._params.frequency_penalty
        self._num_counted = len(output_ids)
