"""The scheduler's state for one sequence, and for the client that it belongs to."""

import math
from array import array
from collections import OrderedDict
from collections.abc import Hashable, Iterable
from hashlib import blake2s, sha256

from lowbit.core.batch import BLOCK_TOKENS


class Sequence:
    """Token ids, and counters of how many of them are scheduled and computed."""

    def __init__(
        self, token_ids: Iterable[int], logits_start: int, cache_salt: bytes = b"", max_new_tokens: int = 1
    ) -> None:
        self.token_ids = array("i", token_ids)
        self.draft_token_ids: list[int] = []
        """Speculated tokens after `token_ids`, which the current step verifies."""
        self.max_length = len(self.token_ids) + max_new_tokens
        self.logits_start = logits_start
        """The first position whose logits are still needed. Only earlier positions can be prefix cache hits."""
        self.num_scheduled_tokens = 0
        self.num_computed_tokens = 0
        """Of the scheduled tokens, those whose step has been committed."""
        self.first_valid_step = math.inf
        """The results of earlier steps are discarded. It is infinite unless the sequence is running."""

        self.slot = -1
        self.num_blocks = 0
        self.capacity = 0
        """Every cache group has blocks for the positions below this one."""

        self.cache_salt = cache_salt
        self.extra_block_keys: dict[int, bytes] = {}
        """By block index: what its contents depend on besides token ids, such as an image's hash."""
        self.digests: list[bytes] = []
        self.num_cached_tokens = 0
        """Prefix cache hits before `is_resumed` was set."""
        self.is_resumed = False
        """Whether its prompt was scheduled before: it was preempted, or forked from another sequence."""

        self.may_block = False
        """Whether `can_compute` can return false. If not, a decode skips the call."""
        self.host_seconds = 0.0
        """The measured time to process one row of its logits, or 0 if that is negligible."""
        self.max_computed_tokens = 0
        """The largest `num_computed_tokens` at any preemption."""
        self.num_starved_steps = 0
        """Steps that it lost to express sequences and to preemption, since `max_computed_tokens` last grew."""

    @property
    def num_unscheduled_tokens(self) -> int:
        return len(self.token_ids) - self.num_scheduled_tokens

    def get_digest(self, block_index: int) -> bytes:
        """Return the hash of a full block, all blocks before it, and `cache_salt`."""
        while (index := len(self.digests)) <= block_index:
            token_ids = self.token_ids[index * BLOCK_TOKENS : (index + 1) * BLOCK_TOKENS]
            # The salt passes through another hash function, so that no salt can equal a block's digest.
            parent = self.digests[-1] if index else blake2s(self.cache_salt).digest()
            self.digests.append(sha256(parent + token_ids.tobytes() + self.extra_block_keys.get(index, b"")).digest())
        return self.digests[block_index]

    def can_compute(self, stop: int) -> bool:
        """Return whether the inputs for the positions up to `stop` are ready. If not, it skips this step."""
        return True

    def can_overlap(self) -> bool:
        """Return whether its next token can be scheduled as `PENDING_TOKEN`."""
        return False

    def count_remaining_steps(self) -> int:
        """Estimate the steps until `max_length`: one for each new token, and one for each block of the prompt."""
        length = len(self.token_ids)
        return self.max_length - length + (length - self.num_computed_tokens) // BLOCK_TOKENS


class Client[S: Sequence]:
    """The sequences with one client id, which are the unit of fairness."""

    def __init__(self, client_id: Hashable, arrival: int) -> None:
        self.client_id = client_id
        self.arrival = arrival
        """Unique, and larger for a later client."""
        self.running: list[S] = []
        """In order of admission."""
        self.waiting: OrderedDict[S, None] = OrderedDict()
        self.num_admissions = 0
        self.num_prefilled_tokens = 0
        self.num_rationed_steps = 0
        """Steps in which it decoded while not every sequence could."""
        self.last_decode = arrival
        """When the latest of those steps was, on the logical clock of `arrival`."""

    def count_blocks(self) -> int:
        """Count a shared block once for each sequence that holds it."""
        return sum(sequence.num_blocks for sequence in self.running)
