"""How long a step may take, and how much work fits in that time, from the measured times of earlier steps."""

import math
from typing import NamedTuple

import numpy as np

MIN_CHUNK = 32
"""Fewer tokens would waste most of a step on reading the weights."""
URGENT_MIN_CHUNK = 4
"""In an `URGENT` step, where latency comes first."""


class StepLimit(NamedTuple):
    """A step aims at the longer of two times, so that a large model does not spend it on reading its weights."""

    seconds: float
    num_minimal_steps: float
    """A multiple of the shortest step that the model has made."""


UNLIMITED = StepLimit(math.inf, 0)
SHARED = StepLimit(0.45, 8)
"""While another client may arrive. A two-token request waits for one such step, and then takes two `URGENT` ones."""
STREAMING = StepLimit(0.325, 6.5)
"""While a caller waits for each token. It is 65% of the longest gap promised, since times are only estimates."""
URGENT = StepLimit(0.1, 3)
"""Just after a very small request has joined other clients."""

_DOUBLING_DEPTH = 4096  # roughly where attention costs a prompt token as much as the linear layers do
_INITIAL_TOKEN_SECONDS = 0.01
_INITIAL_CONTEXT_RATIO, _CONTEXT_RATIO_RANGE = 1 / 1024, (1 / 8192, 1 / 8)
_DECAY, _MIN_INDEPENDENCE = 0.9, 0.05
_MAX_MINIMAL_STEP_TOKENS, _MAX_MINIMAL_STEP_CONTEXT = 4, 4096
_MIN_RELIABLE_SECONDS = 0.1


def get_token_work(position: int) -> float:
    """Return the cost of a prompt token at `position`, relative to the first."""
    return 1 + position / _DOUBLING_DEPTH


class Work(NamedTuple):
    """The size of a step."""

    num_tokens: float
    """One for each decode, and `get_token_work` for each prompt token."""
    num_context_tokens: int
    """The total length of the decoding sequences, whose cache the step reads."""


class Budget(NamedTuple):
    """The time for a step, and the estimated time for each unit of `Work`."""

    seconds: float
    token_seconds: float
    context_seconds: float
    min_chunk: int = MIN_CHUNK
    """Prompt tokens that a step computes whatever time is left."""

    def estimate_seconds(self, num_tokens: float, num_context_tokens: int) -> float:
        return num_tokens * self.token_seconds + num_context_tokens * self.context_seconds


class StepTimeEstimator:
    """An online estimate of a step's time, linear in its `Work`."""

    def __init__(self) -> None:
        self._token_seconds = _INITIAL_TOKEN_SECONDS
        self._context_ratio = _INITIAL_CONTEXT_RATIO  # the cost of a context token over that of a new token
        self._minimal_step_seconds = 0.0  # until one is measured
        self._moments = np.zeros((3, 3))  # of (num_tokens, num_context_tokens, seconds), with exponential decay

    def get_seconds(self, limit: StepLimit) -> float:
        return max(limit.seconds, limit.num_minimal_steps * self._minimal_step_seconds)

    def make_budget(self, seconds: float, *, is_urgent: bool) -> Budget:
        min_chunk = URGENT_MIN_CHUNK if is_urgent else MIN_CHUNK
        return Budget(seconds, self._token_seconds, self._token_seconds * self._context_ratio, min_chunk)

    def record_step(self, work: Work, seconds: float) -> None:
        """Update the estimate. A short step never raises it, since its time is mostly fixed cost."""
        seconds = max(seconds, 1e-6)
        is_reliable = seconds >= _MIN_RELIABLE_SECONDS
        if work.num_tokens <= _MAX_MINIMAL_STEP_TOKENS and work.num_context_tokens <= _MAX_MINIMAL_STEP_CONTEXT:
            self._minimal_step_seconds = min(self._minimal_step_seconds or seconds, seconds)
        elif is_reliable:
            self._fit_context_ratio(work, seconds)
        token_seconds = seconds / (work.num_tokens + work.num_context_tokens * self._context_ratio)
        self._token_seconds = token_seconds if is_reliable else min(token_seconds, self._token_seconds)

    def record_bounds(self, work: Work, min_seconds: float, max_seconds: float) -> None:
        """Update the estimate from a step whose end was not observed, if the estimate is outside its bounds."""
        seconds = self._token_seconds * (work.num_tokens + work.num_context_tokens * self._context_ratio)
        if not min_seconds <= seconds <= max_seconds:
            self.record_step(work, max(min_seconds, min(seconds, max_seconds)))

    def _fit_context_ratio(self, work: Work, seconds: float) -> None:
        """Fit by least squares on the relative error, unless recent steps are too similar to determine the ratio."""
        sample = np.array([*work, seconds]) / seconds
        self._moments = _DECAY * self._moments + np.outer(sample, sample)
        gram = self._moments[:2, :2]
        if np.linalg.det(gram) > _MIN_INDEPENDENCE * gram[0, 0] * gram[1, 1]:
            token_seconds, context_seconds = np.linalg.solve(gram, self._moments[:2, 2])
            if token_seconds > 0:
                self._context_ratio = float(np.clip(context_seconds / token_seconds, *_CONTEXT_RATIO_RANGE))
