"""Core's arrays, `Weight`, rounding, `Config` and machine limits."""

import mmap
from dataclasses import replace

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lowbit.core import machine
from lowbit.core.arrays import BFLOAT16, ceil_div, pack_fields, unpack_fields
from lowbit.core.config import Config
from lowbit.core.errors import LowbitError
from lowbit.core.quantization import round_to_nearest
from lowbit.core.scheme import ActivationQuantization, Scheme
from lowbit.core.weight import Weight

BITS = st.sampled_from([4, 8])
GENERATORS = st.integers(0, 999).map(np.random.default_rng)


def get_field(words, index, bits):
    return int(words[index * bits // 32]) >> (index * bits % 32) & (2**bits - 1)


@given(st.integers(1, 40), BITS, GENERATORS)
def test_pack_fields_starts_at_lowest_bit(count, bits, rng):
    fields = rng.integers(0, 2**bits, (count, 3), np.uint8).T
    words = pack_fields(fields, bits)
    assert words.shape == (3, ceil_div(count * bits, 32))
    assert [[get_field(row, k, bits) for k in range(count)] for row in words] == fields.tolist()
    np.testing.assert_array_equal(unpack_fields(np.asfortranarray(words), bits, count), fields)


@st.composite
def draw_weight(draw):
    rows, columns, bits = draw(st.integers(1, 5)), draw(st.integers(1, 40)), draw(BITS)
    size, rng = draw(st.none() | st.integers(1, 48)), draw(GENERATORS)
    in_order = np.arange(columns, dtype=np.int32) // (size or columns)
    shape = (rows, in_order[-1] + 1)
    return Weight(
        "layer",
        Scheme("int", bits, size),
        columns,
        rng.integers(0, 2**32, (rows, ceil_div(columns * bits, 32)), np.uint32),
        rng.normal(size=shape).astype(draw(st.sampled_from([np.float16, BFLOAT16, np.float32]))),
        rng.integers(0, 2**bits, shape, np.uint8) if draw(st.booleans()) else None,
        rng.permutation(in_order) if draw(st.booleans()) else None,
        rng.normal(size=rows).astype(np.float32),
    )


@given(draw_weight())
def test_dequantize_matches_formula(weight):
    bits, size = weight.scheme.bits, weight.scheme.group_size or weight.columns
    for (n, k), actual in np.ndenumerate(weight.dequantize()):
        group = k // size if weight.group_index is None else weight.group_index[k]
        zero = 2 ** (bits - 1) if weight.zeros is None else int(weight.zeros[n, group])
        assert actual == np.float32((get_field(weight.codes[n], k, bits) - zero) * float(weight.scales[n, group]))


@given(draw_weight(), st.data())
def test_slice_rows_preserves_values(weight, data):
    start = data.draw(st.integers(0, weight.rows - 1))
    stop = data.draw(st.integers(start + 1, weight.rows))
    sliced = weight.slice_rows(start, stop)
    np.testing.assert_array_equal(sliced.dequantize(), weight.dequantize()[start:stop])
    np.testing.assert_array_equal(sliced.bias, weight.bias[start:stop])
    assert sliced.has_same_input_format(weight)


def test_input_format_comparison_detects_differences():
    weight = round_to_nearest(Weight.from_floats("layer", np.ones((2, 8), np.float32)), 4, 4)
    assert weight.has_same_input_format(replace(weight, group_index=np.arange(8) // 4))
    for change in (
        {"group_index": np.arange(8) % 2},
        {"input_scale": 0.5},
        {"input_zero": 1},
        {"scheme": replace(weight.scheme, activations=ActivationQuantization("int"))},
    ):
        assert not weight.has_same_input_format(replace(weight, **change))


@settings(max_examples=60)
@given(st.integers(1, 150), BITS, st.sampled_from([1e-38, 1e-6, 1.0, 1e30]), GENERATORS)
def test_round_to_nearest_selects_nearest_code(columns, bits, size, rng):
    values = (rng.normal(size=(3, columns)) * size).astype(np.float32)
    values[0, :64] = 0
    original = values.copy()
    weight = round_to_nearest(Weight.from_floats("layer", values), bits, 64)
    np.testing.assert_array_equal(values, original)
    scales = weight.scales.astype(np.float64).repeat(64, axis=1)[:, :columns]
    levels = scales[..., None] * np.arange(-(2 ** (bits - 1)), 2 ** (bits - 1))
    min_error = abs(levels - values[..., None]).min(axis=2)
    assert (abs(weight.dequantize().astype(np.float64) - values) <= min_error + 1e-4 * abs(scales)).all()
    if size > 1e-30:  # the scales are normal numbers, so they reach each group's largest weight
        assert (min_error <= 1.5 * abs(scales)).all()


def test_round_to_nearest_is_independent_of_chunks_and_threads():
    values = np.random.default_rng(0).normal(size=(300, 1000)).astype(BFLOAT16)
    expected = round_to_nearest(Weight.from_floats("layer", values), 4, 64, num_threads=3).dequantize()
    for row in (0, 131, 132, 299):
        actual = round_to_nearest(Weight.from_floats("layer", values[row : row + 1]), 4, 64)
        np.testing.assert_array_equal(actual.dequantize()[0], expected[row])


def test_config_returns_typed_values():
    config = Config("config.json", {"width": 8.0, "eps": 1, "tied": False, "rope": {"kind": "yarn"}, "window": None})
    assert [repr(config.size("width")), repr(config.get("eps", float))] == ["8", "1.0"]
    assert config.get("tied", bool, True) is False
    assert config.get("window", int, 0) == 0
    assert ("window" in config, "tied" in config) == (False, True)
    assert config.section("rope").get("kind", str) == "yarn"
    assert not config.section("absent").values


@pytest.mark.parametrize(
    ("value", "kind"), [(None, int), (True, int), ("8", int), (8.5, int), (float("inf"), float), (10**400, float)]
)
def test_config_error_names_file_and_key(value, kind):
    with pytest.raises(LowbitError, match=r"config\.json, rope: 'factor' "):
        Config("config.json", {"rope": {"factor": value}}).section("rope").get("factor", kind)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read"),
        (b"", "not valid JSON"),
        (b"\xff\xff", "not valid JSON"),
        (b"[" * 10**5, "not valid JSON"),
        (b"[]", "JSON object"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=range(6),
)
def test_config_error_names_invalid_file(tmp_path, content, message):
    if content is not None:
        (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(LowbitError, match=message) as error:
        Config.read(tmp_path / "config.json")
    assert "config.json" in str(error.value)


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        (
            "0::/pod/app",
            {
                "pod/app": {"memory.max": "max", "memory.current": "10", "memory.stat": "anon 0"},
                "pod": {"memory.max": "9000", "memory.current": "5000", "memory.stat": "anon 7\ninactive_file 300"},
            },
            4300,
        ),
        (
            "5:cpu:/other\n4:memory:/hidden/from/the/container",
            {"memory": {"memory.limit_in_bytes": "900", "memory.usage_in_bytes": "200", "memory.stat": "rss 1"}},
            700,
        ),
        ("0::/", {".": {"memory.max": "100", "memory.current": "200", "memory.stat": "anon 0"}}, 0),
        ("0::/", {".": {"memory.max": "900", "memory.current": "200"}}, 700),
    ],
)
def test_available_memory_uses_smallest_cgroup_limit(tmp_path, membership, files, expected):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(membership)
    for level, contents in files.items():
        (tmp_path / "sys/fs/cgroup" / level).mkdir(parents=True, exist_ok=True)
        for name, text in contents.items():
            (tmp_path / "sys/fs/cgroup" / level / name).write_text(text + "\n")
    assert machine.get_available_memory(tmp_path) == expected


def test_limits_are_valid_without_cgroups(tmp_path):
    assert 0 < machine.get_available_memory(tmp_path) <= psutil.virtual_memory().total
    assert 1 <= machine.count_usable_cores() <= psutil.cpu_count()


@pytest.mark.parametrize("size", [0, 1, 3 << 20])
def test_reserved_memory_is_zeroed_and_page_aligned(size):
    memory = machine.reserve_memory(size)
    assert (memory.nbytes, memory.any(), memory.flags.writeable) == (size, False, True)
    assert memory.ctypes.data % mmap.PAGESIZE == 0


def test_reserve_refuses_impossible_size():
    with pytest.raises(LowbitError, match="Cannot reserve"):
        machine.reserve_memory(1 << 62)
