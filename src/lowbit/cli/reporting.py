"""The flags, the progress bar and the output formatting that `convert`, `eval` and `inspect` share."""

import argparse
import dataclasses
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


def add_report_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a directory or a Hugging Face id")
    parser.add_argument("--revision", metavar="REF", help="a branch, tag or commit of MODEL")
    parser.add_argument("--download-dir", metavar="DIRECTORY", help="where downloads are stored")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def get_hub_options(args: argparse.Namespace) -> dict[str, Any]:
    return {"revision": args.revision, "download_dir": args.download_dir}


def print_json(report: Any) -> None:
    print(json.dumps(dataclasses.asdict(report)))


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[int, int], None]]:
    """Yield a callback that takes the completed and the total work. The bar is shown only on a terminal."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=True, auto_refresh=False, disable=not console.is_terminal) as bar:
        task = bar.add_task(title, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total, refresh=True)


def in_units(count: float) -> str:
    power = min((len(str(int(count))) - 1) // 3, 4)
    return f"{count / 1000**power:.4g} {('', 'k', 'M', 'G', 'T')[power]}B"
