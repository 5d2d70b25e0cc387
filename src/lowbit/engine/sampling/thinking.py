"""Ending a thinking block that has used its token budget."""

from collections.abc import Sequence

import numpy as np

from lowbit.core.arrays import Array
from lowbit.engine.messages import ThinkingBudget
from lowbit.text.tokenizer import Tokenizer

_GRACE_TOKENS = 16  # to finish a character


class ThinkingLimit:
    """A logits processor."""

    def __init__(self, tokenizer: Tokenizer, budget: ThinkingBudget) -> None:
        self._tokenizer, self._budget = tokenizer, budget
        self._prefix = budget.start_marker if budget.is_open else ""
        self._max_length = max(budget.max_tokens, len(budget.start_marker)) + _GRACE_TOKENS  # after the start marker
        self._end_token_ids = tokenizer.encode(budget.end_marker, add_special_tokens=False)

    def __call__(self, logits: Array, output_ids: Sequence[int]) -> None:
        if (token_id := self.get_forced_token(output_ids)) is not None:
            logits.fill(-np.inf)
            logits[token_id] = 0

    def get_forced_token(self, output_ids: Sequence[int]) -> int | None:
        """Return the token that must follow `output_ids`, if any."""
        max_tokens, start_marker, end_marker, _ = self._budget
        if len(output_ids) >= self._max_length + len(self._end_token_ids):
            return None
        for length in range(max_tokens, len(output_ids) + 1):
            text = (self._prefix + self._tokenizer.decode(output_ids[:length])).lstrip()
            if end_marker in text or not text.startswith(start_marker[: len(text)]):
                break
            can_end = not text.endswith("\ufffd") or length == self._max_length
            if text.startswith(start_marker) and can_end:
                return next(iter(self._end_token_ids[len(output_ids) - length :]), None)
        return None
