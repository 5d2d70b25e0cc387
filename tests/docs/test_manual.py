"""The docs' code runs, their commands parse, and their links resolve."""

import argparse
import io
import re
import shlex
import sys
from contextlib import ExitStack
from importlib import import_module
from itertools import takewhile
from pathlib import Path

import pytest

from lowbit import cli
from lowbit.cli.parser import Parser
from tests.server.process import serving

ROOT = Path(__file__).parents[2]
PAGES = {name: ROOT / name for name in ("README.md", "CHANGELOG.md", "CONTRIBUTING.md")}
PAGES |= {path.name: path for path in sorted(ROOT.glob("docs/*.md"))}
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
ADDRESS = re.compile(r"http://(?:127\.0\.0\.1|localhost):8000")
FAST_COMMANDS = ("generate", "chat", "inspect", "convert")


def read_page(path):
    return path.read_text("utf-8")


def find_code_blocks(page, *languages):
    return [code for language, code in FENCE.findall(read_page(PAGES[page])) if language in languages]


def iter_commands(page):
    """Yield the arguments of each `lowbit` command and each container run in the page's shell blocks."""
    for line in "".join(find_code_blocks(page, "sh", "")).replace("\\\n", " ").splitlines():
        for match in re.finditer(r"(?:^|&& |-m |bin/|docker run .* )lowbit ", line):
            words = shlex.split(line[match.end() :], comments=True)
            yield list(takewhile(lambda word: word not in ("<", ">", "|", "&&"), words))


def make_parser(command):
    import_module(f"lowbit.cli.commands.{command}").add_arguments(parser := Parser())
    return parser


def find_anchors(path):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", read_page(path)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.usefixtures("in_named_directory")
@pytest.mark.parametrize("page", [page for page in PAGES if find_code_blocks(page, "python")])
def test_python_blocks_run_independently(page, capsys):
    for code in find_code_blocks(page, "python"):
        with ExitStack() as stack:
            if "OpenAI(" in code:
                arguments = next(words[1:] for words in iter_commands(page) if words[0] == "serve")
                server = stack.enter_context(serving(*arguments, "--threads", 1))
                code, count = ADDRESS.subn(server.url, code)
                assert count == 1
            exec(compile(code, page, "exec"), {})
        assert capsys.readouterr().out


@pytest.mark.usefixtures("in_named_directory")
@pytest.mark.parametrize("page", [page for page in PAGES if any(iter_commands(page))])
def test_commands_parse_and_fast_ones_run(page, monkeypatch):
    monkeypatch.setattr(cli, "set_up_streams", lambda: None)
    for command, *arguments in iter_commands(page):
        args = make_parser(command).parse(arguments)
        if command in FAST_COMMANDS and Path(args.model).is_dir():
            monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\n"))
            assert cli.main([command, *arguments]) == 0, arguments


def test_documented_config_file_parses(tmp_path):
    (tmp_path / "serve.yaml").write_text(*find_code_blocks("commands.md", "yaml"))
    args = make_parser("serve").parse(["--config", str(tmp_path / "serve.yaml")])
    assert (args.model_flag, args.limit_mm_per_prompt) == ("models/llama-awq", {"image": 4})


@pytest.mark.parametrize("command", cli._COMMANDS)
def test_every_flag_is_documented(command):
    manual = "".join(map(read_page, PAGES.values())).replace("[no-]", "")
    flags = [action.option_strings for action in make_parser(command)._actions if action.help != argparse.SUPPRESS]
    assert [names for names in flags if names and not any(re.search(rf"{name}\b", manual) for name in names)] == []


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    path = PAGES[page]
    for target in re.findall(r'(?:\]\(|src=")(?!https?:)([^)"]+)', FENCE.sub("", read_page(path))):
        name, _, anchor = target.partition("#")
        linked = path.parent / name if name else path
        assert linked.exists(), target
        assert not anchor or anchor in find_anchors(linked), target


def test_readme_lists_every_page():
    readme = read_page(PAGES["README.md"])
    assert [path.name for path in ROOT.glob("docs/*.md") if f"(docs/{path.name}" not in readme] == []
