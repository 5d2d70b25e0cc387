"""What fits in memory: the cache, the context and the largest step."""

import logging
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from lowbit.api.settings import Settings
from lowbit.core.arrays import round_up
from lowbit.core.batch import BLOCK_TOKENS, BatchLimits
from lowbit.core.errors import LowbitError
from lowbit.core.machine import get_available_memory
from lowbit.engine.block_pool import BlockPool
from lowbit.engine.kv_cache import count_sequence_blocks
from lowbit.models import Architecture

logger = logging.getLogger("lowbit")

_PROMPT_LOGIT_ROWS = 128  # enough to keep the head's kernel busy, and 78 MB for a vocabulary of 152k
_STEP_BYTES_PER_VALUE = 48  # of the hidden states: twelve float32 activations of that size, most of them in the MLP
_MIN_DEFAULT_CONTEXT = 8192  # CUDA graphs are dropped until the cache holds this many tokens, or max_model_len

RUNTIME_BYTES = 100_000_000
"""For the kernels and their compiler."""

_host_caches: dict[BlockPool, int] = {}
"""The pool of each open model's cache in host memory, with the bytes that one block takes on this machine."""


@dataclass(frozen=True)
class CacheLayout:
    """The sliding window of each cache group, and a runner's bytes for one block and for one sequence's state."""

    windows: Sequence[int | None]
    block_bytes: int
    state_bytes: int = 0

    def count_blocks(self, context_length: int, step_tokens: int) -> int:
        """Return the most blocks that one sequence can need."""
        return count_sequence_blocks(self.windows, context_length, step_tokens)

    def count_sequence_bytes(self, context_length: int, step_tokens: int) -> int:
        return self.count_blocks(context_length, step_tokens) * self.block_bytes + self.state_bytes

    def count_bytes(self, limits: BatchLimits) -> int:
        return limits.num_blocks * self.block_bytes + limits.num_sequences * self.state_bytes

    def count_tokens(self, limits: BatchLimits) -> int:
        """Return how many tokens the cache holds, in sequences that fill the context."""
        context_length = round_up(limits.context_length, BLOCK_TOKENS)
        return limits.num_blocks * context_length // self.count_blocks(context_length, limits.num_tokens)

    def fit_context(self, max_length: int, step_tokens: int, num_blocks: int) -> int:
        """Return the longest context, up to `max_length`, with which one sequence fits in `num_blocks`."""
        lengths = range(1, max_length + 1)
        return bisect_right(lengths, num_blocks, key=lambda length: self.count_blocks(length, step_tokens))


@contextmanager
def reserve_cache(pool: BlockPool, block_bytes: int) -> Iterator[None]:
    """Count `pool`'s untouched blocks as used memory. The operating system reports them as free."""
    _host_caches[pool] = block_bytes
    try:
        yield
    finally:
        del _host_caches[pool]


def get_unreserved_memory() -> int:
    """Return the host's available bytes, less those that the caches of this process's open models may still fill."""
    return max(get_available_memory() - _get_reserved_bytes(), 0)


def _get_reserved_bytes() -> int:
    caches = _host_caches.copy()  # another thread, or the garbage collector, may close a model
    return sum(pool.num_untouched_blocks * block_bytes for pool, block_bytes in caches.items())


def _explain_reservations() -> str:
    """Return a sentence to append to a message about host memory, if any is reserved."""
    if not (reserved_bytes := _get_reserved_bytes()):
        return ""
    return (
        f" Another {format_bytes(reserved_bytes)} is reserved for the caches of open models: "
        "close one, or lower its kv_cache_memory_bytes."
    )


def estimate_loading_bytes(settings: Settings, architecture: Architecture, weight_bytes: int) -> int:
    """Return the host memory that a CPU process needs to load `weight_bytes` of weights and to run a step."""
    activation_bytes = settings.step_tokens * architecture.hidden_size * _STEP_BYTES_PER_VALUE
    step_bytes = activation_bytes + _PROMPT_LOGIT_ROWS * architecture.vocab_size * 4
    return weight_bytes + RUNTIME_BYTES + 2 * step_bytes  # The cache takes half of what is free before the first step.


def get_min_cache_bytes(settings: Settings, context_length: int, cache: CacheLayout) -> int:
    """Return the size of the cache that takes priority over CUDA graphs."""
    min_length = settings.max_model_len or min(context_length, _MIN_DEFAULT_CONTEXT)
    return settings.kv_cache_memory_bytes or cache.count_blocks(min_length, settings.step_tokens) * cache.block_bytes


def fit_limits(
    settings: Settings, max_context: int, cache: CacheLayout, device_bytes: int | None = None, num_processes: int = 1
) -> BatchLimits:
    """Size the cache from the memory left after loading, and the context from the cache unless the user set it.

    The cache is in an accelerator's `device_bytes`, or else in host memory, which `num_processes` ranks share.
    """
    context_length = settings.max_model_len or max_context
    step_tokens = settings.step_tokens
    uses_host_default = device_bytes is None and not settings.kv_cache_memory_bytes
    default_budget = get_unreserved_memory() // (2 * num_processes) if device_bytes is None else device_bytes
    budget = settings.kv_cache_memory_bytes or default_budget
    uses_utilization = device_bytes is not None and not settings.kv_cache_memory_bytes
    setting_name = "gpu_memory_utilization" if uses_utilization else "kv_cache_memory_bytes"

    min_length = settings.max_model_len or min(context_length, BLOCK_TOKENS)
    min_bytes = cache.count_sequence_bytes(min_length, step_tokens)
    if budget < min_bytes:
        num_blocks = (budget - cache.state_bytes) // (cache.block_bytes or 1)
        max_length = cache.fit_context(min_length, step_tokens, num_blocks)
        raise LowbitError(
            f"A context of {min_length} tokens needs a cache of {format_bytes(min_bytes)}, and "
            f"the cache has {format_bytes(budget)} ({max_length} tokens). Lower max_model_len, or raise {setting_name}."
            + (_explain_reservations() if uses_host_default else "")
        )

    num_sequences = min(settings.max_num_seqs, step_tokens)
    if cache.state_bytes:  # States take at most half of the budget, and leave the blocks for one sequence.
        max_sequences = 1 + min(budget // 2, budget - min_bytes) // cache.state_bytes
        if max_sequences < num_sequences:
            num_sequences = max_sequences
            message = "max_num_seqs is reduced from %d to %d to fit the recurrent states. %s sets the cache's size."
            logger.warning(message, settings.max_num_seqs, num_sequences, setting_name)
    num_blocks = num_sequences * cache.count_blocks(context_length, step_tokens)
    if cache.block_bytes:  # A pipeline stage may have no attention layer.
        num_blocks = min(num_blocks, (budget - num_sequences * cache.state_bytes) // cache.block_bytes)
    fitted_length = cache.fit_context(context_length, step_tokens, num_blocks)
    limits = make_limits(replace(settings, max_num_seqs=num_sequences), fitted_length, num_blocks)

    hint = "Lower kv_cache_memory_bytes or VLLM_CPU_KVCACHE_SPACE."
    require_memory("The cache", cache.count_bytes(limits), hint, device_bytes)
    if fitted_length < context_length:
        message = "The context is cut from %d to %d tokens to fit the cache. %s sets its size."
        logger.warning(message, context_length, fitted_length, setting_name)
    return limits


def fit_draft_limits(target: BatchLimits, context_length: int, cache: CacheLayout, budget: int) -> BatchLimits:
    """Return a draft model's limits within `budget` bytes. Sequences that do not fit run without drafts."""
    context_length = min(context_length, target.context_length)
    max_blocks = target.num_sequences * cache.count_blocks(context_length, target.num_tokens)
    num_blocks = max(min(max_blocks, budget // cache.block_bytes), cache.count_blocks(1, target.num_tokens))
    context_length = cache.fit_context(context_length, target.num_tokens, num_blocks)
    return replace(target, num_logit_rows=target.num_sequences, context_length=context_length, num_blocks=num_blocks)


def make_limits(settings: Settings, context_length: int, num_blocks: int) -> BatchLimits:
    num_sequences = min(settings.max_num_seqs, settings.step_tokens)
    num_tokens = min(settings.step_tokens, num_sequences * context_length)
    num_logit_rows = max(num_sequences, min(num_tokens, _PROMPT_LOGIT_ROWS))
    return BatchLimits(num_tokens, num_sequences, num_logit_rows, context_length, num_blocks)


def require_memory(subject: str, num_bytes: int, hint: str, available_bytes: int | None = None) -> None:
    """Refuse `subject` if `num_bytes` exceeds `available_bytes`, which by default is the host's unreserved memory."""
    if available_bytes is None:
        available_bytes = get_unreserved_memory()
        hint += _explain_reservations()
    if num_bytes > available_bytes:
        raise LowbitError(
            f"{subject} needs {format_bytes(num_bytes)} of memory, and {format_bytes(available_bytes)} is available. "
            f"{hint}"
        )


def format_bytes(num_bytes: int) -> str:
    return f"{num_bytes / 1e9:.2f} GB" if num_bytes >= 1e8 else f"{num_bytes / 1e6:.3g} MB"
