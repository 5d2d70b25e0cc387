from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from lowbit.engine.block_pool import BlockPool

NUM_BLOCKS = 4
KEYS = [b"a", b"b", b"c", b"d", b"e"]
key_lists = st.lists(st.sampled_from(KEYS), max_size=3, unique=True)


class PoolMachine(RuleBasedStateMachine):
    """Tracks independently which blocks are referenced, and which are published."""

    def __init__(self):
        super().__init__()
        self.pool, self.allocations, self.published = BlockPool(NUM_BLOCKS), [], {}

    @property
    def referenced(self):
        return {block for blocks in self.allocations for block in blocks}

    @rule(shared_keys=key_lists, num_new=st.integers(0, 2), new_keys=key_lists)
    def acquire_blocks(self, shared_keys, num_new, new_keys):
        shared = [self.published[key] for key in shared_keys if key in self.published]
        used = self.referenced | set(shared)
        new_blocks = self.pool.acquire_blocks(shared, num_new)
        assert (new_blocks is None) == (len(used) + num_new > NUM_BLOCKS)
        if new_blocks is None:
            return
        assert len(set(new_blocks) & set(range(NUM_BLOCKS)) - used) == len(new_blocks) == num_new
        evicted = [key for key, block in self.published.items() if block in new_blocks]
        num_blank = NUM_BLOCKS - len(used | set(self.published.values()))
        assert len(evicted) == max(num_new - num_blank, 0), "blank blocks are allocated first"
        for key in evicted:
            del self.published[key]
        self.allocations.append(shared + new_blocks)
        for block, key in zip(new_blocks, new_keys, strict=False):
            self.pool.publish_block(block, key)
            self.published.setdefault(key, block)

    @precondition(lambda self: self.allocations)
    @rule(index=st.integers(0, 99))
    def release_blocks(self, index):
        self.pool.release_blocks(self.allocations.pop(index % len(self.allocations)))

    @rule(key=st.sampled_from(KEYS))
    def unpublish_block(self, key):
        self.pool.unpublish_blocks([key])
        self.published.pop(key, None)

    @invariant()
    def check_counts_and_index(self):
        assert self.pool.num_free_blocks == NUM_BLOCKS - len(self.referenced)
        assert [self.pool.find_block(key) for key in KEYS] == [self.published.get(key) for key in KEYS]


TestPool = PoolMachine.TestCase
TestPool.settings = settings(max_examples=60, stateful_step_count=30)


def test_pool_allocates_blank_then_untouched_then_lru_blocks():
    pool = BlockPool(5)
    older, newer, blank = (pool.acquire_blocks([], num_blocks) for num_blocks in (2, 1, 1))
    for block in older + newer:
        pool.publish_block(block, bytes([block]))
    for blocks in (older, newer, blank):
        pool.release_blocks(blocks)
    assert pool.acquire_blocks([], 3) == [*blank, 4, older[1]]
    assert [pool.find_block(bytes([block])) for block in older] == [older[0], None]
    pool.acquire_blocks(older[:1], 0)
    pool.release_blocks(older[:1])
    assert pool.acquire_blocks([], 1) == newer
