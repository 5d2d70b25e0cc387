"""`lowbit compile`"""

import argparse
import importlib.util
import json

from lowbit.cli.flags import add_model_flags, get_model_keywords, get_model_name
from lowbit.cli.terminal import escape_control_characters


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    summary = "instruction sets, with commas between them, or all (default: this CPU's)"
    parser.add_argument("--isa", type=lambda text: text.split(","), default=[], metavar="NAMES", help=summary)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    from lowbit.api.precompile import precompile
    from lowbit.api.settings import Settings
    from lowbit.backends.cpu.compiler.object_cache import get_cache_directory
    from lowbit.backends.cpu.precompile import select_isas

    name = None if args.model is None and args.model_flag is None else get_model_name(args)
    isas = select_isas(args.isa)
    precompile(name, Settings.from_keywords(get_model_keywords(args)), isas)
    if name is None and importlib.util.find_spec("torch"):  # without it nothing calls these
        from lowbit.quantizer.algorithms.kernels import compile_ahead

        compile_ahead()
    directory, names = str(get_cache_directory()), [isa.name for isa in isas]
    if args.json:
        print(json.dumps({"folder": directory, "instruction_sets": names}))
    else:
        print(
            escape_control_characters(
                f"The kernels of {name or 'the common checkpoints'} for {', '.join(names)} are in {directory}."
            )
        )
