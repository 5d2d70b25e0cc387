"""Measure the throughput with sampling or a schema, beside a busy process, and during the prefill of a long prompt."""

import argparse
import os
import subprocess
import sys
import threading
import time

import numpy as np

os.environ["LOWBIT_SPECULATE"] = "0"
from lowbit import LLM, SamplingParams

_SCHEMA = {"type": "array", "minItems": 200, "items": {"type": "string"}}
_SAMPLING = {
    "greedy": {"temperature": 0},
    "top-p": {"temperature": 0.8, "top_p": 0.95},
    "penalties": {"temperature": 0, "repetition_penalty": 1.1, "frequency_penalty": 0.3, "presence_penalty": 0.3},
    "JSON schema": {"temperature": 0, "structured_outputs": {"json": _SCHEMA}},
}


def measure_throughput(llm, streams, **settings):
    prompts = [f"Here are {index + 200} interesting facts about the sea:" for index in range(streams)]
    start = time.perf_counter()
    results = llm.generate(prompts, SamplingParams(max_tokens=128, ignore_eos=True, **settings), use_tqdm=False)
    return sum(len(result.outputs[0].token_ids) for result in results) / (time.perf_counter() - start)


def measure_with_busy_process(llm):
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy_process:
        try:
            return measure_throughput(llm, 1, temperature=0)
        finally:
            busy_process.kill()


def measure_latency_during_prefill(llm, length):
    """Return a stream's median inter-token latency, and its maximum during the prefill of another prompt."""
    prompt = {"prompt_token_ids": np.random.default_rng().integers(100, 40_000, length)}
    prefill_thread = threading.Thread(
        target=llm.generate, args=(prompt, SamplingParams(max_tokens=1)), kwargs={"use_tqdm": False}
    )
    times = []
    for _ in llm.stream("Once upon a time", SamplingParams(max_tokens=None, ignore_eos=True)):
        times.append(time.perf_counter())
        if len(times) == 30:
            prefill_thread.start()
        elif len(times) > 30 and not prefill_thread.is_alive():
            break
    return np.median(np.diff(times[:30])), np.diff(times).max()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--long-prompt", type=int, default=8000)
    args = parser.parse_args()

    with LLM(args.model) as llm:
        rounds = [
            [measure_throughput(llm, 16, **settings) for settings in _SAMPLING.values()] for _ in range(args.rounds)
        ]
        max_rates = np.max(rounds, axis=0)
        for name, rate in zip(_SAMPLING, max_rates, strict=True):
            print(f"16 streams, {name}: {rate:.0f} tokens/s, {rate / max_rates[0]:.0%}")
        rounds = [
            (measure_throughput(llm, 1, temperature=0), measure_with_busy_process(llm)) for _ in range(args.rounds)
        ]
        idle_rate, contended_rate = np.max(rounds, axis=0)
        fraction = contended_rate / idle_rate
        print(f"One stream: {idle_rate:.1f} tokens/s; beside a busy process {contended_rate:.1f}, {fraction:.0%}")
        median_latency, max_latency = measure_latency_during_prefill(llm, args.long_prompt)
        print(f"Inter-token latency: {median_latency * 1e3:.1f} ms; during a prefill up to {max_latency * 1e3:.0f} ms")
        time.sleep(0.1)
        start = time.process_time()
        time.sleep(2)
        print(f"Idle: {(time.process_time() - start) / 2:.2%} of a core")


if __name__ == "__main__":
    main()
