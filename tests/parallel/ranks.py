"""Run under torchrun: the same processes load one checkpoint after another, as its ranks."""

import contextlib
import json
import sys

import numpy as np
from safetensors.numpy import load_file

from lowbit import LLM


def compute_logits(directory, **settings):
    """Return the logits of the prompt that is stored beside the checkpoint, computed in several chunks."""
    stored = load_file(f"{directory}/expected.safetensors")
    prompt = {"prompt_token_ids": stored["input_ids"][0].tolist()}
    if "pixel_values" in stored:
        image = {"pixel_values": stored["pixel_values"].astype(np.float32), "image_grid_thw": stored["image_grid_thw"]}
        prompt["multi_modal_data"] = {"image": image}
    with LLM(directory, device="cpu", threads=1, max_num_batched_tokens=24, max_num_seqs=2, **settings) as llm:
        assert "cpu" in llm.backend.describe()
        return llm.logits(prompt)


if __name__ == "__main__":
    for index, (directory, settings) in enumerate(json.loads(sys.argv[1])):
        with contextlib.suppress(SystemExit):  # raised on the other ranks when rank 0 closes a model
            np.save(f"{sys.argv[2]}/{index}.npy", compute_logits(directory, **settings))
