"""A runner that checks what each cache block and state slot holds, and whose logits are a function of the tokens."""

import itertools
import time
import zlib
from collections import deque
from dataclasses import replace

import numpy as np

from lowbit.api.outputs import RequestOutput
from lowbit.core.batch import BLOCK_TOKENS, IMAGE_EMBEDDINGS, PENDING_TOKEN, BatchLimits, RowSampling, StepOutput
from lowbit.engine.core import EngineCore
from lowbit.engine.messages import EngineRequest
from lowbit.engine.sampling_params import SamplingParams

VOCAB_SIZE = 50
DEFAULT_LIMITS = BatchLimits(num_tokens=64, num_sequences=8, num_logit_rows=8, context_length=256, num_blocks=64)

_LOGITS = 2 * np.random.default_rng(0).standard_normal((4093, VOCAB_SIZE), np.float32)
_MULTIPLIERS = np.random.default_rng(1).integers(1, 2**20, 2**16)
_REQUEST_IDS = map(str, itertools.count())


def compute_logits(token_ids):
    return _LOGITS[zlib.crc32(np.array(token_ids, np.int32).tobytes()) % len(_LOGITS)]


def generate_greedy(prompt, num_tokens, script=compute_logits):
    token_ids = list(prompt)
    for _ in range(num_tokens):
        token_ids.append(int(script(token_ids).argmax()))
    return token_ids[len(prompt) :]


def compute_checksums(token_ids):
    """Return a hash of the prefix that ends at each position."""
    return np.cumsum((token_ids + 1) * _MULTIPLIERS[: len(token_ids)])


class ScriptedRunner:
    """A `ModelRunner`. A step runs only when it, or a later one, is awaited.

    Each cache entry holds its group, its sequence's tokens and their checksum. A state slot holds the tokens so far.
    """

    def __init__(
        self,
        limits,
        script=compute_logits,
        *,
        cache_windows=(None,),
        has_state=False,
        supports_overlap=False,
        samples_on_device=False,
    ):
        self.limits, self.script, self.cache_windows, self.has_state = limits, script, cache_windows, has_state
        self.supports_overlap, self.samples_on_device = supports_overlap, samples_on_device or supports_overlap
        self.num_computed_tokens = self.num_pending_tokens = self.num_overlapped_steps = 0
        self.on_batch = lambda batch: None
        self._checksums = np.full((limits.num_blocks, BLOCK_TOKENS), -1)
        self._groups = np.full((limits.num_blocks, BLOCK_TOKENS), -1)
        self._histories = {}  # by block: the tokens of the sequence that wrote it last
        self._states, self._sampled_tokens = {}, {}  # by slot
        self._logits = np.empty((limits.num_logit_rows, len(script([0]))), np.float32)
        self._batch, self._queue = None, deque()

    def submit_forward(self, batch):
        assert self._batch is None, "submit_sampling must precede the next submit_forward"
        assert len(self._queue) <= self.supports_overlap
        self.num_overlapped_steps += len(self._queue)
        self._batch = batch

    def submit_sampling(self, metadata):
        outputs = []
        self._queue.append((self._batch, metadata, outputs))
        self._batch = None

        def wait_for_output():
            while not outputs:
                batch, step_metadata, step_outputs = self._queue.popleft()
                step_outputs.append(self._sample_tokens(batch, self._run_forward(batch), step_metadata))
            return outputs[0]

        return wait_for_output

    def _run_forward(self, batch):
        assert len(batch.input_ids) <= self.limits.num_tokens
        assert batch.positions.max() < self.limits.context_length
        assert len(set(batch.sequence_slots) & set(range(self.limits.num_sequences))) == len(batch.sequence_slots)
        assert batch.block_tables.shape[:2] == (len(self.cache_windows), len(batch.sequence_slots))
        self.num_computed_tokens += len(batch.input_ids)
        self.on_batch(batch)
        inputs = self._embed_inputs(batch)
        sequences = []
        for index, (first_row, end_row) in enumerate(itertools.pairwise(batch.query_start_loc)):
            start, tables = int(batch.positions[first_row]), batch.block_tables[:, index]
            assert batch.positions[first_row:end_row].tolist() == list(range(start, start + end_row - first_row))
            prefix = self._histories[tables[0, (start - 1) // BLOCK_TOKENS]][:start] if start else inputs[:0]
            token_ids = np.concatenate([prefix, inputs[first_row:end_row]])
            self._advance_state(batch.sequence_slots[index], token_ids, start)
            sequences.append((tables, token_ids, start))
        for sequence in sequences:
            self._write_cache(*sequence)
        for sequence in sequences:
            self._check_cache(*sequence)
        self._logits.fill(np.nan)
        for index, row in enumerate(batch.logits_indices):
            _, token_ids, _ = sequences[batch.query_start_loc.searchsorted(row, "right") - 1]
            self._logits[index] = self.script(token_ids[: batch.positions[row] + 1].tolist())
        return self._logits[: len(batch.logits_indices)]

    def _embed_inputs(self, batch):
        inputs = batch.input_ids.astype(np.int64)
        for slot, row in zip(batch.sequence_slots, batch.query_start_loc, strict=False):
            if inputs[row] == PENDING_TOKEN:
                assert self.supports_overlap
                inputs[row] = max(self._sampled_tokens[slot], 0)
                self.num_pending_tokens += 1
        assert inputs.min() >= 0
        if image_rows := batch.inputs.get(IMAGE_EMBEDDINGS):
            inputs[image_rows.row_indices] = image_rows.values[:, 0]
        if batch.rope_positions is not None:
            inputs += 1000 * (batch.rope_positions - batch.positions).sum(0)
        return inputs

    def _advance_state(self, slot, token_ids, start):
        if self.has_state and start:
            assert np.array_equal(self._states[slot], token_ids[:start]), "a token is skipped or computed twice"
        self._states[slot] = token_ids

    def _write_cache(self, tables, token_ids, start):
        block_indices, offsets = np.divmod(np.arange(start, len(token_ids)), BLOCK_TOKENS)
        for group, table in enumerate(tables):
            blocks = table[block_indices]
            self._checksums[blocks, offsets] = compute_checksums(token_ids)[start:]
            self._groups[blocks, offsets] = group
        for block in set(tables[0, block_indices]):
            history = self._histories.get(block, token_ids)
            is_recomputed = len(history) > len(token_ids) and np.array_equal(history[: len(token_ids)], token_ids)
            self._histories[block] = history if is_recomputed else token_ids

    def _check_cache(self, tables, token_ids, start):
        checksums = compute_checksums(token_ids)
        for group, (table, window) in enumerate(zip(tables, self.cache_windows, strict=True)):
            first = max(start - window + 1, 0) if window else 0
            block_indices, offsets = np.divmod(np.arange(first, len(token_ids)), BLOCK_TOKENS)
            assert (self._groups[table[block_indices], offsets] == group).all(), "a block is of another group"
            assert np.array_equal(self._checksums[table[block_indices], offsets], checksums[first:])

    def _sample_tokens(self, batch, logits, metadata):
        rows = metadata.rows if self.samples_on_device and metadata.rows else [RowSampling()] * len(logits)
        token_ids = [sample_row(row, sampling) for row, sampling in zip(logits, rows, strict=True)]
        last_rows = dict(zip(batch.query_start_loc[1:] - 1, batch.sequence_slots, strict=True))
        self._sampled_tokens = {
            last_rows[row]: token_id
            for row, token_id in zip(batch.logits_indices, token_ids, strict=True)
            if row in last_rows
        }
        if not self.samples_on_device:
            return StepOutput(token_ids, logits)
        host_logits = np.full_like(logits, np.nan)
        host_logits[list(metadata.host_rows)] = logits[list(metadata.host_rows)]
        return StepOutput(token_ids, host_logits)


def sample_row(logits, sampling):
    """Apply only the temperature."""
    if not np.isfinite(logits).all():
        return -1
    if not sampling.temperature:
        return int(logits.argmax())
    totals = np.cumsum(np.exp((logits - logits.max()) / sampling.temperature), dtype=float)
    return int(totals.searchsorted(sampling.uniform * totals[-1]))


def make_engine(
    script=compute_logits,
    tokenizer=None,
    end_ids=(),
    *,
    cache_windows=(None,),
    has_state=False,
    supports_overlap=False,
    samples_on_device=False,
    **options,
):
    """Return an engine and its runner. `options` are fields of `BatchLimits` and keywords of `EngineCore`."""
    limits = replace(DEFAULT_LIMITS, **{name: options.pop(name) for name in vars(DEFAULT_LIMITS) if name in options})
    cache = {"cache_windows": cache_windows, "has_state": has_state}
    runner = ScriptedRunner(
        limits, script, supports_overlap=supports_overlap, samples_on_device=samples_on_device, **cache
    )
    return EngineCore(runner, limits, tokenizer, frozenset(end_ids), **cache, **options), runner


def make_request(prompt, *, seed=0, **options):
    """`options` are fields of `EngineRequest` and of `SamplingParams`."""
    request_id = next(_REQUEST_IDS)
    fields = {name: options.pop(name) for name in EngineRequest.__dataclass_fields__ if name in options}
    fields.setdefault("client_id", request_id)
    return EngineRequest(request_id, None, list(prompt), SamplingParams(**options), seed, **fields)


def make_token_ids(length, seed=0):
    return np.random.default_rng(seed).integers(0, VOCAB_SIZE - 1, length).tolist()


def run_step(engine, results):
    """Add a step's updates to `results`, which is keyed by request id."""
    for update in engine.run_step():
        assert not results[update.request_id].outputs[update.index].finish_reason
        results[update.request_id].add_update(update)


def add_requests(engine, *requests):
    """Return their empty results, by request id."""
    for request in requests:
        engine.add_request(request)
    return {request.request_id: RequestOutput.from_request(request) for request in requests}


def run_until_idle(engine, results):
    for _ in range(100_000):
        if not engine.has_requests:
            break
        run_step(engine, results)
    assert not engine.has_requests, "the engine is deadlocked"
    assert engine.cache.pool.num_free_blocks == engine.cache.pool.num_blocks


def run_requests(engine, *requests):
    results = add_requests(engine, *requests)
    run_until_idle(engine, results)
    assert all(result.finished for result in results.values())
    return list(results.values())


def get_request_ids(updates):
    return [update.request_id for update in updates]


class Clock:
    """Replaces `time.perf_counter`, and advances only explicitly."""

    def __init__(self, monkeypatch):
        self.now = 0.0
        monkeypatch.setattr(time, "perf_counter", lambda: self.now)

    def advance(self, seconds):
        self.now += seconds
