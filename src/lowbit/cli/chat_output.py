"""The sampling flags and the streamed output that `generate` and `chat` share."""

from __future__ import annotations

import argparse
import base64
import logging
import re
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lowbit.cli.flags import add_declared_flags, read_declared_flags
from lowbit.cli.terminal import escape_control_characters
from lowbit.engine.sampling_params import SamplingParams

if TYPE_CHECKING:
    from lowbit.api.input_processor import Prompt
    from lowbit.api.llm import LLM

logger = logging.getLogger("lowbit")


def add_generation_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system", "--system-prompt", metavar="TEXT", help="the system message")
    parser.add_argument("--image", action="append", default=[], metavar="FILE", help="an input image; may be repeated")
    group = parser.add_argument_group("sampling", "Defaults come from the model's generation_config.json.")
    add_declared_flags(group, SamplingParams, list_nargs=1)


def make_initial_messages(args: argparse.Namespace) -> list[dict[str, Any]]:
    return [] if args.system is None else [{"role": "system", "content": args.system}]


def read_image_parts(args: argparse.Namespace) -> list[dict[str, Any]]:
    """Read the image files, so that a wrong path fails before the model loads. `MediaPolicy` resolves URLs later."""
    from lowbit.media.fetch import read_file

    def make_url(name: str) -> str:
        if re.match(r"data:|(https?|file)://", name):
            return name
        return f"data:;base64,{base64.b64encode(read_file(Path(name))).decode()}"

    return [{"type": "image_url", "image_url": {"url": make_url(name)}} for name in args.image]


def make_user_message(text: str, images: list[dict[str, Any]]) -> dict[str, Any]:
    return {"role": "user", "content": [*images, {"type": "text", "text": text}] if images else text}


def make_sampling_params(args: argparse.Namespace, llm: LLM) -> SamplingParams:
    flag_values = read_declared_flags(args, SamplingParams)
    overrides = {name: value for name, value in flag_values.items() if value is not None}
    return llm.get_default_sampling_params().with_overrides(**overrides)


def print_completion(llm: LLM, prompt: Prompt, params: SamplingParams, chunks: list[str]) -> None:
    """Stream the completion, and append its text to `chunks`, so that the caller has it after Ctrl-C."""
    num_tokens = 0
    with closing(llm.stream(prompt, params)) as updates:
        try:
            for update in updates:
                chunks.append(update.text)
                num_tokens += len(update.token_ids)
                print(escape_control_characters(update.text), end="", flush=True)
        finally:
            print(flush=True)
    if update.finish_reason == "length" and num_tokens != params.max_tokens:
        logger.warning("The output was truncated at the context length of %d tokens.", llm.max_model_len)
