"""Files that end in zeros: unfinished downloads, and valid files that resemble them."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from lowbit.core.errors import LowbitError
from lowbit.formats.safetensors.store import TensorStore
from lowbit.formats.source import Checkpoint
from tests.formats.layers import make_random_matrix
from tests.support.writers import save_tensors

FIXTURES = sorted(path.parent for path in (Path(__file__).parents[1] / "fixtures").glob("*/config.json"))


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)
def test_checkpoint_refuses_interrupted_download(tmp_path, fixture):
    directory = shutil.copytree(fixture, tmp_path / "model")
    path = directory / Checkpoint(directory).files[0]
    content = path.read_bytes()
    for fraction in (0.1, 0.5, 0.9, 0.97):
        path.write_bytes(content[: int(fraction * len(content)) // 4096 * 4096].ljust(len(content), b"\0"))
        with pytest.raises(LowbitError, match=rf"{path.name} is unfinished.*download it again"):
            Checkpoint(directory)


def make_matrix_with_zeros(index):
    values = make_random_matrix(300, 64)
    values[index] = 0
    return values


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("lm_head.weight", make_matrix_with_zeros(np.s_[256:])),
        ("model.layers.0.mlp.up_proj.weight", make_matrix_with_zeros(np.s_[:, 32:])),
        ("model.layers.0.mlp.down_proj.weight", make_matrix_with_zeros(np.s_[:])),
        ("model.layers.0.self_attn.v_proj.weight", make_matrix_with_zeros(np.s_[:])),
        ("model.layers.0.block_sparse_moe.experts.7.w2.weight", make_matrix_with_zeros(np.s_[:])),
        ("model.layers.0.self_attn.v_proj.bias", np.zeros(300, np.float32)),
    ],
)
def test_store_accepts_intended_trailing_zeros(tmp_path, name, values):
    save_tensors(tmp_path / "model.safetensors", {"a.weight": make_random_matrix(8, 8), name: values})
    store = TensorStore(tmp_path, ["model.safetensors"])
    assert store.entries[name].start > store.entries["a.weight"].start
    np.testing.assert_array_equal(store.read_tensor(name, values.shape), values)


@pytest.mark.parametrize("zeros", [np.s_[:], np.s_[256:], np.s_[-1, 20:]])
def test_store_refuses_padding_followed_by_zero_matrix(tmp_path, zeros):
    save_tensors(
        tmp_path / "model.safetensors",
        {"a.weight": make_matrix_with_zeros(zeros), "b.weight": make_matrix_with_zeros(np.s_[:])},
    )
    with pytest.raises(LowbitError, match=r"unfinished.*a\.weight"):
        TensorStore(tmp_path, ["model.safetensors"])


def test_store_refuses_zeros_starting_inside_row(tmp_path):
    values = make_matrix_with_zeros(np.s_[256:])
    values[255, 20:] = 0
    save_tensors(tmp_path / "model.safetensors", {"lm_head.weight": values})
    with pytest.raises(LowbitError, match=r"unfinished.*lm_head"):
        TensorStore(tmp_path, ["model.safetensors"])
