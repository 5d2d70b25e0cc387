import math
from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from lowbit.core.batch import BLOCK_TOKENS, BatchLimits
from lowbit.engine.kv_cache import KVCacheManager, count_sequence_blocks
from lowbit.engine.prefill_budget import Budget
from lowbit.engine.scheduler import Scheduler, make_batch
from lowbit.engine.sequence import Sequence

CONTEXT_LENGTH = 4 * BLOCK_TOKENS


class Job(Sequence):
    def __init__(self, prompt, max_new_tokens, needs_all_logits, cache_salt):
        super().__init__(prompt, 0 if needs_all_logits else len(prompt) - 1, cache_salt, max_new_tokens)
        self.is_generating = False
        self.next_logits_position = self.logits_start


class SchedulerMachine(RuleBasedStateMachine):
    """Records, from the batches alone, the prefix that was computed into each cache entry."""

    @initialize(
        num_tokens=st.sampled_from([3, 33, 200]),
        num_sequences=st.integers(1, 5),
        num_rows=st.sampled_from([2, 5, 40]),
        num_extra_blocks=st.integers(0, 3),
        windows=st.sampled_from([(None,), (None,), (20,), (None, 34)]),
    )
    def create_scheduler(self, num_tokens, num_sequences, num_rows, num_extra_blocks, windows):
        num_blocks = count_sequence_blocks(windows, CONTEXT_LENGTH, num_tokens) + num_extra_blocks
        self.limits = BatchLimits(num_tokens, num_sequences, num_rows, CONTEXT_LENGTH, num_blocks)
        self.windows, self.cache = windows, KVCacheManager(self.limits, windows)
        self.scheduler = Scheduler(self.limits, self.cache)
        self.entries = {}
        self.jobs = []

    @rule(
        block_tokens=st.lists(st.integers(0, 1), min_size=3, max_size=3),
        length=st.sampled_from([1, 30, 32, 33, 63, 64, 65, 96]),
        max_new_tokens=st.sampled_from([1, 3, 32]),
        needs_all_logits=st.booleans(),
        cache_salt=st.sampled_from([b"", b"", b"private"]),
        client_id=st.sampled_from([None, "first", "second"]),
    )
    def add_job(self, block_tokens, length, max_new_tokens, needs_all_logits, cache_salt, client_id):
        prompt = [token for token in block_tokens for _ in range(BLOCK_TOKENS)][:length]
        self.jobs.append(Job(prompt, max_new_tokens, needs_all_logits, cache_salt))
        self.scheduler.add_sequence(self.jobs[-1], client_id)

    @precondition(lambda self: self.jobs)
    @rule(index=st.integers(0, 99), has_failed=st.booleans())
    def abort_job(self, index, has_failed):
        job = self.jobs.pop(index % len(self.jobs))
        self.scheduler.remove_sequence(job)
        if has_failed:
            self.cache.unpublish_blocks(job)

    @precondition(lambda self: self.jobs)
    @rule(num_steps=st.sampled_from([1, 5]), seconds=st.sampled_from([math.inf, 0, 3, 40]))
    def run_steps(self, num_steps, seconds):
        for _ in range(num_steps):
            if self.jobs:
                self.run_step(seconds)

    @precondition(lambda self: any(job.num_unscheduled_tokens == 1 for job in self.scheduler.running))
    @rule(index=st.integers(0, 99), num_tokens=st.sampled_from([1, 8]))
    def allocate_draft(self, index, num_tokens):
        running = self.scheduler.running.copy()
        decoding = [job for job in running if job.num_unscheduled_tokens == 1]
        job = decoding[index % len(decoding)]
        num_tokens = min(num_tokens, CONTEXT_LENGTH - len(job.token_ids), self.limits.num_tokens - 1)
        num_allocated = self.scheduler.allocate_draft(job, num_tokens)
        assert len(job.token_ids) + num_allocated <= job.capacity
        assert num_allocated == num_tokens or self.cache.pool.num_free_blocks < len(self.windows)
        assert self.scheduler.running == running

    def run_step(self, seconds=math.inf):
        chunks = self.scheduler.schedule_step(Budget(seconds, 1, 0.001))
        jobs, running = [job for job, *_ in chunks], self.scheduler.running
        assert jobs, "nothing runs though there is work"
        assert set(running) | set(self.scheduler.waiting) == set(self.jobs)
        assert len(running) <= self.limits.num_sequences
        decoding = [job for job in running if job.num_computed_tokens == len(job.token_ids) - 1]
        if seconds == math.inf and len(decoding) <= min(self.limits.num_tokens // 2, self.limits.num_logit_rows):
            assert {job for job in decoding if job.is_generating} <= set(jobs), "no decode waits for a prompt"
        batch = make_batch(chunks, self.cache)
        assert len(batch.input_ids) <= self.limits.num_tokens
        assert len(batch.logits_indices) <= self.limits.num_logit_rows
        assert len(set(batch.sequence_slots)) == len(jobs)
        ref_counts = Counter(block for job in running for block in self.list_blocks(job))
        for index, (job, _, stop, _) in enumerate(chunks):
            self.check_chunk(job, batch, index, ref_counts)
            self.cache.commit_tokens(job, stop)
            if stop == len(job.token_ids):
                assert job.next_logits_position == stop
                job.token_ids.append(job.token_ids[-1])
                job.is_generating = True
            if len(job.token_ids) == job.max_length:
                self.scheduler.remove_sequence(job)
                self.jobs.remove(job)

    def list_blocks(self, job):
        tables = self.cache.get_block_tables([job.slot], CONTEXT_LENGTH)[:, 0]
        spans = self.cache._spans[job.slot]
        return [table[index] for table, span in zip(tables, spans, strict=True) for index in span]

    def check_chunk(self, job, batch, index, ref_counts):
        rows = range(batch.query_start_loc[index], batch.query_start_loc[index + 1])
        assert rows
        start = batch.positions[rows[0]]
        assert batch.input_ids[rows].tolist() == job.token_ids[start : start + len(rows)].tolist()
        for group, window in enumerate(self.windows):
            for position in range(max(start - window + 1, 0) if window else 0, start + len(rows)):
                block = batch.block_tables[group, index, position // BLOCK_TOKENS]
                expected = group, job.cache_salt, job.token_ids[: position + 1]
                if position >= start:
                    assert ref_counts[block] == 1, "a shared block is written"
                    self.entries[block, position % BLOCK_TOKENS] = expected
                assert self.entries[block, position % BLOCK_TOKENS] == expected
        for row in sorted(set(rows) & set(batch.logits_indices)):
            assert batch.positions[row] == job.next_logits_position, "each position's logits come once, in order"
            job.next_logits_position += 1

    @invariant()
    def check_block_counts(self):
        referenced = {block for job in self.scheduler.running for block in self.list_blocks(job)}
        assert self.cache.pool.num_free_blocks == self.limits.num_blocks - len(referenced)
        for job in self.jobs:
            assert job.num_blocks <= count_sequence_blocks(self.windows, CONTEXT_LENGTH, self.limits.num_tokens)

    def teardown(self):
        for _ in range(CONTEXT_LENGTH * len(self.jobs)):
            if self.jobs:
                self.run_step()
        assert not self.jobs, "a sequence starves"
        assert not self.scheduler.clients
        self.check_block_counts()


TestScheduler = SchedulerMachine.TestCase
TestScheduler.settings = settings(max_examples=100, stateful_step_count=25)


def test_digest_depends_on_prefix_and_salt():
    block = [7] * BLOCK_TOKENS
    digests = {Sequence([first] * BLOCK_TOKENS + block, 0).get_digest(1) for first in (1, 2)}
    assert len(digests | {Sequence(block, 0).get_digest(0), Sequence(block, 0, b"salt").get_digest(0)}) == 4


def test_salt_cannot_continue_another_digest_chain():
    block = [7] * BLOCK_TOKENS
    sequence = Sequence(block * 2, 0)
    assert Sequence(block, 0, sequence.get_digest(0)).get_digest(0) != sequence.get_digest(1)
