"""The parallelism and the cost of a recorded pass, and the encoding of its arguments."""

from contextlib import closing
from fractions import Fraction

import numpy as np
import pytest

from benchmarks.random_checkpoint import SHAPES, write_checkpoint
from lowbit.backends.cpu.backend import CpuBackend
from lowbit.backends.cpu.command_buffer import ONE_TASK, CommandBuffer, allocate_temporary
from lowbit.backends.cpu.isa import choose_isa
from lowbit.backends.cpu.kernels.replay import ARGUMENTS, DIVISOR
from lowbit.backends.cpu.kernels.rows import Rows, move_rows
from lowbit.backends.cpu.tensor import allocate_padded_rows, copy_with_padding
from lowbit.backends.cpu.thread_pool import ThreadPool
from lowbit.core.arrays import ceil_div
from lowbit.core.batch import BatchLimits
from lowbit.formats.source import Checkpoint
from lowbit.graph.backend import Precision
from lowbit.graph.model_graph import LOGITS, ModelGraph
from lowbit.graph.ops import Attention, GatherRows, SliceColumns, WriteKVCache
from lowbit.graph.specs import AttentionSpec
from tests.cpu.graphs import apply_linear, make_weight
from tests.support.steps import LoadedGraph, LoadedModel, embed_rows, make_batch

LIMITS = BatchLimits(num_tokens=8, num_sequences=1, num_logit_rows=1, context_length=4096, num_blocks=128)
WEIGHT_ONLY = Precision(False, weight_only=True)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """One layer of Llama 3 8B's shape."""
    directory = tmp_path_factory.mktemp("llama") / "awq"
    write_checkpoint(directory, SHAPES["llama-3-8b"] | {"num_hidden_layers": 1, "vocab_size": 4096}, "awq")
    return directory


@pytest.fixture
def count_claims(monkeypatch):
    """A function that returns, for each call of a kernel, the count of threads that could work in the last step."""
    calls = []
    add_kernel = CommandBuffer.add_kernel

    def add_and_save(commands, kernel, tasks, *arguments):
        calls.append((kernel.__name__, tasks))
        add_kernel(commands, kernel, tasks, *arguments)

    def count_claims(suffix):
        selected = [tasks for name, tasks in calls if name.endswith(suffix)]
        return [ceil_div(int(t.units.cell[0]), t.divisor) * t.multiplier // t.min_claim for t in selected]

    monkeypatch.setattr(CommandBuffer, "add_kernel", add_and_save)
    return count_claims


@pytest.mark.parametrize(("num_outputs", "expected"), [(1, 1), (576, 9), (1000, 16), (14336, 224)])
def test_decode_matmul_has_one_task_for_each_64_outputs(count_claims, num_outputs, expected):
    weight = make_weight(np.ones((num_outputs, 16)))
    apply_linear(lambda precision: CpuBackend(precision, threads=2), weight, np.ones((1, 16), np.float32))
    assert count_claims("linear") == [expected]


@pytest.mark.parametrize(("num_heads", "num_kv_heads"), [(32, 8), (9, 3), (4, 1)])
@pytest.mark.parametrize("num_threads", [2, 16, 64])
def test_decode_attention_tasks_scale_with_threads(count_claims, num_heads, num_kv_heads, num_threads):
    """One head and one chunk of 256 tokens is the smallest task, so a short context limits the count."""
    spec = AttentionSpec(num_heads, num_kv_heads, 16, 1.0, None)
    query = embed_rows(np.ones((1, spec.query_size), np.float32))
    key = SliceColumns(query, range(spec.kv_size))
    graph = ModelGraph({LOGITS: GatherRows(Attention(query, WriteKVCache(key, key, spec), spec))})
    with closing(CpuBackend(WEIGHT_ONLY, num_threads)) as backend:
        model = LoadedGraph(graph, backend, LIMITS)
        for position in (10, 300, 1000, 4000):
            assert np.isfinite(model(make_batch(([0], position, range(128))))).all()
            [num_tasks] = count_claims("attend")
            assert num_tasks >= min(num_threads, num_heads * ceil_div(position + 1, 256))


def test_roofline_counts_bytes_of_weights_and_cache(directory):
    layer_bytes = 4096 * (6144 + 4096 + 3 * 14336) * (1 / 2 + 3 / 128)  # a float16 scale and a zero point for 128
    head_bytes = 4096 * 4096 * (1 + 2 / 64)
    with closing(CpuBackend(WEIGHT_ONLY, threads=2)) as backend:
        LoadedModel(Checkpoint(directory), backend, LIMITS)
        assert backend.roofline.estimate_step_bytes(1, 1, 0) == layer_bytes + head_bytes
        cache_bytes = backend.roofline.estimate_step_bytes(1, 1, 1000) - layer_bytes - head_bytes
    assert cache_bytes == pytest.approx(1000 * 8 * 2 * (256 + 4), 1e-3)


def test_add_callback_writes_complete_header():
    commands = CommandBuffer(choose_isa())
    commands.add_callback(lambda: None, allocate_temporary(1, 16))
    [command] = commands.finish()
    expected = [ONE_TASK.divisor, ONE_TASK.multiplier, ONE_TASK.min_claim, ONE_TASK.max_claim]
    assert command[DIVISOR:ARGUMENTS].tolist() == expected


def scale_ones(scale):
    """Return a kernel's result for a row of ones, with `scale` as its float argument."""
    commands = CommandBuffer(choose_isa())
    indices = np.zeros(1, np.int32)
    ones = copy_with_padding(np.ones((1, 2)))
    out = allocate_padded_rows(1, 2)
    commands.add_kernel(move_rows, ONE_TASK, Rows.from_array(ones), indices, scale, Rows.from_array(out), indices)
    with closing(ThreadPool(1, commands.isa)) as pool:
        pool.run(commands.finish())
    return out[0].tolist()


@pytest.mark.parametrize("float_type", [float, np.float16, np.float32, np.float64])
def test_command_buffer_passes_numpy_floats_as_floats(float_type):
    assert scale_ones(float_type(2.5)) == [2.5, 2.5]


def test_command_buffer_refuses_numbers_that_it_would_truncate():
    with pytest.raises(TypeError):
        scale_ones(Fraction(5, 2))
