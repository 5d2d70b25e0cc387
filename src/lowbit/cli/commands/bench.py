"""`lowbit bench`"""

import argparse
import json
from typing import Any

from lowbit.cli.flags import add_model_flags, load_llm
from lowbit.core.errors import LowbitError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    parser.add_argument("--rounds", type=int, default=3, metavar="N", help="each figure is the best of N (default: 3)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    if args.rounds < 1:
        raise LowbitError(f"--rounds must be at least 1, not {args.rounds}.")
    from rich.console import Console
    from rich.progress import track

    from lowbit.analysis.benchmark import Benchmark

    console = Console(stderr=True)
    with load_llm(args) as llm:
        llm.engine.speculator = None  # outputs for random prompts are repetitive, which would overstate its gain
        benchmark = Benchmark(llm)
        # A bar that redrew itself would take time from the model.
        is_quiet = not console.is_terminal
        for _ in track(range(args.rounds), "Timing", console=console, auto_refresh=False, disable=is_quiet):
            benchmark.run_round()
        report = benchmark.make_report()
    if args.json:
        print(json.dumps(report))
    else:
        _print_report(report)


def _print_report(report: dict[str, Any]) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    table = Table("workload", *(Column(name, justify="right") for name in ("tokens/s", "limit", "reached")), "bound by")
    for name, row in report["workloads"].items():
        rate = row["tokens_per_second"]
        limit = row.get("limit")
        limit_cells = (f"{limit:.1f}", f"{rate / limit:.0%}", row["bound_by"]) if limit else ()
        table.add_row(name, f"{rate:.1f}", *limit_cells)
    print(report["backend"])
    Console().print(table)
    if bandwidth := report.get("memory_bytes_per_second"):
        rates = ", ".join(
            f"{rate / 1e12:.2f} TOP/s on {kind}" for kind, rate in report["operations_per_second"].items()
        )
        print(f"This machine reads {bandwidth / 1e9:.1f} GB/s and computes {rates}.")
        print(f"A decode step reads {report['decode_step_bytes'] / 1e6:.0f} MB.")
