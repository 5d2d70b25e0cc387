"""Video files, read with PyAV from memory."""

from __future__ import annotations

import io
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import dropwhile

import av
import numpy as np
from av.container import InputContainer
from av.video.stream import VideoStream
from PIL import Image

from lowbit.core.arrays import Array
from lowbit.core.errors import LowbitError
from lowbit.core.quota import get_quota
from lowbit.media.fetch import MAX_PIXELS, MAX_SOURCE_FRAMES, MAX_SOURCE_PIXELS
from lowbit.media.image import check_dimensions

# FFmpeg also reads playlists and scripts, which name other files and URLs. Those formats and all protocols are off.
_CONTAINER_OPTIONS = {"format_whitelist": "mov,matroska,avi,mpegts,gif", "protocol_whitelist": "none"}
_DECODER_OPTIONS = {"max_pixels": str(MAX_PIXELS)}
_MAX_THREADS = 8
_MAX_THREADED_PIXELS = 2560 * 1440  # of a frame, since each thread holds one
_MAX_REFERENCE_FRAMES = 17  # in H.264 and HEVC, the current one included
_MAX_REFERENCE_PIXELS = 7 * 8192 * 4352  # at their highest levels
_RGB_BYTES_PER_PIXEL = 11  # an array, an image and its rotation
_FORMAT_HINT = "Save it again as MP4, MOV, WebM, MKV, AVI, MPEG-TS or GIF."


def read_frame_times(content: bytes) -> tuple[Array, float]:
    """Return the start time of each frame and the end time of the last, in seconds from the first.

    Packets are counted without decoding them, since the headers of recordings often hold no length or a wrong one.
    """
    with _open_container(content) as (container, stream):
        width, height = stream.codec_context.width, stream.codec_context.height
        check_dimensions(width, height)
        limit = min(MAX_SOURCE_FRAMES, MAX_SOURCE_PIXELS // (width * height))
        spans = []
        for packet_index, packet in enumerate(_iter_packets(container, stream)):
            if packet_index > limit:
                raise LowbitError(f"A video of {width}x{height} may have {limit:,} frames. Cut it or scale it down.")
            start = packet.dts if packet.pts is None else packet.pts
            if packet.size and not packet.is_discard and start is not None:
                spans.append((start, packet.duration or 0))
        time_base = float(stream.time_base or 0)
    if not spans:
        raise LowbitError(f"A video holds no frames. {_FORMAT_HINT}")
    spans.sort()
    starts = np.array([start - spans[0][0] for start, _ in spans], np.float64) * time_base
    last_duration = spans[-1][1] * time_base or (starts[-1] / (len(starts) - 1) if len(starts) > 1 else 1.0)
    if starts[-1] + last_duration <= 0:
        raise LowbitError(f"A video's frames have no times. {_FORMAT_HINT}")
    return starts, float(starts[-1] + last_duration)


def decode_frames(content: bytes, indices: Sequence[int]) -> Iterator[Image.Image]:
    """Yield the upright frames at `indices`, which are sorted and may repeat."""
    repeats = Counter(indices)
    with _open_container(content) as (container, stream):
        codec = stream.codec_context
        quota = get_quota()
        size = codec.width * codec.height
        codec.thread_type = "AUTO" if size <= _MAX_THREADED_PIXELS else "SLICE"
        codec.thread_count = _MAX_THREADS
        codec.options = dict(_DECODER_OPTIONS)
        charged_bytes = _estimate_decoder_bytes(size, codec.format)
        quota.charge_bytes(charged_bytes)
        decoded_pixels = 0
        frames = (frame for packet in _iter_packets(container, stream) for frame in stream.decode(packet))
        for index, frame in enumerate(frames):
            # The frame size may change within a stream. Charging also raises if the client has disconnected.
            extra_bytes = max(_estimate_decoder_bytes(frame.width * frame.height, frame.format) - charged_bytes, 0)
            quota.charge_bytes(extra_bytes)
            charged_bytes += extra_bytes
            decoded_pixels += max(frame.width * frame.height, size)
            if decoded_pixels > MAX_SOURCE_PIXELS:
                raise LowbitError("A video's frames grow past the size in its header. Cut it or scale it down.")
            if index in repeats:
                image = Image.fromarray(frame.to_ndarray(format="rgb24"))
                yield from [image.rotate(frame.rotation, expand=True) if frame.rotation else image] * repeats[index]
            if index == indices[-1]:
                return
    raise LowbitError(f"A video is damaged: some of its frames cannot be decoded. {_FORMAT_HINT}")


def _estimate_decoder_bytes(pixel_count: int, pixel_format: av.VideoFormat | None) -> int:
    frame_count = _MAX_REFERENCE_FRAMES + (_MAX_THREADS if pixel_count <= _MAX_THREADED_PIXELS else 0)
    bits_per_pixel = pixel_format.padded_bits_per_pixel if pixel_format else 32
    frame_bytes = min(pixel_count * frame_count, _MAX_REFERENCE_PIXELS) * bits_per_pixel // 8
    return frame_bytes + pixel_count * _RGB_BYTES_PER_PIXEL


def _iter_packets(container: InputContainer, stream: VideoStream) -> Iterator[av.Packet[VideoStream]]:
    """Skip to the first keyframe, since a recorded stream may start with frames whose references are missing."""
    return dropwhile(lambda packet: not packet.is_keyframe, container.demux(stream))


@contextmanager
def _open_container(content: bytes) -> Iterator[tuple[InputContainer, VideoStream]]:
    try:
        with av.open(
            io.BytesIO(content), "r", options=_DECODER_OPTIONS, container_options=_CONTAINER_OPTIONS
        ) as container:
            stream = container.streams.best("video")
            if not isinstance(stream, VideoStream) or not stream.codec_context:
                raise LowbitError(f"A video file holds no images that can be decoded. {_FORMAT_HINT}")
            yield container, stream
    except (av.FFmpegError, OSError, ValueError, OverflowError) as error:
        reason = getattr(error, "strerror", error)
        raise LowbitError(f"A video is damaged or in an unknown format ({reason}). {_FORMAT_HINT}") from error
