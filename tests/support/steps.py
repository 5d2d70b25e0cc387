"""Runs a model or a graph on a back end, with no engine in between."""

import os
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import accumulate, pairwise
from unittest import mock

import numpy as np
import pytest

from lowbit.backends import create_backend
from lowbit.backends.cpu.isa import list_supported_isas
from lowbit.core.arrays import ceil_div
from lowbit.core.batch import BLOCK_TOKENS, IMAGE_EMBEDDINGS, Batch, BatchLimits, InputRows
from lowbit.core.weight import Weight, WeightRef, WeightRole
from lowbit.graph.backend import Precision
from lowbit.graph.model_graph import LOGITS, ModelGraph
from lowbit.graph.ops import Embedding, GatherRows


def cpu_backend(isa, threads=2):
    def make_backend(precision):
        with mock.patch.dict(os.environ, LOWBIT_ISA=isa.name):
            return create_backend("cpu", "cpu", precision, threads)

    return make_backend


def make_torch_backend(precision):
    return create_backend("cpu", "torch", precision, threads=1)


def make_cuda_backend(precision):
    from tests.cuda.targets import kernel_backend

    return kernel_backend(precision)


def make_ascend_backend(precision):
    from tests.ascend import stand_in

    with stand_in.installed():
        return create_backend("npu", None, precision, threads=1)


CPU_BACKENDS = [pytest.param(cpu_backend(isa), id=isa.name) for isa in list_supported_isas()]
BACKENDS = [pytest.param(make_torch_backend, id="torch"), *CPU_BACKENDS]
"""Functions from a `Precision` to a back end."""
ALL_BACKENDS = [*BACKENDS, pytest.param(make_cuda_backend, id="cuda"), pytest.param(make_ascend_backend, id="ascend")]
"""CUDA's kernels always compute in 16 bits. Ascend uses its operators only with `reference=False`."""

each_backend = pytest.mark.parametrize("make_backend", BACKENDS)
torch_and_best_cpu = pytest.mark.parametrize("make_backend", [BACKENDS[0], CPU_BACKENDS[-1]])
"""For tests of a model's structure, which is the same with every instruction set."""

LIMITS = BatchLimits(num_tokens=256, num_sequences=4, num_logit_rows=256, context_length=256, num_blocks=32)


class LoadedGraph:
    """Calling it runs a batch, and returns a copy of the logits.

    A batch with one block table also serves a graph with G cache groups: block b becomes `b * G + g` in group g.
    """

    def __init__(self, graph, backend, limits=LIMITS):
        self.graph = graph
        self.backend = backend
        self.runner = backend.load_graph(graph)
        self._num_groups = len(graph.cache_windows)
        self.runner.allocate_cache(replace(limits, num_blocks=limits.num_blocks * self._num_groups))

    def __call__(self, batch):
        if len(batch.block_tables) < self._num_groups:
            batch = _expand_block_tables(batch, self._num_groups)
        self.runner.submit_forward(batch)
        return self.runner.get_output(LOGITS).copy()


def _expand_block_tables(batch, num_groups):
    tables = batch.block_tables * num_groups + np.arange(num_groups, dtype=np.int32)[:, None, None]
    last_blocks = batch.positions[batch.query_start_loc[1:] - 1] // BLOCK_TOKENS
    tables[:, np.arange(tables.shape[-1]) > last_blocks[:, None]] = 0
    return replace(batch, block_tables=tables)


class LoadedModel(LoadedGraph):
    def __init__(self, checkpoint, backend, limits):
        from lowbit.models import read_architecture

        architecture = read_architecture(checkpoint.config)
        graph = architecture.build_graph(checkpoint)
        self.vision = architecture.vision
        encoder_graph = self.vision and self.vision.build_graph(checkpoint)
        checkpoint.check_unused_tensors()
        self.encoder = encoder_graph and backend.load_encoder(encoder_graph)
        super().__init__(graph, backend, limits)

    def encode_items(self, mm_items):
        return np.concatenate([run_to_completion(self.vision.encode(self.encoder, item)) for item in mm_items])

    def compute_logits(self, tokens, mm_items, chunk_ends=()):
        """Return the logits of a prompt that has a placeholder for each token of `mm_items`, run in chunks."""
        rows, placeholders = find_placeholders(self.vision, tokens, mm_items)
        embeddings = self.encode_items(mm_items)
        positions = self.vision.compute_positions(len(tokens), placeholders)
        blocks = range(ceil_div(len(tokens), BLOCK_TOKENS), 0, -1)
        logits = []
        for start, stop in pairwise([0, *chunk_ends, len(tokens)]):
            in_chunk = (start <= rows) & (rows < stop)
            image_rows = InputRows(rows[in_chunk] - start, embeddings[in_chunk])
            batch = replace(
                make_batch((tokens[start:stop], start, blocks)),
                rope_positions=None if positions is None else positions[:, start:stop],
                inputs={IMAGE_EMBEDDINGS: image_rows} if in_chunk.any() else {},
            )
            logits.append(self(batch))
        return np.concatenate(logits)


def find_placeholders(vision, tokens, mm_items):
    """Return the indices of all placeholder tokens, and a pair (index of its first token, item) for each item."""
    rows = np.flatnonzero([token in (vision.image_token_id, vision.video_token_id) for token in tokens])
    *offsets, num_tokens = 0, *accumulate(map(vision.count_tokens, mm_items))
    assert num_tokens == len(rows)
    return rows.astype(np.int32), list(zip(rows[offsets].tolist(), mm_items, strict=True))


def run_to_completion(generator):
    """Return the generator's return value."""
    while True:
        try:
            next(generator)
        except StopIteration as stop:
            return stop.value


@contextmanager
def running(directory, make_backend, *, reference=True, limits=LIMITS):
    from lowbit.formats.source import Checkpoint

    checkpoint = Checkpoint(directory)
    with closing(make_backend(Precision(reference, checkpoint.weight_only))) as backend:
        yield LoadedModel(checkpoint, backend, limits)


def make_batch(*chunks, logits_indices=None, sequence_slots=None):
    """Each chunk is a sequence's (new tokens, position of the first, blocks), with blocks [B] or, by group, [G, B].

    By default every row has logits, and the sequences take the slots from 0 up.
    """
    starts = [0, *accumulate(len(tokens) for tokens, _, _ in chunks)]
    tables = [np.atleast_2d(blocks) for _, _, blocks in chunks]
    block_tables = np.zeros((len(tables[0]), len(chunks), max(table.shape[1] for table in tables)), np.int32)
    for index, table in enumerate(tables):
        block_tables[:, index, : table.shape[1]] = table
    return Batch(
        input_ids=np.concatenate([tokens for tokens, _, _ in chunks], dtype=np.int32),
        positions=np.concatenate([first + np.arange(len(tokens)) for tokens, first, _ in chunks], dtype=np.int32),
        query_start_loc=np.array(starts, np.int32),
        sequence_slots=np.array(range(len(chunks)) if sequence_slots is None else sequence_slots, np.int32),
        block_tables=block_tables,
        logits_indices=np.array(range(starts[-1]) if logits_indices is None else logits_indices, np.int32),
    )


def make_prompt_batch(tokens, **options):
    """Return a batch of one complete prompt, whose blocks are in reverse order."""
    return make_batch((tokens, 0, range(ceil_div(len(tokens), BLOCK_TOKENS), 0, -1)), **options)


def logits_of(directory, make_backend, tokens, *, reference=True):
    with running(directory, make_backend, reference=reference) as model:
        return model(make_prompt_batch(tokens))


def embed_rows(x):
    """Return a `Value` whose row for token id i is `x[i]`."""
    return Embedding(WeightRef.from_weight(Weight.from_floats("inputs", x), WeightRole.EMBEDDING))


def apply_ops(make_backend, build, x, *, reference=True):
    """Return the result of `build`, a function from `Value` to `Value`, for the float32 rows `x` as one prompt."""
    graph = ModelGraph({LOGITS: GatherRows(build(embed_rows(x)))})
    with closing(make_backend(Precision(reference))) as backend:
        return LoadedGraph(graph, backend)(make_prompt_batch(np.arange(len(x))))


def relative_error(actual, expected, axis=None):
    """Return the error in the L2 norm: over everything, or for each token with `axis=-1`."""
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected, axis=axis) / np.linalg.norm(expected, axis=axis)
