"""What only a GPU can show: bfloat16 and its inline assembly, real graphs, real memory, and waits."""

from functools import partial

import numpy as np
import pytest
import torch

from lowbit import LLM, SamplingParams
from lowbit.backends import create_backend
from lowbit.core.arrays import FLOAT8, pack_fields
from lowbit.core.batch import BatchLimits, RowSampling, SamplingMetadata
from lowbit.core.scheme import Scheme
from lowbit.core.weight import Weight, WeightRole
from lowbit.graph.backend import Precision
from lowbit.graph.model_graph import LOGITS, ModelGraph
from lowbit.graph.ops import Linear
from lowbit.graph.specs import AttentionSpec, LatentAttentionSpec, Routing
from tests.cuda import cases
from tests.cuda.cases import SCHEMES, make_rope, random_rows, random_weight, to_ref
from tests.cuda.fixtures import FIXTURES, TEXT_BOUNDS, VISION_BOUNDS, measure_text_error, measure_vision_error
from tests.models import test_fixtures
from tests.support.steps import LoadedGraph, embed_rows, make_batch, make_prompt_batch, relative_error, running

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")]

ROUNDING = 2**-7  # twice bfloat16's largest relative error
LIMITS = BatchLimits(num_tokens=4096, num_sequences=4, num_logit_rows=4096, context_length=4096, num_blocks=130)


def make_gpu_backend(precision, backend=None):
    return create_backend("cuda", backend, precision, threads=1)


def run_steps(build, x, batches, backend=None):
    graph = ModelGraph({LOGITS: build(embed_rows(x))})
    model = LoadedGraph(graph, make_gpu_backend(Precision(reference=False), backend), LIMITS)
    return np.concatenate([model(batch) for batch in batches])


def compare_steps(build, size, batches, axis=None):
    x = torch.from_numpy(random_rows(4096, size)).bfloat16().float().numpy()
    return relative_error(run_steps(build, x, batches), run_steps(build, x, batches, "torch"), axis).max()


@pytest.mark.parametrize("name", SCHEMES)
def test_linear_matches_reference_at_every_tiling(name):
    weight = to_ref(random_weight(name, 1000, 4100))
    for row_count in 1, 40, 250, 1100:
        assert compare_steps(lambda x: Linear(x, weight), 4100, [make_prompt_batch(range(row_count))]) < ROUNDING


@pytest.mark.parametrize(("kind", "bits"), [("int", 4), ("int", 8), ("fp8", 8)])
def test_assembly_decodes_every_code_and_zero_point_exactly(kind, bits):
    fields = np.tile(np.arange(256, dtype=np.uint8) & 2**bits - 1, (256, 1))
    zeros = fields[:1].T if kind == "int" else None
    codes = pack_fields(fields, bits) if kind == "int" else np.where(fields & 127 == 127, 0, fields).view(FLOAT8)
    weight = Weight("all", Scheme(kind, bits), 256, codes, np.ones((256, 1), np.float32), zeros)
    head, identity = to_ref(weight, WeightRole.HEAD), np.eye(256, dtype=np.float32)
    actual = run_steps(lambda x: Linear(x, head), identity, [make_prompt_batch(range(256))])
    assert np.array_equal(actual, weight.dequantize().T)


def make_long_batches():
    """Return a long prompt, a short chunk and a decode after it, and a decode alone. The last two split the context."""
    long, short = range(127, 0, -1), [128]
    return [
        make_batch((range(3900), 0, long), (range(20), 0, short)),
        make_batch((range(3900, 3950), 3900, long), ([20], 20, short)),
        make_batch(([3950], 3950, long)),
    ]


@pytest.mark.parametrize(("head_dim", "window"), [(64, None), (128, None), (128, 700), (256, 512)])
def test_attention_matches_reference_on_long_context(head_dim, window):
    spec = AttentionSpec(6, 2, head_dim, head_dim**-0.5, make_rope(head_dim), window)
    assert compare_steps(partial(cases.apply_attention, spec), 10 * head_dim, make_long_batches(), -1) < 2 * ROUNDING


def test_latent_attention_matches_reference_on_long_context():
    spec = LatentAttentionSpec(16, 512, 128, 64, 128, 0.07, make_rope(64, interleaved=True))
    build = partial(cases.apply_latent_attention, spec, "float")
    assert compare_steps(build, 16 * 192 + 576, make_long_batches(), -1) < 2 * ROUNDING


def test_experts_match_reference_at_every_tiling():
    build = partial(cases.apply_experts, [cases.make_random_mlp("w4-g128", i, 256, 384) for i in range(8)], Routing(8))
    for row_count in 1, 20, 300:
        assert compare_steps(build, 256, [make_prompt_batch(range(row_count))]) < 2 * ROUNDING


@pytest.mark.parametrize("name", TEXT_BOUNDS)
def test_text_fixture_is_within_bound(name):
    assert measure_text_error(name, make_gpu_backend) < TEXT_BOUNDS[name]
    test_fixtures.test_reference_matches_weight_only_logits(make_gpu_backend, name)


@pytest.mark.parametrize("name", VISION_BOUNDS)
def test_vision_fixture_is_within_bound(name):
    assert measure_vision_error(name, make_gpu_backend) < VISION_BOUNDS[name]


@pytest.mark.parametrize("name", ["llama_awq_w4g128", "deepseek_v2_ct_w4a16"])
def test_graphs_change_no_token(name):
    prompts, token_ids = [{"prompt_token_ids": [3, 8, 5, token]} for token in range(4)], []
    for enforce_eager in (False, True):
        limits = {"max_num_seqs": 4, "max_num_batched_tokens": 16, "kv_cache_memory_bytes": 10**7}
        with LLM(FIXTURES / name, device="cuda", enforce_eager=enforce_eager, **limits) as llm:
            results = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=40, ignore_eos=True))
        token_ids.append([result.outputs[0].token_ids for result in results])
    assert token_ids[0] == token_ids[1]


def test_submit_does_not_wait_for_device():
    batch, metadata = make_batch(([3, 8], 0, [0])), SamplingMetadata([RowSampling(1.0, top_p=0.9)] * 2, [1])
    with running(FIXTURES / "deepseek_v2_ct_w4a16", make_gpu_backend, reference=False) as model:
        for debug_mode in "default", "error":  # the first pass loads the kernels
            torch.cuda.set_sync_debug_mode(debug_mode)
            try:
                model.runner.submit_forward(batch)
                wait_for_output = model.runner.submit_sampling(metadata)
            finally:
                torch.cuda.set_sync_debug_mode("default")
            assert min(wait_for_output().token_ids) >= 0
