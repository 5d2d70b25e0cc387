"""Quantize a vision model to 8-bit weights and inputs, and ask it about an image. It needs the torch extra."""

import argparse
import logging

from PIL import Image, ImageDraw

from lowbit import LLM, SamplingParams, quantize

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="a float checkpoint")
parser.add_argument("--image", help="by default, a drawn sign")
parser.add_argument("--question", default="What does the sign say?")
parser.add_argument("--samples", type=int, default=16, help="windows of text to calibrate on")
parser.add_argument("--out", default="vision-w8a8", help="the directory to write")
args = parser.parse_args()
logging.basicConfig(format="%(message)s")
logging.getLogger("lowbit").setLevel(logging.INFO)

if args.image:
    image = Image.open(args.image)
else:
    image = Image.new("RGB", (512, 256), "darkgreen")
    ImageDraw.Draw(image).text((256, 128), "HARBOUR", "white", anchor="mm", font_size=80)

# The tower stays float, unless quantize_vision=True is added.
quantize(args.model, args.out, scheme="w8a8", samples=args.samples, no_eval=True)

with LLM(args.out) as llm:
    content = [{"type": "image_pil", "image_pil": image}, {"type": "text", "text": args.question}]
    [result] = llm.chat([{"role": "user", "content": content}], SamplingParams(temperature=0, max_tokens=64))
print(result.outputs[0].text)
