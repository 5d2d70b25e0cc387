"""Frame sampling: the frames of a video that the model gets, and the time between them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec

import numpy as np
from PIL import Image

from lowbit.core.config import Config
from lowbit.core.errors import LowbitError, format_install_hint
from lowbit.media.fetch import MAX_FRAMES, read_source
from lowbit.media.image import decode_image

MIN_FPS, MAX_FPS = 0.001, 1000.0


@dataclass(frozen=True)
class FrameSampling:
    multiple: int
    fps: float = 2.0
    num_frames: int | None = None
    min_frames: int = 4
    max_frames: int = MAX_FRAMES

    def with_config(self, config: Config) -> FrameSampling:
        rates = config.values.get("fps")
        if isinstance(rates, list) and all(rate == rates[0] for rate in rates):  # qwen-vl-utils passes one per video
            config = Config(config.origin, {**config.values, "fps": rates[0] if rates else None})
        fps = config.get("fps", float, self.fps)
        if not MIN_FPS <= fps <= MAX_FPS:
            raise config.error("fps", f"must be from {MIN_FPS:g} to {MAX_FPS:g}, not {fps:g}")
        if "fps" in config and "num_frames" in config:
            raise config.error("num_frames", "contradicts 'fps'. Give one of them")
        for key in ("num_frames", "min_frames", "max_frames"):
            if config.size(key, 1) > MAX_FRAMES:
                raise config.error(key, f"must be at most {MAX_FRAMES}")
        inherited = None if "fps" in config else self.num_frames
        count = config.size("num_frames") if "num_frames" in config else inherited
        min_frames = config.size("min_frames", self.min_frames)
        max_frames = config.size("max_frames", self.max_frames)
        return FrameSampling(self.multiple, fps, count, min_frames, max_frames)

    def count_frames(self, available: int, seconds: float) -> int:
        # The 2 ms keep a duration that the container has rounded down from losing a frame.
        requested = self.num_frames or min(max(int((seconds + 0.002) * self.fps), self.min_frames), self.max_frames)
        count = min(requested, available)
        return count - count % self.multiple or count


@dataclass(frozen=True)
class Clip:
    frames: Iterator[Image.Image]
    """Decoded lazily, so that only one is in memory at full size."""
    count: int
    seconds_per_frame: float


def sample_video(source: object, sampling: FrameSampling) -> Clip:
    """Sample a file at even intervals. A list or array of frames is used in full, at `sampling.fps`."""
    if isinstance(source, list | tuple):
        return _make_clip_from_frames(source, sampling)
    if hasattr(source, "__array__"):
        array = np.asarray(source)
        if array.ndim != 4:
            raise LowbitError(f"A video array must be [frames, height, width, channels], not {list(array.shape)}.")
        return _make_clip_from_frames(list(array), sampling)
    content = read_source(source, "video")
    if not find_spec("av"):
        raise LowbitError(f"Reading a video file needs PyAV. {format_install_hint('av', 'video')}")
    from lowbit.media.container import decode_frames, read_frame_times

    starts, seconds = read_frame_times(content)
    count = sampling.count_frames(len(starts), seconds)
    if seconds / count > 1 / MIN_FPS:
        raise LowbitError(f"A video's {count} frames would span {seconds:.0f} s. Cut it, or fix its timestamps.")
    # Sample by time, not by index, since phones and screen recorders vary their frame rate. Some round to milliseconds.
    sample_times = np.arange(count) * seconds / count + min(0.0015, seconds / len(starts) / 4)
    indices = np.searchsorted(starts, sample_times, side="right") - 1
    return Clip(decode_frames(content, indices.tolist()), count, seconds / count)


def _make_clip_from_frames(frames: Sequence[object], sampling: FrameSampling) -> Clip:
    if not 1 <= len(frames) <= MAX_FRAMES:
        raise LowbitError(f"A video needs from 1 to {MAX_FRAMES} frames, not {len(frames)}. Sample it first.")
    if len(frames) > (sampling.num_frames or sampling.max_frames):
        raise LowbitError(f"{len(frames)} frames are more than num_frames or max_frames allows. Sample them first.")
    # A list can come from a request's JSON, and `MediaPolicy` has not checked the strings in it.
    if any(isinstance(frame, str) and frame[:5].lower() != "data:" for frame in frames):
        raise LowbitError("A video's frame that is given as text must be a data: URL. Give a file as a pathlib.Path.")
    return Clip(map(decode_image, frames), len(frames), 1 / sampling.fps)
