"""Ranges of zeros inside a file: those of an interrupted download, and those that a valid model has."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from lowbit import LLM
from lowbit.core.arrays import BFLOAT16
from lowbit.core.errors import LowbitError
from lowbit.formats.safetensors.store import TensorStore
from lowbit.formats.source import Checkpoint
from tests.formats.layers import SingleLayerCheckpoint, make_random_matrix
from tests.support import writers
from tests.support.writers import save_tensors

FIXTURES = sorted(path.parent for path in (Path(__file__).parents[1] / "fixtures").glob("*/config.json"))
PAGE_BYTES = 4096


def read_tensors(directory, file="model.safetensors"):
    store = TensorStore(directory, [file])
    return {name: store.read_tensor(name, entry.shape) for name, entry in store.entries.items()}


def write_zeros(path, start, size):
    with path.open("r+b") as file:
        file.seek(start)
        file.write(bytes(size))


def write_matrices(directory, num_rows=64):
    matrices = {name: make_random_matrix(num_rows, 256, seed=seed) for seed, name in enumerate("abcde")}
    save_tensors(directory / "model.safetensors", matrices)
    return TensorStore(directory, ["model.safetensors"]).entries


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)
def test_read_refuses_missing_chunk_of_fixture(tmp_path, fixture):
    directory = shutil.copytree(fixture, tmp_path / "model", copy_function=shutil.copyfile)
    path = directory / Checkpoint(directory).files[0]
    num_pages = path.stat().st_size // PAGE_BYTES
    read_tensors(directory, path.name)
    write_zeros(path, num_pages // 3 * PAGE_BYTES, num_pages // 3 * PAGE_BYTES)
    with pytest.raises(LowbitError, match=rf"{path.name} is unfinished: a range of zeros .*download it again"):
        read_tensors(directory, path.name)


@pytest.mark.parametrize(
    ("start", "stop"),
    [
        (("b", 20_000), ("b", 20_000 + PAGE_BYTES)),
        (("b", 20_000), ("d", 0)),
        (("b", 0), ("d", 20_000)),
        (("b", -300), ("d", 0)),
        (("b", 100), ("b", 20_000)),
        (("b", 20_480), ("d", 20_480)),
    ],
    ids=["one_page", "only_start_in_row", "only_end_in_row", "starts_in_last_row", "starts_in_first_row", "whole_rows"],
)
def test_read_refuses_hole(tmp_path, start, stop):
    entries = write_matrices(tmp_path)
    start, stop = (entries[name].start + offset for name, offset in (start, stop))
    write_zeros(tmp_path / "model.safetensors", start, stop - start)
    with pytest.raises(LowbitError, match="a range of zeros"):
        read_tensors(tmp_path)


def test_read_slice_finds_hole_only_in_its_rows(tmp_path):
    entry = write_matrices(tmp_path, num_rows=2048)["c"]
    write_zeros(entry.path, entry.start + entry.nbytes * 3 // 4 + 500, PAGE_BYTES)
    store = TensorStore(tmp_path, ["model.safetensors"])
    store.read_slice("c", 256, range(1024), range(256))
    with pytest.raises(LowbitError, match=f"starts at byte {entry.start + entry.nbytes * 3 // 4 + 500}.*'c'"):
        store.read_slice("c", 256, range(1024, 2048), range(128))


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.data(), st.sampled_from([BFLOAT16, np.dtype("f4"), np.dtype("i1")]), st.integers(0, 999))
def test_read_accepts_pruned_and_padded_matrices(tmp_path_factory, data, dtype, seed):
    generator = np.random.default_rng(seed)
    num_columns = data.draw(st.sampled_from([64, 256, 2048]))
    matrices = {}
    for name in "abc":
        values = generator.normal(0, 30, (96, num_columns))
        sparsity = data.draw(st.sampled_from([0, 0, 0.5, 0.9, 1]))
        block_size = data.draw(st.sampled_from([1, 4, 16]))
        mask = generator.random((96 // block_size, num_columns // block_size)) < sparsity
        values[mask.repeat(block_size, 0).repeat(block_size, 1)] = 0
        for axis in (values, values.T):
            start, stop = sorted(data.draw(st.integers(0, len(axis))) for _ in range(2))
            axis[data.draw(st.sampled_from([slice(start, stop), slice(stop, None), slice(start)]))] = 0
        matrices[name] = values.astype(dtype)
    assume(matrices["a"][-1].any() or matrices["b"].any() or matrices["c"][0].any())  # or it is the shape of a hole
    directory = tmp_path_factory.getbasetemp()
    save_tensors(directory / "model.safetensors", matrices | {"d": np.ones(16, dtype)})
    actual = read_tensors(directory)
    assert all(actual[name].tobytes() == values.tobytes() for name, values in matrices.items())


@pytest.mark.parametrize(
    ("fixture", "offset"), [("llama_awq_w4g128", 1_581_056), ("llama_ct_w4a16_asym_actorder", 487_424)]
)
def test_load_refuses_hole_at_row_boundaries_of_quantized_layer(tmp_path, fixture, offset):
    directory = shutil.copytree(FIXTURES[0].parent / fixture, tmp_path / "model", copy_function=shutil.copyfile)
    write_zeros(directory / Checkpoint(directory).files[0], offset, 4 * PAGE_BYTES)
    with pytest.raises(LowbitError, match=r"a range of zeros.*download it again"):
        LLM(directory, threads=1, max_num_seqs=1)


PACKED_WRITERS = {
    "awq": writers.make_awq_writer(),
    "gptq": writers.make_gptq_writer(act_order=True),
    "gptq_3_bits": writers.make_gptq_writer(3),
    "compressed_tensors": writers.make_compressed_tensors_writer(),
}


@pytest.mark.parametrize("writer", PACKED_WRITERS)
@pytest.mark.parametrize(
    "suffixes", [("qweight", "weight_packed"), ("scales", "weight_scale")], ids=["codes", "scales"]
)
def test_load_refuses_zeroed_rows_of_quantized_tensor(tmp_path, writer, suffixes):
    checkpoint = SingleLayerCheckpoint(tmp_path, PACKED_WRITERS[writer], (2048, 512))
    (suffix,) = checkpoint.tensors.keys() & suffixes
    tensor = checkpoint.tensors[suffix]
    tensor[3 : 3 + -(-PAGE_BYTES // tensor[0].nbytes)] = 0
    with pytest.raises(LowbitError, match=f"{suffix}' has a range of zeros"):
        checkpoint.save_and_load()


@pytest.mark.parametrize("writer", PACKED_WRITERS)
@pytest.mark.parametrize("pruned", [np.s_[:], np.s_[128:384], np.s_[:, 128:384]], ids=["matrix", "outputs", "inputs"])
def test_load_accepts_pruned_quantized_layer(tmp_path, writer, pruned):
    values = make_random_matrix(512, 512)
    values[pruned] = 0
    checkpoint = SingleLayerCheckpoint(tmp_path, PACKED_WRITERS[writer], values=values)
    checkpoint.assert_exact()


@pytest.mark.parametrize("zeroed_suffix", ["qzeros", "scales"])
def test_load_accepts_zero_codes_that_decode_to_zero(tmp_path, zeroed_suffix):
    checkpoint = SingleLayerCheckpoint(tmp_path, PACKED_WRITERS["awq"], (512, 512))
    checkpoint.tensors["qweight"][128:384] = 0
    checkpoint.tensors[zeroed_suffix][4:12] = 0
    expected = checkpoint.expected.weight.copy()
    expected[:, 128:384] = 0
    np.testing.assert_array_equal(checkpoint.save_and_load().dequantize(), expected)
