"""Quantize a model with llm-compressor. `smooth-gptq` writes W8A8, and the other methods symmetric W4A16.

The last line of output is JSON with the seconds from loading the model to having saved it.
"""

import argparse
import json
import time
from pathlib import Path

import torch
from compressed_tensors.quantization import preset_name_to_scheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform import AWQModifier, SmoothQuantModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

KEPT_FLOAT = ["lm_head", "re:.*router.*"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("out")
parser.add_argument("--method", default="rtn", choices=["rtn", "gptq", "awq", "smooth-gptq"])
parser.add_argument("--group-size", type=int, default=128)
parser.add_argument("--calibration", type=Path, help="a text file, which every method but rtn needs")
parser.add_argument("--samples", type=int, default=64)
parser.add_argument("--sequence-length", type=int, default=512)
args = parser.parse_args()
if args.method != "rtn" and args.calibration is None:
    parser.error(f"{args.method} needs --calibration")

if args.method == "smooth-gptq":
    steps = [
        SmoothQuantModifier(smoothing_strength=0.8),
        GPTQModifier(targets="Linear", scheme="W8A8", ignore=KEPT_FLOAT),
    ]
else:
    scheme = preset_name_to_scheme("W4A16", ["Linear"])
    scheme.weights.group_size = args.group_size
    modifier = GPTQModifier if args.method == "gptq" else QuantizationModifier
    steps = [modifier(config_groups={"all": scheme}, ignore=KEPT_FLOAT)]
if args.method == "awq":
    steps.insert(0, AWQModifier())
    if not torch.cuda.is_available():  # it pins memory, which fails with no GPU
        torch.Tensor.pin_memory = lambda tensor: tensor

tokenizer, data = AutoTokenizer.from_pretrained(args.model), {}
if args.method != "rtn":
    count, length = args.samples, args.sequence_length
    tokens = tokenizer(args.calibration.read_text("utf-8")).input_ids
    rows = [tokens[start : start + length] for start in range(0, count * length, length)]
    dataset = Dataset.from_dict({"input_ids": rows, "attention_mask": [[1] * len(row) for row in rows]})
    data = {"dataset": dataset, "max_seq_length": length, "num_calibration_samples": count}

start = time.perf_counter()
model = AutoModelForCausalLM.from_pretrained(args.model, dtype="auto")
oneshot(model=model, recipe=steps, **data)
model.save_pretrained(args.out, save_compressed=True)
tokenizer.save_pretrained(args.out)
print(json.dumps({"seconds": time.perf_counter() - start}))
