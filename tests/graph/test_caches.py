"""Paged caches, recurrent state and named inputs on every back end, against NumPy."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from lowbit.core.batch import BLOCK_TOKENS, InputRows
from lowbit.graph.backend import Precision
from lowbit.graph.model_graph import ModelGraph, assign_cache_groups
from lowbit.graph.ops import Attention, CausalConv, Input, MergeRows, SliceColumns, WriteKVCache
from lowbit.graph.specs import AttentionSpec, Rope
from tests.graph.graphs import SIZE, RandomOps, each_device, make_graph
from tests.support.steps import LIMITS, LoadedGraph, embed_rows, make_batch, relative_error

pytestmark = each_device

HEAD_DIM = 16
ROPE = Rope(np.geomspace(1, 0.01, HEAD_DIM // 2, dtype=np.float32))


@pytest.fixture
def backend(make_backend, reference, bound):
    with closing(make_backend(Precision(reference))) as backend:
        yield backend


def rotate_heads(x, rope):
    """Return `x` [T, heads * HEAD_DIM] as [T, heads, HEAD_DIM], rotated by complex multiplication."""
    heads = x.reshape(len(x), -1, HEAD_DIM).astype(np.float64)
    if rope is None:
        return heads
    real, imaginary = np.split(heads, 2, axis=-1)
    rotated = (real + 1j * imaginary) * np.exp(1j * np.arange(len(x))[:, None, None] * rope.frequencies)
    return np.concatenate([rotated.real, rotated.imag], axis=-1)


def compute_attention(spec, query, key, value):
    """Return the attention of one complete sequence, a token and a head at a time."""
    queries, keys, values = rotate_heads(query, spec.rope), rotate_heads(key, spec.rope), rotate_heads(value, None)
    output = np.empty_like(queries)
    for position, head in np.ndindex(queries.shape[:2]):
        start = max(position + 1 - (spec.sliding_window or len(query)), 0)
        visible = slice(start, position + 1), head * spec.num_kv_heads // spec.num_heads
        weights = np.exp(keys[visible] @ queries[position, head] * spec.scale)
        output[position, head] = weights @ values[visible] / weights.sum()
    return output.reshape(query.shape)


def split_qkv(x):
    return [SliceColumns(x, columns) for columns in (range(32), range(32, 48), range(48, 64))]


def get_single_layer_block_bytes(backend):
    spec = AttentionSpec(2, 1, HEAD_DIM, 0.25, ROPE)
    query, key, value = split_qkv(Input("hidden", 64))
    return backend.load_graph(make_graph(Attention(query, WriteKVCache(key, value, spec), spec))).block_bytes


@pytest.mark.parametrize(("rope", "window"), [(ROPE, None), (None, 20)], ids=["rope", "window-without-rope"])
def test_attention_layers_share_kv_cache(backend, bound, rope, window):
    x = RandomOps().make_array(45, 64)
    first_spec = AttentionSpec(2, 1, HEAD_DIM, 0.25, rope, window)
    second_spec = replace(first_spec, scale=0.4)
    query, key, value = split_qkv(embed_rows(x))
    cache = WriteKVCache(key, value, first_spec, layer_index=0)
    output = Attention(Attention(query, cache, first_spec), cache, second_spec, layer_index=1)
    model = LoadedGraph(assign_cache_groups(make_graph(output)), backend)
    chunks = [range(37), range(37, 38), range(38, 45)]
    actual = np.concatenate([model(make_batch((tokens, tokens.start, [5, 2]))) for tokens in chunks])

    query, key, value = np.split(x, [32, 48], axis=1)
    expected = compute_attention(second_spec, compute_attention(first_spec, query, key, value), key, value)
    assert relative_error(actual, expected, axis=-1).max() < bound
    assert model.runner.block_bytes == get_single_layer_block_bytes(backend)


@pytest.mark.parametrize("window", [1, 20, 33])
def test_sliding_window_never_reads_freed_blocks(backend, bound, window):
    x = RandomOps().make_array(102, 64)
    nan_token = 101
    x[nan_token] = np.nan
    sliding_spec = AttentionSpec(2, 1, HEAD_DIM, 0.25, ROPE, window)
    full_spec = replace(sliding_spec, sliding_window=None)
    query, key, value = split_qkv(embed_rows(x))
    hidden = Attention(query, WriteKVCache(key, value, sliding_spec, layer_index=0), sliding_spec)
    output = Attention(hidden, WriteKVCache(key, value, full_spec, layer_index=1), full_spec)
    graph = assign_cache_groups(make_graph(output))
    assert list(graph.cache_windows) == [window, None]
    model = LoadedGraph(graph, backend)

    def fill_with_nan(block):
        model(make_batch(([nan_token] * BLOCK_TOKENS, 0, [[block], [block]]), sequence_slots=[1]))

    fill_with_nan(0)
    sliding_blocks, full_blocks = [1, 2, 3, 4], [5, 6, 7, 8]
    outputs = []
    for tokens in range(64), range(64, 65), range(65, 90), range(90, 91), range(91, 100), range(100, 101):
        for index in range(max(tokens.start - window + 1, 0) // BLOCK_TOKENS):
            if sliding_blocks[index]:
                fill_with_nan(sliding_blocks[index])
                sliding_blocks[index] = 0
        num_blocks = tokens[-1] // BLOCK_TOKENS + 1
        outputs.append(
            model(make_batch((tokens, tokens.start, [sliding_blocks[:num_blocks], full_blocks[:num_blocks]])))
        )
    assert sliding_blocks[:2] == [0, 0]

    query, key, value = np.split(x[:nan_token], [32, 48], axis=1)
    expected = compute_attention(full_spec, compute_attention(sliding_spec, query, key, value), key, value)
    assert relative_error(np.concatenate(outputs), expected, axis=-1).max() < bound
    assert model.runner.block_bytes == get_single_layer_block_bytes(backend)


@pytest.mark.parametrize("invalid_value", [np.nan, np.inf])
def test_invalid_value_reaches_only_later_tokens(backend, invalid_value):
    x = RandomOps().make_array(8, 64)
    x[5, -1] = invalid_value
    spec = AttentionSpec(2, 1, HEAD_DIM, 0.25, ROPE)
    query, key, value = split_qkv(embed_rows(x))
    model = LoadedGraph(make_graph(Attention(query, WriteKVCache(key, value, spec), spec)), backend)
    output = model(make_batch((range(8), 0, [1])))
    assert np.isfinite(output).all(axis=1).tolist() == 5 * [True] + 3 * [False]


@pytest.mark.parametrize("num_taps", [2, 4])
def test_causal_conv_keeps_state_by_sequence_slot(backend, bound, num_taps):
    ops = RandomOps()
    x = ops.make_array(30, SIZE)
    weight, bias = ops.make_tensor(SIZE, 1, num_taps), ops.make_tensor(SIZE)
    model = LoadedGraph(make_graph(CausalConv(embed_rows(x), weight, bias)), backend)
    assert model.runner.state_bytes == (num_taps - 1) * SIZE * 4

    # Three sequences of 10 tokens. The third reuses the slot of the first.
    slots = [3, 0, 3]
    steps = [[range(5), range(10, 11)], [range(11, 13), range(5, 6)], [range(6, 10)], [range(20, 21), range(13, 20)]]
    actual = np.empty_like(x)
    for chunks in [*steps, [range(21, 30)]]:
        batch = make_batch(
            *[(tokens, tokens.start % 10, [1]) for tokens in chunks],
            sequence_slots=[slots[tokens.start // 10] for tokens in chunks],
        )
        actual[batch.input_ids] = model(batch)

    expected = np.empty_like(x)
    for start in range(0, 30, 10):
        rows = slice(start, start + 10)
        for column, taps in enumerate(weight.load_tensor()[:, 0]):
            expected[rows, column] = np.convolve(x[rows, column], taps[::-1])[:10]
    assert relative_error(actual, expected + bias.load_tensor(), axis=-1).max() < bound


def test_runner_maps_named_inputs_to_named_outputs(backend, bound):
    hidden, image_rows = np.split(RandomOps().make_array(6, SIZE), [4])
    x = Input("hidden", SIZE)
    runner = backend.load_graph(ModelGraph({"unchanged": x, "merged": MergeRows(x, "image") * 2.0}))
    runner.allocate_cache(LIMITS)
    inputs = {"hidden": InputRows(np.arange(4, dtype=np.int32), hidden)}
    batch = replace(make_batch((range(4), 0, [1])), inputs=inputs)

    runner.submit_forward(batch)
    assert relative_error(runner.get_output("merged"), 2 * hidden) < bound

    image = InputRows(np.array([1, 3], np.int32), image_rows)
    runner.submit_forward(replace(batch, inputs=inputs | {"image": image}))
    expected = np.stack([hidden[0], image_rows[0], hidden[2], image_rows[1]])
    assert relative_error(runner.get_output("merged"), 2 * expected) < bound
    assert relative_error(runner.get_output("unchanged"), hidden) < bound
