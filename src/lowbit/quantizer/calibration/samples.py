"""A plan's calibration samples from a file, and their images."""

from collections.abc import Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from lowbit.analysis.dataset import Sample, pack_records
from lowbit.analysis.records import read_records
from lowbit.core.errors import LowbitError
from lowbit.media.processors.registry import Processor, load_processor
from lowbit.quantizer.plan import Plan
from lowbit.text.tokenizer import Tokenizer

_MIN_SAMPLES = 4
_NUM_SYNTHETIC_IMAGES = 8
_IMAGE_SIZE_IN_TOKENS = 12
_NUM_SHAPES = 300
_NUM_CONTEXT_TOKENS = 64


def read_samples(plan: Plan, path: Path) -> list[Sample]:
    """Return `plan.num_samples` samples. Unless the user set that count, a short file may give fewer."""
    directory = plan.checkpoint.directory
    tokenizer = Tokenizer.load(directory)
    if tokenizer is None:
        raise LowbitError(f"{directory} has no tokenizer, so it cannot read {path}. Omit --calibration.")
    encode_multimodal = None
    if plan.architecture.vision:
        encode_multimodal = partial(_encode_multimodal, plan, tokenizer, _load_processor(plan), path.parent)
    with closing(read_records(path, plan.options.text_column)) as records:
        all_samples = pack_records(records, tokenizer, plan.sequence_length, encode_multimodal)
        samples = list(islice(all_samples, plan.num_samples))
    min_samples = plan.options.samples or _MIN_SAMPLES
    if len(samples) < min_samples:
        raise LowbitError(
            f"{path} has too little calibration data: {len(samples)} samples of {plan.sequence_length} tokens, where "
            f"{min_samples} are needed. Pass a longer file, lower --samples or --sequence-length, or omit "
            "--calibration."
        )
    max_token_id = max(sample.tokens.max() for sample in samples)
    if max_token_id >= plan.architecture.vocab_size:
        raise LowbitError(
            f"{directory}'s tokenizer gives the id {max_token_id}, which the model lacks. Use its own tokenizer."
        )
    return samples


def add_synthetic_images(plan: Plan, samples: Sequence[Sample]) -> list[Sample]:
    """If a vision model's `samples` have no image, append samples with a generated image within their text."""
    vision = plan.architecture.vision
    if vision is None or any(sample.mm_items for sample in samples):
        return list(samples)
    processor = _load_processor(plan)
    image_size = _IMAGE_SIZE_IN_TOKENS * vision.merge_size * vision.patch_shape[-1]
    image_samples = []
    for seed, sample in enumerate(samples[:_NUM_SYNTHETIC_IMAGES]):
        image = _generate_image(np.random.default_rng(seed), image_size)
        item = processor.process_image(image)[-1]  # the last tile shows the entire image
        text = sample.tokens[sample.tokens != vision.image_token_id][:_NUM_CONTEXT_TOKENS]
        placeholders = np.full(vision.count_tokens(item), vision.image_token_id)
        image_samples.append(Sample(np.insert(text, len(text) // 2, placeholders), (item,)))
    return [*samples, *image_samples]


def _load_processor(plan: Plan) -> Processor:
    return load_processor(plan.checkpoint.directory, plan.checkpoint.config, None)


def _generate_image(rng: np.random.Generator, size: int) -> Image.Image:
    """Return overlapping shapes, which have the statistics of photographs (Lee et al. 2001, "dead leaves")."""
    image = Image.new("RGB", (size, size), "white")
    canvas = ImageDraw.Draw(image)
    tint = rng.uniform(0, 255, 3)
    for rank in range(1, _NUM_SHAPES):
        center = rng.uniform(0, size, 2)
        radii = rng.uniform(0.1, 0.6, 2) * size / rank**0.6
        channels = (0.3 * tint + rng.uniform(-30, 210) + rng.normal(0, 30, 3)).clip(0, 255)
        add_shape = canvas.ellipse if rank % 3 else canvas.rectangle
        add_shape([*(center - radii), *(center + radii)], fill=tuple(map(int, channels)))
        if rank % 10 == 0:
            canvas.text(tuple(rng.uniform(0, size, 2)), f"Item {rng.integers(10**5)}", fill="black")
    return image.filter(ImageFilter.GaussianBlur(rng.uniform(0, 1.5)))


def _encode_multimodal(
    plan: Plan,
    tokenizer: Tokenizer,
    processor: Processor,
    directory: Path,
    messages: list[Any],
    tools: list[Any] | None,
) -> Sample:
    images = []

    def extract_image(content_part: Any) -> Any:
        if not isinstance(content_part, dict) or content_part.get("type") == "text":
            return content_part
        images.append(processor.process_image(_get_image_source(content_part, directory)))
        return {"type": "image"}

    def extract_images(message: dict[str, Any]) -> dict[str, Any]:
        content = message.get("content")
        return message | {"content": list(map(extract_image, content))} if isinstance(content, list) else message

    text = tokenizer.apply_chat_template(list(map(extract_images, messages)), tools=tools, tokenize=False)
    tokens = np.array(tokenizer.encode(processor.expand_prompt(text, images, []), add_special_tokens=False), np.int32)
    items = tuple(item for tiles in images for item in tiles)
    vision = plan.architecture.vision
    assert vision is not None
    image_rows = np.flatnonzero(tokens == vision.image_token_id)
    if len(image_rows) != sum(map(vision.count_tokens, items)):
        raise LowbitError("The tokenizer does not give the model's image token for its images. Use the model's own.")
    return Sample(tokens[: image_rows[-1] + 1 + plan.sequence_length], items)


def _get_image_source(content_part: dict[str, Any], directory: Path) -> object:
    source = next(filter(None, map(content_part.get, ("image_url", "image", "url", "path"))), None)
    if isinstance(source, dict):  # OpenAI's {"url": ...}, or a Parquet image
        source = next(filter(None, map(source.get, ("url", "bytes", "path"))), None)
    if content_part.get("type") not in ("image", "image_url") or not isinstance(source, str | bytes):
        raise LowbitError(f"A content part is {content_part!r:.80}. Use text, or images with a path or a data: URL.")
    if isinstance(source, bytes) or source[:5].lower() == "data:":
        return source
    if source.lower().startswith(("http://", "https://")):
        raise LowbitError("Calibration downloads nothing. Save the image, and give its path.")
    return directory / (url2pathname(urlsplit(source).path) if source.lower().startswith("file://") else source)
