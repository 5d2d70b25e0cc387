"""Tiny random vision models against transformers, and positions against tables derived from the paper."""

import contextlib
import math
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lowbit.core.config import Config
from lowbit.core.errors import LowbitError
from lowbit.core.multimodal import MultimodalItem
from lowbit.core.weight import WeightRef, WeightRole
from lowbit.formats.on_load import apply_quantization
from lowbit.formats.source import Checkpoint
from lowbit.graph.backend import Precision
from lowbit.graph.ops import Input
from lowbit.graph.sharding import slice_layers
from lowbit.models import read_architecture
from lowbit.models.qwen_vl import WINDOWS
from lowbit.models.vision import FRAMES, PATCHES
from tests.support.steps import (
    make_ascend_backend,
    make_cuda_backend,
    relative_error,
    run_to_completion,
    running,
    torch_and_best_cpu,
)
from tests.support.tiny import (
    IMAGE,
    VIDEO,
    VISION_FAMILIES,
    describe_config,
    random_mm_item,
    resave_config,
    tiny_config,
    transformers_logits,
    write_tiny,
)

QWEN, IDEFICS = VISION_FAMILIES
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "mrope_section": [4, 1, 3]}
ODD_QWEN = {"hidden_size": 60, "num_heads": 3, "intermediate_size": 37, "patch_size": 3, "temporal_patch_size": 1}
ODD_SIGLIP = {"hidden_size": 45, "num_attention_heads": 3, "intermediate_size": 37, "layer_norm_eps": 0.01}

# The family, its settings, and each image's grid and seconds for a step.
CASES = {
    "qwen-images": (QWEN, {}, [((1, 10, 6), None), ((1, 2, 2), None), ((1, 4, 14), None)]),
    "qwen-videos": (QWEN, {}, [((3, 6, 6), 1.3), ((1, 4, 2), None), ((5, 2, 4), 4.0)]),
    "qwen-yarn-new-names": (QWEN, {"rope_scaling": YARN, "original_names": False}, [((2, 6, 4), 0.2)]),
    "qwen-odd": (
        QWEN,
        {"vision_config": ODD_QWEN | {"spatial_merge_size": 3, "window_size": 20}, "tie_word_embeddings": True},
        [((2, 9, 15), 1.0)],
    ),
    "idefics": (IDEFICS, {}, [((1, 6, 6), None), ((2, 6, 6), None)]),
    "idefics-small-tiles": (IDEFICS, {"dtype": torch.bfloat16}, [((1, 4, 4), None)]),
    "idefics-odd-large-tiles": (
        IDEFICS,
        {"vision_config": ODD_SIGLIP | {"hidden_act": "gelu"}, "scale_factor": 3},
        [((1, 9, 9), None)],
    ),
}


def read_tiny(family, **values):
    return read_architecture(Config("config.json", tiny_config(family, **values)))


def make_prompt(vision, mm_items):
    tokens = [5, 9, 7]
    for mm_item in mm_items:
        placeholder = IMAGE if mm_item.seconds_per_step is None else VIDEO
        tokens += [127, *[placeholder] * vision.count_tokens(mm_item), 128, 11]
    return np.array([*tokens, 60, 61, 62])


def make_qwen_inputs(vision, tokens, mm_items):
    inputs = {"mm_token_type_ids": ((tokens == IMAGE) + 2 * (tokens == VIDEO))[None]}
    if images := [mm_item for mm_item in mm_items if mm_item.seconds_per_step is None]:
        inputs["pixel_values"] = np.concatenate([image.patches for image in images])
        inputs["image_grid_thw"] = [image.grid for image in images]
    if videos := [mm_item for mm_item in mm_items if mm_item not in images]:
        inputs["pixel_values_videos"] = np.concatenate([video.patches for video in videos])
        inputs["video_grid_thw"] = [video.grid for video in videos]
        inputs["second_per_grid_ts"] = [video.seconds_per_step for video in videos]
    return inputs


def make_idefics_inputs(vision, tokens, mm_items):
    """Return the tiles, reassembled from their patches."""
    tile_length = mm_items[0].grid[1]
    channels, patch, _ = vision.patch_shape
    merge = vision.merge_size
    patches = np.concatenate([mm_item.patches for mm_item in mm_items])
    units = patches.reshape(-1, tile_length // merge, tile_length // merge, merge, merge, channels, patch, patch)
    return {
        "pixel_values": np.einsum("thwijcyx->tchiywjx", units).reshape(
            1, -1, channels, tile_length * patch, tile_length * patch
        )
    }


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    family, values, grids = CASES[request.param]
    directory = write_tiny(tmp_path_factory.mktemp(family), family, **values)
    vision = read_architecture(Checkpoint(directory).config).vision
    mm_items = [random_mm_item(vision, *grid) for grid in grids]
    for mm_item in mm_items:
        vision.check_item(mm_item)
    tokens = make_prompt(vision, mm_items)
    inputs = (make_qwen_inputs if family == QWEN else make_idefics_inputs)(vision, tokens, mm_items)
    return directory, tokens, mm_items, transformers_logits(directory, tokens, **inputs)


@torch_and_best_cpu
@pytest.mark.parametrize(("reference", "bound"), [(True, 1e-4), (False, 0.01)], ids=["reference", "fast"])
def test_logits_match_transformers(make_backend, case, reference, bound):
    directory, tokens, mm_items, expected = case
    with running(directory, make_backend, reference=reference) as model:
        assert relative_error(model.compute_logits(tokens, mm_items, chunk_ends=[6]), expected, axis=-1).max() < bound


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Triton's interpreter computes on uninitialized padding rows
@pytest.mark.parametrize(("make_backend", "bound"), [(make_cuda_backend, 0.01), (make_ascend_backend, 0.05)])
@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_logits_match_transformers_on_accelerators(make_backend, bound, tmp_path, family):
    with running(write_tiny(tmp_path, family), make_backend, reference=False) as model:
        mm_items = [random_mm_item(model.vision, (1, 6, 6))]
        tokens = make_prompt(model.vision, mm_items)
        actual = model.compute_logits(tokens, mm_items)
    inputs = (make_qwen_inputs if family == QWEN else make_idefics_inputs)(model.vision, tokens, mm_items)
    assert relative_error(actual, transformers_logits(tmp_path, tokens, **inputs), axis=-1).max() < bound


@torch_and_best_cpu
@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_encoder_slices_match_full_encoder(make_backend, tmp_path, family):
    checkpoint = Checkpoint(write_tiny(tmp_path, family))
    vision = read_architecture(checkpoint.config).vision
    graph = vision.build_graph(checkpoint)
    mm_item = random_mm_item(vision, (1, 6, 6))
    batch, token_rows = vision.make_batch(mm_item)
    x = batch.inputs[PATCHES]
    for index in range(-1, vision.num_layers + 1):
        layer = slice_layers(graph, range(index, index + 1))
        [input_name] = [op.name for op in layer.ops if isinstance(op, Input)]
        with closing(make_backend(Precision(reference=True))) as backend:
            x = run_to_completion(backend.load_encoder(layer)(replace(batch, inputs={input_name: x})))
    with running(tmp_path, make_backend) as model:
        assert np.array_equal(x[token_rows], model.encode_items([mm_item]))


@pytest.mark.parametrize(
    ("family", "original_names", "num_linears"), [(QWEN, True, 17), (QWEN, False, 17), (IDEFICS, True, 13)]
)
def test_quantization_on_load_uses_8_bits_for_encoder(tmp_path, family, original_names, num_linears):
    checkpoint = Checkpoint(write_tiny(tmp_path, family, original_names=original_names))
    architecture = read_architecture(checkpoint.config)
    source = apply_quantization(checkpoint, "w4a16", 1).source

    def list_bits(graph, role):
        refs = [ref for ref in graph.list_weights() if isinstance(ref, WeightRef) and ref.role is role]
        return [ref.load_weight().scheme.bits for ref in refs]

    encoder = architecture.vision.build_graph(source)
    assert set(list_bits(encoder, WeightRole.VISION_EMBEDDING)) == {32}
    assert list_bits(encoder, WeightRole.VISION) == [8] * num_linears
    assert list_bits(architecture.build_graph(source), WeightRole.LINEAR) == [4] * 14


def make_zero_item(grid, seconds_per_step=None):
    return MultimodalItem(np.zeros((math.prod(grid), 96), np.float32), grid, b"", seconds_per_step)


# From the report's section 2.1.3 and Qwen2-VL's 2.1: text has one number on all axes, an image has one time, a video's
# time is in seconds (here two positions for each), and each span starts one past the largest position before it.
@pytest.mark.parametrize(
    ("placeholders", "table"),
    [
        ([], ["0 1 2", "0 1 2", "0 1 2"]),
        ([(2, make_zero_item((1, 4, 6)))], ["0 1 2 2 2 2 2 2 5 6", "0 1 2 2 2 3 3 3 5 6", "0 1 2 3 4 2 3 4 5 6"]),
        ([(0, make_zero_item((1, 4, 2))), (2, make_zero_item((1, 2, 4)))], ["0 0 2 2", "0 1 2 2", "0 0 2 3"]),
        ([(1, make_zero_item((3, 2, 4), 2.0))], ["0 1 1 5 5 9 9 10", "0 1 1 1 1 1 1 10", "0 1 2 1 2 1 2 10"]),
        ([(1, make_zero_item((4, 2, 2), 0.75))], ["0 1 2 4 5 6", "0 1 1 1 1 6", "0 1 1 1 1 6"]),
        ([(0, make_zero_item((2, 6, 2), 0.25))], ["0 0 0 0 0 0 3", "0 1 2 0 1 2 3", "0 0 0 0 0 0 3"]),
    ],
    ids=["text", "image", "adjacent-images", "slow-video", "fractional-step", "fast-video"],
)
def test_positions_match_paper(placeholders, table):
    expected = [list(map(int, row.split())) for row in table]
    assert read_tiny(QWEN).vision.compute_positions(len(expected[0]), placeholders).tolist() == expected


def test_idefics_has_no_rope_positions():
    assert read_tiny(IDEFICS).vision.compute_positions(12, [(1, make_zero_item((1, 6, 6)))]) is None


@given(st.integers(1, 3), st.integers(1, 9), st.integers(1, 9), st.integers(1, 5))
def test_window_contains_one_square_of_tokens(num_frames, height, width, window_size):
    vision = read_tiny(QWEN, vision_config={"window_size": 8 * window_size}).vision
    coordinates = np.indices((num_frames, height, width)).reshape(3, -1).T.repeat(4, axis=0)
    batch, token_rows = vision.make_batch(MultimodalItem(coordinates, (num_frames, 2 * height, 2 * width), b""))
    patches = batch.inputs[PATCHES]
    divisors = [1, window_size, window_size]
    windows = np.split(patches, batch.segments[WINDOWS].starts[1:-1])
    num_squares = len(np.unique(coordinates // divisors, axis=0))
    assert [len(np.unique(window // divisors, axis=0)) for window in windows] == [1] * num_squares
    frames = np.split(patches, batch.segments[FRAMES].starts[1:-1])
    assert [set(frame[:, 0]) for frame in frames] == [{index} for index in range(num_frames)]
    assert np.array_equal(patches[::4][token_rows], coordinates[::4])


@pytest.mark.parametrize(
    ("family", "mm_item", "message"),
    [
        (QWEN, make_zero_item((1, 3, 4)), "multiples of 2"),
        (QWEN, make_zero_item((0, 2, 2)), "one frame"),
        (QWEN, make_zero_item((1, -2, -2)), "positive"),
        (QWEN, replace(make_zero_item((1, 2, 2)), grid=(1, 2, 4)), r"\[4, 96\].*\[8, 96\]"),
        (IDEFICS, make_zero_item((1, 2, 2)), r"\[4, 96\].*\[4, 48\]"),
        *((QWEN, make_zero_item((2, 2, 2), seconds), "frame rate") for seconds in (-1, 1e9, math.nan)),
        (IDEFICS, MultimodalItem(np.zeros((8, 48)), (1, 2, 4), b""), "square"),
        (IDEFICS, MultimodalItem(np.zeros((4, 48)), (1, 2, 2), b"", 1.0), "no video"),
    ],
)
def test_incompatible_item_is_refused(family, mm_item, message):
    with pytest.raises(LowbitError, match=message):
        read_tiny(family).vision.check_item(mm_item)


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_flat_nested_and_duplicated_configs_are_equal(family):
    original = tiny_config(family, tie_word_embeddings=True)
    nested = resave_config(original)
    tied_inside = nested | {"text_config": nested["text_config"] | {"tie_word_embeddings": True}}
    for values in (nested, original | nested, tied_inside | {"tie_word_embeddings": False}):
        assert describe_config(values) == describe_config(original)


@pytest.mark.parametrize(
    "values",
    [
        {"model_type": QWEN, "vision_config": {"out_hidden_size": 8192}},
        {"model_type": IDEFICS, "text_config": {"vocab_size": 128259, "rms_norm_eps": 1e-5}},
    ],
)
def test_defaults_match_transformers(values):
    assert describe_config(resave_config(values)) == describe_config(values)


def test_scaling_added_to_nested_config_preserves_sections_and_theta():
    saved = resave_config(tiny_config(QWEN))
    scaling = {"type": "linear", "factor": 2}
    complete = tiny_config(QWEN, rope_scaling=scaling | {"mrope_section": [2, 3, 3]})
    assert describe_config(saved | {"rope_scaling": scaling}) == describe_config(complete) != describe_config(saved)


@pytest.mark.parametrize(
    ("family", "values", "message"),
    [
        (QWEN, {"rope_scaling": {"mrope_section": [2, 3, 4]}}, "mrope_section"),
        (QWEN, {"rope_scaling": {"mrope_section": [2, 3, 3], "mrope_interleaved": True}}, "mrope_interleaved"),
        (QWEN, {"image_token_id": 131}, "image_token_id"),
        (QWEN, {"text_config": {"hidden_act": "gelu"}}, "text_config.*gelu"),
        (QWEN, {"vision_config": {"hidden_act": "quick_gelu"}}, "quick_gelu"),
        (QWEN, {"vision_config": {"out_hidden_size": 65}}, "out_hidden_size"),
        (QWEN, {"vision_config": {"num_heads": 5}}, "num_heads"),
        (QWEN, {"vision_config": {"num_heads": 8}}, "num_heads"),
        (QWEN, {"vision_config": {"window_size": 7}}, "window_size"),
        (QWEN, {"vision_config": {"fullatt_block_indexes": ["1"]}}, "fullatt_block_indexes"),
        (QWEN, {"vision_config": {"rope_parameters": {"rope_type": "yarn"}}}, "yarn"),
        (IDEFICS, {"text_config": {"model_type": "gemma"}}, "gemma"),
        (IDEFICS, {"vision_config": {"hidden_act": "relu"}}, "relu"),
        (IDEFICS, {"vision_config": {"image_size": 3}}, "image_size"),
        ("qwen2", {"rope_scaling": {"type": "mrope"}}, "mrope"),
    ],
)
def test_invalid_config_is_refused_by_name(family, values, message):
    with pytest.raises(LowbitError, match=rf"config\.json.*{message}"):
        read_tiny(family, **values)


KEYS = sorted({key for values in VISION_FAMILIES.values() for key in (*values, *values["vision_config"])})
INVALID_VALUES = st.sampled_from([None, True, -1, 0, 1, 3, 0.5, 1e-300, 1e300, 10**400, math.nan, "x", [], [[]], {}])


@pytest.mark.filterwarnings("error")
@settings(max_examples=200)
@given(st.sampled_from([QWEN, IDEFICS]), *[st.dictionaries(st.sampled_from(KEYS), INVALID_VALUES, max_size=2)] * 2)
def test_random_config_is_valid_or_refused(family, outer, tower):
    with contextlib.suppress(LowbitError):
        values = tiny_config(family, vision_config=tower) | outer
        vision = read_architecture(Config("config.json", values)).vision
        _, token_rows = vision.make_batch(random_mm_item(vision, (1, vision.merge_size, vision.merge_size)))
        assert token_rows.tolist() == [0]
