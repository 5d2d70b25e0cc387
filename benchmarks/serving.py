"""Compare streaming over HTTP with `LLM.generate`, then send many concurrent requests and report the memory.

The client shares the server's cores, so it only stores the bytes, and parses them afterwards.
"""

import argparse
import asyncio
import json
import re
import statistics
import time
from collections import Counter
from urllib.parse import urlsplit

import psutil

from benchmarks.server import serving
from lowbit import LLM, SamplingParams

CONTEXT = 1024


def make_conversation(index):
    return [{"role": "user", "content": f"Tell a long story about the keeper of lighthouse number {index}."}]


class Client(asyncio.Protocol):
    def __init__(self):
        self.chunks, self.done = [], asyncio.get_running_loop().create_future()

    def data_received(self, data):
        self.chunks.append(data)

    def connection_lost(self, error):
        self.done.set_result(None)


async def stream_chat(port, index, tokens):
    """Stream one chat completion, and return its status and its number of tokens."""
    body = {"messages": make_conversation(index), "temperature": 0, "max_tokens": tokens, "ignore_eos": True}
    text = json.dumps(body | {"stream": True, "stream_options": {"include_usage": True}})
    headers = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(text)}"
    transport, client = await asyncio.get_running_loop().create_connection(Client, "127.0.0.1", port)
    transport.write(f"POST /v1/chat/completions HTTP/1.1\r\n{headers}\r\nConnection: close\r\n\r\n{text}".encode())
    await client.done
    response = b"".join(client.chunks)
    usage = re.search(rb'"completion_tokens":(\d+)', response)
    return int(response.split(None, 2)[1]), int(usage[1]) if usage else 0


async def stream_concurrently(port, clients, tokens):
    return await asyncio.gather(*(stream_chat(port, index, tokens) for index in range(clients)))


def compare_throughput(args, port):
    params = SamplingParams(temperature=0, max_tokens=args.tokens, ignore_eos=True)
    conversations = list(map(make_conversation, range(args.streams)))
    rounds = []
    with LLM(args.model, quantization=args.quantization, max_model_len=CONTEXT, enable_prefix_caching=False) as llm:
        for _ in range(args.rounds + 1):  # interleaved, so that both see the same load; the first round warms up
            start = time.perf_counter()
            results = llm.chat(conversations, params, use_tqdm=False)
            direct = sum(len(result.outputs[0].token_ids) for result in results) / (time.perf_counter() - start)
            start = time.perf_counter()
            responses = asyncio.run(stream_concurrently(port, args.streams, args.tokens))
            rounds.append((direct, sum(tokens for _, tokens in responses) / (time.perf_counter() - start)))
    direct, served = (statistics.median(rates) for rates in zip(*rounds[1:], strict=True))
    ratios = ", ".join(f"{http / python:.0%}" for python, http in rounds[1:])
    print(f"{args.streams} streams of {args.tokens} tokens, median of {args.rounds} rounds")
    print(f"  LLM.generate {direct:.0f} tokens/s, HTTP {served:.0f} tokens/s: {served / direct:.0%} ({ratios})")


def run_burst_test(args, server, port):
    print(f"{args.clients} clients at once; the server holds {server.memory_info().rss / 1e6:.0f} MB")
    for wave in range(1, args.waves + 1):
        start = time.perf_counter()
        responses = asyncio.run(stream_concurrently(port, args.clients, 16))
        outcomes = Counter(
            "complete responses" if response == (200, 16) else f"of status {response[0]}" for response in responses
        )
        summary = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.items())
        seconds, memory = time.perf_counter() - start, server.memory_info().rss
        print(f"  wave {wave}: {summary} in {seconds:.1f} s; {memory / 1e6:.0f} MB")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("--quantization", "-q")
for name, default in {"streams": 16, "tokens": 128, "rounds": 5, "clients": 500, "waves": 4}.items():
    parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
arguments = parser.parse_args()
flags = [arguments.model, "--max-model-len", str(CONTEXT), "--no-enable-prefix-caching"]
with serving(*flags, *["-q", arguments.quantization] * bool(arguments.quantization)) as (pid, url):
    server_process, server_port = psutil.Process(pid), urlsplit(url).port
    compare_throughput(arguments, server_port)
    run_burst_test(arguments, server_process, server_port)
