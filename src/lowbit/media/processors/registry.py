"""Each model's preprocessing, behind one interface."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from lowbit.core.config import Config
from lowbit.core.multimodal import MultimodalItem
from lowbit.media.processors.idefics import IdeficsProcessor
from lowbit.media.processors.qwen import QwenProcessor


class Processor(Protocol):
    """Immutable, so threads may share one. A `MultimodalItem` stands for one run of placeholder tokens."""

    def process_image(self, source: object) -> list[MultimodalItem]:
        """Preprocess a PIL image, an array, a path, bytes or a data URL."""

    def process_video(self, source: object) -> list[MultimodalItem]:
        """Preprocess a path, bytes, a data URL, or frames as a list or an array."""

    def convert_arrays(self, data: Mapping[str, Any]) -> list[MultimodalItem]:
        """Convert the arrays that transformers' processor returns."""

    def with_kwargs(self, kwargs: Mapping[str, Any] | None) -> Processor:
        """Return a copy in which these `mm_processor_kwargs` override its settings."""

    def expand_prompt(
        self, text: str, images: Sequence[Sequence[MultimodalItem]], videos: Sequence[Sequence[MultimodalItem]]
    ) -> str:
        """Replace the single placeholder of each image and video by all of its tokens."""


def load_processor(directory: Path, config: Config, kwargs: Mapping[str, Any] | None) -> Processor:
    model_type = config.get("model_type", str)
    if model_type == "qwen2_5_vl":
        return QwenProcessor.load(directory, config).with_kwargs(kwargs)
    if model_type == "idefics3":
        return IdeficsProcessor.load(directory, config).with_kwargs(kwargs)
    raise config.error("model_type", f"is {model_type!r}, which takes no images. Use a qwen2_5_vl or idefics3 model")
