"""Which kernels whole models launch. Nothing runs: each launch is only recorded."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.random_checkpoint import SHAPES, write_checkpoint
from lowbit.backends.cuda.target import Target
from lowbit.core.batch import BatchLimits, RowSampling, SamplingMetadata
from lowbit.formats.source import Checkpoint
from lowbit.graph.backend import MemoryRequest, Precision
from lowbit.models import read_architecture
from tests.cuda.targets import HOPPER, ScriptedAllocator, kernel_backend
from tests.support.steps import make_batch

LIMITS = BatchLimits(num_tokens=1500, num_sequences=24, num_logit_rows=128, context_length=2048, num_blocks=1)
SIZES = {"hidden_size": 1024, "intermediate_size": 128, "vocab_size": 64, "num_attention_heads": 4}
SHAPE_SIZES = {
    "llama-3-8b": {"num_key_value_heads": 2},
    "deepseek-v2-lite": {"num_key_value_heads": 4, "moe_intermediate_size": 128, "n_routed_experts": 12},
}


def get_specialization(argument):
    """Return what Triton compiles a kernel for."""
    if isinstance(argument, torch.Tensor):
        return argument.dtype, argument.data_ptr() % 16 == 0
    return (argument == 1, argument % 16 == 0) if isinstance(argument, int) else type(argument)


@pytest.fixture
def launches(monkeypatch):
    """A list of (kernel name, variant) for each launch."""
    recorded = []

    def record_launch(target, kernel, grid, *arguments, **keywords):
        unspecialized = getattr(kernel, "do_not_specialize", None) or getattr(kernel, "kwargs", {}).get(
            "do_not_specialize"
        )
        named = zip(kernel.arg_names, arguments, strict=False)
        variant = [get_specialization(value) for name, value in named if name not in (unspecialized or ())]
        if all(grid):
            recorded.append((kernel.__name__, str((variant, keywords))))

    monkeypatch.setattr(Target, "launch", record_launch)
    return recorded


def load_runner(directory, shape, format_name, num_layers):
    write_checkpoint(
        directory, SHAPES[shape] | SIZES | SHAPE_SIZES[shape] | {"num_hidden_layers": num_layers}, format_name
    )
    checkpoint = Checkpoint(directory)
    backend = kernel_backend(Precision(reference=False), replace(HOPPER, processors=132), ScriptedAllocator(1 << 40))
    return backend.load_graph(read_architecture(checkpoint.config).build_graph(checkpoint))


def test_quantized_llama_layer_decodes_in_nine_launches(tmp_path, launches):
    counts = []
    for num_layers in 2, 3:
        runner = load_runner(tmp_path / str(num_layers), "llama-3-8b", "awq", num_layers)
        runner.allocate_cache(LIMITS)
        launches.clear()
        runner.submit_forward(make_batch(([5], 0, [0])))
        counts.append(Counter(name for name, _ in launches))
    assert counts[1] - counts[0] == {
        "add_and_norm": 2,
        "matmul": 4,
        "rotate_and_cache": 1,
        "attend": 1,
        "merge_splits": 1,
    }


@pytest.mark.parametrize(
    ("shape", "format_name"), [("llama-3-8b", "awq"), ("llama-3-8b", "w8a8"), ("deepseek-v2-lite", "w4a16")]
)
def test_startup_launches_every_variant_that_serving_needs(tmp_path, launches, shape, format_name, monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "linear", lambda x, weight, bias: x.new_empty(len(x), len(weight)))
    monkeypatch.setattr(torch, "bmm", lambda *_, out: out)
    runner = load_runner(tmp_path / "model", shape, format_name, num_layers=2)
    runner.measure_cache_budget(MemoryRequest(LIMITS, 1.0, 0, lambda: None))
    compiled, rng = set(launches), np.random.default_rng(0)
    for _ in range(150):
        row_counts = [1] * rng.integers(23) + [int(1400 ** rng.random())]
        chunks = [([1] * count, rng.choice([0, 600]), [0] * 64) for count in row_counts]
        num_logit_rows = min(int(129 ** rng.random()) - rng.integers(2), sum(row_counts))
        runner.submit_forward(make_batch(*chunks, logits_indices=range(num_logit_rows)))
        runner.submit_sampling(SamplingMetadata([RowSampling(rng.choice([0.0, 0.7]))] * num_logit_rows, (), 48))
    assert set(launches) - compiled == set()
