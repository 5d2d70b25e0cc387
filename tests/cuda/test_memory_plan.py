"""The plan against a scripted allocator."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lowbit.backends.torch.memory_plan import MARGIN, make_largest_batch, plan_cache
from lowbit.core.batch import BatchLimits
from lowbit.core.errors import LowbitError
from lowbit.graph.model_graph import ModelGraph
from tests.cuda.targets import ScriptedAllocator

GB = 1 << 30


class ScriptedGraphs:
    sizes = (1, 2, 4, 8, 16, 32, 64, 128)

    def __init__(self, allocator, each):
        self._allocator, self._each, self.count = allocator, each, 0

    def capture(self, sizes):
        self._allocator.free(self.count * self._each)
        self.count = 0
        for _ in sizes:
            self._allocator.allocate(self._each)
            self.count += 1


def plan(allocator, graphs, needed, peaks=(2 * GB, 3 * GB), utilization=1.0):
    return plan_cache(allocator, utilization, needed, [partial(allocator.borrow, peak) for peak in peaks], graphs)


def test_cache_gets_memory_left_by_step_encoder_and_graphs(caplog):
    allocator = ScriptedAllocator(80 * GB, allocated=20 * GB)
    allocator.borrow(30 * GB)  # working copies from loading
    assert plan(allocator, ScriptedGraphs(allocator, GB), GB, utilization=0.5) == (40 - 20 - 5 - 8) * GB - MARGIN
    assert not caplog.messages


def test_cache_excludes_memory_of_other_processes():
    assert plan(ScriptedAllocator(80 * GB, allocated=20 * GB, others=50 * GB), None, GB) == 5 * GB - MARGIN


@pytest.mark.parametrize(("each", "needed", "num_graphs"), [(1, 10, 4), (4, 1, 2), (30, 1, 0), (1, 70, 0)])
def test_graphs_are_dropped_with_warning(caplog, each, needed, num_graphs):
    allocator = ScriptedAllocator(80 * GB, allocated=60 * GB)
    graphs = ScriptedGraphs(allocator, each * GB)
    assert plan(allocator, graphs, needed * GB) == (15 - num_graphs * each) * GB - MARGIN
    assert graphs.count == num_graphs
    assert f"{num_graphs} of 8 graph sizes" in caplog.text


def test_graphs_are_dropped_only_on_out_of_memory_errors():
    class FailingGraphs(ScriptedGraphs):
        def capture(self, sizes):
            if len(sizes) > 2:
                raise RuntimeError(fault)
            super().capture(sizes)

    allocator, fault = ScriptedAllocator(80 * GB), "CUDA error: out of memory"
    assert plan(allocator, FailingGraphs(allocator, GB), GB) == (80 - 5 - 2) * GB - MARGIN
    fault = "CUDA error: an illegal memory access was encountered"
    with pytest.raises(RuntimeError, match="illegal"):
        plan(allocator, FailingGraphs(allocator, GB), GB)


def test_step_that_cannot_fit_is_refused():
    with pytest.raises(LowbitError, match="max_num_batched_tokens"):
        plan(ScriptedAllocator(80 * GB, allocated=79 * GB), None, GB)


@given(*[st.integers(0, 15 * GB)] * 6, st.floats(0.1, 1))
def test_planned_memory_always_fits(allocated, others, step, tower, each, needed, utilization):
    allocator = ScriptedAllocator(48 * GB, allocated, others)
    if cache := plan(allocator, ScriptedGraphs(allocator, each), needed, (step, tower), utilization):
        allocator.allocate(cache + step + tower)
        assert allocator.allocated <= utilization * allocator.total


@given(st.integers(1, 40), st.integers(1, 9), st.integers(1, 70))
def test_largest_batch_reaches_every_limit(tokens, sequences, context):
    sequences = min(sequences, tokens)
    tokens = min(tokens, sequences * context)
    batch = make_largest_batch(BatchLimits(tokens, sequences, sequences, context, num_blocks=1), ModelGraph({}))
    assert len(batch.input_ids) == len(batch.positions) == batch.query_start_loc[-1] == tokens
    assert (
        len(batch.sequence_slots)
        == len(batch.logits_indices)
        == np.count_nonzero(np.diff(batch.query_start_loc))
        == sequences
    )
    assert batch.positions.min() >= 0
    assert batch.positions.max() == context - 1
