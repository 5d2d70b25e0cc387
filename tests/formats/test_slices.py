"""A slice of a `WeightRef` reads, validates and converts only that slice."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lowbit.core.errors import LowbitError
from lowbit.core.weight import WeightRole
from lowbit.formats import on_load
from lowbit.formats.layouts import awq, compressed_tensors, modelslim
from lowbit.formats.safetensors.store import TensorStore
from lowbit.formats.source import Checkpoint
from tests.formats.layers import MODULE, SingleLayerCheckpoint, make_random_matrix
from tests.support.writers import WRITERS, write_checkpoint

ROWS, COLUMNS = 48, 300


def open_layer(directory, name, option=None):
    layer = SingleLayerCheckpoint(directory, name, (ROWS, COLUMNS), bias=True).save_files()
    source = on_load.apply_quantization(Checkpoint(directory), option, 1).source
    return source.open_weight(MODULE, (ROWS, COLUMNS), WeightRole.LINEAR, bias=True), layer.expected


@pytest.fixture(scope="module", params=[*((name, None) for name in WRITERS), ("f32", "w4a16")], ids=str)
def opened_layer(request, tmp_path_factory):
    """Return a `WeightRef`, its expected values and its expected bias."""
    name, option = request.param
    ref, expected = open_layer(tmp_path_factory.mktemp("layer"), name, option)
    return ref, ref.load_weight().dequantize() if option else expected.weight, expected.bias


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.data(), st.integers(0, 20), st.integers(30, ROWS), st.integers(0, 9))
def test_nested_slice_matches_full_weight(opened_layer, data, first_row, stop_row, num_skipped):
    ref, expected, expected_bias = opened_layer
    columns = range(COLUMNS)
    if not ref.has_scattered_groups():
        alignment = ref.scheme.group_size or 8
        start = data.draw(st.sampled_from(range(0, COLUMNS, alignment)))
        columns = range(start, min(start + alignment * data.draw(st.integers(1, 5)), COLUMNS))
    outer = ref.slice_weight(range(first_row, stop_row))
    actual = outer.slice_weight(range(num_skipped, outer.rows), columns).load_weight()

    rows = slice(first_row + num_skipped, stop_row)
    np.testing.assert_array_equal(actual.dequantize(), expected[rows, columns])
    np.testing.assert_array_equal(actual.bias, None if columns.start else expected_bias[rows])
    assert actual.scheme == ref.scheme
    assert (actual.group_index is not None) == ref.has_scattered_groups()


@pytest.mark.parametrize(
    ("name", "option", "module", "function_name", "count_values"),
    [
        ("awq", None, awq, "transpose_awq", lambda words: 8 * words.size),
        ("f32", "w4a16", on_load, "round_to_nearest", lambda weight: weight.codes.size),
        ("ct-w4a8", None, compressed_tensors, "pack_signed", np.size),
        ("modelslim-static", None, modelslim, "pack_signed", np.size),
    ],
)
def test_slice_converts_only_its_values(tmp_path, monkeypatch, name, option, module, function_name, count_values):
    counts = []
    convert = getattr(module, function_name)

    def count_and_convert(values, *arguments):
        counts.append(count_values(values))
        return convert(values, *arguments)

    monkeypatch.setattr(module, function_name, count_and_convert)
    ref, _ = open_layer(tmp_path, name, option)
    ref.slice_weight(rows=range(24, ROWS)).load_weight()
    ref.slice_weight(columns=range(64, 128)).load_weight()
    assert counts == [24 * COLUMNS, ROWS * 64]


@pytest.mark.parametrize("name", WRITERS)
def test_opening_and_slicing_read_no_tensor(tmp_path, monkeypatch, name):
    monkeypatch.delattr(TensorStore, "read_slice")
    ref, _ = open_layer(tmp_path, name)
    assert ref.slice_weight(range(8), range(64)).rows == 8


@pytest.mark.parametrize("name", ["bf16", "fp8"])
@pytest.mark.parametrize("shape", [(16, 64), (1024, 1024)], ids=["copied", "mapped"])
@pytest.mark.parametrize(("row_half", "column_half"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_non_finite_value_fails_only_its_slice(tmp_path, name, shape, row_half, column_half):
    layer = SingleLayerCheckpoint(tmp_path, name, shape)
    row_ranges, column_ranges = ((range(size // 2), range(size // 2, size)) for size in shape)
    layer.tensors["weight"][row_ranges[row_half][-1], column_ranges[column_half][-1]] = np.nan
    ref = Checkpoint(layer.save_files().directory).open_weight(MODULE, shape, WeightRole.LINEAR)

    assert np.isfinite(ref.slice_weight(rows=row_ranges[1 - row_half]).load_weight().dequantize()).all()
    assert np.isfinite(ref.slice_weight(columns=column_ranges[1 - column_half]).load_weight().dequantize()).all()
    with pytest.raises(LowbitError, match=rf"{MODULE}\.weight' holds non-finite"):
        ref.slice_weight(row_ranges[row_half], column_ranges[column_half]).load_weight()


def test_non_finite_expert_fails_only_its_layer(tmp_path):
    stack = make_random_matrix(3, 8, 16)
    stack[1, 0, 0] = np.inf
    write_checkpoint(tmp_path, {}, {"experts.down_proj": stack}, WRITERS["f32"])
    refs = Checkpoint(tmp_path).open_stacked("experts.down_proj", 3, (8, 16), WeightRole.EXPERT)
    for index in (0, 2):
        np.testing.assert_array_equal(refs[index].load_weight().codes, stack[index])
    with pytest.raises(LowbitError, match="non-finite"):
        refs[1].load_weight()
