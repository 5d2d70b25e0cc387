"""Quantize a mixture of experts on a local file, serve it on two ranks, and query it. It needs the torch extra."""

import argparse
import logging
import re
import subprocess
import sys
from pathlib import Path

import httpx2

from lowbit import quantize

DEFAULT_DATA = Path(__file__).parents[1] / "docs" / "serving.md"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a float checkpoint")
parser.add_argument("--data", default=DEFAULT_DATA, help="text, JSON, JSONL or Parquet, as varied as the model's use")
parser.add_argument("--out", default="moe-w4a16", help="the directory to write")
args = parser.parse_args()
logging.basicConfig(format="%(message)s")
logging.getLogger("lowbit").setLevel(logging.INFO)

quantize(args.model, args.out, scheme="w4a16", calibration=args.data, no_eval=True)

command = [sys.executable, "-m", "lowbit", "serve", args.out, "--tensor-parallel-size", "2", "--port", "0"]
with subprocess.Popen([*command, "--api-key", "example"], stderr=subprocess.PIPE, text=True) as server:
    try:
        for line in server.stderr:
            print(line, end="", file=sys.stderr)
            if url := re.search(r"http://127\.0\.0\.1:\d+/v1", line):  # it has loaded, and taken a free port
                break
        else:
            sys.exit("The server did not start.")
        request = {"messages": [{"role": "user", "content": "Name three rivers."}], "temperature": 0, "max_tokens": 64}
        with httpx2.Client(headers={"Authorization": "Bearer example"}, timeout=300, trust_env=False) as client:
            reply = client.post(f"{url[0]}/chat/completions", json=request).raise_for_status().json()
        print(reply["choices"][0]["message"]["content"])
    finally:
        server.terminate()
        server.communicate()
