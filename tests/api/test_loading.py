import json
import logging
import shutil
import subprocess
import sys
from contextlib import ExitStack

import pytest

from lowbit import LLM, LowbitError, SamplingParams
from lowbit.api import loader, sizing
from lowbit.api.settings import Settings
from lowbit.formats.source import Checkpoint
from lowbit.parallel.launch import RankInfo
from tests.support.chat_model import WEIGHTS, write_chat_model, write_tokenizer
from tests.support.tiny import write_tiny

MB = 10**6


def load_llm(directory=WEIGHTS, **settings):
    return LLM(directory, threads=1, max_num_seqs=2, **settings)


@pytest.fixture(autouse=True)
def unset_cache_size_variable(monkeypatch):
    monkeypatch.delenv("VLLM_CPU_KVCACHE_SPACE", raising=False)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("tensor_parallel_size", 0),
        ("pipeline_parallel_size", 0),
        ("speculative_config", "ngram"),
        ("kv_cache_dtype", "int4"),
        ("enable_lora", True),
        ("dtype", "int8"),
        ("threads", 0),
        ("max_model_len", "lots"),
        ("max_model_len", 2049),
        ("max_num_seqs", -1),
        ("hf_overrides", {"quantization_config": {}}),
        ("limit_mm_per_prompt", {"image": -1}),
        ("tokenizer", 3),
    ],
)
def test_settings_are_refused_by_name(name, value):
    with pytest.raises(LowbitError, match=name):
        LLM(WEIGHTS, **{name: value})


def test_settings_ignore_inapplicable_vllm_keywords():
    keywords = {"swap_space": 4, "trust_remote_code": True, "tensor_parallel_size": 1, "dtype": None}
    assert Settings.from_keywords(keywords) == Settings()


@pytest.mark.parametrize(
    ("value", "expected"), [("32k", 32000), ("32K", 32768), ("1.001k", 1001), ("auto", None), (-1, None)]
)
def test_settings_parse_vllm_size_suffixes(value, expected):
    assert Settings(max_model_len=value).max_model_len == expected


def test_hf_overrides_change_config():
    with load_llm(hf_overrides={"max_position_embeddings": 96}) as llm:
        assert llm.max_model_len == 96


def test_fit_limits_reduces_cache_and_context_to_memory(monkeypatch, caplog):
    def fit(**settings):
        limits = sizing.fit_limits(Settings(**settings), 64_000, sizing.CacheLayout([None], block_bytes=MB))
        return limits.context_length, limits.num_blocks

    monkeypatch.setattr(sizing, "get_available_memory", lambda: 2000 * MB)
    assert fit(max_model_len=4096) == (4096, 1000)
    assert fit(max_model_len=100, max_num_seqs=3) == (100, 12)
    assert not caplog.text
    assert fit() == (32_000, 1000)
    assert "64000 to 32000" in caplog.text
    with pytest.raises(LowbitError, match=r"40000 tokens.*1\.25 GB.*1\.00 GB"):
        fit(max_model_len=40_000)
    with pytest.raises(LowbitError, match=r"3\.00 GB.*2\.00 GB"):
        fit(kv_cache_memory_bytes=3000 * MB)
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "0.5")
    assert (fit()[1], fit(kv_cache_memory_bytes=7 * MB)[1]) == (536, 7)
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "4GB")
    with pytest.raises(LowbitError, match="VLLM_CPU_KVCACHE_SPACE"):
        fit()


def test_sliding_windows_reduce_cache_for_long_context(tmp_path):
    """Gemma 3 has five layers with a window of 1,024 tokens for each layer with full attention."""

    def get_cache_bytes(name, layer_types):
        config = {"num_hidden_layers": 12, "max_position_embeddings": 32768, "sliding_window": 1024}
        directory = write_tiny(tmp_path / name, "gemma3_text", layer_types=layer_types, **config)
        model = loader.open_model(directory, Settings(device="cpu", threads=1, max_num_seqs=1, max_model_len=32768))
        with ExitStack() as resources:
            loaded = loader.load_model(model, None, 0, resources)
            return loaded.limits.num_blocks * loaded.runner.block_bytes

    windowed_bytes = get_cache_bytes("windowed", (["sliding_attention"] * 5 + ["full_attention"]) * 2)
    full_bytes = get_cache_bytes("full", ["full_attention"] * 12)
    assert full_bytes / 6 < windowed_bytes <= 0.3 * full_bytes
    with LLM(tmp_path / "windowed", device="cpu", threads=1, kv_cache_memory_bytes=int(0.3 * full_bytes)) as llm:
        assert llm.max_model_len == 32768


def test_fit_limits_reduces_sequences_to_fit_recurrent_state(caplog):
    cache = sizing.CacheLayout([None], block_bytes=MB, state_bytes=10 * MB)
    limits = sizing.fit_limits(Settings(), 1024, cache, device_bytes=200 * MB)
    assert (limits.num_sequences, limits.num_blocks, limits.context_length) == (11, 90, 1024)
    assert "max_num_seqs is reduced from 256 to 11" in caplog.text
    limits = sizing.fit_limits(Settings(max_model_len=5760), 5760, cache, device_bytes=200 * MB)
    assert (limits.num_sequences, limits.num_blocks) == (2, 180)
    with pytest.raises(LowbitError, match=r"needs a cache of 11 MB, and the cache has 10 MB \(0 tokens\)"):
        sizing.fit_limits(Settings(), 1024, cache, device_bytes=10 * MB)


@pytest.mark.parametrize(
    ("total_gigabytes", "setting", "expected"), [(24, None, 2048), (40, None, 8192), (80, 1000, 1000)]
)
def test_default_step_size_depends_on_gpu_memory(monkeypatch, total_gigabytes, setting, expected):
    monkeypatch.setattr(loader, "choose_device", lambda *_: "cuda")
    monkeypatch.setattr(loader.cuda, "get_total_memory", lambda: total_gigabytes * 10**9)
    assert loader.resolve_device(Settings(max_num_batched_tokens=setting)).step_tokens == expected


def test_oversized_model_is_refused_before_loading_weights(monkeypatch):
    monkeypatch.setattr(sizing, "get_available_memory", lambda: 50 * MB)  # the weights alone would fit
    monkeypatch.delattr(loader, "create_backend")
    with pytest.raises(LowbitError, match=r"needs 0\.1\d GB of memory, and 50 MB"):
        load_llm()


def test_startup_logs_model_format_and_context(caplog):
    with caplog.at_level(logging.INFO, "lowbit"), load_llm() as llm:
        assert llm.max_model_len == 2048
    for word in ("Llama", "awq", "kernels", "2048 tokens"):
        assert word.lower() in caplog.text.lower()


def test_generation_config_gives_defaults_and_end_tokens(tmp_path):
    config = {"temperature": 0.6, "top_k": 20, "top_p": None, "eos_token_id": [9, 10**6]}
    (write_chat_model(tmp_path) / "generation_config.json").write_text(json.dumps(config), "utf-8-sig")
    with load_llm(tmp_path) as llm:
        assert llm.get_default_sampling_params() == SamplingParams(temperature=0.6, top_k=20, max_tokens=None)
        output = llm.generate("hi", SamplingParams(logit_bias={9: 100}, min_tokens=2))[0].outputs[0]
        assert (output.token_ids.index(9), output.finish_reason) == (2, "stop")
    with load_llm(tmp_path, generation_config="vllm") as llm:
        assert llm.get_default_sampling_params() == SamplingParams(max_tokens=None)
    with load_llm(generation_config=tmp_path) as llm:
        assert llm.get_default_sampling_params().top_k == 20


def test_tokenizer_and_template_settings_override_checkpoint(tmp_path):
    tokenizer, template = write_tokenizer(tmp_path / "tokenizer"), tmp_path / "my template.jinja"
    template.write_bytes("\ufeffQ:\r\n{{ messages[0].content }}".encode())
    for setting in (template, "Q:\n{{ messages[0].content }}"):
        with load_llm(tokenizer=tokenizer, chat_template=setting) as llm:
            assert llm.chat_prompt([{"role": "user", "content": "hi"}])["prompt"] == "Q:\nhi"
    with pytest.raises(LowbitError, match=r"absent\.jinja"):
        load_llm(tokenizer=tokenizer, chat_template="absent.jinja")


def test_package_import_does_not_import_numpy():
    code = "import sys, lowbit; lowbit.LowbitError; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(("num_local_ranks", "is_hashed"), [(1, True), (2, False)])
def test_fingerprint_covers_weights_only_with_several_nodes(tmp_path, num_local_ranks, is_hashed):
    def get_fingerprint(directory):
        settings = Settings(device="cpu", pipeline_parallel_size=2)
        return loader.open_model(directory, settings, RankInfo(0, 2, num_local_ranks, "127.0.0.1", 0)).fingerprint

    copy = shutil.copytree(WEIGHTS, tmp_path / "copy", copy_function=shutil.copyfile)
    assert get_fingerprint(copy) == get_fingerprint(WEIGHTS)
    entry = Checkpoint(copy).entries["model.norm.weight"]
    content = bytearray(entry.path.read_bytes())
    content[entry.start] ^= 1
    entry.path.write_bytes(content)
    assert (get_fingerprint(copy) != get_fingerprint(WEIGHTS)) == is_hashed
