"""Time to first token with one image: lowbit at 8 bits, vision encoder included, beside transformers at each dtype.

MODEL is a float checkpoint. With a tokenizer, both start from an image and a question. Without one (a Qwen2.5-VL
from `random_checkpoint.py`), both start from patches and token ids. Every image is new, so no cache helps.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from lowbit import LLM, SamplingParams
from lowbit.formats.hub import resolve_model_directory

_rng = np.random.default_rng(0)


def make_conversation(side_length):
    image = Image.fromarray(_rng.integers(0, 256, (side_length // 32, side_length // 32, 3), np.uint8)).resize(
        (side_length, side_length)
    )
    return [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": "What is this?"}]}]


def make_preprocessed_prompt(config, side_length):
    """Return the token ids and the arrays of a prompt with one image."""
    size, image = config["vision_config"]["patch_size"], config["image_token_id"]
    count = (side_length // size) ** 2
    ids = [*_rng.integers(100, 1000, 10).tolist(), config["vision_start_token_id"], *[image] * (count // 4), 11, 12]
    values = _rng.standard_normal((count, 6 * size * size), np.float32)
    return ids, {"pixel_values": values, "image_grid_thw": np.array([[1, side_length // size, side_length // size]])}


def load_lowbit(directory, config, side_length, has_text):
    llm, params = LLM(directory, quantization="w8a16", max_model_len=4096), SamplingParams(temperature=0, max_tokens=1)
    if has_text:
        return lambda: llm.chat(make_conversation(side_length), params, use_tqdm=False)

    def run():
        ids, image = make_preprocessed_prompt(config, side_length)
        llm.generate({"prompt_token_ids": ids, "multi_modal_data": {"image": image}}, params, use_tqdm=False)

    return run


def load_transformers(directory, config, side_length, has_text, dtype):
    model = AutoModelForImageTextToText.from_pretrained(directory, dtype=dtype)
    processor = AutoProcessor.from_pretrained(directory) if has_text else None

    @torch.inference_mode()
    def run():
        if processor:
            options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
            inputs = processor.apply_chat_template(make_conversation(side_length), **options)
        else:
            ids, image = make_preprocessed_prompt(config, side_length)
            inputs = {name: torch.tensor(values) for name, values in {"input_ids": [ids], **image}.items()}
        model(**{**inputs, "pixel_values": inputs["pixel_values"].to(model.dtype)}, logits_to_keep=1)

    return run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--side", type=int, default=896, help="of the image, in pixels")
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float32"])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    directory = resolve_model_directory(args.model)
    engine_arguments = (
        directory,
        json.loads(Path(directory, "config.json").read_bytes()),
        args.side,
        (directory / "tokenizer.json").exists(),
    )
    engines = {"lowbit": load_lowbit(*engine_arguments)}
    engines |= {f"transformers {dtype}": load_transformers(*engine_arguments, dtype) for dtype in args.dtypes}
    times = {name: [] for name in engines}
    for _ in range(args.rounds):
        for name, run in engines.items():
            start = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - start)
    for name, seconds in times.items():
        print(f"{name}: {min(seconds):.2f} s, {min(seconds) / min(times['lowbit']):.2f}x")


if __name__ == "__main__":
    main()
