import base64
import io
import sys
import tracemalloc
from contextlib import suppress
from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from lowbit.core.errors import LowbitError
from lowbit.media import container
from lowbit.media.processors import qwen

UNNORMALIZED_CONFIG = {"preprocessor_config": {"do_normalize": False, "do_rescale": False, "min_pixels": 1}}


def make_numbered_frames(count, width=56, height=28):
    """Return frames in which frame n has the gray level 4n."""
    return [np.full((height, width, 3), 4 * number % 256, np.uint8) for number in range(count)]


def encode_video(frames, rate=10, format="mp4", codec="libx264", ticks=None, rotation=0):
    file = io.BytesIO()
    with av.open(file, "w", format=format) as output:
        options = {"crf": "2", "qmax": "2", "qmin": "1", "g": "10", "sc_threshold": str(10**9 * (codec == "mpeg4"))}
        stream = output.add_stream(codec, rate=rate, options=options)
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        stream.codec_context.pix_fmt = "gray" if codec == "gif" else "yuv420p"
        if rotation:
            stream.set_display_rotation(rotation)
        for tick, pixels in zip(ticks or range(len(frames)), frames, strict=True):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts, frame.time_base = tick, 1 / Fraction(rate)
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()


def read_frame_numbers(mm_item):
    gray_levels = mm_item.patches.reshape(mm_item.grid[0], -1, 3, 2, 14 * 14).mean((1, 2, 4))
    return np.rint(gray_levels.ravel() / 4).astype(int).tolist()


@pytest.mark.parametrize(
    ("format", "codec"),
    [
        ("mp4", "libx264"),
        ("mov", "mpeg4"),
        ("webm", "libvpx-vp9"),
        ("matroska", "libx264"),
        ("avi", "mpeg4"),
        ("avi", "libx264"),
        ("mpegts", "libx264"),
        ("gif", "gif"),
    ],
)
def test_video_samples_two_fps_from_each_container(make_processor, format, codec):
    (mm_item,) = make_processor("qwen2_5_vl", UNNORMALIZED_CONFIG).process_video(
        encode_video(make_numbered_frames(30), 10, format, codec)
    )
    assert read_frame_numbers(mm_item) == [0, 5, 10, 15, 20, 25]
    assert mm_item.grid == (3, 2, 4)
    assert mm_item.seconds_per_step == pytest.approx(1)


@settings(max_examples=30)
@given(st.integers(2, 60), st.sampled_from([1, 7, 24, Fraction(30000, 1001)]), st.sampled_from([0.5, 2, 5, 100]))
@example(29, Fraction(30000, 1001), 100)
def test_seconds_per_step_matches_sampled_frames(make_processor, length, rate, fps):
    (mm_item,) = make_processor("qwen2_5_vl", UNNORMALIZED_CONFIG, fps=fps).process_video(
        encode_video(make_numbered_frames(length), rate)
    )
    count = min(max(int(length * Fraction(fps) / rate), 4), length) // 2 * 2
    lead = Fraction(3, 2000) * rate  # in frames: each sample time is 1.5 ms late, for containers that round timestamps
    assert read_frame_numbers(mm_item) == [int(Fraction(index * length, count) + lead) for index in range(count)]
    assert mm_item.seconds_per_step == pytest.approx(float(2 * length / rate / count))


def test_variable_frame_rate_is_sampled_by_time(make_processor):
    content = encode_video(make_numbered_frames(21), format="matroska", ticks=[*range(10), 12, *range(30, 40)])
    assert read_frame_numbers(make_processor("qwen2_5_vl", UNNORMALIZED_CONFIG).process_video(content)[0]) == [
        0,
        5,
        9,
        10,
        10,
        10,
        11,
        16,
    ]


def test_trimmed_video_starts_at_first_displayed_frame(make_processor):
    processor = make_processor("qwen2_5_vl", UNNORMALIZED_CONFIG)
    hidden_start = encode_video(make_numbered_frames(23), ticks=range(-3, 20))
    assert read_frame_numbers(processor.process_video(hidden_start)[0]) == [3, 8, 13, 18]

    late_start = io.BytesIO()
    with (
        av.open(io.BytesIO(encode_video(make_numbered_frames(30), codec="mpeg4"))) as source,
        av.open(late_start, "w", "matroska") as trimmed,
    ):
        stream = trimmed.add_stream_from_template(source.streams.video[0])
        for packet in list(source.demux())[1:-1]:
            packet.stream = stream
            trimmed.mux(packet)
    assert read_frame_numbers(processor.process_video(late_start.getvalue())[0]) == [10, 15, 20, 25]


def test_frame_count_follows_config_and_kwargs(make_processor):
    content = encode_video(make_numbered_frames(40))
    processor = make_processor("qwen2_5_vl", {"video_preprocessor_config": {"num_frames": 2, "min_pixels": 1}})
    for kwargs, steps in [({}, 1), ({"fps": [5.0]}, 10), ({"fps": 5, "max_frames": 8}, 4), ({"num_frames": 10}, 5)]:
        (mm_item,) = processor.with_kwargs(kwargs).process_video(content)
        assert (mm_item.grid[0], mm_item.seconds_per_step) == (steps, pytest.approx(4 / steps))


def test_single_frame_loads_from_path_and_data_url(make_processor, tmp_path):
    processor, content = make_processor("qwen2_5_vl", UNNORMALIZED_CONFIG), encode_video(make_numbered_frames(9)[8:])
    (tmp_path / "a clip").write_bytes(content)
    for source in (tmp_path / "a clip", "data:video/mp4;base64," + base64.b64encode(content).decode()):
        assert read_frame_numbers(processor.process_video(source)[0]) == [8, 8]


def test_video_rotation_is_applied(make_processor):
    frame = np.zeros((28, 56, 3), np.uint8)
    frame[:, :28] = 255
    (mm_item,) = make_processor("qwen2_5_vl", UNNORMALIZED_CONFIG).process_video(
        encode_video([frame] * 2, rotation=-90)
    )
    assert mm_item.grid == (1, 4, 2)
    np.testing.assert_allclose(mm_item.patches.reshape(2, -1).mean(1), [255, 0], atol=3)


def test_frame_list_is_paired_in_time(make_processor):
    frames = np.random.default_rng(0).integers(0, 256, (3, 61, 95, 3), np.uint8)
    image_patches = Qwen2VLImageProcessorPil()(images=list(frames[[0, 1, 2, 2]]))["pixel_values"]
    expected = (
        np.asarray(image_patches).reshape(2, 2, 24, 3, 2, 196)[..., 0, :].transpose(0, 2, 3, 1, 4).reshape(48, -1)
    )
    processor = make_processor("qwen2_5_vl", min_pixels=1, fps=8)
    ready = {"pixel_values_videos": expected, "video_grid_thw": [[2, 4, 6]], "second_per_grid_ts": [0.25]}
    for (mm_item,) in (
        processor.process_video(frames),
        processor.process_video(list(frames)),
        processor.convert_arrays(ready),
    ):
        np.testing.assert_array_equal(mm_item.patches, expected)
        assert (mm_item.grid, mm_item.seconds_per_step) == ((2, 4, 6), 0.25)
        assert processor.expand_prompt("a<|video_pad|>b", [], [[mm_item]]) == "a" + "<|video_pad|>" * 12 + "b"


def test_frame_list_refuses_string_paths(make_processor, tmp_path):
    processor, path = make_processor("qwen2_5_vl", UNNORMALIZED_CONFIG), tmp_path / "frame.png"
    Image.fromarray(make_numbered_frames(4)[3]).save(path)
    assert read_frame_numbers(processor.process_video([path])[0]) == [3, 3]
    with pytest.raises(LowbitError, match="must be a data: URL"):
        processor.process_video([str(path)])


def test_frames_share_pixel_budget_and_decode_lazily(make_processor, monkeypatch, caplog):
    processor, content = (
        make_processor("qwen2_5_vl", fps=10),
        encode_video(make_numbered_frames(60, 336, 336), codec="mpeg4"),
    )
    monkeypatch.setattr(qwen, "MAX_SCALED_PIXELS", 60 * 30 * 30)
    tracemalloc.start()
    try:
        (mm_item,) = processor.process_video(content)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()  # or later tests would read this one's peak
    assert mm_item.grid == (30, 2, 2)
    assert peak < 10 * 336 * 336 * 3
    assert "a video from 336x336 down to 28x28" in caplog.text


@pytest.mark.parametrize(("limit", "value"), [("MAX_SOURCE_FRAMES", 9), ("MAX_SOURCE_PIXELS", 9 * 56 * 28)])
def test_long_videos_are_refused_before_decoding(monkeypatch, limit, value):
    monkeypatch.setattr(container, limit, value)
    assert len(container.read_frame_times(encode_video(make_numbered_frames(9)))[0]) == 9
    with pytest.raises(LowbitError, match="may have 9 frames"):
        container.read_frame_times(encode_video(make_numbered_frames(10)))


def test_playlist_opens_no_file_or_url(make_processor, http_server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private.ts").write_bytes(encode_video(make_numbered_frames(4), format="mpegts"))
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{http_server.url}/a.ts\n#EXT-X-ENDLIST\n"
    for text in (playlist, "ffconcat version 1.0\nfile private.ts\n"):
        with pytest.raises(LowbitError, match="unknown format"):
            make_processor("qwen2_5_vl").process_video(text.encode())
    assert http_server.requested_paths == []


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"", "damaged"),
        ([], "from 1 to 768"),
        ([None] * 769, "from 1 to 768"),
        (np.ones(3), "array"),
        (3, "not a valid video"),
    ],
)
def test_video_error_names_cause(make_processor, source, message):
    with pytest.raises(LowbitError, match=message):
        make_processor("qwen2_5_vl").process_video(source)


@given(st.sampled_from(["mp4", "matroska", "avi", "mpegts"]), st.floats(0, 1), st.none() | st.binary(max_size=4))
def test_corrupt_video_decodes_or_raises_lowbit_error(make_processor, format, fraction, noise):
    content = encode_video(make_numbered_frames(6), format=format)
    offset = int(fraction * len(content))
    content = content[:offset] + (b"" if noise is None else noise + content[offset + len(noise) :])
    with suppress(LowbitError):
        assert make_processor("qwen2_5_vl", UNNORMALIZED_CONFIG).process_video(content)[0].seconds_per_step > 0


@pytest.mark.parametrize("format", ["mp4", "avi", "mpegts"])
def test_video_opens_with_metadata_that_is_not_utf8(format):
    content = encode_video(make_numbered_frames(6), format=format)
    tag = b"FFmpeg" if format == "mpegts" else b"Lavf"  # the muxer's name
    assert tag in content
    content = content.replace(tag, b"\xe9\xff" + tag[2:])
    assert len(list(container.decode_frames(content, [0, 5]))) == 2


def test_missing_av_error_has_install_hint(make_processor, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(LowbitError, match="pip install av"):
        make_processor("qwen2_5_vl").process_video(b"any")


def test_idefics_refuses_video(make_processor):
    with pytest.raises(LowbitError, match="no video"):
        make_processor("idefics3").process_video(make_numbered_frames(2))
