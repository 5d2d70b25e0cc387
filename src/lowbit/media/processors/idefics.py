"""Idefics3 and SmolVLM split an image into square tiles, and append the entire image resized to one more tile."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from lowbit.core.arrays import Array, round_up
from lowbit.core.config import Config
from lowbit.core.errors import LowbitError
from lowbit.core.multimodal import MultimodalItem
from lowbit.core.quota import get_quota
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

_PLACEHOLDER = "<image>"
_IMAGE_DELIMITER = "<fake_token_around_image>"
_MAX_EDGE = 4096
_NO_VIDEO_MESSAGE = "This model takes images but no video. Send some frames as images, or use a Qwen2.5-VL model."


@dataclass(frozen=True, eq=False)
class Tile(MultimodalItem):
    row: int = 0
    column: int = 0


@dataclass(frozen=True, eq=False)
class IdeficsProcessor:
    layout: PatchLayout
    levels: Array
    resample: Image.Resampling
    tile: int
    size: int | tuple[int, int]
    """The longest edge, or width and height."""
    do_resize: bool = True
    do_image_splitting: bool = True

    @classmethod
    def load(cls, directory: Path, config: Config) -> IdeficsProcessor:
        vision_config = config.section("vision_config")
        layout = PatchLayout(vision_config.size("patch_size", 32), config.size("scale_factor", 2))
        tile = vision_config.size("image_size", 224)
        if tile % layout.token_side:
            raise vision_config.error(
                "image_size", f"must be a multiple of patch_size * scale_factor, {layout.token_side}"
            )
        saved_config = read_processor_config(directory, "image_processor", "preprocessor_config.json")
        check_matches_model(saved_config.section("max_image_size"), "longest_edge", tile)
        tokens = (tile // layout.token_side) ** 2
        check_matches_model(Config.read_if_present(directory / "processor_config.json"), "image_seq_len", tokens)
        levels = read_levels(saved_config, [0.5] * 3, [0.5] * 3)
        return cls(layout, levels, read_filter(saved_config, Image.Resampling.LANCZOS), tile, 4 * tile)._apply_config(
            saved_config
        )

    def with_kwargs(self, kwargs: Mapping[str, Any] | None) -> IdeficsProcessor:
        return self._apply_config(read_kwargs(kwargs, ("size", "do_image_splitting", "do_resize")))

    def _apply_config(self, config: Config) -> IdeficsProcessor:
        edges = config.section("size")
        size = self.size
        check_keys(edges, ("longest_edge", "height", "width"))
        if "longest_edge" in edges:
            size = edges.size("longest_edge")
            if size > 2**16:
                raise edges.error("longest_edge", f"is far past the {_MAX_EDGE} pixels that the model takes")
        elif edges.values:
            size = edges.size("width"), edges.size("height")
            check_scaled_size(*size, "size")
        do_resize = config.get("do_resize", bool, self.do_resize)
        do_image_splitting = config.get("do_image_splitting", bool, self.do_image_splitting)
        return replace(self, size=size, do_resize=do_resize, do_image_splitting=do_image_splitting)

    def process_image(self, source: object) -> list[MultimodalItem]:
        return process_image(source, lambda image: self._patchify_image(self._resize_image(image)))

    def _resize_image(self, image: LoadedImage) -> Image.Image:
        fitted = self._compute_resized_size(*image.size) if self.do_resize else image.size
        canvas = self._round_up_to_tiles(*fitted) if self.do_image_splitting else (self.tile, self.tile)
        check_scaled_size(*canvas, "size")
        effective_size = min(fitted, canvas, key=max)
        if max(effective_size) < max(image.size):
            warn_about_downscaling(
                "an image", image.size, effective_size, "See size and do_image_splitting in mm_processor_kwargs."
            )
        if fitted == image.size:
            return image.resize(canvas, self.resample)
        # The model was trained on images that had been resampled at each of these steps.
        return LoadedImage(image.resize(fitted, self.resample)).resize(canvas, self.resample)

    def _patchify_image(self, image: Image.Image) -> list[MultimodalItem]:
        get_quota().charge_bytes(image.width * image.height * PATCHIFY_BYTES_PER_PIXEL)
        global_pixels = np.asarray(image.resize((self.tile, self.tile), self.resample))
        global_tile = self.layout.make_item(global_pixels[None], self.levels)
        return (
            [*self._split_into_tiles(np.asarray(image)), global_tile] if max(image.size) > self.tile else [global_tile]
        )

    def _split_into_tiles(self, pixels: Array) -> list[Tile]:
        return [
            Tile(**vars(self.layout.make_item(tile[None], self.levels)), row=row, column=column)
            for row, strip in enumerate(np.vsplit(pixels, len(pixels) // self.tile), 1)
            for column, tile in enumerate(np.hsplit(strip, strip.shape[1] // self.tile), 1)
        ]

    def _compute_resized_size(self, width: int, height: int) -> tuple[int, int]:
        if isinstance(self.size, tuple):
            return self.size
        is_landscape = width >= height
        width, height = _scale_longest_edge(width, height, self.size)
        if is_landscape:
            height = max(round_up(height, 2), 1)
        else:
            width = max(round_up(width, 2), 1)
        if max(width, height) > _MAX_EDGE:
            width, height = _scale_longest_edge(width, height, _MAX_EDGE)
        return max(width, 1), max(height, 1)

    def _round_up_to_tiles(self, width: int, height: int) -> tuple[int, int]:
        width, height = _scale_longest_edge(width, height, round_up(max(width, height), self.tile))
        return round_up(max(width, 1), self.tile), round_up(max(height, 1), self.tile)

    def process_video(self, source: object) -> list[MultimodalItem]:
        raise LowbitError(_NO_VIDEO_MESSAGE)

    def convert_arrays(self, data: Mapping[str, Any]) -> list[MultimodalItem]:
        arrays = copy_preprocessed_arrays(data, ["pixel_values"], ["pixel_attention_mask"])
        values = arrays["pixel_values"]
        shape = (3, self.tile, self.tile)
        if values.shape[-3:] != shape:
            raise LowbitError(f"'pixel_values' must be tiles of shape {list(shape)}, not {list(values.shape)}.")
        # transformers pads a batch with tiles of zeros.
        tiles = [tile.transpose(1, 2, 0)[None] for tile in values.reshape(-1, *shape) if tile.any()]
        mask = arrays.get("pixel_attention_mask")
        if mask is not None and np.count_nonzero(mask) != len(tiles) * self.tile**2:
            raise LowbitError("'pixel_attention_mask' hides parts of tiles, which is not supported. Give whole tiles.")
        width = 3 * self.layout.patch_size**2
        return [
            make_preprocessed_item(self.layout.patchify(tile).reshape(-1, width), self.layout.compute_grid(tile))
            for tile in tiles
        ]

    def expand_prompt(
        self, text: str, images: Sequence[Sequence[MultimodalItem]], videos: Sequence[Sequence[MultimodalItem]]
    ) -> str:
        if videos:
            raise LowbitError(_NO_VIDEO_MESSAGE)
        return expand_placeholders(
            text, _PLACEHOLDER, [self._format_image_tokens(mm_items) for mm_items in images], "image"
        )

    def _format_image_tokens(self, mm_items: Sequence[MultimodalItem]) -> str:
        tile_tokens = _PLACEHOLDER * (self.tile // self.layout.token_side) ** 2
        tiles = [mm_item for mm_item in mm_items if isinstance(mm_item, Tile)]
        lines = [
            "".join(f"{_IMAGE_DELIMITER}<row_{row}_col_{tile.column}>{tile_tokens}" for tile in line) + "\n"
            for row, line in groupby(tiles, lambda tile: tile.row)
        ]
        return (
            "".join(lines) + ("\n" if lines else "") + f"{_IMAGE_DELIMITER}<global-img>{tile_tokens}{_IMAGE_DELIMITER}"
        )


def _scale_longest_edge(width: int, height: int, edge: int) -> tuple[int, int]:
    """Scale the longest side to `edge`. This rounds as transformers does, since a pixel can add a row of tiles."""
    ratio = width / height
    return (edge, int(edge / ratio)) if width >= height else (int(edge * ratio), edge)
