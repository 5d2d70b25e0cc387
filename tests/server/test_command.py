import shutil
import signal
import socket
import ssl
import subprocess
import sys

import anthropic
import httpx
import openai
import pytest

from tests.server.process import serving
from tests.support.chat_model import WEIGHTS

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's warning about /v1/completions

MESSAGES = [{"role": "user", "content": "a private word"}]
NON_LINUX_PRELUDE = """
import mmap, os, sys
sys.modules["torch"] = sys.modules["transformers"] = None
for module, prefixes in ((os, ("sched_", "posix_fadvise", "memfd_", "eventfd")), (mmap, ("MADV_", "MAP_", "PROT_"))):
    for name in dir(module):
        if name.startswith(prefixes):
            delattr(module, name)
os.process_cpu_count = os.cpu_count  # as the os module defines it where sched_getaffinity is missing
"""


def test_serve_accepts_vllm_flags_and_enforces_api_key(chat_directory, tmp_path):
    flags = "--device cpu --tensor-parallel-size 1 --pipeline-parallel-size 1 --dtype bfloat16 --max-num-seqs 256"
    extra_flags = ["--max-model-len", 2048, "--download_dir", tmp_path, "--host", "127.0.0.1"]
    with serving(
        "--model", chat_directory, *flags.split(), *extra_flags, environment={"VLLM_API_KEY": "sesame"}
    ) as server:
        response = server.client("sesame").chat.completions.create(
            model=str(chat_directory), messages=MESSAGES, max_tokens=1
        )
        assert response.usage.completion_tokens == 1
        for key in ("sesam", "sesame2"):
            with pytest.raises(openai.AuthenticationError):
                server.client(key).models.list()
            with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
                server.anthropic(key).models.list()
        assert [model.display_name for model in server.anthropic("sesame").models.list()] == [str(chat_directory)]
        paths = ("/health", "/", "/v1/models", "/openapi.json", "/metrics", "/version", "/tokenize")
        assert [httpx.get(server.url + path).status_code for path in paths] == [200, 200, *[401] * 5]
        if sys.platform != "win32":
            server.process.send_signal(signal.SIGINT)
            assert server.process.wait(60) == 130
        assert not any(word in server.log.read_text() for word in ("sesam", "private", "Traceback"))


@pytest.mark.skipif(not shutil.which("openssl") or sys.platform == "win32", reason="needs openssl and signals")
def test_serve_applies_config_file_with_tls_cors_and_drain(chat_directory, tmp_path):
    certificate, key, config = (tmp_path / name for name in ("my cert.pem", "key.pem", "serve.yaml"))
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=localhost"
    names = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*request.split(), *names, "-out", certificate, "-keyout", key], check=True, capture_output=True)
    lines = [f"model: {chat_directory}", f"ssl-certfile: {certificate}", f"ssl_keyfile: {key}", "api-key: [k]"]
    config.write_bytes("\r\n".join([*lines, "port: 1", "threads: 1"]).encode("utf-8-sig"))
    ssl_context = ssl.create_default_context(cafile=certificate)
    with (
        serving("--config", config, "--allowed-origins", '["https://app.example"]') as server,
        httpx.Client(base_url=server.url, verify=ssl_context, timeout=60) as http,
    ):
        for origin, status in (("https://app.example", 200), ("https://other.example", 400)):
            preflight = {"Origin": origin, "Access-Control-Request-Method": "POST"}
            assert http.options("/v1/completions", headers=preflight).status_code == status
        body = {"prompt": "a", "max_tokens": 1000, "ignore_eos": True, "stream": True}
        with http.stream("POST", "/v1/completions", json=body, headers={"x-api-key": "k"}) as response:
            server.process.send_signal(signal.SIGTERM)
            *_, last, done, _ = response.read().decode().split("\n\n")
        assert ('"finish_reason":"length"' in last, done) == (True, "data: [DONE]")
        http.close()
        assert server.process.wait(60) == 0
        assert "Ready in" in server.log.read_text()
        assert "Traceback" not in server.log.read_text()


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_request_gets_error_on_drain_timeout(chat_directory):
    prelude = "from lowbit.server import process; process.DRAIN_SECONDS = 0"
    with serving(chat_directory, "--threads", 1, prelude=prelude) as server:
        chunks = server.client().completions.create(
            model="", prompt="a", n=128, max_tokens=2000, stream=True, extra_body={"ignore_eos": True}
        )
        server.process.send_signal(signal.SIGTERM)
        with pytest.raises(openai.APIError, match="is stopping"):
            list(chunks)
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log.read_text()


def test_serve_accepts_token_ids_without_tokenizer():
    with serving(WEIGHTS, "--api-key", "one", "two", "--served-model-name", "bare") as server:
        client = server.client("two")
        [choice] = client.completions.create(model="bare", prompt=[1, 9], echo=True, logprobs=0, max_tokens=0).choices
        assert choice.logprobs.tokens == ["token_id:1", "token_id:9"]
        with pytest.raises(openai.BadRequestError, match=r"no tokenizer\.json"):
            client.chat.completions.create(model="bare", messages=MESSAGES)


def test_serve_runs_without_torch_or_linux_calls(chat_directory, llm):
    params = llm.get_default_sampling_params()
    params.temperature, params.max_tokens = 0, 8
    with serving(chat_directory, "--served-model-name", "tiny", prelude=NON_LINUX_PRELUDE) as server:
        response = server.client().chat.completions.create(model="tiny", messages=MESSAGES, temperature=0, max_tokens=8)
    assert response.choices[0].message.content == llm.chat(MESSAGES, params)[0].outputs[0].text


def test_serve_fails_on_busy_port_before_loading(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as occupied_socket:
        command = [sys.executable, "-m", "lowbit", "serve", tmp_path, "--port", str(occupied_socket.getsockname()[1])]
        result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert result.stderr.startswith("error: Cannot listen")
    assert "--port" in result.stderr


@pytest.mark.hub
def test_serve_answers_correctly_with_real_model():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    question = [{"role": "user", "content": "What is the capital of France?"}]
    with serving(name, "-q", "w8a16", "--max-model-len", 512) as server:
        [choice] = server.client().chat.completions.create(model=name, messages=question, temperature=0).choices
    assert "Paris" in choice.message.content
    assert choice.finish_reason == "stop"
