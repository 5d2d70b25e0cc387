"""What the eager back end holds in memory."""

from dataclasses import replace
from weakref import WeakSet

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from lowbit.backends.torch.backend import TorchBackend
from lowbit.backends.torch.memory_plan import MARGIN
from lowbit.core.errors import LowbitError
from lowbit.core.quantization import round_to_nearest
from lowbit.core.weight import Weight, WeightRef, WeightRole
from lowbit.graph.backend import MemoryRequest, Precision
from lowbit.graph.model_graph import ModelGraph
from lowbit.graph.ops import Embedding, Input, Linear
from tests.graph.graphs import RandomOps, compute_outputs, make_graph
from tests.support.steps import LIMITS, apply_ops, make_prompt_batch, make_torch_backend, relative_error, running
from tests.support.tiny import tiny_prompt, transformers_logits, write_tiny


class TensorTracker(TorchFunctionMode):
    """Records the largest float32 tensor that is created, and the most that exist at once."""

    def __init__(self):
        super().__init__()
        self.max_numel = 0
        self.max_live_count = 0
        self._live_storages = WeakSet()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.dtype == torch.float32 and result.numel():
            self.max_numel = max(self.max_numel, result.numel())
            self._live_storages.add(result.untyped_storage())
            self.max_live_count = max(self.max_live_count, len(self._live_storages))
        return result


@pytest.mark.parametrize("window", [None, 700])
def test_attention_tiles_long_prompt(tmp_path, window):
    prompt = tiny_prompt(2100)
    write_tiny(tmp_path, "mistral", sliding_window=window, num_hidden_layers=1)
    limits = replace(LIMITS, num_tokens=2100, num_logit_rows=2100, context_length=2100, num_blocks=70)
    with running(tmp_path, make_torch_backend, limits=limits) as model, TensorTracker() as tracker:
        logits = model(make_prompt_batch(prompt))
    assert 2100 * 131 < tracker.max_numel < 2100**2  # the scores of a single head
    assert relative_error(logits, transformers_logits(tmp_path, prompt)) < 1e-4


def test_linear_dequantizes_large_weight_in_slices():
    values = np.random.default_rng(0).normal(size=(5001, 1000)).astype(np.float32)
    weight = round_to_nearest(Weight.from_floats("layer", values), 4, 128)
    with TensorTracker() as tracker:
        output = apply_ops(make_torch_backend, lambda x: Linear(x, WeightRef.from_weight(weight)), values[:3])
    assert output.size < tracker.max_numel < values.size / 4
    assert relative_error(output, values[:3] @ weight.dequantize().T) < 1e-5


def test_program_frees_values_after_last_use():
    x = RandomOps().embed_tokens()
    for _ in range(50):
        x = x + x * -0.5
    with TensorTracker() as tracker:
        compute_outputs(make_torch_backend, make_graph(x))
    assert tracker.max_live_count == 4  # the table, and an addition's inputs and result


@pytest.mark.parametrize(("head_name", "expected_count"), [("embedding", 1), ("head", 2)])
def test_tied_head_shares_embedding_table(head_name, expected_count):
    values = RandomOps().make_array(5, 8)
    table = WeightRef.from_weight(Weight.from_floats("embedding", values), WeightRole.EMBEDDING)
    head = WeightRef.from_weight(Weight.from_floats(head_name, values), WeightRole.HEAD)
    with TensorTracker() as tracker:
        make_torch_backend(Precision(reference=True)).load_graph(make_graph(Linear(Embedding(table), head)))
    assert tracker.max_live_count == expected_count


@pytest.mark.parametrize(("family", "values_per_token"), [("llama", 2 * 2 * 16), ("deepseek_v2", 32 + 8)])
@pytest.mark.parametrize(("reference", "value_bytes"), [(True, 4), (False, 2)])
def test_runner_reports_block_bytes_and_refuses_huge_cache(tmp_path, family, values_per_token, reference, value_bytes):
    with running(write_tiny(tmp_path, family), make_torch_backend, reference=reference) as model:
        assert model.runner.block_bytes == 2 * 32 * values_per_token * value_bytes
        with pytest.raises(LowbitError, match="max_model_len"):
            model.runner.allocate_cache(replace(LIMITS, num_blocks=2**48))


class TrackingAllocator:
    """A device of 2 GiB whose peak is the largest tensor that `tracker` has seen since the last reset."""

    def __init__(self, tracker):
        self._tracker = tracker

    def mem_get_info(self):
        return 2 << 30, 2 << 30

    def memory_reserved(self):
        return 0

    def max_memory_reserved(self):
        return 4 * self._tracker.max_numel

    def reset_peak_memory_stats(self):
        self._tracker.max_numel = 0

    def empty_cache(self):
        pass


def test_measure_cache_budget_subtracts_largest_step_and_image():
    graph = ModelGraph({"hidden": Input("hidden", 100) * 2.0})
    request = MemoryRequest(replace(LIMITS, num_blocks=1), 0.5, 0, encode_largest=lambda: torch.ones(7))
    precision = Precision(reference=True)
    assert make_torch_backend(precision).load_graph(graph).measure_cache_budget(request) is None
    with TensorTracker() as tracker:
        runner = TorchBackend(precision, 1, allocator=TrackingAllocator(tracker)).load_graph(graph)
        budget = runner.measure_cache_budget(request)
    assert budget == (1 << 30) - MARGIN - 4 * (LIMITS.num_tokens * 100 + 7)
