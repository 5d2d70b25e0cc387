"""Two tensor ranks of one thread beside one process with two threads: their throughput, and the memory of each.

Both models stay loaded and their rounds alternate, so that a drift in the machine's speed affects both equally.
"""

import argparse
import importlib
import json
import os

import psutil

from lowbit import LLM
from lowbit.analysis.benchmark import Benchmark


def get_resident_bytes(process):
    """Return the resident memory without mapped files, whose pages the system may reclaim."""
    memory = process.memory_info()
    return memory.rss - getattr(memory, "shared", 0)


def get_throughputs(benchmark):
    return {name: figures["tokens_per_second"] for name, figures in benchmark.make_report()["workloads"].items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    os.environ["LOWBIT_SPECULATE"] = "0"  # every token is computed
    settings = {"device": "cpu", "max_model_len": 1024}

    for module in ("torch.distributed", "lowbit.backends.cpu.backend"):
        importlib.import_module(module)
    parent = psutil.Process()
    library_bytes = get_resident_bytes(parent)  # Every rank has these too.
    with LLM(args.model, threads=1, tensor_parallel_size=2, **settings) as sharded_llm:
        rank_bytes = [get_resident_bytes(process) - library_bytes for process in (parent, *parent.children())]
        initial_bytes = get_resident_bytes(parent)
        with LLM(args.model, threads=2, **settings) as single_llm:
            single_bytes = get_resident_bytes(parent) - initial_bytes
            benchmarks = Benchmark(single_llm), Benchmark(sharded_llm)
            for _ in range(args.rounds):
                for benchmark in benchmarks:
                    benchmark.run_round()
            single, sharded = map(get_throughputs, benchmarks)
    throughputs = {
        name: {"one_process": single[name], "two_ranks": sharded[name], "ratio": sharded[name] / single[name]}
        for name in single
    }
    memory = {
        "one_process": single_bytes,
        "ranks": rank_bytes,
        "largest_share": max(rank_bytes) / single_bytes,
        "libraries": library_bytes,
    }
    print(json.dumps({"tokens_per_second": throughputs, "loaded_bytes": memory}, indent=2))


if __name__ == "__main__":
    main()
