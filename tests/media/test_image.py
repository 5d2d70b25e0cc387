import base64
import io
import struct
import zlib
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from lowbit.core.errors import LowbitError
from lowbit.media.image import FORMATS, decode_image

RGB = np.random.default_rng(0).integers(0, 256, (21, 34, 3), np.uint8)
GRAY = RGB[..., 0]


def encode_image(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def decode_pixels(source):
    image = decode_image(source)
    assert image.mode == "RGB"
    return np.asarray(image)


def gray_to_rgb(gray):
    return np.stack([gray] * 3, -1)


def test_decode_accepts_all_source_types(tmp_path):
    content = encode_image(Image.fromarray(RGB))
    path = tmp_path / "a photo.jpg"
    path.write_bytes(content)
    url = "data:image/jpeg;base64," + base64.b64encode(content).decode()
    arrays = [RGB, np.asfortranarray(RGB), RGB.transpose(2, 0, 1), RGB.astype(np.uint16) * 257]
    for source in (Image.open(path), path, str(path), content, bytearray(content), url, *arrays):
        np.testing.assert_array_equal(decode_pixels(source), RGB)


@pytest.mark.parametrize("format", ["PNG", "WEBP", "BMP", "TIFF"])
def test_decode_is_exact_for_lossless_formats(format):
    np.testing.assert_array_equal(decode_pixels(encode_image(Image.fromarray(RGB), format, lossless=True)), RGB)


def test_decode_converts_grayscale_and_bilevel():
    for source in (encode_image(Image.fromarray(GRAY)), GRAY, GRAY[..., None]):
        np.testing.assert_array_equal(decode_pixels(source), gray_to_rgb(GRAY))
    np.testing.assert_array_equal(
        decode_pixels(encode_image(Image.fromarray(GRAY > 127))), gray_to_rgb(GRAY > 127) * 255
    )


@pytest.mark.parametrize("format", ["PNG", "GIF"])
def test_decode_applies_palette(format):
    palette = RGB.reshape(-1, 3)[:256].copy()
    image = Image.fromarray(GRAY)
    image.putpalette(palette.tobytes())
    np.testing.assert_array_equal(decode_pixels(encode_image(image, format)), palette[GRAY])
    palette[GRAY[0, 0]] = 255
    np.testing.assert_array_equal(
        decode_pixels(encode_image(image, format, transparency=int(GRAY[0, 0]))), palette[GRAY]
    )


def test_decode_returns_first_frame_of_animation():
    content = encode_image(Image.fromarray(GRAY), "GIF", save_all=True, append_images=[Image.fromarray(~GRAY)])
    np.testing.assert_array_equal(decode_pixels(content), gray_to_rgb(GRAY))


def test_decode_converts_cmyk():
    cmyk = np.dstack([255 - RGB, np.zeros_like(GRAY)])
    np.testing.assert_array_equal(
        decode_pixels(encode_image(Image.frombytes("CMYK", (34, 21), cmyk.tobytes()), "TIFF")), RGB
    )
    orange = encode_image(Image.new("CMYK", (16, 16), (0, 127, 255, 0)), "JPEG", quality=100)
    np.testing.assert_allclose(decode_pixels(orange), np.broadcast_to([255, 128, 0], (16, 16, 3)), atol=1)


def test_decode_scales_high_bit_depth():
    gray16 = GRAY.astype(np.uint16) * 257
    images = [
        Image.fromarray(array) for array in (gray16, gray16.astype(">u2"), gray16.astype("i4"), GRAY / np.float32(255))
    ]
    for source in (encode_image(images[0]), *images, *(encode_image(image, "TIFF") for image in images)):
        np.testing.assert_array_equal(decode_pixels(source), gray_to_rgb(GRAY))
    keyed = encode_image(images[0], transparency=int(gray16[0, 0]))
    np.testing.assert_array_equal(decode_pixels(keyed), gray_to_rgb(np.where(gray16 == gray16[0, 0], 255, GRAY)))


@pytest.mark.parametrize(("format", "channels"), [("PNG", 3), ("PNG", 1), ("WEBP", 3), ("TIFF", 3)])
def test_decode_composites_transparency_over_white(format, channels):
    alpha = RGB[::-1, :, :1]
    layers = np.dstack([RGB[..., :channels], alpha])
    expected = np.broadcast_to(RGB[..., :channels] * (alpha / 255) + 255 - alpha, RGB.shape)
    for source in (layers, encode_image(Image.fromarray(layers), format, lossless=True)):
        np.testing.assert_allclose(decode_pixels(source), expected, atol=0.51)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_decode_applies_exif_orientation(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = encode_image(Image.fromarray(RGB), format, exif=exif)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(content))))
    assert expected.shape[:2] == ((34, 21) if orientation > 4 else (21, 34))
    opened = Image.open(io.BytesIO(content))
    for source in (content, opened, opened, decode_image(content)):
        np.testing.assert_array_equal(decode_pixels(source), expected)


def test_decode_ignores_corrupt_exif():
    np.testing.assert_array_equal(decode_pixels(encode_image(Image.fromarray(RGB), exif=b"Exif\0\0rubbish!")), RGB)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [(12_000, 12_000), (60_000, 60_000), (1, 100_000)])
def test_size_limit_is_checked_from_header(size):
    content = encode_image(Image.new("L", (1, 1)))
    header = b"IHDR" + struct.pack(">II", *size) + content[24:29]
    with pytest.raises(LowbitError, match="too many pixels"):
        decode_image(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"", "none of the formats"),
        (encode_image(Image.fromarray(RGB), "PPM"), "none of the formats"),
        (encode_image(Image.fromarray(RGB))[:500], "truncated"),
        (encode_image(Image.fromarray(RGB), "JPEG")[:-200], "truncated"),
        ("absent.png", "absent.png"),
        (None, "NoneType"),
        (RGB / 255, "uint8"),
        (RGB[None], "shape"),
        (Image.new("RGB", (0, 5)), "empty"),
        (Image.new("F", (2, 2), -1), "values from"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_decode_error_names_cause(source, message):
    with pytest.raises(LowbitError, match=message):
        decode_image(source)


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(FORMATS), st.integers(0, 150), st.binary(min_size=1, max_size=2))
def test_corrupt_image_decodes_or_raises_lowbit_error(format, offset, noise):
    content = bytearray(encode_image(Image.fromarray(RGB), format))
    content[offset : offset + len(noise)] = noise
    with suppress(LowbitError):
        assert decode_image(content).mode == "RGB"
