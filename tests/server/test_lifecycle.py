"""The server runs in this process, so that a test can pause its engine between steps, or inject failures."""

import gc
import json
import socket
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import httpx
import openai
import pytest
import uvicorn
from anthropic.types import ErrorResponse
from openai.types.responses import ResponseFailedEvent
from pydantic import TypeAdapter

from lowbit import LLM
from lowbit.api.client import EngineClient
from lowbit.engine.messages import Update
from lowbit.server import app, budget, dispatcher, middleware
from lowbit.server.listener import get_url, listen
from lowbit.server.options import ServerOptions

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's warning about /v1/completions

LONG_REQUEST = {"prompt": [1, 5], "max_tokens": 200, "ignore_eos": True}


class PausableEngine:
    """The real engine, which steps only while `resume` is set. `transform` is applied to each step's updates."""

    def __init__(self, engine):
        self.engine = engine
        self.added_requests = []
        self.aborted_ids = []
        self.steps = 0
        self.resume = threading.Event()
        self.transform = lambda updates: updates

    def __getattr__(self, name):
        return getattr(self.engine, name)

    def add_request(self, request, is_streaming):
        if request.params.seed == 13:
            raise MemoryError
        self.engine.add_request(request, is_streaming=is_streaming)
        self.added_requests.append(request)

    def abort_request(self, request_id):
        self.engine.abort_request(request_id)
        self.aborted_ids.append(request_id)

    def run_step(self):
        self.steps += 1
        return self.transform(self.engine.run_step()) if self.resume.wait(0.005) else []


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.fixture(scope="module")
def llm(chat_directory):
    settings = {"max_num_batched_tokens": 8, "enable_prefix_caching": False}
    with LLM(chat_directory, max_model_len=256, threads=1, **settings) as model:
        yield model


@pytest.fixture
def engine(llm, monkeypatch):
    pausable_engine = PausableEngine(llm.engine)
    monkeypatch.setattr(llm, "client", EngineClient(pausable_engine))
    monkeypatch.setattr(app, "TICK_SECONDS", 0.01)
    yield pausable_engine
    llm.client.close()


@pytest.fixture
def http(llm, engine):
    application = app.create_app(llm, ServerOptions(["tiny"]))
    server = uvicorn.Server(uvicorn.Config(application, log_config=None, timeout_graceful_shutdown=1))
    with listen("127.0.0.1", 0) as listener, httpx.Client(base_url=get_url(listener), timeout=60) as client:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        wait_until(lambda: server.started)
        yield client
        server.should_exit = True
        thread.join()


def send_without_reading(http, **fields):
    body = json.dumps(LONG_REQUEST | fields)
    headers = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    connection = socket.create_connection((http.base_url.host, http.base_url.port))
    connection.sendall(f"POST /v1/completions HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode())
    return connection


def post_completion(http, **fields):
    return http.post("/v1/completions", json=LONG_REQUEST | {"max_tokens": 3} | fields)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("steps", "running", "tokens"), [(0, 0, 0), (1, 1, 0), (5, 1, 2)])
def test_disconnect_aborts_request_in_any_phase(http, llm, engine, stream, steps, running, tokens):
    update_counts = []

    def pause_after_step(updates):
        update_counts.append(len(updates))
        engine.resume.clear()
        return updates

    engine.transform = pause_after_step
    with send_without_reading(http, stream=stream, prompt=[9] * 30):
        wait_until(lambda: engine.added_requests)
        for step in range(1, steps + 1):
            engine.resume.set()
            wait_until(lambda step=step: len(update_counts) == step and not engine.resume.is_set())
        assert (llm.client.get_stats().num_running, sum(update_counts)) == (running, tokens)
    wait_until(lambda: engine.aborted_ids)
    assert engine.aborted_ids == [request.request_id for request in engine.added_requests]
    assert (engine.has_requests, llm.client.get_stats().cache_usage) == (False, 0)


@pytest.mark.parametrize("stream", [False, True])
def test_finished_request_is_garbage_collected(http, engine, stream):
    engine.resume.set()
    assert post_completion(http, stream=stream).status_code == 200
    request = weakref.ref(engine.added_requests.pop())

    def is_collected():
        gc.collect()
        return request() is None

    wait_until(is_collected)


def test_full_queue_returns_429_and_recovers(http, engine, monkeypatch):
    monkeypatch.setattr(dispatcher, "MAX_QUEUED_SEQUENCES", 3)
    monkeypatch.setattr(dispatcher, "RESERVED_SEQUENCES", 1)
    with send_without_reading(http, n=3):
        wait_until(lambda: engine.added_requests)
        assert post_completion(http, n=2).status_code == 429
        with send_without_reading(http):
            wait_until(lambda: len(engine.added_requests) == 2)
            refused = post_completion(http)
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
    wait_until(lambda: len(engine.aborted_ids) == 2)
    engine.resume.set()
    assert post_completion(http, n=3).status_code == 200


def test_event_loop_responds_while_engine_and_tokenizer_block(http, engine, llm, monkeypatch):
    blocked, release = threading.Semaphore(0), threading.Event()

    def block(result):
        blocked.release()
        release.wait()
        return result

    engine.transform = block
    engine.resume.set()
    with ThreadPoolExecutor() as pool:
        try:
            replies = [pool.submit(post_completion, http)]
            assert blocked.acquire(timeout=60)
            monkeypatch.setattr(llm.get_tokenizer(), "encode", lambda *_, **__: block([1, 5]))
            replies.append(pool.submit(post_completion, http, prompt="text"))
            assert blocked.acquire(timeout=60)
            assert http.get("/health").status_code == 200
        finally:
            release.set()
    assert [reply.result().status_code for reply in replies] == [200, 200]


def test_idle_engine_runs_no_steps(http, engine):
    engine.resume.set()
    post_completion(http)
    time.sleep(0.3)
    steps = engine.steps
    time.sleep(0.3)
    assert engine.steps == steps


def test_request_failure_affects_no_other_request(http, engine):
    def inject_failure(update):
        if not any(
            request.request_id == update.request_id and request.params.seed == 7 for request in engine.added_requests
        ):
            return update
        engine.abort_request(update.request_id)
        return replace(update, finish_reason="error", error="Injected failure.")

    engine.transform = lambda updates: list(map(inject_failure, updates))
    client = openai.OpenAI(base_url=str(http.base_url.join("/v1")), api_key="none", max_retries=0)
    with client, ThreadPoolExecutor() as pool:
        healthy, non_streaming = (pool.submit(post_completion, http, seed=seed) for seed in (1, 7))
        streamed = client.completions.create(model="tiny", prompt="a", seed=7, stream=True)
        assert post_completion(http, seed=13).status_code == 500
        wait_until(lambda: len(engine.added_requests) == 3)
        engine.resume.set()
        with pytest.raises(openai.APIError, match="Injected failure"):
            list(streamed)
    assert (non_streaming.result().status_code, non_streaming.result().json()["error"]["message"]) == (
        500,
        "Injected failure.",
    )
    assert healthy.result().json()["usage"]["completion_tokens"] == 3


def test_server_recovers_from_failed_step(http, engine):
    engine.transform = lambda updates: 1 / 0
    engine.resume.set()
    assert post_completion(http).status_code == 500
    engine.transform = lambda updates: updates
    assert post_completion(http).status_code == 200


def test_health_returns_503_after_engine_stops(http, llm):
    llm.client.close()
    assert (http.get("/health").status_code, post_completion(http).status_code) == (503, 503)


def test_health_returns_503_while_step_stalls(http, engine, monkeypatch):
    monkeypatch.setattr(dispatcher, "MAX_STEP_SECONDS", 0.2)
    release = threading.Event()
    engine.transform = lambda updates: release.wait() and updates
    engine.resume.set()
    try:
        with send_without_reading(http):
            wait_until(lambda: http.get("/health").status_code == 503)
    finally:
        release.set()
    wait_until(lambda: http.get("/health").status_code == 200)


@pytest.mark.parametrize(("limit", "value"), [("MAX_UNREAD_UPDATES", 500), ("MAX_UNREAD_SECONDS", 0.3)])
def test_stalled_reader_is_dropped_without_blocking_others(http, engine, monkeypatch, caplog, limit, value):
    monkeypatch.setattr(dispatcher, limit, value)

    def add_request(request, is_streaming):
        """The real engine never gets the request with the seed 5, which `run_step` extends forever."""
        if request.params.seed == 5:
            engine.added_requests.append(request)
        else:
            engine.engine.add_request(request, is_streaming=is_streaming)

    def run_step():
        time.sleep(0.002)
        request_ids = [
            request.request_id for request in engine.added_requests if request.request_id not in engine.aborted_ids
        ]
        return [*(Update(request_id, 0, "a" * 20_000, [7]) for request_id in request_ids), *engine.engine.run_step()]

    engine.add_request = add_request
    engine.run_step = run_step

    with send_without_reading(http, stream=True, seed=5):
        wait_until(lambda: engine.added_requests)
        assert post_completion(http).status_code == 200
        wait_until(lambda: engine.added_requests[0].request_id in engine.aborted_ids)
    assert "stopped reading" in caplog.text


def test_budget_refuses_large_bodies_but_admits_small_ones_when_full(http, engine, monkeypatch):
    monkeypatch.setattr(budget, "MAX_BUDGET_BYTES", 2_000_000)
    padding = "a" * 330_000
    with send_without_reading(http, user=padding):
        wait_until(lambda: engine.added_requests)
        assert post_completion(http, user=padding).status_code == 429
        assert post_completion(http, user=padding * 2).status_code in (400, 429)
        assert http.post("/tokenize", json={"prompt": "a" * 1000}).status_code == 200
    engine.resume.set()
    wait_until(lambda: post_completion(http, user=padding).status_code == 200)


def test_server_returns_408_on_body_read_timeout(http, monkeypatch):
    monkeypatch.setattr(middleware, "BODY_TIMEOUT_SECONDS", 0.1)
    with socket.create_connection((http.base_url.host, http.base_url.port), timeout=30) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
        assert connection.recv(12) == b"HTTP/1.1 408"


def test_status_line_is_logged_only_under_load(http, engine, caplog):
    caplog.set_level("INFO", "lowbit")
    idle = 'vllm:num_requests_waiting{engine="0",model_name="tiny"} 0.0'
    with send_without_reading(http):
        wait_until(lambda: "0 running, 1 waiting" in caplog.text)
        assert 'vllm:num_requests_waiting{engine="0",model_name="tiny"} 1.0' in http.get("/metrics").text
    wait_until(lambda: engine.aborted_ids and idle in http.get("/metrics").text)
    caplog.clear()
    time.sleep(0.4)
    assert "tokens/s" not in caplog.text


@pytest.mark.parametrize(
    ("route", "fields", "event_adapter"),
    [
        ("/v1/messages", {"messages": [{"role": "user", "content": "a"}]}, TypeAdapter(ErrorResponse)),
        ("/v1/responses", {"input": "a"}, TypeAdapter(ResponseFailedEvent)),
    ],
)
def test_stream_error_uses_api_format(http, engine, route, fields, event_adapter):
    engine.transform = lambda updates: 1 / 0
    engine.resume.set()
    lines = http.post(route, json=fields | {"stream": True}).text.split("data: ")
    assert "ZeroDivisionError" in repr(event_adapter.validate_json(lines[-1]))
