"""The entry point of every rank but 0: it loads its shard, and runs rank 0's steps."""

import json
import logging
import os
import sys
import threading
from contextlib import closing

from lowbit.api.loader import create_media_reader, load_on_rank, open_model, resolve_device
from lowbit.api.ranks import Rank, get_rank_info
from lowbit.api.settings import PathLike, Settings
from lowbit.parallel.launch import RankInfo
from lowbit.parallel.watchdog import RankError


def is_worker_rank(settings: Settings) -> bool:
    rank_info = get_rank_info(settings)
    return rank_info is not None and rank_info.rank > 0


def run_worker(name: PathLike, settings: Settings, rank_info: RankInfo | None = None) -> None:
    """Serve rank 0 until it closes the model. By default, the rank follows from `settings` or from torchrun."""
    settings = resolve_device(settings)
    rank_info = rank_info or get_rank_info(settings)
    assert rank_info
    model = open_model(name, settings, rank_info)
    media = create_media_reader(model)
    with closing(Rank(rank_info, model.directory, settings)) as rank:
        load_on_rank(rank, model, media)
        assert rank.runner
        rank.watchdog.run_task(rank.runner.serve_messages)


def main() -> None:
    """Run the worker that `WorkerProcesses` describes in a line of JSON on standard input."""
    if not (line := sys.stdin.buffer.readline()):
        return
    job = json.loads(line)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    logging.getLogger("lowbit").setLevel(logging.ERROR)
    try:
        run_worker(job["model"], Settings(**job["settings"]), RankInfo(**job["rank_info"]))
    except RankError:  # The parent prints it.
        os._exit(1)
    os._exit(0)


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)
