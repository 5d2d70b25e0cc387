"""Preprocessing against transformers' Pillow processors."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image
from tokenizers import Tokenizer, models
from transformers import Idefics3Processor, PreTrainedTokenizerFast, Qwen2_5_VLProcessor
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from lowbit.core.errors import LowbitError

SIDES = st.integers(1, 200)
for_each_family = pytest.mark.parametrize("model_type", ["qwen2_5_vl", "idefics3"])


def make_noise_image(width, height):
    return Image.fromarray(np.random.default_rng([width, height]).integers(0, 256, (height, width, 3), np.uint8))


def make_idefics_reference(**settings):
    return Idefics3ImageProcessorPil(
        **{"max_image_size": {"longest_edge": 48}, "size": {"longest_edge": 192}} | settings
    )


def patchify_tile(tile):
    """Split [3, 48, 48] into patches of 8 in `MultimodalItem`'s order, with a merge size of 2."""
    corners = [(y + dy, x + dx) for y in (0, 16, 32) for x in (0, 16, 32) for dy in (0, 8) for dx in (0, 8)]
    return np.stack([tile[:, y : y + 8, x : x + 8].ravel() for y, x in corners])


def make_character_tokenizer(*special):
    letters = {chr(code): code for code in range(128)}
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.BPE(letters, [])), extra_special_tokens=list(special)
    )


def assert_qwen_matches(processor, reference, image):
    expected = reference(images=[image], return_tensors="np")
    (mm_item,) = processor.process_image(image)
    assert mm_item.grid == tuple(expected["image_grid_thw"][0])
    np.testing.assert_array_equal(mm_item.patches, expected["pixel_values"], strict=True)


@given(SIDES, SIDES, st.integers(1, 20_000), st.integers(0, 20_000))
@example(1, 1, 3136, 0)
@example(200, 1, 1, 0)
@example(42, 70, 1, 20_000)
def test_qwen_image_matches_transformers(make_processor, width, height, min_pixels, extra_pixels):
    bounds = {"min_pixels": min_pixels, "max_pixels": min_pixels + extra_pixels}
    assert_qwen_matches(
        make_processor("qwen2_5_vl", **bounds), Qwen2VLImageProcessorPil(**bounds), make_noise_image(width, height)
    )


@pytest.mark.parametrize(
    "saved_config",
    [
        {},
        {"min_pixels": 3136, "max_pixels": 9000, "size": {"shortest_edge": 3136, "longest_edge": 12845056}},
        {"min_pixels": 3136, "max_pixels": 9000, "size": {"min_pixels": 3136, "max_pixels": 9000}},
        {"size": {"shortest_edge": 50_000, "longest_edge": 90_000}, "resample": 2},
        {"image_mean": [0.1, 0.2, 0.3], "image_std": 0.25, "rescale_factor": 0.01},
        {"do_normalize": False},
        {"do_rescale": False, "do_resize": False, "max_pixels": 4000},
    ],
)
def test_qwen_applies_config_files(make_processor, saved_config):
    older = {"preprocessor_config": saved_config}
    newer = {"processor_config": {"image_processor": saved_config}, "preprocessor_config": {"max_pixels": 784}}
    for processor in [make_processor("qwen2_5_vl", files) for files in (older, newer)]:
        assert_qwen_matches(processor, Qwen2VLImageProcessorPil(**saved_config), make_noise_image(196, 112))


def test_kwargs_override_config_files(make_processor):
    processor = make_processor("qwen2_5_vl", {"preprocessor_config": {"min_pixels": 50_000, "max_pixels": 60_000}})
    for kwargs in ({"max_pixels": np.int64(3136)}, {"size": {"longest_edge": 3136}}, {"size": {"max_pixels": 3136.0}}):
        assert processor.with_kwargs(kwargs).process_image(make_noise_image(100, 100))[0].grid == (1, 4, 4)
    assert processor.with_kwargs({"min_pixels": 280**2}).process_image(make_noise_image(140, 140))[0].grid == (
        1,
        20,
        20,
    )
    assert processor.process_image(make_noise_image(100, 100))[0].grid == (1, 16, 16)


@settings(max_examples=60)
@given(SIDES, SIDES, st.integers(1, 200), st.booleans(), st.booleans())
@example(1, 1, 192, True, True)
@example(3000, 1, 192, True, True)
@example(1, 3000, 191, True, True)
@example(77, 77, 95, True, True)
@example(300, 2, 5000, True, True)
def test_idefics_image_and_tokens_match_transformers(make_processor, width, height, edge, splits, resizes):
    kwargs = {"size": {"longest_edge": edge}, "do_image_splitting": splits, "do_resize": resizes}
    processor, image, tokenizer = (
        make_processor("idefics3", **kwargs),
        make_noise_image(width, height),
        make_character_tokenizer(),
    )
    reference = Idefics3Processor(make_idefics_reference(**kwargs), tokenizer, image_seq_len=9)
    expected = reference(images=[image], text="a<image>b", return_tensors="np")
    mm_items = processor.process_image(image)
    assert tokenizer.encode(processor.expand_prompt("a<image>b", [mm_items], [])) == expected["input_ids"][0].tolist()
    for mm_item, tile in zip(mm_items, expected["pixel_values"][0], strict=True):
        assert mm_item.grid == (1, 6, 6)
        np.testing.assert_array_equal(mm_item.patches, patchify_tile(tile), strict=True)


def test_idefics_applies_config_files(make_processor, tmp_path):
    reference = make_idefics_reference(size={"width": 96, "height": 40}, image_mean=[0.1, 0.2, 0.3], resample=3)
    reference.save_pretrained(tmp_path / "older")
    Idefics3Processor(reference, make_character_tokenizer(), image_seq_len=9).save_pretrained(tmp_path / "newer")
    expected = [patchify_tile(tile) for tile in reference(images=[make_noise_image(61, 83)])["pixel_values"][0]]
    for name in ("older", "newer"):
        mm_items = make_processor("idefics3", directory=tmp_path / name).process_image(make_noise_image(61, 83))
        np.testing.assert_array_equal([mm_item.patches for mm_item in mm_items], expected)


def test_qwen_tokens_match_transformers(make_processor, monkeypatch):
    # The reference requires a video processor, which needs torchvision.
    monkeypatch.setattr(Qwen2_5_VLProcessor, "check_argument_for_proper_class", lambda *_: None)
    tokenizer, images = (
        make_character_tokenizer("<|image_pad|>", "<|video_pad|>"),
        [make_noise_image(131, 57), make_noise_image(30, 99)],
    )
    text, processor = "a<|image_pad|>b<|image_pad|>", make_processor("qwen2_5_vl")
    expected = Qwen2_5_VLProcessor(Qwen2VLImageProcessorPil(), tokenizer)(images=images, text=text)["input_ids"][0]
    assert tokenizer.encode(
        processor.expand_prompt(text, [processor.process_image(image) for image in images], [])
    ) == list(expected)


@pytest.mark.parametrize(("model_type", "placeholder"), [("qwen2_5_vl", "<|image_pad|>"), ("idefics3", "<image>")])
@pytest.mark.parametrize(("num_placeholders", "num_images"), [(0, 1), (1, 0), (2, 1)])
def test_placeholders_must_match_images(make_processor, model_type, placeholder, num_placeholders, num_images):
    processor = make_processor(model_type)
    with pytest.raises(LowbitError, match=rf"{num_placeholders} time\(s\), but comes with {num_images} image"):
        processor.expand_prompt(
            placeholder * num_placeholders, [processor.process_image(make_noise_image(9, 9))] * num_images, []
        )


def test_key_depends_on_pixels_shape_and_settings(make_processor):
    processor, black = make_processor("qwen2_5_vl", min_pixels=1), np.zeros((56, 112, 3), np.uint8)
    one_pixel_changed = black.copy()
    one_pixel_changed[-1, -1, -1] = 1
    mm_items = [
        *(processor.process_image(image) for image in (black, one_pixel_changed, black.transpose(1, 0, 2))),
        *(processor.with_kwargs({"fps": fps}).process_video([black, black]) for fps in (1, 2)),
        make_processor("qwen2_5_vl", {"preprocessor_config": {"image_mean": 0}}).process_image(black),
    ]
    assert len({mm_item.key for (mm_item,) in mm_items}) == len(mm_items)
    assert {len(mm_item.key) for (mm_item,) in mm_items} == {32}  # or a client could forge another's
    assert processor.process_image(Image.new("L", (112, 56)))[0].key == mm_items[0][0].key


@for_each_family
def test_downscaling_logs_warning(make_processor, model_type, caplog):
    processor = make_processor(model_type)
    processor.process_image(make_noise_image(101, 101))
    assert not caplog.messages
    mm_items = processor.process_image(Image.new("1", (2480, 3508)))
    assert [mm_item.grid for mm_item in mm_items] == {"idefics3": [(1, 6, 6)] * 13}.get(model_type, [(1, 84, 60)])
    assert "from 2480x3508 down to" in caplog.text


def test_qwen_refuses_extreme_aspect_ratio(make_processor):
    with pytest.raises(LowbitError, match=r"aspect ratio .* 1x5000"):
        make_processor("qwen2_5_vl").process_image(make_noise_image(1, 5000))


@pytest.mark.parametrize(
    ("model_type", "kwargs", "message"),
    [
        ("qwen2_5_vl", {"max_pixel": 1}, "no setting 'max_pixel'"),
        ("qwen2_5_vl", {"size": {"height": 1}}, "no setting 'height'"),
        ("qwen2_5_vl", {"max_pixels": "many"}, "'max_pixels' must be an integer"),
        ("qwen2_5_vl", {"min_pixels": 9, "max_pixels": 8}, "'min_pixels' must not be above"),
        ("qwen2_5_vl", {"min_pixels": 10**400}, "'min_pixels' must not be above"),
        ("qwen2_5_vl", {"do_resize": False}, "multiples of 28"),
        ("qwen2_5_vl", {"fps": 0}, "'fps' must be from"),
        ("qwen2_5_vl", {"fps": [1, 2]}, "'fps' must be a number"),
        ("qwen2_5_vl", {"fps": 1, "num_frames": 4}, "contradicts"),
        ("qwen2_5_vl", {"max_frames": 10**6}, "at most 768"),
        ("idefics3", {"max_pixels": 1}, "no setting 'max_pixels'. It takes size"),
        ("idefics3", {"size": {"longest_edge": 10**400}}, "longest_edge"),
        ("idefics3", {"size": {"width": 10**6, "height": 10**6}}, "the limit is"),
        ("idefics3", {"size": {"width": 10**7, "height": 1}}, "the limit is"),
    ],
)
def test_invalid_kwargs_are_refused_by_name(make_processor, model_type, kwargs, message):
    with pytest.raises(LowbitError, match=message):
        make_processor(model_type, **kwargs).process_image(make_noise_image(30, 30))


@pytest.mark.parametrize(
    ("model_type", "file", "saved_config"),
    [
        ("qwen2_5_vl", "preprocessor_config", {"patch_size": 16}),
        ("qwen2_5_vl", "preprocessor_config", {"image_std": [1, 0, 1]}),
        ("qwen2_5_vl", "preprocessor_config", {"image_mean": [1, 2]}),
        ("qwen2_5_vl", "video_preprocessor_config", {"resample": 9}),
        ("idefics3", "preprocessor_config", {"max_image_size": {"longest_edge": 364}}),
        ("idefics3", "processor_config", {"image_seq_len": 64}),
    ],
)
def test_config_inconsistent_with_model_is_refused(make_processor, model_type, file, saved_config):
    with pytest.raises(LowbitError, match=f"{file}.json.*{next(iter(saved_config))}"):
        make_processor(model_type, {file: saved_config})


@for_each_family
def test_preprocessed_arrays_match_processor_output(make_processor, model_type):
    processor, images = make_processor(model_type), [make_noise_image(131, 57), make_noise_image(90, 99)]
    if model_type == "idefics3":
        data = make_idefics_reference()(images=[[image] for image in images], return_tensors="pt")
    else:
        data = Qwen2VLImageProcessorPil()(images=images, return_tensors="pt")
    ready = processor.convert_arrays(data)
    assert len({mm_item.key for mm_item in ready}) == len(ready)
    for mm_item, expected in zip(
        ready, [mm_item for image in images for mm_item in processor.process_image(image)], strict=True
    ):
        assert mm_item.grid == expected.grid
        np.testing.assert_array_equal(mm_item.patches, expected.patches, strict=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image_grid_thw": [[1, 2, 4]]}, r"need \[8, 1176\]"),
        ({"image_grid_thw": [[1, 1, 4]]}, "multiples of 2"),
        ({"image_grid_thw": [[1, -2, -2]]}, "multiples of 2"),
        ({"image_grid_thw": [[1, 2], [2]]}, "not an array"),
        ({"pixel_values": np.full((4, 1176), np.nan)}, "NaN"),
        ({"image_embeds": np.ones(1)}, "image_embeds"),
    ],
)
def test_invalid_preprocessed_arrays_are_refused(make_processor, change, message):
    with pytest.raises(LowbitError, match=message):
        make_processor("qwen2_5_vl").convert_arrays(
            {"pixel_values": np.ones((4, 1176)), "image_grid_thw": [[1, 2, 2]]} | change
        )
