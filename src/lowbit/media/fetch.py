"""The allowed sources of images and videos, and their size limits."""

import base64
import os
import re
import stat
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from urllib.parse import unquote_to_bytes, urlsplit

from lowbit.core.errors import LowbitError
from lowbit.core.quota import get_quota

MAX_IMAGES = 64
"""In one request."""
MAX_VIDEOS = 8
"""In one request."""
MAX_BYTES = 256 * 2**20
"""Of one file."""
MAX_PIXELS = 120_000_000
"""Of an image or a frame as it arrives."""
MAX_SIDE = 65_535
MAX_SCALED_PIXELS = 2 * 16_384 * 28 * 28
"""Of an image, or all frames of a video, as the encoder's input: 16,384 of Qwen2.5-VL's video tokens."""
MAX_FRAMES = 768
"""Sampled from one video."""
MAX_SOURCE_FRAMES = 108_000
"""In a video file: an hour at 30 a second."""
MAX_SOURCE_PIXELS = 36_000 * 1920 * 1080
"""In all frames of a video file, each of which is decoded: 20 minutes of 1080p."""
MAX_REDIRECTS = 5
DOWNLOAD_SECONDS = 30.0

_DATA_URL = re.compile(r"data:([^,]{0,200}),", re.IGNORECASE)
# Ends outside an escape. Unquoting needs an object for each escape, so it is given a bounded run at a time.
_UNQUOTE_RUN = re.compile(r".{1,65536}[^%]*", re.DOTALL)
_HOST = re.compile(r"[\w-]+(\.[\w-]+)*|\[?([\da-f]*:){2,7}[\da-f]*]?", re.IGNORECASE)


class MediaPolicy:
    """Resolves the URLs of requests: data URLs, and the hosts and the directory that the operator allows."""

    def __init__(
        self, allowed_domains: Iterable[str] | None = (), allowed_local_path: str | os.PathLike[str] | None = None
    ) -> None:
        domains = [allowed_domains] if isinstance(allowed_domains, str) else allowed_domains or ()
        self._hosts = frozenset(map(_normalize_host, domains))
        self._directory = Path(os.path.realpath(Path(allowed_local_path).expanduser())) if allowed_local_path else None
        if self._directory and not self._directory.is_dir():
            raise LowbitError(f"--allowed-local-media-path must name a directory, and {self._directory} is not one.")

    def read(self, url: str) -> bytes:
        scheme = url[:6].lower().partition(":")[0] if isinstance(url, str) and ":" in url[:6] else None
        if scheme == "data":
            return get_quota().run_work("text", 3 * len(url), partial(_read_data_url, url))
        if scheme == "file":
            return read_file(self._resolve_local_path(url))
        if scheme in ("http", "https"):
            from lowbit.media.download import download

            return get_quota().run_work("download", 0, partial(download, url, self._hosts))
        raise LowbitError(
            "An image or video URL must start with 'data:', as in 'data:image/png;base64,...'. With "
            "--allowed-media-domains it may be an http(s):// URL, and with --allowed-local-media-path a file:// URL."
        )

    def _resolve_local_path(self, url: str) -> Path:
        from urllib.request import url2pathname

        if self._directory is None:
            raise LowbitError(
                "Local files are disabled. Send a data: URL, or allow a directory with --allowed-local-media-path "
                "(allowed_local_media_path in Python)."
            )
        try:
            split_url = urlsplit(url)
            if split_url.netloc not in ("", "localhost"):
                raise ValueError("it names a host")
            path = Path(os.path.realpath(url2pathname(split_url.path)))
        except (OSError, ValueError) as error:
            raise LowbitError(f"{url!r:.200} is not of the form file:///directory/name: {error}.") from error
        if not path.is_relative_to(self._directory):
            raise LowbitError(
                f"{url!r:.200} leads outside the directory of --allowed-local-media-path. Put the file itself there."
            )
        return path


def read_source(source: object, kind: str) -> bytes:
    """Return the file that a Python caller passed as bytes, a path or a data URL. `MediaPolicy` does not apply."""
    if isinstance(source, bytes | bytearray | memoryview):
        check_size(len(source))
        return bytes(source)
    if isinstance(source, str) and source[:5].lower() == "data:":
        return _read_data_url(source)
    if isinstance(source, str) and re.match(r"(https?|file)://", source, re.IGNORECASE):
        raise LowbitError(
            f"Give this {kind} as a path or as bytes, or put its URL in a chat message's {kind}_url part."
        )
    if isinstance(source, str | os.PathLike):
        return read_file(Path(source))
    raise LowbitError(
        f"An object of type {type(source).__name__} is not a valid {kind}. Pass a path, bytes or a data: URL."
    )


def read_file(path: Path) -> bytes:
    try:
        path = path.expanduser()
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise LowbitError(f"{str(path)!r:.200} is not a regular file. Name an image or a video.")
        check_size(status.st_size)
        get_quota().charge_bytes(status.st_size)
        return path.read_bytes()
    except (OSError, ValueError, RuntimeError) as error:
        reason = getattr(error, "strerror", error)
        raise LowbitError(f"Cannot read {str(path)!r:.200}: {reason}. Check the path.") from error


def check_size(byte_count: int) -> None:
    if byte_count > MAX_BYTES:
        raise LowbitError(f"An image or video may take at most {MAX_BYTES / 2**20:g} MiB. Send a smaller file.")


def _read_data_url(url: str) -> bytes:
    header = _DATA_URL.match(url)
    if not header:
        raise LowbitError("A data: URL needs a comma before its content, as in 'data:image/png;base64,...'.")
    check_size((len(url) - header.end()) * 3 // 4)
    try:
        content = b"".join(unquote_to_bytes(run[0]) for run in _UNQUOTE_RUN.finditer(url, header.end()))
        if not header[1].strip().lower().endswith(";base64"):
            return content
        # Encoders differ in line breaks, padding and the last two characters of the alphabet.
        encoded = content.translate(bytes.maketrans(b"-_", b"+/"), b" \t\r\n").rstrip(b"=")
        return base64.b64decode(encoded + b"=" * (-len(encoded) % 4), validate=True)
    except ValueError as error:
        raise LowbitError(
            f"The content of a data: URL is not valid base64 ({error}). Encode the file again."
        ) from error


def _normalize_host(domain: object) -> str:
    if not isinstance(domain, str) or not _HOST.fullmatch(domain):
        raise LowbitError(
            f"--allowed-media-domains takes host names such as example.com, with no scheme, port or '*': {domain!r}."
        )
    return domain.strip("[]").lower()
