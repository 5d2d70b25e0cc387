"""Time `lowbit generate` from process start to its one token, and find its peak resident memory (Linux).

Arguments after MODEL go to the command. With `--cold`, the kernel cache is empty.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("--cold", action="store_true")
args, extra = parser.parse_known_args()

command = [sys.executable, "-m", "lowbit", "generate", args.model, "Say hello.", "--max-tokens", "1", *extra]
with tempfile.TemporaryDirectory() as empty_cache_directory:
    environment = os.environ | ({"LOWBIT_CACHE_DIR": empty_cache_directory} if args.cold else {})
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        process.stdout.read(1)
        seconds = time.perf_counter() - start
        _, status, usage = os.wait4(process.pid, 0)
if status:
    sys.exit("lowbit failed.")
print(f"First token after {seconds:.2f} s; peak resident memory {usage.ru_maxrss * 1024 / 1e6:.0f} MB")
