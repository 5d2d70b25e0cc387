"""Time one stream through Python, the command and HTTP, with each feature that all three have.

The command's first token includes loading the model. Speculation and the prefix cache are off.
"""

import argparse
import base64
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import httpx2
import numpy as np

from benchmarks.server import serving
from lowbit import LLM, SamplingParams

NUM_TOKENS = 256
SHORT_PROMPT = "Tell a long story about the keeper of a lighthouse."
LONG_PROMPT = (
    " ".join(f"On day {day} the keeper counted {day * 37 % 101} gulls." for day in range(200)) + " " + SHORT_PROMPT
)
GREEDY = {"temperature": 0}
FEATURES = {
    "greedy": (SHORT_PROMPT, GREEDY),
    "top-p": (SHORT_PROMPT, {"temperature": 0.8, "top_p": 0.95}),
    "penalty and stop string": (SHORT_PROMPT, GREEDY | {"repetition_penalty": 1.1, "stop": "THE VERY END"}),
    "long prompt": (LONG_PROMPT, GREEDY),
}


def make_conversation(text, image):
    url = image and "data:;base64," + base64.b64encode(image.read_bytes()).decode()
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]
    return [{"role": "user", "content": parts if image else text}]


def stream_from_python(llm, text, image, settings):
    params = SamplingParams(max_tokens=NUM_TOKENS, ignore_eos=True, **settings)
    yield from llm.stream(llm.chat_prompt(make_conversation(text, image)), params)


def stream_from_command(flags, text, image, settings):
    flags = [*flags, f"--max-tokens={NUM_TOKENS}", "--ignore-eos", *[f"--image={image}"] * bool(image)]
    flags += [f"--{name}={value}" for name, value in settings.items()]
    command = [sys.executable, "-m", "lowbit", "generate", *flags, text]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        yield from iter(process.stdout.read1, b"")
    if process.returncode:
        sys.exit("lowbit failed.")


def stream_from_http(client, text, image, settings):
    body = {"messages": make_conversation(text, image), "max_tokens": NUM_TOKENS, "ignore_eos": True, "stream": True}
    with client.stream("POST", "/v1/chat/completions", json=body | settings) as response:
        response.raise_for_status()
        yield from (chunk for chunk in response.iter_raw() if b'"role"' not in chunk)


def time_stream(chunks):
    """Return the seconds to the first chunk, and from there to the last."""
    start = time.perf_counter()
    times = [time.perf_counter() for _ in chunks]
    return times[0] - start, times[-1] - times[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("-q", "--quantization")
    parser.add_argument("--image", type=Path, help="to show with each prompt")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    os.environ["LOWBIT_SPECULATE"] = "0"
    flags = [
        args.model,
        "--no-enable-prefix-caching",
        *[f"--quantization={args.quantization}"] * bool(args.quantization),
    ]
    with (
        LLM(args.model, quantization=args.quantization, enable_prefix_caching=False) as llm,
        serving(*flags) as (_, url),
        httpx2.Client(base_url=url, timeout=None, trust_env=False) as client,
    ):
        interfaces = (
            partial(stream_from_python, llm),
            partial(stream_from_command, flags),
            partial(stream_from_http, client),
        )
        print("| First token, and then tokens/s | Python | Command | HTTP |\n|---|--:|--:|--:|")
        for name, (text, settings) in FEATURES.items():
            rounds = [
                [time_stream(interface(text, args.image, settings)) for interface in interfaces]
                for _ in range(args.rounds)
            ]
            cells = [
                f"{first_token_seconds:.2f} s, {(NUM_TOKENS - 1) / decode_seconds:.0f}"
                for first_token_seconds, decode_seconds in np.min(rounds, axis=0)
            ]
            print("|", " | ".join([name, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
