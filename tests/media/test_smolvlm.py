"""Vision on real weights."""

import base64
import io

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont
from transformers import AutoTokenizer, Idefics3Processor
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from lowbit import LLM, SamplingParams
from lowbit.core.config import Config
from lowbit.formats.hub import resolve_model_directory
from lowbit.media.processors.registry import load_processor
from lowbit.text.tokenizer import Tokenizer

pytestmark = pytest.mark.hub

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def draw_word(word, size=(512, 512)):
    """Return black text on a transparent background, which is legible only if composited over white."""
    image = Image.new("RGBA", size)
    ImageDraw.Draw(image).text((size[0] / 2, size[1] / 2), word, "black", ImageFont.load_default(90), anchor="mm")
    return image


def draw_circle(color):
    image = Image.new("RGB", (300, 300), "white")
    ImageDraw.Draw(image).ellipse((40, 40, 260, 260), color)
    return image


def generate_answer(llm, image, question):
    file = io.BytesIO()
    image.save(file, "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    [result] = llm.chat([{"role": "user", "content": content}], SamplingParams(temperature=0, max_tokens=12))
    return result.outputs[0].text.lower()


def test_tokens_and_pixels_equal_transformers():
    directory = resolve_model_directory(MODEL, weights=False)
    processor = load_processor(directory, Config.read(directory / "config.json"), {})
    reference = Idefics3Processor(
        Idefics3ImageProcessorPil.from_pretrained(directory), AutoTokenizer.from_pretrained(directory), 64
    )
    images, text = (
        [draw_circle("red").resize((701, 333)), draw_circle("blue").resize((37, 555))],
        "User:<image>and\n<image>Which?",
    )
    expected = reference(images=images, text=text, return_tensors="np")
    mm_items = [processor.process_image(image) for image in images]
    assert (
        Tokenizer.load(directory).encode(processor.expand_prompt(text, mm_items, []))
        == expected["input_ids"][0].tolist()
    )
    ready = processor.convert_arrays({"pixel_values": expected["pixel_values"]})
    for actual_item, expected_item in zip(mm_items[0] + mm_items[1], ready, strict=True):
        assert np.array_equal(actual_item.patches, expected_item.patches)


@pytest.mark.parametrize("quantization", [None, "w8a16"])
def test_model_recognizes_words_and_colors(quantization):
    one_tile = {"size": {"longest_edge": 512}}
    with LLM(MODEL, quantization=quantization, max_model_len=512, mm_processor_kwargs=one_tile) as llm:
        for word in ("garden", "planet"):
            assert word in generate_answer(llm, draw_word(word.upper()), "What word is written in the image?")
        for color in ("red", "blue"):
            assert color in generate_answer(llm, draw_circle(color), "What color is the circle?")
