"""Conversion of a request's images and videos to multimodal items, with their ranges in the prompt."""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lowbit.api.settings import Settings
from lowbit.core.config import Config
from lowbit.core.errors import LowbitError
from lowbit.core.machine import get_available_memory
from lowbit.core.multimodal import MultimodalItem
from lowbit.core.quota import get_quota
from lowbit.core.validation import refuse_keywords
from lowbit.engine.messages import PlaceholderRange
from lowbit.media.fetch import MAX_IMAGES, MAX_VIDEOS, MediaPolicy
from lowbit.models.vision import VisionEncoder
from lowbit.text.tokenizer import Tokenizer

_DEFAULT_LIMITS = {"image": MAX_IMAGES, "video": MAX_VIDEOS}
_MODALITY_BY_PART_TYPE = {
    "image_url": "image",
    "image": "image",
    "image_pil": "image",
    "video_url": "video",
    "video": "video",
}
_MIN_BUDGET_BYTES = 1 << 30
_MAX_PROBE_SIDE = 4096  # twice the pixels of a 300-dpi A4 scan, and more than processors keep by default


class MultimodalBudgetError(LowbitError):
    """Other requests' multimodal inputs fill the memory budget. The same request can succeed later."""


@dataclass(frozen=True)
class Media:
    """By modality, the items of each image or video. A tiled image has several."""

    items: Mapping[str, Sequence[Sequence[MultimodalItem]]]
    is_preprocessed: bool = False

    def list_items(self, modality: str) -> list[MultimodalItem]:
        return [mm_item for item in self.items.get(modality, ()) for mm_item in item]


def extract_media_parts(messages: Any) -> tuple[Any, dict[str, list[Any]]]:
    """Return the messages with each image or video part reduced to its type, and their sources by modality."""
    sources: dict[str, list[Any]] = {}

    def strip_part(part: Any) -> Any:
        name = part.get("type") if isinstance(part, Mapping) else None
        if not isinstance(name, str) or name not in _MODALITY_BY_PART_TYPE:
            return part
        source = part.get(name, part.get("url"))
        if isinstance(source, Mapping):
            source = source.get("url")
        if source is None:
            raise LowbitError(f"A part of type '{name}' has no '{name}'. Give it one, such as a data: URL.")
        sources.setdefault(_MODALITY_BY_PART_TYPE[name], []).append(source)
        return {"type": _MODALITY_BY_PART_TYPE[name]}

    def strip_message(message: Any) -> Any:
        parts = message.get("content") if isinstance(message, Mapping) else None
        return {**message, "content": list(map(strip_part, parts))} if isinstance(parts, list | tuple) else message

    return list(map(strip_message, messages)) if isinstance(messages, list | tuple) else messages, sources


class MediaReader:
    """Reads the multimodal inputs of a model with a vision encoder. Thread-safe."""

    def __init__(self, directory: Path, config: Config, vision: VisionEncoder, settings: Settings) -> None:
        from lowbit.media.processors.registry import load_processor

        self.vision = vision
        self.budget = max(get_available_memory() // 4, _MIN_BUDGET_BYTES)
        """The limit in bytes on the items of all unfinished requests."""
        self._processor = load_processor(directory, config, settings.mm_processor_kwargs)
        self._policy = MediaPolicy(settings.allowed_media_domains, settings.allowed_local_media_path)
        self._limits = _DEFAULT_LIMITS | dict(settings.limit_mm_per_prompt or {})
        self._placeholder_ids = {"image": vision.image_token_id, "video": vision.video_token_id}
        self._live_items: weakref.WeakSet[MultimodalItem] = weakref.WeakSet()
        self._lock = threading.Lock()

    def read(self, data: Any, kwargs: Any, context: int, *, urls: bool = False) -> Media:
        """Decode `multi_modal_data`. With `urls`, a string is a URL that `MediaPolicy` resolves, never a path."""
        if not isinstance(data, Mapping) or not isinstance(kwargs, Mapping | None):
            raise LowbitError("multi_modal_data and mm_processor_kwargs must be mappings, such as {'image': image}.")
        refuse_keywords("multi_modal_data", data, _DEFAULT_LIMITS)
        sources_by_modality = {
            modality: _normalize_sources(modality, value) for modality, value in data.items() if value is not None
        }
        for modality, sources in sources_by_modality.items():
            self._check_count(modality, 0 if isinstance(sources, Mapping) else len(sources))
        items: dict[str, list[list[MultimodalItem]]] = {modality: [] for modality in sources_by_modality}
        request_items: list[MultimodalItem] = []
        for modality, sources in sources_by_modality.items():
            for item in self._decode(modality, sources, kwargs, urls):
                items[modality].append(item)
                self._admit_item(item, request_items, context)
        return Media(items, any(isinstance(sources, Mapping) for sources in sources_by_modality.values()))

    def make_largest_item(self, context: int) -> MultimodalItem:
        """Return a blank item, as large as the processor and `context` allow, to measure the encoder's memory."""
        side_length = min(
            _MAX_PROBE_SIDE, (math.isqrt(context) + 1) * self.vision.merge_size * self.vision.patch_shape[-1]
        )
        return max(
            self._processor.process_image(np.zeros((side_length, side_length, 3), np.uint8)),
            key=self.vision.count_tokens,
        )

    def expand_text(self, text: str, media: Media) -> str:
        if media.is_preprocessed:  # the placeholders may be expanded already; `expand_ids` handles both cases
            return text
        return self._processor.expand_prompt(text, media.items.get("image", ()), media.items.get("video", ()))

    def expand_ids(self, ids: list[int], media: Media, tokenizer: Tokenizer | None) -> list[int]:
        """Expand the placeholders of each modality for which `ids` has exactly one per image or video."""
        for modality, items in media.items.items():
            placeholder = self._placeholder_ids[modality]
            if placeholder is None or ids.count(placeholder) != len(items):
                continue
            counts = [sum(map(self.vision.count_tokens, item)) for item in items]
            if sum(counts) == len(items):
                continue
            runs: Iterator[list[int]] = ([placeholder] * count for count in counts)
            if tokenizer and not media.is_preprocessed:
                texts = [self.expand_text(tokenizer.decode([placeholder]), Media({modality: [item]})) for item in items]
                runs = (tokenizer.encode(text, add_special_tokens=False) for text in texts)
            ids = [new for token in ids for new in (next(runs) if token == placeholder else [token])]
        return ids

    def find_placeholders(self, ids: list[int], media: Media) -> tuple[PlaceholderRange, ...]:
        """Return the range of each item in `ids`. The placeholders of a modality belong to its items in order."""
        ranges = []
        for modality, placeholder in self._placeholder_ids.items():
            mm_items = media.list_items(modality)
            stop = 0
            counts = list(map(self.vision.count_tokens, mm_items))
            num_placeholders = 0 if placeholder is None else ids.count(placeholder)
            if num_placeholders != sum(counts):
                raise LowbitError(
                    f"The prompt contains {num_placeholders} {modality} placeholder token(s) (id {placeholder}), but "
                    f"its {modality}s need {sum(counts)}. Give each {modality} its placeholder, and type none as text."
                )
            for mm_item, count in zip(mm_items, counts, strict=True):
                assert placeholder is not None
                start = ids.index(placeholder, stop)
                stop = start + count
                if ids[start:stop].count(placeholder) != count:
                    raise LowbitError(
                        f"The {modality} at token {start} of the prompt needs {count} placeholder tokens in a row. "
                        "Make the token ids and the images with the same settings."
                    )
                ranges.append(PlaceholderRange(start, stop, mm_item))
        return tuple(sorted(ranges, key=lambda placeholder_range: placeholder_range.start))

    def _decode(self, modality: str, sources: Any, kwargs: Any, urls: bool) -> Iterator[list[MultimodalItem]]:
        processor = self._processor.with_kwargs(kwargs) if kwargs else self._processor
        if isinstance(sources, Mapping):
            mm_items = processor.convert_arrays(sources)
            if any((mm_item.seconds_per_step is None) != (modality == "image") for mm_item in mm_items):
                raise LowbitError(f"multi_modal_data['{modality}'] holds arrays of another kind. Move them to its key.")
            for mm_item in mm_items:
                self.vision.check_item(mm_item)
            # Tiles do not identify their image, so only the context length limits them.
            self._check_count(modality, len(mm_items) if f"{modality}_grid_thw" in sources else 1)
            yield from ([mm_item] for mm_item in mm_items)
            return
        decode = processor.process_image if modality == "image" else processor.process_video
        for source in sources:
            with get_quota().temporary_charges():  # for the file
                item = decode(self._policy.read(source) if urls and isinstance(source, str) else source)
            yield item

    def _check_count(self, modality: str, count: int) -> None:
        if count > self._limits[modality]:
            raise LowbitError(
                f"The prompt has {count} {modality}(s), and the limit is {self._limits[modality]}. "
                "Send fewer, or raise limit_mm_per_prompt."
            )

    def _admit_item(self, item: list[MultimodalItem], request_items: list[MultimodalItem], context: int) -> None:
        """Check the limits after each image, so that a request that exceeds them decodes no more."""
        get_quota().charge_bytes(count_item_bytes(item))
        request_items += item
        hint = "Send fewer or smaller ones, or scale them down with mm_processor_kwargs."
        num_tokens = sum(map(self.vision.count_tokens, request_items))
        if num_tokens > context:
            raise LowbitError(f"The images take {num_tokens} tokens or more, but the context holds {context}. {hint}")
        if count_item_bytes(request_items) > self.budget:
            raise LowbitError(f"The images take more than {self.budget / 1e9:.1f} GB of memory. {hint}")
        with self._lock:
            used_bytes = count_item_bytes(self._live_items)
            if used_bytes + count_item_bytes(item) > self.budget:
                raise MultimodalBudgetError(
                    f"Multimodal inputs of running requests use {used_bytes / 1e9:.1f} GB of the "
                    f"{self.budget / 1e9:.1f} GB limit, and this one needs more than the rest. Retry later."
                )
            self._live_items.update(item)


def count_item_bytes(mm_items: Iterable[MultimodalItem]) -> int:
    return sum(mm_item.values.nbytes for mm_item in mm_items)


def _normalize_sources(modality: str, value: Any) -> Any:
    """Return preprocessed arrays unchanged, and anything else as a list of sources. A list of frames is one video."""
    if isinstance(value, Mapping):
        return value
    if not isinstance(value, list | tuple):
        return list(value) if getattr(value, "ndim", 0) == (4 if modality == "image" else 5) else [value]
    is_frame_list = (
        modality == "video" and value and (hasattr(value[0], "getpixel") or getattr(value[0], "ndim", 0) in (2, 3))
    )
    return [value] if is_frame_list else value
