"""The limits on what one client's connections and work cost other clients. The server runs in this process."""

import base64
import io
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
import uvicorn
from PIL import Image

from lowbit import LLM
from lowbit.media import image as image_module
from lowbit.server import budget, connection, middleware
from lowbit.server.app import create_app
from lowbit.server.listener import get_url, listen
from lowbit.server.options import ServerOptions
from tests.server.test_lifecycle import wait_until
from tests.support.chat_model import write_vision_model

CHAT = "/v1/chat/completions"
MAX_CONNECTIONS = 48


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    directory = write_vision_model(tmp_path_factory.mktemp("vision"))
    with LLM(directory, threads=1, dtype="float32", allowed_media_domains=["127.0.0.1"]) as model:
        yield model


@pytest.fixture
def app(llm, monkeypatch):
    monkeypatch.setattr(budget, "SMALL_JOB_THREADS", 1)
    return create_app(llm, ServerOptions(["tiny"]))


@pytest.fixture
def http(app):
    protocol = connection.make_protocol(MAX_CONNECTIONS)
    server = uvicorn.Server(uvicorn.Config(app, http=protocol, log_config=None, timeout_graceful_shutdown=1))
    with listen("127.0.0.1", 0) as listener, httpx.Client(base_url=get_url(listener), timeout=60) as client:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        wait_until(lambda: server.started)
        try:
            yield client
            wait_until(lambda: app.state.budget.used_bytes == 0)
        finally:
            server.should_exit = True
            thread.join()


def connect(http, data=b""):
    client = socket.create_connection((http.base_url.host, http.base_url.port), timeout=30)
    client.sendall(data)
    return client


def format_request(route, fields):
    body = json.dumps(fields)
    headers = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    return f"POST {route} HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode()


def read_until_closed(client):
    data = b""
    with suppress(ConnectionError):
        while chunk := client.recv(1 << 16):
            data += chunk
    return data


def make_image_body(url, count=1):
    content = [{"type": "image_url", "image_url": {"url": url}}] * count
    return {
        "messages": [{"role": "user", "content": content}],
        "max_tokens": 1,
        "mm_processor_kwargs": {"max_pixels": 256},
    }


def make_image_url(side_length):
    Image.new("LA", (side_length, side_length)).save(file := io.BytesIO(), "PNG")
    return f"data:;base64,{base64.b64encode(file.getvalue()).decode()}"


def get_small_request_status(http):
    return http.post("/v1/completions", json={"prompt": "a", "max_tokens": 2}).status_code


@pytest.mark.parametrize("data", [b"", b"POST / HT", b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\nGET /"])
def test_connection_closes_on_header_timeout(http, monkeypatch, data):
    monkeypatch.setattr(connection, "HEADER_TIMEOUT_SECONDS", 0.3)
    with connect(http, data) as client:
        assert read_until_closed(client).count(b"200 OK") == data.count(b"/health")


def test_header_timeout_spares_request_in_progress(http, monkeypatch):
    monkeypatch.setattr(connection, "HEADER_TIMEOUT_SECONDS", 0.5)
    request = format_request("/tokenize", {"prompt": "a"})
    with connect(http, request[:-1]) as client, connect(http) as idle_client:
        read_until_closed(idle_client)
        client.sendall(request[-1:])
        assert client.recv(12) == b"HTTP/1.1 200"


def test_connection_limit_closes_longest_idle_connection(http):
    with ExitStack() as stack:
        clients = [stack.enter_context(connect(http)) for _ in range(MAX_CONNECTIONS)]
        assert get_small_request_status(http) == 200
        clients[0].settimeout(connection.HEADER_TIMEOUT_SECONDS / 3)
        assert read_until_closed(clients[0]) == b""


def test_body_times_out_below_minimum_rate(http, monkeypatch):
    monkeypatch.setattr(middleware, "BODY_TIMEOUT_SECONDS", 0.5)
    request, reply = format_request("/tokenize", {"prompt": "a" * 1000}), b""
    with connect(http, request[:-1000]) as client:
        client.settimeout(0.05)
        for _ in range(400):
            client.sendall(b"a")
            with suppress(TimeoutError):
                reply = client.recv(12)
                break
    assert reply == b"HTTP/1.1 408"


def test_unread_response_is_freed_on_write_timeout(http, app, monkeypatch):
    monkeypatch.setattr(connection, "WRITE_TIMEOUT_SECONDS", 0.2)
    with connect(http, format_request("/detokenize", {"tokens": [253] * 1_000_000})) as client:
        assert client.recv(12) == b"HTTP/1.1 200"
        wait_until(lambda: app.state.budget.used_bytes == 0)
        assert not read_until_closed(client).endswith(b"\r\n0\r\n\r\n")


def test_slow_downloads_delay_no_other_request(http):
    started, release = threading.Semaphore(0), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            started.release()
            release.wait()
            self.send_error(404)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as origin, ThreadPoolExecutor(41) as pool:
        pool.submit(origin.serve_forever)
        try:
            body = make_image_body(f"http://127.0.0.1:{origin.server_port}/a.png")
            replies = [pool.submit(http.post, CHAT, json=body) for _ in range(40)]
            assert all(started.acquire(timeout=20) for _ in range(budget.MAX_DOWNLOADS))
            assert get_small_request_status(http) == 200
            assert http.post(CHAT, json=make_image_body(make_image_url(16))).status_code == 200
            assert not any(reply.done() for reply in replies)
            release.set()
            assert {reply.result().status_code for reply in replies} == {400}
        finally:
            release.set()
            origin.shutdown()


@pytest.mark.parametrize("route", [CHAT, "/tokenize"])
def test_image_decoding_is_serial_and_stops_on_disconnect(http, app, monkeypatch, route):
    loads, release, real_loader = [], threading.Event(), image_module.LoadedImage.__init__

    def load_when_released(self, image):
        loads.append(image.size)
        release.wait()
        real_loader(self, image)

    monkeypatch.setattr(image_module.LoadedImage, "__init__", load_when_released)
    try:
        with ExitStack() as stack:
            for _ in range(8):
                stack.enter_context(connect(http, format_request(route, make_image_body(make_image_url(32), count=9))))
            wait_until(lambda: loads and len(app.state.dispatcher._admitted_jobs) == 8)
            assert get_small_request_status(http) == 200
        wait_until(lambda: not app.state.dispatcher._admitted_jobs)
        assert http.get("/health").status_code == 200
        assert app.state.budget.used_bytes > 0
    finally:
        release.set()
    wait_until(lambda: app.state.budget.used_bytes == 0)
    assert len(loads) == 1


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        (CHAT, make_image_body(make_image_url(1000))),
        ("/v1/completions", {"prompt": "a", "n": 128, "max_tokens": 200, "ignore_eos": True, "logprobs": 20}),
        ("/v1/completions", {"prompt": [[5] * 200] * 30, "max_tokens": 1, "prompt_logprobs": 20}),
    ],
)
def test_request_beyond_budget_is_refused(http, monkeypatch, route, fields):
    monkeypatch.setattr(budget, "MAX_BUDGET_BYTES", 2 << 20)
    response = http.post(route, json=fields)
    assert (response.status_code, "2 MiB of memory" in response.text) == (400, True)
    assert get_small_request_status(http) == 200
