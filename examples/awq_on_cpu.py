"""Run an AWQ Llama on a CPU. Given no checkpoint, it first makes one from SmolLM2, which needs the torch extra."""

import argparse
import logging

from lowbit import LLM, SamplingParams, quantize

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", help="an AWQ checkpoint's directory or Hugging Face id")
parser.add_argument("--samples", type=int, default=16, help="windows of text to calibrate on, if one is made")
args = parser.parse_args()
logging.basicConfig(format="%(message)s")
logging.getLogger("lowbit").setLevel(logging.INFO)

model = args.model
if model is None:
    original, model = "HuggingFaceTB/SmolLM2-135M-Instruct", "smollm2-awq"
    quantize(original, model, scheme="w4a16-asym", method="awq", format="awq", samples=args.samples, no_eval=True)

# The format is always detected. Naming it only rejects a checkpoint in another format.
with LLM(model, device="cpu", quantization="awq") as llm:
    prompt = llm.chat_prompt([{"role": "user", "content": "Why is the sky blue?"}])
    for update in llm.stream(prompt, SamplingParams(temperature=0, max_tokens=64)):
        print(update.text, end="", flush=True)
print()
