"""Reference counts for the blocks of the paged cache, and an index of full blocks by their contents."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence


class BlockPool:
    """A published block stays in the index after its last release, until it is evicted."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._ref_counts: list[int] = []  # grows as blocks are first used
        self._blank: list[int] = []  # used before, unreferenced and not published
        self._evictable: OrderedDict[int, None] = OrderedDict()  # unreferenced and published, in LRU order
        self._blocks_by_key: dict[Hashable, int] = {}
        self._keys_by_block: dict[int, Hashable] = {}

    @property
    def num_free_blocks(self) -> int:
        return self.num_untouched_blocks + len(self._blank) + len(self._evictable)

    @property
    def num_untouched_blocks(self) -> int:
        """Blocks that were never allocated, whose memory is not yet committed."""
        return self.num_blocks - len(self._ref_counts)

    def find_block(self, key: Hashable) -> int | None:
        return self._blocks_by_key.get(key)

    def acquire_blocks(self, shared: Sequence[int], num_new_blocks: int) -> list[int] | None:
        """Reference the `shared` blocks, and return new ones. If too few are free, change nothing and return None."""
        num_revived = sum(block in self._evictable for block in shared)
        if num_new_blocks + num_revived > self.num_free_blocks:
            return None
        for block in shared:
            self._evictable.pop(block, None)
            self._ref_counts[block] += 1
        return [self._allocate_block() for _ in range(num_new_blocks)]

    def release_blocks(self, blocks: Sequence[int]) -> None:
        """Drop a reference to each block. The last is evicted first, since a prefix hit needs the ones before it."""
        for block in reversed(blocks):
            self._ref_counts[block] -= 1
            if self._ref_counts[block]:
                continue
            if block in self._keys_by_block:
                self._evictable[block] = None
            else:
                self._blank.append(block)

    def publish_block(self, block: int, key: Hashable) -> None:
        """Index a full block, unless another one already has `key`."""
        if self._blocks_by_key.setdefault(key, block) == block:
            self._keys_by_block[block] = key

    def unpublish_blocks(self, keys: Iterable[Hashable]) -> None:
        for key in keys:
            block = self._blocks_by_key.pop(key, None)
            if block is None:
                continue
            del self._keys_by_block[block]
            if block in self._evictable:
                del self._evictable[block]
                self._blank.append(block)

    def _allocate_block(self) -> int:
        if self._blank:  # before an untouched block, which would commit more memory
            block = self._blank.pop()
        elif self.num_untouched_blocks:
            block = len(self._ref_counts)
            self._ref_counts.append(0)
        else:
            block, _ = self._evictable.popitem(last=False)
            del self._blocks_by_key[self._keys_by_block.pop(block)]
        self._ref_counts[block] = 1
        return block
