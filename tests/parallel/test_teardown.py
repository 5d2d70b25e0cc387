"""Shared memory, the order and the timeout of a rank's teardown, and forked children."""

import errno
import gc
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest

from lowbit import LLM
from lowbit.api import ranks
from lowbit.backends.cpu.backend import CpuBackend
from lowbit.core.errors import LowbitError
from lowbit.parallel import shared_memory
from lowbit.parallel.communicator import ProcessGroups
from tests.models.test_fixtures import FIXTURES
from tests.parallel.test_serving import wait_for_exit

pytestmark = pytest.mark.skipif(not shared_memory.IS_SUPPORTED, reason="needs Linux on x86-64")

MODEL = FIXTURES / "llama_awq_w4g128"
SETTINGS = {"device": "cpu", "tensor_parallel_size": 2, "threads": 1, "max_model_len": 64}


@pytest.fixture
def segment_paths(monkeypatch):
    """Return the paths of the shared memory segments that this process opens."""
    paths, open_shared_memory = [], shared_memory._open_shared_memory

    def record_path(*arguments):
        memory = open_shared_memory(*arguments)
        paths.append(Path("/dev/shm", memory.name))
        return memory

    monkeypatch.setattr(shared_memory, "_open_shared_memory", record_path)
    return paths


def test_create_shared_memory_gives_hint_when_file_system_is_full(monkeypatch, segment_paths):
    def fail_allocation(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "posix_fallocate", fail_allocation)
    with pytest.raises(LowbitError, match=r"8 MB of shared memory in /dev/shm.*No space.*--shm-size"):
        shared_memory.create_shared_memory(2)
    assert [path.exists() for path in segment_paths] == [False]


def test_shared_memory_is_unlinked_when_peer_dies_before_attaching(monkeypatch, segment_paths):
    earlier_children, create_shared_memory = psutil.Process().children(), shared_memory.create_shared_memory

    def kill_peer(num_ranks):
        [peer] = set(psutil.Process().children()) - set(earlier_children)
        peer.kill()
        return create_shared_memory(num_ranks)

    monkeypatch.setattr(shared_memory, "create_shared_memory", kill_peer)
    with pytest.raises(LowbitError, match="Rank 1 was killed"):
        LLM(MODEL, **SETTINGS)
    assert [path.exists() for path in segment_paths] == [False]


def test_close_releases_backend_then_process_group_then_peers(monkeypatch, segment_paths, capfd):
    events, close_backend, close_workers = [], CpuBackend.close, ranks.WorkerProcesses.close
    earlier_children = psutil.Process().children()
    monkeypatch.setattr(CpuBackend, "close", lambda self: events.append("backend") or close_backend(self))
    monkeypatch.setattr(ProcessGroups, "destroy_process_group", lambda _: events.append("process group"))

    def record_exit_status(self, timeout):
        close_workers(self, timeout)
        events.extend(process.returncode for process in self._processes.values())

    monkeypatch.setattr(ranks.WorkerProcesses, "close", record_exit_status)
    with LLM(MODEL, **SETTINGS) as llm:
        assert [path.exists() for path in segment_paths] == [False]
        assert np.isfinite(llm.logits({"prompt_token_ids": [1, 2]})).all()
    assert events == ["backend", "process group", 0]
    assert psutil.Process().children() == earlier_children
    gc.collect()
    assert str(segment_paths[0]) not in Path("/proc/self/maps").read_text()
    assert "resource_tracker" not in capfd.readouterr().err


def test_close_returns_when_process_group_blocks(monkeypatch, caplog):
    unblocked, earlier_children = threading.Event(), psutil.Process().children()
    monkeypatch.setattr(ProcessGroups, "destroy_process_group", lambda _: unblocked.wait(300))
    monkeypatch.setattr(ranks, "_TEARDOWN_TIMEOUT_SECONDS", 0.1)
    try:
        LLM(MODEL, **SETTINGS).close()
    finally:
        unblocked.set()
    assert "did not release its device" in caplog.text
    assert psutil.Process().children() == earlier_children


def test_forked_children_neither_disturb_ranks_nor_keep_them_alive():
    program = f"""
import os, signal, sys
from lowbit import LLM
llm = LLM({str(MODEL)!r}, **{SETTINGS})
expected = llm.logits({{"prompt_token_ids": [1, 2]}})
for end_child in (lambda: None, llm.close):
    if (pid := os.fork()) == 0:
        signal.alarm(60)
        sys.exit(end_child())
    assert os.waitpid(pid, 0)[1] == 0
assert (llm.logits({{"prompt_token_ids": [1, 2]}}) == expected).all()
if os.fork() == 0:
    print(os.getpid(), flush=True)
sys.stdin.read()
"""
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        forked_pid = int(parent.stdout.readline())
        [peer] = [child for child in psutil.Process(parent.pid).children() if child.pid != forked_pid]
        parent.kill()
        wait_for_exit([peer])
