"""Recording attention, and assigning each layer its region of a cache block."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from lowbit.backends.cpu.command_buffer import Specialized, Tasks, allocate_temporary
from lowbit.backends.cpu.equalization import (
    compute_key_factors,
    compute_value_factors,
    divide_columns,
    get_magnitudes,
    get_rope_partners,
    multiply_columns,
)
from lowbit.backends.cpu.kernels.attention import HEADER_SIZE, TILE_COLUMNS, attend, merge_splits
from lowbit.backends.cpu.kernels.cache import INT16_QMAX, Cache, Heads, write_cache
from lowbit.backends.cpu.kernels.rows import Rows
from lowbit.backends.cpu.kernels.work_items import CHUNK_TOKENS
from lowbit.backends.cpu.linear import make_dense_work, pack_linear, record_matmul
from lowbit.backends.cpu.packed_weights import PackedMatrices, Packer
from lowbit.backends.cpu.step import AttentionPlan, DecoderStep
from lowbit.backends.cpu.tensor import Tensor
from lowbit.backends.cpu.thread_pool import SCRATCH_BYTES
from lowbit.core.arrays import Array, round_up
from lowbit.core.batch import BLOCK_TOKENS
from lowbit.core.errors import LowbitError
from lowbit.core.weight import Weight
from lowbit.graph.ops import Attention, LatentAttention, WriteKVCache

_MAX_HEAD_DIM = 8192
assert 4 * _MAX_HEAD_DIM * 2 * CHUNK_TOKENS < SCRATCH_BYTES
_NO_WINDOW = 2**31
_CACHE_LINE_BYTES = 64


class CacheLayout:
    """A block holds all layers of one cache group, so the cache takes memory one block at a time."""

    def __init__(self, dtype: DTypeLike) -> None:
        self.dtype = np.dtype(dtype)
        self._group_codes: Counter[int] = Counter()

    @property
    def block_bytes(self) -> int:
        """The extra cache line keeps the blocks of one head out of each other's cache sets."""
        if not self._group_codes:
            return 0
        return max(self._group_codes.values()) * self.dtype.itemsize + _CACHE_LINE_BYTES

    def add_layer(
        self, cache_group: int, num_kv_heads: int, key_dim: int, *, is_latent: bool = False
    ) -> Callable[[Array], Cache]:
        """Return a function from the memory of all blocks to this layer's `Cache`. Call it after all are added."""
        if key_dim > _MAX_HEAD_DIM:
            raise LowbitError(f"Attention heads of {key_dim} values are over the limit of {_MAX_HEAD_DIM}.")
        padded_dim = round_up(key_dim, TILE_COLUMNS)
        keys_offset = 2 * 4 * BLOCK_TOKENS // self.dtype.itemsize  # after two float32 scales for each token
        values_offset = keys_offset + (0 if is_latent else round_up(key_dim, 2) * BLOCK_TOKENS)
        head_stride = values_offset + padded_dim * BLOCK_TOKENS
        start = self._group_codes[cache_group]
        self._group_codes[cache_group] += num_kv_heads * head_stride
        qmax = 127.0 if self.dtype == np.int8 else INT16_QMAX
        shape = head_stride, num_kv_heads, key_dim, keys_offset, values_offset, padded_dim, qmax, Specialized(is_latent)
        return lambda memory: Cache(memory[start:], self.block_bytes // self.dtype.itemsize, *shape)


class _Factors(NamedTuple):
    """The divisors [kv_heads, head_dim] of cached keys and values. None stands for ones."""

    key: Array | None = None
    value: Array | None = None


@dataclass
class CacheEntries:
    """A step's keys and values. The first layer that attends to them writes them, in the same kernel if it can."""

    cache: Cache
    key: Tensor
    value: Tensor
    written_factors: _Factors | None = None


def prepare_cache_write(layout: CacheLayout, op: WriteKVCache) -> Callable[..., CacheEntries]:
    bind_cache = layout.add_layer(op.cache_group, op.spec.num_kv_heads, op.spec.head_dim)
    return lambda step, key, value: CacheEntries(bind_cache(step.cache), key, value)


def prepare_attention(op: Attention) -> Callable[..., Tensor]:
    spec = op.spec
    cache_group = op.cache.cache_group
    if spec.num_heads % spec.num_kv_heads or (spec.rope and 2 * len(spec.rope.frequencies) != spec.head_dim):
        raise LowbitError(
            f"Cannot run {spec.num_heads} heads of {spec.head_dim} on {spec.num_kv_heads} KV heads with this rope."
        )
    if spec.rope is not op.cache.spec.rope:
        raise LowbitError("The CPU back end does not implement an Attention whose 'rope' differs from its cache's.")

    def record_layer(step: DecoderStep, query: Tensor, cache: CacheEntries) -> Tensor:
        plan = step.plan_attention(spec.rope, cache_group, spec.num_heads, spec.num_kv_heads, spec.head_dim)
        return record_grouped_attention(plan, cache, query, spec.scale, spec.sliding_window)

    return record_layer


def record_grouped_attention(
    plan: AttentionPlan, entries: CacheEntries, query: Tensor, scale: float, window: int | None = None
) -> Tensor:
    """Record attention on full projections. An integer cache gets equalized channels, if they differ widely."""
    head_dim = entries.cache.key_dim
    group_size = plan.sequences.group_size
    has_rope = plan.sequences.rotations.num_columns > 0
    factors = entries.written_factors or _compute_factors(plan, entries, query)
    query = multiply_columns(query, _repeat_heads(factors.key, group_size))
    new_entries = None
    if entries.written_factors is None:
        entries.written_factors = factors
        key = divide_columns(entries.key, factors.key)
        value = divide_columns(entries.value, factors.value)
        new_entries = _split_heads(key, head_dim, has_rope), value.slice_columns(0, head_dim).rows
    out = query.allocate_like(query.num_columns)
    _record_kernels(plan, entries.cache, _split_heads(query, head_dim, has_rope), new_entries, out, scale, window)
    out = multiply_columns(out, _repeat_heads(factors.value, group_size))
    magnitudes = np.repeat(get_magnitudes(entries.value, head_dim), group_size, axis=0)
    return replace(out, magnitudes=magnitudes.reshape(-1))


def _compute_factors(plan: AttentionPlan, entries: CacheEntries, query: Tensor) -> _Factors:
    if entries.cache.data.dtype == np.float32:
        return _Factors()
    head_dim = entries.cache.key_dim
    partners = np.arange(head_dim)
    if plan.sequences.rotations.num_columns:
        partners = get_rope_partners(head_dim, interleaved=bool(plan.sequences.is_interleaved))
    return _Factors(
        key=compute_key_factors(get_magnitudes(query, head_dim), get_magnitudes(entries.key, head_dim), partners),
        value=compute_value_factors(get_magnitudes(entries.value, head_dim)),
    )


def _repeat_heads(factors: Array | None, queries_per_kv_head: int) -> Array | None:
    return None if factors is None else np.repeat(factors, queries_per_kv_head, axis=0)


def _split_heads(x: Tensor, head_dim: int, has_rope: bool) -> Heads:
    rope_dim = head_dim if has_rope else 0
    return Heads(x.slice_columns(0, head_dim - rope_dim).rows, head_dim, x.slice_columns(0, rope_dim).rows, head_dim)


def _record_kernels(
    plan: AttentionPlan,
    cache: Cache,
    queries: Heads,
    new_entries: tuple[Heads, Rows] | None,
    out: Tensor,
    scale: float,
    window: int | None = None,
) -> None:
    """Record attention into `out`. `new_entries` are the keys and values to cache, or None if they are cached."""
    commands = out.commands
    num_heads = plan.sequences.group_size * cache.num_kv_heads
    first_head = out.slice_columns(0, out.num_columns // num_heads).rows
    stride = HEADER_SIZE + round_up(first_head.num_columns, TILE_COLUMNS)
    splits = Rows(allocate_temporary(plan.split_capacity * num_heads, stride), stride, stride), plan.split_tokens.cell
    if new_entries:
        commands.add_kernel(
            write_cache, Tasks(plan.items_to_write, cache.num_kv_heads), cache, plan.sequences, *new_entries
        )
    entries = new_entries or (queries, first_head)  # without `new_entries`, placeholders of the same types
    settings = scale / math.log(2), min(window or _NO_WINDOW, _NO_WINDOW)
    tile_rows = [Specialized(rows) for rows in commands.isa.attention_rows]
    for first_item, item_count in plan.item_ranges:
        sequences = plan.sequences._replace(items=plan.sequences.items[first_item:])
        inputs = cache, sequences, *entries, new_entries is not None, queries
        tasks = Tasks(item_count, cache.num_kv_heads, max_claim=8)
        commands.add_kernel(attend, tasks, *inputs, *settings, first_head, *splits, *tile_rows)
    commands.add_kernel(
        merge_splits, Tasks(plan.split_tokens, num_heads), *splits, num_heads, plan.sequences.last_positions, first_head
    )


class LatentAttentionLayer:
    """`kv_b` is absorbed into the queries and the output, so the cache is never expanded."""

    def __init__(self, layout: CacheLayout, packer: Packer, op: LatentAttention) -> None:
        self._spec = spec = op.spec
        self._cache_group = op.cache_group
        self._bind_cache = layout.add_layer(op.cache_group, 1, spec.latent_dim + spec.rope_dim, is_latent=True)
        if 2 * len(spec.rope.frequencies) != spec.rope_dim:
            raise LowbitError(f"The rope_dim of {spec.rope_dim} must be even.")
        kv_b = op.kv_b.load_weight()
        dequantized_dtype = np.float32 if packer.precision.reference else np.float16
        dtype = kv_b.codes.dtype if kv_b.scheme.kind == "float" else dequantized_dtype
        self._to_latent, self._to_value = (self._pack_heads(packer, weight, dtype) for weight in spec.absorb(kv_b))

    def _pack_heads(self, packer: Packer, weight: Weight, dtype: DTypeLike) -> PackedMatrices:
        weight = Weight.from_floats(weight.name, weight.codes.astype(dtype), weight.bias)
        head_rows = weight.rows // self._spec.num_heads
        heads = [[weight.slice_rows(start, start + head_rows)] for start in range(0, weight.rows, head_rows)]
        return pack_linear(packer, heads, exact=True)  # each head reads its columns of the input in place

    def __call__(self, step: DecoderStep, query: Tensor, latent: Tensor, rope_key: Tensor) -> Tensor:
        spec = self._spec
        query_dim = spec.nope_dim + spec.rope_dim
        cache = self._bind_cache(step.cache)
        plan = step.plan_attention(spec.rope, self._cache_group, spec.num_heads, 1, spec.latent_dim)
        factors = _Factors() if cache.data.dtype == np.float32 else self._compute_factors(query, latent, rope_key)
        if factors.key is not None:
            query_factors = np.pad(factors.key, [(0, 0), (spec.nope_dim, 0)], constant_values=1)
            query = multiply_columns(query, _repeat_heads(query_factors, spec.num_heads))
            rope_key = divide_columns(rope_key, factors.key)
        latent = divide_columns(latent, factors.value)
        head_factors = _repeat_heads(factors.value, spec.num_heads)
        absorbed = multiply_columns(self._project_heads(self._to_latent, query, query_dim), head_factors)

        rope_query = query.slice_columns(spec.nope_dim, spec.rope_dim)
        queries = Heads(absorbed.slice_columns(0, spec.latent_dim).rows, spec.latent_dim, rope_query.rows, query_dim)
        keys = Heads(latent.rows, 0, rope_key.rows, 0)
        attended = absorbed.allocate_like(absorbed.num_columns)
        _record_kernels(plan, cache, queries, (keys, latent.rows), attended, spec.scale)
        return self._project_heads(self._to_value, multiply_columns(attended, head_factors), spec.latent_dim)

    def _compute_factors(self, query: Tensor, latent: Tensor, rope_key: Tensor) -> _Factors:
        spec = self._spec
        rope_factors = compute_key_factors(
            get_magnitudes(query, spec.nope_dim + spec.rope_dim)[:, spec.nope_dim :],
            get_magnitudes(rope_key, spec.rope_dim),
            get_rope_partners(spec.rope_dim, interleaved=spec.rope.interleaved),
        )
        return _Factors(key=rope_factors, value=compute_value_factors(get_magnitudes(latent, spec.latent_dim)))

    def _project_heads(self, packed: PackedMatrices, x: Tensor, head_stride: int) -> Tensor:
        _, head_size = packed.outputs[0]
        out = x.allocate_like(self._spec.num_heads * head_size)
        work = make_dense_work(x.count, self._spec.num_heads)
        first_head = out.slice_columns(0, head_size)
        record_matmul(
            packed, work, replace(x, num_columns=packed.num_columns), first_head, shifts=(head_stride, head_size)
        )
        return out
