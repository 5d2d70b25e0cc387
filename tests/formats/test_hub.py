"""Downloads, against a mock hub on loopback."""

import errno
import hashlib
import json
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import Mock
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants, file_download

from lowbit import quantize
from lowbit.core.errors import LowbitError
from lowbit.formats.hub import open_headers, resolve_model_directory
from lowbit.formats.source import Checkpoint
from lowbit.quantizer.convert import convert
from tests.support.chat_model import WEIGHTS as FIXTURE

COMMIT = "1234567890" * 4
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
METADATA_FILES = {
    name: json.dumps({"file": name})
    for name in ("config.json", "tokenizer.json", "generation_config.json", "chat_template.jinja")
}
WEIGHTS = {name: name for name in SHARDS} | {
    "model.safetensors.index.json": json.dumps({"weight_map": dict(enumerate(SHARDS))})
}
UNNEEDED_FILES = [
    "consolidated.safetensors",
    "pytorch_model.bin",
    "onnx/config.json",
    "original/model.safetensors",
    "model.py",
]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        name = path.partition(f"/resolve/{COMMIT}/")[2]
        if "/acme/tiny" not in path:
            self.send_reply(404, X_Error_Code="RepoNotFound")
        elif "/tree/" in path:
            files = [
                {"type": "file", "path": n, "size": len(t), "oid": compute_digest(t)} for n, t in hub.files.items()
            ]
            self.send_reply(200, json.dumps(files))
        elif path.endswith(("/tiny", "/main", "/v2", COMMIT)):
            self.send_reply(200, json.dumps({"id": "acme/tiny", "sha": COMMIT}))
        elif not name:
            self.send_reply(404, X_Error_Code="RevisionNotFound")
        elif hub.gated:
            self.send_reply(403, X_Error_Code="GatedRepo")
        elif name in hub.failing and self.command == "GET":
            self.send_reply(400)
        elif span := self.headers["range"]:
            first, last = map(int, span.removeprefix("bytes=").split("-"))
            self.send_reply(206, hub.files[name][first : last + 1])
        else:
            self.send_reply(200, hub.files[name], ETag=f'"{compute_digest(hub.files[name])}"', X_Repo_Commit=COMMIT)

    do_HEAD = do_GET

    def send_reply(self, status, body="", **headers):
        self.send_response(status)
        for key, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(key.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body.encode("latin-1"))

    def log_message(self, *arguments):
        pass


def compute_digest(text):
    return hashlib.sha1(text.encode()).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files = METADATA_FILES | WEIGHTS | dict.fromkeys(UNNEEDED_FILES, "unneeded")
        self.requests, self.failing, self.gated = [], [], False
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()

    def list_fetched(self):
        return {path.partition(f"{COMMIT}/")[2] for path in self.requests if "/resolve/" in path}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = Hub()
    address = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    yield server
    server.stop()


def read_contents(directory):
    return {str(path.relative_to(directory)): path.read_text() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("revision", [None, "v2", COMMIT])
def test_download_fetches_only_needed_files_once(hub, tmp_path, revision):
    directory = resolve_model_directory("acme/tiny", revision=revision, download_dir=str(tmp_path / "my models"))
    assert directory.is_relative_to(tmp_path / "my models")
    assert read_contents(directory) == METADATA_FILES | WEIGHTS
    hub.requests.clear()
    assert (
        resolve_model_directory("acme/tiny", revision=revision, download_dir=str(tmp_path / "my models")) == directory
    )
    assert not hub.requests


@pytest.mark.parametrize("has_json", [True, False])
def test_sentencepiece_model_is_fetched_only_without_tokenizer_json(hub, has_json):
    hub.files["tokenizer.model"] = "pieces"
    if not has_json:
        del hub.files["tokenizer.json"]
    assert (resolve_model_directory("acme/tiny", weights=False) / "tokenizer.model").exists() != has_json


def test_symlink_loop_is_not_taken_for_hub_id(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model").symlink_to("model")
    with pytest.raises(LowbitError, match="Cannot open"):
        resolve_model_directory("model")
    assert not hub.requests


def test_download_can_defer_weights(hub):
    assert read_contents(resolve_model_directory("acme/tiny", weights=False)) == METADATA_FILES
    assert read_contents(resolve_model_directory("acme/tiny")) == METADATA_FILES | WEIGHTS


@pytest.mark.parametrize("name", [SHARDS[1], "chat_template.jinja"])
def test_download_resumes_after_failure(hub, name):
    hub.failing = [name]
    with pytest.raises(LowbitError, match="could not be downloaded"):
        resolve_model_directory("acme/tiny")
    hub.failing, hub.requests = [], []
    assert read_contents(resolve_model_directory("acme/tiny")) == METADATA_FILES | WEIGHTS
    assert "config.json" not in hub.list_fetched()


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS])
def test_download_reports_disk_error(hub, number):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(file_download, "http_get", Mock(side_effect=OSError(number, os.strerror(number))))
        with pytest.raises(LowbitError, match=f"Cannot store acme/tiny.*{os.strerror(number)}.*--download-dir"):
            resolve_model_directory("acme/tiny")
    assert read_contents(resolve_model_directory("acme/tiny")) == METADATA_FILES | WEIGHTS


def test_download_runs_on_main_thread(hub):
    def interrupt(*_, **__):
        assert threading.current_thread() is threading.main_thread()
        raise KeyboardInterrupt

    resolve_model_directory("acme/tiny", weights=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(file_download, "http_get", interrupt)
        with pytest.raises(KeyboardInterrupt):
            resolve_model_directory("acme/tiny")
    assert read_contents(resolve_model_directory("acme/tiny")) == METADATA_FILES | WEIGHTS


def test_cache_without_file_list_works_offline(hub, tmp_path):
    resolve_model_directory("acme/tiny")
    hub.stop()
    cache = shutil.copytree(tmp_path / "cache", tmp_path / "older", ignore=shutil.ignore_patterns("trees"))
    directory = resolve_model_directory("acme/tiny", download_dir=cache)
    assert read_contents(directory) == METADATA_FILES | WEIGHTS
    (directory / SHARDS[1]).unlink()
    with pytest.raises(LowbitError, match=SHARDS[1]):
        resolve_model_directory("acme/tiny", download_dir=cache)


def test_download_fails_offline_without_cache(hub):
    hub.stop()
    with pytest.raises(LowbitError, match=r"acme/tiny.*could not be downloaded"):
        resolve_model_directory("acme/tiny")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"tiny.Q4_0.gguf": "x"}, "GGUF"),
        (METADATA_FILES | {"pytorch_model.bin": "x"}, "pickled"),
        (WEIGHTS | {"config.json": '{"quantization": {"bits": 4}}'}, "MLX"),
        (WEIGHTS | {"config.json": '{"quantization_config": {"quant_method": "bitsandbytes"}}'}, "bitsandbytes"),
        (METADATA_FILES | {SHARDS[0]: "x"}, f"lacks {SHARDS[1]}"),
        (WEIGHTS, "lacks config.json"),
    ],
)
def test_unsupported_model_is_refused_before_weight_download(hub, files, message):
    hub.files = files
    with pytest.raises(LowbitError, match=message):
        resolve_model_directory("acme/tiny")
    assert all(name.endswith((".json", ".jinja")) for name in hub.list_fetched())


def test_download_reports_gated_repository(hub):
    hub.gated = True
    for _ in range(2):  # the second time, its file list is cached
        with pytest.raises(LowbitError, match=r"acme/tiny is a gated repository.*HF_TOKEN"):
            resolve_model_directory("acme/tiny")


def test_download_reports_unknown_repository_or_revision(hub):
    with pytest.raises(LowbitError, match=r"no directory 'models/lama', and the Hugging Face hub has no model"):
        resolve_model_directory("models/lama")
    with pytest.raises(LowbitError, match="no revision 'v3'"):
        resolve_model_directory("acme/tiny", revision="v3")


@pytest.mark.parametrize("path", ["./lama", "/models/lama", "a/b/c", "~/no such model", r"C:\models", "", "a" * 5000])
def test_mistyped_path_sends_no_request(hub, path):
    with pytest.raises(LowbitError, match=r"Check (the|its) path"):
        resolve_model_directory(path)
    assert not hub.requests


def test_local_path_must_be_directory(tmp_path):
    assert resolve_model_directory(str(tmp_path)) == tmp_path
    (tmp_path / "tiny.gguf").touch()
    with pytest.raises(LowbitError, match="GGUF"):
        resolve_model_directory(str(tmp_path / "tiny.gguf"))


def test_headers_are_read_without_downloading_weights(hub, tmp_path):
    hub.files = {name: (FIXTURE / name).read_bytes().decode("latin-1") for name in ("config.json", "model.safetensors")}
    remote, local = open_headers("acme/tiny"), Checkpoint(FIXTURE)
    assert (remote.format, remote.nbytes) == ("awq", local.nbytes)
    assert {n: (e.dtype, e.shape) for n, e in remote.entries.items()} == {
        n: (e.dtype, e.shape) for n, e in local.entries.items()
    }
    assert not list(tmp_path.rglob("*.safetensors"))


@pytest.mark.parametrize("fixture", ["qwen2_5_vl_float", "llama_awq_w4g128"])
def test_output_of_hub_id_has_auxiliary_files_of_source(hub, tmp_path, fixture):
    source = FIXTURE.parent / fixture
    names = ["LICENSE", "licence.txt", "NOTICE", "USE_POLICY.md", "tokenizer.model", "merges.txt", "modeling_tiny.py"]
    auxiliary_files = {name: f"# {name}" for name in [*names, "additional_chat_templates/tool_use.jinja"]}
    auxiliary_files |= {"LICENSES/MIT.txt": "MIT terms", "licenses/vision/terms.md": "Vision terms"}
    hub.files = {name: (source / name).read_bytes().decode("latin-1") for name in ("config.json", "model.safetensors")}
    hub.files |= auxiliary_files | {
        "README.md": "---\nlicense: mit\n---\nOriginal card",
        "tokenizer/model.onnx": "unneeded",
    }
    if fixture.endswith("float"):
        quantize("acme/tiny", tmp_path / "out", method="rtn", no_eval=True, threads=1)
    else:
        convert("acme/tiny", tmp_path / "out", "gptq")
        assert (tmp_path / "out" / "README.md").read_text().startswith(hub.files["README.md"])
    assert (tmp_path / "out" / "README.md").read_text().startswith("---\nlicense: mit\n")
    assert {name: (tmp_path / "out" / name).read_text() for name in auxiliary_files} == auxiliary_files
    assert "tokenizer/model.onnx" not in hub.list_fetched()
