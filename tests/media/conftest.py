import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from lowbit.core.config import Config
from lowbit.media.processors.registry import load_processor

CONFIGS = {
    "qwen2_5_vl": {"vision_config": {"patch_size": 14, "spatial_merge_size": 2, "temporal_patch_size": 2}},
    "idefics3": {"scale_factor": 2, "vision_config": {"patch_size": 8, "image_size": 48}},
}


@pytest.fixture(scope="session")
def make_processor(tmp_path_factory):
    """`files` maps the names of a model directory's JSON files to their contents."""

    def make(model_type, files=None, directory=None, **kwargs):
        directory = directory or tmp_path_factory.mktemp("model")
        for name, content in (files or {}).items():
            (directory / f"{name}.json").write_text(json.dumps(content))
        return load_processor(
            directory, Config("config.json", {"model_type": model_type, **CONFIGS[model_type]}), kwargs
        )

    return make


@pytest.fixture
def http_server(monkeypatch):
    """Run a web server on loopback. `routes` maps a path to a function of the handler; see also `requested_paths`."""
    monkeypatch.setenv("no_proxy", "*")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requested_paths.append(self.path)
            try:
                server.routes[self.path](self)
            except ConnectionError:
                self.close_connection = True

        def respond(self, status, body=b"", **headers):
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name.replace("_", "-"), value)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.routes, server.requested_paths = {}, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()
