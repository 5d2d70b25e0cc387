"""Starting `lowbit serve` for a benchmark."""

import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def serving(*arguments):
    """Yield the server's process id and URL, on a free loopback port. Its log is printed at the end."""
    command = [sys.executable, "-m", "lowbit", "serve", *arguments, "--port", "0", "--disable-log-stats"]
    with tempfile.TemporaryDirectory() as directory, (log := Path(directory, "log")).open("w") as output:
        variables = {name: value for name, value in os.environ.items() if name != "VLLM_API_KEY"}
        process = subprocess.Popen(command, stderr=output, env=variables)
        try:
            while not (address := re.search(r"http://[\d.]+:\d+(?=/v1)", log.read_text())):
                if process.poll() is not None:
                    sys.exit("The server did not start.")
                time.sleep(0.05)
            yield process.pid, address[0]
        finally:
            process.kill()
            process.wait()
            print(log.read_text(), end="", file=sys.stderr)
