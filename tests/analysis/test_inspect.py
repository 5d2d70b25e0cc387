import json
from contextlib import closing
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from lowbit import LLM, LowbitError, cli
from lowbit.analysis import inspect as inspect_module
from lowbit.analysis.inspect import inspect
from lowbit.api import sizing
from lowbit.backends import create_backend
from lowbit.core.batch import BLOCK_TOKENS
from lowbit.formats.safetensors.store import TensorStore
from lowbit.formats.source import Checkpoint
from lowbit.graph.backend import Precision
from lowbit.models import read_architecture
from lowbit.parallel.config import ParallelConfig
from tests.support.tiny import edit_config, edit_tensors, write_tiny

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize(
    "directory", sorted(path for path in FIXTURES.iterdir() if path.is_dir()), ids=lambda p: p.name
)
def test_inspect_accepts_fixture_without_reading_weights(directory, monkeypatch):
    read_slice = TensorStore.read_slice

    def read_only_biases(store, name, *arguments):  # an unused bias is accepted if it is zero
        assert directory.name == "llama_gptq_w4g64_actorder"
        assert name.endswith(".bias")
        return read_slice(store, name, *arguments)

    monkeypatch.setattr(TensorStore, "read_slice", read_only_biases)
    report = inspect(directory)
    assert (report.problems, report.fits, report.vision) == ([], True, "vl" in directory.name)


@pytest.mark.parametrize("fixture", ["llama_awq_w4g128", "llama_ct_w8a8_static", "qwen3_ct_fp8_block"])
def test_inspect_matches_backend_kernels_and_cache(fixture):
    report, checkpoint = inspect(FIXTURES / fixture), Checkpoint(FIXTURES / fixture)
    with closing(create_backend("cpu", None, Precision(False, checkpoint.weight_only), 1)) as backend:
        runner = backend.load_graph(read_architecture(checkpoint.config).build_graph(checkpoint))
        line = backend.describe()
        per_token = runner.block_bytes / BLOCK_TOKENS
    assert all(kind.kernel.partition(", ")[2] in line for kind in report.layers)
    assert report.instruction_set in line
    assert 0 <= per_token - report.memory.cache_per_token < 200  # a block has a little padding


@pytest.mark.parametrize("family", ["qwen2", "granitemoe"])
def test_inspect_counts_parameters(tmp_path, family):
    tensors = load_file(write_tiny(tmp_path, family) / "model.safetensors")
    report = inspect(tmp_path)
    assert report.parameters == sum(tensor.numel() for tensor in tensors.values())
    assert report.memory.weights == 4 * report.parameters


def test_inspect_lists_every_invalid_tensor_with_loader_message(tmp_path, capsys, monkeypatch):
    def corrupt_tensors(tensors):
        del tensors["model.layers.0.mlp.up_proj.weight"]
        return tensors | {"model.layers.1.input_layernorm.weight": torch.ones(3), "stray": torch.ones(1)}

    monkeypatch.setattr(cli, "set_up_streams", lambda: None)
    edit_tensors(write_tiny(tmp_path), corrupt_tensors)
    capsys.readouterr()
    assert cli.main(["inspect", str(tmp_path), "--json"]) == 1
    missing, misshapen, stray = json.loads(capsys.readouterr().out)["problems"]
    with pytest.raises(LowbitError) as refusal:
        LLM(tmp_path, threads=1)
    assert missing == str(refusal.value)
    assert "has the shape [3]" in misshapen
    assert "'stray' is left over" in stray
    assert cli.main(["inspect", str(tmp_path)]) == 1
    assert stray in capsys.readouterr().out


def test_inspect_reports_wrong_expert_count(tmp_path):
    edit_config(write_tiny(tmp_path, "mixtral"), num_local_experts=7)
    [problem] = inspect(tmp_path).problems
    assert "experts.6 is missing" in problem


def test_inspect_fits_if_half_of_remaining_memory_caches_context(monkeypatch):
    directory = FIXTURES / "llama_awq_w4g128"
    memory = inspect(directory).memory
    monkeypatch.setattr(sizing, "estimate_loading_bytes", lambda *_: 0)
    available = memory.weights + sizing.RUNTIME_BYTES + 2 * 96 * memory.cache_per_token
    monkeypatch.setattr(inspect_module, "get_available_memory", lambda: available)
    assert [inspect(directory, max_model_len=length).fits for length in (96, 97)] == [True, False]


def test_inspect_fits_only_if_loader_accepts_model(monkeypatch):
    directory = FIXTURES / "llama_awq_w4g128"
    available = inspect(directory).memory.to_load
    for module in (inspect_module, sizing):
        monkeypatch.setattr(module, "get_available_memory", lambda: available)
    assert inspect(directory, max_model_len=32).fits
    LLM(directory, max_model_len=32, device="cpu", backend="torch").close()
    available -= 1
    assert not inspect(directory, max_model_len=32).fits
    with pytest.raises(LowbitError, match=r"The model .* needs .* of memory"):
        LLM(directory, max_model_len=32, device="cpu", backend="torch")


def test_inspect_bounds_cache_of_sliding_window_layers(tmp_path):
    write_tiny(tmp_path, "gemma3_text", max_position_embeddings=65536)
    short, long = (inspect(tmp_path, max_model_len=length).memory for length in (16384, 32768))
    full_layer_bytes = short.cache_per_token // 2  # one of the two layers has a window
    assert long.cache - short.cache == 16384 * full_layer_bytes
    assert 16384 * full_layer_bytes < short.cache < 1.2 * 16384 * full_layer_bytes
    [rank, _] = inspect(tmp_path, max_model_len=16384, parallel_config=ParallelConfig(2)).ranks
    assert rank.cache == short.cache // 2


def test_inspect_counts_recurrent_state(tmp_path):
    config = json.loads((write_tiny(tmp_path, "lfm2", conv_L_cache=3) / "config.json").read_text())
    memory = inspect(tmp_path, max_model_len=64).memory
    kv_size = config["hidden_size"] // config["num_attention_heads"] * config["num_key_value_heads"]
    assert memory.cache_per_token == 2 * kv_size * 2  # of the only attention layer
    assert memory.cache == 64 * memory.cache_per_token + (3 - 1) * config["hidden_size"] * 4
