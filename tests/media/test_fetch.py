import asyncio
import base64
import os
import socket
import time
from urllib.parse import quote_from_bytes

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lowbit.core.errors import LowbitError
from lowbit.media import fetch
from lowbit.media.fetch import MediaPolicy

LOOPBACK_POLICY = MediaPolicy(["127.0.0.1"])


def make_redirect(location):
    return lambda handler: handler.respond(302, Location=location)


@given(st.binary(max_size=200))
def test_data_url_accepts_all_encodings(content):
    plain = base64.b64encode(content).decode()
    encodings = [
        plain,
        plain.rstrip("="),
        base64.urlsafe_b64encode(content).decode(),
        base64.encodebytes(content).decode().replace("\n", "\r\n"),
        quote_from_bytes(plain.encode(), safe=""),
    ]
    for encoded in encodings:
        assert MediaPolicy().read(f"data:image/png;base64,{encoded}") == content
    assert MediaPolicy().read(f"DATA:;charset=x;BASE64,{plain}") == content
    assert MediaPolicy().read(f"data:image/png,{quote_from_bytes(content)}") == content


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("data:image/png;base64", "comma"),
        ("data:image/png;base64,ab*d", "base64"),
        ("data:image/png;base64,abcde", "base64"),
        ("data:image/png;base64,\ud800", "base64"),
        ("photo.png", "must start with 'data:'"),
        ("", "must start with 'data:'"),
        (None, "must start with 'data:'"),
    ],
)
def test_malformed_url_is_refused(url, message):
    with pytest.raises(LowbitError, match=message):
        MediaPolicy().read(url)


def test_default_policy_refuses_hosts_and_files(http_server, tmp_path):
    (tmp_path / "a").write_bytes(b"a")
    with pytest.raises(LowbitError, match="--allowed-media-domains"):
        MediaPolicy().read(f"{http_server.url}/a")
    with pytest.raises(LowbitError, match="--allowed-local-media-path"):
        MediaPolicy().read((tmp_path / "a").as_uri())
    assert http_server.requested_paths == []


def test_download_follows_redirects_among_allowed_hosts(http_server):
    http_server.routes = {
        "/a": make_redirect("/b"),
        "/b": make_redirect(f"{http_server.url}/c?x=1"),
        "/c?x=1": lambda p: p.respond(200, b"seen"),
    }
    assert LOOPBACK_POLICY.read(f"{http_server.url}/a") == b"seen"

    async def read_in_event_loop():
        return MediaPolicy(["LocalHost"]).read(f"HTTP://LOCALHOST:{http_server.server_port}/c?x=1")

    assert asyncio.run(read_in_event_loop()) == b"seen"


def test_download_never_contacts_disallowed_host(http_server, tmp_path):
    other = f"localhost:{http_server.server_port}"
    (tmp_path / "a").write_bytes(b"a")
    http_server.routes = {
        "/host": make_redirect(f"http://{other}/secret"),
        "/file": make_redirect((tmp_path / "a").as_uri()),
    }
    for url in (f"{http_server.url}/host", f"http://{other}/secret", f"http://127.0.0.1@{other}/secret"):
        with pytest.raises(LowbitError, match="'localhost' is not allowed"):
            LOOPBACK_POLICY.read(url)
    with pytest.raises(LowbitError, match="not http"):
        MediaPolicy(["127.0.0.1"], tmp_path).read(f"{http_server.url}/file")
    assert http_server.requested_paths == ["/host", "/file"]


def test_download_error_names_cause(http_server):
    http_server.routes = {
        "/loop": make_redirect("/loop"),
        "/gone": lambda handler: handler.respond(404),
        "/short": lambda handler: handler.respond(200, b"abc", Content_Length="10"),
    }
    for path, message in [("/loop", "redirects more than 5"), ("/gone", "returned 404"), ("/short", "Cannot download")]:
        with pytest.raises(LowbitError, match=message):
            LOOPBACK_POLICY.read(http_server.url + path)
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        with pytest.raises(LowbitError, match="Cannot download"):
            LOOPBACK_POLICY.read(f"http://127.0.0.1:{closed_socket.getsockname()[1]}/")


def test_size_limit_applies_to_every_source(http_server, tmp_path, monkeypatch):
    def send_forever(handler):
        handler.respond(200)
        while True:
            handler.wfile.write(bytes(100))

    monkeypatch.setattr(fetch, "MAX_BYTES", 1000)
    http_server.routes = {
        "/endless": send_forever,
        "/declared": lambda handler: handler.respond(200, Content_Length="1001"),
    }
    (tmp_path / "big").write_bytes(bytes(1001))
    for url in (
        f"{http_server.url}/endless",
        f"{http_server.url}/declared",
        (tmp_path / "big").as_uri(),
        "data:," + "A" * 2000,
    ):
        with pytest.raises(LowbitError, match="at most"):
            MediaPolicy(["127.0.0.1"], tmp_path).read(url)


@pytest.mark.parametrize("start", [b"HTTP/1.0 200 OK\r\nSlow: ", b"HTTP/1.0 200 OK\r\n\r\n"], ids=["header", "body"])
def test_download_times_out_on_slow_server(http_server, monkeypatch, start):
    def send_slowly(handler):
        handler.wfile.write(start)
        while True:
            handler.wfile.write(b"x")
            time.sleep(0.01)

    monkeypatch.setattr(fetch, "DOWNLOAD_SECONDS", 0.3)
    http_server.routes = {"/": send_slowly}
    with pytest.raises(LowbitError, match="took more than"):
        LOOPBACK_POLICY.read(http_server.url)


def test_local_files_are_confined_to_directory(tmp_path):
    directory, sibling = tmp_path / "my images", tmp_path / "my images 2"
    for parent in (directory, sibling):
        parent.mkdir()
        (parent / "é #1.png").write_bytes(parent.name.encode())
    (tmp_path / "link").symlink_to(directory)
    (directory / "inward").symlink_to(directory / "é #1.png")
    (directory / "outward").symlink_to(sibling)
    policy = MediaPolicy(allowed_local_path=tmp_path / "link")
    for path in (directory / "é #1.png", directory / "inward", tmp_path / "link" / "inward"):
        assert policy.read(path.as_uri()) == b"my images"
    for path in (sibling, directory / "outward", directory / ".." / sibling.name):
        for name in ("é #1.png", "absent"):
            with pytest.raises(LowbitError, match="outside the directory"):
                policy.read((path / name).as_uri())


def test_non_regular_files_are_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to(tmp_path / "loop")
    for name, message in [("pipe", "regular"), ("", "regular"), ("loop", "Cannot read"), ("a%00", "null")]:
        with pytest.raises(LowbitError, match=message):
            MediaPolicy(allowed_local_path=tmp_path).read(f"{tmp_path.as_uri()}/{name}")


def test_invalid_policy_is_refused(tmp_path):
    for domain in ("https://example.com", "example.com:80", "*.example.com", ""):
        with pytest.raises(LowbitError, match="host names"):
            MediaPolicy([domain])
    with pytest.raises(LowbitError, match="must name a directory"):
        MediaPolicy(allowed_local_path=tmp_path / "absent")
