"""`lowbit chat`"""

import argparse
import contextlib
import logging
import sys
from collections.abc import Iterator
from importlib import import_module

from lowbit.cli.chat_output import (
    add_generation_flags,
    make_initial_messages,
    make_sampling_params,
    make_user_message,
    print_completion,
    read_image_parts,
)
from lowbit.cli.flags import add_model_flags, load_llm
from lowbit.core.errors import LowbitError

logger = logging.getLogger("lowbit")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    add_generation_flags(parser)


def run(args: argparse.Namespace) -> None:
    is_interactive = sys.stdin.isatty()
    images = read_image_parts(args)
    with load_llm(args) as llm:
        params = make_sampling_params(args, llm)
        initial_messages = make_initial_messages(args)
        llm.chat_prompt([*initial_messages, make_user_message("Hello", images)])  # a bad template or image fails early
        messages = initial_messages
        for line in _read_terminal_lines() if is_interactive else (line.rstrip("\r\n") for line in sys.stdin):
            if line.strip() == "/clear":
                messages = initial_messages
            elif line.strip():
                prompt_messages = [*messages, make_user_message(line, images if messages is initial_messages else [])]
                chunks: list[str] = []
                try:
                    print_completion(llm, llm.chat_prompt(prompt_messages), params, chunks)
                except KeyboardInterrupt:
                    if not is_interactive:
                        raise
                except LowbitError as error:
                    if not is_interactive:
                        raise
                    logger.error("%s /clear starts a new conversation.", error)
                if chunks:
                    messages = [*prompt_messages, {"role": "assistant", "content": "".join(chunks)}]


def _read_terminal_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):  # adds line editing and history to `input`; Windows needs no module
        import_module("readline")
    exit_keys = "Ctrl-Z then Enter" if sys.platform == "win32" else "Ctrl-D"
    logger.info("Ctrl-C stops generation, /clear starts a new conversation, and %s exits.", exit_keys)
    while True:
        try:
            yield input("\n> ")
        except KeyboardInterrupt:
            logger.info("\n%s exits.", exit_keys)
        except EOFError:
            print()
            return
