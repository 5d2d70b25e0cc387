"""Kernels stay inside their buffers, and a batch that would cause an access outside them is refused."""

import inspect
import json
import pkgutil
import sys
from dataclasses import replace
from functools import partial
from importlib import import_module

import numpy as np
import pytest
from safetensors.numpy import load_file

from lowbit.backends.cpu import kernels, roofline
from lowbit.backends.cpu.isa import list_supported_isas
from lowbit.core.batch import BatchLimits
from lowbit.graph.ops import Activate, Linear, Norm
from lowbit.graph.specs import Activation
from tests.cpu.graphs import make_tensor_ref, make_weight_ref
from tests.cpu.guard_pages import GuardedAllocator
from tests.support.steps import apply_ops, cpu_backend, make_batch, running
from tests.support.tiny import random_mm_item, tiny_prompt, write_tiny
from tests.support.writers import WRITERS, write_checkpoint

LIMITS = BatchLimits(num_tokens=71, num_sequences=2, num_logit_rows=71, context_length=320, num_blocks=11)
FULL_BATCH = make_batch((tiny_prompt(64), 0, [0, 3]), (tiny_prompt(7), 0, [1]))
# One sequence runs to the end of the context and of the cache, where threads split a token's attention.
LONG_BATCHES = [make_batch((tiny_prompt(min(71, 319 - start)), start, range(1, 11))) for start in range(0, 319, 71)]
LONG_BATCHES.append(make_batch((tiny_prompt(1), 319, range(1, 11))))

UNALIGNED = {"hidden_size": 56, "moe_intermediate_size": 27, "vocab_size": 211}
UNALIGNED_TOWER = {"hidden_size": 60, "intermediate_size": 37, "patch_size": 3}
# The family, its settings, the format, and changes to the precision.
CASES = [
    ("qwen3_moe", UNALIGNED, "ct-w8a16", {}),
    ("qwen3_moe", UNALIGNED, "ct-fp8", {"reference": True}),
    ("deepseek_v3", UNALIGNED, "ct-fp8", {}),
    ("deepseek_v3", UNALIGNED, "ct-w8a16", {"reference": True}),
    ("qwen3_moe", UNALIGNED, "bf16", {"bfloat16": True}),
    ("gemma3_text", UNALIGNED, "ct-w8a16", {}),
    ("olmo2", UNALIGNED, "f32", {}),
    ("lfm2", UNALIGNED, "f32", {}),
    ("smollm3", UNALIGNED, "f32", {}),
    ("mixtral", {}, "gptq-act-order", {}),
    ("mistral", UNALIGNED | {"num_key_value_heads": 1}, "ct-w8a8-static-asymmetric", {"int8_cache": True}),
    ("qwen2_5_vl", {"vision_config": UNALIGNED_TOWER | {"num_heads": 3}}, "f32", {}),
    ("idefics3", {"vision_config": UNALIGNED_TOWER | {"num_attention_heads": 3, "image_size": 18}}, "ct-w8a16", {}),
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    def write_model(family, settings, writer):
        float_directory = write_tiny(tmp_path_factory.mktemp("floats"), family, **settings)
        config = json.loads((float_directory / "config.json").read_text())
        directory = tmp_path_factory.mktemp("model")
        write_checkpoint(directory, config, load_file(float_directory / "model.safetensors"), WRITERS[writer])
        return directory

    return [(write_model(*case), changes) for *case, changes in CASES]


def compute_model_outputs(directory, precision_changes, make_backend):
    def make_changed_backend(precision):
        return make_backend(replace(precision, **precision_changes))

    with running(directory, make_changed_backend, reference=False, limits=LIMITS) as model:
        model.backend.roofline.measure()
        encoded = [model.encode_items([random_mm_item(model.vision, (1, 6, 6))])] if model.vision else []
        return [*map(model, [FULL_BATCH, *LONG_BATCHES]), *encoded]


def compute_graph_outputs(make_backend):
    """Run the kernels that none of `CASES` uses."""

    def build(x):
        normalized = Norm(x, "rms", make_tensor_ref(np.ones(19)), 1.0)
        return Linear(Activate(normalized, Activation.GELU) + x, make_weight_ref(np.ones((5, 19))))

    return [apply_ops(make_backend, build, np.ones((256, 19), np.float32))]


def list_kernel_names():
    modules = [import_module(f"{kernels.__name__}.{found.name}") for found in pkgutil.iter_modules(kernels.__path__)]
    functions = [value.function for module in modules for value in vars(module).values() if hasattr(value, "function")]
    return {f.__name__ for f in functions if next(iter(inspect.signature(f).parameters)) in ("first", "_")}


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("isa", list_supported_isas(), ids=lambda isa: isa.name)
def test_every_kernel_stays_inside_its_buffers(models, monkeypatch, isa):
    monkeypatch.setattr(roofline, "_READ_BYTES", 1 << 18)
    monkeypatch.setattr(roofline, "_MULTIPLY_TASKS", 2)
    make_backend = cpu_backend(isa)
    kernel_names = set()
    for compute_outputs in [compute_graph_outputs, *(partial(compute_model_outputs, *model) for model in models)]:
        expected_outputs = compute_outputs(make_backend)
        for allocator in (GuardedAllocator("start"), GuardedAllocator("end")):
            with pytest.MonkeyPatch.context() as patch:
                allocator.install(patch)
                actual_outputs = compute_outputs(make_backend)
            for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
                assert np.isfinite(actual).all()
                np.testing.assert_array_equal(actual, expected)
            assert allocator.is_poison_intact
            kernel_names |= allocator.kernel_names
    assert kernel_names == list_kernel_names() - (set() if isa.prefers_winograd else {"winograd_linear"})


@pytest.mark.parametrize(
    ("field", "index", "value"),
    [
        ("input_ids", 3, 10**6),
        ("input_ids", 3, -1),
        ("positions", 63, 64),
        ("positions", 0, -1),
        ("positions", 9, 5),
        ("block_tables", (0, 0, 1), 11),
        ("block_tables", (0, 1, 0), -1),
        ("sequence_slots", 1, 2),
        ("sequence_slots", 0, -1),
        ("logits_indices", 0, 71),
        ("query_start_loc", 1, 71),
        ("query_start_loc", 2, 70),
    ],
)
def test_runner_refuses_batch_with_index_out_of_range(tmp_path, field, index, value):
    write_tiny(tmp_path)
    array = getattr(FULL_BATCH, field).copy()
    array[index] = value
    with running(tmp_path, cpu_backend(list_supported_isas()[-1]), limits=LIMITS) as model:
        with pytest.raises(ValueError, match="out of range"):
            model(replace(FULL_BATCH, **{field: array}))
        assert np.isfinite(model(FULL_BATCH)).all()
