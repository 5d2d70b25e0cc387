"""Prompt lookup: if a sequence's last tokens occurred before, propose the tokens that followed them."""

from __future__ import annotations

from array import array
from collections.abc import Mapping

from lowbit.engine.generation import Completion
from lowbit.engine.speculative.proposer import MAX_DRAFT

_INITIAL_PROBABILITIES = (0.0, 0.15, 0.3, 0.45, 0.55, 0.65, 0.7, 0.75, 0.8, 0.8, 0.85, 0.85, 0.92)
"""That a match of each length continues. Each sequence then learns its own."""
_LONG_MATCH = len(_INITIAL_PROBABILITIES) - 1
_LEARNING_RATE, _LONG_LEARNING_RATE = 0.1, 0.04
_MIN_PROBABILITY = 0.05


class PromptLookup:
    """A `Proposer` that looks up n-grams of `min_length` to `max_length` tokens."""

    forward_seconds = 0.0

    def __init__(self, min_length: int, max_length: int) -> None:
        self._ngram_sizes = sorted({min_length, (min_length + max_length) // 2, max_length}, reverse=True)
        self._matchers: dict[Completion, NgramMatcher] = {}

    def estimate_acceptance(self, completion: Completion, max_tokens: int) -> list[float]:
        if (matcher := self._matchers.get(completion)) is None:
            matcher = self._matchers[completion] = NgramMatcher(completion.token_ids, self._ngram_sizes)
        matcher.index_new_tokens()
        return matcher.estimate_acceptance(max_tokens)

    def propose_drafts(self, lengths: Mapping[Completion, int]) -> dict[Completion, list[int]]:
        return {completion: self._matchers[completion].propose_draft(length) for completion, length in lengths.items()}

    def remove_sequence(self, completion: Completion) -> None:
        self._matchers.pop(completion, None)


class NgramMatcher:
    """Follows a growing array of tokens, in constant time for each. It learns from every match, drafted or not."""

    def __init__(self, token_ids: array[int], ngram_sizes: list[int]) -> None:
        self._token_ids, self._ngram_sizes = token_ids, ngram_sizes
        self._next_positions: dict[bytes, int] = {}  # the position after each n-gram's last occurrence
        self._num_indexed = 0
        self._match_end = self._match_length = 0  # of an earlier occurrence of the last tokens
        self._probabilities = list(_INITIAL_PROBABILITIES)

    def index_new_tokens(self) -> None:
        token_ids, length = self._token_ids, len(self._token_ids)
        if not self._num_indexed or length - self._num_indexed > MAX_DRAFT + 1:  # the prompt, or many undrafted steps
            for size in self._ngram_sizes:
                ends = range(max(size, self._num_indexed), length)
                self._next_positions.update((token_ids[end - size : end].tobytes(), end) for end in ends)
            self._num_indexed, self._match_length = length - 1, 0
        for position in range(self._num_indexed, length):
            if self._match_length:
                self._extend_match(token_ids[self._match_end] == token_ids[position])
            self._index_ngrams(position + 1)
        self._num_indexed = length

    def estimate_acceptance(self, max_tokens: int) -> list[float]:
        if not self._match_length:
            return []
        probabilities, probability = [], 1.0
        for length in range(self._match_length, self._match_length + max_tokens):
            probability *= self._probabilities[min(length, _LONG_MATCH)]
            if probability < _MIN_PROBABILITY:
                break
            probabilities.append(probability)
        return probabilities

    def propose_draft(self, length: int) -> list[int]:
        """Return the tokens after the match, repeated if they reach the end of the sequence."""
        continuation = self._token_ids[self._match_end : self._match_end + length].tolist()
        return (continuation * length)[:length]

    def _extend_match(self, is_equal: bool) -> None:
        index = min(self._match_length, _LONG_MATCH)
        rate = _LONG_LEARNING_RATE if index == _LONG_MATCH else _LEARNING_RATE
        self._probabilities[index] += rate * (is_equal - self._probabilities[index])
        self._match_end += 1
        self._match_length = self._match_length + 1 if is_equal else 0

    def _index_ngrams(self, end: int) -> None:
        """Index the n-grams that end at `end`, and switch to an earlier occurrence if it is a longer match."""
        token_ids = self._token_ids
        for size in self._ngram_sizes:
            if size > end:
                continue
            ngram = token_ids[end - size : end].tobytes()
            if size > self._match_length and (match_end := self._next_positions.get(ngram)):
                length, max_length = size, min(match_end, _LONG_MATCH)
                while length < max_length and token_ids[match_end - length - 1] == token_ids[end - length - 1]:
                    length += 1
                self._match_end, self._match_length = match_end, length
            self._next_positions[ngram] = end
