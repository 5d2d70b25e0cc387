"""Complete models on the stand-in."""

import base64
import io
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from torch.overrides import TorchFunctionMode

from lowbit import LLM, LowbitError, SamplingParams
from lowbit.core.quantization import round_to_nearest
from lowbit.core.scheme import ActivationQuantization
from lowbit.core.weight import WeightRef, WeightRole
from lowbit.formats.source import Checkpoint
from lowbit.graph.backend import Precision
from lowbit.graph.model_graph import replace_inputs
from lowbit.graph.ops import Linear
from lowbit.models import read_architecture
from tests.ascend import stand_in
from tests.models import test_fixtures as text
from tests.models import test_vision_fixtures as vision
from tests.server.process import serving
from tests.support.chat_model import write_vision_model
from tests.support.steps import LoadedGraph, make_ascend_backend, make_batch, make_prompt_batch, relative_error, running
from tests.support.tiny import write_tiny

WEIGHT_ONLY, INT8, GROUPED = "npu_weight_quant_batchmatmul", "npu_quant_matmul", "npu_grouped_matmul"
PAGED = "npu_fused_infer_attention_score"
OPERATORS = {
    "llama_ct_w8a8_static": {INT8, PAGED},
    "llama_ct_fp8_dynamic": {PAGED},
    "qwen3_ct_fp8_block": {PAGED},
    "deepseek_v2_ct_w4a16": {WEIGHT_ONLY, GROUPED},
    "deepseek_v2_lite_modelslim_w8a8": {INT8, GROUPED},
}


class DeviceChecker(TorchFunctionMode):
    """Refuses types that the device lacks, and counts the values that the host waits for."""

    num_reads = 0

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        self.num_reads += function.__name__ in ("cpu", "tolist", "item", "nonzero", "bincount", "__bool__", "__int__")
        result = function(*arguments, **keywords or {})
        assert not isinstance(result, torch.Tensor) or result.dtype not in (torch.float8_e4m3fn, torch.float64)
        return result


class LaunchCounter(TorchFunctionMode):
    """Counts PyTorch's calls that write a tensor. Views and uninitialized allocations launch nothing."""

    num_launches = 0

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        name = function.__name__
        is_mutation = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        storages = {x.untyped_storage() for x in arguments if isinstance(x, torch.Tensor)}
        is_new = isinstance(result, torch.Tensor) and result.untyped_storage() not in storages
        self.num_launches += is_mutation or (is_new and "empty" not in name)
        return result


def quantize_graph(graph, bits, group_size, input_quantization):
    def quantize_linear(op, new):
        if not isinstance(op, Linear) or op.weight.role != WeightRole.LINEAR:
            return None
        weight = round_to_nearest(op.weight.load_weight(), bits, group_size or op.weight.columns)
        scheme = replace(weight.scheme, group_size=group_size, activations=input_quantization)
        return replace_inputs(op, new, weight=WeightRef.from_weight(replace(weight, scheme=scheme, zeros=None)))

    return graph.rewrite(quantize_linear)


@pytest.mark.parametrize(("family", "extra_launches"), [("llama", 0), ("qwen2", 1), ("qwen3", 2)])
@pytest.mark.parametrize(
    ("scheme", "llama_launches"),
    [
        (None, 13),
        ((4, 32, None), 13),
        ((8, None, ActivationQuantization("int")), 17),
        ((8, None, ActivationQuantization("int", static=True)), 17),
    ],
    ids=["bfloat16", "w4a16", "w8a8-dynamic", "w8a8-static"],
)
def test_decode_launch_count_per_layer(tmp_path, calls, family, extra_launches, scheme, llama_launches):
    def count_launches(num_layers):
        directory = write_tiny(tmp_path / str(num_layers), family, dtype=torch.bfloat16, num_hidden_layers=num_layers)
        checkpoint = Checkpoint(directory)
        graph = read_architecture(checkpoint.config).build_graph(checkpoint)
        backend = make_ascend_backend(Precision(reference=False))
        model = LoadedGraph(quantize_graph(graph, *scheme) if scheme else graph, backend)
        assert "eager" not in backend.describe()
        calls.clear()
        with LaunchCounter() as counter:
            model(make_batch(([1], 40, [1, 2]), ([2], 3, [3]), ([3], 70, [4, 5, 6])))
        return counter.num_launches + calls.total()

    assert count_launches(3) - count_launches(2) == llama_launches + extra_launches


@pytest.mark.parametrize("name", text.FAST_BOUNDS)
def test_text_fixture_matches_stored_logits(name, calls):
    text.test_reference_matches_weight_only_logits(make_ascend_backend, name)
    assert not calls
    expected = text.load_expected(name)
    tokens, blocks = expected["input_ids"][0], range(8, 0, -1)
    with DeviceChecker() as checker, running(text.FIXTURES / name, make_ascend_backend, reference=False) as model:
        checker.num_reads = 0
        logits = model(make_prompt_batch(tokens))
        assert checker.num_reads == 1  # the logits
        assert model(make_prompt_batch(tokens[:3], logits_indices=[])).shape == (0, logits.shape[1])
        model(make_batch((tokens[:-5], 0, blocks)))
        decoded = [model(make_batch((tokens[i : i + 1], i, blocks))) for i in range(len(tokens) - 5, len(tokens))]
    for actual in logits, np.concatenate(decoded):
        errors = relative_error(actual, expected["logits"][0][-len(actual) :], axis=-1)
        assert np.median(errors) < text.FAST_BOUNDS[name]
    assert set(calls) >= OPERATORS.get(name, {WEIGHT_ONLY, PAGED})


@pytest.mark.parametrize("name", vision.FAST_BOUNDS)
def test_vision_fixture_matches_stored_logits(name, calls):
    vision.test_reference_matches_stored_results(make_ascend_backend, name)
    with DeviceChecker():
        vision.test_fast_path_is_within_bound(make_ascend_backend, name)
    assert calls["heads of 128"] == calls["npu_fusion_attention"] > 0


def test_cache_budget_excludes_largest_image(tmp_path, monkeypatch, calls):
    load = partial(LLM, write_vision_model(tmp_path), device="npu", max_model_len=64, max_num_seqs=2, threads=1)
    load().close()
    calls.clear()
    monkeypatch.setattr(stand_in.npu, "max_memory_reserved", lambda: 2 << 30 if calls["npu_fusion_attention"] else 0)
    with pytest.raises(LowbitError, match="raise gpu_memory_utilization"):
        load()


def test_server_completes_chat_with_four_images(tmp_path):
    directory = write_vision_model(tmp_path / "Qwen2.5-VL-7B-Instruct-w8a8")
    (directory / "model.safetensors").unlink()
    shutil.copytree(vision.FIXTURES / vision.MODELSLIM, directory, dirs_exist_ok=True, copy_function=shutil.copyfile)
    (directory / "expected.safetensors").unlink()
    (directory / "preprocessor_config.json").write_text('{"patch_size": 4, "min_pixels": 64, "max_pixels": 4096}')

    def make_messages(seeds):
        content = []
        for seed in seeds:
            pixels = np.random.default_rng(seed).integers(0, 256, (32, 48, 3), np.uint8)
            Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
            url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
            content.append({"type": "image_url", "image_url": {"url": url}})
        return [{"role": "user", "content": [*content, {"type": "text", "text": "What?"}]}]

    flags = ["--quantization", "ascend", "--limit-mm-per-prompt", '{"image": 4}']
    flags += ["--max-model-len", "256", "--max-num-seqs", "2", "--threads", "1"]
    prelude = f"import sys; sys.path.append({str(text.FIXTURES.parents[1])!r})\n"
    prelude += "from tests.ascend import stand_in; stand_in.install()\n"
    prelude += (
        "from lowbit.backends import ascend, cuda; ascend.has_driver = lambda: True; cuda.has_driver = lambda: False"
    )
    greedy = {"temperature": 0, "max_tokens": 4}
    with serving(directory, *flags, prelude=prelude) as server, server.client() as client:
        response = client.chat.completions.create(
            model=str(directory), messages=make_messages(range(4)), logprobs=True, **greedy
        )
        assert "Chose device npu: found the Ascend stand-in" in server.log.read_text()
        assert "Ascend stand-in, torch_npu operators" in server.log.read_text()
    with LLM(directory, backend="torch", device="cpu", max_model_len=256, threads=1) as llm:
        [expected] = llm.chat(make_messages(range(4)), SamplingParams(logprobs=0, **greedy))
    assert response.usage.prompt_tokens == len(expected.prompt_token_ids)
    assert expected.prompt_token_ids.count(253) == 4 * 24
    assert response.choices[0].message.content == expected.outputs[0].text
    total = sum(token.logprob for token in response.choices[0].logprobs.content)
    assert total == pytest.approx(expected.outputs[0].cumulative_logprob, abs=0.3)
