"""Conversion of 8-bit pixels to the normalized patches that a vision encoder reads."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from lowbit.core.arrays import Array
from lowbit.core.config import Config
from lowbit.core.errors import LowbitError
from lowbit.core.machine import reserve_memory
from lowbit.core.multimodal import MultimodalItem
from lowbit.media.fetch import MAX_SCALED_PIXELS

logger = logging.getLogger("lowbit")

PATCHIFY_BYTES_PER_PIXEL = 9
"""The workspace of `PatchLayout.make_item`: its input, a reordered copy and its result."""


@dataclass(frozen=True)
class PatchLayout:
    patch_size: int
    """The side length of a patch, in pixels."""
    merge_size: int
    """The side length of the square of patches that becomes one token."""
    depth: int = 1
    """The number of frames in a patch."""

    @property
    def token_side(self) -> int:
        return self.patch_size * self.merge_size

    def compute_grid(self, frames: Array) -> tuple[int, int, int]:
        return max(len(frames) // self.depth, 1), frames.shape[1] // self.patch_size, frames.shape[2] // self.patch_size

    def patchify(self, frames: Array) -> Array:
        """Reshape [frames, height, width, 3] to [patches, 3, time, patch * patch]. A single frame has time 1."""
        t, h, w = self.compute_grid(frames)
        patch_size, merge_size = self.patch_size, self.merge_size
        split = frames.reshape(
            t, -1, h // merge_size, merge_size, patch_size, w // merge_size, merge_size, patch_size, 3
        )
        return np.ascontiguousarray(split.transpose(0, 2, 5, 3, 6, 8, 1, 4, 7)).reshape(t * h * w, 3, -1, patch_size**2)

    def make_item(self, frames: Array, levels: Array, seconds_per_step: float | None = None) -> MultimodalItem:
        """Return the item for uint8 `frames`: one, or a multiple of `depth`. `levels` comes from `read_levels`."""
        patches = self.patchify(frames)
        # malloc would keep freed images in the heap of each thread that ever made one.
        pixels = reserve_memory(patches.nbytes, huge_pages=False).reshape(patches.shape)
        pixels[:] = patches
        key = _compute_key((self, frames.shape, seconds_per_step), levels, pixels)
        return MultimodalItem(pixels, self.compute_grid(frames), key, seconds_per_step, levels, self.depth)


def make_preprocessed_item(
    rows: Array, grid: tuple[int, int, int], seconds_per_step: float | None = None
) -> MultimodalItem:
    return MultimodalItem(rows, grid, _compute_key((rows.shape, grid, seconds_per_step), rows), seconds_per_step)


def copy_preprocessed_arrays(
    data: Mapping[str, Any], required: Sequence[str], optional: Sequence[str]
) -> dict[str, Array]:
    """Return float32 copies, so that a caller who reuses an array cannot change the data behind a cache key."""
    if not set(required) <= set(data) <= {*required, *optional}:
        raise LowbitError(f"Preprocessed images need the keys {list(required)}, not {list(data)!r:.200}.")
    arrays = {}
    for name, value in data.items():
        try:
            arrays[name] = np.asarray(value).astype(np.float32, order="C")
        except (TypeError, ValueError, RuntimeError, OverflowError) as error:
            raise LowbitError(f"'{name}' is not an array of numbers ({error!s:.200}). Give a NumPy array.") from error
        if not np.isfinite(arrays[name]).all():
            raise LowbitError(f"'{name}' contains NaN or infinity. Preprocess the image again.")
    return arrays


def read_levels(config: Config, mean: Sequence[float], std: Sequence[float]) -> Array:
    """Return float32 [3, 256]: the normalized value of each uint8 value in each channel."""
    factor = config.get("rescale_factor", float, 1 / 255) if config.get("do_rescale", bool, True) else 1.0
    levels = np.tile(np.arange(256) * factor, (3, 1)).astype(np.float32)
    if not config.get("do_normalize", bool, True):
        return levels
    divisors = _read_channel_values(config, "image_std", std)
    if not divisors.all():
        raise config.error("image_std", "must not be 0")
    return (levels - _read_channel_values(config, "image_mean", mean)) / divisors


def read_filter(config: Config, default: Image.Resampling) -> Image.Resampling:
    filter_id = config.get("resample", int, default.value)
    if filter_id not in list(Image.Resampling):
        raise config.error("resample", f"must be one of Pillow's filters, 0 to 5, not {filter_id}")
    return Image.Resampling(filter_id)


def check_matches_model(config: Config, key: str, expected: int) -> None:
    if config.size(key, expected) != expected:
        raise config.error(key, f"is {config.size(key)}, but the model in config.json needs {expected}. Fix it")


def check_scaled_size(width: int, height: int, setting: str) -> None:
    if width * height > MAX_SCALED_PIXELS:
        raise LowbitError(
            f"An image would reach the model at {width}x{height} pixels, and the limit is {MAX_SCALED_PIXELS:,}. "
            f"Lower {setting} in mm_processor_kwargs."
        )


def warn_about_downscaling(kind: str, before: tuple[int, int], after: tuple[int, int], hint: str) -> None:
    logger.warning("Scaled %s from %dx%d down to %dx%d, so small text may be lost. %s", kind, *before, *after, hint)


def _read_channel_values(config: Config, key: str, default: Sequence[float]) -> Array:
    value = config.values[key] if key in config else list(default)
    values = value if isinstance(value, list) else [value] * 3
    if len(values) != 3 or None in values:
        raise config.error(key, "must be one number or three")
    return np.array([[Config(config.origin, {key: item}).get(key, float)] for item in values], np.float32)


def _compute_key(settings: object, *arrays: Array) -> bytes:
    digest = hashlib.sha256(repr(settings).encode())
    for array in arrays:
        digest.update(array.data)
    return digest.digest()
