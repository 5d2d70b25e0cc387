"""Failures that could otherwise produce wrong logits, or block indefinitely."""

import socket
import subprocess
import sys
import threading
from contextlib import ExitStack
from unittest.mock import Mock

import numpy as np
import pytest
from torch.distributed import HashStore

from lowbit import LLM
from lowbit.api.ranks import _describe_machine
from lowbit.api.settings import Settings
from lowbit.backends.cpu.isa import list_supported_isas
from lowbit.core.batch import StepOutput
from lowbit.graph.model_graph import LOGITS, ModelGraph
from lowbit.graph.ops import Input
from lowbit.parallel.communicator import HostCommunicator
from lowbit.parallel.config import ParallelConfig
from lowbit.parallel.pipeline import PipelineStage
from lowbit.parallel.watchdog import RankError, Watchdog
from tests.models.test_fixtures import FIXTURES
from tests.support.steps import make_batch


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def test_all_reduce_reports_error_to_watchdog():
    watchdog = Mock()
    x = np.full((1, 4), 3e38, np.float32)
    with np.errstate(over="raise"):
        HostCommunicator(lambda rows, _: np.stack([rows, rows]), watchdog).all_reduce(x, np.empty_like(x))
    assert isinstance(watchdog.report_error.call_args.args[0], FloatingPointError)


def test_pipeline_stage_sends_no_logits_after_failed_collective():
    groups = Mock(rank=2)
    watchdog = Watchdog(2, 4, lambda: None)
    communicator = HostCommunicator(Mock(side_effect=MemoryError("allocation failed")), watchdog)
    logits = np.zeros((1, 4), np.float32)
    runner = Mock(
        submit_forward=lambda _: communicator.all_reduce(np.ones_like(logits), logits),
        submit_sampling=lambda _: lambda: StepOutput([0], logits),
    )
    stage = PipelineStage(runner, ModelGraph({LOGITS: Input("x", 4)}), 4, ParallelConfig(2, 2), groups, watchdog)
    try:
        with pytest.raises(RankError, match=r"Rank 2 failed.*allocation failed"):
            stage.submit_forward(make_batch((np.arange(1), 0, [0])))
    finally:
        watchdog.stop()
    groups.send_array.assert_not_called()


@pytest.mark.parametrize("is_stepping", [False, True])
def test_watchdog_treats_idle_task_as_hang_only_in_step(monkeypatch, is_stepping):
    monkeypatch.setattr("lowbit.parallel.watchdog.HEARTBEAT_TIMEOUT_SECONDS", 0.7)
    monkeypatch.setattr("time.process_time", lambda: 0.0)
    finished = threading.Event()
    watchdog = Watchdog(0, 1, lambda: None)
    watchdog.start_heartbeats(HashStore())

    def sleep():
        finished.wait(0.6)
        watchdog.is_stepping = is_stepping
        return finished.wait(30 if is_stepping else 1.5)

    try:
        if is_stepping:
            with pytest.raises(RankError, match="Rank 0 has died or hangs"):
                watchdog.run_task(sleep)
        else:
            assert watchdog.run_task(sleep) is False
    finally:
        finished.set()
        watchdog.stop()
    assert watchdog.join()


def test_nodes_are_refused_when_rank_counts_differ():
    model = str(FIXTURES / "llama_awq_w4g128")
    common_arguments = f"{model!r}, device='cpu', master_addr='127.0.0.1', master_port={find_free_port()}"
    node_arguments = [
        "nnodes=2, tensor_parallel_size=2",
        "nnodes=3, tensor_parallel_size=3, node_rank=2, dtype='float32'",
    ]
    with ExitStack() as stack:
        nodes = []
        for arguments in node_arguments:
            command = [sys.executable, "-c", f"from lowbit import LLM; LLM({common_arguments}, {arguments})"]
            nodes.append(stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True)))
            stack.callback(nodes[-1].kill)
        for node in nodes:
            assert "differ in tensor_parallel_size and nnodes and dtype" in node.communicate(timeout=60)[1]
            assert node.returncode == 1


def test_join_timeout_names_absent_nodes(monkeypatch, caplog):
    monkeypatch.setattr("lowbit.parallel.communicator.time", Mock(monotonic=Mock(side_effect=[0, 6, 1801])))
    endpoint = {"master_addr": "127.0.0.1", "master_port": find_free_port()}
    with pytest.raises(RankError, match=r"Node 1, 2 did not join at 127\.0\.0\.1"):
        LLM(FIXTURES / "llama_awq_w4g128", device="cpu", nnodes=3, tensor_parallel_size=3, **endpoint)
    assert "Waiting for node 1, 2" in caplog.text


@pytest.mark.parametrize(
    ("settings", "isa", "expected"),
    [
        ({"dtype": "float16", "threads": 3}, "", []),
        ({"dtype": "bfloat16"}, "", ["dtype"]),
        ({"kv_cache_dtype": "int8"}, "", ["kv_cache_dtype"]),
        ({}, "generic", ["instruction set"] if len(list_supported_isas()) > 1 else []),
    ],
)
def test_machine_description_differs_only_with_precision(monkeypatch, settings, isa, expected):
    monkeypatch.delenv("LOWBIT_ISA", raising=False)
    baseline = _describe_machine(Settings(device="cpu"), "model")
    monkeypatch.setenv("LOWBIT_ISA", isa)
    description = _describe_machine(Settings(device="cpu", **settings), "model")
    assert [name for name in baseline if baseline[name] != description[name]] == expected


def test_ranks_start_beside_broken_torch_extension(tmp_path, monkeypatch):
    (tmp_path / "broken_npu.py").write_text("raise ImportError('libhccl.so is missing')")
    (metadata := tmp_path / "broken_npu-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: broken_npu\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[torch.backends]\nbroken_npu = broken_npu:load\n")
    monkeypatch.delenv("TORCH_DEVICE_BACKEND_AUTOLOAD", raising=False)
    model = str(FIXTURES / "llama_awq_w4g128")
    program = f"from lowbit import LLM; LLM({model!r}, device='cpu', tensor_parallel_size=2, max_model_len=64)"
    result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr
