"""Decoding of an image from any source to upright 8-bit RGB."""

import io
import math
import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from lowbit.core.arrays import Array
from lowbit.core.errors import LowbitError
from lowbit.core.quota import get_quota
from lowbit.media.fetch import MAX_PIXELS, MAX_SIDE, read_source

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")

_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIZE_LIMIT_HINT = f"The limit is {MAX_PIXELS:,} pixels, and {MAX_SIDE:,} on a side. Scale it down."
_PIXELS_PER_STRIP = 1 << 20

Size = tuple[int, int]
"""Width and height."""


class LoadedImage:
    """A decoded image in its stored mode and orientation, which is converted in strips so that no full copy exists."""

    def __init__(self, image: Image.Image) -> None:
        with _translate_errors():
            image.load()
            self._orientation = _read_orientation(image)
        self._image = image
        self._white_level = _find_white_level(image)
        self.size: Size = (image.height, image.width) if self._orientation >= 5 else image.size

    def resize(self, size: Size, resample: Image.Resampling) -> Image.Image:
        """Return the upright RGB image at `size`, with the values that `Image.resize` gives."""
        width, height = self.size
        new_width, new_height = size
        # Pillow resamples one axis, rounds to 8 bits and resamples the other. This is its choice of the first.
        is_vertical = height - new_height > max(2 * (width - new_width), 0)
        first_size = (width, new_height) if is_vertical else (new_width, height)
        quota = get_quota()
        quota.charge_bytes(4 * math.prod(size))
        with quota.temporary_charges():
            quota.charge_bytes(4 * math.prod(first_size))
            return self._resize_axis(first_size, resample, is_vertical=is_vertical).resize(size, resample)

    def convert(self) -> Image.Image:
        """Return the upright RGB image."""
        image = self._image
        if image.mode == "RGB" and self._orientation == 1 and not image.has_transparency_data:
            return image
        get_quota().charge_bytes(4 * image.width * image.height)
        return self._resize_axis(self.size, Image.Resampling.NEAREST, is_vertical=False)

    def _resize_axis(self, size: Size, resample: Image.Resampling, *, is_vertical: bool) -> Image.Image:
        """Resize to `size`, which differs from `self.size` only in the height if `is_vertical`, else in the width."""
        width, height = self.size
        new_width, new_height = size
        resized = Image.new("RGB", size, None)
        step = max(_PIXELS_PER_STRIP // (max(height, new_height) if is_vertical else max(width, new_width)), 1)
        for start in range(0, width if is_vertical else height, step):
            get_quota().check_cancelled()
            if is_vertical:
                strip = self._read_box(start, 0, min(start + step, width), height)
                resized.paste(strip.resize((strip.width, new_height), resample), (start, 0))
            else:
                strip = self._read_box(0, start, width, min(start + step, height))
                resized.paste(strip.resize((new_width, strip.height), resample), (0, start))
        return resized

    def _read_box(self, left: int, top: int, right: int, bottom: int) -> Image.Image:
        """Return a region of the upright RGB image."""
        width, height = self.size
        if self._orientation in (2, 3, 6, 7):
            left, right = width - right, width - left
        if self._orientation in (3, 4, 7, 8):
            top, bottom = height - bottom, height - top
        box = (top, left, bottom, right) if self._orientation >= 5 else (left, top, right, bottom)
        with _translate_errors():
            strip = _convert_to_rgb(self._image.crop(box), self._white_level)
        return strip if self._orientation == 1 else strip.transpose(_TRANSPOSE_BY_ORIENTATION[self._orientation])


def process_image[Result](source: object, process: Callable[[LoadedImage], Result]) -> Result:
    """Return `process` of the decoded `source`. What it charges to the current quota is refunded when it returns.

    `source` is a PIL image, an array, a path, bytes or a data URL. Of several frames or pages, the first is read.
    """
    quota = get_quota()
    content = _read_content(source)

    def decode() -> Result:
        with quota.temporary_charges():
            return process(LoadedImage(_open_image(content)))

    # The file is opened twice, since its inflated metadata must not stay in memory while the decoding is queued.
    decode_bytes = quota.run_work("image", 0, lambda: _estimate_decode_bytes(_open_image(content)))
    return quota.run_work("image", decode_bytes, decode)


def decode_image(source: object) -> Image.Image:
    """Return `source`, as for `process_image`, as an upright RGB image."""
    return process_image(source, LoadedImage.convert)


def _read_content(source: object) -> Image.Image | bytes:
    if isinstance(source, Image.Image):
        return source
    with _translate_errors():
        return _from_array(np.asarray(source)) if hasattr(source, "__array__") else read_source(source, "image")


def _open_image(content: Image.Image | bytes) -> Image.Image:
    with _translate_errors():
        image = Image.open(io.BytesIO(content), formats=FORMATS) if isinstance(content, bytes) else content
    check_dimensions(*image.size)
    return image


def _estimate_decode_bytes(image: Image.Image) -> int:
    """Return the size of Pillow's pixel storage plus that of the decoder's own full-size buffers."""
    bytes_per_pixel = 1 if image.mode in ("1", "L", "P") else 4
    if image.format == "WEBP":  # two canvases, and a copy as bytes
        bytes_per_pixel += 12
    elif image.format == "TIFF":  # one strip may hold the whole image, and Pillow copies it to apply an orientation
        bytes_per_pixel += 2 * max(len(image.getbands()), 2)
    elif image.format in ("JPEG", "MPO") and image.info.get("progressive"):  # all 16-bit DCT coefficients
        bytes_per_pixel += 2 * len(image.getbands())
    elif image.format in ("BMP", "GIF"):  # a run-length decoder's output, or the disposal image
        bytes_per_pixel += 2 if image.mode in ("L", "P") else 0
    return image.width * image.height * bytes_per_pixel + sum(map(sys.getsizeof, image.info.values()))


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except (LowbitError, MemoryError):
        raise
    except UnidentifiedImageError as error:
        raise LowbitError(
            f"An image is damaged, or in none of the formats {', '.join(FORMATS)}. Save it again as PNG or JPEG."
        ) from error
    except Image.DecompressionBombError as error:
        raise LowbitError(f"An image has too many pixels. {_SIZE_LIMIT_HINT}") from error
    except Exception as error:  # Pillow's readers raise almost any type for a corrupt file
        raise LowbitError(f"An image cannot be decoded: {error!s:.200}. Save it again as PNG or JPEG.") from error


def check_dimensions(width: int, height: int) -> None:
    if width < 1 or height < 1:
        raise LowbitError(f"An image or frame of {width}x{height} pixels is empty. Send one of at least 1x1.")
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise LowbitError(f"An image or frame of {width}x{height} has too many pixels. {_SIZE_LIMIT_HINT}")


def _from_array(array: Array) -> Image.Image:
    if array.ndim == 3 and array.shape[2] > 4 and array.shape[0] <= 4:
        array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    has_valid_shape = array.ndim == 2 or (array.ndim == 3 and 2 <= array.shape[2] <= 4)
    if not has_valid_shape or array.dtype.name not in ("uint8", "uint16"):
        raise LowbitError(
            f"An image array must be uint8 or uint16 of shape [height, width] or [height, width, 1 to 4], "
            f"not {array.dtype} {list(array.shape)}. Convert it, or give a PIL image."
        )
    check_dimensions(array.shape[1], array.shape[0])
    return Image.fromarray(array if array.itemsize == 1 else (array >> 8).astype(np.uint8))


def _read_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation, from 1 to 8."""
    # ImageOps.exif_transpose also rewrites the other tags, and fails on photos in which one of them is damaged.
    with suppress(SyntaxError, ValueError, struct.error):
        if (orientation := image.getexif().get(ExifTags.Base.Orientation, 1)) in _TRANSPOSE_BY_ORIENTATION:
            return int(orientation)
    return 1


def _convert_to_rgb(image: Image.Image, white_level: int) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _convert_to_8_bit_gray(image, white_level)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    foreground = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
    background = Image.new("RGB", image.size, "white")
    background.paste(foreground, mask=foreground)
    return background


def _find_white_level(image: Image.Image) -> int:
    """Return the value of white in a grayscale image of more than 8 bits. The modes I and F do not state it."""
    if image.mode not in ("I", "F"):
        return 65535
    row_count = max(_PIXELS_PER_STRIP // image.width, 1)
    boxes = ((0, top, image.width, min(top + row_count, image.height)) for top in range(0, image.height, row_count))
    extrema = np.array([(strip.min(), strip.max()) for strip in map(np.asarray, map(image.crop, boxes))])
    white_level = next((level for level in (1, 255) if extrema.max() <= level), 65535)
    if not 0 <= extrema.min() <= extrema.max() <= white_level:
        raise LowbitError(f"An image has values from {extrema.min()} to {extrema.max()}. Save it with 8 or 16 bits.")
    return white_level


def _convert_to_8_bit_gray(image: Image.Image, white_level: int) -> Image.Image:
    """Scale the values to 8 bits. Pillow's conversion clips at 255, which turns a 16-bit scan white."""
    values = np.asarray(image)
    if white_level == 65535:
        gray = (values.astype(np.uint16, copy=False) >> 8).astype(np.uint8)
    else:
        gray = np.rint(values * (255 // white_level)).astype(np.uint8)
    if "transparency" in image.info:
        gray[values == image.info["transparency"]] = 255
    return Image.fromarray(gray)
