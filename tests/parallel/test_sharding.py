"""Sharded and sliced graphs against the full graph. Threads act as the tensor ranks."""

import functools
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from lowbit.backends import create_backend
from lowbit.core.batch import InputRows
from lowbit.core.errors import LowbitError
from lowbit.core.weight import Weight, WeightRef
from lowbit.formats.source import Checkpoint
from lowbit.graph.backend import Precision
from lowbit.graph.model_graph import LOGITS, ModelGraph
from lowbit.graph.ops import AllGather, AllReduce, Attention, Experts, GatherRows, Linear, Scale, WriteKVCache
from lowbit.graph.sharding import shard_graph, slice_layers
from lowbit.graph.specs import AttentionSpec, Parallelism
from lowbit.models import read_architecture
from lowbit.parallel.communicator import HostCommunicator
from tests.support.steps import LIMITS, embed_rows, make_batch, relative_error, run_to_completion
from tests.support.tiny import FAMILIES, VISION_FAMILIES, random_mm_item, tiny_prompt, write_tiny

each_backend_name = pytest.mark.parametrize("backend_name", ["torch", "cpu"])


def open_model(directory):
    checkpoint = Checkpoint(directory)
    architecture = read_architecture(checkpoint.config)
    vision = architecture.vision
    graph = architecture.build_graph(checkpoint)
    return SimpleNamespace(graph=graph, vision=vision, encoder_graph=vision and vision.build_graph(checkpoint))


@pytest.fixture(scope="module")
def open_family(tmp_path_factory):
    return functools.cache(lambda family: open_model(write_tiny(tmp_path_factory.mktemp(family), family)))


def run_graph(backend, graph, communicator=None, inputs=None):
    """Return the outputs for a prompt of 20 tokens."""
    runner = backend.load_graph(graph, communicator)
    runner.allocate_cache(LIMITS)
    batch = make_batch((tiny_prompt(20), 0, [[group + 1] for group in range(len(graph.cache_windows))]))
    runner.submit_forward(replace(batch, inputs=inputs or {}))
    return {name: runner.get_output(name).copy() for name in graph.outputs}


def run_rank(model, backend_name, rank=0, num_ranks=1, communicator=None, **options):
    """Return the logits, and the vision encoder's output if there is one."""
    with closing(create_backend("cpu", backend_name, Precision(reference=True), threads=1)) as backend:
        outputs = [run_graph(backend, shard_graph(model.graph, rank, num_ranks, **options), communicator)[LOGITS]]
        if model.vision:
            encoder = backend.load_encoder(shard_graph(model.encoder_graph, rank, num_ranks), communicator)
            outputs.append(run_to_completion(model.vision.encode(encoder, random_mm_item(model.vision, (1, 4, 4)))))
        return outputs


def assert_ranks_match_one_process(model, backend_name, num_ranks, **options):
    barrier = threading.Barrier(num_ranks, timeout=120)
    shards = [None] * num_ranks
    errors = []

    def gather_rows(rank, x, num_columns):
        shards[rank] = np.pad(x, [(0, 0), (0, num_columns - x.shape[1])])
        barrier.wait()
        gathered = np.stack(shards)
        barrier.wait()
        return gathered

    def run_thread(rank):
        watchdog = SimpleNamespace(raise_if_stopped=lambda: None, report_error=errors.append)
        communicator = HostCommunicator(partial(gather_rows, rank), watchdog)
        return run_rank(model, backend_name, rank, num_ranks, communicator, **options)

    expected_outputs = run_rank(model, backend_name)
    with ThreadPoolExecutor(num_ranks) as pool:
        first, *others = pool.map(run_thread, range(num_ranks))
    assert not errors
    for index, expected in enumerate(expected_outputs):
        assert relative_error(first[index], expected) < 1e-4
        assert all(np.array_equal(other[index], first[index]) for other in others)


def count_collectives(graph, layer_index):
    counts = Counter(type(op) for op in graph.ops if op.layer_index == layer_index)
    return counts[AllReduce], counts[AllGather]


@each_backend_name
@pytest.mark.parametrize("family", [*FAMILIES, *VISION_FAMILIES])
def test_shard_graph_matches_one_process(open_family, family, backend_name):
    assert_ranks_match_one_process(open_family(family), backend_name, 2)


@each_backend_name
@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3"])
def test_shard_graph_matches_one_process_with_expert_parallel(open_family, family, backend_name):
    model = open_family(family)
    assert_ranks_match_one_process(model, backend_name, 3, expert_parallel=True)
    shard = shard_graph(model.graph, 0, 3, expert_parallel=True)
    assert {op.local_experts.start for op in shard.ops if isinstance(op, Experts)} == {0}


@pytest.mark.parametrize("num_ranks", [2, 4, 9])
def test_shard_graph_matches_one_process_with_uneven_heads(num_ranks, tmp_path):
    directory = write_tiny(tmp_path, num_attention_heads=9, num_key_value_heads=3, head_dim=16, hidden_size=144)
    assert_ranks_match_one_process(open_model(directory), "cpu", num_ranks)


@pytest.mark.parametrize("family", [*FAMILIES, *VISION_FAMILIES])
def test_shard_graph_reduces_twice_per_layer(open_family, family):
    model = open_family(family)
    num_gathers = 2 if family == "olmo2" else 0  # Its query norm and its key norm span all heads.
    for graph in filter(None, (model.graph, model.encoder_graph)):
        shards = [shard_graph(graph, rank, 2) for rank in range(2)]
        assert [type(op) for op in shards[0].ops] == [type(op) for op in shards[1].ops]
        for layer_index in range(len(graph.layer_names)):
            assert count_collectives(shards[0], layer_index) == (2, num_gathers)


def test_shard_graph_replicates_single_kv_head_without_gather(tmp_path):
    model = open_model(write_tiny(tmp_path, "gemma3_text", num_key_value_heads=1))
    assert count_collectives(shard_graph(model.graph, 1, 2), 0) == (2, 0)
    assert_ranks_match_one_process(model, "torch", 2)


@pytest.mark.parametrize("family", ["llama", "mixtral", "lfm2", "olmo2", "qwen2_5_vl"])
def test_shard_graph_assigns_each_parameter_to_one_rank(open_family, family):
    def count_parameters(*graphs):
        counts = Counter()
        for graph in graphs:
            for weight in graph.list_weights():
                if isinstance(weight, WeightRef) and weight.role not in ("router", "vision_embedding"):
                    counts[weight.name] += weight.rows * weight.columns
        return counts

    model = open_family(family)
    graph = model.encoder_graph or model.graph
    assert count_parameters(shard_graph(graph, 0, 2), shard_graph(graph, 1, 2)) == count_parameters(graph)


def make_linear(x, size, parallelism=Parallelism.COLUMN, **options):
    values = np.random.default_rng(size + x.size).standard_normal((size, x.size), np.float32) / x.size**0.5
    weight = WeightRef.from_weight(Weight.from_floats("linear", values, np.ones(size, np.float32)))
    return Linear(x, weight, parallelism, **options)


def make_shared_cache_graph():
    """Return two layers, of which the second has no keys or values and reads the first one's cache."""
    spec = AttentionSpec(num_heads=4, num_kv_heads=2, head_dim=16, scale=0.25, rope=None)
    x = embed_rows(np.random.default_rng(0).standard_normal((256, 64), np.float32))
    cache = WriteKVCache(make_linear(x, 32, layer_index=0), make_linear(Scale(x, 2.0), 32), spec)
    for layer_index in range(2):
        attention = Attention(make_linear(x, 64, layer_index=layer_index), cache, spec)
        x = x + make_linear(attention, 64, Parallelism.ROW)
    return ModelGraph({LOGITS: GatherRows(x)})


def test_shard_graph_keeps_shared_kv_cache():
    graph = make_shared_cache_graph()
    assert sum(isinstance(op, WriteKVCache) for op in shard_graph(graph, 0, 2).ops) == 1
    assert_ranks_match_one_process(SimpleNamespace(graph=graph, vision=None), "torch", 2)


def test_shard_graph_handles_deep_model():
    x = embed_rows(np.ones((4, 32), np.float32))
    for layer_index in range(1000):
        x = x + make_linear(make_linear(x, 32, layer_index=layer_index), 32, Parallelism.ROW)
    assert count_collectives(shard_graph(ModelGraph({LOGITS: x}), 0, 2), 999) == (1, 0)


def assert_slices_match_full_graph(graph, backend_name, layer_indices):
    """Run each layer as its own graph, on the previous one's outputs."""
    outputs = {}
    with closing(create_backend("cpu", backend_name, Precision(reference=True), threads=1)) as backend:
        expected = run_graph(backend, graph)
        for index in layer_indices:
            inputs = {name: InputRows(np.arange(len(rows), dtype=np.int32), rows) for name, rows in outputs.items()}
            outputs = run_graph(backend, slice_layers(graph, range(index, index + 1)), inputs=inputs)
    np.testing.assert_equal(outputs, expected)


@each_backend_name
@pytest.mark.parametrize("family", ["gemma3_text", "lfm2"])
def test_slice_layers_preserves_bits(open_family, family, backend_name):
    graph = open_family(family).graph
    assert_slices_match_full_graph(graph, backend_name, range(-1, len(graph.layer_names) + 1))


def test_slice_layers_forwards_value_that_skips_layer():
    embedding = embed_rows(np.random.default_rng(0).standard_normal((256, 32), np.float32))
    x = make_linear(make_linear(embedding, 48, layer_index=0), 32, layer_index=1)
    assert_slices_match_full_graph(ModelGraph({LOGITS: GatherRows(x + embedding)}), "torch", range(-1, 2))


def test_slice_layers_refuses_cut_through_shared_kv_cache():
    with pytest.raises(LowbitError, match="layer 1 reads the KV cache of layer 0"):
        slice_layers(make_shared_cache_graph(), range(1, 2))
