"""argparse with vLLM's conventions: underscores equal dashes, a flag may have dotted keys, and `--config` is YAML."""

import argparse
import difflib
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from lowbit.cli.terminal import escape_control_characters

MAX_CONFIG_BYTES = 1 << 20

_FLAG = re.compile(r"(--[\w-]+)(?:\.([\w.-]+))?(?:=(.*))?", re.DOTALL)


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def parse(self, argv: Sequence[str]) -> argparse.Namespace:
        end = argv.index("--") if "--" in argv else len(argv)
        arguments = [*self._normalize_arguments(argv[:end]), *argv[end:]]
        args = self._parse_arguments(arguments)
        if getattr(args, "config", None) is not None:
            self._fill_from_file(args, arguments)
        return args

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {escape_control_characters(message)}\nSee `{self.prog} --help`.\n")

    def _parse_arguments(self, arguments: Sequence[str]) -> argparse.Namespace:
        args, unparsed = self.parse_known_intermixed_args(arguments)
        flags = [argument.partition("=")[0] for argument in unparsed if argument.startswith("-")]
        if flags:
            self._refuse_unknown_flag(flags[0])
        if unparsed:
            self.error(f"unexpected argument {unparsed[0]!r:.60}. Quote text that contains spaces.")
        return args

    def _refuse_unknown_flag(self, flag: str) -> NoReturn:
        matches = difflib.get_close_matches(flag[:80], self._option_string_actions, n=1)
        self.error(f"unknown flag {flag}" + (f". Did you mean {matches[0]}?" if matches else ""))

    def _normalize_arguments(self, argv: Sequence[str]) -> Iterator[str]:
        """Replace underscores in flags by dashes, and convert `--flag.a.b 1` to `--flag={"a": {"b": 1}}`."""
        arguments = iter(argv)
        for argument in arguments:
            match = _FLAG.fullmatch(argument)
            if not match:
                yield argument
                continue
            flag = match[1].replace("_", "-")
            keys, text = match[2], match[3]
            if keys:
                action = self._option_string_actions.get(flag)
                if action and not isinstance(action, MergeKeys):
                    self.error(f"{flag} takes no keys. Leave out .{keys}")
                if text is None and (text := next(arguments, None)) is None:
                    self.error(f"{argument} needs a value")
                value = _parse_json_or_string(text)
                for key in reversed(keys.split(".")):
                    value = {key: value}
                text = json.dumps(value)
            yield flag if text is None else f"{flag}={text}"

    def _fill_from_file(self, args: argparse.Namespace, arguments: Sequence[str]) -> None:
        """Set the attributes of `args` that the config file has and the command line does not."""
        actions = (self._option_string_actions.get(argument.partition("=")[0]) for argument in arguments)
        explicit_names = {action.dest for action in actions if action} | ({"model_flag"} if args.model else set())
        settings = [
            argument
            for key, value in self._read_config(args.config).items()
            for argument in self._convert_to_arguments(key, value)
        ]
        for name, value in vars(self._parse_arguments(list(self._normalize_arguments(settings)))).items():
            if name not in explicit_names and name != "model":
                setattr(args, name, value)
            elif isinstance(value, dict):
                setattr(args, name, _merge_recursively(value, getattr(args, name)))

    def _read_config(self, name: str) -> dict[Any, Any]:
        import yaml

        try:
            with Path(name).expanduser().open("rb") as file:
                text = file.read(MAX_CONFIG_BYTES + 1)
            if len(text) > MAX_CONFIG_BYTES:
                self.error(f"--config {name} is over the limit of {MAX_CONFIG_BYTES} bytes")
            settings = yaml.safe_load(text)
        except yaml.MarkedYAMLError as error:  # its message quotes the line, which may contain an API key
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            self.error(f"--config {name} is not valid YAML at line {line}: {error.problem}")
        except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
            self.error(f"cannot read --config {name}: {error}")
        if not isinstance(settings, dict | None) or "config" in (settings or ()):
            self.error(f"--config {name} must hold lines like `max-model-len: 4096`, and name no other config")
        return settings or {}

    def _convert_to_arguments(self, key: Any, value: Any) -> list[str]:
        flag = f"--{key}".replace("_", "-") if "." not in str(key) else f"--{key}"
        base_flag = flag.partition(".")[0].replace("_", "-")
        if base_flag not in self._option_string_actions:  # a null or an empty list would give argparse no argument
            self._refuse_unknown_flag(base_flag)
        action = self._option_string_actions.get(flag)
        if action and action.dest.startswith("ssl_") and value in (None, ""):
            self.error(f"{key} in --config is empty. Give the path of a PEM file, or remove the line.")
        if action and action.dest == "api_key":  # the error must not contain the value
            api_keys = value if isinstance(value, list) else [value]
            if not api_keys or not all(isinstance(api_key, str) for api_key in api_keys):
                self.error(f"{key} in --config is empty or not a string. Put the key in quotes, or remove the line.")
        if isinstance(value, bool) and action and action.nargs == 0:
            negated_flag = f"--no-{flag[2:]}"
            return [flag] if value else [negated_flag] if negated_flag in self._option_string_actions else []
        if isinstance(value, list) and action and action.nargs not in ("+", "*"):
            self.error(f"{key} in --config takes one value, not a list")
        if value is None:
            return []
        values = value if isinstance(value, list) else [value]
        return [f"{flag}={item if isinstance(item, str) else self._serialize_value(key, item)}" for item in values]

    def _serialize_value(self, key: Any, value: Any) -> str:
        chunks = []
        size = 0
        try:
            for chunk in json.JSONEncoder().iterencode(value):  # YAML aliases let a small file expand to a huge value
                chunks.append(chunk)
                size += len(chunk)
                if size > MAX_CONFIG_BYTES:
                    raise ValueError("It is too large")
        except (TypeError, ValueError, RecursionError) as error:
            self.error(f"cannot use the value of {key} in --config. {error}. If it is a string, quote it.")
        return "".join(chunks)


class MergeKeys(argparse.Action):
    """Parse a JSON object or `key=value,key=value`, and merge it into the flag's earlier values."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        mapping = _parse_json_or_string(values)
        if re.fullmatch(r"\s*\w+=[^,]*(,\s*\w+=[^,]*)*", values):
            pairs = (pair.partition("=") for pair in values.split(","))
            mapping = {key.strip(): _parse_json_or_string(text) for key, _, text in pairs}
        if not isinstance(mapping, dict):
            parser.error(f"""{option_string} takes JSON like '{{"key": 1}}', or key=1, not {values!r:.80}""")
        setattr(namespace, self.dest, _merge_recursively(getattr(namespace, self.dest) or {}, mapping))


def _parse_json_or_string(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _merge_recursively(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {key: _merge_recursively(old.get(key), value) for key, value in new.items()}
