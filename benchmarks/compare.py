"""Time lowbit beside llama.cpp and OpenVINO, on models that `peers/setup.sh DIR` has prepared.

A machine's speed varies, so the engines are interleaved, and each reports its best. The table is Markdown.
"""

import argparse
import json
import os
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from lowbit import LLM
from lowbit.analysis.benchmark import (
    BATCH_SIZE,
    LONG_PROMPT_TOKENS,
    OUTPUT_TOKENS,
    PROMPT_TOKENS,
    Benchmark,
    WorkloadTimer,
    make_generate_function,
)
from lowbit.core.machine import count_usable_cores

LONG_CONTEXT_TOKENS = 8000
ENGINES = {"lowbit": "#1f6feb", "llama.cpp": "#8b949e", "OpenVINO": "#d29922"}
# For each workload, the requests, prompt tokens and new tokens of llama.cpp's program, and the result field to read.
_DEFAULT_WORKLOADS = {
    (1, LONG_PROMPT_TOKENS, 1): {"prefill": "speed_pp"},
    (1, PROMPT_TOKENS, OUTPUT_TOKENS): {"decode": "speed_tg"},
    (BATCH_SIZE, PROMPT_TOKENS, OUTPUT_TOKENS): {"batch_decode": "speed_tg", "batch_total": "speed"},
}
_LONG_WORKLOADS = {(1, LONG_CONTEXT_TOKENS, OUTPUT_TOKENS): {"long_prefill": "speed_pp", "long_decode": "speed_tg"}}


class BestRates:
    """Tracks the maximum of each throughput that `measure()` returns."""

    def __init__(self, measure):
        self._measure = measure
        self._max_rates = {}

    def run_round(self):
        self._max_rates = {name: max(rate, self._max_rates.get(name, 0)) for name, rate in self._measure().items()}

    def get_throughputs(self):
        return self._max_rates


def measure_llama_cpp(directory, model, long, avx2):
    """Return the throughputs that llama.cpp's benchmark program reports."""
    program = directory / "llama-build/bin/llama-batched-bench"
    rates = {}
    environment = os.environ | ({"LD_LIBRARY_PATH": str(directory / "llama-avx2/bin")} if avx2 else {})
    for (requests, length, num_new_tokens), figures in (_LONG_WORKLOADS if long else _DEFAULT_WORKLOADS).items():
        sizes = [
            "-npl",
            requests,
            "-npp",
            length,
            "-ntg",
            num_new_tokens,
            "-c",
            8192 if long else 4096,
            "-t",
            count_usable_cores(),
        ]
        command = map(str, [program, "-m", model, *sizes, "--output-format", "jsonl"])
        lines = subprocess.run(command, capture_output=True, text=True, check=True, env=environment).stdout.splitlines()
        row = next(json.loads(line) for line in lines if line.startswith("{"))
        rates |= {name: row[key] for name, key in figures.items()}
    return rates


def start_openvino(python, model, long, stack):
    command = [
        python,
        Path(__file__).parent / "peers/openvino_worker.py",
        model,
        str(count_usable_cores()),
        str(int(long)),
    ]
    worker = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))

    def generate(prompts, num_new_tokens):
        print(json.dumps([prompts.tolist(), num_new_tokens]), file=worker.stdin, flush=True)
        if not worker.stdout.readline():
            raise RuntimeError("OpenVINO stopped.")

    return generate


def measure_long_context(generate):
    """Time one prefill of a long prompt, and then decoding from the prefix cache."""
    prompt = np.random.default_rng().integers(100, 40_000, (1, LONG_CONTEXT_TOKENS))
    seconds = []
    generate(prompt[:, -16:], 2)
    for num_new_tokens in (1, 1, OUTPUT_TOKENS + 1):
        start = time.perf_counter()
        generate(prompt, num_new_tokens)
        seconds.append(time.perf_counter() - start)
    return {"long_prefill": LONG_CONTEXT_TOKENS / seconds[0], "long_decode": OUTPUT_TOKENS / (seconds[2] - seconds[1])}


def compare_engines(args, model):
    """Return each engine's tokens/s by workload, and lowbit's roofline limits where they are known."""
    name, _, checkpoint = model.partition("/")
    directory = args.dir / "models" / name
    with ExitStack() as stack:
        llm = stack.enter_context(LLM(directory / (checkpoint or "w4a16")))
        lowbit_timer = (
            BestRates(lambda: measure_long_context(make_generate_function(llm))) if args.long else Benchmark(llm)
        )
        engines = {
            "lowbit": lowbit_timer,
            "llama.cpp": BestRates(
                lambda: measure_llama_cpp(args.dir, directory / f"{args.bits}.gguf", args.long, args.avx2)
            ),
        }
        if (converted := directory / f"openvino{args.bits}").exists() and not args.avx2:
            generate = start_openvino(args.dir / "openvino/bin/python", converted, args.long, stack)
            engines["OpenVINO"] = (
                BestRates(lambda: measure_long_context(generate))
                if args.long
                else WorkloadTimer(generate, llm.vocab_size)
            )
        for _ in range(args.rounds):
            for engine in engines.values():
                engine.run_round()
        limits = (
            {} if args.long else {name: row["limit"] for name, row in lowbit_timer.make_report()["workloads"].items()}
        )
        return {name: engine.get_throughputs() for name, engine in engines.items()}, limits


def plot_results(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3.4 * len(results), 2.9), layout="constrained")
    for axes, (model, rates) in zip(figure.subplots(1, len(results), squeeze=False)[0], results.items(), strict=True):
        workloads = list(rates["lowbit"])
        best_peer_rate = [max(row[name] for engine, row in rates.items() if engine != "lowbit") for name in workloads]
        for index, (engine, row) in enumerate(rates.items()):
            ratios = np.divide([row[name] for name in workloads], best_peer_rate)
            bars = axes.bar(
                np.arange(len(best_peer_rate)) + 0.27 * (index - 1), ratios, 0.27, label=engine, color=ENGINES[engine]
            )
            if engine == "lowbit":
                axes.bar_label(bars, fmt="{:.1f}x")
        axes.set_xticks(range(len(best_peer_rate)), [name.replace("_", "\n") for name in workloads])
        axes.set_title(model, fontsize=10)
        axes.margins(y=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supylabel("speed over the best peer's", fontsize=10)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dir", type=Path)
    parser.add_argument(
        "models", nargs="+", help="names under DIR/models, each with lowbit's copy after a slash unless it is w4a16"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--bits", type=int, default=4, choices=[4, 8], help="of the peers' copies")
    parser.add_argument(
        "--long", action="store_true", help=f"prefill {LONG_CONTEXT_TOKENS} tokens and decode there, on 16-bit caches"
    )
    parser.add_argument("--avx2", action="store_true", help="hold lowbit and llama.cpp to AVX2, and leave out OpenVINO")
    parser.add_argument("--chart", type=Path, help="a PNG file to draw (needs the benchmarks extra)")
    args = parser.parse_args()

    os.environ["LOWBIT_SPECULATE"] = "0"  # the peers decode plainly too
    if args.avx2:
        os.environ["LOWBIT_ISA"] = "avx2"
    print(f"| Model | Workload | {' | '.join(ENGINES)} | Over the best peer | Of the limit |\n|---|---|{'--:|' * 5}")
    results = {}
    for model in args.models:
        rates, limits = compare_engines(args, model)
        results[model] = rates
        for name, lowbit_rate in rates["lowbit"].items():
            figures = [f"{rates[engine][name]:.1f}" if engine in rates else "" for engine in ENGINES]
            best_peer_rate = max(row[name] for engine, row in rates.items() if engine != "lowbit")
            limit_fraction = f"{lowbit_rate / limits[name]:.0%}" if limits else ""
            print(
                "|",
                " | ".join(
                    [model, name.replace("_", " "), *figures, f"{lowbit_rate / best_peer_rate:.2f}x", limit_fraction]
                ),
                "|",
                flush=True,
            )
    if args.chart:
        plot_results(results, args.chart)


if __name__ == "__main__":
    main()
