"""The order of operations, rewriting, and cache groups."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lowbit.graph.model_graph import ModelGraph, assign_cache_groups, replace_inputs
from lowbit.graph.ops import Add, Attention, Embedding, GatherRows, Input, Linear, Scale, WriteKVCache
from lowbit.graph.specs import AttentionSpec
from tests.graph.graphs import RandomOps, list_op_types, make_graph, random_graphs


@settings(max_examples=50)
@given(random_graphs())
def test_ops_are_sorted_by_dependency_and_layer(graph):
    indices = {op: index for index, op in enumerate(graph.ops)}
    assert len(indices) == len(graph.ops)
    assert all(indices[value] < indices[op] for op in graph.ops for value in op.get_inputs().values())
    layer_indices = [op.layer_index for op in graph.ops]
    assert layer_indices == sorted(layer_indices)


def test_ops_handles_graph_deeper_than_recursion_limit():
    x = Input("x", 1)
    for _ in range(5000):
        x = x + x
    assert len(ModelGraph({"y": x}).ops) == 5001


@settings(max_examples=20)
@given(random_graphs())
def test_rewrite_without_replacements_keeps_every_operation(graph):
    assert graph.rewrite(lambda op, new: None).ops == graph.ops


@settings(max_examples=50)
@given(random_graphs())
def test_rewrite_rebuilds_consumers_and_preserves_sharing(graph):
    original_types = Counter(list_op_types(graph))

    def scale_linear(op, new):
        return Scale(replace_inputs(op, new), 7.0) if isinstance(op, Linear) else None

    rewritten = graph.rewrite(scale_linear)
    assert Counter(list_op_types(rewritten)) == original_types + Counter({Scale: original_types[Linear]})
    for op in rewritten.ops:
        if isinstance(op, Linear):
            assert rewritten.has_one_use(op)
            assert rewritten.consumers[op][0].factor == 7.0
    assert Counter(list_op_types(graph)) == original_types


def test_rewrite_drops_unused_operations_and_keeps_metadata():
    ops = RandomOps()
    x = ops.embed_tokens()
    graph = ModelGraph({"y": GatherRows(x + ops.apply_linear(x))}, layer_names=["layer"], cache_windows=[8])
    rewritten = graph.rewrite(lambda op, new: new[op.x] if isinstance(op, Add) else None)
    assert list_op_types(rewritten) == [Embedding, GatherRows]
    assert rewritten.list_weights() == [x.table]
    assert (rewritten.layer_names, rewritten.cache_windows) == (["layer"], [8])


def build_attention_layers(windows, readers_per_cache=1):
    x = Input("x", 16)
    for window in windows:
        spec = AttentionSpec(1, 1, 16, 1.0, None, window)
        cache = WriteKVCache(x, x, spec)
        for _ in range(readers_per_cache):
            x = Attention(x, cache, spec)
    return make_graph(x)


def list_caches(graph):
    return [op.cache_spec for op in graph.ops if isinstance(op, WriteKVCache)]


@pytest.mark.parametrize(
    ("windows", "expected"),
    [
        ([], [None]),
        ([None] * 7, [None]),
        ([64] * 7, [64]),
        ([64, None] * 6, [64, None]),
        (([64] * 5 + [None]) * 8, [64] * 4 + [None]),  # groups of 10 layers, with 2 of padding
    ],
    ids=["no-cache", "full", "sliding", "alternating", "five-to-one"],
)
def test_assign_cache_groups_minimizes_group_count(windows, expected):
    assert list(assign_cache_groups(build_attention_layers(windows)).cache_windows) == expected


@given(st.lists(st.sampled_from([None, 8, 64]), min_size=1, max_size=60), st.integers(1, 2))
def test_assign_cache_groups_gives_each_group_one_window_and_little_padding(windows, readers_per_cache):
    graph = assign_cache_groups(build_attention_layers(windows, readers_per_cache))
    caches = list_caches(graph)
    assert [cache.sliding_window for cache in caches] == windows
    assert [graph.cache_windows[cache.group] for cache in caches] == windows
    group_sizes = Counter(cache.group for cache in caches)
    assert sorted(group_sizes) == list(range(len(graph.cache_windows)))
    assert max(group_sizes.values()) * len(group_sizes) <= 1.1 * len(windows) + 1e-9
