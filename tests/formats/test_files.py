"""Choosing a directory's weight files, and reading them."""

import gc
import sys

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lowbit.core.arrays import BFLOAT16, FLOAT8
from lowbit.core.config import Config
from lowbit.core.errors import LowbitError
from lowbit.formats.safetensors.files import find_weight_files
from lowbit.formats.safetensors.store import TensorStore
from lowbit.formats.source import Checkpoint
from tests.formats.layers import SingleLayerCheckpoint, make_random_matrix
from tests.support.writers import save_tensors, write_json

SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
INDEX = "model.safetensors.index.json"


def choose_files(names, indexed=SHARDS):
    return find_weight_files("here", names, lambda name: Config(name, {"weight_map": dict(enumerate(indexed))}))


@pytest.mark.parametrize(
    ("expected", "others"),
    [
        (["model.safetensors"], ["expected.safetensors", "consolidated.safetensors", "pytorch_model.bin", "a.gguf"]),
        (["model.safetensors"], [INDEX, "._model.safetensors", "onnx/model.safetensors"]),
        (["gptq_model-4bit-64g.safetensors"], ["expected.safetensors", "adapter_model.safetensors", INDEX]),
        (["quant_model_weight_w8a8.safetensors"], ["model.safetensors"]),
        (["4bit-128g.safetensors"], []),
        (SHARDS, ["consolidated.safetensors"]),
        (SHARDS, [INDEX, "model-00001-of-00003.safetensors"]),
        (["model.safetensors"], [INDEX, *SHARDS]),
        (["model.safetensors"], [INDEX, SHARDS[0]]),
        (["model.safetensors"], ["adapter_config.json"]),
    ],
)
def test_find_weight_files_selects_checkpoint(expected, others):
    assert choose_files(expected + others) == expected


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a_model.safetensors", "b_model.safetensors"], "several checkpoints: a_model.safetensors, b_model"),
        ([*SHARDS, "model-00001-of-00003.safetensors"], "several checkpoints"),
        ([*SHARDS, "model.safetensors"], "several checkpoints"),
        (["Q4/llama.gguf"], "GGUF"),
        (["pytorch_model.bin", INDEX], r"pickled.*pytorch_model\.bin"),
        (["weights.npz"], "MLX"),
        (["adapter_model.safetensors"], "LoRA adapter"),
        (["adapter_config.json", "adapter_model.safetensors"], "only a LoRA adapter"),
        (["model.safetensors", "adapter_config.json", "adapter_model.safetensors"], "PEFT adapter"),
        ([INDEX, *SHARDS, "adapter_config.json", "adapter_model.bin"], r"PEFT adapter.*adapter_model\.bin"),
        (["config.json", "training_args.bin"], r"no \.safetensors weights"),
    ],
)
def test_find_weight_files_refuses_ambiguous_or_unsupported_files(names, message):
    with pytest.raises(LowbitError, match=message):
        choose_files(names)


@pytest.mark.parametrize(
    "file", ["../a.safetensors", "/a.safetensors", r"..\a.safetensors", "C:a.safetensors", "a.bin", "\0.safetensors", 1]
)
def test_index_refuses_path_outside_directory(file):
    with pytest.raises(LowbitError, match="weight_map"):
        choose_files([INDEX], [file])


@pytest.fixture
def sharded_directory(tmp_path):
    write_json(tmp_path / "config.json", {})
    write_json(tmp_path / INDEX, {"weight_map": dict(zip("ab", SHARDS, strict=True))})
    for seed, (name, file) in enumerate(zip("ab", SHARDS, strict=True)):
        save_tensors(tmp_path / file, {name: make_random_matrix(4, 4, seed=seed)})
    return tmp_path


def test_checkpoint_reads_shards(sharded_directory):
    checkpoint = Checkpoint(sharded_directory)
    np.testing.assert_array_equal(checkpoint.open_tensor("b", (4, 4)).load_tensor(), make_random_matrix(4, 4, seed=1))
    assert (checkpoint.nbytes, checkpoint.format, checkpoint.weight_only) == (128, "float", False)


@pytest.mark.parametrize("deleted", [[SHARDS[1]], [SHARDS[1], INDEX], SHARDS[::-1], ["config.json"]])
def test_error_names_missing_file(sharded_directory, deleted):
    for name in deleted:
        (sharded_directory / name).unlink()
    with pytest.raises(LowbitError, match=f"Cannot read .*({'|'.join(deleted)})"):
        Checkpoint(sharded_directory)


def test_single_file_overrides_indexed_shards(sharded_directory, caplog):
    expected = make_random_matrix(4, 4, seed=7)
    save_tensors(sharded_directory / "model.safetensors", {"b": expected})
    np.testing.assert_array_equal(Checkpoint(sharded_directory).open_tensor("b", (4, 4)).load_tensor(), expected)
    assert f"shards of {INDEX}" in caplog.text


def test_index_that_includes_single_file_is_followed():
    files = ["model.safetensors", "mtp.safetensors"]
    assert choose_files([INDEX, *files], files) == files


def test_checkpoint_refuses_duplicate_tensor(sharded_directory):
    save_tensors(sharded_directory / SHARDS[1], {"a": make_random_matrix(4, 4)})
    with pytest.raises(LowbitError, match=f"{SHARDS[0]}: tensor 'a' is in {SHARDS[1]} too"):
        Checkpoint(sharded_directory)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:-1], "is cut off"),
        (lambda data: data[:20], "is cut off"),
        (lambda data: b"", "is cut off"),
        (lambda data: data + b"\0", "1 bytes follow"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
        (lambda data: b"<!doctype html>" + data, "does not begin like"),
        (lambda data: data.replace(b"[0, 64]", b"[4, 68]"), "does not begin where"),
        (lambda data: data.replace(b"[4, 4]", b"[4, 5]"), "takes 64 bytes"),
        (lambda data: data.replace(b'"F32"', b'"F4" '), "type 'F4'"),
        (lambda data: (10**5).to_bytes(8, "little") + b"[" * 10**5, "not JSON"),
    ],
)
def test_error_names_damaged_shard(sharded_directory, change, message):
    path = sharded_directory / SHARDS[1]
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(LowbitError, match=f"{SHARDS[1]}.*{message}"):
        Checkpoint(sharded_directory)


@pytest.mark.parametrize("misalign", range(4))
def test_store_returns_aligned_arrays(tmp_path, misalign):
    values = make_random_matrix(256, 256)
    save_tensors(tmp_path / "file", {"a": values}, misalign)
    actual = TensorStore(tmp_path, ["file"]).read_tensor("a", values.shape)
    assert actual.flags.aligned
    np.testing.assert_array_equal(actual, values)


@pytest.mark.parametrize("name", ["bf16", "gptq", "ct-w4a16", "fp8"])
def test_codes_are_file_views_without_repacking(tmp_path, name):
    layer = SingleLayerCheckpoint(tmp_path, name, (512, 512))
    assert not layer.save_and_load().codes.flags.writeable


@pytest.mark.skipif(sys.platform != "linux", reason="other systems drop a file's pages at any time")
def test_store_releases_pages_with_last_view(tmp_path):
    def get_resident_bytes():
        return sum(area.rss for area in psutil.Process().memory_maps() if area.path == str(tmp_path / "file"))

    save_tensors(tmp_path / "file", {"a": np.ones((2048, 1024), np.float32)})
    store = TensorStore(tmp_path, ["file"])
    gc.disable()  # a cycle must not be what holds the pages
    try:
        corner = store.read_tensor("a", (2048, 1024)).T[:4].view(np.uint32)
        assert get_resident_bytes() >= 8 << 20
        del corner
        assert get_resident_bytes() == 0
    finally:
        gc.enable()


@settings(max_examples=60)
@given(st.sampled_from([FLOAT8, BFLOAT16, np.dtype("f2"), np.dtype("f4")]), st.data())
def test_store_refuses_exactly_non_finite_bit_patterns(tmp_path_factory, dtype, data):
    num_bits, directory = 8 * dtype.itemsize, tmp_path_factory.getbasetemp()
    # The top of each sign's range, where the infinities and NaNs are.
    bits = 2 ** data.draw(st.sampled_from([num_bits - 1, num_bits])) - 2 ** data.draw(st.integers(0, num_bits - 1))
    values = np.ones(600_000, f"u{dtype.itemsize}")
    values[data.draw(st.integers(0, len(values) - 1))] = max(bits - data.draw(st.integers(0, 1)), 0)
    save_tensors(directory / "bits", {"a": values.view(dtype)})
    store = TensorStore(directory, ["bits"])
    with np.errstate(invalid="ignore"):
        finite = np.isfinite(values.view(dtype).astype(np.float32)).all()
    if finite:
        assert store.read_tensor("a", values.shape).tobytes() == values.tobytes()
    else:
        with pytest.raises(LowbitError, match="non-finite"):
            store.read_tensor("a", values.shape)
