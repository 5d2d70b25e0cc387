"""HTTP download of one file, from allowed hosts only and within limits of size and time."""

import asyncio
import contextvars
import io
from collections.abc import Set
from concurrent.futures import ThreadPoolExecutor

import httpx2

from lowbit.core.errors import LowbitError
from lowbit.core.quota import get_quota
from lowbit.media import fetch


def download(url: str, hosts: Set[str]) -> bytes:
    # A socket's timeout restarts with each byte, so only cancellation bounds the total time. That needs an event loop,
    # and the caller's thread may already run one.
    task = asyncio.wait_for(_follow_redirects(url, hosts), fetch.DOWNLOAD_SECONDS)
    try:
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(contextvars.copy_context().run, asyncio.run, task).result()
    except TimeoutError as error:
        raise LowbitError(
            f"An image or video took more than {fetch.DOWNLOAD_SECONDS:g} s to download. Send it as a data: URL."
        ) from error
    except (httpx2.HTTPError, httpx2.InvalidURL, ValueError) as error:
        raise LowbitError(f"Cannot download an image or video: {error!r:.200}. Check its URL.") from error


async def _follow_redirects(url: str, hosts: Set[str]) -> bytes:
    target = _validate_url(httpx2.URL(url), hosts)
    # A compressed body could expand past the limit within one chunk.
    headers = {"User-Agent": "lowbit", "Accept-Encoding": "identity"}
    async with httpx2.AsyncClient(headers=headers, timeout=None) as client:
        for _ in range(fetch.MAX_REDIRECTS + 1):
            async with client.stream("GET", target) as response:
                if response.next_request is None:
                    return await _read_body(response)
                target = _validate_url(response.next_request.url, hosts)
    raise LowbitError(f"An image or video URL redirects more than {fetch.MAX_REDIRECTS} times. Give its final address.")


def _validate_url(url: httpx2.URL, hosts: Set[str]) -> httpx2.URL:
    """Return `url` if it is allowed. It is the client's own parse, since two parsers can disagree about the host."""
    if url.scheme not in ("http", "https") or not 0 <= (url.port or 0) < 2**16:
        raise LowbitError("An image or video URL leads to an address that is not http(s)://. Check it.")
    if url.host not in hosts and url.raw_host.decode() not in hosts:
        raise LowbitError(
            f"Downloading from {url.host!r:.100} is not allowed. Send a data: URL, or name the host in "
            "--allowed-media-domains (allowed_media_domains in Python)."
        )
    return url


async def _read_body(response: httpx2.Response) -> bytes:
    if response.status_code != 200:
        raise LowbitError(f"{response.url.host} returned {response.status_code} for an image or video. Check its URL.")
    fetch.check_size(int(response.headers.get("Content-Length", 0)))
    body = io.BytesIO()  # its `getvalue` makes no copy
    async for chunk in response.aiter_raw():
        fetch.check_size(body.tell() + len(chunk))
        get_quota().charge_bytes(len(chunk))
        body.write(chunk)
    return body.getvalue()
