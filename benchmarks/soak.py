"""Send seeded, mixed traffic to `lowbit serve` on a CPU, with a cache so small that sequences are preempted.

It fails unless every greedy output equals that of the same request alone, no cache block leaks, and memory stays flat.
Then it runs heavy clients, which must not add 1 GB of memory or delay a two-token request by more than a second.
Flags that are not listed here, such as -q and --threads, go to the server.
"""

import argparse
import base64
import io
import json
import random
import statistics
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import cycle, islice

import httpx2
import psutil
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from benchmarks import heavy_clients
from benchmarks.server import serving

NUM_CLIENTS = 8
ROUND_REQUESTS = 32
DISCONNECT_PROBABILITY = 0.2
TIMEOUT_SECONDS = 600
IDLE_TIMEOUT_SECONDS = 60
MAX_GROWTH_BYTES = 32e6
"""For the allocator, and for the vision encoder's output cache, which `NUM_IMAGES` bounds."""
NUM_IMAGES = 200
MIN_ROUNDS = 4

WORDS = "the a of and keeper lamp storm boat island night rope gull wrote saw lost under slowly seven café 晴れ".split()  # noqa: SIM905
SCHEMAS = [
    {"type": "object", "properties": {"name": {"type": "string"}, "age": {"type": "integer"}}, "required": ["age"]},
    {"type": "array", "minItems": 4, "items": {"enum": ["north", "south", "east", "west"]}},
]


class Server:
    def __init__(self, pid, url):
        self.process = psutil.Process(pid)
        headers = {"Connection": "close"}  # the server may close an idle connection just as a thread reuses it
        self.http = httpx2.Client(base_url=url, headers=headers, timeout=TIMEOUT_SECONDS, trust_env=False)

    def generate(self, body, *, stream=False):
        """Return each choice's text, token ids, logprobs and finish reason."""
        choices = {}
        for chunk in self._iter_chunks(body, stream):
            for choice in chunk["choices"]:
                output = choices.setdefault(choice["index"], {"text": "", "ids": [], "logprobs": []})
                output["text"] += choice["delta" if stream else "message"].get("content") or ""
                output["ids"] += choice.get("token_ids") or []
                output["logprobs"] += [entry["logprob"] for entry in (choice.get("logprobs") or {}).get("content", ())]
                output["end"] = choice["finish_reason"]
        return choices

    def disconnect_early(self, body, *, stream, fraction):
        """Disconnect in mid-stream, or while waiting for a non-streaming response."""
        if stream:
            chunks = self._iter_chunks(body, stream)
            list(islice(chunks, 1 + int(4 * fraction)))
            chunks.close()
        else:
            with suppress(httpx2.ReadTimeout):
                list(self._iter_chunks(body, stream, read=0.001 * 2000**fraction))

    def find_max_token_id(self):
        """Return the largest token id of `WORDS`, which is a lower bound on the vocabulary size."""
        return max(self.http.post("/tokenize", json={"prompt": " ".join(WORDS)}).json()["tokens"])

    def get_metrics(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return {sample.name.removeprefix("vllm:"): sample.value for family in families for sample in family.samples}

    def wait_until_idle(self):
        """Return the metrics once the server is idle, or after `IDLE_TIMEOUT_SECONDS`."""
        deadline = time.monotonic() + IDLE_TIMEOUT_SECONDS
        while _is_busy(metrics := self.get_metrics()) and time.monotonic() < deadline:
            time.sleep(0.02)
        return metrics

    def _iter_chunks(self, body, stream, read=TIMEOUT_SECONDS):
        options = {"json": body | {"stream": stream}, "timeout": httpx2.Timeout(TIMEOUT_SECONDS, read=read)}
        with self.http.stream("POST", "/v1/chat/completions", **options) as response:
            texts = response.iter_lines() if stream and response.is_success else [response.read().decode()]
            for text in texts:
                if text and text != "data: [DONE]":
                    if "error" in (chunk := json.loads(text.removeprefix("data: "))):
                        raise RuntimeError(f"The server failed a request: {chunk['error']['message']}")
                    yield chunk


def _is_busy(metrics):
    return any(metrics[name] for name in ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"))


class Traffic:
    """Generates greedy requests, whose lengths are fractions of the context length."""

    def __init__(self, server, seed, context, *, images):
        self.rng = random.Random(seed)
        self._context = context
        self._kinds = cycle(["short", "long", "shared", "schema", *["image"] * images])
        sample = " ".join(WORDS * 10)
        self._words_per_token = len(WORDS) * 10 / server.http.post("/tokenize", json={"prompt": sample}).json()["count"]
        self._shared_prefixes = [self._make_text(0.2), self._make_text(0.3)]

    def make_request(self):
        rng = self.rng
        kind = next(self._kinds)
        content = self._make_text(rng.uniform(0.3, 0.5) if kind == "long" else rng.uniform(0.01, 0.08))
        body = {"temperature": 0, "max_tokens": int(self._context * rng.uniform(0.02, 0.12)), "return_token_ids": True}
        if kind == "shared":
            content = f"{rng.choice(self._shared_prefixes)} {content}"
        elif kind == "image":  # the image comes first, so that only its hash distinguishes the prefixes
            content = [_make_image_part(rng.randrange(NUM_IMAGES)), {"type": "text", "text": content}]
        elif kind == "schema":
            body["response_format"] = {
                "type": "json_schema",
                "json_schema": {"name": "a", "schema": rng.choice(SCHEMAS)},
            }
        # Logprobs show the smallest error in the cache, and a penalty keeps a model from repeating one token.
        body |= {"logprobs": rng.random() < 0.6, "repetition_penalty": rng.choice([1, 1.5])}
        body |= {"ignore_eos": kind != "schema" and rng.random() < 0.7, "n": rng.choice([1, 1, 1, 2])}
        return kind, body | {"messages": [{"role": "user", "content": content}]}

    def _make_text(self, fraction):
        return " ".join(self.rng.choices(WORDS, k=1 + int(fraction * self._context * self._words_per_token)))


def _make_image_part(seed):
    """Return a narrow image, so that a tiling processor makes few tiles."""
    Image.frombytes("RGB", (128, 32), random.Random(seed).randbytes(128 * 32 * 3)).save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def make_reference_cases(server, traffic, count):
    """Return `count` cases, each a kind, a request body, and its output with no concurrent request."""
    return [(kind, body, server.generate(body)) for kind, body in (traffic.make_request() for _ in range(count))]


@dataclass
class Report:
    sent: Counter = field(default_factory=Counter)
    mismatches: Counter = field(default_factory=Counter)
    """Both count requests by kind."""
    memory: list = field(default_factory=list)
    metrics: dict = field(default_factory=dict)
    """Both are sampled after each round, once the server is idle."""

    @property
    def growth(self):
        """The memory growth from the second quarter of the rounds to the last. The first quarter fills the caches."""
        quarter = max(len(self.memory) // 4, 1)
        return statistics.median(self.memory[-quarter:]) - statistics.median(self.memory[: quarter * 2][-quarter:])

    def get_failures(self):
        usage, running = self.metrics["kv_cache_usage_perc"], self.metrics["num_requests_running"]
        checks = [
            (self.mismatches, f"Outputs differ from those of the same requests alone: {dict(self.mismatches)}."),
            (
                _is_busy(self.metrics),
                f"With no client left, {running:.0f} sequences run and {usage:.1%} of blocks leak.",
            ),
            (self.growth > MAX_GROWTH_BYTES, f"Memory grew by {self.growth / 1e6:.0f} MB."),
            (not self.metrics["num_preemptions_total"], "Nothing was preempted. Lower --cache, or run for longer."),
        ]
        return [message for failed, message in checks if failed]

    def __str__(self):
        return (
            f"{self.sent.total()} requests, {self.mismatches.total()} wrong, "
            f"{self.metrics['num_preemptions_total']:.0f} preemptions, "
            f"{self.metrics['prefix_cache_hits_total']:.0f} cached tokens, {self.memory[-1] / 1e6:.0f} MB"
        )


def run_soak(server, traffic, cases, *, seconds=float("inf"), requests=float("inf")):
    """Run full rounds until either limit is reached, and yield the report after each."""
    report = Report()
    deadline = time.monotonic() + seconds
    rng = traffic.rng
    with ThreadPoolExecutor(NUM_CLIENTS) as clients:
        while len(report.memory) < MIN_ROUNDS or (time.monotonic() < deadline and report.sent.total() < requests):
            calls = []
            for _ in range(ROUND_REQUESTS):
                stream = rng.random() < 0.5
                if rng.random() < DISCONNECT_PROBABILITY:  # the output is not checked, so the prompt can be new
                    call = clients.submit(
                        server.disconnect_early, traffic.make_request()[1], stream=stream, fraction=rng.random()
                    )
                    calls.append(("disconnect", call, None))
                else:
                    kind, body, expected = rng.choice(cases)
                    calls.append((kind, clients.submit(server.generate, body, stream=stream), expected))
            report.sent.update(kind for kind, _, _ in calls)
            report.mismatches.update(kind for kind, call, expected in calls if call.result() != expected)
            report.metrics = server.wait_until_idle()
            report.memory.append(server.process.memory_info().rss)
            yield report
            if _is_busy(report.metrics):  # with fewer blocks, the next round might never end
                return


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--seconds", type=float, default=1200, help="of mixed traffic; 0 skips it (default: 1200)")
    parser.add_argument("--requests", type=int, default=sys.maxsize, help="stop after this many, if that is sooner")
    parser.add_argument("--cases", type=int, default=40, help="requests whose outputs are checked (default: 40)")
    parser.add_argument("--context", type=int, default=1024, help="in tokens (default: 1024)")
    parser.add_argument("--cache", default="32M", help="bytes for one or two contexts (default: 32M)")
    parser.add_argument("--heavy-seconds", type=float, default=10, help="for each client; 0 skips (default: 10)")
    parser.add_argument("--heavy-context", type=int, default=4096, help="in tokens (default: 4096)")
    parser.add_argument("--heavy-cache", default="200M", help="counts as added memory (default: 200M)")
    parser.add_argument("--no-images", action="store_true", help="for a model that reads only text")
    parser.add_argument("--seed", type=int, default=0)
    args, flags = parser.parse_known_args(arguments)
    flags = [args.model, *flags, "--device", "cpu"]
    failures = run_mixed_traffic(args, flags) if args.seconds else []
    failures += run_heavy_clients(args, flags) if args.heavy_seconds else []
    return "\n".join(failures) or 0


def run_mixed_traffic(args, flags):
    flags = [*flags, "--max-model-len", str(args.context)]
    with serving(*flags, "--no-enable-prefix-caching") as started:
        server = Server(*started)
        traffic = Traffic(server, args.seed, args.context, images=not args.no_images)
        cases = make_reference_cases(server, traffic, args.cases)
    with serving(*flags, "--kv-cache-memory-bytes", args.cache) as started:
        server, start = Server(*started), time.monotonic()
        for report in run_soak(server, traffic, cases, seconds=args.seconds, requests=args.requests):
            print(f"{time.monotonic() - start:5.0f} s: {report}", flush=True)
    print(f"Sent {dict(sorted(report.sent.items()))}. Memory changed by {report.growth / 1e6:+.1f} MB.")
    return report.get_failures()


def run_heavy_clients(args, flags):
    limits = ["--max-model-len", str(args.heavy_context), "--kv-cache-memory-bytes", args.heavy_cache]
    failures = []
    with serving(*flags, *limits) as started:
        server = Server(*started)
        clients = heavy_clients.make_clients(args.heavy_context, server.find_max_token_id(), images=not args.no_images)
        for result in heavy_clients.run_clients(server, clients, args.heavy_seconds):
            print(result, flush=True)
            failures += result.get_failures()
    return failures


if __name__ == "__main__":
    sys.exit(main())
