"""Proposing draft tokens, so that one step can verify several. A draft never changes what is generated."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Protocol

import numpy as np

from lowbit.engine.generation import Completion
from lowbit.engine.scheduler import Chunk, Scheduler

MAX_DRAFT = 31

_MAX_ROWS = 128
_MAX_CONTEXT_TOKENS = 1 << 17  # of a batch; a proposer needs time and memory for each
_MAX_HOST_SECONDS = 0.005  # for one row of a sequence, whose draft would multiply it
_MIN_SPEEDUP = 1.03
_MAX_ACCEPTANCE = 0.9  # If even this probability gives no speedup, the proposer is not called.
_LEARNING_RATE, _DECAY_RATE, _MAX_LOG_ERROR = 0.2, 0.002, 0.25


class Proposer(Protocol):
    forward_seconds: float
    """The time to add one token to every draft."""

    def estimate_acceptance(self, completion: Completion, max_tokens: int) -> list[float]:
        """Return, for each length up to `max_tokens`, the probability that a draft of that length is accepted."""

    def propose_drafts(self, lengths: Mapping[Completion, int]) -> Mapping[Completion, list[int]]:
        """Return a draft of up to each length. It is called directly after `estimate_acceptance`."""

    def remove_sequence(self, completion: Completion) -> None: ...


class StepCosts:
    """How a step's time grows with its rows.

    It is learned from consecutive steps of the same sequences, so that their lengths and the machine's load cancel.
    """

    def __init__(self) -> None:
        num_rows = np.arange(_MAX_ROWS + 1)
        default_costs = np.maximum(np.interp(num_rows, [1, 4, 8, 16], [1, 1.06, 1.25, 2]), num_rows / 8)
        self._default_growth = np.diff(np.log(default_costs))
        self._growth = self._default_growth.copy()  # of the logarithm, from each row count to the next
        self._last_step = (0, 0, 0.0)
        self.relative_costs: list[float] = []
        """By row count, relative to a step of one row."""
        self.single_row_seconds = math.inf
        self._update_costs()

    def record_step(self, num_sequences: int, num_rows: int, seconds: float) -> None:
        last_sequences, last_rows, last_seconds = self._last_step
        self._last_step = num_sequences, num_rows, seconds
        if num_sequences == last_sequences and num_rows != last_rows and min(seconds, last_seconds) > 0:
            expected_ratio = self.relative_costs[num_rows] / self.relative_costs[last_rows]
            error = math.log(seconds / last_seconds / expected_ratio)
            error = max(-_MAX_LOG_ERROR, min(error, _MAX_LOG_ERROR))
            low, high = sorted((num_rows, last_rows))
            self._growth[low:high] += _LEARNING_RATE * error / (num_rows - last_rows)
        self._growth += _DECAY_RATE * (self._default_growth - self._growth)  # or noise could stop drafts permanently
        self._update_costs()
        self.single_row_seconds = max(seconds, 1e-9) / self.relative_costs[num_rows]

    def _update_costs(self) -> None:
        self.relative_costs = [1.0, *np.maximum.accumulate(np.exp(self._growth.cumsum())).tolist()]


class Speculator:
    """Chooses the draft lengths that maximize tokens per second. Under load or with poor acceptance they are 0."""

    def __init__(self, proposer: Proposer, max_draft_tokens: int) -> None:
        self.proposer, self._max_draft_tokens, self._costs = proposer, max_draft_tokens, StepCosts()

    def add_drafts(self, chunks: list[Chunk[Completion]], scheduler: Scheduler[Completion]) -> list[Chunk[Completion]]:
        """Set `draft_token_ids` in a step that has only decodes, and return its extended chunks."""
        num_sequences, costs, limits = len(chunks), self._costs.relative_costs, scheduler.limits
        num_free_rows = min(limits.num_tokens, limits.num_logit_rows, _MAX_ROWS) - num_sequences
        if num_free_rows <= 0:
            return chunks
        if (1 + _MAX_ACCEPTANCE) * costs[num_sequences] < _MIN_SPEEDUP * costs[min(2 * num_sequences, _MAX_ROWS)]:
            return chunks
        if num_sequences > 1 and scheduler.work.num_context_tokens > _MAX_CONTEXT_TOKENS:
            return chunks
        candidates: list[tuple[float, Completion]] = []
        for completion, _, length, _ in chunks:
            if completion.output_ids and completion.host_seconds < _MAX_HOST_SECONDS:
                max_tokens = min(self._max_draft_tokens, num_free_rows, completion.max_length - length - 1)
                probabilities = self.proposer.estimate_acceptance(completion, max_tokens)
                candidates += [(probability, completion) for probability in probabilities]
        candidates.sort(key=lambda candidate: -candidate[0])
        lengths = self._choose_lengths(num_sequences, candidates[:num_free_rows])
        if not lengths:
            return chunks
        for completion, draft in self.proposer.propose_drafts(lengths).items():
            completion.draft_token_ids = draft[: scheduler.allocate_draft(completion, len(draft))]
            completion.num_scheduled_tokens += len(completion.draft_token_ids)
        return [
            (completion, start, completion.num_scheduled_tokens, completion.num_scheduled_tokens - start)
            for completion, start, _, _ in chunks
        ]

    def record_step(self, num_sequences: int, num_rows: int, seconds: float) -> None:
        """Record the time of a step that has only decodes."""
        if num_rows <= _MAX_ROWS:
            self._costs.record_step(num_sequences, num_rows, seconds)

    def _choose_lengths(
        self, num_sequences: int, candidates: Sequence[tuple[float, Completion]]
    ) -> dict[Completion, int]:
        """Return the draft lengths for the prefix of `candidates` that gives the highest expected token rate."""
        costs = self._costs.relative_costs
        forward_cost = self.proposer.forward_seconds / self._costs.single_row_seconds
        max_rate = _MIN_SPEEDUP * num_sequences / costs[num_sequences]
        lengths: dict[Completion, int] = {}
        selected_lengths: dict[Completion, int] = {}
        gains = accumulate(probability for probability, _ in candidates)
        for num_rows, ((_, completion), gain) in enumerate(zip(candidates, gains, strict=True), num_sequences + 1):
            lengths[completion] = lengths.get(completion, 0) + 1
            rate = (num_sequences + gain) / (costs[num_rows] + forward_cost * max(lengths.values()))
            if rate > max_rate:
                selected_lengths, max_rate = lengths.copy(), rate
        return selected_lengths
