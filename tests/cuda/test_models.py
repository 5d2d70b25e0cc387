"""Whole models on the kernels: the fixtures, graphs against a stand-in, and `LLM`."""

from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.interpreter import InterpretedFunction

from lowbit import LLM, LowbitError, SamplingParams
from lowbit.backends.cuda.cuda_graphs import list_shapes, record_graphs
from lowbit.backends.cuda.target import Target
from lowbit.backends.cuda.tiling import Tiling
from lowbit.backends.torch.backend import TorchBackend
from lowbit.backends.torch.memory_plan import MARGIN
from lowbit.backends.torch.program import Program
from lowbit.core.batch import PENDING_TOKEN, BatchLimits, EncoderBatch, SamplingMetadata
from lowbit.core.weight import WeightRole
from lowbit.formats.source import Checkpoint
from lowbit.graph.backend import MemoryRequest, Precision
from lowbit.graph.model_graph import LOGITS, ModelGraph
from lowbit.graph.ops import GatherRows, Input, Linear
from lowbit.models import read_architecture
from tests.cuda.cases import random_rows, random_weight, to_ref
from tests.cuda.fixtures import FIXTURES, TEXT_BOUNDS, VISION_BOUNDS, measure_text_error, measure_vision_error
from tests.cuda.targets import DEVICE, HOPPER, ScriptedAllocator, kernel_backend
from tests.support.steps import LoadedGraph, embed_rows, make_batch, relative_error, run_to_completion
from tests.support.tiny import write_tiny

FAST = Precision(reference=False)
SMALL = BatchLimits(num_tokens=4, num_sequences=4, num_logit_rows=4, context_length=64, num_blocks=1)
WAITS = {"_local_scalar_dense", "nonzero", "bincount", "masked_select", "lift_fresh"}
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # rows of padding read memory that nothing wrote


@pytest.fixture(autouse=True)
def few_programs(monkeypatch):
    """The interpreter's time grows with the count of programs. test_kernels.py runs the real tiles and splits."""
    if DEVICE.type == "cpu":
        monkeypatch.setattr("lowbit.backends.cuda.matmul.choose_tiling", lambda *_, **__: Tiling(64, 512, 4, 1, 0))
        monkeypatch.setattr("lowbit.backends.cuda.attention_heads._HEAD_TILE", 512)
        monkeypatch.setattr("lowbit.backends.cuda.cuda_graphs._SIZES", ())
        monkeypatch.setattr("lowbit.backends.cuda.runner.list_shapes", lambda limits, _: list_shapes(limits, [2]))


@pytest.mark.parametrize("name", TEXT_BOUNDS)
def test_text_fixture_is_within_bound(name):
    assert measure_text_error(name, kernel_backend, num_tokens=8) < TEXT_BOUNDS[name]


@pytest.mark.parametrize("name", VISION_BOUNDS)
def test_vision_fixture_is_within_bound(name):
    assert measure_vision_error(name, kernel_backend) < VISION_BOUNDS[name]


class FakeGraph(TorchDispatchMode):
    """Like a CUDA graph: it repeats operations on the same memory, without the model's Python. It forbids waits."""

    def __init__(self, action):
        super().__init__()
        self._calls, run = [], InterpretedFunction.run

        def launch(kernel, *arguments, **keywords):
            self._calls.append((partial(run, kernel, *arguments, **keywords), None))

        with pytest.MonkeyPatch.context() as patch, self:
            patch.setattr(InterpretedFunction, "run", launch)
            action()

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        assert function.overloadpacket.__name__ not in WAITS
        call = partial(function, *arguments, **keywords or {})
        self._calls.append((call, result := call()))
        return result

    def __call__(self):
        for call, captured in self._calls:
            fresh = call()
            for old, new in zip(*(r if isinstance(r, list | tuple) else [r] for r in (captured, fresh)), strict=True):
                if old is not None and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def record(actions):
    return record_graphs(actions) if DEVICE.type == "cuda" else [FakeGraph(action) for action in actions]


def make_request(limits=SMALL, reduce_min=int):
    return MemoryRequest(limits, 1.0, 0, lambda: None, reduce_min)


@pytest.mark.parametrize("family", ["llama", "deepseek_v2", "lfm2"])
def test_graphs_captured_before_cache_match_eager_steps(tmp_path, family, monkeypatch):
    write_tiny(tmp_path, family, **({} if family == "lfm2" else {"num_hidden_layers": 1 + ("deepseek" in family)}))
    checkpoint = Checkpoint(tmp_path)
    graph = read_architecture(checkpoint.config).build_graph(checkpoint)
    eager = LoadedGraph(graph, kernel_backend(FAST))
    runner = kernel_backend(FAST, allocator=ScriptedAllocator(1 << 40), record=record).load_graph(graph)
    runner.measure_cache_budget(make_request())
    runner.allocate_cache(replace(SMALL, num_blocks=4))
    batches = [
        make_batch(([5, 6], 0, [0]), ([7], 0, [3]), logits_indices=[2]),
        make_batch(([1], 2, [0]), ([2], 1, [3]), ([3], 0, [1])),
        make_batch(([9], 3, [0])),  # correct only if the earlier rows of padding wrote nothing
    ]
    expected = [eager(batch) for batch in batches]
    monkeypatch.delattr(Program, "run_step")
    for batch, logits in zip(batches, expected, strict=True):
        runner.submit_forward(batch)
        assert relative_error(runner.get_output(LOGITS), logits) < 2e-3


def make_lookup_graph():
    """Return a graph whose argmax for token `t` is `(t + 1) % 8`."""
    return ModelGraph({LOGITS: GatherRows(embed_rows(np.roll(np.eye(8, dtype=np.float32), 1, axis=1)))})


def test_pending_token_is_previous_sample_of_same_slot():
    runner = LoadedGraph(make_lookup_graph(), kernel_backend(FAST)).runner
    runner.submit_forward(make_batch(([0, 1], 0, [0]), ([4], 0, [1]), sequence_slots=[2, 0]))
    wait_for_first = runner.submit_sampling(SamplingMetadata())
    pending = [PENDING_TOKEN]
    runner.submit_forward(make_batch((pending, 1, [1]), ([6], 0, [2]), (pending, 2, [0]), sequence_slots=[0, 1, 2]))
    assert wait_for_first().token_ids == [1, 2, 5]
    assert runner.submit_sampling(SamplingMetadata())().token_ids == [6, 7, 3]


@pytest.fixture
def scripted_gpu(monkeypatch):
    """Give `LLM(device="cuda")` the test's kernels and a scripted memory."""
    allocator = ScriptedAllocator(1 << 40)

    def open_gpu(backend, precision, threads, weight_bytes, *, graphs):
        if precision.reference:
            return TorchBackend(precision, threads, str(DEVICE), allocator)
        return kernel_backend(precision, allocator=allocator, record=record if graphs else None)

    monkeypatch.setattr("lowbit.backends.cuda.find_gpu", lambda: "test")
    monkeypatch.setattr("lowbit.backends.cuda.get_total_memory", lambda: allocator.total)
    monkeypatch.setattr("lowbit.backends.cuda.open_gpu", open_gpu)
    return allocator


@pytest.mark.parametrize("enforce_eager", [False, True])
def test_llm_generates_same_tokens_as_cpu(tmp_path, scripted_gpu, caplog, enforce_eager):
    caplog.set_level("INFO", "lowbit")
    write_tiny(tmp_path, num_hidden_layers=1)
    options = [{"temperature": 0}, {"seed": 1, "logprobs": 1, "prompt_logprobs": 0}, {"seed": 2, "logit_bias": {4: 3}}]
    params = [SamplingParams(max_tokens=3, ignore_eos=True, **each) for each in options]
    settings = {"max_model_len": 32, "max_num_seqs": 2, "max_num_batched_tokens": 4, "enforce_eager": enforce_eager}
    results = []
    for device_settings in {"device": "cuda"}, {"device": "cpu", "dtype": "float32", "backend": "torch"}:
        with LLM(tmp_path, **device_settings, **settings) as llm:
            results.append(llm.generate([{"prompt_token_ids": [3, 8, 5]}] * 3, params))
    assert (" 0 graphs" in caplog.text) == enforce_eager
    actual, expected = ([result.outputs[0].token_ids for result in each] for each in results)
    assert actual == expected
    actual, expected = (
        [entry.logprob for row in each[1].prompt_logprobs[1:] + each[1].outputs[0].logprobs for entry in row.values()]
        for each in results
    )
    assert actual == pytest.approx(expected, abs=0.02)


def test_cache_is_sized_from_device_memory(tmp_path, scripted_gpu, monkeypatch):
    write_tiny(tmp_path, num_hidden_layers=1)
    monkeypatch.setattr("lowbit.api.sizing.get_available_memory", lambda: 0)
    LLM(tmp_path, device="cuda", dtype="float32", max_num_seqs=2).close()
    scripted_gpu.total = MARGIN + 1000
    with pytest.raises(LowbitError, match="raise gpu_memory_utilization"):
        LLM(tmp_path, device="cuda", dtype="float32", max_num_seqs=2)


def test_out_of_memory_while_packing_is_refused(tmp_path, scripted_gpu, monkeypatch):
    write_tiny(tmp_path, num_hidden_layers=1)
    pack_codes = "lowbit.backends.cuda.packed_weights.PackedWeights._pack_codes"
    monkeypatch.setattr(pack_codes, lambda *_: scripted_gpu.allocate(1 << 41))
    with pytest.raises(LowbitError, match=r"'cuda' ran out of memory.*-q w4a16"):
        LLM(tmp_path, device="cuda")


@pytest.mark.parametrize(("reduce_min", "has_graphs"), [(int, True), (lambda fits: 0, False)])
def test_rank_keeps_graphs_only_if_all_ranks_do(reduce_min, has_graphs):
    backend = kernel_backend(FAST, allocator=ScriptedAllocator(1 << 40), record=record)
    runner = backend.load_graph(make_lookup_graph())
    runner.measure_cache_budget(make_request(reduce_min=reduce_min))
    assert bool(runner.graphs.count_graphs()) == has_graphs
    backend.close()
    assert runner.graphs.count_graphs() == 0


def test_steps_and_encoders_launch_on_backend_device(monkeypatch):
    current_devices, launch_devices = [], []

    @contextmanager
    def select_device(index):
        current_devices.append(index)
        yield
        current_devices.pop()

    monkeypatch.setattr(torch.cuda, "device", select_device)
    monkeypatch.setattr(Target, "launch", lambda *_, **__: launch_devices.append(current_devices.copy()))
    backend = kernel_backend(FAST, replace(HOPPER, device=torch.device("cpu", 1)))
    LoadedGraph(make_lookup_graph(), backend)(make_batch(([1], 0, [0])))
    encoder = ModelGraph({"y": Linear(Input("x", 8), to_ref(random_weight("w4-g128", 8, 8), WeightRole.VISION))})
    run_to_completion(backend.load_encoder(encoder)(EncoderBatch({"x": random_rows(1, 8)}, {})))
    assert launch_devices == [[1], [1]]


def test_largest_image_is_encoded_at_startup(scripted_gpu, monkeypatch):
    row_counts, load_encoder = [], TorchBackend.load_encoder

    def load_counting_encoder(*arguments):
        encode = load_encoder(*arguments)
        return lambda batch: row_counts.extend(map(len, batch.inputs.values())) or encode(batch)

    monkeypatch.setattr(TorchBackend, "load_encoder", load_counting_encoder)
    LLM(FIXTURES / "qwen2_5_vl_float", device="cuda", dtype="float32", max_model_len=50, max_num_seqs=2).close()
    assert max(row_counts) >= 50 * 4
