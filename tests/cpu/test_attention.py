"""Attention over long contexts, in each precision of the cache, against float64."""

from contextlib import closing

import numpy as np
import pytest

from lowbit.core.batch import BatchLimits
from lowbit.graph.backend import Precision
from lowbit.graph.model_graph import LOGITS, ModelGraph
from lowbit.graph.ops import Attention, GatherRows, SliceColumns, WriteKVCache
from lowbit.graph.specs import AttentionSpec
from tests.support.steps import CPU_BACKENDS, LoadedGraph, embed_rows, make_batch, relative_error

NUM_TOKENS = 700
NUM_HEADS = 3
HEAD_DIM = 40
# An int8 code is off by up to 1/254 of its vector's largest value, and an int16 weight by 1/64,000 of their sum.
BOUNDS = {Precision(True): 2e-6, Precision(False): 3e-3, Precision(False, int8_cache=True): 2e-2}
LIMITS = BatchLimits(NUM_TOKENS, 1, NUM_TOKENS, NUM_TOKENS, num_blocks=22)


def compute_attention(query, key, value, window):
    heads = query.reshape(NUM_TOKENS, NUM_HEADS, HEAD_DIM).astype(float)
    scores = np.einsum("thd,sd->hts", heads, key) / HEAD_DIM**0.5
    distance = np.subtract.outer(np.arange(NUM_TOKENS), np.arange(NUM_TOKENS))
    weights = np.exp(scores - scores.max()) * (distance >= 0) * (distance < (window or NUM_TOKENS))
    return (weights / weights.sum(-1, keepdims=True) @ value).transpose(1, 0, 2).reshape(NUM_TOKENS, -1)


@pytest.mark.parametrize("make_backend", CPU_BACKENDS)
@pytest.mark.parametrize("precision", BOUNDS, ids=["float32", "int16", "int8"])
@pytest.mark.parametrize(("window", "magnitude"), [(None, 1.0), (300, 1.0), (1, 1.0), (None, 1e6)])
def test_attention_matches_float64(make_backend, precision, window, magnitude):
    spec = AttentionSpec(NUM_HEADS, 1, HEAD_DIM, HEAD_DIM**-0.5, None, window)
    x = np.random.default_rng(0).standard_normal((NUM_TOKENS, spec.query_size + 2 * HEAD_DIM), np.float32)
    key_start = spec.query_size
    value_start = key_start + HEAD_DIM
    x[:, :key_start] /= magnitude
    x[:, key_start:] *= magnitude  # beyond the range of float16
    inputs = embed_rows(x)
    spans = range(key_start), range(key_start, value_start), range(value_start, inputs.size)
    query, key, value = (SliceColumns(inputs, span) for span in spans)
    graph = ModelGraph({LOGITS: GatherRows(Attention(query, WriteKVCache(key, value, spec), spec))})

    with closing(make_backend(precision)) as backend:
        actual = LoadedGraph(graph, backend, LIMITS)(make_batch((np.arange(NUM_TOKENS), 0, range(22))))
    expected = compute_attention(*(x[:, span] for span in spans), window)
    assert relative_error(actual, expected) < BOUNDS[precision]
