"""`lowbit quantize`"""

from __future__ import annotations

import argparse
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from lowbit.cli.reporting import add_report_flags, in_units, print_json
from lowbit.cli.terminal import escape_control_characters

if TYPE_CHECKING:
    from lowbit.quantizer.pipeline import Outcome

_CHART_COLUMNS = 40
_LOG_INTERVAL_SECONDS = 15


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_report_flags(parser)
    add = parser.add_argument
    add("out", metavar="OUT", help="a new or empty directory, or that of a run to resume")
    add("--scheme", metavar="NAME", help="w4a16 (the default), w4a16-asym, w8a16, w8a8, w8a8-static or fp8")
    add("--method", metavar="NAME", help="auto (the default), gptq, awq or rtn")
    add("--group-size", type=int, metavar="N", help="inputs to a scale, or -1 for all (default: the largest up to 128)")
    add("--format", metavar="NAME", help="compressed-tensors (the default), awq, gptq or modelslim")
    add("--ignore", nargs="+", action="extend", metavar="PATTERN", help="keep float: down_proj, 'layers.0', 're:...'")
    add("--quantize-vision", action="store_true", help="quantize a vision tower too (use 8 bits: 4 harm it)")
    add("--unpacked-experts", action="store_true", help="store int8 experts for vLLM, not for transformers")
    add("--calibration", metavar="FILE", help="text, JSON(L), CSV, TSV or Parquet (default: the model writes its own)")
    add("--text-column", metavar="NAME", help="the file's column (default: text or messages)")
    add("--samples", type=int, metavar="N", help="windows of text to calibrate on (default: 64)")
    add("--sequence-length", type=int, metavar="N", help="tokens in a window (default: 512)")
    add("--device", metavar="NAME", help="auto (the default), cpu, cuda or cuda:N")
    add("--threads", type=int, metavar="N", help="default: the physical cores")
    add("--no-eval", action="store_true", help="do not score the result")
    add("--dry-run", action="store_true", help="make every check and print the plan, but write nothing")


def run(args: argparse.Namespace) -> None:
    from lowbit.quantizer.pipeline import quantize

    with _create_progress_callback() as progress:
        outcome = quantize(progress=progress, **{key: value for key, value in vars(args).items() if key != "json"})
    if args.json:
        print_json(outcome)
    else:
        print(escape_control_characters("\n".join(_format_report(outcome))))


@contextmanager
def _create_progress_callback() -> Iterator[Callable[[str, int, int], None]]:
    """Show a bar for each stage on a terminal, and otherwise log at intervals."""
    from rich.console import Console
    from rich.progress import Progress, TaskID

    console = Console(stderr=True)
    update_time = time.monotonic()
    bars = Progress(console=console, auto_refresh=False, speed_estimate_period=3600, redirect_stdout=False)
    tasks: dict[str, TaskID] = {}

    def report_progress(stage: str, completed: int, total: int) -> None:
        nonlocal update_time
        if console.is_terminal:
            if stage not in tasks:
                tasks[stage] = bars.add_task(stage)
            if completed == 0 or completed == total or time.monotonic() - update_time > 0.1:
                bars.start()
                bars.update(tasks[stage], completed=completed, total=total, refresh=True)
                update_time = time.monotonic()
        elif completed == total or time.monotonic() - update_time > _LOG_INTERVAL_SECONDS:
            logging.getLogger("lowbit").info("%s: %d of %d", stage, completed, total)
            update_time = time.monotonic()

    try:
        yield report_progress
    finally:
        if tasks:
            bars.stop()


def _format_report(outcome: Outcome) -> Iterator[str]:
    yield from _format_chart(outcome.block_errors)
    if scores := outcome.evaluation:
        yield f"On {scores.tokens} tokens that it was not calibrated on:"
        yield f"  KL divergence    {scores.kl:.4g}"
        yield f"  Top-1 agreement  {scores.top1_agreement:.1%}"
        yield f"  Perplexity       {scores.perplexity:.5g}, against {scores.original_perplexity:.5g}"
    yield from (f"Note: {note}" for note in outcome.notes)
    if outcome.file_bytes is None:
        yield f"Every check passed. {outcome.out} would hold about {in_units(outcome.estimate.output_bytes)}."
    else:
        sizes = f"{in_units(outcome.file_bytes)}, from {in_units(outcome.original_bytes)}"
        yield f"Wrote {outcome.out} ({sizes}) in {outcome.seconds:.0f} s."


def _format_chart(errors: Sequence[float]) -> Iterator[str]:
    if errors:
        yield "Error of the hidden states after each block:"
    for index, error in enumerate(errors):
        yield f"{index:5} {error:7.2%} {'█' * round(_CHART_COLUMNS * error / (max(errors) or 1))}"
