"""`lowbit convert`"""

import argparse

from lowbit.cli.reporting import add_report_flags, get_hub_options, in_units, print_json, progress_bar
from lowbit.cli.terminal import escape_control_characters


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_report_flags(parser)
    parser.add_argument("out", metavar="OUT", help="a new or empty directory")
    parser.add_argument("--format", required=True, metavar="NAME", help="compressed-tensors, awq, gptq or modelslim")
    parser.add_argument(
        "--unpacked-experts", action="store_true", help="store int8 experts for vLLM, not for transformers"
    )


def run(args: argparse.Namespace) -> None:
    from lowbit.quantizer.convert import convert

    with progress_bar("Converting") as progress:
        conversion = convert(
            args.model,
            args.out,
            args.format,
            unpacked_experts=args.unpacked_experts,
            progress=progress,
            **get_hub_options(args),
        )
    if args.json:
        print_json(conversion)
    else:
        for note in conversion.notes:
            print(f"Note: {note}")
        layers = (
            f"{conversion.quantized_layers} quantized layers from {conversion.source_format} to {conversion.format}"
        )
        print(
            escape_control_characters(
                f"Wrote {conversion.out} ({in_units(conversion.file_bytes)}): {layers}. No weight changed."
            )
        )
