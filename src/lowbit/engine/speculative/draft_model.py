"""Drafts from a smaller model with the same tokenizer and a separate cache."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, override

from lowbit.core.batch import BatchLimits, SamplingMetadata
from lowbit.engine.generation import Completion
from lowbit.engine.kv_cache import KVCacheManager
from lowbit.engine.scheduler import Chunk, make_batch
from lowbit.engine.sequence import Sequence

if TYPE_CHECKING:
    from lowbit.graph.backend import ModelRunner

_INITIAL_PROBABILITY = 0.7
_LEARNING_RATE = 0.06
_RECOVERY_RATE = 0.005  # for each step without a draft, so that drafting is eventually retried
_MAX_PREFILL_TOKENS = 128  # in one step, since streams wait for them


class _DraftSequence(Sequence):
    """The draft model's copy of `target`. Only tokens that `target` has generated are committed."""

    def __init__(self, target: Completion) -> None:
        super().__init__((), 0)
        self.target = target
        self.acceptance_probability = _INITIAL_PROBABILITY
        self.proposed_ids: list[int] = []
        """The last draft, which follows `token_ids`."""

    @override
    def get_digest(self, block_index: int) -> bytes:
        return self.target.get_digest(block_index)

    def record_acceptance(self, new_ids: Iterable[int]) -> int:
        """Compare the last draft with the tokens that were generated since, and return how many were accepted."""
        proposed_ids, self.proposed_ids = self.proposed_ids, []
        if not proposed_ids:
            self.acceptance_probability += _RECOVERY_RATE * (_INITIAL_PROBABILITY - self.acceptance_probability)
        num_accepted = 0
        for proposed_id, token_id in zip(proposed_ids, new_ids, strict=False):
            self.acceptance_probability += _LEARNING_RATE * ((proposed_id == token_id) - self.acceptance_probability)
            if proposed_id != token_id:
                break
            num_accepted += 1
        return num_accepted


class DraftModel:
    """A `Proposer`. Its `vocab_size` and the main model's may differ in their padding."""

    def __init__(
        self, runner: ModelRunner, limits: BatchLimits, vocab_size: int, cache_windows: Iterable[int | None] = (None,)
    ) -> None:
        self.forward_seconds = 0.0
        self.cache = KVCacheManager(limits, cache_windows)
        self._runner, self._limits, self._vocab_size = runner, limits, vocab_size
        self._sequences: dict[Completion, _DraftSequence] = {}

    def estimate_acceptance(self, completion: Completion, max_tokens: int) -> list[float]:
        if (sequence := self._sequences.get(completion)) is None:
            sequence = self._sequences[completion] = _DraftSequence(completion)
        self._append_new_tokens(sequence)
        max_tokens = min(max_tokens, self._limits.context_length - len(sequence.token_ids))
        return [sequence.acceptance_probability**length for length in range(1, max_tokens + 1)]

    def propose_drafts(self, lengths: Mapping[Completion, int]) -> dict[Completion, list[int]]:
        """A sequence gets no draft until its prompt is computed, one chunk in each step."""
        chunks = self._schedule_chunks(lengths)
        sequences = [sequence for sequence, _, _, _ in chunks]
        while chunks:
            chunks = self._run_forward(chunks, lengths)
        for sequence in sequences:
            del sequence.token_ids[len(sequence.target.token_ids) :]
        return {sequence.target: sequence.proposed_ids for sequence in sequences}

    def remove_sequence(self, completion: Completion) -> None:
        sequence = self._sequences.pop(completion, None)
        if sequence and sequence.slot >= 0:
            self.cache.free_sequence(sequence)

    def _append_new_tokens(self, sequence: _DraftSequence) -> None:
        """Copy the target's new tokens, and commit those that are already in the cache, except the last."""
        old_length = len(sequence.token_ids)
        new_ids = sequence.target.token_ids[old_length:]
        num_accepted = sequence.record_acceptance(new_ids)
        sequence.token_ids.extend(min(token_id, self._vocab_size - 1) for token_id in new_ids)
        sequence.logits_start = len(sequence.token_ids) - 1
        num_valid = min(sequence.num_scheduled_tokens, old_length + num_accepted, sequence.logits_start)
        sequence.num_scheduled_tokens = num_valid
        self.cache.commit_tokens(sequence, num_valid)

    def _schedule_chunks(self, lengths: Mapping[Completion, int]) -> list[Chunk[_DraftSequence]]:
        chunks: list[Chunk[_DraftSequence]] = []
        num_free_tokens = min(self._limits.num_tokens, _MAX_PREFILL_TOKENS)
        for completion, draft_length in lengths.items():
            sequence = self._sequences[completion]
            if not num_free_tokens or (sequence.slot < 0 and not self.cache.add_sequence(sequence)):
                continue
            start, length = sequence.num_scheduled_tokens, len(sequence.token_ids)
            if length + draft_length > sequence.capacity:
                self.cache.allocate_blocks(sequence, length + draft_length)
            stop = min(length, start + num_free_tokens, sequence.capacity)
            if stop > start:
                chunks.append((sequence, start, stop, int(stop == length)))
                num_free_tokens -= stop - start
        return chunks

    def _run_forward(
        self, chunks: list[Chunk[_DraftSequence]], lengths: Mapping[Completion, int]
    ) -> list[Chunk[_DraftSequence]]:
        """Add a token to each draft, and return the chunks of those that need more."""
        start_time = time.perf_counter()
        batch = make_batch(chunks, self.cache)
        self._runner.submit_forward(batch)
        wait_for_output = self._runner.submit_sampling(SamplingMetadata(host_rows=range(len(batch.logits_indices))))
        rows = iter(wait_for_output().logits[:, : self._vocab_size])
        next_chunks: list[Chunk[_DraftSequence]] = []
        for sequence, _, stop, num_rows in chunks:
            sequence.num_scheduled_tokens = stop
            if not num_rows:
                continue
            token_id = sequence.target.sampler.choose_draft_token(next(rows), stop)
            sequence.proposed_ids.append(token_id)
            sequence.token_ids.append(token_id)
            if len(sequence.proposed_ids) < lengths[sequence.target] and stop < sequence.capacity:
                next_chunks.append((sequence, stop, stop + 1, 1))
        if len(batch.input_ids) <= 2 * len(chunks):
            seconds = time.perf_counter() - start_time
            self.forward_seconds = min(seconds, 0.9 * self.forward_seconds + 0.1 * seconds)
        return next_chunks
