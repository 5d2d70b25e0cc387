import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps

from lowbit.media import image as image_module
from lowbit.media.image import process_image

sizes = st.tuples(st.integers(1, 60), st.integers(1, 60))


@settings(max_examples=200)
@given(
    size=sizes,
    new_size=sizes,
    mode=st.sampled_from(["RGB", "RGBA", "LA", "L", "P"]),
    orientation=st.integers(1, 8),
    resample=st.sampled_from(Image.Resampling),
)
def test_resize_in_strips_matches_pillow(size, new_size, mode, orientation, resample):
    pixels = np.random.default_rng(0).integers(0, 256, (size[1], size[0], 4), np.uint8)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(pixels).convert(mode).save(file := io.BytesIO(), "PNG", exif=exif)
    upright = ImageOps.exif_transpose(Image.open(file)).convert("RGBA")
    expected = Image.new("RGB", upright.size, "white")
    expected.paste(upright, mask=upright)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(image_module, "_PIXELS_PER_STRIP", 200)
        actual = process_image(file.getvalue(), lambda image: image.resize(new_size, resample))
    np.testing.assert_array_equal(actual, expected.resize(new_size, resample))
