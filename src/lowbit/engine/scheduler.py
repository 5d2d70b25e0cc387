"""Which tokens each step computes, within a time budget that is shared fairly between clients."""

import math
from array import array
from collections.abc import Iterator
from itertools import zip_longest

import numpy as np

from lowbit.core.batch import BLOCK_TOKENS, PENDING_TOKEN, Batch, BatchLimits
from lowbit.engine.allocator import Allocator
from lowbit.engine.kv_cache import KVCacheManager
from lowbit.engine.prefill_budget import MIN_CHUNK, Budget, Work, get_token_work
from lowbit.engine.sequence import Client, Sequence

type Chunk[S: Sequence] = tuple[S, int, int, int]
"""A sequence, the start and stop of the positions that a step computes, and how many of the last ones need logits."""

_DECODE_SHARE = 0.6  # of a step's time, while a prompt needs the rest
_CHUNK_ALIGNMENT = 16  # tokens, so that a chunk that the time limits fills the kernels' tiles
_NUM_PRIORITY_STEPS = 2  # rationed steps in which a new client decodes ahead of the rotation
_UNLIMITED = Budget(math.inf, 0.0, 0.0)


class Scheduler[S: Sequence](Allocator[S]):
    """Decodes come first, in round robin between clients if they do not all fit. Prompts share the rest of a step."""

    def __init__(self, limits: BatchLimits, cache: KVCacheManager) -> None:
        super().__init__(limits, cache)
        self.work = Work(0.0, 0)
        """Of the last step that was scheduled."""
        self.is_full_decode = False
        """Whether that step decodes every sequence that can run, and has no prompt."""

    def schedule_step(self, budget: Budget = _UNLIMITED) -> list[Chunk[S]]:
        """Return the chunks of the next step. All steps but the previous one must be committed or rewound."""
        self.step_index += 1
        chunks, prefills, num_context_tokens, host_seconds = self._collect_running()
        if self.admit_waiting(prefills):
            chunks, prefills, num_context_tokens, host_seconds = self._collect_running()
        max_rows, max_seconds = min(self.limits.num_tokens, self.limits.num_logit_rows), budget.seconds
        if prefills and len(self.clients) > 1:
            max_rows = min(max_rows, self.limits.num_tokens - min(MIN_CHUNK, self.limits.num_tokens // 2))
            max_seconds *= _DECODE_SHARE
        seconds = budget.estimate_seconds(len(chunks), num_context_tokens) + host_seconds
        is_rationed = len(chunks) > 1 and (len(chunks) > max_rows or seconds > max_seconds)
        if is_rationed:
            chunks, seconds = self._ration_decodes(chunks, budget._replace(seconds=max_seconds), max_rows)
            num_context_tokens = sum(stop for _, _, stop, _ in chunks)
        prompts = self._schedule_prefills(prefills, len(chunks), budget, budget.seconds - seconds) if prefills else []
        prompt_work = sum([(stop - start) * get_token_work(start) for _, start, stop, _ in prompts])
        self.work = Work(len(chunks) + prompt_work, num_context_tokens)
        self.is_full_decode = not is_rationed and not prompts
        chunks += prompts
        for sequence, _, stop, _ in chunks:
            sequence.num_scheduled_tokens = stop
        return chunks

    def rewind_sequence(self, sequence: S) -> None:
        """Discard the scheduled tokens of a running sequence that are not committed. They will be computed again."""
        sequence.num_scheduled_tokens = sequence.num_computed_tokens
        sequence.first_valid_step = self.step_index + 1

    def _collect_running(self) -> tuple[list[Chunk[S]], list[S], int, float]:
        """Allocate blocks for the tokens of every running sequence.

        Return the decodes that can run, the sequences in prefill, and the decodes' total context and host time.
        """
        decodes: list[Chunk[S]] = []
        prefills: list[S] = []
        num_context_tokens, host_seconds, num_preemptions = 0, 0.0, self.num_preemptions
        for sequence in list(self.running):
            start, length = sequence.num_scheduled_tokens, len(sequence.token_ids)
            if start == length:  # Its next token is not known yet.
                length += 1
                if length >= sequence.max_length or not sequence.can_overlap():
                    continue
            if length > sequence.capacity:
                self.allocate_or_preempt(sequence, length)
            if start + 1 != length:
                prefills.append(sequence)
            elif length <= sequence.capacity and (not sequence.may_block or sequence.can_compute(length)):
                decodes.append((sequence, start, length, 1))
                num_context_tokens += length
                host_seconds += sequence.host_seconds
        if self.num_preemptions != num_preemptions:
            return self._collect_running()
        return decodes, prefills, num_context_tokens, host_seconds

    def _ration_decodes(self, decodes: list[Chunk[S]], budget: Budget, max_rows: int) -> tuple[list[Chunk[S]], float]:
        """Select the first two decodes, and as many more as fit. Return them with their estimated seconds."""
        selected: list[Chunk[S]] = []
        total_seconds = 0.0
        for chunk in self._interleave_clients(decodes):
            sequence, _, length, _ = chunk
            seconds = budget.estimate_seconds(1, length) + sequence.host_seconds
            if len(selected) < 2 or total_seconds + seconds <= budget.seconds:
                selected.append(chunk)
                total_seconds += seconds
            if len(selected) == max_rows:
                break
        for client in dict.fromkeys(self.running[sequence] for sequence, *_ in selected):
            client.num_rationed_steps += 1
            client.last_decode = next(self.clock)
        return selected, total_seconds

    def _interleave_clients(self, decodes: list[Chunk[S]]) -> Iterator[Chunk[S]]:
        """Yield in round robin: the least recently served client, new clients, shortest first, and the others."""
        by_client: dict[Client[S], list[Chunk[S]]] = {}
        for chunk in decodes:
            by_client.setdefault(self.running[chunk[0]], []).append(chunk)

        def get_priority(client: Client[S]) -> float:
            sequence, *_ = by_client[client][0]
            return sequence.count_remaining_steps() if client.num_rationed_steps < _NUM_PRIORITY_STEPS else math.inf

        first, *others = sorted(by_client, key=lambda client: client.last_decode)
        others.sort(key=get_priority)
        for chunks in zip_longest(*(by_client[client] for client in (first, *others))):
            yield from filter(None, chunks)

    def _schedule_prefills(self, prefills: list[S], num_decodes: int, budget: Budget, seconds: float) -> list[Chunk[S]]:
        """Schedule prompts in order of their finish tag: their client's total of prefilled tokens at their end.

        Short prompts therefore come first. Half of the step is reserved for the oldest client, so that none starves.
        """
        client_tags: dict[Client[S], int] = {}
        priorities: dict[S, tuple[float, int, int]] = {}
        for sequence in prefills:
            client = self.running[sequence]
            tag = client_tags.get(client, client.num_prefilled_tokens) + sequence.num_unscheduled_tokens
            client_tags[client] = tag
            is_new_and_short = not client.num_prefilled_tokens and tag <= 2 * MIN_CHUNK
            priorities[sequence] = (
                sequence.count_remaining_steps() if is_new_and_short else math.inf,
                tag,
                client.arrival,
            )
        oldest = min(client_tags, key=lambda client: client.arrival)
        step: _PrefillStep[S] = _PrefillStep(self.limits, num_decodes, seconds, budget, self._find_blocks_in_flight())
        for sequence in sorted(prefills, key=priorities.__getitem__):
            client = self.running[sequence]
            if client is oldest:
                step.release_reserve()
            if step.is_full:
                continue
            if sequence.num_scheduled_tokens == sequence.num_computed_tokens:
                self.adopt_blocks(sequence)
            client.num_prefilled_tokens += step.add_chunk(sequence)
        return step.chunks

    def _find_blocks_in_flight(self) -> dict[bytes, S] | None:
        """Return the digest of the first full block of each uncommitted chunk, or None if blocks are not shared."""
        if not self.cache.shares_blocks:
            return None
        return {
            sequence.get_digest(sequence.num_computed_tokens // BLOCK_TOKENS): sequence
            for sequence in self.running
            if sequence.num_computed_tokens < sequence.num_scheduled_tokens
            and sequence.num_computed_tokens // BLOCK_TOKENS < len(sequence.token_ids) // BLOCK_TOKENS
        }


class _PrefillStep[S: Sequence]:
    """The prompt chunks of one step, and the tokens, logit rows and seconds that are left for more.

    Half of each is withheld until `release_reserve`.
    """

    def __init__(
        self, limits: BatchLimits, num_decodes: int, seconds: float, budget: Budget, producers: dict[bytes, S] | None
    ) -> None:
        self.chunks: list[Chunk[S]] = []
        num_tokens, num_rows = limits.num_tokens - num_decodes, limits.num_logit_rows - num_decodes
        self._num_tokens, self._num_rows, self._seconds = num_tokens // 2, num_rows // 2, seconds / 2
        self._reserve: tuple[int, int, float] | None = (
            num_tokens - self._num_tokens,
            num_rows - self._num_rows,
            seconds / 2,
        )
        self._token_seconds = budget.token_seconds
        self._min_reserved_tokens = min(budget.min_chunk, _CHUNK_ALIGNMENT)
        self._min_tokens = budget.min_chunk  # of the next chunk, whatever time is left
        self._producers = producers  # by digest, of blocks in progress that other sequences wait for and then adopt

    @property
    def is_full(self) -> bool:
        return not (self._num_tokens and self._num_rows and (self._min_tokens or self._seconds >= self._token_seconds))

    def release_reserve(self) -> None:
        if self._reserve is None:
            return
        (num_tokens, num_rows, seconds), self._reserve = self._reserve, None
        self._num_tokens += num_tokens
        self._num_rows += num_rows
        self._seconds += seconds
        self._min_tokens = max(self._min_tokens, self._min_reserved_tokens)

    def add_chunk(self, sequence: S) -> int:
        """Return the number of tokens scheduled, which is 0 if `sequence` must wait."""
        start, length = sequence.num_scheduled_tokens, len(sequence.token_ids)
        block_index, producers = start // BLOCK_TOKENS, self._producers
        can_adopt = block_index < sequence.logits_start // BLOCK_TOKENS
        if producers and can_adopt and producers.get(sequence.get_digest(block_index), sequence) is not sequence:
            return 0
        token_seconds = self._token_seconds * get_token_work(start)
        if sequence.logits_start < length - 1:
            token_seconds += sequence.host_seconds
        logits_start = max(sequence.logits_start, start)
        stop = min(start + self._count_tokens(sequence, token_seconds), logits_start + self._num_rows)
        if stop > sequence.capacity and start > sequence.num_computed_tokens:
            return 0  # Committing its previous chunk advances its windows, which allows a full chunk.
        stop = min(stop, sequence.capacity)
        if stop == start or not sequence.can_compute(stop):
            return 0
        if producers is not None and block_index < length // BLOCK_TOKENS:
            producers[sequence.get_digest(block_index)] = sequence
        num_rows = max(stop - logits_start, 0)
        self.chunks.append((sequence, start, stop, num_rows))
        self._num_tokens -= stop - start
        self._num_rows -= num_rows
        self._seconds -= (stop - start) * token_seconds
        self._min_tokens = 0
        return stop - start

    def _count_tokens(self, sequence: S, token_seconds: float) -> int:
        """Count the tokens of the next chunk, at least 1. A very short prompt that comes first is never split."""
        num_tokens = min(sequence.num_unscheduled_tokens, self._num_tokens)
        is_first_and_short = not self.chunks and len(sequence.token_ids) <= 2 * MIN_CHUNK
        if is_first_and_short or num_tokens * token_seconds <= self._seconds:
            return num_tokens
        num_affordable = int(self._seconds / token_seconds) if self._seconds > 0 else 0
        num_aligned = num_affordable // _CHUNK_ALIGNMENT * _CHUNK_ALIGNMENT or num_affordable
        return min(num_tokens, max(num_aligned, self._min_tokens, 1))


def make_batch[S: Sequence](chunks: list[Chunk[S]], cache: KVCacheManager) -> Batch:
    """Return the batch for `chunks`. Positions past a sequence's end hold its draft, or else `PENDING_TOKEN`."""
    sequences, starts, stops, row_counts = zip(*chunks, strict=True)
    slots = np.array([sequence.slot for sequence in sequences], np.int32)
    block_tables = cache.get_block_tables(slots, max(stops))
    if sum(stops) - sum(starts) == sum(row_counts) == len(chunks):  # only decodes, where the loop below is slow
        last_ids = [
            sequence.token_ids[start] if start < len(sequence.token_ids) else PENDING_TOKEN
            for sequence, start, _, _ in chunks
        ]
        rows = np.arange(len(chunks) + 1, dtype=np.int32)
        return Batch(np.array(last_ids, np.int32), np.array(starts, np.int32), rows, slots, block_tables, rows[:-1])

    input_ids, positions, logits_indices = array("i"), array("i"), array("i")
    query_start_loc = array("i", [0])
    for sequence, start, stop, num_rows in chunks:
        input_ids += sequence.token_ids[start:stop]
        if stop > len(sequence.token_ids):
            input_ids.extend(sequence.draft_token_ids or [PENDING_TOKEN])
        positions.extend(range(start, stop))
        logits_indices.extend(range(len(input_ids) - num_rows, len(input_ids)))
        query_start_loc.append(len(input_ids))
    return Batch(
        np.frombuffer(input_ids, np.int32),
        np.frombuffer(positions, np.int32),
        np.frombuffer(query_start_loc, np.int32),
        slots,
        block_tables,
        np.frombuffer(logits_indices, np.int32),
    )
