"""`lowbit generate`"""

import argparse
import json
import sys

from lowbit.cli.chat_output import (
    add_generation_flags,
    make_initial_messages,
    make_sampling_params,
    make_user_message,
    print_completion,
    read_image_parts,
)
from lowbit.cli.flags import add_model_flags, get_model_name, load_llm
from lowbit.core.errors import LowbitError

MAX_PROMPT_CHARACTERS = 1 << 24


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    parser.add_argument("prompt", nargs="?", metavar="PROMPT", help="the prompt; - reads standard input")
    parser.add_argument("--raw", action="store_true", help="continue the prompt as it is, with no chat template")
    parser.add_argument("--json", action="store_true", help="print one JSON object at the end")
    add_generation_flags(parser)


def run(args: argparse.Namespace) -> None:
    if args.model_flag and args.prompt is None:  # the only positional argument is the prompt
        args.model, args.prompt = None, args.model
    model = get_model_name(args)
    text = _read_prompt(args.prompt)
    images = read_image_parts(args)
    with load_llm(args) as llm:
        uses_template = llm.get_tokenizer().has_chat_template and not args.raw
        if args.system is not None and not uses_template:
            raise LowbitError("--system needs a chat template and no --raw. Put its text in the prompt instead.")
        if images and not uses_template:
            raise LowbitError("--image needs a chat template and no --raw. --chat-template gives the model one.")
        prompt = (
            llm.chat_prompt([*make_initial_messages(args), make_user_message(text, images)]) if uses_template else text
        )
        params = make_sampling_params(args, llm)
        if not args.json:
            print_completion(llm, prompt, params, [])
            return
        [result] = llm.generate(prompt, params, use_tqdm=False)
    [output] = result.outputs
    report = {
        "model": model,
        "text": output.text,
        "token_ids": output.token_ids,
        "finish_reason": output.finish_reason,
        "stop_reason": output.stop_reason,
        "prompt_tokens": len(result.prompt_token_ids),
        "completion_tokens": len(output.token_ids),
    }
    print(json.dumps(report))


def _read_prompt(argument: str | None) -> str:
    text = sys.stdin.read(MAX_PROMPT_CHARACTERS + 1) if argument == "-" else argument
    if not text:
        raise LowbitError('The prompt is empty. Give one after the model, as in: lowbit generate MODEL "Hello"')
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise LowbitError(f"The prompt is over the limit of {MAX_PROMPT_CHARACTERS} characters. Shorten it.")
    return text
