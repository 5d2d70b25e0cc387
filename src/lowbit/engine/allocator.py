"""Which sequences hold the sequence slots and the cache blocks: admission and preemption, fair between clients."""

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Hashable

from lowbit.core.batch import BLOCK_TOKENS, BatchLimits
from lowbit.engine.kv_cache import KVCacheManager
from lowbit.engine.sequence import Client, Sequence

MAX_SHORT_JOB_STEPS = 32
"""A sequence whose `count_remaining_steps` is at most this is a short job."""
MAX_SHORT_PROMPT_TOKENS = 512
EXPRESS_STEPS = 64
"""How long an express sequence runs before it must yield to the clients that it overtook."""
STALL_STEPS = 16
"""With no admission for this long, a short prompt gets express admission whatever its `max_length`."""
MAX_STARVED_STEPS = 32

_MAX_EXPRESS_ADMISSIONS = 4  # of one client
_PROTECTED_TOKENS = 8


class _ClientQueue[S: Sequence]:
    """Clients in order of a priority that can change, lowest first, and then of arrival."""

    def __init__(self) -> None:
        self._entries: list[tuple[int, int, Client[S]]] = []
        self._keys: dict[Client[S], tuple[int, int]] = {}

    def get_first(self) -> Client[S] | None:
        return self._entries[0][2] if self._entries else None

    def set_priority(self, client: Client[S], priority: int | None) -> None:
        """None removes `client`."""
        if key := self._keys.pop(client, None):
            del self._entries[bisect.bisect_left(self._entries, key)]
        if priority is not None:
            self._keys[client] = priority, client.arrival
            bisect.insort(self._entries, (priority, client.arrival, client))


class Allocator[S: Sequence]:
    """The client with the fewest running sequences is admitted next, and the oldest among equals.

    It preempts clients that hold a larger share, though never a client's last sequence. If that is not enough it
    blocks the queue, so that a long prompt cannot starve. A short prompt then gets express admission, which overtakes
    the queue and may preempt any longer sequence. That is suspended for a sequence that it starves.
    """

    def __init__(self, limits: BatchLimits, cache: KVCacheManager) -> None:
        self.limits, self.cache = limits, cache
        self.step_index = 0
        """Of the last step that was scheduled."""
        self.running: dict[S, Client[S]] = {}
        self.waiting: dict[S, Client[S]] = {}
        self.clients: dict[Hashable, Client[S]] = {}
        self.clock = itertools.count()
        self.num_prefix_queries = self.num_prefix_hits = self.num_preemptions = 0
        self._queue: _ClientQueue[S] = _ClientQueue()
        self._express_queue: _ClientQueue[S] = _ClientQueue()
        self._express_deadlines: dict[S, int] = {}  # of running sequences, earliest first
        self._protected: S | None = None  # was starved, and is not preempted by others until it has made progress
        self._last_admission_step = 0
        self._retry_step = 0  # admission failed, and cannot succeed before this step unless something changes

    def add_sequence(self, sequence: S, client_id: Hashable = None, *, at_front: bool = False) -> None:
        """Queue `sequence` with its client's other sequences. A `client_id` of None makes it a client of its own."""
        client_id = sequence if client_id is None else client_id
        if client_id not in self.clients:
            self.clients[client_id] = Client(client_id, next(self.clock))
        client = self.waiting[sequence] = self.clients[client_id]
        client.waiting[sequence] = None
        client.waiting.move_to_end(sequence, last=not at_front)
        self._update_queues(client)

    def remove_sequence(self, sequence: S) -> None:
        """Remove `sequence` if it is present. Its full blocks stay in the prefix cache."""
        if client := self.waiting.pop(sequence, None):
            del client.waiting[sequence]
        elif sequence in self.running:
            client = self._release_sequence(sequence)
        else:
            return
        self._update_queues(client)
        if not client.running and not client.waiting:
            del self.clients[client.client_id]

    def admit_waiting(self, prefills: list[S]) -> bool:
        """Admit what fits, given the running sequences that are in prefill. Return whether `running` changed."""
        if not self.waiting:
            return False
        if self._runs_only_short_jobs() and (client := self._queue.get_first()):
            next(iter(client.waiting)).num_starved_steps += 1
        if self.step_index < self._retry_step:
            return False
        num_preemptions = self.num_preemptions
        self._expire_express()
        if blocked := self._admit_in_order(prefills):
            if blocked.num_starved_steps < MAX_STARVED_STEPS or not self._runs_only_short_jobs():
                self._admit_express()
            self._retry_step = self.step_index + STALL_STEPS // 4
        return self._last_admission_step == self.step_index or self.num_preemptions != num_preemptions

    def allocate_or_preempt(self, sequence: S, num_tokens: int) -> None:
        """Allocate blocks for `num_tokens`. While too few are free, preempt sequences, which may include this one."""
        while sequence in self.running and not self.cache.allocate_blocks(sequence, num_tokens):
            client = self._find_largest_client() or max(self.running.values(), key=self._rank_as_victim)
            self._preempt_sequence(client.running[-1])

    def allocate_draft(self, sequence: S, num_tokens: int) -> int:
        """Allocate blocks for up to `num_tokens` draft tokens without preemption. Return how many fit."""
        length = len(sequence.token_ids)
        if length + num_tokens > sequence.capacity:
            self.cache.allocate_blocks(sequence, length + num_tokens)
        return min(num_tokens, sequence.capacity - length)

    def adopt_blocks(self, sequence: S) -> None:
        """Skip the prompt tokens of `sequence` that other sequences have computed since its admission."""
        while num_tokens := self.cache.adopt_blocks(sequence):  # With a window, each call is limited by `capacity`.
            self._count_prefix_hits(sequence, num_tokens)
            self.cache.allocate_blocks(sequence, len(sequence.token_ids))
            self._retry_step = 0

    def _admit_in_order(self, prefills: list[S]) -> S | None:
        """Return the sequence that blocks the queue, if one does.

        A client gets no more prompts than fill a step, since the others would hold blocks without using them.
        """
        num_pending_tokens: Counter[Client[S]] = Counter()
        for sequence in prefills:
            if client := self.running.get(sequence):
                num_pending_tokens[client] += sequence.num_unscheduled_tokens
        skipped: list[Client[S]] = []
        victims: set[Client[S]] = set()
        blocked = None
        while not blocked and (client := self._queue.get_first()):
            sequence = next(iter(client.waiting))
            if client in victims or num_pending_tokens[client] >= self.limits.num_tokens:
                self._queue.set_priority(client, None)
                skipped.append(client)
            elif self._try_admit(sequence):
                num_pending_tokens[client] += sequence.num_unscheduled_tokens
                if sequence.num_starved_steps >= MAX_STARVED_STEPS and not self._get_protected():
                    self._protected = sequence
            elif victim := self._find_client_over_share(client, sequence):
                self._preempt_sequence(victim.running[-1])
                victims.add(victim)
            else:
                blocked = sequence
        for client in skipped:
            self._update_queues(client)
        return blocked

    def _find_client_over_share(self, client: Client[S], sequence: S) -> Client[S] | None:
        """Find one that, less its newest sequence, still holds as much as `client` would with `sequence`."""
        if len(self.running) == self.limits.num_sequences:
            largest = max(self.running.values(), key=lambda other: len(other.running))
            return largest if len(largest.running) > len(client.running) + 1 else None
        if (other := self._find_largest_client()) is None:
            return None
        num_requested = client.count_blocks() + self.cache.count_blocks(len(sequence.token_ids))
        return other if other.count_blocks() - other.running[-1].num_blocks >= num_requested else None

    def _find_largest_client(self) -> Client[S] | None:
        """Find the one with the most blocks, among those that run several sequences."""
        clients = dict.fromkeys(client for client in self.running.values() if len(client.running) > 1)
        return max(clients, key=Client.count_blocks, default=None)

    def _rank_as_victim(self, client: Client[S]) -> tuple[bool, int, bool, int]:
        """Return the sort key of a client with one running sequence. The highest is preempted."""
        sequence = client.running[-1]
        return (
            sequence is not self._get_protected(),
            _count_capped_steps(sequence),
            sequence not in self._express_deadlines,
            client.arrival,
        )

    def _runs_only_express(self) -> bool:
        return len(self._express_deadlines) == len(self.running)

    def _runs_only_short_jobs(self) -> bool:
        """Return whether every running sequence is a short job that overtook the queue."""
        return self._runs_only_express() and all(
            sequence.count_remaining_steps() <= MAX_SHORT_JOB_STEPS for sequence in self.running
        )

    def _admit_express(self) -> None:
        """Admit short jobs, and other short prompts if the queue is stalled, and not just by express sequences."""
        while client := self._express_queue.get_first():
            sequence = next(iter(client.waiting))
            num_steps = sequence.count_remaining_steps()
            is_stalled = self.step_index - self._last_admission_step >= STALL_STEPS and not self._runs_only_express()
            if (num_steps > MAX_SHORT_JOB_STEPS and not is_stalled) or not self._preempt_for(sequence, num_steps):
                return
            self._express_deadlines[sequence] = self.step_index + EXPRESS_STEPS

    def _preempt_for(self, sequence: S, num_steps: int) -> bool:
        """Admit `sequence` by preempting other clients' longer sequences. Return false if there are too few."""
        if self._try_admit(sequence):
            return True
        victims = self._find_longer_sequences(self.waiting[sequence], num_steps)
        num_blocks = self.cache.pool.num_free_blocks + sum(victim.num_blocks for victim in victims)
        if num_blocks < self.cache.count_blocks(len(sequence.token_ids)):
            return False
        victims.sort(key=lambda victim: (len(self.running[victim].running), self.running[victim].arrival))
        while victims:
            self._preempt_sequence(victims.pop())
            if self._try_admit(sequence):
                return True
        return False

    def _find_longer_sequences(self, client: Client[S], num_steps: int) -> list[S]:
        """Find the sequences that an express sequence of `client`, which needs `num_steps`, may preempt."""
        remaining_steps = {sequence: sequence.count_remaining_steps() for sequence in self.running}
        num_short_jobs = sum(steps <= MAX_SHORT_JOB_STEPS for steps in remaining_steps.values())
        # Once short jobs hold half of the slots, they preempt only each other.
        max_steps = MAX_SHORT_JOB_STEPS if 2 * num_short_jobs >= self.limits.num_sequences else math.inf
        protected = self._get_protected()
        return [
            sequence
            for sequence, owner in self.running.items()
            if min(num_steps, MAX_SHORT_JOB_STEPS) < remaining_steps[sequence] <= max_steps
            and owner is not client
            and sequence is not protected
            and (num_steps <= MAX_SHORT_JOB_STEPS or sequence not in self._express_deadlines)
        ]

    def _expire_express(self) -> None:
        """Return each sequence whose deadline has passed to the queue, if it has overtaken the first client there."""
        for sequence, deadline in list(self._express_deadlines.items()):
            if deadline > self.step_index:
                return
            del self._express_deadlines[sequence]
            first = self._queue.get_first()
            if first and not first.running and first.arrival < self.running[sequence].arrival:
                self._preempt_sequence(sequence)

    def _get_protected(self) -> S | None:
        if protected := self._protected:
            # Without prefix hits, each preemption loses all progress. Doubling keeps the total work linear.
            factor = 1 if self.cache.shares_blocks else 2
            if protected.num_computed_tokens >= factor * protected.max_computed_tokens + _PROTECTED_TOKENS:
                self._protected = None
        return self._protected

    def _try_admit(self, sequence: S) -> bool:
        """Admit `sequence` if the blocks for its entire prefill are free, since it would otherwise be preempted."""
        if not self.cache.add_sequence(sequence):
            return False
        sequence.first_valid_step = self.step_index
        self._count_prefix_hits(sequence, sequence.num_computed_tokens)
        if not sequence.is_resumed:
            self.num_prefix_queries += len(sequence.token_ids)
        client = self.running[sequence] = self.waiting.pop(sequence)
        del client.waiting[sequence]
        client.running.append(sequence)
        client.num_admissions += 1
        self._update_queues(client)
        self._last_admission_step = self.step_index
        return True

    def _preempt_sequence(self, sequence: S) -> None:
        self.num_preemptions += 1
        sequence.is_resumed = True
        if sequence.num_computed_tokens > sequence.max_computed_tokens:
            sequence.max_computed_tokens, sequence.num_starved_steps = sequence.num_computed_tokens, 0
        else:
            sequence.num_starved_steps += 1
        if not self.cache.shares_blocks:
            sequence.num_starved_steps += sequence.num_computed_tokens // BLOCK_TOKENS  # to compute them again
        client = self._release_sequence(sequence)
        client.num_admissions += _MAX_EXPRESS_ADMISSIONS  # or two clients could keep preempting each other
        self.add_sequence(sequence, client.client_id, at_front=True)

    def _release_sequence(self, sequence: S) -> Client[S]:
        client = self.running.pop(sequence)
        client.running.remove(sequence)
        self._express_deadlines.pop(sequence, None)
        if sequence is self._protected:
            self._protected = None
        self.cache.free_sequence(sequence)
        sequence.first_valid_step = math.inf
        return client

    def _update_queues(self, client: Client[S]) -> None:
        sequence = next(iter(client.waiting), None)
        self._queue.set_priority(client, len(client.running) if sequence else None)
        self._express_queue.set_priority(client, _get_express_priority(client, sequence) if sequence else None)
        self._retry_step = 0

    def _count_prefix_hits(self, sequence: S, num_tokens: int) -> None:
        if not sequence.is_resumed:
            sequence.num_cached_tokens += num_tokens
            self.num_prefix_hits += num_tokens


def _count_capped_steps(sequence: Sequence) -> int:
    """Return the remaining steps of a short job, and one larger value for all other sequences."""
    return min(sequence.count_remaining_steps(), MAX_SHORT_JOB_STEPS + 1)


def _get_express_priority[S: Sequence](client: Client[S], sequence: S) -> int | None:
    """Return None if `sequence`, the next of `client`, is not eligible for express admission."""
    num_steps = _count_capped_steps(sequence)
    is_short_job = num_steps <= MAX_SHORT_JOB_STEPS and client.num_admissions < _MAX_EXPRESS_ADMISSIONS
    is_short_prompt = len(sequence.token_ids) <= MAX_SHORT_PROMPT_TOKENS and not client.num_admissions
    return num_steps if is_short_job or is_short_prompt else None
