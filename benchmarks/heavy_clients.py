"""The soak test's heavy clients: each repeats an expensive request, while a two-token request measures latency."""

import base64
import io
import json
import socket
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from PIL import Image

MAX_WAIT_SECONDS = 1.0
MAX_ADDED_BYTES = 1e9
NUM_SILENT_CONNECTIONS = 200

_POLL_SECONDS = 0.05
_PROBE = {"prompt": "Hello", "max_tokens": 2, "temperature": 0, "ignore_eos": True}
_COMPLETIONS, _CHAT = "/v1/completions", "/v1/chat/completions"


class Client(NamedTuple):
    """Without a `body`, it opens connections and sends nothing."""

    body: dict | None
    num_connections: int = 1
    reads_response: bool = True
    expected_status: int = 200
    """Beside 429, which any request may get under load."""


def make_clients(context, vocab_size, *, images):
    """Return the clients by name, for a server with `context` tokens of context."""
    unbounded = {"prompt": [5], "max_tokens": context - 1, "ignore_eos": True}
    long_prompts = [[(5 + start + index) % vocab_size for index in range(context - 8)] for start in range(8)]
    short_prompts = [[5, index % vocab_size] for index in range(1024)]
    token_tables = {
        "allowed_token_ids": list(range(vocab_size)),
        "logit_bias": dict.fromkeys(map(str, range(vocab_size)), 0.5),
        "bad_words": [f"word {index}" for index in range(1024)],
        "stop": [" " * 4090 + f"{index}" for index in range(64)],
    }
    ambiguous = 'root ::= x\nx ::= x x | [a-z ] | x " " x'
    deep = "".join(f'r{index} ::= "a" r{index + 1} | "b"\n' for index in range(1500))
    clients = {
        "many samples": Client(unbounded | {"prompt": [[5], [6]], "n": 128}),
        "many prompts": Client(unbounded | {"prompt": short_prompts, "max_tokens": 64}),
        "many requests": Client(unbounded, num_connections=64),
        "long prompts": Client({"prompt": long_prompts, "max_tokens": 4}),
        "prompt logprobs": Client({"prompt": long_prompts[0], "max_tokens": 1, "prompt_logprobs": 20}, 2),
        "logprobs": Client(unbounded | {"n": 128, "logprobs": 20, "max_tokens": 64}, 2),
        "unread stream": Client(unbounded | {"n": 128, "logprobs": 20, "stream": True}, reads_response=False),
        "token tables": Client({"prompt": short_prompts[:512], "max_tokens": 16, **token_tables}),
        "ambiguous grammar": Client(
            {"prompt": [5], "n": 128, "max_tokens": 8, "top_p": 0.9, "structured_outputs": {"grammar": ambiguous}}
        ),
        "deep grammar": Client(
            {"prompt": [5], "structured_outputs": {"grammar": f'root ::= r0\n{deep}r1500 ::= "c"'}}, 2
        ),
        "overlong prompt": Client({"prompt": "a b " * (30 * context)}, 8, expected_status=400),
        "silent connections": Client(None, NUM_SILENT_CONNECTIONS),
    }
    if images:
        content = [_make_image_part(shade) for shade in range(2)]
        clients["large images"] = Client({"messages": [{"role": "user", "content": content}], "max_tokens": 1}, 8)
    return clients


def _make_image_part(shade):
    """A file of 80 KB that decodes to 72 MB."""
    Image.new("RGB", (6000, 4000), (shade, 0, 0)).save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


@dataclass
class Result:
    name: str
    wait_seconds: list = field(default_factory=list)
    """Of each two-token request."""
    added_bytes: int = 0
    """The server's peak resident memory, over what it had before any heavy client."""
    statuses: Counter = field(default_factory=Counter)
    errors: set = field(default_factory=set)

    def get_failures(self):
        checks = [
            (max(self.wait_seconds) > MAX_WAIT_SECONDS, f"a two-token request took {max(self.wait_seconds):.2f} s"),
            (self.added_bytes > MAX_ADDED_BYTES, f"memory grew by {self.added_bytes / 1e6:.0f} MB"),
            *((True, error) for error in sorted(self.errors)),
        ]
        return [f"With {self.name}, {message}." for has_failed, message in checks if has_failed]

    def __str__(self):
        return (
            f"{self.name}: {len(self.wait_seconds)} two-token requests took at most {max(self.wait_seconds):.2f} s, "
            f"{self.added_bytes / 1e6:+.0f} MB, statuses {dict(self.statuses)}"
        )


def run_clients(server, clients, seconds):
    """Yield a `Result` for each client alone, for `seconds` each, and then for all together for four times as long."""
    server.http.post(_COMPLETIONS, json=_PROBE | {"structured_outputs": {"regex": "a+"}}).raise_for_status()
    initial_bytes = server.process.memory_info().rss
    for name, client in clients.items():
        yield _measure(server, name, {name: client}, seconds, initial_bytes)
    yield _measure(server, "all clients", clients, 4 * seconds, initial_bytes)


def _measure(server, name, clients, seconds, initial_bytes):
    result, stop = Result(name), threading.Event()
    address = server.http.base_url.host, server.http.base_url.port

    def watch_memory():
        while not stop.wait(_POLL_SECONDS):
            result.added_bytes = max(result.added_bytes, server.process.memory_info().rss - initial_bytes)

    def repeat_request(client_name, client, message):
        while not stop.is_set():
            if status := _send_request(address, message, stop, reads_response=client.reads_response):
                result.statuses[status] += 1
                if status not in (client.expected_status, 429):
                    result.errors.add(f"the client with {client_name} got status {status}")
            stop.wait(_POLL_SECONDS if status == 200 else 10 * _POLL_SECONDS)

    with ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor(1 + sum(client.num_connections for client in clients.values())))
        stack.callback(stop.set)
        futures = [pool.submit(watch_memory)]
        for client_name, client in clients.items():
            message = client.body and _encode_request(client.body)
            for _ in range(client.num_connections):
                if message:
                    futures.append(pool.submit(repeat_request, client_name, client, message))
                else:
                    stack.enter_context(socket.create_connection(address))
        deadline = time.monotonic() + seconds
        while not result.wait_seconds or time.monotonic() < deadline:
            time.sleep(4 * _POLL_SECONDS)
            start = time.monotonic()
            response = server.http.post(_COMPLETIONS, json=_PROBE)
            result.wait_seconds.append(time.monotonic() - start)
            if not response.is_success:
                result.errors.add(f"a two-token request got status {response.status_code}")
    for future in futures:
        future.result()
    server.wait_until_idle()
    return result


def _encode_request(body):
    path, data = _CHAT if "messages" in body else _COMPLETIONS, json.dumps(body).encode()
    headers = f"Host: localhost\r\nConnection: close\r\nContent-Type: application/json\r\nContent-Length: {len(data)}"
    return f"POST {path} HTTP/1.1\r\n{headers}\r\n\r\n".encode() + data


def _send_request(address, message, stop, *, reads_response):
    """Return the status, or None if none came before `stop`. A raw socket can be closed at any time."""
    head = b""
    with socket.create_connection(address) as connection, suppress(ConnectionError):
        connection.sendall(message)
        connection.settimeout(_POLL_SECONDS)
        if not reads_response:
            stop.wait()
        while not stop.is_set():
            with suppress(TimeoutError):
                if not (data := connection.recv(1 << 20)):
                    break
                head = (head + data[:12])[:12]
    return int(head[9:]) if len(head) == 12 else None
