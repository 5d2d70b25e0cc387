"""`lowbit compile`. Most tests only collect the requested kernels, which saves the time of compiling them."""

import json
import os
import subprocess
import sys
from contextlib import closing, contextmanager
from unittest import mock

import pytest
from PIL import Image

from lowbit import LLM, cli
from lowbit.backends.cpu import command_buffer, thread_pool
from lowbit.backends.cpu.isa import ISAS, X86, choose_isa
from lowbit.backends.cpu.precompile import LIMITS, create_compile_only_backend
from lowbit.formats.source import Checkpoint
from lowbit.graph.backend import Precision
from tests.support.chat_model import WEIGHTS, write_vision_model
from tests.support.steps import LoadedModel
from tests.support.tiny import FAMILIES, VISION_FAMILIES, random_mm_item, write_tiny

FIXTURES = WEIGHTS.parent


@contextmanager
def collect_kernels():
    """Yield the set of requested kernels. Each has the address 0, so running one would crash."""
    requested = set()

    def load_entry_point(kernel, argument_types, isa):
        requested.add((kernel.__name__, argument_types, isa.name))
        return 0

    with (
        mock.patch.object(command_buffer, "load_entry_point", load_entry_point),
        mock.patch.object(thread_pool, "load_entry_point", load_entry_point),
    ):
        yield requested


def list_compiled_kernels(*arguments):
    with (
        collect_kernels() as requested,
        mock.patch.object(cli, "set_up_streams"),
        mock.patch.dict(os.environ, LOWBIT_CACHE_DIR="-"),
    ):
        assert cli.main(["compile", *map(str, arguments)]) == 0
    return requested


def list_used_kernels(directory, **settings):
    with collect_kernels() as requested, mock.patch.object(thread_pool.ThreadPool, "run"):
        LLM(directory, threads=1, **settings).close()
    return requested


def run_lowbit(cache, *arguments):
    environment = os.environ | {"LOWBIT_CACHE_DIR": str(cache)}
    command = [sys.executable, "-m", "lowbit", *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.fixture(scope="module")
def common_kernels():
    return list_compiled_kernels()


def test_start_compiles_nothing_after_compile_command(tmp_path):
    model = write_vision_model(tmp_path / "model")
    cache = tmp_path / "my kernels"
    Image.new("RGB", (40, 24)).save(image := tmp_path / "image.png")
    compiling = run_lowbit(cache, "compile", model, "--json")
    assert json.loads(compiling.stdout)["folder"] == str(cache)
    cached_files = set(cache.iterdir())
    start = run_lowbit(cache, "generate", model, "hello", "--image", image, "--max-tokens", "2")
    assert (start.returncode, set(cache.iterdir())) == (0, cached_files)
    assert "Compiling kernels" in compiling.stderr
    assert "Compiling kernels" not in start.stderr


def test_compile_selects_kernels_by_model_and_flags(tmp_path):
    model = FIXTURES / "deepseek_v2_ct_w4a16"
    draft = tmp_path
    write_tiny(draft, vocab_size=json.loads((model / "config.json").read_text())["vocab_size"])
    speculation = {"model": str(draft), "quantization": "w8a16"}
    flags = "--kv-cache-dtype", "int8", "--speculative-config", json.dumps(speculation)
    assert list_compiled_kernels(model, *flags) == list_used_kernels(
        model, kv_cache_dtype="int8", speculative_config=speculation
    )


@pytest.mark.parametrize(
    "directory", sorted(path.parent for path in FIXTURES.glob("*/config.json")), ids=lambda p: p.name
)
def test_common_kernels_cover_fixtures(common_kernels, directory):
    assert list_compiled_kernels(directory) <= common_kernels


@pytest.mark.parametrize("family", [*FAMILIES, *VISION_FAMILIES])
def test_common_kernels_cover_every_family(common_kernels, tmp_path, family):
    checkpoint = Checkpoint(write_tiny(tmp_path, family))
    precision = Precision(reference=False)
    with collect_kernels() as requested, closing(create_compile_only_backend(choose_isa(), precision)) as backend:
        model = LoadedModel(checkpoint, backend, LIMITS)
        if model.vision:
            model.encode_items([random_mm_item(model.vision, (1, 6, 6))])
    assert requested <= common_kernels


@pytest.mark.parametrize(("family", "scheme"), [("granitemoe", "w4a16"), ("qwen3", "w8a16")])
def test_common_kernels_cover_quantization_on_load(common_kernels, tmp_path, family, scheme):
    assert (
        list_compiled_kernels(write_tiny(tmp_path, family, hidden_size=128, intermediate_size=128), "-q", scheme)
        <= common_kernels
    )


def test_compile_covers_every_instruction_set_without_running_kernels():
    names = {isa for *_, isa in list_compiled_kernels(WEIGHTS, "--isa", "all")}
    assert names == ({isa.name for isa in ISAS} - {"neon"} if X86 else {"generic", "neon"})


def test_compile_for_other_instruction_set_matches_its_start(monkeypatch):
    compiled = list_compiled_kernels(WEIGHTS, "--isa", "generic")
    monkeypatch.setenv("LOWBIT_ISA", "generic")
    assert compiled == list_used_kernels(WEIGHTS)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--isa", "generic,avx3"], "'avx3'"),
        (["--device", "cuda"], "--device"),
        ([""], "Name a"),
        ([], "cannot be cached"),
    ],
)
def test_compile_fails_on_invalid_arguments_or_unwritable_cache(tmp_path, arguments, message):
    (tmp_path / "file").touch()
    result = run_lowbit(tmp_path / "file" / "cache", "compile", *arguments)
    assert (result.returncode, result.stdout) == (1, "")
    assert message in result.stderr


def test_quantizer_kernels_load_without_cache_directory():
    # This locator finds no directory, as with a read-only install and home.
    environment = os.environ | {"NUMBA_CACHE_LOCATOR_CLASSES": "IPythonCacheLocator"}
    program = "from lowbit.quantizer.algorithms import kernels; print(kernels.round_sequentially.stats.cache_path)"
    assert subprocess.check_output([sys.executable, "-c", program], env=environment, text=True) == "None\n"
