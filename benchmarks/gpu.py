"""Time lowbit and vLLM on one GPU through `LLM.generate`: python -m benchmarks.gpu CHECKPOINT...

`python -m benchmarks.random_checkpoint` writes checkpoints that both engines load. Each engine and checkpoint has its
own process. All start at once, and then measure one at a time. Prompts are fresh random token ids, so no prefix cache
helps. Each figure is in tokens/s, and is the best of two runs.
"""

import argparse
import importlib
import multiprocessing
import time
from functools import partial
from pathlib import Path

import numpy as np

# name: (request count, prompt length)
PREFILL = {"prefill 128": (1, 128), "prefill 512": (1, 512), "prefill 8000": (1, 8000), "prefill 16 x 2048": (16, 2048)}
# name: (request count, prompt length, sampling options)
DECODE = {
    **{f"decode {count}": (count, 128, {}) for count in (1, 16, 64, 256)},
    "decode 64, top-p": (64, 128, {"temperature": 0.7, "top_p": 0.9}),
    "decode 1 after 8000": (1, 8000, {}),
}
OUTPUT_LENGTH = 128
SETTINGS = {"max_model_len": 8192, "max_num_seqs": 256, "kv_cache_memory_bytes": 8 * 10**9}
ENGINE_SETTINGS = {"lowbit": {"device": "cuda"}, "vllm": {"skip_tokenizer_init": True, "gpu_memory_utilization": 0.1}}


def time_generate(engine, llm, run_count, output_limit, prompt_lengths, output_lengths, options):
    rng, timings = np.random.default_rng(), []
    options = {"temperature": 0, "ignore_eos": True, "detokenize": False} | options
    output_lengths = [min(int(length), output_limit) for length in output_lengths]
    for _ in range(run_count):
        prompts = [{"prompt_token_ids": rng.integers(100, 40_000, length).tolist()} for length in prompt_lengths]
        params = [engine.SamplingParams(max_tokens=length, **options) for length in output_lengths]
        start = time.perf_counter()
        results = llm.generate(prompts, params, use_tqdm=False)
        timings.append(time.perf_counter() - start)
        assert [len(result.outputs[0].token_ids) for result in results] == output_lengths
    return min(timings)


def measure_workloads(engine, llm, run_count=2, output_limit=8192):
    time_requests, rates = partial(time_generate, engine, llm, run_count, output_limit), {}
    for name, (count, length) in PREFILL.items():
        rates[name] = count * length / time_requests([length] * count, [1] * count, {})
    for name, (count, length, options) in DECODE.items():
        total, prefill = (time_requests([length] * count, [size] * count, options) for size in (OUTPUT_LENGTH + 1, 1))
        rates[name] = count * OUTPUT_LENGTH / (total - prefill)
    prompt_lengths, output_lengths = np.random.default_rng(0).integers([[16], [16]], [[400], [200]], (2, 400))
    rates["400 mixed"] = (prompt_lengths.sum() + output_lengths.sum()) / time_requests(
        prompt_lengths, output_lengths, {}
    )
    return rates


def run_engine(name, checkpoint, connection):
    start = time.perf_counter()
    engine = importlib.import_module(name)
    llm = engine.LLM(str(checkpoint), **SETTINGS, **ENGINE_SETTINGS[name])
    startup_seconds = time.perf_counter() - start
    measure_workloads(engine, llm, run_count=1, output_limit=6)
    connection.send(startup_seconds)
    connection.recv()
    connection.send(measure_workloads(engine, llm))


def receive(connection):
    """Return the next message, or None if the engine's process has failed."""
    try:
        return connection.recv()
    except EOFError:
        return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoints", nargs="+", type=Path)
    parser.add_argument("--engines", nargs="+", choices=ENGINE_SETTINGS, default=list(ENGINE_SETTINGS))
    args = parser.parse_args()
    context, connections = multiprocessing.get_context("spawn"), {}
    for checkpoint in args.checkpoints:
        for name in args.engines:
            connections[checkpoint, name], child_connection = context.Pipe()
            context.Process(target=run_engine, args=(name, checkpoint, child_connection)).start()
            child_connection.close()
    startup_seconds = {key: receive(connection) for key, connection in connections.items()}
    for (checkpoint, name), connection in connections.items():
        if startup_seconds[checkpoint, name] is None:
            print(f"{checkpoint.name}, {name}: failed to start", flush=True)
            continue
        connection.send("measure")
        rates = "; ".join(f"{workload}: {rate:.0f}" for workload, rate in (receive(connection) or {}).items())
        print(f"{checkpoint.name}, {name}: start {startup_seconds[checkpoint, name]:.0f} s; {rates}", flush=True)


if __name__ == "__main__":
    main()
