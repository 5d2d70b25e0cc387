"""`lowbit eval`"""

import argparse

from lowbit.cli.reporting import add_report_flags, get_hub_options, print_json, progress_bar
from lowbit.cli.terminal import escape_control_characters


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_report_flags(parser)
    parser.add_argument("--against", metavar="ORIGINAL", help="default: MODEL itself, at the reference precision")
    parser.add_argument("--text", metavar="FILE", help="text, JSON(L), CSV, TSV or Parquet (default: a built-in text)")
    parser.add_argument("--text-column", metavar="NAME", help="the file's column (default: text or messages)")
    parser.add_argument("--samples", type=int, metavar="N", help="the maximum count of text windows (default: 16)")
    parser.add_argument("--sequence-length", type=int, metavar="N", help="tokens in a window (default: 512)")
    parser.add_argument("--threads", type=int, metavar="N", help="default: the physical cores")


def run(args: argparse.Namespace) -> None:
    from lowbit.analysis.evaluate import evaluate

    options = {key: getattr(args, key) for key in ("text", "text_column", "samples", "sequence_length", "threads")}
    with progress_bar("Scoring") as progress:
        report = evaluate(args.model, args.against, progress=progress, **options, **get_hub_options(args))
    if args.json:
        print_json(report)
        return
    baseline = args.against or "its reference precision"
    print(
        escape_control_characters(
            f"{args.model} against {baseline}, on {report.samples} x {report.sequence_length} tokens"
        )
    )
    print(f"KL divergence    {report.kl:.4g} (median {report.kl_median:.4g}, 99th percentile {report.kl_p99:.4g})")
    print(f"Top-1 agreement  {report.top1_agreement:.1%}")
    print(f"Perplexity       {report.perplexity:.5g}, against {report.original_perplexity:.5g}")
