"""Qwen2.5-VL keeps an image or a video near its original size, rounded to whole tokens."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from lowbit.core.arrays import Array, round_up
from lowbit.core.config import Config
from lowbit.core.errors import LowbitError
from lowbit.core.multimodal import MultimodalItem
from lowbit.core.quota import get_quota
from lowbit.media.fetch import MAX_SCALED_PIXELS
from lowbit.media.image import LoadedImage, process_image
from lowbit.media.options import check_keys, read_kwargs, read_processor_config
from lowbit.media.patches import (
    PATCHIFY_BYTES_PER_PIXEL,
    PatchLayout,
    check_matches_model,
    check_scaled_size,
    copy_preprocessed_arrays,
    make_preprocessed_item,
    read_filter,
    read_levels,
    warn_about_downscaling,
)
from lowbit.media.placeholders import expand_placeholders
from lowbit.media.video import MAX_FPS, MIN_FPS, FrameSampling, sample_video

_CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
_CLIP_STD = (0.26862954, 0.26130258, 0.27577711)
_MAX_ASPECT_RATIO = 200
_KWARGS = ("min_pixels", "max_pixels", "size", "do_resize", "fps", "num_frames", "min_frames", "max_frames")


@dataclass(frozen=True, eq=False)
class ImageTransform:
    """The resizing and normalization of an image, or of each frame of a video."""

    levels: Array
    resample: Image.Resampling
    min_pixels: int
    max_pixels: int
    do_resize: bool = True

    @classmethod
    def read(cls, saved_config: Config, layout: PatchLayout, min_pixels: int, max_pixels: int) -> ImageTransform:
        check_matches_model(saved_config, "patch_size", layout.patch_size)
        check_matches_model(saved_config, "merge_size", layout.merge_size)
        check_matches_model(saved_config, "temporal_patch_size", layout.depth)
        levels = read_levels(saved_config, _CLIP_MEAN, _CLIP_STD)
        return cls(levels, read_filter(saved_config, Image.Resampling.BICUBIC), min_pixels, max_pixels).with_config(
            saved_config
        )

    def with_config(self, config: Config) -> ImageTransform:
        """Return a copy with the settings of `config`. A bound in it overrides an inherited one that contradicts it."""
        check_keys(config.section("size"), ("shortest_edge", "longest_edge", "min_pixels", "max_pixels"))
        min_pixels = _read_area_bound(config, "min_pixels", "shortest_edge")
        max_pixels = _read_area_bound(config, "max_pixels", "longest_edge")
        if min_pixels and min_pixels > min(max_pixels or min_pixels, MAX_SCALED_PIXELS):
            raise config.error("min_pixels", f"must not be above max_pixels, nor above {MAX_SCALED_PIXELS:,}")
        max_pixels = max_pixels or max(self.max_pixels, min_pixels or 0)
        min_pixels = min_pixels or min(self.min_pixels, max_pixels)
        return replace(
            self, min_pixels=min_pixels, max_pixels=max_pixels, do_resize=config.get("do_resize", bool, self.do_resize)
        )

    def compute_size(self, kind: str, size: tuple[int, int], token_side: int, frames: int = 1) -> tuple[int, int]:
        """Return the nearest width and height that are multiples of `token_side`, with an area within the bounds."""
        width, height = size
        if max(size) > _MAX_ASPECT_RATIO * min(size):
            raise LowbitError(
                f"The aspect ratio of {kind} of {width}x{height} pixels is past the model's limit of "
                f"{_MAX_ASPECT_RATIO} to 1. Crop it or pad it."
            )
        max_frame_pixels = MAX_SCALED_PIXELS // frames
        if not self.do_resize:
            if width % token_side or height % token_side or width * height > max_frame_pixels:
                raise LowbitError(
                    f"With do_resize off, {kind} needs sides that are multiples of {token_side} and at most "
                    f"{max_frame_pixels:,} pixels, not {width}x{height}. Turn do_resize on."
                )
            return size
        max_pixels = min(self.max_pixels, max_frame_pixels)
        min_pixels = min(self.min_pixels, max_pixels)
        num_columns, num_rows = round(width / token_side), round(height / token_side)
        if num_columns * num_rows * token_side**2 > max_pixels:
            downscale = math.sqrt(width * height / max_pixels)
            num_columns, num_rows = (max(math.floor(side / downscale / token_side), 1) for side in size)
            hint = "See max_pixels" + (" and fps" if frames > 1 else "") + " in mm_processor_kwargs."
            warn_about_downscaling(kind, size, (num_columns * token_side, num_rows * token_side), hint)
        elif num_columns * num_rows * token_side**2 < min_pixels:
            upscale = math.sqrt(min_pixels / (width * height))
            num_columns, num_rows = (math.ceil(side * upscale / token_side) for side in size)
        return num_columns * token_side, num_rows * token_side


@dataclass(frozen=True, eq=False)
class QwenProcessor:
    layout: PatchLayout
    images: ImageTransform
    frames: ImageTransform
    sampling: FrameSampling

    @classmethod
    def load(cls, directory: Path, config: Config) -> QwenProcessor:
        vision_config = config.section("vision_config")
        layout = PatchLayout(
            vision_config.size("patch_size", 14),
            vision_config.size("spatial_merge_size", 2),
            vision_config.size("temporal_patch_size", 2),
        )
        image = read_processor_config(directory, "image_processor", "preprocessor_config.json")
        video = read_processor_config(
            directory, "video_processor", "video_preprocessor_config.json", "preprocessor_config.json"
        )
        token_pixels = layout.token_side**2
        return cls(
            layout,
            ImageTransform.read(image, layout, 4 * token_pixels, 1280 * token_pixels),
            ImageTransform.read(video, layout, 128 * token_pixels, 768 * token_pixels),
            FrameSampling(layout.depth).with_config(video),
        )

    def with_kwargs(self, kwargs: Mapping[str, Any] | None) -> QwenProcessor:
        config = read_kwargs(kwargs, _KWARGS)
        return QwenProcessor(
            self.layout,
            self.images.with_config(config),
            self.frames.with_config(config),
            self.sampling.with_config(config),
        )

    def process_image(self, source: object) -> list[MultimodalItem]:
        return process_image(source, self._patchify_image)

    def _patchify_image(self, image: LoadedImage) -> list[MultimodalItem]:
        size = self.images.compute_size("an image", image.size, self.layout.token_side)
        check_scaled_size(*size, "min_pixels")
        resized = image.resize(size, self.images.resample)
        get_quota().charge_bytes(math.prod(size) * PATCHIFY_BYTES_PER_PIXEL)
        return [self.layout.make_item(np.asarray(resized)[None], self.images.levels)]

    def process_video(self, source: object) -> list[MultimodalItem]:
        return get_quota().run_work("video", 0, partial(self._read_video, source))

    def _read_video(self, source: object) -> list[MultimodalItem]:
        quota = get_quota()
        clip = sample_video(source, self.sampling)
        count = round_up(clip.count, self.layout.depth)
        for index, frame in enumerate(clip.frames):
            quota.check_cancelled()
            if index == 0:
                size = self.frames.compute_size("a video", frame.size, self.layout.token_side, count)
                quota.charge_bytes(count * size[0] * size[1] * PATCHIFY_BYTES_PER_PIXEL)
                pixels = np.empty((count, size[1], size[0], 3), np.uint8)
            pixels[index] = np.asarray(frame.resize(size, self.frames.resample))
        pixels[clip.count :] = pixels[clip.count - 1]
        return [self.layout.make_item(pixels, self.frames.levels, self.layout.depth * clip.seconds_per_frame)]

    def convert_arrays(self, data: Mapping[str, Any]) -> list[MultimodalItem]:
        video = "pixel_values_videos" in data
        names = ["pixel_values_videos", "video_grid_thw"] if video else ["pixel_values", "image_grid_thw"]
        arrays = copy_preprocessed_arrays(data, names, ["second_per_grid_ts"] if video else [])
        rows = arrays[names[0]]
        grids = np.atleast_2d(arrays[names[1]])
        merge_size = self.layout.merge_size
        width = 3 * self.layout.depth * self.layout.patch_size**2
        if (
            grids.shape[1:] != (3,)
            or not grids.size
            or (grids < 1).any()
            or (grids % (1, merge_size, merge_size)).any()
        ):
            raise LowbitError(
                f"'{names[1]}' must hold (t, h, w) for each image, with h and w multiples of {merge_size}."
            )
        shapes = [(int(t), int(h), int(w)) for t, h, w in grids]
        counts = [math.prod(shape) for shape in shapes]
        if rows.shape != (sum(counts), width):
            raise LowbitError(
                f"'{names[0]}' has the shape {list(rows.shape)}, but '{names[1]}' and the model need "
                f"{[sum(counts), width]}. Preprocess with this model's settings."
            )
        steps: Sequence[float | None] = (
            self._read_seconds_per_step(arrays, len(shapes)) if video else [None] * len(shapes)
        )
        return list(map(make_preprocessed_item, np.split(rows, np.cumsum(counts)[:-1]), shapes, steps))

    def _read_seconds_per_step(self, arrays: Mapping[str, Array], count: int) -> list[float]:
        depth = self.layout.depth
        steps = arrays.get("second_per_grid_ts", np.full(count, depth / self.sampling.fps)).ravel()
        if len(steps) != count or not ((depth / MAX_FPS <= steps) & (steps <= depth / MIN_FPS)).all():
            raise LowbitError(
                f"'second_per_grid_ts' must hold one number from {depth / MAX_FPS:g} to {depth / MIN_FPS:g} a video."
            )
        return [float(step) for step in steps]

    def expand_prompt(
        self, text: str, images: Sequence[Sequence[MultimodalItem]], videos: Sequence[Sequence[MultimodalItem]]
    ) -> str:
        for kind, items in (("image", images), ("video", videos)):
            placeholder = f"<|{kind}_pad|>"
            counts = [sum(math.prod(mm_item.grid) for mm_item in item) // self.layout.merge_size**2 for item in items]
            text = expand_placeholders(text, placeholder, [placeholder * count for count in counts], kind)
        return text


def _read_area_bound(config: Config, name: str, edge: str) -> int | None:
    """Return a bound on the area, which has had three keys. The values of the 'edge' keys are areas too."""
    size = config.section("size")
    for section, key in ((config, name), (size, edge), (size, name)):
        if key in section:
            return section.size(key)
    return None
