"""Real servers on several ranks, and how they end."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import httpx
import psutil
import pytest

from lowbit import LLM, SamplingParams
from lowbit.core.errors import LowbitError
from tests.models.test_fixtures import FIXTURES
from tests.server.process import serving
from tests.support.chat_model import write_chat_model
from tests.support.tiny import edit_tensors

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs signals and namespaces")

REQUEST = {"prompt": [5, 9, 77, 3], "max_tokens": 8, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("ranks"))


def generate_in_one_process(directory, **settings):
    with LLM(directory, threads=1, **settings) as llm:
        params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
        return llm.generate({"prompt_token_ids": REQUEST["prompt"]}, params)[0].outputs[0].text


def wait_for_exit(processes):
    def is_running(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 30
    while any(map(is_running, processes)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_server_listens_on_loopback_and_leaks_nothing_when_killed(directory, tmp_path):
    model = shutil.copytree(FIXTURES / "deepseek_v2_ct_w4a16", tmp_path / "DeepSeek", copy_function=shutil.copyfile)
    for path in directory.glob("token*"):
        shutil.copy(path, model)
    with serving(model, "--trust-remote-code", "--tensor-parallel-size", 2) as server:
        response = httpx.post(f"{server.url}/v1/completions", json=REQUEST, timeout=60).json()
        assert response["usage"]["completion_tokens"] == 8
        ranks = [parent := psutil.Process(server.process.pid), *parent.children()]
        assert len(ranks) == 2
        assert {c.laddr.ip for rank in ranks for c in rank.net_connections() if c.status == "LISTEN"} == {"127.0.0.1"}
        segments = {region.path for rank in ranks for region in rank.memory_maps() if "/dev/shm/" in region.path}
        assert not any(Path(path).exists() for path in segments)
        server.process.kill()
        wait_for_exit(ranks)


@pytest.mark.parametrize(
    ("flag", "signal_name", "cause"),
    [("-pp", "SIGKILL", "Rank 1 was killed by signal 9"), ("-tp", "SIGSTOP", "Rank 1 has died or hangs")],
)
def test_server_fails_requests_and_exits_when_rank_is_lost(directory, flag, signal_name, cause):
    with serving(directory, flag, 2) as server:
        (child,) = psutil.Process(server.process.pid).children()
        body = REQUEST | {"max_tokens": 1000, "stream": True}
        try:
            with httpx.stream("POST", f"{server.url}/v1/completions", json=body, timeout=60) as response:
                child.send_signal(getattr(signal, signal_name))
                start = time.monotonic()
                assert cause in response.read().decode()
            with contextlib.suppress(httpx.TransportError):
                assert httpx.get(f"{server.url}/health").status_code == 503
            assert server.process.wait(30 - (time.monotonic() - start)) == 1
            wait_for_exit([child])
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        log = server.log.read_text()
        assert (log.count(cause), log.count("Traceback")) == (1, 0), log


def test_sigint_to_process_group_stops_all_ranks_without_error(directory):
    with serving(directory, "-tp", 2, prelude="import os; os.setpgrp()") as server:
        assert httpx.post(f"{server.url}/v1/completions", json=REQUEST, timeout=60).status_code == 200
        children = psutil.Process(server.process.pid).children()
        os.killpg(server.process.pid, signal.SIGINT)
        assert server.process.wait(30) == 130
        wait_for_exit(children)
        assert not any(word in server.log.read_text() for word in ("Traceback", "error"))


def test_worker_loading_error_is_raised_once(directory, tmp_path, capfd):
    model = shutil.copytree(directory, tmp_path / "model")
    earlier_children = psutil.Process().children()
    edit_tensors(model, lambda tensors: tensors | {"model.norm.weight": tensors["model.norm.weight"] * float("nan")})
    with pytest.raises(LowbitError, match=r"Rank 1 failed.*model\.norm\.weight"):
        LLM(model, pipeline_parallel_size=2)
    assert psutil.Process().children() == earlier_children
    assert "model.norm" not in capfd.readouterr().err


@pytest.fixture
def hosts():
    """Yield a Python command for each of two network namespaces, which are connected only to each other."""
    names = [f"lowbit{os.getpid()}{suffix}" for suffix in "ab"]
    if os.geteuid() or not shutil.which("ip"):
        pytest.skip("network namespaces need root and the ip command")
    with contextlib.ExitStack() as stack:
        for name in names:
            if subprocess.run(["ip", "netns", "add", name], capture_output=True).returncode:
                pytest.skip("this system allows no network namespaces")
            stack.callback(subprocess.run, ["ip", "netns", "delete", name])
        commands = [f"-n {names[0]} link add veth0 type veth peer name veth0 netns {names[1]}"]
        for number, name in enumerate(names, 1):
            commands += [f"-n {name} address add 10.77.0.{number}/24 dev veth0"]
            commands += [f"-n {name} link set {device} up" for device in ("veth0", "lo")]
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        yield [["ip", "netns", "exec", name, sys.executable] for name in names]


def test_two_hosts_serve_one_model_and_exit_on_sigint(directory, hosts, tmp_path):
    flags = ["-tp", "2", "--dtype", "float32", "--threads", "1"]
    flags += ["--nnodes", "2", "--master-addr", "10.77.0.1", "--master-port", "29600"]
    client = f"import httpx, sys; print(httpx.post(sys.argv[1], json={REQUEST}, timeout=60, trust_env=False).text)"
    with (log := tmp_path / "log").open("w") as output, contextlib.ExitStack() as stack:
        nodes = []
        for rank, python in enumerate(hosts):
            command = [*python, "-m", "lowbit", "serve", directory, *flags, "--node-rank", str(rank)]
            nodes.append(stack.enter_context(subprocess.Popen(command, stderr=output)))
            stack.callback(nodes[-1].kill)
        deadline = time.monotonic() + 300
        while "/v1" not in log.read_text():
            assert time.monotonic() < deadline, log.read_text()
            assert all(node.poll() is None for node in nodes), log.read_text()
            time.sleep(0.05)
        response = subprocess.check_output([*hosts[0], "-c", client, "http://127.0.0.1:8000/v1/completions"])
        assert json.loads(response)["choices"][0]["text"] == generate_in_one_process(directory, dtype="float32")
        nodes[0].send_signal(signal.SIGINT)
        assert [node.wait(30) for node in nodes] == [130, 0], log.read_text()
    assert "Traceback" not in log.read_text()
