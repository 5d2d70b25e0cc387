"""The `lowbit` command. A subcommand is a module with `add_arguments` and `run`; slow imports go in `run`."""

import argparse
import errno
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from lowbit.cli.parser import Parser
from lowbit.cli.terminal import escape_control_characters, set_up_streams
from lowbit.core.errors import LowbitError
from lowbit.core.version import __version__

_COMMANDS = {
    "serve": "Serve a model over OpenAI's and Anthropic's HTTP APIs.",
    "generate": "Stream one completion of a prompt.",
    "chat": "Chat with a model in the terminal.",
    "quantize": "Make a quantized copy of a model.",
    "convert": "Write a quantized model's integers in another format.",
    "eval": "Measure how far a model's predictions are from the original's.",
    "inspect": "Describe a checkpoint from its headers, and say whether it fits.",
    "bench": "Measure a model's speed beside this machine's limits.",
    "compile": "Precompile CPU kernels, for MODEL or for common checkpoints, so that later starts are fast.",
}
_SIGINT_STATUS = 130  # exit statuses as a shell reports them
_SIGPIPE_STATUS = 141
_WRITE_ERRNOS = (errno.EPIPE, errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def main(argv: Sequence[str] | None = None) -> int:
    set_up_streams()
    try:
        _run_command(list(sys.argv[1:] if argv is None else argv))
        print(end="", flush=True)  # unlike `sys.stdout.flush`, it tolerates a closed standard output
    except LowbitError as error:
        print(f"error: {escape_control_characters(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _SIGINT_STATUS
    except OSError as error:
        if error.errno not in _WRITE_ERRNOS or error.filename:
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it exits
        if error.errno == errno.EPIPE:
            return _SIGPIPE_STATUS
        print(f"error: Cannot write the output: {error.strerror}. Send it elsewhere.", file=sys.stderr)
        return 1
    return 0


def _run_command(argv: list[str]) -> None:
    command_list = "".join(f"\n  {name:10}{summary}" for name, summary in _COMMANDS.items())
    description = "Serve quantized language models fast, from the checkpoints you already have."
    root_parser = Parser(
        prog="lowbit",
        description=f"{description}\n\ncommands:{command_list}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    root_parser.add_argument(
        "command", nargs="?", choices=_COMMANDS, metavar="COMMAND", help="add --help for its flags"
    )
    root_parser.add_argument("--version", action="store_true", help="show the version and exit")
    root_args = root_parser.parse(argv[:1])
    if root_args.version:
        print("lowbit", __version__)
    elif root_args.command is None:
        root_parser.error(f"name a command: {', '.join(_COMMANDS)}")
    else:
        command = import_module(f"lowbit.cli.commands.{root_args.command}")
        parser = Parser(prog=f"lowbit {root_args.command}", description=_COMMANDS[root_args.command])
        command.add_arguments(parser)
        command.run(parser.parse(argv[1:]))
