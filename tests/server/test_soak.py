"""A short run of benchmarks/soak.py, and servers with injected faults that it must detect."""

import pytest

from benchmarks import heavy_clients, soak
from tests.server.process import serving
from tests.support.chat_model import write_vision_model

CONTEXT = 512
BATCH_CORRUPTION = """
from lowbit.engine import core as engine
def make_batch(chunks, cache, make=engine.make_batch):
    batch = make(chunks, cache)
    batch.input_ids[-1] = batch.input_ids[0]
    return batch if len(chunks) > 1 else make(chunks, cache)
engine.make_batch = make_batch
"""
MEMORY_LEAK = """
from lowbit.engine.core import EngineCore
def add_request(self, request, *, is_streaming, add=EngineCore.add_request, leaked=[]):
    leaked.append(b"x" * 2_000_000)
    add(self, request, is_streaming=is_streaming)
EngineCore.add_request = add_request
"""
BLOCK_LEAK = """
from lowbit.engine.block_pool import BlockPool
BlockPool.release_blocks = lambda self, blocks, release=BlockPool.release_blocks: release(self, blocks[:-1])
"""


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return write_vision_model(tmp_path_factory.mktemp("tiny vision"))


def test_soak_passes_with_small_cache(directory, capsys):
    limits = f"--context {CONTEXT} --cache 330K --cases 20 --requests 320 --heavy-seconds 0".split()
    assert soak.main([str(directory), "--threads", "1", *limits]) == 0
    captured = capsys.readouterr()
    assert all(f"'{kind}'" in captured.out for kind in ("short", "long", "shared", "image", "schema", "disconnect"))
    assert "Traceback" not in captured.err


@pytest.mark.parametrize(
    ("faults", "findings"),
    [(BATCH_CORRUPTION + MEMORY_LEAK, ["Outputs differ", "Memory grew"]), (BLOCK_LEAK, ["of blocks leak"])],
    ids=["wrong-and-growing", "leaking"],
)
def test_soak_detects_each_injected_fault(directory, monkeypatch, faults, findings):
    if faults == BLOCK_LEAK:
        monkeypatch.setattr(soak, "IDLE_TIMEOUT_SECONDS", 0.2)
    with serving(directory, "--threads", 1, "--max-model-len", CONTEXT, prelude=faults) as running:
        server = soak.Server(running.process.pid, running.url)
        traffic = soak.Traffic(server, 0, CONTEXT // 2, images=False)
        *_, report = soak.run_soak(server, traffic, soak.make_reference_cases(server, traffic, 4), requests=0)
    expected = [*findings, "Nothing was preempted"]  # since this cache is large
    assert len(report.get_failures()) == len(expected)
    assert all(text in failure for text, failure in zip(expected, report.get_failures(), strict=True))


def test_heavy_clients_add_little_memory_and_cause_no_errors(directory, monkeypatch, capsys):
    monkeypatch.setattr(heavy_clients, "MAX_WAIT_SECONDS", float("inf"))
    limits = ["--seconds", "0", "--heavy-seconds", "0.5", "--heavy-context", str(CONTEXT)]
    limits += ["--mm-processor-kwargs", '{"max_pixels": 10000}']  # so that two images fit the context
    assert soak.main([str(directory), "--threads", "1", *limits]) == 0
    captured = capsys.readouterr()
    assert all(f"{name}: " in captured.out for name in ("many samples", "large images", "all clients"))
    assert "Traceback" not in captured.err


def test_heavy_client_checks_detect_each_failure(directory, monkeypatch):
    monkeypatch.setattr(heavy_clients, "MAX_WAIT_SECONDS", 0)
    monkeypatch.setattr(heavy_clients, "MAX_ADDED_BYTES", 1e6)
    clients = {"invalid": heavy_clients.Client({"prompt": [5], "n": 0})}
    with serving(directory, "--threads", 1, "--max-model-len", CONTEXT, prelude=MEMORY_LEAK) as running:
        _, result = heavy_clients.run_clients(soak.Server(running.process.pid, running.url), clients, 0.2)
    findings = ["two-token request took", "memory grew", "got status 400"]
    assert all(text in failure for text, failure in zip(findings, result.get_failures(), strict=True))
