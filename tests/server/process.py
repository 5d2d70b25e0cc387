"""A real `lowbit serve` on a free loopback port."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import anthropic
import openai


@dataclass
class Server:
    process: subprocess.Popen
    url: str
    log: Path

    def client(self, key="none"):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, timeout=120)

    def anthropic(self, key="none"):
        return anthropic.Anthropic(base_url=self.url, api_key=key, max_retries=0, timeout=120)


@contextlib.contextmanager
def serving(*arguments, prelude="", environment=None):
    """Run the server. `prelude` is Python that its process runs first. The seed applies to requests with none."""
    program = f"{prelude}\nimport runpy; runpy.run_module('lowbit', run_name='__main__')"
    command = [sys.executable, "-c", program, "serve", *map(str, arguments), "--port", "0", "--seed", "0"]
    child_environment = {name: value for name, value in os.environ.items() if name != "VLLM_API_KEY"} | (
        environment or {}
    )
    with tempfile.TemporaryDirectory() as directory, (log := Path(directory) / "log").open("w") as output:
        process = subprocess.Popen(command, stderr=output, env=child_environment)
        try:
            deadline = time.monotonic() + 300
            while not (match := re.search(r"(https?)://[\d.]+:(\d+)/v1", log.read_text())):
                assert process.poll() is None, log.read_text()
                assert time.monotonic() < deadline, log.read_text()
                time.sleep(0.05)
            yield Server(process, f"{match[1]}://127.0.0.1:{match[2]}", log)
        finally:
            process.kill()
            process.wait()
