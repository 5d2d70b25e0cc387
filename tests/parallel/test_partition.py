"""The division of heads and of a layer's inputs among ranks."""

from dataclasses import replace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lowbit.core.quantization import round_to_nearest
from lowbit.core.scheme import ActivationQuantization
from lowbit.core.weight import Weight, WeightRef
from lowbit.graph.partition import partition_heads, partition_inputs


def make_random_weight(num_columns, bits=4, group_size=32):
    values = np.random.default_rng(num_columns).standard_normal((4, num_columns), np.float32)
    return round_to_nearest(Weight.from_floats("layer", values, np.arange(4, dtype=np.float32)), bits, group_size, 1)


@given(st.integers(1, 8), st.integers(1, 8), st.data())
def test_partition_heads_assigns_each_query_head_once_with_its_kv_head(num_kv_heads, group_size, data):
    num_heads = num_kv_heads * group_size
    query_spans, kv_spans = partition_heads(num_heads, num_kv_heads, data.draw(st.integers(1, num_heads)))
    assert [head for span in query_spans for head in span] == list(range(num_heads))
    for query_heads, kv_heads in zip(query_spans, kv_spans, strict=True):
        expected = np.repeat(kv_heads, len(query_heads) // len(kv_heads)).tolist()
        assert [head // group_size for head in query_heads] == expected != []


@given(st.integers(4, 9), st.sampled_from([4, 8]), st.integers(2, 4))
def test_partition_inputs_covers_weight_with_one_bias(num_groups, bits, num_ranks):
    weight = make_random_weight(32 * num_groups, bits)
    reference = WeightRef.from_weight(weight)
    shards = [reference.slice_weight(columns=span).load_weight() for span in partition_inputs(reference, num_ranks)]
    assert np.array_equal(np.hstack([shard.dequantize() for shard in shards]), weight.dequantize())
    assert [shard.bias is not None for shard in shards] == [True] + [False] * (num_ranks - 1)


def test_partition_inputs_never_divides_quantization_group():
    weight = make_random_weight(29568, group_size=128)
    assert [len(span) // 128 for span in partition_inputs(WeightRef.from_weight(weight), 2)] == [116, 115]
    per_token = replace(weight, scheme=replace(weight.scheme, activations=ActivationQuantization("int")))
    act_order = replace(weight, group_index=np.arange(weight.columns, dtype=np.int32)[::-1] // 128)
    assert partition_inputs(WeightRef.from_weight(per_token), 2) is None
    assert partition_inputs(WeightRef.from_weight(act_order), 2) is None
