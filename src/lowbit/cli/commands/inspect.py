"""`lowbit inspect`"""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from lowbit.cli.reporting import add_report_flags, get_hub_options, in_units, print_json
from lowbit.cli.terminal import escape_control_characters
from lowbit.core.errors import LowbitError

if TYPE_CHECKING:
    from lowbit.analysis.inspect import Inspection

_MAX_PRINTED_PROBLEMS = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_report_flags(parser)
    parser.add_argument("--max-model-len", type=int, metavar="N", help="the context that must fit (default: 4096)")
    for aliases in (("--tensor-parallel-size", "-tp"), ("--pipeline-parallel-size", "-pp")):
        parser.add_argument(*aliases, type=int, default=1, metavar="N", help="as in serve; lists each rank's memory")
    parser.add_argument("--enable-expert-parallel", action="store_true", help="as in serve")


def run(args: argparse.Namespace) -> None:
    from lowbit.analysis.inspect import inspect
    from lowbit.parallel.config import ParallelConfig

    config = ParallelConfig(args.tensor_parallel_size, args.pipeline_parallel_size, args.enable_expert_parallel)
    parallel_config = None if config == ParallelConfig() else config
    report = inspect(
        args.model, max_model_len=args.max_model_len, parallel_config=parallel_config, **get_hub_options(args)
    )
    if args.json:
        print_json(report)
    else:
        _print_report(report)
    if report.problems:
        raise LowbitError(f"{args.model} will not load. {report.problems[0]}")


def _print_report(report: Inspection) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    tower = " and a vision tower" if report.vision else ""
    print(
        escape_control_characters(
            f"{report.model}: {report.architecture}, {report.format}, {in_units(report.file_bytes)} on disk"
        )
    )
    print(f"{report.parameters:,} parameters in {report.blocks} blocks{tower}; context of {report.max_context} tokens")
    titles = ("layer", "count", "scheme", f"kernel (cpu, {report.instruction_set})")
    table = Table(*(Column(title, overflow="fold") for title in titles), box=None, pad_edge=False)
    for kind in report.layers:
        table.add_row(kind.name.removeprefix("model."), str(kind.count), kind.scheme, kind.kernel)
    console = Console(markup=False, highlight=False)
    console.width = console.width if console.is_terminal else 200
    console.print("", table, "")
    memory = report.memory
    print(f"Weights  {in_units(memory.weights)}")
    print(f"To load  {in_units(memory.to_load)}")
    token_size = in_units(memory.cache_per_token)
    print(f"Cache    {in_units(memory.cache)} for {memory.context_tokens} tokens (up to {token_size} each)")
    for index, rank in enumerate(report.ranks):
        cache = f"{in_units(rank.cache)} (up to {in_units(rank.cache_per_token)} a token)"
        blocks = f"blocks {rank.first_block}-{rank.last_block}"
        print(f"Rank {index:<3} {blocks}, weights {in_units(rank.weights)}, cache {cache}")
    verdict = "It fits" if report.fits else "It does not fit"
    capacity = f"with room to cache {memory.cache_tokens_that_fit:,} tokens"
    print(f"{verdict}: {in_units(memory.available)} of memory is available, {capacity}.")
    print(f"Problems: {len(report.problems) or 'none in the headers'}")
    for problem in report.problems[:_MAX_PRINTED_PROBLEMS]:
        print(f"- {escape_control_characters(problem)}")
    if len(report.problems) > _MAX_PRINTED_PROBLEMS:
        print("--json lists the rest.")
