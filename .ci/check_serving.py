"""Serves a real model with the installed base package, and checks the response and the choice of kernels."""

import importlib.util
import platform
import re
import subprocess
import sys
import threading
from collections.abc import Iterable
from pathlib import Path

import httpx2

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TIMEOUT_SECONDS = 900


def read_base_url(log_lines: Iterable[str]) -> str:
    """Reads the server's log until it listens, and checks that it loaded kernels tuned for this CPU."""
    log = ""
    for line in log_lines:
        log += line
        if match := re.search(r"http://[\d.]+:\d+/v1", line):
            print(log, end="")
            assert re.search(r"cpu, \d+ threads, (avx|neon)\w* kernels, int8 inputs", log), "The kernels are not tuned."
            return match[0]
    raise SystemExit(f"The server ended before it listened:\n{log}")


def request_completion(base_url: str) -> str:
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    body = {"model": MODEL, "messages": messages, "temperature": 0, "max_tokens": 32}
    response = httpx2.post(f"{base_url}/chat/completions", json=body, timeout=TIMEOUT_SECONDS, trust_env=False)
    return response.raise_for_status().json()["choices"][0]["message"]["content"]


def main() -> None:
    assert importlib.util.find_spec("torch") is None, "The base package must not install PyTorch."
    command = [Path(sys.executable).with_name("lowbit"), "serve", MODEL, "-q", "w8a16", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        watchdog = threading.Timer(TIMEOUT_SECONDS, server.kill)
        watchdog.start()
        try:
            text = request_completion(read_base_url(server.stderr))
        finally:
            watchdog.cancel()
            server.kill()
    print(f"Python {platform.python_version()}: {text}")
    assert "Paris" in text


if __name__ == "__main__":
    main()
