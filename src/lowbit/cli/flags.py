"""The flags that select and configure the model, under vLLM's names."""

from __future__ import annotations

import argparse
import logging
from typing import TYPE_CHECKING, Any, get_origin

from lowbit.api import vllm_options
from lowbit.api.settings import Settings
from lowbit.cli.parser import MergeKeys
from lowbit.core.errors import LowbitError
from lowbit.core.validation import get_declarations

if TYPE_CHECKING:
    from lowbit.api.llm import LLM

logger = logging.getLogger("lowbit")

_SHORT_FLAGS = {"data_parallel_size": ["-dp"]}


class _IgnoredFlag(argparse.Action):
    """Log that a flag has no effect. `const` is the reason."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        logger.info("%s has no effect: %s.", option_string, self.const)


class _RefusedFlag(argparse.Action):
    """Refuse an unsupported flag. `const` is its name in `vllm_options`."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        hint = vllm_options.get_refusal_hint(self.const)
        if isinstance(values, list):  # a switch, or an option with no accepted value
            if not str(option_string).startswith("--no-"):
                parser.error(f"{option_string} is not supported. {hint}")
        elif vllm_options.is_refused(self.const, values):
            parser.error(f"{option_string} {values} is not supported. {hint}")


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help="a directory or a Hugging Face id")
    group = parser.add_argument_group("model")
    group.add_argument("--model", dest="model_flag", metavar="MODEL", help="another way to pass MODEL")
    add_declared_flags(group, Settings)
    group.add_argument("--rope-scaling", action=MergeKeys, metavar="JSON", help="sets that key of --hf-overrides")
    group.add_argument("--rope-theta", type=float, metavar="N", help="sets that key of --hf-overrides")
    _add_vllm_flags(group)


def add_declared_flags(group: argparse._ArgumentGroup, settings_class: type, *, list_nargs: str | int = "+") -> None:
    """Add the flags that the fields of `settings_class` declare. A list's flag takes `list_nargs` values each time."""
    for name, declaration in get_declarations(settings_class).items():
        flag = declaration.flag
        if flag is None:
            continue
        input_type = declaration.constraint.input_type
        options: dict[str, Any]
        if input_type is bool:
            options = {"action": argparse.BooleanOptionalAction}
        elif get_origin(input_type) is dict:
            options = {"action": MergeKeys, "metavar": flag.metavar}
        elif get_origin(input_type) is list:
            options = {"action": "extend", "nargs": list_nargs, "metavar": flag.metavar}
        else:
            options = {"type": input_type, "metavar": flag.metavar}
        short_names = [flag.short_name] if flag.short_name else []
        group.add_argument(f"--{name.replace('_', '-')}", *short_names, help=flag.help, **options)


def read_declared_flags(args: argparse.Namespace, settings_class: type) -> dict[str, Any]:
    """Return the values of the flags that `add_declared_flags` added, by field name. An absent flag is None."""
    declarations = get_declarations(settings_class)
    return {name: getattr(args, name) for name, declaration in declarations.items() if declaration.flag}


def _add_vllm_flags(group: argparse._ArgumentGroup) -> None:
    def add_flag(name: str, *, is_switch: bool = False, **options: Any) -> None:
        flag = name.replace("_", "-")
        option_strings = [f"--{flag}", *_SHORT_FLAGS.get(name, ())]
        if is_switch:
            option_strings.append(f"--no-{flag}")
            options["nargs"] = 0
        group.add_argument(*option_strings, default=argparse.SUPPRESS, help=argparse.SUPPRESS, **options)

    for name, reason in vllm_options.IGNORED_SWITCHES.items():
        add_flag(name, is_switch=True, action=_IgnoredFlag, const=reason)
    for name, reason in vllm_options.IGNORED_OPTIONS.items():
        add_flag(name, action=_IgnoredFlag, const=reason)
    for name in vllm_options.REFUSED_SWITCHES:
        add_flag(name, is_switch=True, action=_RefusedFlag, const=name)
    for name, accepted_values in vllm_options.REFUSED_OPTIONS.items():
        add_flag(name, action=_RefusedFlag, const=name, nargs=None if accepted_values else "*")


def get_model_name(args: argparse.Namespace) -> str:
    if args.model and args.model_flag and args.model != args.model_flag:
        raise LowbitError(f"Two models are named, {args.model!r:.80} and --model {args.model_flag!r:.80}. Name one.")
    name = args.model or args.model_flag
    if not name:
        raise LowbitError(
            "Name a model: a directory, or a Hugging Face id such as HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    return str(name)


def load_llm(args: argparse.Namespace, **overrides: Any) -> LLM:
    """Load the model that the flags describe. `overrides` are keywords of `LLM`, and take precedence."""
    name = get_model_name(args)
    from lowbit.api.llm import LLM

    return LLM(name, **(get_model_keywords(args) | overrides))


def get_model_keywords(args: argparse.Namespace) -> dict[str, Any]:
    """Return the keywords of `LLM` that the flags set."""
    keywords = read_declared_flags(args, Settings)
    for key in ("rope_scaling", "rope_theta"):
        value = getattr(args, key)
        if value is not None:
            keywords["hf_overrides"] = {**(keywords["hf_overrides"] or {}), key: value}
    return keywords
