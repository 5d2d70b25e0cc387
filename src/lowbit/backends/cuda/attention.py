"""Grouped, latent and encoder attention, all on the same kernels."""

from dataclasses import replace

import numpy as np
import torch

from lowbit.backends.cuda.attention_heads import Entries, Heads
from lowbit.backends.cuda.attention_plan import AttentionTiling, Runs
from lowbit.backends.cuda.cuda_graphs import MAX_GRAPH_TOKENS
from lowbit.backends.cuda.step import KernelStep, StepInputs, WorkLists
from lowbit.backends.cuda.sums import Rows, compute_rows, get_terms
from lowbit.backends.cuda.target import Target
from lowbit.backends.torch.cache import PagedCache
from lowbit.backends.torch.linear import to_device
from lowbit.backends.torch.step import EncoderStep
from lowbit.core.batch import BLOCK_TOKENS
from lowbit.core.weight import Weight
from lowbit.graph.ops import EncoderAttention
from lowbit.graph.specs import AttentionSpec, LatentAttentionSpec

type _Work = dict[AttentionTiling, WorkLists]

_MAX_EXPANSION = 2
"""MLA expands the prompts' contexts if they have at most this many tokens for each row, which needs no more memory."""


class GroupedAttention:
    def __init__(self, spec: AttentionSpec, cache: PagedCache, address: torch.Tensor, inputs: StepInputs) -> None:
        self._spec, self._cache, self._address = spec, cache, address
        sizes = spec.head_dim, 0, spec.head_dim
        self._heads = Heads(inputs.target, spec.num_heads, spec.num_kv_heads, sizes, spec.scale, spec.sliding_window)
        inputs.add_attention(self._heads.tilings, spec.rope)

    def __call__(self, step: KernelStep, query: Rows, key: Rows, value: Rows) -> torch.Tensor:
        rope, entries = self._spec.rope, _locate_entries(step, self._cache, self._address)
        qkv = torch.unflatten(get_terms(query), 2, (self._spec.num_heads, -1)), get_terms(key), get_terms(value)
        rotation = step.get_rotation(rope) if rope else None
        rotated = self._heads.rotate_and_write(qkv, rotation, entries, interleaved=bool(rope and rope.interleaved))
        return self._heads.attend(rotated, step.work[self._heads.tilings], entries).flatten(1)


class LatentAttention:
    """`kv_b` is absorbed into the queries and the output. Long prompts expand their keys and values instead."""

    def __init__(
        self, spec: LatentAttentionSpec, kv_b: Weight, cache: PagedCache, address: torch.Tensor, inputs: StepInputs
    ) -> None:
        self._spec, self._cache, self._address = spec, cache, address
        target, num_heads = inputs.target, spec.num_heads
        self._absorbed = Heads(target, num_heads, 1, (spec.rope_dim, 0, spec.latent_dim), spec.scale)
        self._expanded = Heads(target, num_heads, num_heads, (spec.rope_dim, spec.nope_dim, spec.value_dim), spec.scale)
        inputs.add_attention(self._absorbed.tilings, spec.rope)
        to_latent, to_values = spec.absorb(kv_b)
        self._to_latent, self._to_values = (
            torch.unflatten(to_device(weight.codes, target.device).to(target.dtype), 0, (num_heads, -1)).mT
            for weight in (to_latent, to_values)
        )
        self._bias = None if to_values.bias is None else to_device(to_values.bias, target.device)

    def __call__(self, step: KernelStep, query: Rows, latent: Rows, rope_key: Rows) -> torch.Tensor:
        spec, entries = self._spec, _locate_entries(step, self._cache, self._address)
        q_nope, q_rope = torch.unflatten(compute_rows(query), 1, (spec.num_heads, -1)).tensor_split([spec.nope_dim], -1)
        qkv = q_rope[:, None], get_terms(rope_key), get_terms(latent)
        rotation = step.get_rotation(spec.rope)
        q_rope = self._absorbed.rotate_and_write(qkv, rotation, entries, interleaved=spec.rope.interleaved)
        out = step.target.empty(len(q_rope), spec.num_heads, spec.value_dim)
        work = step.work[self._absorbed.tilings]
        expansion = step.memoize(_plan_expansion, self._expanded.tilings.prompt, entries.group)
        if expansion:
            decode = self._absorbed.tilings.decode
            work = {decode: work[decode]} if 1 in np.diff(step.batch.query_start_loc) else {}
        if work:
            q_latent = step.target.empty(len(q_rope), spec.num_heads, spec.latent_dim)
            _multiply_by_head(q_nope, self._to_latent, q_latent)
            _multiply_by_head(self._absorbed.attend(q_rope, work, entries, q_latent), self._to_values, out)
        if expansion:
            slots, work = expansion
            self._expanded.attend(q_rope, work, self._expand_entries(slots), q_nope, out)
        return out.flatten(1) if self._bias is None else out.flatten(1).add_(self._bias)

    def _expand_entries(self, slots: torch.Tensor) -> Entries:
        spec = self._spec
        cached = self._cache.storage.index_select(0, slots).expand(-1, spec.num_heads, -1)
        rope_keys, latents = cached.tensor_split([spec.rope_dim], -1)
        sizes = [spec.rope_dim, spec.nope_dim, spec.value_dim]
        entries = cached.new_empty(len(slots), spec.num_heads, sum(sizes))
        rotated, plain, values = entries.split_with_sizes(sizes, -1)
        rotated.copy_(rope_keys)
        _multiply_by_head(latents, self._to_latent.mT, plain)
        _multiply_by_head(latents, self._to_values, values)
        return Entries(entries)


def attend_segments(
    op: EncoderAttention, target: Target, step: EncoderStep, query: Rows, key: Rows, value: Rows
) -> torch.Tensor:
    head_dim = op.size // op.num_heads
    heads = Heads(target, op.num_heads, op.num_heads, (head_dim, 0, head_dim), op.scale)
    qkv = torch.unflatten(get_terms(query), 2, (op.num_heads, -1)), get_terms(key), get_terms(value)
    entries = Entries(target.empty(len(qkv[0]), op.num_heads, 2 * head_dim))
    rotated = heads.rotate_and_write(qkv, step.get_rotation(op.segments), entries)
    work = step.memoize(_plan_segments, op.segments, replace(heads.tilings.prompt, causal=False), target)
    return heads.attend(rotated, work, entries).flatten(1)


def _locate_entries(step: KernelStep, cache: PagedCache, address: torch.Tensor) -> Entries:
    group = cache.spec.group
    return Entries(
        cache.storage, address, step.cache_slots[group], step.interleaved_tables, group, step.num_cache_groups
    )


def _send_plan(target: Target, tiling: AttentionTiling, runs: Runs) -> _Work:
    return {tiling: WorkLists(*map(target.send, tiling.plan(runs)))}


def _plan_segments(step: EncoderStep, name: str, tiling: AttentionTiling, target: Target) -> _Work:
    starts = step.batch.segments[name].starts
    counts = np.diff(starts)
    return _send_plan(target, tiling, Runs(starts[:-1], counts, counts, starts[:-1]))


def _plan_expansion(step: KernelStep, tiling: AttentionTiling, group: int) -> tuple[torch.Tensor, _Work] | None:
    """Return the cache slots of the prompts' contexts and the work on them, or None if they should stay absorbed."""
    batch = step.batch
    if step.shape.num_tokens <= MAX_GRAPH_TOKENS or not step.shape.has_prompts:
        return None
    starts = batch.query_start_loc
    [prompts] = np.nonzero(np.diff(starts) > 1)
    lengths = batch.positions[starts[prompts + 1] - 1] + 1
    if not 0 < lengths.sum() <= _MAX_EXPANSION * len(batch.positions):
        return None
    offsets = lengths.cumsum() - lengths
    positions = np.arange(lengths.sum()) - np.repeat(offsets, lengths)
    blocks = batch.block_tables[group, np.repeat(prompts, lengths), positions // BLOCK_TOKENS]
    slots = step.target.send(blocks * BLOCK_TOKENS + positions % BLOCK_TOKENS)
    return slots, _send_plan(step.target, tiling, Runs(starts[prompts], np.diff(starts)[prompts], lengths, offsets))


def _multiply_by_head(x: torch.Tensor, matrices: torch.Tensor, out: torch.Tensor) -> None:
    """Multiply [T, H, a] by [H, a, b] into [T, H, b]."""
    torch.bmm(x.transpose(0, 1), matrices, out=out.transpose(0, 1))
